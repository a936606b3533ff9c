"""The solvers that run outside JAX. Each imports its library when it is used."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from scipy import sparse
from scipy.integrate import odeint, solve_ivp

from benchmarks.stiff.problems import Problem
from benchmarks.stiff.solvers import Result, Solver

CASADI, SCIPY, DIFFSOL = "casadi", "scipy", "diffsol"


def _cvodes(*job: Any, **setting: Any) -> Callable[[], Result]:
    from benchmarks.stiff import cvodes

    return cvodes.prepare(*job, **setting)


def _diffsol(*job: Any, **setting: Any) -> Callable[[], Result]:
    from benchmarks.stiff import diffsol

    return diffsol.prepare(*job, **setting)


def _callbacks(problem: Problem) -> tuple[Any, ...]:
    from benchmarks.stiff import symbolic

    return symbolic.callbacks(problem)


@functools.cache
def _compiled_field(problem: Problem) -> tuple[Callable[..., Any], ...]:
    def f(t: Any, y: Any) -> Any:
        return problem.f(t, y, problem.args)

    return jax.jit(f), jax.jit(jax.jacfwd(f, 1))


def _odeint(problem: Problem, f: Any, order: np.ndarray, rtol: float, **options: Any) -> Any:
    # `odeint` keeps the loop over steps out of Python, which `solve_ivp` does not.
    options |= {"rtol": rtol, "atol": problem.scale * rtol, "mxstep": problem.max_steps}
    y0, restore = problem.y0[order], np.argsort(order)

    def run() -> Result:
        ys, info = odeint(f, y0, (0.0, *problem.times), tfirst=True, full_output=True, **options)
        ok = info["message"] == "Integration successful."
        return Result(ys[1:, restore].ravel(), ok, info["nst"][-1])

    return run


def _lsoda(problem: Problem, weights: None, rtol: float) -> Callable[[], Result]:
    f, jac = _compiled_field(problem)
    return _odeint(problem, f, np.arange(problem.y0.size), rtol, Dfun=jac)


def _banded(problem: Problem, weights: None, rtol: float, jacobian: str) -> Callable[[], Result]:
    f, entries, pattern = _callbacks(problem)
    (rows, columns), width = pattern.tocoo().coords, problem.grid.bandwidth
    band = np.zeros((problem.y0.size, 2 * width + 1))
    places = np.ravel_multi_index((columns, rows - columns + width), band.shape)

    def exact(t: float, y: np.ndarray) -> np.ndarray:
        band.ravel()[places] = entries(t, y)
        return band

    options = {"Dfun": exact, "col_deriv": True} if jacobian == "exact" else {}
    return _odeint(problem, f, problem.grid.narrow, rtol, ml=width, mu=width, **options)


def _bdf(problem: Problem, weights: None, rtol: float) -> Callable[[], Result]:
    f, entries, pattern = _callbacks(problem)
    y0, restore = problem.y0[problem.grid.narrow], np.argsort(problem.grid.narrow)

    def jac(t: float, y: np.ndarray) -> sparse.csc_array:
        return sparse.csc_array((entries(t, y).copy(), pattern.indices, pattern.indptr))

    def run() -> Result:
        options = {"method": "BDF", "jac": jac, "rtol": rtol, "atol": problem.scale * rtol}
        solution = solve_ivp(lambda t, y: f(t, y).copy(), (0.0, problem.end), y0, **options)
        return Result(solution.y[restore, -1], solution.success, solution.t.size - 1)

    return run


def gradient_ways(solver: Solver, problem: Problem) -> list[Solver]:
    """The solver with its modes for a gradient among its settings, the likely winner first."""
    if solver.library == DIFFSOL:
        modes = ["forward", "forward, checked", "adjoint", "adjoint, scaled"]
    elif solver.library != CASADI:
        return []
    elif problem.vary_y0:
        variants = ["adjoint, unchecked quadrature", "adjoint, checkpoints", "scaled adjoint"]
        modes = ["adjoint", *variants, "forward"]
    else:
        modes = ["forward", "adjoint"]
    return [dataclasses.replace(solver, grid={"mode": modes, **solver.grid})]


def _cvodes_with(**grid: Any) -> Solver:
    return Solver(CASADI, "CVODES", _cvodes, grid, host=True)


LSODA = Solver(SCIPY, "LSODA", _lsoda, host=True)
CVODES = _cvodes_with(linear=("qr", "csparse"))
DIFFSOLS = tuple(
    Solver(
        DIFFSOL,
        method,
        functools.partial(_diffsol, method),
        {"matrix": ("nalgebra_dense", "faer_sparse")},
        host=True,
    )
    for method in ("bdf", "esdirk34", "tr_bdf2")
)
KRYLOV = _cvodes_with(linear=("gmres", "bcgstab"))
_SCIPY = (
    Solver(SCIPY, "banded LSODA", _banded, {"jacobian": ("exact", "differences")}, host=True),
    Solver(SCIPY, "sparse BDF", _bdf, host=True),
)
# By the number of dimensions. The likely winners of a library come first.
SPARSE = {
    1: (_cvodes_with(linear=("qr", "csparse"), ordering=("narrow",)), *_SCIPY),
    2: (KRYLOV, _cvodes_with(linear=("csparse",), ordering=("minimum degree",)), *_SCIPY),
}
