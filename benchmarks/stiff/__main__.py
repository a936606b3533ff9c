"""Compare ODE solvers at equal achieved error, in float64, and draw work-precision diagrams.

Each problem has a scale, and `atol = scale * rtol`. `rtol` falls in half decades, and the time at a
target is interpolated in log-log. The reference solves a NumPy version of the equations, on the
grids by classical Runge-Kutta steps; a gradient is checked along four random directions. The stiff
LSTM is ds/dt = (LSTM(s, x) − s)/τ for t from 0 to 5, with x = sin(t·[1, 2, 3]) and τ log-spaced.

tinydiffeq tries three controllers and three first steps, and in reverse mode has `max_steps` cut to
fit. Diffrax tries I and PI controllers, with `Chord` and `VeryChord` up to 10,000 times looser than
the steps, and has 1,024 checkpoints. Both try forward mode up to 64 inputs. LSODA runs from 100
states, with compiled `f` and Jacobian. A method enters the gradients and batches if its solve is
within 1.5 times its library's best.
"""

import argparse
from pathlib import Path

import jax

from benchmarks import timing
from benchmarks.stiff import growth, reference, report
from benchmarks.stiff.parts import PARTS, PEERS, Study
from benchmarks.stiff.problems import DEFAULT, PROBLEMS


def main() -> None:
    """Print a table for each part of each problem, then the summary."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.stiff", description=__doc__)
    parser.add_argument(
        "--parts",
        nargs="+",
        choices=[*PARTS, "growth", "cube"],
        default=list(PARTS),
        help="default: all but growth and cube, which have their own problems",
    )
    parser.add_argument(
        "--problems",
        nargs="+",
        choices=PROBLEMS,
        default=DEFAULT,
        help="default: all but inline and the Brusselators",
    )
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS, help="default: all")
    parser.add_argument("--cube", type=int, default=growth.CUBE, help="about how many states")
    parser.add_argument(
        "--states", nargs="+", type=int, default=growth.STATES, help="the sizes for growth"
    )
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
    parser.add_argument("--no-figures", dest="figures", action="store_const", const=None)
    parser.add_argument(
        "--keep", type=Path, help="a folder for the references; empty it if a problem changes"
    )
    options = parser.parse_args()
    reference.KEEP = options.keep
    jax.config.update("jax_enable_x64", True)

    print(timing.environment("diffrax", "tinydiffeq", "scipy", "casadi", "pydiffsol"), flush=True)
    figures = []
    for problem in (p for name in options.problems for p in PROBLEMS[name](options.seeds)):
        study = Study(problem, options.budget, options.figures, peers=options.peers)
        for part in (PARTS[name] for name in options.parts if name in PARTS):
            figures.extend(part(study))
    if "growth" in options.parts:
        figures.extend(growth.measure(options.states, options.budget))
    if "cube" in options.parts:
        figures.extend(growth.cube(options.cube, "casadi" in options.peers))
    print(f"\n## Summary\n\n{report.summary(figures)}")


if __name__ == "__main__":
    main()
