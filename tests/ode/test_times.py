"""The start, padded times, the longest step, and the default `atol`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import quad

import jaxcells as jc

TSIT5 = {"method": jc.Tsit5()}
NAN = np.nan


def decay(t, y, k):
    return -k * y


def spring(t, y, k):
    return jnp.stack([y[1], -k * y[0]])


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"rtol": 1e-5}, {"fixed_steps": 8}, {"dense": True}], ids=str)
def test_a_start_of_its_own_and_padded_saves(options):
    def saves(t0, ts, k):
        sol = jc.solve(decay, 1.0, ts, k, t0=t0, **TSIT5, **options)
        return sol.ys, sol

    t0 = np.array([0, 1, 3, 0], np.float32)
    ts = np.array([[1, 2, 3], [1, 2.5, NAN], [2, NAN, NAN], [NAN, NAN, NAN]], np.float32)
    slopes = jax.vmap(jax.jacfwd(saves, (0, 1, 2), has_aux=True), (0, 0, None))
    (of_t0, of_ts, of_k), sol = jax.jit(slopes)(t0, ts, 0.5)
    exact = np.exp(-0.5 * (ts - t0[:, None]))
    assert sol.ok.all() and not sol.explain()
    assert_allclose(sol.ys, exact, rtol=2e-3)
    assert_allclose(sol.t_end, [3, 2.5, 2, 0])
    assert_allclose(sol.y_end, np.exp(-0.5 * (sol.t_end - t0)), rtol=2e-3)
    exact = np.nan_to_num(exact)
    assert_allclose(of_t0, 0.5 * exact, rtol=5e-3)
    assert_allclose(of_ts, -0.5 * exact[:, :, None] * np.eye(3), atol=3e-3)
    assert_allclose(of_k, -np.nan_to_num(ts - t0[:, None]) * exact, rtol=5e-3)


def test_a_padded_save_drops_any_cotangent():
    ys, pullback = jax.vjp(lambda k: jc.solve(decay, 1.0, [0, 1, NAN], k, **TSIT5).ys, 1.0)
    assert_allclose(pullback(ys)[0], -np.exp(-2), rtol=2e-3)


def test_jumps_before_the_start():
    def run(times, **options):
        doses = jc.Jumps(times, lambda t, y, k, i: y + 1)
        return jc.solve(decay, 0.0, [1, 2], 1.0, events=doses, stops=[NAN], **TSIT5, **options)

    with pytest.raises(jc.SolveError, match="Give t0"):
        run([0.0])
    assert "Give t0" in jax.jit(run)(np.array([0.0, NAN])).explain()
    assert_allclose(run([-5, 0, NAN], t0=0.0).ys, np.exp([-1, -2]), rtol=2e-3)
    with pytest.raises(jc.SolveError, match="expected t0 and then ts"):
        run([0.0], t0=1.5)


def test_stamps_that_their_dtype_has_merged():
    run = jax.jit(lambda ts: jc.solve(decay, 1.0, ts, 1e-5, **TSIT5))
    assert "rounded the gaps" in run(1.7e9 + np.array([0, 5, 50.0])).explain()
    assert run(1.7e9 + np.array([0, 2.0**17, 2.0**18])).ok


def test_dt_max_finds_a_pulse_between_saves():
    def f(t, y, _):
        return jnp.exp(-(((t - 30.3) / 0.1) ** 2))

    sol = jc.solve(f, 1.0, [0, 100], dt_max=0.2, rtol=1e-4, **TSIT5)
    assert sol.stats.accepted >= 500
    assert_allclose(sol.ys[-1], 1 + 0.1 * np.sqrt(np.pi), rtol=1e-3)
    with pytest.raises(ValueError, match="expected dt_max to be above 0, got 0"):
        jc.solve(f, 1.0, [0, 1], dt_max=0)
    with pytest.raises(ValueError, match="both dt_max and fixed_steps"):
        jc.solve(f, 1.0, [0, 1], dt_max=1, fixed_steps=1)


@pytest.mark.slow
@pytest.mark.parametrize("method", [jc.Tsit5(), jc.Rodas5P()], ids=str)
def test_a_smooth_pulse_at_the_saves_is_not_passed_over(method):
    def saves(y0, centre, width):
        def f(t, y, _):
            return jnp.exp(-(((t - centre) / width) ** 2)) - 0.01 * y

        return jc.solve(f, y0, np.arange(101.0), method=method).ys[-1]

    cases = np.array([[0, 30, 1], [1, 61.5, 1], [1, 77, 0.05], [0, 90, 0.3]], np.float32)
    for got, (y0, centre, width) in zip(jax.vmap(saves)(*cases.T), cases, strict=True):
        pulse = lambda s: np.exp(-s * s - 0.01 * (100 - centre - width * s))  # noqa: B023, E731
        assert_allclose(got, y0 / np.e + width * quad(pulse, -8, 8)[0], rtol=2e-2)


@pytest.mark.slow
def test_the_default_atol_follows_a_small_state():
    def end(k, size):
        sol = jc.solve(spring, size * jnp.array([1.0, 0]), [0, 10], k, **TSIT5)
        return sol.ys[-1, 0] / size, sol.stats.accepted

    sizes = jnp.array([1, 1e-3, 1e-9, 1e-20])
    values, steps = jax.vmap(end, (None, 0))(1.0, sizes)
    slopes, _ = jax.vmap(jax.grad(end, has_aux=True), (None, 0))(1.0, sizes)
    assert_allclose(values, np.cos(10), rtol=1e-2)
    assert_allclose(slopes, -5 * np.sin(10), rtol=1e-2)
    assert np.ptp(steps) <= 1


@pytest.mark.slow
def test_the_default_atol_from_a_state_of_zero():
    def end(size, onset, power):
        f = lambda t, y, _: size * jnp.maximum(t - onset, 0) ** power  # noqa: E731
        sol = jc.solve(f, 0.0, [0, onset + 1], rtol=1e-4, **TSIT5)
        return sol.ys[-1] / size, sol.stats.accepted

    cases = np.array([[1e-9, 0, 1], [1e-9, 0, 6], [1, 0, 0.5], [1e-9, 50, 1], [1, 5, 2]], "f4")
    values, steps = jax.vmap(end)(*cases.T)
    assert_allclose(values, 1 / (cases[:, 2] + 1), rtol=1e-2)
    assert steps.max() < 150
