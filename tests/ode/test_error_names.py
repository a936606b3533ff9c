"""An error from a check that the solvers share names the one that was called."""

import jax
import jax.numpy as jnp
import pytest

import jaxcells as jc


def decay(t, y, *_):
    return -y


def too_wide(t, y, *_):
    return jnp.stack([y, y])


def solve(f=decay, y0=1.0, ts=(0, 1), **options):
    return jc.solve(f, y0, ts, **options)


def solve_sde(f=decay, y0=1.0, ts=(0, 1), **options):
    return jc.solve_sde(f, decay, y0, ts, key=jax.random.key(0), steps=2, calculus="ito", **options)


def solve_dde(f=decay, y0=1.0, ts=(0, 1), **options):
    return jc.solve_dde(f, y0, ts, delays=[1.0], **options)


def steady_state(f=decay, y0=1.0, **options):
    return jc.steady_state(f, y0, **options)


ALL = solve, solve_sde, solve_dde, steady_state
ADAPTIVE = solve, solve_dde, steady_state
CASES = [
    (ALL, {"y0": ()}, "expected y0 to hold"),
    (ALL, {"f": too_wide}, "expected (f|drift) to return"),
    (ALL[:3], {"ts": [[0, 1]]}, "expected ts to be a vector"),
    (ALL[:3], {"t0": [0, 1]}, ".*t0"),
    (ADAPTIVE, {"rtol": -1.0}, "expected rtol to be 0 or more"),
    (ADAPTIVE, {"atol": {"a": 1.0}}, "expected atol to be a scalar"),
    (ADAPTIVE, {"max_steps": 0}, "max_steps must be"),
    ((solve, steady_state), {"stops": [[1.0]]}, "expected stops to be a vector"),
    ((solve, steady_state), {"mass_matrix": jnp.ones((2, 2))}, ".*mass_matrix"),
]


@pytest.mark.parametrize(
    ("solver", "given", "message"),
    [(solver, given, message) for solvers, given, message in CASES for solver in solvers],
)
def test_an_error_names_the_solver(solver, given, message):
    with pytest.raises(ValueError, match=f"^{solver.__name__}: {message}"):
        solver(**given)


def test_a_drift_is_called_by_its_name():
    with pytest.raises(ValueError, match="expected drift to return"):
        solve_sde(too_wide)


def test_an_option_of_a_cell_names_the_cell():
    with pytest.raises(ValueError, match=r"^ODECell: max_steps must be"):
        jc.ODECell(jc.Relaxation(jc.GRUCell(1, 1)), max_steps=0)
