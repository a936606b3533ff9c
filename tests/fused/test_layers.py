"""`fused=True` against the scan, under every transformation."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxcells as jc
from jaxcells.testing.trial import quick_jit
from tests.fused.cells import (
    CELLS,
    Janet,
    Normalised,
    assert_close,
    compare,
    drawn,
    random_case,
    regularised,
    value_and_gradient,
)

RNG = np.random.default_rng(0)
FUSED, SCAN = (jc.Recurrence(jc.LSTMCell(3, 5), fused=flag) for flag in (True, False))
PARAMS = drawn(RNG, jax.eval_shape(SCAN.init, jax.random.key(0)), 0.5)
XS = RNG.normal(size=(4, 6, 3)).astype(np.float32)
LENGTHS = np.array([6, 0, 3, 5])


def loss(layer, params, xs):
    ys, state = layer(params, None, xs)
    return jnp.sin(ys).sum() + (state.c**2).sum()


def native_calls(text):
    return text.count("custom_call @jaxcells")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", CELLS)
def test_random_sizes_masks_and_options(name, seed):
    directions = seed * (name in ("LSTM", "Awkward"))
    compare(*random_case(np.random.default_rng([seed, len(name)]), CELLS[name]), directions)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "key", "size"), [(Normalised, None, 13), (regularised, 1, 21), (regularised, None, 8)]
)
def test_sums_over_the_units_and_random_draws(kind, key, size):
    rng = np.random.default_rng(size)
    layer, inputs, context = random_case(
        rng, lambda inputs, _, **options: kind(inputs, size, **options), sizes=(3, 5, 7)
    )
    compare(
        layer, inputs, context | {"key": key and jax.random.key(key)}, directions=2 * (size > 8)
    )


@pytest.mark.slow
def test_a_chain_is_fused_layer_by_layer_and_its_padding_makes_no_nan():
    def unit(x):
        return x / jnp.linalg.norm(x, axis=-1, keepdims=True)

    block = jc.Residual(jc.Chain(jc.Dropout(0.5), jc.LSTMCell(5, 5, recurrent_dropout=0.5)))
    cell = jc.Chain(jc.LSTMCell(3, 5), unit, jc.Dense(5, 5), block)
    layer, context = jc.Recurrence(cell, fused=True, reverse=True), {"key": jax.random.key(1)}
    inputs = jc.setup(jax.random.key(0), layer)[0], None, XS
    context |= {"lengths": LENGTHS, "resets": XS[..., 0] > 0.5}
    compare(layer, inputs, context)
    program = quick_jit(value_and_gradient(layer, context))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(program(inputs)))
    assert native_calls(program.lower(inputs).as_text()) == 4


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(0, 6, 3), (4, 0, 3), (6, 3), (2, 3, 6, 3)])
def test_empty_and_other_batches(shape):
    compare(FUSED, (PARAMS, None, np.ones(shape, np.float32)), {})


@pytest.mark.slow
def test_both_directions():
    layer = jc.Bidirectional(jc.LSTMCell(3, 5, peephole=True), Janet(3, 2), fused=True)
    params, _ = jc.setup(jax.random.key(0), layer)
    compare(layer, (params, None, XS), {"lengths": LENGTHS, "resets": XS[..., 0] > 0.5})


@pytest.mark.slow
def test_a_gradient_is_two_native_calls_and_no_loop():
    text = jax.jit(jax.grad(loss, 1), static_argnums=0).lower(FUSED, PARAMS, XS).as_text()
    assert native_calls(text) == 2 and "while" not in text


@pytest.mark.slow
def test_a_jacobian_is_two_native_calls_that_write_only_what_is_read():
    def last(layer, state):
        return layer(PARAMS, state, XS[0])[1]

    jacobian, state = jax.jit(jax.jacfwd(last, 1), static_argnums=0), SCAN.init_state(PARAMS)
    text = jacobian.lower(FUSED, state).as_text()
    assert native_calls(text) == 2 and "while" not in text
    assert "-> (tensor<0xf32>, tensor<1x10x2x5xf32>)" in text
    assert_close(jacobian(FUSED, state), jacobian(SCAN, state))


class Rooted(Janet):
    """Its slope in `floor` is infinite."""

    def init(self, key, dtype=jnp.float32):
        return super().init(key, dtype) | {"floor": jnp.zeros((), dtype)}

    def update(self, params, state, from_x, from_h):
        return jnp.sqrt(params["floor"]) + super().update(params, state, from_x, from_h)


@pytest.mark.slow
def test_an_infinite_slope_in_what_is_held_does_no_harm():
    params, state = jc.setup(jax.random.key(0), Rooted(3, 5))

    def jacobian(fused):
        return jax.jacfwd(lambda h: jc.Recurrence(Rooted(3, 5), fused=fused)(params, h, XS))(state)

    assert_close(*quick_jit(lambda: (jacobian(True), jacobian(False)))())


def stacked(params):
    return jax.tree.map(lambda leaf: jnp.stack([leaf, -leaf]), params)


TRANSFORMS = {
    "jvp": lambda f: jax.jvp(f, (PARAMS, XS), (PARAMS, XS)),
    "jacfwd": lambda f: jax.jacfwd(f, (0, 1))(PARAMS, XS),
    "vmap of jacfwd": lambda f: jax.vmap(jax.jacfwd(f, 1), (None, 0))(PARAMS, XS),
    "hessian": lambda f: jax.hessian(lambda b: f(PARAMS | {"bias_hh": b}, XS))(PARAMS["bias_hh"]),
    "grad of grad": lambda f: jax.grad(lambda p: (jax.grad(f, 1)(p, XS) ** 2).sum())(PARAMS),
    "grad of vmap": lambda f: jax.grad(lambda p: jax.vmap(f, (None, 0))(p, XS).sum())(PARAMS),
    "vmap of grad": lambda f: jax.vmap(jax.grad(f), (None, 0))(PARAMS, XS),
    "an ensemble": lambda f: jax.vmap(jax.value_and_grad(f), (0, None))(stacked(PARAMS), XS),
    "checkpoint": lambda f: jax.grad(jax.checkpoint(f))(PARAMS, XS),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(name):
    def under(layer):
        return TRANSFORMS[name](lambda params, xs: loss(layer, params, xs))

    assert_close(*quick_jit(lambda: (under(FUSED), under(SCAN)))())


@pytest.mark.slow
def test_without_jit_and_with_x64(x64):
    with jax.disable_jit():
        got = jax.grad(loss, 1)(FUSED, PARAMS, XS)
    assert_close(got, jax.jit(jax.grad(loss, 1), static_argnums=0)(SCAN, PARAMS, XS))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["automatic", "explicit", "manual"])
def test_a_sharded_batch_is_not_gathered(kind):
    axis = AxisType.Explicit if kind == "explicit" else AxisType.Auto
    mesh = jax.make_mesh((4,), ("batch",), axis_types=(axis,))

    def outputs(params, xs, lengths, layer=FUSED):
        return layer(params, None, xs, lengths=lengths)[0]

    def gradient(function):
        return jax.grad(lambda *a: (jnp.sin(ys := function(*a)).sum(), ys), (0, 1), has_aux=True)

    expected = quick_jit(gradient(lambda *a: outputs(*a, SCAN)))(PARAMS, XS, LENGTHS)
    if kind == "manual":
        specs = {"in_specs": (P(), P("batch"), P("batch")), "out_specs": P("batch")}
        outputs = jax.shard_map(outputs, mesh=mesh, **specs)
    args = PARAMS, *jax.device_put((XS, LENGTHS), NamedSharding(mesh, P("batch")))
    with jax.set_mesh(mesh):
        program = jax.jit(gradient(outputs)).lower(*args).compile()
        got = program(*args)
    assert "all-gather" not in program.as_text() and "jaxcells" in program.as_text()
    assert got[1].sharding.shard_shape(got[1].shape)[0] == 1
    assert_close(jax.device_get(got), expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["LSTM", "GRU"])
def test_nan_and_infinity_spread_as_in_the_scan(name):
    layer = jc.Recurrence(CELLS[name](3, 5), fused=True)
    params, _ = jc.setup(jax.random.key(0), layer)
    layers = layer, dataclasses.replace(layer, fused=False)
    context = {"lengths": LENGTHS, "resets": np.eye(4, 6, 4, bool)}
    both = quick_jit(lambda inputs: [value_and_gradient(each, context)(inputs) for each in layers])
    for value in (np.nan, np.inf, -np.inf):
        for place in [(0, 1, 0), (2, 1, 2), (2, 4, 0)]:  # Before a reset, kept, and dropped.
            xs = XS.copy()
            xs[place] = value
            assert_close(*both((params, None, xs)))
        assert_close(*both((params | {"bias_hh": params["bias_hh"].at[6].set(value)}, None, XS)))


@pytest.mark.slow
def test_a_gradient_needs_no_more_memory_than_the_scans_and_less_with_checkpoint():
    cell, xs = jc.LSTMCell(16, 64), jnp.zeros((32, 200, 16))

    def memory(**options):
        gradient = jax.jit(jax.grad(lambda p: loss(jc.Recurrence(cell, **options), p, xs)))
        program = gradient.lower(jax.eval_shape(cell.init, jax.random.key(0))).compile()
        return program.memory_analysis().temp_size_in_bytes

    assert 1.5 * memory(fused=True, checkpoint=True) < memory(fused=True) <= memory(fused=False)


class Stepping(jc.GRUCell):
    def step(self, params, state, x):
        return super().step(params, state, 2 * x)


@pytest.mark.parametrize(
    ("cell", "reason"),
    [
        (jc.MGUCell(3, 5), "not a GatedCell"),
        (jc.Chain(jc.GRUCell(3, 5), jc.MGUCell(5, 5)), "not a GatedCell"),
        (Stepping(3, 5), "a step or a __call__ of its own"),
        (jc.LSTMCell(3, 5, proj_size=2), "one value for each unit"),
        (jc.GRUCell(3, 5, reset_after=False), "uses dot_general"),
        (jc.RNNCell(3, 5, activation=jax.scipy.special.gammaln), "uses lgamma"),
    ],
    ids=range(6),
)
@pytest.mark.parametrize("layer", [jc.Recurrence, jc.Bidirectional])
def test_a_cell_that_cannot_be_fused_is_refused_with_the_reason(layer, cell, reason):
    with pytest.raises(ValueError, match=f"fused=True cannot take.*{reason}"):
        layer(cell, fused=True)


def test_other_refusals(x64):
    with pytest.raises(ValueError, match="both fused and parallel"):
        dataclasses.replace(FUSED, parallel=True)
    with pytest.raises(ValueError, match="expected float32.*float64"):
        FUSED(PARAMS, None, XS.astype(np.float64))
    with pytest.raises(ValueError, match="got a program for tpu"):
        jax.jit(FUSED).trace(PARAMS, None, XS).lower(lowering_platforms=("tpu",))
