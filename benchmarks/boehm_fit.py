"""Fit Boehm et al.'s model from random starts, with gradients from jaxcells and from CVODES.

Both get the same optimiser and starts. Each gets its fastest setting whose gradient is as accurate
as asked, at points that the optimiser visits. Times are CPU seconds of the whole process.

The starts are log-uniform between 1e-5 and 1e5. SciPy's L-BFGS-B works on the log10 parameters
within those bounds, and a failed solve counts as an infinite cost. The solvers take turns, start by
start.

The points are drawn from ten other fits. The reference is CVODES at `rtol=1e-12`, with which
`jc.solve` at `rtol=1e-10` agrees to 1e-7 at each. CasADi's adjoint modes take about twice as long
as its forward mode while their error is still above 1e-3.
"""

import argparse
import functools
import itertools
import os
import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.optimize import minimize

import jaxcells as jc
from benchmarks import boehm, boehm_cvodes, timing

BOUND = 5.0  # on the size of each log10 parameter, as in the PEtab files
NEAR = 0.01  # A fit whose log-likelihood is this close to the published one has found it.
MAX_STEPS = 4096  # our default. CVODES' steps are cheaper and more, so it gets four times as many.
RTOLS = np.logspace(-3, -11, 17).tolist()
ATOL_SHARES = (1.0, 1e-3)  # atol / rtol
POINTS = 30  # at which a setting's error and time are measured
PILOT_SEED = 1000  # of the fits that supply those points


class Setting(NamedTuple):
    """Tolerances, and the error and seconds of a gradient with them."""

    rtol: float
    atol: float
    error: float
    seconds: float
    objective: Callable


def cost(logs, rtol, atol):
    """The negative log-likelihood, from the log10 parameters."""
    f, p = functools.partial(boehm.rhs, xp=jnp), 10**logs
    options = {"method": jc.Rodas5P(), "rtol": rtol, "atol": atol, "max_steps": MAX_STEPS}
    sol = jc.solve(f, boehm.Y0, boehm.TIMES, p[:6], **options)
    return -boehm.log_likelihood(sol.ys, p[6:], jnp)


def cpu_timed(function, *args):
    """The result of a call, and its CPU seconds, with those of any compiler that it runs."""

    def now():
        spent = os.times()
        return time.process_time() + spent.children_user + spent.children_system

    start = now()
    return function(*args), now() - start


def by_jaxcells():
    """Compile the solve and `grad`, once for all tolerances."""
    both = jax.jit(lambda *args: jnp.append(*jax.value_and_grad(cost)(*args)))
    program = both.lower(np.zeros(len(boehm.NOMINAL)), 1.0, 1.0).compile()
    return lambda *tolerances: lambda logs: np.asarray(program(logs, *tolerances))


def by_cvodes(mode, linear):
    """Compile one way to take the gradient. Other tolerances reuse its object files."""
    build = functools.partial(boehm_cvodes.objective, mode, linear, 4 * MAX_STEPS)
    build(1e-6, 1e-6)
    return build


def fit(objective, start):
    """L-BFGS-B from one start. Return the log-likelihood, the points visited and the failures."""
    visited, failures = [], []

    def checked(logs):
        result = objective(logs)
        ok = np.isfinite(result).all()
        (visited if ok else failures).append(logs.copy())
        return (result[0], result[1:]) if ok else (np.inf, np.zeros_like(logs))

    bounds, options = [(-BOUND, BOUND)] * len(start), {"ftol": 1e-10, "maxfun": 1000}
    best = minimize(checked, start, jac=True, method="L-BFGS-B", bounds=bounds, options=options)
    return -best.fun, visited, len(failures)


def draw_starts(seed, count):
    """Log-uniform within the bounds."""
    return np.random.default_rng(seed).uniform(-BOUND, BOUND, (count, len(boehm.NOMINAL)))


def errors(objective, points, exact):
    """At each point, the gradient's error over its norm, or over 1 if that is larger."""
    gradients = np.array([objective(point)[1:] for point in points])
    shares = np.linalg.norm(gradients - exact, axis=1) / np.linalg.norm(exact, axis=1).clip(1)
    return np.nan_to_num(shares, nan=np.inf)


def reference(ours, peer):
    """Points on the optimiser's way from starts of their own, and the gradients there.

    Only points at which the two solvers agree at tight tolerances are kept.
    """
    starts = draw_starts(PILOT_SEED, 10)
    visited = np.concatenate([fit(peer(1e-7, 1e-7), start)[1] for start in starts])
    points = np.random.default_rng(PILOT_SEED).choice(visited, POINTS, replace=False)
    exact = np.array([*map(peer(1e-12, 1e-14), points)])[:, 1:]
    agreed = errors(ours(1e-10, 1e-12), points, exact) < 1e-7
    print(f"The solvers agree to 1e-7 at {agreed.sum()} of {POINTS} points.\n", flush=True)
    return points[agreed], exact[agreed]


def tune(build, target, points, exact, to_beat):
    """For each share of `atol`, the loosest tolerances that meet `target` at 90% of the points.

    The search ends early at a setting that takes over twice the seconds `to_beat`.
    """
    for share in ATOL_SHARES:
        for rtol in (rtol for rtol in RTOLS if rtol <= 1e3 * target):
            objective = build(rtol, share * rtol)
            found, seconds = cpu_timed(errors, objective, points, exact)
            error = np.quantile(found, 0.9, method="higher")
            if error <= target or seconds / len(points) > 2 * to_beat:
                yield Setting(rtol, share * rtol, error, seconds / len(points), objective)
                break


def choose(target):
    """Print every setting that was tuned, and return each solver's fastest that meets `target`."""
    ways = {("jaxcells", "Rodas5P, grad"): cpu_timed(by_jaxcells)}
    for way in itertools.product(boehm_cvodes.MODES, ("qr", "csparse")):
        ways["CVODES", ", ".join(way)] = cpu_timed(by_cvodes, *way)
    (ours, our_seconds), (peer, peer_seconds), *_ = ways.values()
    print(f"Compiling: jaxcells {our_seconds:.2f} s; CVODES, forward {peer_seconds:.2f} s.")
    points, exact = reference(ours, peer)
    rows, best = [], {}
    for (solver, way), (build, _) in ways.items():
        to_beat = best[solver].seconds if solver in best else np.inf
        for setting in tune(build, target, points, exact, to_beat):
            figures = (f"{figure:.1e}" for figure in setting[:3])
            rows.append((solver, way, *figures, f"{timing.milliseconds(setting.seconds)} ms"))
            if setting.error <= target and setting.seconds <= best.get(solver, setting).seconds:
                best[solver] = setting
    print(timing.table(("solver", "way", "rtol", "atol", "error", "a gradient"), rows), end="\n\n")
    if missing := {solver for solver, _ in ways} - set(best):
        raise SystemExit(f"No setting of {sorted(missing)} meets an --error of {target}.")
    return best


def compare(settings, seed, count):
    """A row for each solver. They take turns, so that a busy machine slows both alike."""
    fits = {solver: [] for solver in settings}
    for start, solver in itertools.product(draw_starts(seed, count), settings):
        (value, visited, failed), seconds = cpu_timed(fit, settings[solver].objective, start)
        fits[solver].append((value, len(visited) + failed, failed, seconds))
    for solver, results in fits.items():
        values, gradients, failed, seconds = map(np.array, zip(*results, strict=True))
        found = np.sum(values > boehm.LOG_LIKELIHOOD - NEAR)
        best, spent = f"{values.max():.4f}", f"{seconds.sum():.1f} s"
        yield seed, solver, best, found, gradients.sum(), failed.sum(), spent


def main(argv=None):
    """Print the settings, and then the fits."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.boehm_fit", description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2], help="of the starts")
    parser.add_argument("--starts", type=int, default=50, help="for each seed")
    parser.add_argument("--error", type=float, default=1e-5, help="of the gradient, relative")
    args = parser.parse_args(argv)
    if args.starts < 1 or min(args.seeds) < 0:
        parser.error(
            f"expected --starts over 0 and --seeds from 0, got {args.starts}, {args.seeds}"
        )
    if not 1e-6 <= args.error <= 1e-2:
        parser.error(f"expected an --error from 1e-6 to 1e-2, got {args.error}")

    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_enable_compilation_cache", False)
    print(timing.environment("casadi", "scipy"), end="\n\n")
    settings = choose(args.error)
    rows = [row for seed in args.seeds for row in compare(settings, seed, args.starts)]
    header = "seed", "solver", "best log-likelihood", "found", "gradients", "failed", "CPU time"
    print(timing.table(header, rows))
    print(f"\nThe published log-likelihood is {boehm.LOG_LIKELIHOOD:.4f}.")


if __name__ == "__main__":
    main()
