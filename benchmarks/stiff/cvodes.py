"""CVODES through CasADi: a solve, or a gradient by forward or adjoint sensitivities."""

import contextlib
import io
from collections.abc import Callable
from typing import Any

import casadi
import numpy as np

from benchmarks.stiff import symbolic
from benchmarks.stiff.problems import Problem
from benchmarks.stiff.solvers import Result

# The linear solver goes unused, but the default one would plan its factors: 20 GB on the cube.
_KRYLOV = {"use_preconditioner": False, "linear_solver": "csparse"}
LINEAR = {
    "qr": {"linear_solver": "qr"},
    "csparse": {"linear_solver": "csparse"},
    "gmres": {"newton_scheme": "gmres", **_KRYLOV},
    "bcgstab": {"newton_scheme": "bcgstab", **_KRYLOV},
}
_QUADRATURE, _POLYNOMIAL = {"quad_err_con": True}, {"interpolation_type": "polynomial"}
MODES = {
    None: {},
    "forward": {"second_order_correction": False},
    "adjoint": _QUADRATURE | _POLYNOMIAL,
    "adjoint, checkpoints": _QUADRATURE | {"steps_per_checkpoint": 50},
    "scaled adjoint": _QUADRATURE | _POLYNOMIAL,
    "adjoint, unchecked quadrature": _POLYNOMIAL,
}
# CasADi allows only 500 backward steps from one output or checkpoint to the next. The adjoint
# starts with a transient that can need more, so it has outputs at these fractions of the span.
_BACKWARD_OUTPUTS = 1 - np.array([1e-1, 1e-3, 1e-6, 1e-9, 1e-12])


def prepare(
    problem: Problem,
    weights: np.ndarray | None,
    rtol: float,
    linear: str,
    ordering: str = "given",
    mode: str | None = None,
) -> Callable[[], Result]:
    """A call that gives the saved states or, with a `mode`, the loss's gradient."""
    dae, order, y0, constants = symbolic.system(problem, ordering)
    options = {
        **LINEAR[linear],
        "reltol": rtol,
        "abstol": problem.scale * rtol,
        "max_num_steps": 4 * problem.max_steps,  # Its steps are cheaper than ours, and more.
        "steps_per_checkpoint": 4 * problem.max_steps,  # So the adjoint takes no step twice.
        "disable_internal_warnings": True,
        "show_eval_warnings": False,
        **MODES[mode],
    }
    inputs = {"x0": casadi.MX(casadi.DM(y0)), "p": casadi.MX(casadi.DM(constants))}
    restore = np.argsort(order).tolist()
    extra = [] if mode in (None, "forward") else problem.end * _BACKWARD_OUTPUTS
    times = np.union1d(problem.times, extra)
    with symbolic.jit(dae) as jit:
        integrator = casadi.integrator("cvodes", "cvodes", dae, 0.0, times.tolist(), options | jit)
        if mode is None:
            output = casadi.vec(integrator(**inputs)["xf"][restore, :])
        else:
            derive = _forward if mode == "forward" else _adjoint
            # The adjoint shares the state's `abstol`, which may be far too tight for it.
            factor = problem.scale / weights.max() if mode.startswith("scaled") else 1.0
            seeds = np.zeros((times.size, order.size))
            seeds[np.isin(times, problem.times)] = weights.reshape(problem.saves, -1)[:, order]
            of_y0, of_p = derive(integrator, inputs, factor * seeds, problem.vary_y0)
            output = casadi.vertcat(of_y0[restore] if problem.vary_y0 else [], of_p) / factor
    function = casadi.Function("job", [], [output])
    # Counting takes another solve, which is too dear in three dimensions.
    steps = np.nan if problem.grid and problem.grid.ndim == 3 else _steps(integrator, y0, constants)

    def run() -> Result:
        try:
            with _quiet():
                return Result(function.call([])[0].full().ravel(), True, steps)
        except RuntimeError:
            return Result(None, False, steps)

    return run


def _forward(integrator: Any, inputs: Any, weights: np.ndarray, vary_y0: bool) -> tuple[Any, Any]:
    size, count = weights.shape[1], inputs["p"].numel()
    varied = size if vary_y0 else 0
    seeds = {"fwd_x0": np.eye(size, varied + count) * vary_y0}
    seeds["fwd_p"] = np.eye(count, varied + count, varied)
    tangents = integrator.forward(varied + count)(**inputs, **seeds)["fwd_xf"]
    slopes = tangents.reshape((weights.size, -1)).T @ weights.ravel()
    return tuple(casadi.vertsplit(slopes, [0, varied, varied + count]))


def _adjoint(integrator: Any, inputs: Any, weights: np.ndarray, vary_y0: bool) -> tuple[Any, Any]:
    reverse = integrator.reverse(1)
    # The integrator has an input `adj_xf` of its own, so the seed is found by its place.
    seed = reverse.name_in(integrator.n_in() + integrator.n_out() + integrator.index_out("xf"))
    result = reverse(**inputs, **{seed: weights.T})
    return tuple(result[reverse.name_out(integrator.index_in(name))] for name in ("x0", "p"))


def _steps(integrator: Any, y0: np.ndarray, constants: np.ndarray) -> int:
    """The steps of a plain solve. CasADi does not report those of a derivative."""
    with contextlib.suppress(RuntimeError), _quiet():
        integrator(x0=y0, p=constants)
        return integrator.stats()["nsteps"]
    return 0


def _quiet() -> contextlib.AbstractContextManager[Any]:
    """CasADi prints every input of a call that fails, as some do at a loose tolerance."""
    return contextlib.redirect_stderr(io.StringIO())
