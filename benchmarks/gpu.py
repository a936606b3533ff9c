"""On a GPU: sequences beside cuDNN, `parallel=True`, and solves beside Diffrax and gradsolve."""

import argparse
import importlib.util
import os
import sys

# Otherwise JAX takes three quarters of the card's memory, which PyTorch has to share.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax

from benchmarks import parallel, timing

# Batch, T, input, hidden. A fused kernel gives each sample a multiprocessor, and keeps an LSTM's
# recurrent weights there up to 128 units. So the last three show one sample, more samples than
# multiprocessors, and weights that do not fit.
SHAPES = (
    (32, 200, 16, 32),
    (32, 200, 16, 64),
    (32, 200, 32, 128),
    (1, 1000, 8, 32),
    (512, 100, 32, 128),
    (64, 100, 128, 256),
)


def compare_sequences(small, budget):
    import torch

    from benchmarks import sequences

    library = "PyTorch on the CPU"
    if jax.default_backend() == "gpu":
        if not (torch.cuda.is_available() and torch.backends.cudnn.is_available()):
            sys.exit(f"Expected PyTorch to find the GPU and cuDNN; {torch.__version__} does not.")
        library = f"cuDNN {torch.backends.cudnn.version()} on {torch.cuda.get_device_name()}"
    print(f"\n## Sequences, fused and as a scan, beside Flax and {library}\n", flush=True)
    cases = [(kind, shape) for kind in sequences.CELLS for shape in SHAPES]
    if small:
        cases = [("LSTM", (2, 10, 3, 4))]
    rows = [row for case in cases for row in sequences.compare(*case, budget, jax_rnn=True)]
    peer = "lstm_ref" if small else "lstm"
    header = *sequences.HEADER, f"speed over `jax.experimental.rnn.{peer}`"
    print(timing.table(header, rows), flush=True)


def compare_parallel(small, budget):
    print("\n## One long sequence: `parallel=True` beside the scan\n", flush=True)
    cells, lengths = (parallel.CELLS[:2], [100]) if small else (parallel.CELLS, parallel.LENGTHS)
    print(parallel.table(cells, lengths, budget), flush=True)


def compare_solves(small, budget):
    from benchmarks.stiff.parts import Study
    from benchmarks.stiff.problems import PROBLEMS
    from benchmarks.stiff.report import Row
    from benchmarks.stiff.solvers import NON_STIFF, OURS, STIFF

    jax.config.update("jax_enable_x64", True)
    print("\n## Solves, beside Diffrax at equal achieved error", flush=True)
    figures = []
    for name in ["hires"] if small else ["hires", "lstm8", "lstm64", "mlp"]:
        (problem,) = PROBLEMS[name]([0])
        solvers = STIFF if problem.stiff else NON_STIFF
        solvers = [solver for solver in solvers if solver.library in (OURS, "diffrax")]
        study = Study(problem, budget, None, solvers[:2] if small else solvers)
        for part in [study.solve] if small else [study.solve, study.gradient, study.vmap]:
            figures.extend(part())
    same = Row.FASTEST, Row.FASTEST_GRADIENT  # Here Diffrax is the only peer.
    rows = [(f.row.value[0], f.case, f"{f.ratio:.2f}×") for f in figures if f.row not in same]
    print("\n" + timing.table(("program", "problem and error", "speed over Diffrax"), rows))


def compare_batches(small, budget):
    print("\n## Batches of solves, beside gradsolve at equal achieved error\n", flush=True)
    if importlib.util.find_spec("gradsolve") is None:
        print("gradsolve is absent, so this part is left out. The extra batch-peers installs it.")
        return
    from benchmarks import batches

    jax.config.update("jax_enable_x64", True)
    print(timing.environment("gradsolve"), flush=True)
    names, sizes = (["lorenz"], [4]) if small else (batches.PROBLEMS, [256, 4096])
    rows = [row for name in names for size in sizes for row in batches.rows(name, size, budget)]
    print(timing.table(batches.HEADER, rows), flush=True)


PARTS = {
    "sequences": compare_sequences,
    "parallel": compare_parallel,
    "solves": compare_solves,
    "batches": compare_batches,
}
PEERS = {
    "sequences": ("flax", "torch"),
    "parallel": (),
    "solves": ("diffrax", "scipy"),
    "batches": ("diffrax", "scipy"),
}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--budget", type=float, default=3.0, help="seconds of timing a comparison")
    parser.add_argument(
        "--allow-cpu", action="store_true", help="without a GPU, run a small trial on the CPU"
    )
    options = parser.parse_args()
    device = jax.devices()[0]
    small = device.platform != "gpu"
    if small and not options.allow_cpu:
        parser.error(
            f"expected a GPU, but JAX's device is '{device.device_kind}'. Install the extra cuda12 "
            "or cuda13, or pass --allow-cpu for a small trial on the CPU."
        )
    peers = list(dict.fromkeys(peer for name in options.parts for peer in PEERS[name]))
    if missing := [peer for peer in peers if importlib.util.find_spec(peer) is None]:
        parser.error(
            f"expected {' and '.join(missing)} to be installed. See docs/gpu.md, or choose other "
            "--parts."
        )
    print("No GPU: this is only a trial of the command." if small else f"GPU: {device.device_kind}")
    print(timing.environment(*peers), flush=True)
    for name, part in PARTS.items():  # Solves and batches turn x64 on, so they come last.
        if name in options.parts:
            part(small, options.budget)


if __name__ == "__main__":
    main()
