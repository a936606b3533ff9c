"""Derivatives where f jumps, with nothing declared."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import solve_ivp

import jaxcells as jc
from jaxcells.ode.events import saltation as module

pytestmark = pytest.mark.usefixtures("x64")

TIGHT = {"rtol": 1e-7, "atol": 1e-9}


def end(f, k, y0=0.0, ts=(0, 2), **options):
    return jc.solve(f, y0, ts, k, **{"method": jc.Tsit5()} | TIGHT | options).ys[-1]


# Each is y′ = k below y = 1, and 1 above. From 0, y(2) = 3 − 1/k.
LEVELS = {
    "where": lambda t, y, k: jnp.where(y < 1, k, 1),
    "twice": lambda t, y, k: k * (y < 1) + (y >= 1) * (2 * y > 2),
    "cond": lambda t, y, k: jax.lax.cond(y < 1, lambda: k, lambda: 1.0),
    "inside cond": lambda t, y, k: jax.lax.cond(t < 9, lambda: jnp.where(y < 1, k, 1), lambda: y),
    "sign": lambda t, y, k: (k + 1 - (k - 1) * jnp.sign(y - 1)) / 2,
    "floor": lambda t, y, k: k + (1 - k) * jnp.floor((y + 2) / 3),
    "cast": lambda t, y, k: jnp.array([k, 1, 1])[y.astype(int)],
    "table": lambda t, y, k: jc.Path([-1.0, 1], jnp.array([k, 1]), kind="hold")(y),
    "mod": lambda t, y, k: jnp.where((y + 4) % 5 > 3.5, k, 1),
    "searchsorted": lambda t, y, k: jnp.array([5, k, 1, 7])[
        jnp.searchsorted(jnp.array([-1, 1, 9.0]), y)
    ],
}


@pytest.mark.slow
@pytest.mark.parametrize("f", LEVELS.values(), ids=LEVELS)
def test_a_jump_at_a_state(f):
    assert_allclose(jax.grad(end, 1)(f, 2.0), 0.25, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("transform", "options"),
    [
        (jax.jacfwd, {"method": jc.Rodas5P()}),
        (jax.grad, {"method": jc.Rosenbrock23()}),
        (jax.grad, {"adjoint": jc.InterpolatingAdjoint()}),
        (jax.grad, {"method": jc.Rodas4(), "mass_matrix": 1.0}),
        (jax.grad, {"events": jc.Event(lambda t, y, k: y - 1)}),
        (jax.jacfwd, {"events": jc.Event(lambda t, y, k: y - 1), "method": jc.Rodas5P()}),
    ],
    ids=["Rodas5P", "Rosenbrock23", "adjoint", "mass", "declared too", "declared, Rodas5P"],
)
def test_with_every_option(transform, options):
    assert_allclose(transform(lambda k: end(LEVELS["where"], k, **options))(2.0), 0.25, rtol=1e-4)


@pytest.mark.slow
def test_backwards_and_with_fixed_steps():
    back = jax.grad(lambda y: end(LEVELS["where"], 2.0, y, (2, 0)))(2.5)
    assert_allclose(back, 2, rtol=1e-4)
    assert_allclose(
        jax.grad(lambda k: end(LEVELS["where"], k, fixed_steps=999))(2.0), 0.25, atol=1e-2
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "stops", [lambda k: None, lambda k: [0.7], lambda k: k[None]], ids=["none", "held", "moving"]
)
def test_a_jump_at_a_time(stops):
    f = lambda t, y, k: jnp.where(t < k, 1, 0) - y  # noqa: E731
    assert_allclose(jax.grad(lambda k: end(f, k, stops=stops(k)))(0.7), np.exp(-1.3), rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("levels", [[1.0, 1, 1], [0.5, 1.5, 9]], ids=["together", "apart"])
def test_a_vector_comparison_in_a_batch(levels):
    def ends(level):
        return end(lambda t, y, c: jnp.where(y < c, 2, 1), level, jnp.zeros(3))

    batch = jnp.array([levels, [9, 9, 9]])
    expected = jax.vmap(jnp.diag)(0.5 * (batch < 4))
    assert_allclose(jax.vmap(jax.jacrev(ends))(batch), expected, atol=1e-4)


@pytest.mark.slow
def test_an_oscillator_with_a_relay():
    def solved(k):
        t, y, side = 0, [1.0, 0], 1
        while t < 10:
            crossing = lambda t, y: y[0]  # noqa: E731
            crossing.terminal, crossing.direction = True, -side
            push = -k if side > 0 else 1
            f = lambda t, y, push=push: [y[1], push - 0.1 * y[1]]  # noqa: E731
            piece = solve_ivp(f, (t, 10), y, "DOP853", events=crossing, rtol=1e-12, atol=1e-12)
            t, y, side = piece.t[-1], piece.y[:, -1], -side
        return y

    f = lambda t, y, k: jnp.stack([y[1], jnp.where(y[0] > 0, -k, 1) - 0.1 * y[1]])  # noqa: E731
    got = jax.jacrev(lambda k: end(f, k, jnp.array([1.0, 0]), (0, 10), rtol=1e-9))(2.0)
    assert_allclose(got, (solved(2 + 1e-5) - solved(2 - 1e-5)) / 2e-5, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("method", [jc.Rosenbrock23(), jc.Rodas5P(), jc.Tsit5()], ids=repr)
def test_sliding_along_a_switch_is_a_failure(method):
    def stuck(y0):
        f = lambda t, y, _: -jnp.sign(y)  # noqa: E731
        return jc.solve(f, y0, [0, 1.5], method=method, atol=1e-3).ys[-1]

    with pytest.raises(jc.SolveError, match="slides along a switch"):
        jax.grad(stuck)(1.0)


@pytest.mark.slow
def test_sticking_to_a_switch_is_right():
    f = lambda t, y, k: jnp.where(y > 0, -k, 0)  # noqa: E731
    assert_allclose(jax.grad(end, (1, 2))(f, 2.0, 1.0), 0, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("activation", "searched"),
    [
        (jax.nn.leaky_relu, False),
        (jax.nn.elu, False),
        (lambda x: jnp.where(x > 0.1 * x, x, 0.1 * x), False),
        (lambda x: x * (x > 0), False),
        (lambda x: jnp.where(x**3 + x > 2, x**2, 2 * x - x**3), True),
    ],
    ids=["leaky_relu", "elu", "maximum", "mask", "hard to see"],
)
def test_a_kink_adds_nothing(activation, searched, monkeypatch):
    calls, saltation = [], module.saltation
    monkeypatch.setattr(module, "saltation", lambda *a: calls.append(1) or saltation(*a))

    def solved(y0):
        return end(lambda t, y, _: 1.2 - 0.2 * activation(y), None, y0, fixed_steps=7)

    slope = jax.grad(solved)(-0.5)
    assert bool(calls) == searched
    assert_allclose(slope, (solved(-0.5 + 1e-6) - solved(-0.5 - 1e-6)) / 2e-6, rtol=1e-6)


@pytest.mark.slow
def test_surrogate_gradients_stay():
    spike = jax.custom_jvp(lambda x: (x > 0).astype(float))
    spike.defjvps(lambda dx, _, x: 0.25 * dx)

    def straight_through(x):
        return x / 4 + jax.lax.stop_gradient((x > 0) - x / 4)

    for step in (spike, straight_through):
        assert_allclose(jax.grad(end, 1)(lambda t, y, k, s=step: s(t - k), 0.7), -0.5, rtol=1e-6)


@pytest.mark.slow
def test_a_smooth_function_has_a_second_derivative():
    def f(t, y, k):
        return jax.nn.softplus(y) * jax.nn.softmax(y) * jnp.abs(k) * jnp.where(t < 1, 1, 2)

    assert jax.eval_shape(jax.hessian(lambda k: end(f, k, jnp.ones(2))), 0.5).shape == (2,)


@pytest.mark.slow
@pytest.mark.parametrize("rtol", [1e-3, 1e-5])
def test_an_explicit_step_across_a_jump_is_short(rtol):
    """y reaches 1 at t = 1 / 2k, and then grows as eᵗ."""

    def end(k):
        options = {"method": jc.Tsit5(), "rtol": rtol}
        return jc.solve(lambda t, y, _: jnp.where(y < 1, 2 * k, y), 0.0, [0, 2], **options).ys[-1]

    assert_allclose(jax.grad(end)(1.0), np.exp(1.5) / 2, rtol=20 * rtol)
