"""`jac` and `jac_sparsity`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxcells as jc

pytestmark = pytest.mark.usefixtures("x64")

SIZE = 6
BAND = np.eye(SIZE, k=1) - 3 * np.eye(SIZE) + 2 * np.eye(SIZE, k=-1)
Y0, TS = np.linspace(1, 2, SIZE), np.array([0, 0.01, 0.1])


def f(t, y, k):
    return k * BAND @ y


def solved(k, **options):
    return jc.solve(f, Y0, TS, k, rtol=1e-7, atol=1e-9, **options).ys


def exact(k):
    rates, vectors = np.linalg.eig(BAND)
    return jnp.exp(k * np.outer(TS, rates)) @ (vectors * np.linalg.solve(vectors, Y0)[None]).T


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{"jac": lambda t, y, k: k * BAND}, {"jac_sparsity": BAND != 0}],
    ids=["jac", "jac_sparsity"],
)
def test_values_and_derivatives(options):
    got = jax.jit(lambda k: jax.jvp(lambda k: solved(k, **options), (k,), (1.0,)))(50.0)
    assert_allclose(got, jax.jvp(exact, (50.0,), (1.0,)), rtol=1e-5, atol=1e-9)


def test_a_pattern_that_misses_an_entry_fails():
    pattern = BAND != 0
    pattern[2, 3] = False
    with pytest.raises(jc.SolveError, match="NOT_FINITE.*jac_sparsity"):
        solved(50.0, jac_sparsity=pattern, method=jc.Rodas5P())


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"jac": BAND}, TypeError, "jac"),
        ({"jac": lambda t, y, k: y}, ValueError, "the result of jac"),
        ({"jac": lambda t, y, k: 1j * BAND}, TypeError, "real"),
        ({"jac_sparsity": BAND[1:]}, ValueError, "jac_sparsity"),
        ({"jac": lambda t, y, k: BAND, "jac_sparsity": BAND}, ValueError, "at most one"),
    ],
)
def test_refusals(options, error, message):
    with pytest.raises(error, match=message):
        solved(1.0, **options)
