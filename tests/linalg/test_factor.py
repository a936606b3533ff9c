import jax
import numpy as np
import pytest
from jax.test_util import check_grads
from numpy.testing import assert_allclose

from jaxcells.linalg.factor import factor

pytestmark = pytest.mark.usefixtures("x64")


@jax.jit
def solve(matrix, b):
    return factor(matrix)(b)


@pytest.mark.parametrize("size", [1, 2, 3, 8, 20, 70])
def test_it_pivots_and_matches_numpy(size):
    rng = np.random.default_rng(size)
    for _ in range(5):
        matrix, b = rng.normal(size=(size, size)), rng.normal(size=size)
        matrix[0, 0] *= size == 1
        matrix *= 10.0 ** rng.integers(-3, 4, (size, 1))
        assert_allclose(solve(matrix, b), np.linalg.solve(matrix, b), rtol=1e-7)


@pytest.mark.parametrize("size", [3, 70])
def test_derivatives_match_finite_differences(size):
    rng = np.random.default_rng(0)
    matrix = rng.normal(size=(size, size)) + size * np.eye(size)
    check_grads(solve, (matrix, rng.normal(size=size)), order=1)
