"""Failure is never silent."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxcells as jc


def square(t, y, k):
    return k * y**2


@pytest.mark.slow
def test_a_blow_up_is_named():
    with pytest.raises(jc.SolveError, match=r"at t = (1\.00|0\.99|1,).*blows up"):
        jc.solve(square, 1.0, [0, 0.5, 2], 1.0)


def test_outputs_that_were_not_reached_are_nan():
    sol = jc.solve(square, 1.0, [0, 0.5, 2], 1.0, throw=False)
    assert not sol.ok and sol.status == jc.Status.STEP_TOO_SMALL
    assert_allclose(sol.ys, [1, 2, np.nan], rtol=1e-3)


@pytest.mark.parametrize(("y0", "k"), [(np.nan, 1.0), (np.inf, 1.0), (1.0, np.nan)])
def test_a_start_that_is_not_finite_fails_at_once(y0, k):
    sol = jc.solve(square, y0, [0, 0.5, 2], k, throw=False)
    assert sol.status == jc.Status.NOT_FINITE and sol.stats[:2] == (0, 0)
    with pytest.raises(jc.SolveError, match="NOT_FINITE.*Check y0"):
        jc.solve(square, y0, [0, 0.5, 2], k)


@jax.jit
def solve_at(ts):
    return jc.solve(square, 1.0, ts, -1.0)


@pytest.mark.parametrize("ts", [[0, np.nan, 1], [np.nan, 0, 1], [0, 1, np.inf], [0, 2.0, 1]])
def test_bad_times(ts):
    with pytest.raises(jc.SolveError, match="BAD_TIMES"):
        jc.solve(square, 1.0, ts, -1.0)
    sol = solve_at(jnp.array(ts))
    assert sol.status == jc.Status.BAD_TIMES and np.isnan(sol.ys).all()


def test_max_steps_bounds_the_accepted_steps():
    def run(**options):
        return jc.solve(
            lambda t, y, _: jnp.cos(t) - 1e4 * y, 1.0, [0, 10], method=jc.Tsit5(), **options
        )

    sol = run(max_steps=50, throw=False)
    assert sol.status == jc.Status.MAX_STEPS and sol.stats.accepted == 50
    with pytest.raises(jc.SolveError, match="MAX_STEPS.*stiff, use method=Rodas5P"):
        run(max_steps=50)


def test_leaving_the_domain_of_f():
    with pytest.raises(jc.SolveError, match=r"NOT_FINITE at t = (0\.99|1)"):
        jc.solve(lambda t, y, _: jnp.where(t < 1, -y, jnp.nan), 1.0, [0, 2])


def test_fixed_steps_that_overflow():
    with pytest.raises(jc.SolveError, match="NOT_FINITE.*Raise fixed_steps"):
        jc.solve(square, 1.0, [0, 9], 1.0, method=jc.Tsit5(), fixed_steps=9)


@pytest.mark.slow
def test_a_failed_member_leaves_the_others_alone():
    @jax.jit
    @jax.value_and_grad
    def loss(inputs):
        starts, k = inputs
        sol = jax.vmap(lambda y0: jc.solve(square, y0, [0, 1], k, rtol=1e-5))(starts)
        return jnp.where(sol.ok, sol.ys[:, -1], 0).sum()

    value, (of_starts, of_k) = loss((jnp.array([0.5, np.nan, 4.0]), 1.0))
    assert_allclose(value, 1, rtol=1e-4)  # y(1) = y0 / (1 − k y0)
    assert_allclose(of_starts, [4, 0, 0], rtol=1e-3)
    assert_allclose(of_k, 1, rtol=1e-3)
    _, gradient = loss((jnp.full(3, np.nan), 1.0))
    assert not any(np.any(leaf) for leaf in gradient)


def test_a_gradient_raises_too():
    with pytest.raises(jc.SolveError, match="blows up"):
        jax.grad(lambda k: jc.solve(square, 1.0, [0, 2], k).ys[-1])(1.0)


@pytest.mark.slow
def test_a_tolerance_beyond_float32_warns_and_solves():
    def robertson(t, y, _):
        a, b, c = 0.04 * y[0], 3e7 * y[1] ** 2, 1e4 * y[1] * y[2]
        return jnp.stack([c - a, a - b - c, b])

    with pytest.warns(UserWarning, match="x64"):
        sol = jc.solve(robertson, jnp.array([1.0, 0, 0]), [0, 40], rtol=1e-8, atol=1e-10)
    assert_allclose(sol.ys[-1], [0.7158271, 9.185535e-6, 0.2841637], rtol=1e-4)


@pytest.mark.parametrize("options", [{}, {"method": jc.Tsit5(), "fixed_steps": 4}], ids=str)
@pytest.mark.slow(newest=True)
def test_times_too_large_for_the_dtype_to_resolve(options):
    def run(origin, period, span):
        ts = origin + np.array([0, 0.5, 1]) * span
        f = lambda t, y, a: jnp.cos((t - a[0]) / a[1])  # noqa: E731
        return jc.solve(f, 0.0, ts, (origin, period), **options).ys

    for span in (60, 6000):
        with pytest.raises(jc.SolveError, match="BAD_TIMES.*Shift the origin"):
            run(1.7e9, 10.0, span)
    assert_allclose(run(1e4, 10.0, 60), 10 * np.sin([0, 3, 6]), atol=2e-2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("copies", "options"),
    [
        (1, {}),  # by the probes
        (8, {}),  # by the replay
        (1, {"dense": True}),
        (1, {"fixed_steps": 8}),
        (1, {"adjoint": jc.InterpolatingAdjoint()}),
    ],
    ids=str,
)
def test_what_was_reached_has_its_derivative_and_the_rest_has_nan(copies, options):
    def results(rates):
        ts = [0, 0.5, 2]
        sol = jc.solve(square, 1.0, ts, rates.mean() * jnp.ones(copies), **given)
        return jnp.append(sol.ys, jnp.stack([sol.y_end, sol.t_end]))

    def square(t, y, k):
        return k.mean() * y**2

    given = {"method": jc.Tsit5(), "rtol": 1e-5} | options
    slopes = jax.jit(jax.vmap(jax.jacrev(results)))(np.array([[1.0], [0.25]]))[..., 0]
    assert_allclose(slopes[0], [0, 2, np.nan, np.nan, np.nan], rtol=1e-3)  # t / (1 − k t)²
    assert_allclose(slopes[1], [0, 0.5 / 0.875**2, 8, 8, 0], rtol=1e-3)


@pytest.mark.slow
def test_forward_mode_and_second_derivatives_of_a_failure():
    def saves(k):
        return jc.solve(square, 1.0, [0, 0.5, 2], k, method=jc.Tsit5(), rtol=1e-5).ys

    second, first = jax.jit(jax.jacfwd(lambda k: (jax.jacfwd(saves)(k),) * 2, has_aux=True))(1.0)
    assert_allclose([first, second], [[0, 2, np.nan], [0, 4, np.nan]], rtol=1e-3)


@pytest.mark.slow
def test_throw_raises_under_jit_and_explain_names_each_member():
    def run(k, throw):
        return jc.solve(square, 1.0, [0, 2], k, method=jc.Tsit5(), throw=throw)

    rates = jnp.array([0.1, 1, np.nan])
    text = jax.vmap(lambda k: run(k, None))(rates).explain().splitlines()
    with pytest.raises(jc.SolveError) as alone:
        run(rates[1], None)
    assert text[0][:30] == f"member 1: {alone.value}"[:30] and "blows up" in text[0]
    assert len(text) == 2 and text[1].startswith("member 2: solve failed with NOT_FINITE")

    slopes = jax.jit(jax.vmap(jax.grad(lambda k: run(k, True).ys[-1])))
    assert_allclose(slopes(jnp.full(3, 0.25)), 8, rtol=1e-2)
    with pytest.raises(Exception, match="member 1: solve failed .* blows up"):
        slopes(rates).block_until_ready()


@pytest.mark.slow
def test_a_progress_bar_runs_once_for_a_gradient(capsys):
    def end(k):
        return jc.solve(square, 1.0, [0, 2], k, method=jc.Tsit5(), progress=True).ys[-1]

    assert_allclose(jax.jit(jax.grad(end))(0.25), 8, rtol=1e-2)
    jax.effects_barrier()
    shown = capsys.readouterr().err
    assert shown.count("\n") == 1 and "100/100" in shown


def test_evaluations_are_counted():
    stats = jc.solve(square, 1.0, [0, 2], 0.25, method=jc.Tsit5()).stats
    assert stats.evaluations == 1 + 6 * (stats.accepted + stats.rejected)
