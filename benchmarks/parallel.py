"""`Recurrence(parallel=True)` beside the sequential scan, in float32."""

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
from jaxcells.testing.compare import require_close

CELLS = (jc.MinGRUCell(8, 32), jc.GRUCell(8, 8), jc.GRUCell(8, 64))
LENGTHS = (1_000, 10_000, 100_000)
# The cells with a whole-sequence form of their own, and for each: input size, batch, T.
MIXERS = (jc.MambaCell, jc.DeltaNetCell)
SHAPES = ((8, 1, 4096), (64, 1, 4096), (256, 1, 1024), (16, 32, 1024), (64, 16, 512))
PARTS = ("cells", "mixers")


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


def mixer_row(cell, batch, steps, budget):
    params, _ = jc.setup(jax.random.key(0), cell)
    xs = jax.random.normal(jax.random.key(1), (batch, steps, cell.input_size))

    def forward(flag, params, xs):
        return jc.Recurrence(cell, parallel=flag)(params, None, xs)[0]

    def gradient(flag, params, xs):
        return jax.grad(lambda params: (forward(flag, params, xs) ** 2).mean())(params)

    figures = []
    for function in (forward, gradient):
        jitted = jax.jit(function, static_argnums=0)
        calls = {flag: functools.partial(jitted, flag, params, xs) for flag in (False, True)}
        # For the check alone, as above. A CPU is spared compiling twice.
        with jax.default_matmul_precision(None if jax.default_backend() == "cpu" else "highest"):
            require_close(calls[True](), calls[False](), 1e-4)
        scan, parallel = timing.medians(calls, budget=budget).values()
        figures += [*map(timing.milliseconds, (scan, parallel)), f"{parallel / scan:.2g}×"]
    return f"`{cell!r}`", batch, f"{steps:,}", *figures


def mixer_table(kinds, shapes, budget):
    forward = "scan, ms", "parallel, ms", "ratio"
    header = "cell", "batch", "T", *forward, *(f"gradient: {name}" for name in forward)
    rows = [mixer_row(kind(size), *rest, budget) for kind in kinds for size, *rest in shapes]
    return timing.table(header, rows)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.parallel", description=__doc__)
    parser.add_argument("--lengths", nargs="+", type=int, default=LENGTHS)
    parser.add_argument("--budget", type=float, default=1.0, help="seconds of timing a row")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    options = parser.parse_args()
    print(timing.environment(), end="\n\n")
    if "cells" in options.parts:
        print(table(CELLS, options.lengths, options.budget), end="\n\n")
    if "mixers" in options.parts:
        print(mixer_table(MIXERS, SHAPES, options.budget))


if __name__ == "__main__":
    main()
