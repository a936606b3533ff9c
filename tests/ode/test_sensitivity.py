"""With few inputs a derivative is read from the probes. It is the one that the replay gives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxcells as jc
from jaxcells.ode.autodiff import integrate, sensitivity
from jaxcells.testing.trial import quick_jit

pytestmark = pytest.mark.usefixtures("x64")


def oscillator(p):
    def f(t, y, _):
        return jnp.stack([y[1], ((1 - y[0] ** 2) * y[1] - y[0]) / (1e-4 * p[1])])

    return jc.solve(f, jnp.stack([2 * p[0], -2 / 3]), np.linspace(0, 2, 6)).ys


def dae_with_a_stop(p):
    def f(t, y, _):
        return jnp.stack([y[1], jnp.where(t < p[0], 1, 3) - p[1] * y[0] - 2 * y[1]])

    return jc.solve(f, np.array([0, 0.5]), [0, 0.5, 2], mass_matrix=[1, 0], stops=p[:1]).ys


def switch_and_end(p):
    def f(t, y, _):
        return jnp.where(y < 1, 2 * p[0], y)

    return jc.solve(f, 0.0, jnp.array([0, 0.3, 2]) * p[1], method=jc.Tsit5()).ys


@pytest.fixture
def reads(monkeypatch):
    calls, push = [], sensitivity.push
    monkeypatch.setattr(sensitivity, "push", lambda *args: calls.append(1) or push(*args))
    jax.clear_caches()
    yield calls
    jax.clear_caches()


@pytest.mark.slow
@pytest.mark.parametrize("function", [oscillator, dae_with_a_stop, switch_and_end])
def test_the_probes_and_the_replay_agree(function, reads, monkeypatch):
    read = quick_jit(jax.jacrev(function))(np.ones(2))
    assert reads
    reads.clear()
    jax.clear_caches()
    monkeypatch.setattr(integrate, "inputs_with_probes", lambda *_: 0)
    replayed = quick_jit(jax.jacrev(function))(np.ones(2))
    assert not reads
    assert_allclose(read, replayed, rtol=1e-6, atol=1e-10)


@pytest.mark.parametrize(("count", "expected"), [(1, True), (7, True), (8, False)])
def test_which_way_is_taken(count, expected, reads):
    def end(rates):
        return jc.solve(lambda t, y, _: -rates.sum() * y, 1.0, [0, 1], method=jc.Tsit5()).ys[-1]

    jax.eval_shape(jax.grad(end), np.ones(count))
    assert bool(reads) == expected


@pytest.mark.slow
def test_an_infinite_input_spoils_no_derivative():
    def end(p):
        return jc.solve(lambda t, y, _: p[0] * y * (1 - y / p[1]), 1.0, [0, 1], rtol=1e-7).ys[-1]

    assert_allclose(quick_jit(jax.grad(end))(np.array([1, np.inf])), [np.e, 0], rtol=1e-6)
