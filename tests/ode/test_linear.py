"""Random stiff linear systems, against the matrix exponential."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxcells as jc

linalg = pytest.importorskip("scipy.linalg")


def stiff_matrix(rng, size):
    """Not normal, with rates from 0.1 to 1e6, and oscillating pairs."""
    rates = 10 ** np.append(rng.uniform(-1, 6, size - 2), [-1, 6])
    core = np.diag(-np.sort(rates))
    for i in range(0, size - 2, 2):
        core[i, i + 1] = rng.uniform(0, 3) * core[i, i]
        core[i + 1, i] = -core[i, i + 1]
    basis = np.linalg.qr(rng.normal(size=(size, size)))[0] * rng.uniform(0.3, 3, (size, 1))
    return basis @ core @ np.linalg.inv(basis)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "method"),
    [
        (2, jc.Rodas5P()),
        (24, jc.Rodas5P()),
        (25, jc.Rodas5P()),
        (7, jc.Rodas4()),
        (40, jc.Rodas4()),
        (5, jc.Rosenbrock23()),
    ],
    ids=str,
)
def test_against_expm(x64, size, method):
    for seed in range(8):
        rng = np.random.default_rng([size, seed])
        matrix, y0 = stiff_matrix(rng, size), rng.normal(size=size)
        ts = np.append(0, np.sort(10 ** rng.uniform(-6, 1, 6)))
        sol = jc.solve(lambda t, y, a: a @ y, y0, ts, matrix, method=method, rtol=1e-6, atol=1e-8)
        expected = np.array([linalg.expm(t * matrix) @ y0 for t in ts])
        # The method of order 2 takes many more steps, whose errors add up.
        bound = 1e-4 if method == jc.Rosenbrock23() else 1e-5
        assert_allclose(sol.ys, expected, rtol=0, atol=bound, err_msg=f"seed {seed}")
