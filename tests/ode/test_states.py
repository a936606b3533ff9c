"""Complex states, and tolerances with the structure of the state."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxcells as jc

pytestmark = pytest.mark.usefixtures("x64")

TS = np.array([0, 0.4, 1.5])
TIGHT = {"rtol": 1e-8, "atol": 1e-10}


def kerr(z0, rate, **options):
    """A rotation at a speed of |z|², which is not holomorphic, with a complex rate of decay."""
    return jc.solve(
        lambda t, z, r: (r + 1j * z * z.conj()) * z, z0, TS, rate, **TIGHT, **options
    ).ys


def exact_kerr(z0, rate):
    phase = jnp.abs(z0) ** 2 * jnp.expm1(2 * rate.real * TS) / (2 * rate.real)
    return z0 * jnp.exp(rate * TS + 1j * phase)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{}, {"method": jc.Tsit5()}, {"adjoint": jc.InterpolatingAdjoint()}],
    ids=["Rodas5P", "Tsit5", "adjoint"],
)
def test_a_function_that_is_not_holomorphic(options):
    def both(function):
        def loss(z0, rate):
            ys = function(z0, rate)
            return (ys.real + 2 * ys.imag**2).sum(), ys

        return jax.tree.leaves(jax.jit(jax.grad(loss, (0, 1), has_aux=True))(1 + 0.5j, -0.3 + 2j))

    for got, expected in zip(both(lambda *a: kerr(*a, **options)), both(exact_kerr), strict=True):
        assert_allclose(got, expected, rtol=1e-6)


@pytest.mark.slow(newest=True)
def test_real_and_complex_leaves_together():
    def f(t, y, _):
        return {"z": -1e4 * (y["z"] - y["z"].conj()) / 2 - y["z"], "sum": y["z"].real}

    ys = jc.solve(f, {"z": 1 + 1j, "sum": 0.0}, TS, **TIGHT).ys
    assert (ys["z"].dtype, ys["sum"].dtype) == (np.complex128, np.float64)
    assert_allclose(ys["z"], np.exp(-TS) + 1j * np.exp(-10001 * TS), atol=1e-7)
    assert_allclose(ys["sum"], 1 - np.exp(-TS), atol=1e-7)


def test_a_complex_slope_needs_a_complex_state():
    with pytest.raises(TypeError, match="make y0 complex"):
        jc.solve(lambda t, y, _: 1j * y, 1.0, TS)


@pytest.mark.slow
def test_atol_reaches_its_own_leaf():
    def error(large, small):
        sol = jc.solve(
            lambda t, y, _: {"large": 0 * y["large"], "small": 20j * y["small"]},
            {"large": np.ones(2), "small": 1e-12 + 0j},
            TS,
            rtol=1e-6,
            atol={"large": large, "small": small},
        )
        return np.abs(1e12 * sol.ys["small"] - np.exp(20j * TS)).max()

    assert error(np.full(2, 1e-6), 1e-18) < 1e-4
    assert error(np.full(2, 1e-18), 1e-6) > 1e-2


@pytest.mark.parametrize("atol", [{"b": 1e-6}, {"a": np.ones(3)}, {"a": -1.0}, {"a": np.nan}])
def test_a_wrong_atol(atol):
    with pytest.raises(ValueError, match="atol"):
        jc.solve(lambda t, y, _: y, {"a": np.ones(2)}, TS, atol=atol)
