"""Right-hand sides with infinite slopes, derivatives of their own, or states that are exactly 0."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxcells as jc
from jaxcells.testing.trial import quick_jit

pytestmark = pytest.mark.usefixtures("x64")

STIFF = [jc.Rosenbrock23(), jc.Rodas4(), jc.Rodas5P()]


@pytest.mark.slow
@pytest.mark.parametrize("transform", [jax.jacfwd, jax.grad], ids=["forward", "reverse"])
@pytest.mark.parametrize(
    ("function", "power", "method"),
    [
        (lambda y: y**1.5, 1.5, jc.Rodas5P()),
        (jnp.sqrt, 0.5, jc.Rodas5P()),
        (jnp.cbrt, 1 / 3, jc.Tsit5()),
    ],
    ids=["pow", "sqrt", "cbrt"],
)
def test_derivatives_from_a_point_of_infinite_slope(function, power, method, transform):
    def end(k):
        f = lambda t, y, k: jnp.stack([k, function(y[0])])  # noqa: E731
        return jc.solve(f, jnp.zeros(2), [0, 1], k, method=method, rtol=1e-5).ys[-1, 1]

    assert_allclose(transform(end)(1.0), power / (power + 1), rtol=1e-4)


@pytest.mark.slow
def test_a_derivative_that_is_infinite_is_not_finite():
    def end(a):
        return jc.solve(lambda t, y, a: jnp.sqrt(a) - y, 0.0, [0, 1], a).ys[-1]

    assert not np.isfinite([jax.jacfwd(end)(0.0), jax.grad(end)(0.0)]).any()


def tank(t, y, k):
    """It runs dry at t = 2/k. A second, fast variable follows the outflow, and a third sums it."""
    outflow = k * jnp.sqrt(jnp.maximum(y[0], 0))
    return jnp.stack([-outflow, 1e6 * (outflow - y[1]), y[1]])


@pytest.mark.slow
@pytest.mark.parametrize("method", STIFF, ids=repr)
def test_a_tank_runs_dry(method):
    sol = jc.solve(tank, jnp.array([1.0, 0, 0]), [0, 1, 3], 1.0, method=method, rtol=1e-5)
    assert_allclose(sol.ys, [[1, 0, 0], [0.25, 0.5, 0.75], [0, 0, 1]], atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("transform", [jax.jacfwd, jax.jacrev], ids=["forward", "reverse"])
def test_derivatives_of_a_tank_that_runs_dry(transform):
    def drained(k):
        return jc.solve(tank, jnp.array([1.0, 0, 0]), [0, 1, 3], k, rtol=1e-5).ys[:, 2]

    assert_allclose(transform(drained)(1.0), [0, 0.5, 0], atol=1e-3)


@pytest.mark.parametrize("y0", [0.0, 1e-300, 1e-12])
def test_an_infinite_slope_does_not_freeze_the_solution(y0):
    root = np.sqrt(jc.solve(lambda t, y, _: 1 - jnp.sqrt(y), y0, [0, 2]).ys[-1])
    assert_allclose(-2 * (root + np.log(1 - root)), 2, rtol=1e-3)


def test_an_infinite_slope_in_time():
    assert_allclose(jc.solve(lambda t, y, _: jnp.sqrt(t), 0.0, [0, 1]).ys[-1], 2 / 3, rtol=1e-3)


def step_with_surrogate(width):
    step = jax.custom_jvp(lambda x: (x > 0).astype(x.dtype))
    step.defjvps(lambda dx, _, x: dx / (1 + width * jnp.abs(x)) ** 2)
    return step


@pytest.mark.parametrize(
    ("f", "jac"),
    [
        (lambda t, y, _: 1 - 1e6 * step_with_surrogate(1)(y - 2), None),
        (lambda t, y, _: 1 - 1e9 * (y - jax.lax.stop_gradient(y)), None),
        (lambda t, y, _: 1 + 0 * y, lambda t, y, _: -1e7),
        (lambda t, y, _: 1 + 0 * y, lambda t, y, _: -1e30),
    ],
    ids=["surrogate", "stop_gradient", "jac", "absurd jac"],
)
def test_a_jacobian_that_would_freeze_the_state_is_named(f, jac):
    with pytest.raises(jc.SolveError, match="Jacobian is far stiffer than f"):
        jc.solve(f, 0.0, [0, 1], jac=jac, method=jc.Rodas5P())


@pytest.mark.slow
def test_a_true_jacobian_raises_no_alarm():
    def robertson(t, y, _):
        a, b, c = 0.04 * y[0], 3e7 * y[1] ** 2, 1e4 * y[1] * y[2]
        return jnp.stack([c - a, a - b - c, b])

    y0, ts = jnp.array([1.0, 0, 0]), [0, 1e11]
    plain = jc.solve(robertson, y0, ts, atol=1e-12)
    given = jc.solve(robertson, y0, ts, atol=1e-12, jac=jax.jacfwd(robertson, 1))
    assert given.stats == plain.stats


@jax.custom_vjp
def tanh(x):
    return jnp.tanh(x)


tanh.defvjp(lambda x: (jnp.tanh(x), x), lambda x, g: (g / jnp.cosh(x) ** 2,))


def through_custom_vjp(k, method=jc.Tsit5(), **options):  # noqa: B008
    return jc.solve(lambda t, y, k: -k * tanh(y), 1.0, [0, 1], k, method=method, **options).ys[-1]


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"adjoint": jc.InterpolatingAdjoint()},
        {"method": jc.Rodas5P(), "jac": lambda t, y, k: -k / jnp.cosh(y) ** 2},
    ],
    ids=["Tsit5", "adjoint", "jac"],
)
def test_reverse_mode_through_a_custom_vjp(options):
    slope = jax.vmap(jax.grad(lambda k: through_custom_vjp(k, rtol=1e-6, **options)))(jnp.ones(2))
    assert_allclose(slope, -np.tanh(np.arcsinh(np.sinh(1) / np.e)), rtol=1e-5)


@pytest.mark.parametrize(
    "function",
    [
        jax.jacfwd(through_custom_vjp),
        lambda k: jax.jvp(through_custom_vjp, (k,), (k,)),
        lambda k: through_custom_vjp(k, jc.Rodas5P()),
    ],
    ids=["jacfwd", "jvp", "Rodas5P"],
)
def test_forward_mode_through_a_custom_vjp_names_the_way_out(function):
    with pytest.raises(TypeError, match="got a custom_vjp function.*custom_jvp instead"):
        function(1.0)


@pytest.mark.slow
@pytest.mark.parametrize("copies", [1, 15], ids=["inverted", "factored"])
@pytest.mark.parametrize("order", [1, -1], ids=["predators first", "prey first"])
def test_an_extinct_species_stays_so(order, copies):
    def f(t, y, k):
        young, adults, prey = y[::order]
        rates = [
            adults * prey - young,
            young - 0.3 * adults,
            prey * (1 - prey - k * (young + adults)),
        ]
        return jnp.stack(rates[::order])

    y0 = np.repeat(np.array([[0], [0], [0.1]])[::order], copies, 1)
    for k in (20.0, 3e3, 7e8):
        for method in STIFF[1:]:
            young, adults, prey = jc.solve(f, y0, [0, 400], k, method=method).ys[-1][::order]
            assert not young.any() and not adults.any()
            assert_allclose(prey, 1, rtol=1e-3)


@pytest.mark.slow(newest=True)
@pytest.mark.parametrize(
    "ramp",
    [
        lambda x: jnp.stack([x, 0 * x]).max(),
        lambda x: -jnp.stack([jnp.stack([-x, 0 * x])] * 2).min(),
    ],
    ids=["max", "min of ties"],
)
def test_the_derivative_of_an_extreme_survives_rounding(ramp):
    """The code generator of `quick_jit` computes x twice, and rounds it in two ways."""

    def end(k):
        options = {"method": jc.Tsit5(), "rtol": 1e-7, "atol": 1e-9}
        return jc.solve(lambda t, y, k: k + ramp(y - 1), 0.1, [0, 2], k, **options).ys[-1]

    for derivative in jax.jacfwd, jax.grad:  # y reaches 1 at t = 0.9 / k.
        assert_allclose(quick_jit(derivative(end))(1.5), 1.6 * np.exp(1.4) - 1, rtol=1e-4)
