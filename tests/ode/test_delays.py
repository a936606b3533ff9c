"""Delay equations, against exact solutions and SciPy by the method of steps."""

import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import solve_ivp
from scipy.special import gammainc

import jaxcells as jc

pytestmark = pytest.mark.usefixtures("x64")


def feedback(t, y, lagged, gains):
    return -sum(gain * value for gain, value in zip(gains, lagged, strict=True))


def exact_feedback(t, gains, delays, terms=12):
    """`feedback` from a history of 1, by Laplace transform. JAX can differentiate it."""
    counts = np.array(list(itertools.product(range(terms), repeat=len(delays))), float)
    total = counts.sum(1)
    weights = (-1) ** total / (total + 1) / np.vectorize(math.gamma)(counts + 1).prod(1)
    since = t - counts @ delays
    powers = jnp.where(since > 0, since, 1) ** (total + 1) * (gains[None] ** counts).prod(1)
    return 1 - gains.sum() * jnp.where(since > 0, weights * powers, 0).sum()


def by_steps(f, history, ts, delays, breaks=()):
    """SciPy's solution from ts[0], in intervals that are shorter than any delay."""
    edges = np.unique([*np.arange(ts[0], ts[-1], min(delays) / 2), *breaks, ts[-1]])
    pieces = []

    def y(t):
        return history(t) if t <= ts[0] else pieces[np.searchsorted(edges, t) - 1](t)

    def rhs(t, state):
        return f(t, state, [y(t - delay) for delay in delays])

    for span in itertools.pairwise(edges):
        options = {"method": "DOP853", "rtol": 1e-12, "atol": 1e-13, "dense_output": True}
        pieces.append(solve_ivp(rhs, span, np.atleast_1d(y(span[0])), **options).sol)
    return np.array([np.atleast_1d(y(t)) for t in ts])


def linear(p, tolerance, ts=(0, 3.5, 10), method=jc.Tsit5()):  # noqa: B008
    gains, delays = p.reshape(2, -1)
    options = {"method": method, "rtol": tolerance, "atol": tolerance}
    return jc.solve_dde(feedback, 1.0, ts, gains, delays=delays, **options).ys[1:]


@pytest.mark.slow
@pytest.mark.parametrize("method", [jc.Auto(), jc.DOP853(), jc.Rosenbrock23(), jc.ROCK4()], ids=str)
def test_the_error_falls_with_the_tolerance(method):
    for tolerance in (1e-4, 1e-7):
        found = linear(jnp.ones(2), tolerance, method=method)
        allowed = 100 if method.implicit and not isinstance(method, jc.Auto) else 5
        assert_allclose(found, [25 / 384, 10493 / 518400], rtol=0, atol=allowed * tolerance)


@pytest.mark.slow
def test_steps_land_on_sums_of_delays():
    """Up to t = 2.9 the pieces are cubics, so any tolerance gives them exactly if steps land."""
    p = jnp.array([0.7, 0.4, 1.0, np.sqrt(2)])
    assert_allclose(linear(p, 0.1, [0, 2.9]), exact_feedback(2.9, p[:2], p[2:]), atol=1e-13)


@pytest.mark.slow
def test_first_and_second_derivatives_in_several_delays():
    def both(function):
        return jax.jit(jax.jacfwd(lambda *a: (g := jax.grad(function)(*a), g), has_aux=True))

    found = both(lambda p, tolerance: linear(p[:4], tolerance, jnp.stack([0, p[4]]))[0])
    exact = both(lambda p: exact_feedback(p[4], p[:2], p[2:4]))
    # Incommensurate; one a multiple of the other; and equal, with the end on a breaking point.
    for delays, end in (((1, np.sqrt(2)), 7.3), ((2, 1), 5.5), ((1, 1), 10)):
        p = jnp.array([0.6, 0.4, *delays, end])
        for tolerance in (1e-5, 1e-9):
            (hessian, gradient), expected = found(p, tolerance), exact(p)
            assert_allclose(gradient, expected[1], rtol=0, atol=20 * tolerance)
            assert_allclose(hessian, expected[0], rtol=0, atol=1000 * tolerance)
    # Two equal delays are one. At t = 10: ∂y/∂a, ∂y/∂τ, ∂²y/∂τ² and ∂²y/∂a∂τ.
    one = gradient[0], gradient[2:4].sum(), hessian[2:4, 2:4].sum(), hessian[0, 2:4].sum()
    assert_allclose(one, [-33191 / 362880, 17671 / 40320, 214937 / 40320, 37099 / 20160], 1e-6)


@pytest.mark.slow
def test_a_stiff_layer_after_every_multiple_of_the_delay():
    ts = np.array([1e-4, 2.0003, 5.0005, 10.5, 14.0012, 14.0018])

    def exact(tau, mu):
        k, ratio = np.arange(15)[:, None], mu / 1e4
        return 1 + (ratio - 1) * (ratio**k * gammainc(k + 1, 1e4 * (ts - k * tau).clip(0))).sum(0)

    def solved(tau, mu, tolerance):
        def f(t, y, lagged, _):
            return mu * lagged[0] - 1e4 * y

        sol = jc.solve_dde(f, 1.0, ts, delays=[tau], t0=0, rtol=tolerance, atol=tolerance)
        return sol.ys, sol

    slopes = jax.jit(jax.jacrev(solved, (0, 1), has_aux=True))
    in_tau = (exact(1 + 1e-9, -9e3) - exact(1 - 1e-9, -9e3)) / 2e-9
    in_mu = (exact(1, -9e3 + 0.01) - exact(1, -9e3 - 0.01)) / 0.02
    assert_allclose(in_tau[1:3], [6896.006839632835, -9843.114081550726], 1e-6)
    for tolerance in (1e-3, 1e-6):
        ys, sol = solved(1.0, -9e3, tolerance)
        assert sol.stats.by_method["Rodas5P"] > 0.9 * sol.stats.accepted
        assert_allclose(ys, exact(1, -9e3), rtol=0, atol=tolerance)
        found, _ = slopes(1.0, -9e3, tolerance)
        assert_allclose(found[0], in_tau, rtol=0, atol=1e4 * tolerance)
        assert_allclose(found[1], in_mu, rtol=0, atol=1e-3 * tolerance)


@pytest.mark.slow
def test_no_step_passes_over_the_echo_of_a_pulse():
    """Between echoes y is 0, so only the short steps of one delay earlier can tell of the next."""

    def history(t):
        return jnp.where(jnp.abs(t + 0.495) < 0.005, 1.0, 0.0)

    since = np.array([0.001, 0.005, 0.011, 0.02])
    options = {"delays": [1], "t0": 0, "method": jc.Rodas5P(), "rtol": 1e-6}
    sol = jc.solve_dde(
        lambda t, y, lagged, _: 1e4 * (lagged[0] - y), history, 9.5 + since, **options
    )
    exact = gammainc(10, 1e4 * since) - gammainc(10, 1e4 * (since - 0.01).clip(0))
    assert_allclose(sol.ys, exact, atol=1e-5)


@pytest.mark.slow
def test_a_delay_far_shorter_than_the_span():
    found = linear(jnp.array([1, 0.001]), 1e-4, [0, 0.5, 1], jc.Auto())[-1]
    assert_allclose(found, 0.3675113776063957, 1e-12)


@pytest.mark.slow
def test_a_pytree_with_a_history_function_and_dense_output():
    delays, ts = [0.7, 1.9], np.linspace(5, 11, 7)

    def f(t, y, lagged, xp):
        x, z = y["x"], y["z"]
        return {"x": xp.sin(t) - lagged[1]["x"] * z.real, "z": 1j * z - lagged[0]["z"] * x / 4}

    def history(t, xp=jnp):
        return {"x": xp.sqrt(5.5 - t), "z": xp.exp(1j * t)}  # It has no value after t = 5.5.

    def flat(t, y, lagged):
        y, *lagged = ({"x": each[0].real, "z": each[1]} for each in (y, *lagged))
        return list(f(t, y, lagged, np).values())

    expected = by_steps(flat, lambda t: np.array([*history(t, np).values()]), ts, delays)
    options = {"method": jc.Tsit5(), "rtol": 1e-9, "atol": 1e-9, "dense": True}
    sol = jc.solve_dde(f, history, [*ts[1:], np.nan], jnp, delays=delays, t0=5, **options)
    assert sol.ok and sol.t_end == 11 and np.isnan(sol.ys["x"][-1])
    assert_allclose(sol.ys["x"][:-1], expected[1:, 0].real, atol=1e-7)
    assert_allclose(sol.evaluate(ts)["z"], expected[:, 1], atol=1e-7)


@pytest.mark.slow
def test_a_gradient_through_jumps_of_the_history_and_of_f():
    """f jumps at t = 1, which is the delay, and where the lagged value passes 0.5."""

    def f(t, y, lagged, xp):
        return xp.where(t > 1, 0.5, 0.0) - xp.where(lagged[0] > 0.5, 1.0, 0.2) * lagged[0]

    def history(t, edge, xp):
        return xp.where(t > edge, 1 + t / 2, 0.3)

    def found(p):
        past = functools.partial(history, edge=p[1], xp=jnp)
        options = {"method": jc.Tsit5(), "rtol": 1e-9, "atol": 1e-9}
        return jc.solve_dde(f, past, [0, 2.6], jnp, delays=p[:1], **options).ys[-1]

    def expected(p):
        past, breaks = functools.partial(history, edge=p[1], xp=np), [1, p[0], p.sum()]
        return by_steps(functools.partial(f, xp=np), past, [0, 2.6], p[:1], breaks)[-1, 0]

    p = np.array([1.0, -0.8])
    differences = [(expected(p + h) - expected(p - h)) / 2e-4 for h in 1e-4 * np.eye(2)]
    value, gradient = jax.value_and_grad(found)(p)
    assert_allclose(value, expected(p), atol=1e-6)
    assert_allclose(gradient, differences, atol=1e-4)
    with pytest.raises(TypeError, match="second derivative where f or the history jumps"):
        jax.eval_shape(jax.hessian(found), p)


@pytest.mark.slow
def test_a_gradient_in_a_path_that_jumps_at_the_start_too():
    def found(p):
        history = jc.Path([-2, -0.25, 0], p[1:], kind="hold")
        options = {"method": jc.Tsit5(), "rtol": 1e-9, "atol": 1e-9}
        return jc.solve_dde(feedback, history, [0, 1.9], [1], delays=p[:1], **options).ys[-1]

    def exact(p):
        tau, early, late, start = p
        rest = 1.9 - tau  # The slope is −early, then −late for 0.25, then −y(t − τ).
        echo = start * rest - early * rest**2 / 2 + (early - late) * (rest - tau + 0.25) ** 2 / 2
        return start - early * (tau - 0.25) - late * 0.25 - echo

    p = jnp.array([1.0, 0.3, 0.8, 1.5])
    assert_allclose(jax.grad(found)(p), jax.grad(exact)(p), atol=1e-6)
    with pytest.raises(TypeError, match="second derivative where f or the history jumps"):
        jax.eval_shape(jax.hessian(found), p)


@pytest.mark.slow
def test_a_failed_member_fails_alone():
    def final(gain, delay, start):
        options = {"method": jc.Tsit5(), "rtol": 1e-8, "atol": 1e-8, "max_steps": 200}
        sol = jc.solve_dde(feedback, start, [0, 3.5], [gain], delays=[delay], **options)
        return sol.ys[-1], sol

    def run(gain, delays, starts):
        ys, pull, sol = jax.vjp(jax.vmap(final, (None, 0, 0)), gain, delays, starts, has_aux=True)
        return sol, pull(sol.ok.astype(float)), pull(jnp.ones_like(ys))[1]

    delays = jnp.array([1, 0.6, 1, 0, -1, np.nan, np.inf, 1e-9])
    starts = jnp.ones(8).at[2].set(np.nan)
    sol, masked, unmasked = jax.jit(run)(1.0, delays, starts)
    status = jc.Status
    assert list(sol.status) == [0, 0, status.NOT_FINITE, *[status.BAD_TIMES] * 4, status.MAX_STEPS]
    assert not sol.stats.accepted[2:].any() and "positive and finite" in sol.explain()
    exact = jax.vmap(jax.value_and_grad(exact_feedback, (1, 2)), (None, None, 0))
    ys, (in_gain, in_delay) = exact(3.5, jnp.ones(1), delays[:2, None])
    assert_allclose(sol.ys[:2, -1], ys, atol=1e-7)
    assert_allclose(masked[0], in_gain.sum(), atol=1e-6)
    assert_allclose(masked[1], np.pad(in_delay[:, 0], (0, 6)), atol=1e-6)
    assert_allclose(masked[2], np.pad(ys, (0, 6)), atol=1e-6)
    assert np.isnan(sol.ys[2:, -1]).all() and np.isnan(unmasked[2:]).all()


@pytest.mark.slow
def test_a_derivative_at_rest_is_resolved_in_float32():
    """y stays 0, so only the probes can ask for short steps."""

    def final(start):
        def f(t, y, lagged, _):
            return -3 * y - 4 * lagged[0]

        sol = jc.solve_dde(f, start, [0, 6], delays=[2], rtol=1e-5, atol=1e-6, method=jc.Tsit5())
        return sol.ys[-1]

    expected = by_steps(lambda t, y, lagged: -3 * y - 4 * lagged[0], lambda t: 1.0, [0, 6], [2])
    found = jax.grad(final)(jnp.float32(0))
    assert found.dtype == jnp.float32
    assert_allclose(found, expected[-1, 0], 1e-4)


def solve(**options):
    defaults = {"f": feedback, "history": 1.0, "ts": [0, 1], "args": [1.0], "delays": [1.0]}
    return jc.solve_dde(**defaults | options)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        *(({"delays": [d]}, ValueError, "positive and finite") for d in (0, -1, np.nan, np.inf)),
        ({"delays": []}, ValueError, "at least one delay"),
        ({"delays": 1.0}, ValueError, r"delays to be a vector of times, got shape \(\)"),
        ({"delays": [1e-9]}, jc.SolveError, "MAX_STEPS.*shortest delay"),
        ({"ts": [1, 0]}, jc.SolveError, "BAD_TIMES.*forwards"),
        ({"max_steps": 10**12}, ValueError, "Lower max_steps"),
        ({"method": jc.RK4()}, ValueError, "expected an adaptive method"),
        ({"f": lambda t, y, args: y}, TypeError, r"f\(t, y, lagged, args\)"),
        ({"tolerance": 1}, TypeError, "unexpected keyword argument 'tolerance'"),
    ],
)
def test_bad_input_is_refused(options, error, message):
    with pytest.raises(error, match=message):
        solve(**options)


@pytest.mark.parametrize(
    "name",
    "fixed_steps stops mass_matrix jac jac_sparsity adjoint events max_events progress".split(),  # noqa: SIM905
)
def test_the_other_options_of_solve_are_refused_by_name(name):
    with pytest.raises(TypeError, match=f"got {name}, an option of solve"):
        solve(**{name: 1})


@pytest.mark.slow
def test_a_third_derivative_in_a_delay_is_refused():
    def final(tau):
        return solve(delays=[tau], method=jc.Tsit5()).ys[-1]

    with pytest.raises(TypeError, match="order 3 in the delays"):
        jax.eval_shape(jax.jacfwd(jax.jacfwd(jax.jacfwd(final))), 1.0)
