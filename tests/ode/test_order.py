"""Each method shows its order, on a non-autonomous problem with a known solution."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import solve_ivp

import jaxcells as jc
from jaxcells.ode.system import System
from jaxcells.testing import check_solve

pytestmark = pytest.mark.usefixtures("x64")


def exact(t):
    return jnp.stack([jnp.sin(2 * t) + 2, jnp.exp(-t) * jnp.cos(t), 1 / (1 + t**2)])


def coupling(t, y):
    return jnp.stack([-y[0] * y[1] + jnp.sin(t) * y[2], y[2] ** 2 - y[1], jnp.cos(y[0]) - 2 * y[2]])


def f(t, y, _):
    """Nonlinear in y and in t, and forced so that `exact` solves it."""
    return coupling(t, y) - coupling(t, exact(t)) + jax.jvp(exact, (t,), (jnp.ones_like(t),))[1]


def slope(sizes, errors):
    return np.polyfit(np.log(sizes), np.log(errors), 1)[0]


@pytest.mark.parametrize(
    ("method", "order"),
    [
        *[(jc.Rosenbrock23(), 2), (jc.Rodas4(), 4), (jc.Rodas5P(), 5), (jc.Tsit5(), 5)],
        *[(jc.Euler(), 1), (jc.Heun(), 2), (jc.RK4(), 4), (jc.Dopri5(), 5), (jc.DOP853(), 8)],
    ],
    ids=repr,
)
@pytest.mark.slow(newest=True)
def test_order_of_convergence(method, order):
    @jax.jit
    def error(ts):
        end = jc.solve(f, exact(0.0), ts, method=method, fixed_steps=1).ys[-1]
        return jnp.linalg.norm(end - exact(1.0))

    counts = np.array([8, 12, 16] if order == 8 else [64, 96, 128])  # More would reach rounding.
    # Repeating the last time gives every run one shape, and so one compilation.
    errors = [error(np.minimum(np.arange(129) / count, 1)) for count in counts]
    assert slope(1 / counts, errors) == pytest.approx(order, abs=0.25)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "order"),
    [
        *[(jc.Rosenbrock23(), 2), (jc.Rodas4(), 3), (jc.Rodas5P(), 4), (jc.Tsit5(), 4)],
        *[(jc.Euler(), 1), (jc.Heun(), 2), (jc.RK4(), 3), (jc.Dopri5(), 4), (jc.DOP853(), 7)],
    ],
    ids=repr,
)
def test_order_of_dense_output(method, order):
    @jax.jit
    def error(h):
        ts = 0.3 + h * jnp.array([0, 0.2, 0.45, 0.8, 1])
        if method.adaptive:
            sol = jc.solve(f, exact(0.3), ts, method=method, dt0=h, rtol=1, atol=1)
            ys = sol.ys[1:-1]
        else:
            sol = jc.solve(f, exact(0.3), ts[::4], method=method, fixed_steps=1, dense=True)
            ys = sol.evaluate(ts[1:-1])
        return jnp.linalg.norm(ys - exact(ts[1:-1]).T), sol.stats.accepted

    sizes = np.array([0.05, 0.04, 0.03] if order == 7 else [0.02, 0.01, 0.005])
    errors, steps = np.array([error(h) for h in sizes]).T
    assert (steps == 1).all()
    assert slope(sizes, errors) == pytest.approx(order + 1, abs=0.25)
    assert method.dense_rows + 1 == order


@pytest.mark.parametrize(
    ("method", "orders"), [(jc.Tsit5(), [5]), (jc.Dopri5(), [5]), (jc.DOP853(), [6, 4])], ids=repr
)
def test_order_of_the_error_estimates(method, orders):
    @jax.jit
    def estimates(h):
        step = method.step(
            System(lambda t, y: f(t, y, None), None, None), 0.3, h, exact(0.3), None, None
        )
        return jnp.linalg.norm(jnp.stack(step.estimates or [step.error]), axis=1)

    sizes = np.array([0.02, 0.01, 0.005])
    assert_allclose(slope(sizes, [estimates(h) for h in sizes]), orders, atol=0.25)


def kepler(t, y, _=None):
    return jnp.stack([y[2], y[3], *(-y[:2] / (y[0] ** 2 + y[1] ** 2) ** 1.5)])


ORBIT = np.array([0.5, 0, 0, 3**0.5])  # of eccentricity 1/2, and period 2π


@pytest.mark.parametrize(
    ("method", "name", "evaluations"), [(jc.Dopri5(), "RK45", 7), (jc.DOP853(), "DOP853", 16)]
)
def test_a_step_is_that_of_scipy(method, name, evaluations):
    ts, loose = np.linspace(0, 0.3, 7), {"rtol": 1, "atol": 1}
    sol = jc.solve(kepler, ORBIT, ts, method=method, dt0=0.3, **loose)
    peer = solve_ivp(jax.jit(kepler), (0, 0.3), ORBIT, name, ts, first_step=0.3, **loose)
    assert_allclose(sol.ys, peer.y.T, rtol=0, atol=1e-13)
    assert sol.stats.evaluations == peer.nfev == evaluations


def test_dop853_needs_under_half_the_evaluations_of_tsit5():
    def orbit(method, tolerance):
        ts, tolerances = [0, 2 * np.pi], {"rtol": tolerance, "atol": tolerance}
        sol = jc.solve(kepler, ORBIT, ts, method=method, **tolerances)
        return abs(sol.ys[-1] - ORBIT).max(), sol.stats

    (error, stats), (other, others) = orbit(jc.DOP853(), 5e-11), orbit(jc.Tsit5(), 5e-11)
    assert error < 1e-8 and error < other
    assert stats.evaluations < others.evaluations / 2
    assert stats.evaluations == 1 + 12 * (stats.accepted + stats.rejected)  # with no dense output


def test_dop853_keeps_its_saves_accurate_at_the_edge_of_stability():
    """Judged by the ends of its steps alone, they are 130 tolerances off."""

    def follower(t, y, _=None):
        return jnp.stack([-100 * (y[0] - y[1] ** 2), y[2], (1 - y[1] ** 2) * y[2] - y[1]])

    y0, ts = np.array([0, 2.0, 0]), np.linspace(0, 10, 400)
    peer = solve_ivp(jax.jit(follower), (0, 10), y0, "LSODA", ts, rtol=1e-8, atol=1e-8)
    sol = jc.solve(follower, y0, ts, method=jc.DOP853(), rtol=1e-3, atol=1e-3)
    assert_allclose(sol.ys, peer.y.T, rtol=1e-2, atol=1e-2)


@pytest.mark.slow
def test_dop853_controls_the_derivatives_of_a_solution_at_rest():
    def end(a):
        def forced(t, y, a):
            return a * jnp.cos(5 * t) - y

        return jc.solve(forced, 0.0, [0, 5, 10], a, method=jc.DOP853(), rtol=1e-8, atol=1e-9).ys

    ts = np.array([0, 5, 10])
    response = (np.cos(5 * ts) + 5 * np.sin(5 * ts) - np.exp(-ts)) / 26
    assert_allclose(jax.jacfwd(end)(0.0), response, rtol=0, atol=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "steps", "tolerance"),
    [(jc.DOP853(), None, 1e-10), (jc.Euler(), 2000, 5e-3)],
    ids=repr,
)
def test_a_bounce_and_its_gradient(method, steps, tolerance):
    bounce = jc.Event(
        lambda t, y, g: y[0], effect=lambda t, y, g: y * jnp.array([1, -1]), direction=-1
    )

    def height(g, end):
        y0, ts = jnp.array([1.0, 0]), jnp.stack([0, end])
        options = {"method": method, "fixed_steps": steps, "events": bounce}
        return jc.solve(lambda t, y, g: jnp.stack([y[1], -g]), y0, ts, g, **options).ys[-1, 0]

    def expected(g, end):
        return 1 - g * (end - 2 * jnp.sqrt(2 / g)) ** 2 / 2

    got, want = (jax.value_and_grad(h, (0, 1))(2.0, 1.7) for h in (height, expected))
    assert_allclose(jax.tree.leaves(got), jax.tree.leaves(want), rtol=0, atol=tolerance)
    if method == jc.Euler():  # Its straight lines would leave out the curvature of the fall.
        with pytest.raises(ValueError, match="order 2 through an Event; expected at most 1"):
            jax.eval_shape(jax.hessian(height), 2.0, 1.7)


@pytest.mark.slow
def test_euler_has_the_second_derivative_in_time_of_its_steps():
    def end(t, dense=False):
        options = {"method": jc.Euler(), "fixed_steps": 10, "dense": dense}
        return jc.solve(lambda t, y, _: -y, 1.0, jnp.stack([0, t]), **options).ys[-1]

    assert_allclose(jax.hessian(end)(1.0), 0.9**9)  # of (1 − t / 10) ** 10
    with pytest.raises(ValueError, match="order 2 in ts or stops; expected at most 1"):
        jax.eval_shape(jax.hessian(lambda t: end(t, dense=True)), 1.0)


@pytest.mark.parametrize("method", [jc.RK4(), jc.Euler()], ids=repr)
def test_a_method_with_no_error_estimate_needs_fixed_steps(method):
    with pytest.raises(ValueError, match="no error estimate, without fixed_steps"):
        jc.solve(f, exact(0.0), [0, 1], method=method)
    with pytest.raises(ValueError, match="no error estimate, without fixed_steps"):
        jc.NeuralODE(jc.Dense(2, 2), method=method)
    with pytest.raises(ValueError, match=r"steady_state: .* expected an adaptive method"):
        jc.steady_state(f, exact(0.0), method=method)


@pytest.mark.slow
def test_check_solve_has_an_adaptive_reference_for_euler():
    with pytest.raises(AssertionError, match=r"Blame fixed_steps: 4 is too few.* use Tsit5"):
        check_solve(lambda t, y, k: -k * y, 1.0, [0, 1], 2.0, method=jc.Euler(), fixed_steps=4)
