"""Compare ODE solvers at equal achieved error, in float64, and draw work-precision diagrams."""

import argparse
from pathlib import Path

import jax

from benchmarks import timing
from benchmarks.stiff import report
from benchmarks.stiff.parts import PARTS, Study
from benchmarks.stiff.problems import PROBLEMS


def main() -> None:
    """Print a table for each part of each problem, then the summary."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.stiff", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS, default=list(PROBLEMS))
    parser.add_argument(
        "--seeds", nargs="+", type=int, default=[0], help="of random weights (default: 0)"
    )
    parser.add_argument(
        "--budget", type=float, default=1.0, help="seconds of timing a table (default: 1)"
    )
    parser.add_argument(
        "--figures",
        type=Path,
        default=Path(__file__).parents[2] / "docs" / "figures",
        help="the folder for the diagrams (default: docs/figures)",
    )
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)

    print(timing.environment("diffrax", "tinydiffeq", "scipy"), flush=True)
    figures = []
    for problem in (p for name in options.problems for p in PROBLEMS[name](options.seeds)):
        study = Study(problem, options.budget, options.figures)
        for part in options.parts:
            figures.extend(PARTS[part](study))
    print(f"\n## Summary\n\n{report.summary(figures)}")


if __name__ == "__main__":
    main()
