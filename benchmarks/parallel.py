"""`Recurrence(parallel=True)` beside the sequential scan, on one long sequence in float32."""

import argparse
import functools

import jax
import numpy as np

import jaxcells as jc
from benchmarks import timing
from jaxcells.cells.linear import LinearCell
from jaxcells.layers.parallel.newton import newton
from jaxcells.layers.parallel.trajectory import Trajectory
from jaxcells.layers.steps import Steps, Sweep

CELLS = (jc.MinGRUCell(8, 32), jc.GRUCell(8, 8), jc.GRUCell(8, 64))
LENGTHS = (1_000, 10_000, 100_000)


def iterations(cell, params, state, xs):
    """How many iterations Newton's method takes."""
    if isinstance(cell, LinearCell):
        return "none"
    sweep, steps = Sweep.of(cell, params, None, {}), Steps(xs, None, None, {})
    result = jax.jit(lambda *args: newton(Trajectory(*args)))(sweep, state, steps)
    return int(result.rounds) if result.converged else "fell back"


def row(cell, steps, budget):
    params, state = jc.setup(jax.random.key(0), cell)
    args = params, state, jax.random.normal(jax.random.key(1), (steps, cell.input_size))
    calls = {
        flag: functools.partial(jax.jit(jc.Recurrence(cell, parallel=flag)), *args)
        for flag in (False, True)
    }
    with jax.default_matmul_precision("highest"):  # For the check alone: a GPU is timed in TF32.
        np.testing.assert_allclose(calls[True]()[0], calls[False]()[0], atol=1e-4)
    scan, parallel = timing.medians(calls, budget=budget).values()
    times = timing.milliseconds(scan), timing.milliseconds(parallel)
    return f"`{cell!r}`", f"{steps:,}", iterations(cell, *args), *times, f"{parallel / scan:.2g}×"


def table(cells, lengths, budget):
    header = "cell", "T", "iterations", "scan, ms", "parallel, ms", "time over the scan's"
    return timing.table(header, [row(cell, steps, budget) for cell in cells for steps in lengths])


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.parallel", description=__doc__)
    parser.add_argument("--lengths", nargs="+", type=int, default=LENGTHS)
    parser.add_argument("--budget", type=float, default=1.0, help="seconds of timing a row")
    options = parser.parse_args()
    print(timing.environment(), end="\n\n")
    print(table(CELLS, options.lengths, options.budget))


if __name__ == "__main__":
    main()
