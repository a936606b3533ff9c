"""Values: states, times and tolerances."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxcells as jc
from jaxcells.ode.methods.base import Method, Step


def decay(t, y, rate):
    return jax.tree.map(lambda leaf: -rate * leaf, y)


def oscillator(t, y, _):
    return jnp.stack([y[1], -y[0]])


@pytest.mark.slow
def test_a_pytree_state_keeps_its_structure():
    y0 = {"a": jnp.ones((2, 3)), "b": jc.LSTMState(jnp.float32(2), jnp.arange(2.0))}
    ts = np.linspace(0, 1, 5)
    sol = jc.solve(decay, y0, ts, 1.5, rtol=1e-5)
    assert sol.ok and sol.status == jc.Status.SUCCESS
    assert_array_equal(sol.ts, ts)
    expected = jax.tree.map(lambda leaf: np.multiply.outer(np.exp(-1.5 * ts), leaf), y0)
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-4), sol.ys, expected)


@pytest.mark.slow
def test_saving_costs_no_steps(x64):
    y0, ts = jnp.array([0.0, 1.0]), np.linspace(0, 10, 1001)
    few, many = (jc.solve(oscillator, y0, t, rtol=1e-8, atol=1e-10) for t in (ts[::1000], ts))
    assert few.stats == many.stats and many.stats.accepted < 300
    assert_allclose(many.ys[:, 0], np.sin(ts), atol=1e-7)


@pytest.mark.parametrize(
    "ts", [[0, 0, 1, 1, 2], [2, 1.5, 1.5, 0, -1], [1, 1, 1, 1, 1], [1e9, 1e9, 1e9, 1e9, 1e9 + 1]]
)
@pytest.mark.parametrize("options", [{"rtol": 1e-5}, {"fixed_steps": 8}], ids=str)
def test_times_may_repeat_run_backwards_and_be_large(ts, options):
    sol = jc.solve(decay, 1.0, ts, 1.0, **options)
    assert_allclose(sol.ys, np.exp(ts[0] - np.array(ts)), rtol=1e-4)


def test_a_single_time_returns_the_start():
    assert jc.solve(decay, 3.0, [5.0], 1.0).ys.tolist() == [3.0]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "float64"])
def test_the_state_fixes_the_dtype(dtype, x64):
    sol = jc.solve(decay, jnp.ones(2, dtype), [0, 1], np.float64(1), rtol=1e-5)
    assert sol.ys.dtype == dtype
    assert_allclose(np.float64(sol.ys[-1]), np.exp(-1), rtol=max(1e-4, jnp.finfo(dtype).eps))


def test_a_fresh_lambda_sees_its_own_closure():
    for rate in (1.0, 2.0):
        sol = jc.solve(lambda t, y, _, rate=rate: -rate * y, 1.0, [0, 1], rtol=1e-5)
        assert_allclose(sol.ys[-1], np.exp(-rate), rtol=1e-4)


@pytest.mark.slow
def test_members_of_a_batch_take_their_own_steps(x64):
    def run(rate):
        return jc.solve(decay, 1.0, [0, 1], rate)

    rates = jnp.array([0.1, 3.0, 1e4])
    batch = jax.vmap(run)(rates)
    for i, rate in enumerate(rates):
        alone = run(rate)
        assert batch.stats.accepted[i] == alone.stats.accepted
        assert_allclose(batch.ys[i], alone.ys, rtol=1e-9, atol=1e-12)
    assert len(set(batch.stats.accepted.tolist())) == 3


def test_results_are_on_the_device_of_the_state():
    device = jax.devices()[1]
    sol = jc.solve(decay, jax.device_put(jnp.ones(2), device), [0, 1], 1.0)
    assert all(leaf.devices() == {device} for leaf in jax.tree.leaves(sol))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"f": lambda t, y, _: y[:1]}, ValueError, r"shapes of y0, \(2,\), got \(1,\)"),
        ({"f": lambda t, y, _: 1j * y}, TypeError, "make y0 complex"),
        ({"f": lambda t, y: y}, TypeError, r"f\(t, y, args\), got f\(t, y\)"),
        ({"f": jc.GRUCell(2, 2)}, TypeError, r"ode_function\(field\) makes one"),
        ({"y0": [1.0, 0.0]}, ValueError, "jnp.array makes a vector"),
        ({"y0": {}}, ValueError, "at least one number"),
        ({"ts": 1.0}, ValueError, r"vector of times, got shape \(\)"),
        ({"method": jc.Rodas5P}, TypeError, r"with \(\)"),
        ({"rtol": -1.0}, ValueError, "rtol to be 0 or more"),
        ({"atol": np.ones(3)}, ValueError, r"atol of shape \(\) or \(2,\), got \(3,\)"),
        ({"dt0": 0.0}, ValueError, "dt0 to be finite and not 0"),
        ({"max_steps": 0}, ValueError, "max_steps must be a positive integer"),
        ({"fixed_steps": 1.5}, TypeError, "fixed_steps must be a positive integer"),
        ({"fixed_steps": 2, "dt0": 0.1}, ValueError, "both dt0 and fixed_steps"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        jc.solve(**{"f": oscillator, "y0": jnp.ones(2), "ts": [0, 1]} | change)


@pytest.mark.slow
def test_nested_batches_of_larger_systems():
    """A single CPU takes these in turn."""
    y0, rates = np.linspace(1, 2, 24).reshape(2, 12), np.array([0.5, 2.0, np.nan])

    def end(y0, rate):
        return jc.solve(decay, y0, [0, 1], rate, rtol=1e-5).ys[-1]

    got = jax.vmap(jax.vmap(end, (0, None)), (None, 0))(y0, rates)
    assert_allclose(got, np.multiply.outer(np.exp(-rates), y0), rtol=1e-4)


@pytest.mark.slow
def test_a_method_keeps_a_state_and_its_choices_are_replayed():
    @dataclasses.dataclass(frozen=True)
    class Alternating(Method):
        """Euler's method in 1, 2, 3, 1, ... substeps."""

        order, error_order, dense_rows, implicit, chooses = 1, 2, 1, False, True

        def first_state(self, system, t, y, slope, unbroken):
            return jnp.zeros(())

        def choose(self, state, size):
            return 1 + state.astype(jnp.int32) % 3

        def step(self, system, t, h, y, state, choice):
            z = y
            for i in range(3):
                z = jnp.where(i < choice, z + h / choice * system.rhs(t, z), z)
            return Step(z - y, 0 * y, 0 * y[None], choice, None if state is None else state + 1)

    def end(k):
        sol = jc.solve(lambda t, y, k: -k * y, 1.0, [0, 2], k, method=Alternating(), fixed_steps=4)
        return sol.ys[-1], sol.stats.evaluations

    def exact(k):
        return jnp.prod((1 - k / 2 / jnp.array([1, 2, 3, 1])) ** jnp.array([1, 2, 3, 1]))

    (value, evaluations), slope = jax.value_and_grad(end, has_aux=True)(0.7)
    assert_allclose([value, slope], jax.value_and_grad(exact)(0.7), rtol=1e-5)
    assert evaluations == 1 + 7
