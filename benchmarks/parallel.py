"""`Recurrence(parallel=True)` beside the sequential scan, in float32."""

import argparse
import functools

import jax
import jax.numpy as jnp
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
# The cells with a large matrix for a memory, at one size: batch, T, width.
WIDE_SHAPE = 8, 1024, 256
WIDE = (jc.Mamba2Cell(256), jc.MLSTMCell(256, 256), jc.MLSTMCell(256, 256, num_heads=4))
MOST_BYTES = 4e9  # A batch whose gradient needs more is taken in two halves.
PEER_CHUNKS = (32, 64, 256)  # The last is the default of `transformers`.
PARTS = ("cells", "mixers", "wide", "transformers")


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


def forward(cell, parallel, params, xs):
    return jc.Recurrence(cell, parallel=parallel)(params, None, xs)[0]


def gradient(cell, parallel, params, xs):
    return jax.grad(lambda params: (forward(cell, parallel, params, xs) ** 2).mean())(params)


def drawn(cell, batch, steps):
    params, _ = jc.setup(jax.random.key(0), cell)
    return params, jax.random.normal(jax.random.key(1), (batch, steps, cell.input_size))


def mixer_row(cell, batch, steps, budget):
    args, figures = drawn(cell, batch, steps), []
    for function in (forward, gradient):
        jitted = jax.jit(function, static_argnums=(0, 1))
        calls = {flag: functools.partial(jitted, cell, flag, *args) for flag in (False, True)}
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


def compiled(function, cell, parallel, params, xs):
    """A call with no arguments, and the bytes of temporaries that the whole batch needs."""
    jitted = jax.jit(functools.partial(function, cell, parallel))
    whole = jitted.lower(params, xs).compile()
    size = whole.memory_analysis().temp_size_in_bytes
    if function is forward or size <= MOST_BYTES:
        return functools.partial(whole, params, xs), size

    def by_halves():
        halves = [jax.block_until_ready(jitted(params, half)) for half in jnp.split(xs, 2)]
        return jax.tree.map(lambda a, b: (a + b) / 2, *halves)

    return by_halves, size


def wide_row(cell, budget):
    args, figures = drawn(cell, *WIDE_SHAPE[:2]), []
    for function in (forward, gradient):
        both = [compiled(function, cell, flag, *args) for flag in (False, True)]
        calls, sizes = zip(*both, strict=True)
        if jax.default_backend() == "cpu":  # A GPU's products are in TF32.
            require_close(calls[1](), calls[0](), 1e-3)
        times = timing.medians(dict(enumerate(calls)), budget=budget)
        figures += map(timing.milliseconds, times.values())
    return f"`{cell!r}`", *figures, *(f"{size / 1e9:.2f}" for size in sizes)


def wide_table(cells, budget):
    measures = "forward, ms", "gradient, ms", "gradient, GB"
    header = "cell", *(f"{measure}: {way}" for measure in measures for way in ("scan", "parallel"))
    return timing.table(header, [wide_row(cell, budget) for cell in cells])


def mamba2_mixer(params, chunk):
    """The mixer of `transformers` that is `WIDE[0]` with these params."""
    import torch
    from transformers.models.mamba2.modeling_mamba2 import Mamba2Config, Mamba2Mixer

    heads = len(params["D"])
    config = Mamba2Config(hidden_size=WIDE_SHAPE[2], num_heads=heads, n_groups=1, chunk_size=chunk)
    mixer = Mamba2Mixer(config, 0)
    mixer.load_state_dict(
        {
            jax.tree_util.keystr(path, simple=True, separator="."): torch.tensor(np.asarray(leaf))
            for path, leaf in jax.tree.leaves_with_path(params)
        }
    )
    return mixer.eval()


def transformers_table(budget):
    """Mamba-2 on the CPU, with the same weights."""
    import torch

    @torch.no_grad()
    def their_forward(mixer):
        return mixer(tensor).numpy()

    def their_gradient(mixer):
        return torch.autograd.grad(mixer(tensor).square().mean(), list(mixer.parameters()))

    params, xs = jax.device_put(drawn(WIDE[0], *WIDE_SHAPE[:2]), jax.devices("cpu")[0])
    tensor, columns = torch.tensor(np.asarray(xs)), []
    peers = {f"`transformers`, chunks of {n}": mamba2_mixer(params, n) for n in PEER_CHUNKS}
    for ours, theirs in ((forward, their_forward), (gradient, their_gradient)):
        calls = {"jaxcells": compiled(ours, WIDE[0], True, params, xs)[0]}
        calls |= {name: functools.partial(theirs, mixer) for name, mixer in peers.items()}
        if ours is forward:
            for name in peers:
                require_close(np.asarray(calls["jaxcells"]()), calls[name](), 1e-4)
        columns.append(map(timing.milliseconds, timing.medians(calls, budget=budget).values()))
    return timing.table(("", "forward, ms", "gradient, ms"), zip(calls, *columns, strict=True))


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
        print(mixer_table(MIXERS, SHAPES, options.budget), end="\n\n")
    if "wide" in options.parts:
        print(wide_table(WIDE, options.budget), end="\n\n")
    if "transformers" in options.parts:
        print(transformers_table(options.budget))


if __name__ == "__main__":
    main()
