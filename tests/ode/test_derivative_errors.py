"""A derivative is as accurate as the solution, also where the solution says nothing about it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import solve_ivp

import jaxcells as jc

pytestmark = pytest.mark.usefixtures("x64")

ADJOINT = jc.InterpolatingAdjoint()
# y′ = −y + cos 5t from y(0) = 0, at t = 10.
RESPONSE = (np.cos(50) + 5 * np.sin(50) - np.exp(-10)) / 26


def van_der_pol(t, y, eps):
    return jnp.stack([y[1], ((1 - y[0] ** 2) * y[1] - y[0]) / eps])


@functools.cache
def van_der_pol_slopes(ts, eps=1e-6):
    """∂y₁(t)/∂y₁(0), by central differences of SciPy's solutions."""

    def solved(start):
        def f(t, y):
            return [y[1], ((1 - y[0] ** 2) * y[1] - y[0]) / eps]

        return solve_ivp(f, (0, 2), [start, 0], "LSODA", ts, rtol=1e-13, atol=1e-13).y[0]

    return (solved(2 + 2e-5) - solved(2 - 2e-5)) / 4e-5


@pytest.mark.slow
@pytest.mark.parametrize("transform", [jax.jacfwd, jax.jacrev], ids=["forward", "reverse"])
@pytest.mark.parametrize("count", [2, 21], ids=["one save", "inner saves"])
def test_across_the_jumps_of_a_relaxation_oscillator(transform, count):
    ts = tuple(np.linspace(0, 2, count))

    @jax.jit
    @transform
    def slopes(start, rtol, atol):
        return jc.solve(van_der_pol, jnp.stack([start, 0]), ts, 1e-6, rtol=rtol, atol=atol).ys[:, 0]

    assert_allclose(slopes(2.0, 1e-3, 1e-6)[-1], 1.33921, atol=1e-2)
    assert_allclose(slopes(2.0, 1e-6, 1e-6)[-1], 1.33921, atol=1e-4)
    assert_allclose(slopes(2.0, 1e-8, 1e-8), van_der_pol_slopes(ts), rtol=2e-5)


@pytest.mark.slow
def test_saves_inside_a_jump_do_not_spoil_later_ones():
    ts = np.concatenate([[0], np.linspace(0.807, 0.8072, 2001), [2]])

    def end(start):
        return jc.solve(van_der_pol, jnp.stack([start, 0]), ts, 1e-6, rtol=1e-6).ys[:, 0]

    values, slopes = jax.jvp(end, (2.0,), (1.0,))
    assert (np.abs(values) < 0.9).any()
    assert_allclose(slopes[-1], 1.33921, atol=1e-4)


@pytest.mark.slow
def test_derivatives_that_are_zero_stay_exactly_so_without_a_fast_jump():
    def ends(rates):
        return jc.solve(lambda t, y, k: -k * y, jnp.ones(2), [0, 1, 5], rates).ys

    slopes = jax.jacfwd(ends)(jnp.array([1.0, 30]))
    assert not slopes[:, 0, 1].any() and not slopes[:, 1, 0].any() and slopes[1:, 0, 0].all()


def forced(amplitude, **options):
    return jc.solve(lambda t, y, a: a * jnp.cos(5 * t) - y, 0.0, [0, 10], amplitude, **options).ys[
        -1
    ]


@pytest.mark.slow
@pytest.mark.parametrize("method", [jc.Rodas5P(), jc.Tsit5()], ids=repr)
def test_a_second_derivative_at_rest(method):
    curvature = jax.jit(jax.hessian(lambda a, rtol: forced(a**2, rtol=rtol, method=method)))
    for rtol in (1e-3, 1e-6):
        assert_allclose(curvature(0.0, rtol), 2 * RESPONSE, atol=2 * rtol)


@pytest.mark.slow
def test_a_second_derivative_that_only_f_makes():
    def end(p):
        f = lambda t, y, p: p[0] * p[1] * jnp.cos(5 * t) - y  # noqa: E731
        return jc.solve(f, 0.0, [0, 10], p, rtol=1e-5).ys[-1]

    assert_allclose(jax.hessian(end)(jnp.zeros(2)), RESPONSE * (1 - np.eye(2)), atol=2e-5)


@pytest.mark.slow
def test_a_third_derivative_at_rest():
    def end(a):
        f = lambda t, y, a: a**3 * jnp.cos(5 * t) - y  # noqa: E731
        return jc.solve(f, 0.0, [0, 10], a, method=jc.Tsit5(), rtol=1e-5, max_steps=1000).ys[-1]

    assert_allclose(jax.jacfwd(jax.jacfwd(jax.jacfwd(end)))(0.0), 6 * RESPONSE, atol=1e-4)


@pytest.mark.slow
def test_a_derivative_in_time_beyond_the_dense_output_is_refused():
    def end(t):
        return jc.solve(lambda t, y, _: -y, 1.0, jnp.stack([0, t]), method=jc.Rosenbrock23()).ys[-1]

    with pytest.raises(ValueError, match="order 3 in ts or stops; expected at most 2"):
        jax.eval_shape(jax.jacfwd(jax.jacfwd(jax.jacfwd(end))), 1.0)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("others", [1, 20], ids=["own probes", "a shared probe"])
def test_a_large_input_does_not_hide_a_small_one(others, dtype):
    def end(large, p):
        def f(t, y, p):
            return jnp.append(0 * y[:-1], p * jnp.cos(5 * t) - y[-1])

        return jc.solve(f, jnp.pad(large, (0, 1)), [0, 10], p).ys[-1, -1]

    _, slope = jax.grad(end, (0, 1))(jnp.full(others, 1e5, dtype), jnp.zeros((), dtype))
    assert_allclose(slope, RESPONSE, atol=1e-3)


def test_a_large_derivative_does_not_hide_a_small_one_of_the_same_state():
    def end(p):
        f = lambda t, y, p: p[1] * jnp.cos(5 * t) - p[0] * y  # noqa: E731
        return jc.solve(f, 1e8, [0, 10], p).ys[-1]

    assert_allclose(jax.grad(end)(jnp.array([1.0, 0]))[1], RESPONSE, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("wave", [np.sin, np.cos])
def test_derivatives_between_steps(wave):
    ts = np.linspace(0, 10, 41)

    def algebraic(a):
        def f(t, y, a):
            return jnp.stack([-y[0], a * getattr(jnp, wave.__name__)(7 * t) - y[1]])

        y0 = jnp.stack([1, a * wave(0)])
        return jc.solve(f, y0, ts, a, mass_matrix=np.diag([1.0, 0]), rtol=1e-6).ys[:, 1]

    assert_allclose(jax.jacfwd(algebraic)(0.0), wave(7 * ts), atol=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("method", [jc.Rodas5P(), jc.Tsit5()], ids=repr)
def test_the_adjoint_sees_what_the_solve_saw(method):
    def end(a):
        f = lambda t, y, a: a * jnp.exp(-(((t - 0.3) / 0.05) ** 2)) - 0.1 * y  # noqa: E731
        return jc.solve(f, 0.0, [0, 10], a, method=method, adjoint=ADJOINT).ys[-1]

    exact = 0.05 * np.sqrt(np.pi) * np.exp(-0.97 + 0.0025**2)
    assert_allclose([jax.grad(end)(a) for a in (1.0, 0.0)], exact, rtol=2e-3)


@pytest.mark.slow
def test_the_adjoint_across_the_jumps_of_a_relaxation_oscillator():
    def end(start, rtol):
        y0 = jnp.stack([start, 0])
        return jc.solve(van_der_pol, y0, [0, 1, 2], 1e-6, rtol=rtol, adjoint=ADJOINT).ys[-1, 0]

    assert_allclose(jax.grad(end)(2.0, 1e-3), 1.33921, atol=1e-2)
    assert_allclose(jax.grad(end)(2.0, 1e-7), 1.33921, atol=1e-4)
