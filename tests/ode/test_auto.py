"""The default method: which phases run, and that values and derivatives cross their borders."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.linalg import expm

import jaxcells as jc
from jaxcells.core import memory

pytestmark = pytest.mark.usefixtures("x64")

TS = np.linspace(0, 30, 7)
# The log of the rate, and its growth: never stiff, stiff from the start, and late at two times.
RATES = np.array([[-2, 0.01], [11, 0.01], [-4, 0.6], [-3, 1.2]])


def followed(rate, waves):
    """y is drawn to a sum of cosines, at a rate that grows exponentially."""
    speeds = 1 + np.arange(len(waves)) / 4

    def f(t, y, _):
        target, slope = waves @ jnp.cos(speeds * t), -waves @ (speeds * jnp.sin(speeds * t))
        return jnp.exp(rate[0] + rate[1] * t) * (target - y) + slope

    return jc.solve(f, waves.sum() + 1, TS, rtol=1e-7, atol=1e-7)


def exactly(rate, waves):
    speeds = 1 + np.arange(len(waves)) / 4
    decayed = jnp.exp(-jnp.exp(rate[0]) * jnp.expm1(rate[1] * TS) / rate[1])
    return jnp.cos(np.outer(TS, speeds)) @ waves + decayed


@pytest.mark.slow(newest=True)
def test_each_member_of_a_batch_takes_its_own_phases():
    solve = jax.jit(jax.vmap(lambda rate: followed(rate, jnp.ones(1))))
    sol = solve(RATES)
    assert_allclose(sol.ys, [exactly(rate, jnp.ones(1)) for rate in RATES], atol=1e-5)
    explicit, implicit = (sol.stats.by_method[name] for name in ("Tsit5", "Rodas5P"))
    assert set(sol.stats.by_method) == {"Tsit5", "Rodas5P"}
    assert_array_equal(explicit + implicit, sol.stats.accepted)
    assert implicit[0] == 0 and implicit[1:].all() and explicit.max() < 1000
    for member, rate in enumerate(RATES):
        alone = solve(np.broadcast_to(rate, RATES.shape))
        for got, expected in zip(*map(jax.tree.leaves, (sol, alone)), strict=True):
            assert_array_equal(got[member], expected[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("transform", "waves"), [(jax.grad, 8), (jax.jacfwd, 8), (jax.grad, 1), (jax.hessian, 1)]
)
def test_derivatives_cross_the_handovers(transform, waves):
    """With ten inputs the steps are taken again, in several blocks of each phase."""

    def loss(solve, rates, waves):
        return jnp.sum(jnp.sin(jax.vmap(solve, (0, None))(rates, waves)))

    def solve(rate, waves):
        return followed(rate, waves).ys

    inputs = RATES, jnp.linspace(0.1, 0.3, waves)
    got, expected = (
        jax.jit(transform(functools.partial(loss, way), (0, 1)))(*inputs)
        for way in (solve, exactly)
    )
    jax.tree.map(functools.partial(assert_allclose, rtol=1e-4, atol=1e-5), got, expected)


@pytest.mark.slow(newest=True)
def test_what_rodas5p_alone_can_solve_is_solved():
    """A ripple far below the tolerance holds explicit steps back, and uses up max_steps."""

    def solve(**options):
        def f(t, y, _):
            return jnp.stack([y[1], 1e4 * (1 - y[0])])

        return jc.solve(f, jnp.array([1 + 1e-9, 0]), [0, 1, 2, 3], max_steps=5, **options)

    sol, alone = solve(), solve(method=jc.Rodas5P())
    assert sol.stats.by_method == {"Tsit5": 0, "Rodas5P": alone.stats.accepted}
    assert sol.stats.evaluations > alone.stats.evaluations + 5 * 6
    assert_allclose(sol.ys, alone.ys, rtol=1e-12, atol=1e-15)
    assert_allclose(sol.ys[:, 0], 1, rtol=1e-6)


SIDE = 200
MODE = np.sin(np.pi * np.arange(1, SIDE + 1) / (SIDE + 1))
EIGENVALUE = -4 * np.sin(np.pi / (2 * SIDE + 2)) ** 2


def heated(k, u0):
    """Diffusion at the rate k[0], towards a mode that swings with the frequency k[1]."""

    def f(t, u, _):
        swing = k[1] * jnp.cos(k[1] * t) - k[0] * EIGENVALUE * jnp.sin(k[1] * t)
        return k[0] * jnp.diff(jnp.pad(u, 1), 2) + swing * MODE

    band = abs(np.subtract.outer(*[np.arange(SIDE)] * 2)) < 2
    sol = jc.solve(f, u0, [0, 1, 3], rtol=1e-6, atol=1e-8, jac_sparsity=band)
    return sol.ys[1:, SIDE // 2].sum(), sol.stats.by_method


def heated_exactly(k, u0):
    j, t = np.arange(1, SIDE + 1), np.array([1, 3])
    modes = np.sin(np.pi * np.outer(j, j) / (SIDE + 1)) * (2 / (SIDE + 1)) ** 0.5
    decays = jnp.exp(-4 * k[0] * np.outer(t, np.sin(np.pi * j / (2 * SIDE + 2)) ** 2))
    return (decays @ (modes[SIDE // 2] * (modes @ u0)) + jnp.sin(k[1] * t) * MODE[SIDE // 2]).sum()


@pytest.mark.slow
def test_a_large_system_takes_rock4_while_that_is_cheapest():
    ks, u0 = np.array([[0.1, 1], [300, 1], [1e7, 1]]), np.cos(np.arange(SIDE) / 9)

    def both(function):
        mapped = jax.vmap(function, (0, None))
        (values, steps), pullback = jax.vjp(mapped, ks, u0)
        return values, pullback((jnp.ones(3), jax.tree.map(no_tangent, steps))), steps

    def no_tangent(count):
        return np.zeros(count.shape, jax.dtypes.float0)

    *got, steps = jax.jit(lambda: both(heated))()
    expected = both(lambda k, u0: (heated_exactly(k, u0), {}))[:2]
    jax.tree.map(functools.partial(assert_allclose, rtol=1e-4, atol=1e-5), tuple(got), expected)
    assert_array_equal(steps["ROCK4"][:2] > 0, [False, True])
    assert_array_equal(steps["Rodas5P"] > 0, [False, False, True])


@pytest.mark.slow
def test_waves_on_a_large_grid_stay_explicit():
    def advected(t, u, _):
        return 500 * (jnp.roll(u, 1) - jnp.roll(u, -1))

    phases = 2 * np.pi * np.arange(400) / 400
    sol = jc.solve(advected, np.sin(phases), [0, 0.3], rtol=1e-6, atol=1e-6)
    assert sol.stats.by_method["Tsit5"] == sol.stats.accepted
    assert_allclose(sol.ys[-1], np.sin(phases - 300 * np.sin(phases[1])), atol=1e-3)


@pytest.mark.parametrize(
    ("size", "options", "names"),
    [
        (2, {"mass_matrix": np.ones(2)}, {"Rodas5P"}),
        (2, {"fixed_steps": 2}, {"Rodas5P"}),
        (2, {"method": jc.Rodas4()}, {"Rodas4"}),
        (10**6, {}, {"Tsit5", "ROCK4"}),
    ],
)
def test_which_methods_may_run(size, options, names):
    sol = jax.eval_shape(
        lambda y0: jc.solve(lambda t, y, _: -y, y0, [0, 1], **options), jnp.ones(size)
    )
    assert set(sol.stats.by_method) == names


def test_a_custom_vjp_leaves_the_implicit_phase_out():
    negated = jax.custom_vjp(jnp.negative)
    negated.defvjp(lambda y: (-y, None), lambda _, cotangent: (-cotangent,))

    def end(y0):
        sol = jc.solve(lambda t, y, _: negated(y), y0, [0, 1])
        assert set(sol.stats.by_method) == {"Tsit5"}
        return sol.ys[-1]

    assert_allclose(jax.grad(end)(2.0), np.exp(-1), rtol=1e-3)


def test_a_batch_whose_jacobians_would_not_fit_makes_no_room_for_them(monkeypatch):
    monkeypatch.setattr(memory, "_available", lambda: 2**30)

    def total(y0s):
        return jax.vmap(lambda y0: jc.solve(lambda t, y, _: -y, y0, [0, 1]).ys)(y0s).sum()

    program = jax.jit(jax.grad(total)).lower(jnp.ones((2000, 140))).as_text()
    assert "2000x140x" in program and "140x140" not in program
    # With no derivative, the members take their implicit steps in turn.
    program = jax.jit(total).lower(jnp.ones((2000, 140))).as_text()
    assert "<140x140x" in program and "2000x140x140" not in program


@pytest.mark.slow
def test_derivatives_in_time_at_the_edge_of_stability():
    """There a stiff mode stays as large as the tolerance, and its slope is 1,200 times that."""
    u0, ts = MODE[::2] + np.arange(SIDE // 2) % 2 / 10, np.linspace(0, 3, 8)

    def f(t, u, _):
        return 300 * jnp.diff(jnp.pad(u, 1), 2) - u

    def stretched(factor):
        sol = jc.solve(f, u0, factor * ts, rtol=1e-6)
        return sol.ys[1:], sol.stats.by_method

    slopes, steps = jax.jit(jax.jacfwd(stretched, has_aux=True))(1.0)
    matrix = np.array(jax.jacfwd(f, 1)(0, u0, None))
    assert steps["Rodas5P"] == 0
    assert_allclose(slopes, [t * matrix @ expm(t * matrix) @ u0 for t in ts[1:]], atol=3e-5)


def test_a_small_matrix_does_not_make_implicit_steps_look_dear():
    matrix = np.array([[-2e6, 1e6, 0], [2e6, -1e6 - 9, 0], [0, 9, 0]])
    sol = jc.solve(lambda t, y, _: matrix @ y, np.eye(3)[0], [0, 1], rtol=1e-7, atol=1e-10)
    assert 0 < sol.stats.by_method["Tsit5"] < 100
    assert_allclose(sol.ys[-1], expm(matrix)[:, 0], rtol=1e-5)
