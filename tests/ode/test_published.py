"""Six digits of every component of the Test Set's problems, at rtol 1e-8."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxcells as jc
from benchmarks.testset import PUBLISHED

CASES = [(name, jc.Rodas5P()) for name in PUBLISHED]
CASES += [(name, jc.Rodas4()) for name in ("ROBER", "HIRES", "CHEMAKZO")]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "method"), CASES, ids=str)
def test_six_digits(x64, name, method):
    problem = PUBLISHED[name]
    sol = jc.solve(
        lambda t, y, constants: jnp.stack(problem.rhs(t, y, constants)),
        np.array(problem.y0),
        [0, problem.end],
        problem.constants,
        method=method,
        rtol=1e-8,
        atol=1e-8 * min(problem.scale, 1e-2),
        mass_matrix=problem.mass,
        max_steps=50_000,
    )
    assert_allclose(sol.ys[-1], problem.reference, rtol=1e-6)
