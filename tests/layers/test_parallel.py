"""`parallel=True` against the sequential scan.

Falling back to the scan would hide any fault of the iterations, so here it gives NaN, except in a
test that asks for `fallback`.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxcells as jc
from jaxcells.layers.parallel.newton import newton
from jaxcells.layers.parallel.trajectory import Trajectory
from jaxcells.layers.steps import Steps, Sweep
from jaxcells.testing.compare import require_close, require_finite
from jaxcells.testing.trial import quick_jit

RNG = np.random.default_rng(0)
XS = RNG.normal(size=(2, 8, 2)).astype(np.float32)
MASK, RESETS = RNG.random((2, 8)) < 0.8, RNG.random((2, 8)) < 0.2
PADDED = np.where(MASK[..., None], XS, np.nan)
CHAOTIC = jc.RNNCell(2, 16, init_recurrent_weight=jax.nn.initializers.normal(1.0), use_bias=False)


@pytest.fixture(autouse=True)
def _no_fallback(request, monkeypatch):
    if "fallback" not in request.fixturenames:
        monkeypatch.setattr(Trajectory, "sequential", all_nan)
        monkeypatch.setattr(Trajectory, "sequential_tangent", lambda _, vectors, b: jnp.nan * b)


@pytest.fixture
def fallback():
    """The real one. Traces are cached, so such a test needs a cell or keywords of its own."""


def all_nan(trajectory):
    return jnp.repeat(jnp.nan * trajectory.first[None], trajectory.length, 0)


def close(got, expected):
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-4, atol=1e-4), got, expected)


def iteration(cell, xs):
    params, state = jc.setup(jax.random.key(0), cell)
    sweep, steps = Sweep.of(cell, params, None, {}), Steps(xs, None, None, {})
    return quick_jit(lambda *args: newton(Trajectory(*args)))(sweep, state, steps)


def both_ways(cell, compute, **options):
    params, _ = jc.setup(jax.random.key(0), cell)
    layers = (jc.Recurrence(cell, parallel=flag, **options) for flag in (True, False))
    return [quick_jit(functools.partial(compute, layer))(params) for layer in layers]


def total(tree):
    return sum((jnp.abs(leaf + 2) ** 2).sum() for leaf in jax.tree.leaves(tree))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cell", "reverse"),
    [
        (jc.MinGRUCell(2, 3, train_state=True), False),
        (jc.LRUCell(2, 3), True),
        (jc.GRUCell(2, 3, train_state=True), True),
        (jc.LSTMCell(2, 20), False),
    ],
    ids=repr,
)
def test_values_and_derivatives_with_masks_and_resets(cell, reverse):
    def compute(layer, params):
        def run(params, xs):
            return layer(params, None, xs, mask=MASK, resets=RESETS)

        gradient = jax.grad(lambda *args: total(run(*args)), (0, 1))(params, PADDED)
        return jax.jvp(run, (params, PADDED), (params, XS)), gradient

    got, expected = both_ways(cell, compute, reverse=reverse)
    require_finite(got)
    close(got, expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    "cell",
    [
        jc.MinLSTMCell(2, 3),
        jc.KroneckerCell(2, 4),
        jc.CfCCell(2, 3, backbone_units=4),
        jc.MGUCell(2, 40),
        jc.Chain(jc.Dropout(0.3), jc.GRUCell(2, 3), jc.Dense(3, 1)),
        jc.Dense(2, 3),
    ],
    ids=repr,
)
def test_other_kinds_of_cell(cell):
    times = {"times": np.arange(8.0) ** 2} if isinstance(cell, jc.CfCCell) else {}

    def compute(layer, params):
        return layer(params, None, XS, lengths=np.array([0, 5]), key=jax.random.key(1), **times)

    close(*both_ways(cell, compute, return_sequence=False))


@pytest.mark.slow
def test_second_derivatives_in_the_first_state():
    def compute(layer, params):
        return jax.hessian(lambda h: total(layer(params, h, XS[0, :2])))(jnp.full(2, 0.3))

    close(*both_ways(jc.RNNCell(2, 2), compute, checkpoint=True))


@pytest.mark.slow
def test_a_reset_ends_a_nan(fallback):
    xs, resets = XS.copy(), np.tile(np.arange(8) == 4, (2, 1))
    xs[:, 1] = np.nan
    for cell in (jc.MinGRUCell(2, 3), jc.RNNCell(2, 3)):
        got, expected = both_ways(cell, lambda layer, p: layer(p, None, xs, resets=resets)[0])
        assert np.isfinite(got[:, 4:]).all()
        close(got, expected)


@pytest.mark.parametrize("steps", [0, 1])
def test_the_shortest_sequences(steps):
    for cell in (jc.MinGRUCell(2, 3), jc.RNNCell(2, 3)):
        close(*both_ways(cell, lambda layer, params: layer(params, None, XS[:, :steps])))


@pytest.mark.slow
@pytest.mark.parametrize("batch", [(), (3,)])
def test_a_chaotic_rnn_falls_back_to_the_scan(batch, fallback):
    xs = 0.1 * np.random.default_rng(1).normal(size=(*batch, 400, 2)).astype(np.float32)
    assert not iteration(CHAOTIC, xs.reshape(-1, 400, 2)[0]).converged
    close(*both_ways(CHAOTIC, lambda layer, params: layer(params, None, xs)))


@pytest.mark.slow
def test_derivatives_fall_back_too(monkeypatch, fallback):
    monkeypatch.setattr(
        "jaxcells.layers.parallel.newton.Iteration.converged", property(lambda i: i.change < 0)
    )
    monkeypatch.setattr("jaxcells.layers.parallel.newton.affine_scan", lambda a, b: 0 * b)
    monkeypatch.setattr(
        "jaxcells.layers.parallel.newton.transposed_affine_scan", lambda a, b: 0 * b
    )

    def compute(layer, params):
        def loss(params):
            return total(layer(params, None, XS))

        return jax.grad(loss)(params), jax.jvp(loss, (params,), (params,))

    close(*both_ways(jc.RNNCell(2, 5), compute))


@pytest.mark.slow
@pytest.mark.parametrize("size", [4, pytest.param(17, marks=pytest.mark.slow)])
def test_a_huge_unit_hides_no_error_of_the_others(size):
    xs = np.random.default_rng(1).normal(size=(200, 1)).astype(np.float32)
    state = jc.LSTMState(np.zeros(size, np.float32), 1e7 * np.eye(size, dtype=np.float32)[0])

    def compute(layer, params):
        return layer(params, state, xs)

    close(*both_ways(jc.LSTMCell(1, size), compute))


class Leaky(jc.RNNCell):
    def step(self, params, state, x):
        h = 0.5 * state + 0.4 * jnp.tanh(state + 3 * x)
        return h, h


@pytest.mark.slow
def test_a_huge_start_hides_no_later_error_of_the_same_unit():
    xs = np.random.default_rng(1).normal(size=(200, 1)).astype(np.float32)
    close(*both_ways(Leaky(1, 1), lambda layer, params: layer(params, np.float32([1e7]), xs)))


class Beside(jc.Cell):
    """An RNN of 32 units, and beside it one unit that only decays."""

    input_size = 1

    def init(self, key, dtype=jnp.float32):
        return {"weight": jax.random.normal(key, (32, 32), dtype) / 12}

    def init_state(self, params):
        return jnp.zeros(33)

    def step(self, params, state, x):
        h = jnp.append(jnp.tanh(params["weight"] @ state[:-1] + x), 0.9 * state[-1])
        return h, h


@pytest.mark.slow
def test_a_huge_derivative_hides_no_error_of_the_others():
    xs = np.random.default_rng(1).normal(size=(100, 1)).astype(np.float32)
    change, weights = np.ones(33, np.float32), np.ones((100, 33), np.float32)
    change[-1] = weights[-1, -1] = 1e7

    def compute(layer, params):
        def run(state, xs):
            return layer(params, state, xs)[0]

        args = jnp.zeros(33), xs
        return jax.jvp(run, args, (change, xs)), jax.vjp(run, *args)[1](weights)

    close(*both_ways(Beside(), compute))


class Difference(Beside):
    """Its first two units are equal but for rounding, and its last is their difference."""

    def step(self, params, state, x):
        h, _ = super().step(params, state, x)
        h = h.at[1].set(jnp.log(jnp.exp(h[0]))).at[-1].set(state[0] - state[1])
        return h, h


def test_a_unit_that_holds_only_the_rounding_of_others_converges():
    xs = np.random.default_rng(1).normal(size=(1000, 1)).astype(np.float32)
    result = iteration(Difference(), xs)
    assert result.converged and result.rounds < 25
    assert 0 < np.abs(result.value[:, -1]).max() < 1e-6


class InTF32(jc.RNNCell):
    """It rounds `h` for its product as a GPU does, unless the highest precision is asked for."""

    def step(self, params, state, x):
        if jax.config.jax_default_matmul_precision != "highest":
            state = jax.lax.reduce_precision(state, exponent_bits=8, mantissa_bits=10)
        return super().step(params, state, x)


@pytest.mark.slow
def test_derivatives_converge_where_products_are_rounded_by_default():
    xs = np.random.default_rng(1).normal(size=(200, 2)).astype(np.float32)

    def compute(layer, params):
        def loss(params):
            return total(layer(params, None, xs)) / len(xs)

        return jax.grad(loss)(params), jax.jvp(loss, (params,), (params,))

    got, expected = both_ways(InTF32(2, 8), compute)
    require_close(got, expected, 2.0**-10)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cell", "most"), [(jc.GRUCell(2, 8), 12), (jc.LSTMCell(2, 32), 50)], ids=repr
)
def test_a_fresh_cell_converges_in_a_few_iterations(cell, most):
    xs = np.random.default_rng(1).normal(size=(10_000, 2)).astype(np.float32)
    result = iteration(cell, xs)
    assert result.converged and result.rounds <= most
    ys, _ = jc.Recurrence(cell)(*jc.setup(jax.random.key(0), cell), xs)
    assert_allclose(result.value[:, : cell.hidden_size], ys, atol=1e-5)


@pytest.mark.slow
def test_memory_is_linear_in_the_width():
    def temporaries(size):
        layer = jc.Recurrence(jc.GRUCell(2, size), parallel=True)
        params, state = jax.eval_shape(lambda: jc.setup(jax.random.key(0), layer))
        compiled = quick_jit(layer).lower(params, state, jnp.zeros((1024, 2))).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporaries(256) < 5 * temporaries(64)
