"""ROCK4: its tables, its spectral radius, its dense output and its derivatives."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from scipy.integrate import solve_ivp
from scipy.optimize import brentq

import jaxcells as jc
from jaxcells.ode.methods import rock4
from jaxcells.ode.methods.rock4_tables import MOST_STAGES, tables
from jaxcells.ode.system import System

solve = functools.partial(jc.solve, method=jc.ROCK4())

N = 40
X = np.arange(1, N) / N
RATES, MODES = np.linalg.eigh(N**2 * (np.eye(N - 1, k=1) + np.eye(N - 1, k=-1) - 2 * np.eye(N - 1)))
ROUGH = np.sin(np.pi * X) + (X < 0.3)


def heat(t, u, k):
    return k * N**2 * jnp.diff(jnp.pad(u, 1), 2)


def cooled(u0, ts, k):
    """The solution of `heat`, by its modes."""
    return (jnp.exp(k * jnp.outer(jnp.asarray(ts), RATES)) * (u0 @ MODES)[None]) @ MODES.T


def assert_close(found, expected, tolerance):
    """Each leaf, relative to its largest entry."""
    for a, b in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * np.abs(b).max())


def test_every_degree_is_stable_and_its_dense_output_magnifies_nothing(x64):
    table = tables()
    assert table.degrees[-1] + 4 == MOST_STAGES

    def step(choice, reach):
        z = -reach * jnp.linspace(0, 1, 2000) ** 2
        system = System(lambda t, y: z * y, None, None)
        return jc.ROCK4().step(system, 0.0, jnp.ones(()), jnp.ones_like(z), None, choice)[:3]

    choices = np.arange(len(table.degrees), dtype=np.int32)
    increment, _, dense = map(np.asarray, jax.jit(jax.vmap(step))(choices, table.reaches))
    for theta in np.linspace(0, 1, 11):
        inner = np.einsum("m,dmz->dz", theta ** np.arange(3), dense)
        assert np.abs(1 + theta * (increment + (1 - theta) * inner)).max() <= 1


@pytest.mark.slow
def test_the_order_is_4_and_that_of_the_dense_output_3_at_any_degree(x64):
    def exact(t):
        return jnp.stack([jnp.sin(2 * t) + 2, 1 / (1 + t)])

    def f(t, y):
        def coupling(y):
            return jnp.stack([jnp.sin(t) * y[1] - y[0] * y[1], jnp.cos(y[0]) + y[1] ** 2])

        return coupling(y) - coupling(exact(t)) + jax.jacfwd(exact)(t)

    def errors(choice, h):
        y = exact(0.3)
        step = jc.ROCK4().step(System(f, None, None), 0.3, h, y, None, choice)
        inner = y + 0.4 * (step.increment + 0.6 * 0.4 ** jnp.arange(3) @ step.dense)
        missed = jnp.stack([y + step.increment - exact(0.3 + h), inner - exact(0.3 + 0.4 * h)])
        return jnp.linalg.norm(missed, axis=1)

    each = jax.jit(jax.vmap(errors, (0, None)))
    choices = np.arange(len(tables().degrees), dtype=np.int32)
    claimed = [jc.ROCK4().order, jc.ROCK4().dense_order]
    orders = np.log2(each(choices, 0.02) / each(choices, 0.01)) - 1
    np.testing.assert_allclose(orders, np.broadcast_to(claimed, orders.shape), atol=0.2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "tolerances"), [("float32", [1e-3, 1e-5]), ("float64", [1e-3, 1e-8])]
)
def test_saves_and_gradients_are_as_accurate_as_the_tolerance(dtype, tolerances):
    ts = np.linspace(0, 0.4, 41)

    def loss(ys):
        return jnp.sum(ys[:, 7] ** 2), ys

    def found(u0, k, tol):
        return loss(solve(heat, u0, ts, k, rtol=tol, atol=tol).ys)

    with jax.enable_x64(True):
        gradient = jax.grad(lambda u0, k: loss(cooled(u0, ts, k)), (0, 1), has_aux=True)
        expected = jax.tree.map(np.asarray, gradient(ROUGH, 1.0))
    with jax.enable_x64(dtype == "float64"):
        run = jax.jit(jax.grad(found, (0, 1), has_aux=True))
        for tol in tolerances:
            results = run(ROUGH, 1.0, tol)
            assert results[1].dtype == dtype
            assert_close(results, expected, 3 * tol)


@pytest.mark.slow
def test_members_of_a_batch_take_their_own_stages_and_share_a_gradient(x64):
    """The stiffest has more stages than the way back holds at once."""
    rates, slow = np.array([1e-3, 3.0, 60.0]), RATES[-1]

    def loss(u0, k):
        # Only the slowest mode lasts, and it at a rate of 1.
        sol = solve(lambda t, u, k: heat(t, u, k) - (k * slow + 1) * u, u0, [0, 1], k, rtol=1e-5)
        return sol.ys[-1, 7], sol.stats

    def batch(u0):
        values, stats = jax.vmap(loss, (None, 0))(u0, rates)
        return values.sum(), stats

    gradient, stats = jax.jit(jax.grad(batch, has_aux=True))(ROUGH)
    expected = sum(MODES @ (np.exp(k * (RATES - slow) - 1) * MODES[7]) for k in rates)
    assert_close(gradient, expected, 1e-4)
    each = stats.evaluations / (stats.accepted + stats.rejected)
    assert each[0] < 8 and each[2] > 40


@pytest.mark.slow
def test_second_derivatives_backwards_in_time(x64):
    def found(p):
        options = {"rtol": 1e-7, "atol": 1e-7}
        return solve(heat, p[0] * ROUGH, [0, -0.05, -0.1], -p[1], **options).ys[1:, 7].prod()

    def expected(p):
        return cooled(p[0] * ROUGH, [0.05, 0.1], p[1])[:, 7].prod()

    p = jnp.array([1.0, 2.0])
    assert_close(jax.jit(jax.hessian(found))(p), jax.hessian(expected)(p), 1e-6)


@pytest.mark.slow
def test_an_event_and_the_gradient_of_its_time(x64):
    def time(u0):
        event = jc.Event(lambda t, u, _: u[20] - 0.3, terminal=True)
        return solve(heat, u0, [0, 1], 1.0, events=event, rtol=1e-7, atol=1e-7).t_end

    root = brentq(lambda t: cooled(ROUGH, [t], 1.0)[0, 20] - 0.3, 0, 1)
    of_u0, of_t = jax.grad(lambda u0, t: cooled(u0, [t], 1.0)[0, 20], (0, 1))(ROUGH, root)
    assert_close(jax.jit(jax.value_and_grad(time))(ROUGH), (root, -of_u0 / of_t), 3e-6)


@pytest.mark.slow
def test_a_radius_that_leaps_or_moves_to_another_state(x64):
    """The state is a complex pytree. One rate starts from 0, and the other jumps at a stop."""

    def rates(t, k, xp):
        return xp.stack([k * t**8, xp.where(t < 0.5, k / 100, k * (1 - t))])

    def f(t, y, k):
        return {"z": -rates(t, k, jnp) * (y["z"] - 1) + 1j * y["z"]}

    ts, y0 = np.linspace(0, 1, 21), np.array([2, 1j])
    run = jax.jit(lambda k: solve(f, {"z": y0}, ts, k, stops=[0.5], rtol=1e-6, atol=1e-6))
    for k in (0.0, 1e2, 1e5):
        expected = solve_ivp(
            lambda t, z, k=k: -rates(t, k, np) * (z - 1) + 1j * z,
            *((0, 1), y0, "BDF", ts),
            rtol=1e-9,
            atol=1e-9,
        )
        sol = run(k)
        assert_close(sol.ys["z"], expected.y.T, 5e-6)
        assert sol.stats.accepted < 1000  # Five stages would be stable only in 3,000 steps.


@pytest.mark.slow
def test_a_jump_of_f_is_seen_wherever_in_a_step_it_falls(x64):
    def time_above(level, k):
        def f(t, y, _):
            return jnp.stack([1.0, jnp.where(y[0] > level, 1.0, 0.0), -k * y[2]])

        return solve(f, jnp.zeros(3), [0, 1], rtol=1e-6, atol=1e-6).y_end[1]

    levels, rates = np.linspace(0.05, 0.95, 120), np.tile([1, 1e3, 1e5], 40)
    np.testing.assert_allclose(jax.jit(jax.vmap(time_above))(levels, rates), 1 - levels, atol=3e-5)


@pytest.mark.slow
def test_no_slope_and_an_infinite_slope():
    def f(t, y, k):
        return jnp.stack([-k * jnp.sqrt(y[0]), jnp.cos(t) - k * (y[1] - jnp.sin(t))])

    sol = jax.jit(jax.vmap(lambda k: solve(f, jnp.zeros(2), [0, 1], k, rtol=1e-4)))(
        jnp.array([0, 1e3])
    )
    np.testing.assert_allclose(sol.y_end, [[0, np.sin(1)]] * 2, atol=2e-4)


@pytest.mark.slow
def test_a_custom_vjp_has_its_radius_by_differences():
    diffuse = jax.custom_vjp(lambda u: heat(0, u, 1))
    diffuse.defvjp(lambda u: (diffuse(u), None), lambda _, cotangent: (diffuse(cotangent),))

    def loss(u0):
        sol = solve(lambda t, u, _: diffuse(u), u0, [0, 0.2])
        return sol.y_end[7], sol.stats

    gradient, stats = jax.jit(jax.grad(loss, has_aux=True))(ROUGH)
    assert_close(gradient, MODES @ (np.exp(0.2 * RATES) * MODES[7]), 1e-3)
    assert stats.accepted < 0.2 * -RATES[0] / 10  # Five stages would be stable up to 6.


@pytest.mark.slow
def test_a_fixed_step_is_stable_or_fails(x64):
    def run(k, growth, turning):
        def f(t, u, _):
            return heat(t, u, k * jnp.exp(growth * t)) + 1j * turning * u

        return solve(f, MODES[:, -1] + 0j, [0, 0.1], fixed_steps=10, throw=False)

    # Stable; beyond the longest recurrence; a radius that outruns its estimate; off the real axis.
    cases = np.array([[1, 0, 0], [200, 0, 0], [1, 50, 0], [0, 0, 500]], float)
    sol = jax.jit(jax.vmap(run))(*cases.T)
    assert sol.ok.tolist() == [True, False, False, False]
    assert_close(sol.y_end[0], cooled(MODES[:, -1], [0.1], 1.0)[0], 1e-5)


@pytest.mark.slow
def test_devices_with_different_stages_share_a_gradient():
    rates, mesh = np.array([0.01, 0.1, 0.5, 2.0]), jax.make_mesh((4,), ("x",))

    def loss(scale, k):
        end = solve(lambda t, u, k: heat(t, u, k) * scale, ROUGH, [0, 0.1], k[0]).y_end
        return jax.lax.psum(end[7], "x")

    with jax.set_mesh(mesh):
        sharded = jax.shard_map(loss, in_specs=(P(), P("x")), out_specs=P())
        found = jax.jit(jax.grad(sharded))(np.ones(N - 1), jax.device_put(rates, P("x")))
    expected = jax.grad(lambda s: sum(cooled(ROUGH, [0.1], s * k)[0, 7] for k in rates))(1.0)
    assert_close(found.sum(), expected, 1e-3)


def test_the_cost_model_follows_the_tables():
    table, h_rho = tables(), np.geomspace(0.1, rock4.REACH * 0.999, 50)
    taken = table.degrees[np.searchsorted(table.reaches, 1.15 * h_rho)] + 5
    np.testing.assert_allclose(rock4.stages(h_rho), taken, rtol=0.1)
