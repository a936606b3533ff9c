"""The cost of Boehm et al.'s model and its gradient, by CVODES through CasADi, compiled to C."""

import contextlib
import functools
import io
import types

import casadi
import numpy as np

from benchmarks import boehm
from benchmarks.stiff import cvodes, symbolic

STATES, RATES, SAVES = len(boehm.Y0), 6, len(boehm.TIMES)
MODES = ("forward", "adjoint", "adjoint, unchecked quadrature")


@functools.cache
def _equations():
    t, x, p = casadi.SX.sym("t"), casadi.SX.sym("x", STATES), casadi.SX.sym("p", RATES)
    xp = types.SimpleNamespace(exp=casadi.exp, stack=casadi.vcat)
    ode = boehm.rhs(t, casadi.vertsplit(x), casadi.vertsplit(p), xp)
    return {"t": t, "x": x, "p": p, "ode": ode}


@functools.cache
def _cost():
    """From the saved states and the deviations: the cost, and its gradient in each."""
    ys, deviations = casadi.SX.sym("ys", STATES, SAVES), casadi.SX.sym("deviations", 3)
    entries = (np.fromiter(part.elements(), object) for part in (ys, deviations))
    cost = -boehm.log_likelihood(next(entries).reshape(SAVES, STATES), next(entries))
    outputs = [cost, casadi.gradient(cost, ys), casadi.gradient(cost, deviations)]
    with symbolic.jit(_equations()) as jit:
        return casadi.Function("cost", [ys, deviations], outputs, jit)


def objective(mode, linear, max_steps, rtol, atol):
    """A function from the log10 parameters to the cost and its gradient, NaN if the solve fails."""
    options = {
        **cvodes.LINEAR[linear],
        "reltol": rtol,
        "abstol": atol,
        "max_num_steps": max_steps,
        "steps_per_checkpoint": max_steps,
        "disable_internal_warnings": True,
        "show_eval_warnings": False,
        **cvodes.MODES[mode],
    }
    logs, cost = casadi.MX.sym("logs", len(boehm.NOMINAL)), _cost()
    p, times = 10**logs, boehm.TIMES.tolist()
    with symbolic.jit(_equations()) as jit:
        solve = casadi.integrator("cvodes", "cvodes", _equations(), 0.0, times, options | jit)
        if mode == "forward":
            # The integrator inside the derivative gives the states too, which spares a solve.
            (solve,) = solve.forward(RATES).find_functions(0)
            y0 = np.column_stack([boehm.Y0, np.zeros((STATES, RATES))])
            seeds = casadi.horzcat(p[:RATES], casadi.diag(np.log(10) * p[:RATES]))
            saved = solve(x0=y0, p=seeds)["xf"]
            ys, *slopes = (saved[:, column :: 1 + RATES] for column in range(1 + RATES))
            value, by_ys, by_deviations = cost(ys, p[RATES:])
            by_rates = casadi.vcat([casadi.dot(by_ys, slope) for slope in slopes])
        else:
            ys = solve(x0=boehm.Y0, p=p[:RATES])["xf"]
            value, by_ys, by_deviations = cost(ys, p[RATES:])
            by_rates = casadi.jtimes(casadi.vec(ys), logs, casadi.vec(by_ys), True)[:RATES]
        gradient = casadi.vertcat(by_rates, np.log(10) * p[RATES:] * by_deviations)
        function = casadi.Function("objective", [logs], [casadi.vertcat(value, gradient)])

    def call(logs):
        try:
            with contextlib.redirect_stderr(io.StringIO()):
                return function(logs).full().ravel()
        except RuntimeError:
            return np.full(1 + len(logs), np.nan)

    return call
