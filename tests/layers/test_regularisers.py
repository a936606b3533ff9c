"""Recurrent dropout, normalisation inside a cell, and zoneout."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcells as jc
from jaxcells.cells.gated import recurrent_gain
from jaxcells.core.cell import computes_as
from tests.conformance.cases import regularised
from tests.layers.reference import Gains

KEY = jax.random.key(1)
XS = np.random.default_rng(0).normal(size=(3, 5, 2)).astype(np.float32)
MASK = np.array([[1, 1, 1, 1, 1], [1, 0, 1, 1, 0], [0, 1, 1, 1, 1]], bool)
RESETS = np.array([[0, 0, 1, 0, 0], [0, 0, 0, 1, 0], [0, 0, 0, 0, 0]], bool)


def drawn(layer):
    """Params of which none is 0 or 1."""
    rng, shapes = np.random.default_rng(0), jax.eval_shape(layer.init, KEY)
    return jax.tree.map(lambda a: rng.uniform(-0.8, 0.8, a.shape).astype(np.float32), shapes)


def by_numpy(equations, params, start, gains, held=None):
    """The outputs for `XS`, `MASK` and `RESETS`, in float64."""
    params, ys = jax.tree.map(np.float64, params), np.zeros((*MASK.shape, gains.shape[-1]))
    for sample in range(len(XS)):
        state = start
        for step in np.flatnonzero(MASK[sample]):
            old = start if RESETS[sample, step] else state
            _, state = equations(params, old, XS[sample, step], gain=gains[sample])
            if held is not None:
                keep = jax.tree.map(lambda part, at=(step, sample): part[at], held)
                state = jax.tree.map(np.where, keep, old, state)
            ys[sample, step] = jax.tree.leaves(state)[0]
    return ys


OPTIONS = {"recurrent_dropout": 0.4, "layer_norm": True}
DROPPING = {
    "lstm": (jc.LSTMCell(2, 6, peephole=True, proj_size=5, **OPTIONS), regularised.lstm),
    "gru": (jc.GRUCell(2, 6, reset_after=False, recurrent_dropout=0.4), regularised.gru_before),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "path"), [("lstm", "scan"), ("gru", "scan"), ("gru", "hoisted"), ("gru", "parallel")]
)
def test_dropout_follows_its_equations(name, path, request):
    (cell, equations), taken = DROPPING[name], [path]
    if path == "hoisted":
        taken = request.getfixturevalue("as_on_a_gpu")
    params, model = drawn(cell), jc.Recurrence(cell, parallel=path == "parallel")
    ys, _ = model(params, None, XS, mask=MASK, resets=RESETS, sequence_key=KEY)
    gains = np.asarray(recurrent_gain(cell, KEY, XS[:, 0]))
    np.testing.assert_allclose(np.unique(gains), [0, 1 / 0.6], rtol=1e-6)
    start = jax.device_get(cell.init_state(params))
    np.testing.assert_allclose(ys, by_numpy(equations, params, start, gains), atol=1e-5)
    assert taken


@pytest.mark.slow
def test_a_mask_lasts_a_sequence_and_is_shared_with_nothing():
    cell = Gains(200, 200, recurrent_dropout=0.75)
    model = jc.Bidirectional(jc.Chain(cell, cell))
    params, _ = jc.setup(KEY, model)
    ys, last = model(params, None, np.zeros((3, 5, 200)), resets=RESETS, key=KEY)
    assert set(np.unique(ys)) == {1, 4}
    assert (ys == ys[:, :1]).all()
    masks = np.concatenate(jax.tree.leaves(last)) == 4  # 2 directions, 2 layers and 3 samples
    assert abs(masks.mean() - 0.25) < 0.03
    assert np.abs(np.corrcoef(masks) - np.eye(12)).max() < 0.25


@pytest.mark.slow
def test_a_rollout_keeps_its_mask_and_a_single_step_takes_either_key():
    cell, x = Gains(50, 50, recurrent_dropout=0.5), np.zeros((2, 50), np.float32)
    params, other = cell.init(KEY), jax.random.key(2)
    ys, _ = jc.rollout(cell, params, None, x, steps=3, key=KEY)
    assert (ys == ys[:, :1]).all()
    assert (ys[0] != ys[1]).any()
    expected = np.maximum(recurrent_gain(cell, KEY, x), 1)
    np.testing.assert_array_equal(cell(params, None, x, key=KEY)[0], expected)
    np.testing.assert_array_equal(cell(params, None, x, key=other, sequence_key=KEY)[0], expected)
    np.testing.assert_array_equal(cell(params, None, x)[0], 1)


def test_a_cell_of_ones_own_may_name_the_sequence_key_alone():
    class Noise(jc.RNNCell):
        def step(self, params, h, x, *, sequence_key):
            return jax.random.uniform(sequence_key), h

    model = jc.Chain(jc.Recurrence(Noise(2, 1)))
    ys, _ = model(drawn(model), None, XS, key=KEY)
    assert (ys == ys[:, :1]).all()
    assert len(np.unique(ys)) == 3


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_stays_half(dtype):
    cell = jc.LSTMCell(2, 3, **OPTIONS)
    for layer in cell, jc.Zoneout(cell, 0.5):
        params, x = jax.tree.map(lambda a: a.astype(dtype), (drawn(layer), XS))
        result = jax.eval_shape(layer, params, None, x, key=KEY)
        assert {leaf.dtype for leaf in jax.tree.leaves(result)} == {jnp.dtype(dtype)}


def test_the_options_change_nothing_else():
    plain, cell = jc.LSTMCell(2, 3), jc.LSTMCell(2, 3, **OPTIONS)
    assert not plain._description.keywords
    assert computes_as(cell, jc.GatedCell)
    ones = {"scale_ih": np.ones(12), "scale_hh": np.ones(12), "scale_c": np.ones(3)}
    jax.tree.map(np.testing.assert_array_equal, cell.init(KEY), plain.init(KEY) | ones)


@pytest.mark.slow
def test_the_jacobian_of_a_normalised_cell():
    cell = jc.GRUCell(2, 3, layer_norm=True)
    params, h = drawn(cell), np.float32([0.1, -0.5, 0.3])
    columns = [
        np.subtract(*(regularised.gru(params, h + d, XS[0, 0])[1] for d in (step, -step))) / 2e-6
        for step in 1e-6 * np.eye(3)
    ]
    jacobian = jc.state_jacobian(cell, params, h, XS[0, 0])
    np.testing.assert_allclose(jacobian, np.transpose(columns), atol=1e-5)


class OwnStep(jc.RNNCell):
    def step(self, params, h, x):
        return super().step(params, h, x)


class OnlyKey(jc.Wrapper):
    def __call__(self, params, state, x, *, key=None):
        return self.layer(params, state, x, key=key)


def called(layer, x=XS):
    return jax.eval_shape(lambda: layer(drawn(layer), None, x, key=KEY))


REFUSED = {
    "recurrent_dropout must be from 0 to 1": lambda: jc.GRUCell(2, 3, recurrent_dropout=1.5),
    "recurrent_dropout must be a finite": lambda: jc.GRUCell(2, 3, recurrent_dropout=-0.1),
    "layer_norm must be True or False": lambda: jc.GRUCell(2, 3, layer_norm=1),
    "layer_norm with reset_after": lambda: jc.GRUCell(2, 3, reset_after=False, layer_norm=True),
    "got recurrent_dropout=0.1, which a step": lambda: OwnStep(2, 3, recurrent_dropout=0.1),
    "got layer_norm=True, which a step": lambda: OwnStep(2, 3, layer_norm=True),
    "'sequence_key', which a layer inside": lambda: called(
        jc.Recurrence(OnlyKey(jc.GRUCell(2, 3, recurrent_dropout=0.1)))
    ),
    "Zoneout: rate must be from 0 to 1": lambda: jc.Zoneout(jc.GRUCell(2, 3), 2),
    "got the sequence layer": lambda: jc.Zoneout(jc.Recurrence(jc.GRUCell(2, 3)), 0.1),
    "a cell with a floating state": lambda: called(jc.Zoneout(jc.Dense(2, 3), 0.1)),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_is_refused(message):
    with pytest.raises((TypeError, ValueError), match=message):
        REFUSED[message]()


def test_a_step_of_ones_own_still_runs_with_a_key():
    assert called(jc.Recurrence(OwnStep(2, 3)))[0].shape == (3, 5, 3)


@pytest.mark.slow
def test_zoneout_follows_its_equations_around_dropout():
    inner, equations = DROPPING["lstm"]
    cell, params, other = jc.Zoneout(inner, 0.3), drawn(inner), jax.random.key(2)
    keys = {"key": other, "sequence_key": KEY}
    ys, last = jc.Recurrence(cell)(params, None, XS, mask=MASK, resets=RESETS, **keys)
    held = jax.device_get(jax.vmap(cell._held, (0, None))(jax.random.split(other, 5), last))
    start, gains = jax.device_get((cell.init_state(params), recurrent_gain(inner, KEY, XS[:, 0])))
    np.testing.assert_allclose(ys, by_numpy(equations, params, start, gains, held), atol=1e-5)


@pytest.mark.slow
def test_zoneout_draws_for_each_entry_on_its_own():
    cell, state = jc.Zoneout(jc.LSTMCell(2, 3), 0.2), jc.LSTMState(*np.zeros((2, 2, 5), np.float32))
    held = jax.jit(jax.vmap(cell._held, (0, None)))(jax.random.split(KEY, 4000), state)
    entries = np.reshape(np.stack(held, 1), (4000, 20)).T
    np.testing.assert_allclose(entries.mean(1), 0.2, atol=0.025)
    assert np.abs(np.corrcoef(entries) - np.eye(20)).max() < 0.07


@dataclasses.dataclass(frozen=True)
class Counting(jc.Cell):
    input_size = 2

    def init(self, key, dtype=jnp.float32):
        return {}

    def init_state(self, params):
        return {"count": jnp.int32(0), "total": jnp.zeros(2)}

    def step(self, params, state, x):
        total = state["total"] + x
        return (total, 2 * total), {"count": state["count"] + 1, "total": total}


@pytest.mark.parametrize("key", [None, KEY], ids=["expected", "drawn"])
def test_zoneout_lets_integers_count_and_keeps_other_outputs(key):
    (total, twice), state = jc.Zoneout(Counting(), 1.0)({}, None, XS[0], key=key)
    np.testing.assert_array_equal(state["count"], 1)
    np.testing.assert_array_equal([total, state["total"]], 0)
    np.testing.assert_array_equal(twice, 2 * XS[0])


GRU = jc.GRUCell(2, 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cell", "outputs_state"),
    [
        (jc.Chain(jc.Dense(2, 2), GRU, jc.MGUCell(2, 2)), True),
        (jc.MixedPrecision(GRU), True),
        (jc.ODERNNCell(GRU, jnp.negative, method=jc.Euler(), fixed_steps=1), True),
        (jc.Chain(GRU, jc.Dropout(0.5)), False),
        (jc.Residual(GRU), False),
    ],
    ids=repr,
)
def test_the_output_of_zoneout(cell, outputs_state):
    y, _ = jc.Zoneout(cell, 1.0)(drawn(cell), None, XS[0])
    assert (y == 0).all() if outputs_state else (y != 0).all()
