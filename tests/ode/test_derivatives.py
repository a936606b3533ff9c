"""Every derivative, with the default options, against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxcells as jc

pytestmark = pytest.mark.usefixtures("x64")

POINT = np.array([0.2, 1.5, 0.8, 0.1, 0.7, 2.0])  # y0, rate, capacity and the three times


def solved(point, **options):
    """Logistic growth at a rate that rises with t. One parameter is in args, one closed over."""
    y0, rate, capacity = point[:3]
    options = options or {"rtol": 1e-8, "atol": 1e-10}
    return jc.solve(
        lambda t, y, r: r * t * y * (1 - y / capacity), y0, point[3:], rate, **options
    ).ys


def exact(point):
    (y0, rate, capacity), ts = point[:3], point[3:]
    return capacity / (1 + (capacity / y0 - 1) * jnp.exp(-rate * (ts**2 - ts[0] ** 2) / 2))


def total(function):
    return lambda point: (function(point) ** 2).sum()


TRANSFORMS = {
    "jacfwd": jax.jacfwd,
    "jacrev": jax.jacrev,
    "hessian": lambda f: jax.hessian(total(f)),
    "reverse over reverse": lambda f: jax.grad(total(jax.grad(total(f)))),
    "grad of vmap": lambda f: lambda p: jax.grad(total(jax.vmap(f)))(jnp.stack([p, 1.3 * p])),
    "vmap of grad": lambda f: lambda p: jax.vmap(jax.grad(total(f)))(jnp.stack([p, 1.3 * p])),
}


@pytest.mark.slow
@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_derivatives_with_respect_to_everything(transform):
    got, expected = (jax.jit(transform(function))(POINT) for function in (solved, exact))
    assert_allclose(got, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{"method": jc.Tsit5(), "rtol": 1e-8, "atol": 1e-10}, {"fixed_steps": 24}],
    ids=["Tsit5", "fixed_steps"],
)
def test_gradient_with_other_options(options):
    got = jax.jit(jax.grad(total(lambda point: solved(point, **options))))(POINT)
    assert_allclose(got, jax.jit(jax.grad(total(exact)))(POINT), rtol=1e-5)


def test_a_rejected_step_that_is_nan_leaves_no_trace():
    def end(k):
        sol = jc.solve(lambda t, y, k: -k * y**1.5, 1.0, [0, 10], k, dt0=10.0, rtol=1e-7, atol=1e-9)
        return sol.ys[-1], sol.stats.rejected

    slope, rejected = jax.grad(end, has_aux=True)(1.0)
    assert rejected > 0
    assert_allclose(slope, -10 / 216, rtol=1e-5)


@pytest.mark.slow
def test_derivatives_from_a_state_at_rest():
    def end(y0, push):
        def f(t, y, _):
            return jnp.stack([y[1], push - y[0]])

        return jc.solve(f, y0, [0, 20], rtol=1e-6).ys[-1, 0]

    assert_allclose(jax.grad(end)(jnp.zeros(2), 0.0), [np.cos(20), np.sin(20)], atol=1e-4)
    assert_allclose(jax.jacfwd(end, 1)(jnp.zeros(2), 0.0), 1 - np.cos(20), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("count", [2, 3])
def test_the_derivative_in_time_of_an_empty_span_is_the_slope(count):
    def end(t):
        return jc.solve(lambda t, y, _: -3 * y, 2.0, jnp.full(count, t).at[0].set(0)).ys[-1]

    assert_allclose(jax.jit(jax.grad(end))(0.0), -6, rtol=1e-6)


@pytest.mark.slow
def test_work_follows_the_steps_taken():
    """Count the calls of f, which is steadier than timing them."""
    calls = []

    def f(t, y, k):
        jax.debug.callback(lambda _: calls.append(1), t)
        return -k * y

    def count(max_steps):
        calls.clear()
        jax.grad(lambda k: jc.solve(f, 1.0, [0, 1], k, max_steps=max_steps).ys[-1])(1.0)
        jax.effects_barrier()
        return len(calls)

    assert 0 < count(256) == count(16384)
