"""diffsol, a solver in Rust: a solve, a loop of solves, or a gradient by either sensitivity."""

import functools
import math
from collections.abc import Callable

import numpy as np
import pydiffsol
import sympy

from benchmarks.stiff.problems import Problem
from benchmarks.stiff.solvers import Result


def prepare(
    method: str,
    problem: Problem,
    weights: np.ndarray | None,
    rtol: float,
    matrix: str,
    mode: str = "",
    starts: np.ndarray | None = None,
) -> Callable[[], Result]:
    """A call that gives the saves from each of `starts` or, with a `mode`, the loss's gradient."""
    ode, times = _compiled(problem, matrix), problem.times
    inputs = [np.append(y0, problem.args) for y0 in ([problem.y0] if starts is None else starts)]
    tolerances = {"rtol": rtol, "atol": problem.scale * rtol}
    checked = {f"sens_{k}": v if mode.endswith("checked") else None for k, v in tolerances.items()}
    settings = {"ode_solver": getattr(pydiffsol, method), **tolerances, **checked}

    def solve() -> np.ndarray:
        return np.array([ode.solve_dense(each, times).ys.T.ravel() for each in inputs])

    def forward() -> np.ndarray:
        return np.array([weights @ s.T.ravel() for s in ode.solve_fwd_sens(*inputs, times).sens])

    def adjoint() -> np.ndarray:
        # The adjoint shares the state's `atol`, which may be far too tight for it.
        factor = problem.scale / weights.max() if "scaled" in mode else 1.0
        seeds = factor * weights.reshape(times.size, -1).T
        return ode.solve_adjoint_bkwd(*ode.solve_adjoint_fwd(*inputs, times), seeds) / factor

    job = {"": solve, "forward": forward, "adjoint": adjoint}[mode.partition(",")[0]]

    def run() -> Result:
        for name, value in settings.items():  # All calls share the compiled equations.
            setattr(ode, name, value)
        try:
            return Result(job(), True, math.nan)
        except RuntimeError:
            return Result(None, False, math.nan)

    return run


@functools.cache
def _compiled(problem: Problem, matrix: str) -> pydiffsol.Ode:
    """The equations in DiffSL, compiled by LLVM. The inputs are `y0` and then the constants."""
    size, (constants,) = problem.y0.size, problem.args
    y, start = sympy.symbols(f"y:{size}"), sympy.symbols(f"start:{size}")
    rates = sympy.symbols(f"k:{constants.size}") if constants.size else ()
    tensors = {
        "in": [f"{name} = 1" for name in (*start, *rates)],
        "u": [f"{name} = {first}" for name, first in zip(y, start, strict=True)],
        "F": [sympy.ccode(term) for term in problem.scalar(sympy.Symbol("t"), y, rates)],
    }
    code = "\n".join(f"{name}_i {{ {', '.join(entries)} }}" for name, entries in tensors.items())
    ode = pydiffsol.Ode(code, pydiffsol.llvm, matrix_type=getattr(pydiffsol, matrix))
    ode.options.min_timestep = 1e-30  # The default is too long for the sensitivities' transients.
    return ode
