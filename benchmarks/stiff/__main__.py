"""Compare stiff solvers at equal achieved error, in float64."""

import argparse

import jax

from benchmarks import timing
from benchmarks.stiff import compare, report
from benchmarks.stiff.problems import PROBLEMS
from benchmarks.stiff.solvers import OURS, SOLVERS

TARGETS = (1e-3, 1e-6)


def main() -> None:
    """Print a table for each problem, then the speed-ups."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.stiff", description=__doc__)
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS, default=list(PROBLEMS))
    parser.add_argument(
        "--seeds", nargs="+", type=int, default=[0, 1, 2], help="of random weights (default: 0 1 2)"
    )
    parser.add_argument(
        "--budget", type=float, default=6.0, help="seconds of timing a problem (default: 6)"
    )
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)

    print(timing.environment(*sorted({solver.library for solver in SOLVERS} - {OURS})))
    results = {}
    for problem in (p for name in options.problems for p in PROBLEMS[name](options.seeds)):
        print(f"\n{problem.name}\n", flush=True)
        curves = [c for solver in SOLVERS for c in compare.sweep(problem, solver, min(TARGETS))]
        results[problem.name] = compare.best_costs(curves, TARGETS, options.budget)
        print(report.details(results[problem.name]), flush=True)
    print(f"\n{report.speedups(results)}")


if __name__ == "__main__":
    main()
