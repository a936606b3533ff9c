"""`check_solve` passes healthy solves, and blames the right option for the others."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcells as jc
from jaxcells.testing import check_solve, reference
from jaxcells.testing import solve as module

RATES = np.array([0.04, 3e7, 1e4])
EXPLICIT = {"method": jc.Tsit5()}  # It compiles several times faster than the default.


def robertson(t, y, k):
    a, b, c = k[0] * y[0], k[1] * y[1] ** 2, k[2] * y[1] * y[2]
    return jnp.stack([c - a, a - b - c, b])


def decay(t, y, k):
    return -k * y


def dosed(t, y, edges):
    return jnp.where((t > edges[0]) & (t < edges[1]), 1000, 0) - y


def passes(*problem, **options):
    x64 = jax.config.jax_enable_x64
    return check_solve(*problem, **options) is None and jax.config.jax_enable_x64 == x64


def complaint(*problem, **options):
    with pytest.raises(AssertionError) as caught:
        check_solve(*problem, **options)
    return str(caught.value)


def time_named(message):
    return float(re.search(r"(?:near|from) t = ([\d.]*\d)", message)[1])


@pytest.mark.slow
def test_too_few_fixed_steps_are_blamed_in_float32_and_in_float64():
    for x64 in (False, True):
        with jax.enable_x64(x64), pytest.raises(AssertionError, match="Blame fixed_steps"):
            check_solve(lambda t, y, k: -k * y, 1.0, [0, 1], 4.0, method=jc.Tsit5(), fixed_steps=1)


@pytest.mark.slow
def test_a_stiff_solve_passes_in_float32():
    assert passes(robertson, jnp.array([1.0, 0, 0]), [0, 1, 40, 1e4], RATES)


@pytest.mark.slow
def test_a_closed_over_numpy_array_works_in_float32_before_and_after():
    source = np.array([1.0, 2.0])

    def f(t, y, args):
        return source - y

    before = jc.solve(f, jnp.zeros(2), [0, 1], **EXPLICIT).ys
    assert passes(f, jnp.zeros(2), [0, 1], **EXPLICIT)
    np.testing.assert_array_equal(jc.solve(f, jnp.zeros(2), [0, 1], **EXPLICIT).ys, before)


@pytest.mark.slow
def test_a_dae_passes_from_a_start_that_is_only_consistent_within_the_tolerance(x64):
    def f(t, y, p):
        return jnp.stack([-y[1], y[1] ** 3 - p * y[0]])

    mass = np.array([[1.0, 0], [1, 0]])
    assert passes(f, jnp.array([0.5, 1.0001]), [0, 0.3, 1], 4.0, mass_matrix=mass)


@pytest.mark.slow
def test_awkward_states_and_args_pass_backwards(x64):
    def f(t, y, p):
        drive = sum(p["w"][i] for i in range(p["n"])) + 1e9 * p["tiny"] + 1e-9 * p["huge"]
        odd = jnp.tanh(1e7 * p["zero"]) + 1e3 * p["cubed"] ** 3 + jnp.maximum(p["kink"], 0)
        return {"z": p["spin"] * y["z"].conj(), "x": drive + odd - abs(y["z"]) * y["x"]}

    args = {"n": 20, "w": np.linspace(-1, 2, 20), "tiny": 1e-9, "huge": 1e9, "spin": 1 + 2j}
    args |= {"zero": 0.0, "cubed": 0.0, "kink": 0.0, "name": "a", "pad": np.inf}
    assert passes(f, {"z": 1 + 1j, "x": 0}, [1, 0.5, 0.5, 0], args, **EXPLICIT)


@pytest.mark.slow
def test_the_continuous_adjoint_passes(x64):
    assert passes(decay, jnp.ones(2), [0, 1, 2], 0.7, adjoint=jc.InterpolatingAdjoint(), **EXPLICIT)


@pytest.mark.slow
def test_a_stop_follows_the_parameter_that_sets_it_and_no_other(x64):
    def f(t, y, p):
        return dosed(t, y, p["edges"]) + jnp.where(t < 1, p["one"], 0)

    args = {"edges": jnp.array([0.7, 0.701]), "one": 1.0}
    assert passes(f, 0.0, [0, 2], args, stops=[0.7, 0.701, 1], **EXPLICIT)


@pytest.mark.slow
def test_other_options_reach_every_solve_and_nan_agrees_with_nan(x64, monkeypatch):
    def ending(f, y0, ts, args, *, end, **options):
        solution = jc.solve(f, y0, ts, args, **options)
        return dataclasses.replace(solution, ys=jnp.where(solution.ts > end, jnp.nan, solution.ys))

    monkeypatch.setattr(module, "solve", ending)
    monkeypatch.setattr(reference, "solve", ending)
    assert passes(decay, 1.0, [0, 1, 2], 0.5, end=1.5, **EXPLICIT)


@pytest.mark.slow
def test_a_pulse_that_is_stepped_over_blames_stops(x64):
    def pulsed(t, y, centre):
        return 1000 * jnp.exp(-(((t - centre) / 5e-4) ** 2)) - y

    message = complaint(pulsed, 0.0, [0, 2], 0.7, **EXPLICIT)
    assert "Blame stops: the steps pass over" in message
    assert time_named(message) == pytest.approx(0.7, abs=0.002)


@pytest.mark.slow
def test_a_wrong_jac_is_blamed(x64):
    message = complaint(
        decay, 1.0, [0, 1], 2.0, jac=lambda t, y, k: -1e9 * k, method=jc.Rosenbrock23()
    )
    assert "Blame jac" in message


@pytest.mark.slow
def test_an_atol_above_the_solution_is_blamed(x64):
    def f(t, y, args):
        return jnp.stack([y[1], -y[0]])

    message = complaint(f, jnp.array([1e-9, 0]), [0, 30], atol=1e-6, **EXPLICIT)
    assert "Blame rtol and atol" in message


@pytest.mark.slow
def test_a_large_input_does_not_hide_the_derivative_of_a_small_one(x64):
    def f(t, y, p):
        return p[0] + p[1] * jnp.cos(5 * t)

    message = complaint(f, 1e3, [0, 10], np.array([1e2, 1e-9]), fixed_steps=2, **EXPLICIT)
    assert "the derivative of y at t = 10 with respect to args[1] to be -0.052" in message
    assert "Blame fixed_steps" in message


@pytest.mark.slow
def test_a_jump_that_derivatives_cannot_see_is_found(x64):
    def f(t, y, k):
        return jnp.where(t < jax.lax.stop_gradient(k), 1, 0) - y

    message = complaint(f, 0.0, [0, 2], 0.7, rtol=1e-5, **EXPLICIT)
    assert "with respect to args to be 0.272" in message
    assert "Blame stops, or f itself" in message
    assert time_named(message) == pytest.approx(0.7, abs=0.02)


def test_a_failed_solve_is_reported_even_without_throw():
    message = complaint(decay, 1.0, [0, 100], 5.0, max_steps=3, throw=False, **EXPLICIT)
    assert "Raise max_steps" in message


def test_wrong_arguments_raise_as_in_solve():
    with pytest.raises(TypeError, match="no_such_option"):
        check_solve(decay, 1.0, [0, 1], 1.0, no_such_option=1)
