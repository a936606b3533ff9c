"""`parallel=True` for the cells that have a whole-sequence form, against the scan."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose

import jaxcells as jc
from jaxcells.layers.parallel import newton, run
from jaxcells.testing.compare import require_close, require_finite
from jaxcells.testing.trial import quick_jit

T = 133  # more than two of any cell's chunks, and no multiple of one


class Started:
    """A reset leads to a state that is not zero."""

    def init_state(self, params):
        zeros = super().init_state(params)
        return jax.tree.map(lambda a: jnp.cos(jnp.arange(a.size)).reshape(a.shape), zeros)


class StartedMamba(Started, jc.MambaCell):
    pass


class StartedMamba2(Started, jc.Mamba2Cell):
    pass


class StartedDeltaNet(Started, jc.DeltaNetCell):
    pass


MAMBA = jc.MambaCell(2, d_state=3, d_conv=3)
DELTA = jc.DeltaNetCell(2, num_heads=2, head_dim=3, expand_v=1, conv_size=3)
MAMBA2 = jc.Mamba2Cell(2, state_size=3, conv_kernel=3, num_heads=2)
MLSTM = jc.MLSTMCell(2, 2)
CELLS = {"Mamba": MAMBA, "DeltaNet": DELTA, "Mamba-2": MAMBA2, "mLSTM": MLSTM}
each_cell = pytest.mark.parametrize("cell", CELLS.values(), ids=CELLS)


@pytest.fixture(autouse=True)
def _no_other_way(monkeypatch):
    """Neither Newton's method nor the scan may stand in, unless there are no steps."""
    scan = run.scan

    def if_empty(sweep, state, steps, *args, **kwargs):
        assert 0 in sweep.axes(steps), "parallel=True took the scan"
        return scan(sweep, state, steps, *args, **kwargs)

    monkeypatch.setattr(run, "scan", if_empty)
    monkeypatch.setattr(newton, "states_before", None)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def chance(share, *shape):
    return np.random.default_rng(round(100 * share)).random(shape) < share


def drawn(cell):
    """Params with which the memory lasts for several chunks, and weighs in the output."""
    rng, shapes = np.random.default_rng(1), jax.eval_shape(cell.init, jax.random.key(0))

    def one(path, leaf):
        shift = 2 if "A_log" in jax.tree_util.keystr(path) else 0
        return (0.7 * rng.normal(size=leaf.shape) - shift).astype(np.float32)

    return jax.tree.map_with_path(one, shapes)


def both_ways(cell, compute, *args, **options):
    def both(*args):
        layers = (jc.Recurrence(cell, parallel=flag, **options) for flag in (True, False))
        return [compute(layer, *args) for layer in layers]

    return jax.device_get(quick_jit(both)(drawn(cell), *args))


def total(tree):
    return sum(jnp.sin(leaf).sum() for leaf in jax.tree.leaves(tree))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cell", "options"),
    [
        (StartedMamba(2, d_state=3, d_conv=3), {"reverse": True}),
        (
            StartedDeltaNet(2, num_v_heads=2, conv_size=3, allow_neg_eigval=True),
            {"time_major": True, "checkpoint": True},
        ),
        (StartedMamba2(2, state_size=3, expand=4, num_heads=4, n_groups=2), {}),
        (jc.MLSTMCell(2, 4, num_heads=2, train_state=True), {"reverse": True}),
    ],
    ids=list(CELLS),
)
def test_values_and_derivatives_with_every_keyword(cell, options, x64):
    shape = (T, 2, 3) if options.get("time_major") else (2, 3, T)
    mask, lengths = chance(0.7, *shape), np.array([[T, 0, 1], [T, 20, T]])
    schedule = {"mask": mask, "resets": chance(0.05, *shape), "lengths": lengths}
    xs = normal(*shape, 2).astype(float)
    shapes = jax.eval_shape(cell.init_state, drawn(cell))
    state = jax.tree.map(lambda a: normal(2, 3, *a.shape).astype(float), shapes)

    def compute(layer, params, state, padded):
        def call(*args):
            return layer(*args, **schedule)

        params = jax.tree.map(lambda a: a.astype(float), params)
        gradient = jax.grad(lambda *args: total(call(*args)), (0, 1, 2))(params, state, padded)
        return jax.jvp(call, (params, state, padded), (params, state, xs)), gradient

    padded = np.where(mask[..., None], xs, np.nan)
    require_close(*both_ways(cell, compute, state, padded, **options), 1e-9)


@pytest.mark.parametrize(
    "cell",
    [jc.MambaCell(2, d_conv=1), jc.DeltaNetCell(2, use_short_conv=False), *CELLS.values()],
    ids=["Mamba, one tap", "DeltaNet, no taps", *CELLS],
)
def test_the_shortest_sequences(cell):
    def compute(layer, params):
        return [layer(params, None, normal(steps, 2)) for steps in (0, 1)]

    require_close(*both_ways(cell, compute), 1e-5)


@pytest.mark.slow
@each_cell
def test_a_nan_spoils_the_rest_of_its_episode_and_no_more(cell):
    xs, resets = normal(5, T, 2), np.tile(np.arange(T) == 22, (5, 1))
    xs[0, 19], xs[1, 23], resets[2, 3] = np.nan, np.inf, True
    # Two that go on into later chunks; the second is finite, and overflows only inside the cell.
    xs[3, 40], xs[4, 40:50], resets[3:, 100] = np.nan, 1e25, True
    state = jax.eval_shape(cell.init_state, drawn(cell))
    state = jax.tree.map(lambda a: normal(5, *a.shape), state)
    state[1][2] = np.nan

    def compute(layer, params, state, xs):
        result, pullback = jax.vjp(lambda xs: layer(params, state, xs, resets=resets), xs)
        (gradient,) = pullback(jax.tree.map(jnp.cos, result))
        ys, last = result
        clean = gradient[0, 22:], gradient[1, :22], gradient[2, 3:], gradient[3:, 100:]
        return (ys[:4], last), (*clean, gradient[3:, :22], ys[4, :40], ys[4, 100:])

    got, expected = both_ways(cell, compute, state, xs)
    require_finite(got[1])
    spoilt = [np.flatnonzero(np.isnan(ys[:, 0])).tolist() for ys in got[0][0]]
    assert spoilt == [[19, 20, 21], [*range(23, T)], [0, 1, 2], [*range(40, 100)]]
    jax.tree.map(lambda a, b: assert_allclose(a, b, 1e-4, 1e-4), got, expected)


@pytest.mark.slow
@each_cell
def test_a_nan_tangent_or_cotangent_stays_in_its_episode(cell):
    xs, resets = normal(T, 2), np.isin(np.arange(T), [3, 22])
    spoilt = np.where(np.arange(T)[:, None] == 19, np.nan, xs)

    def compute(layer, params, xs, spoilt):
        state = layer.init_state(params)
        _, push = jax.linearize(lambda *args: layer(params, *args, resets=resets)[0], state, xs)
        return push(state, spoilt), jax.linear_transpose(push, state, xs)(spoilt)

    got, expected = both_ways(cell, compute, xs, spoilt)
    tangent, (of_state, cotangent) = got
    assert np.flatnonzero(np.isnan(tangent[:, 0])).tolist() == [19, 20, 21]
    assert np.flatnonzero(np.isnan(cotangent[:, 0])).tolist() == [*range(3, 20)]
    require_finite(of_state)
    jax.tree.map(lambda a, b: assert_allclose(a, b, 1e-4, 1e-4), got, expected)


@pytest.mark.slow
@pytest.mark.parametrize("cell", [MAMBA, DELTA, MAMBA2], ids=list(CELLS)[:3])
def test_strong_decays_neither_overflow_nor_blur_the_weak_ones(cell):
    def compute(layer, params, xs):
        # A step's log-decay is either far below −10⁴ or nearly 0, depending on its input.
        name = {MAMBA: "dt_proj", DELTA: "a_proj", MAMBA2: "in_proj"}[cell]
        rows = slice(-2 if cell is MAMBA2 else 0, None)  # those that make Δ
        steep = params[name] | {"weight": params[name]["weight"].at[rows].multiply(30)}
        params = params | {name: steep, "A_log": params["A_log"] + 12}
        (_, result), gradient = jax.value_and_grad(
            lambda params: (total(result := layer(params, None, xs)), result), has_aux=True
        )(params)
        return result, jax.tree.map(lambda a: a / (1 + jnp.abs(a).max()), gradient)

    require_close(*both_ways(cell, compute, normal(T, 2)), 1e-4)


@pytest.mark.slow
@each_cell
def test_second_derivatives(cell, x64):
    def compute(layer, params, xs):
        return jax.hessian(lambda scale: total(layer(params, None, scale[None] * xs)))(jnp.ones(2))

    require_close(*both_ways(cell, compute, normal(18, 2)), 1e-9)


@pytest.mark.slow
@each_cell
@pytest.mark.parametrize("way", ["explicit", "shard_map"])
def test_a_sharded_batch_stays_sharded(cell, way):
    def function(params, xs, parallel=True):
        layer = jc.Recurrence(cell, parallel=parallel)
        return layer(params, None, xs, mask=xs[..., 0] < 1, resets=xs[..., 1] > 1)

    def with_gradient(function):
        def both(params, xs):
            result, pullback = jax.vjp(function, params, xs)
            return result, pullback(result)[1]

        return both

    args = drawn(cell), normal(8, 18, 2)
    expected = quick_jit(lambda *args: function(*args, parallel=False))(*args)
    mesh = jax.make_mesh((4,), ("batch",), (AxisType.Explicit,), devices=jax.devices("cpu"))
    args = jax.device_put(args, (NamedSharding(mesh, P()), NamedSharding(mesh, P("batch"))))
    sharded = function
    if way == "shard_map":
        sharded = jax.shard_map(function, in_specs=(P(), P("batch")), out_specs=P("batch"))
    with jax.set_mesh(mesh):
        compiled = quick_jit(sharded).lower(*args).compile()
        got, types = compiled(*args), jax.eval_shape(with_gradient(sharded), *args)
    assert not re.findall("all-gather|all-to-all|collective-permute", compiled.as_text())
    assert {leaf.sharding.spec[0] for leaf in jax.tree.leaves((got, types))} == {"batch"}
    require_close(jax.device_get(got), jax.device_get(expected), 1e-4)


@pytest.mark.slow
def test_a_chain_goes_layer_by_layer_each_with_its_key():
    inner = jc.Chain(jc.Dropout(0.2), DELTA, jnp.tanh)
    cell = jc.Chain(jc.Dense(3, 2), jc.Dropout(0.2), MAMBA, inner, jc.MinGRUCell(2, 3))
    mask = chance(0.7, 2, 9)

    def compute(layer, params, xs):
        return layer(params, None, xs, mask=mask, resets=chance(0.2, 2, 9), key=jax.random.key(1))

    xs = np.where(mask[..., None], normal(2, 9, 3), np.nan)
    require_close(*both_ways(cell, compute, xs, reverse=True), 1e-4)


@pytest.mark.slow
def test_mixed_precision_narrows_the_same_products():
    chain, xs = jc.Chain(jc.Dense(2, 2), DELTA), normal(9, 2)
    got, expected = both_ways(jc.MixedPrecision(chain), lambda layer, p: layer(p, None, xs))
    require_close(got, expected, 1e-5)
    exact, _ = quick_jit(jc.Recurrence(chain))(drawn(chain), None, xs)
    assert np.abs(got[0] - exact).max() > 1e-4


class OwnStep(jc.MambaCell):
    def step(self, params, state, x):
        return super().step(params, state, 2 * x)


class Residual(jc.Chain):
    def __call__(self, params, state, x):
        y, state = super().__call__(params, state, x)
        return x + y, state


@pytest.mark.parametrize(
    ("cell", "iterated"),
    [
        (OwnStep(2), ["OwnStep"]),
        (Residual(MAMBA), ["Residual"]),
        (jc.Chain(MAMBA, jc.GRUCell(2, 2), jc.Dense(2, 2)), ["GRUCell"]),
        (jc.MixedPrecision(jc.MambaCell(2)), []),
        *((jc.Residual(cell), []) for cell in CELLS.values()),
    ],
    ids=[
        "own step",
        "own call",
        "beside a GRU",
        "mixed precision",
        *map("Residual {}".format, CELLS),
    ],
)
def test_newton_is_left_with_what_has_no_form_of_its_own(cell, iterated, monkeypatch):
    seen = []

    def record(sweep, state, steps):
        seen.append(type(sweep.cell).__name__)
        return jax.tree.map(lambda leaf: jnp.stack([leaf] * 3), state)

    monkeypatch.setattr(newton, "states_before", record)
    jax.eval_shape(jc.Recurrence(cell, parallel=True), drawn(cell), None, normal(3, 2))
    assert seen == iterated


@pytest.mark.slow
@each_cell
def test_memory_is_linear_in_the_length(cell):
    def temporaries(steps):
        layer = quick_jit(jc.Recurrence(cell, parallel=True))
        compiled = layer.lower(drawn(cell), None, normal(steps, 2)).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporaries(4096) < 4.5 * temporaries(1024)


@pytest.mark.slow
@pytest.mark.parametrize("cell", [jc.Mamba2Cell(256), jc.MLSTMCell(256, 256)], ids=repr)
def test_a_gradient_keeps_no_memory_for_each_step(cell):
    def loss(params, xs):
        layer = jc.Recurrence(jc.Residual(cell), parallel=True)
        return (layer(params, None, xs, mask=xs[..., 0] < 1, resets=xs[..., 1] > 1)[0] ** 2).mean()

    args = jax.eval_shape(cell.init, jax.random.key(0)), jax.ShapeDtypeStruct((8, 1024, 256), "f4")
    compiled = quick_jit(jax.grad(loss)).lower(*args).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 0.7e9
