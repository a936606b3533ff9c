"""An LSTM and a GRU over a sequence, beside Flax and PyTorch, in float32."""

import argparse
import functools

import flax.linen as nn
import jax
import numpy as np
import torch

import jaxcells as jc
from benchmarks import timing
from benchmarks.flax_weights import flax_variables

SHAPES = ((1, 1000, 8, 32), (32, 200, 16, 64), (64, 100, 128, 256))  # batch, T, input, hidden
CELLS = {"LSTM": jc.LSTMCell, "GRU": jc.GRUCell}
HEADER = (
    "cell (batch, T, in, hidden)",
    "",
    "ms",
    "speed over Flax",
    "over PyTorch",
    "memory over Flax",
)


def programs(outputs):
    """From `outputs(params, xs)`: itself, the gradient of a loss, and the `jvp`, both in params."""
    return {
        "forward": outputs,
        "gradient": jax.grad(lambda params, xs: (outputs(params, xs) ** 2).sum()),
        "jvp": lambda params, xs: jax.jvp(lambda p: outputs(p, xs), (params,), (params,)),
    }


def by_jaxcells(cell, **options):
    return programs(lambda params, xs: jc.Recurrence(cell, **options)(params, None, xs)[0])


def by_flax(kind, params):
    """Each of Flax's cells of this kind, and its variables with the values of `params`."""
    size = params["weight_hh"].shape[1]
    variables = flax_variables(kind, params)["params"]
    for cell in (nn.LSTMCell, nn.OptimizedLSTMCell) if kind == "LSTM" else (nn.GRUCell,):
        yield cell.__name__, programs(nn.RNN(cell(size)).apply), {"params": {"cell": variables}}


def by_torch(kind, params, xs, device):
    module = getattr(torch.nn, kind)(xs.shape[-1], params["weight_hh"].shape[1], batch_first=True)
    module.load_state_dict({f"{k}_l0": torch.tensor(np.array(v)) for k, v in params.items()})
    module, xs = module.to(device), torch.tensor(np.array(xs), device=device)

    def finished(result):
        if xs.is_cuda:
            torch.cuda.synchronize()
        return result

    def gradient():
        return finished(torch.autograd.grad((module(xs)[0] ** 2).sum(), list(module.parameters())))

    return {"forward": torch.no_grad()(lambda: finished(module(xs)[0])), "gradient": gradient}


def model(kind, shape):
    cell = CELLS[kind](*shape[2:])
    return (
        cell,
        jc.setup(jax.random.key(0), cell)[0],
        jax.random.normal(jax.random.key(1), shape[:3]),
    )


def compiled(function, *args):
    """A call of the compiled function, and the bytes of its temporaries."""
    program = jax.jit(function).lower(*args).compile()
    return functools.partial(program, *args), program.memory_analysis().temp_size_in_bytes


def medians_by_library(calls, budget):
    """PyTorch's threads spin after a call and slow what follows, so libraries swap in blocks."""
    samples = {key: [] for key in calls}
    for block in (True, False) * 3:
        group = {key: call for key, call in calls.items() if (key[0] == "torch") == block}
        for key, time in timing.medians(group, budget=budget / 3 * len(group) / len(calls)).items():
            samples[key].append(time)
    return {key: np.median(times) for key, times in samples.items()}


def compare(kind, shape, budget):
    """One row of times and ratios for each program. PyTorch runs on a GPU if JAX does."""
    # On a GPU, products are in TF32 by default.
    device, atol = ("cuda", 5e-3) if jax.default_backend() == "gpu" else ("cpu", 1e-4)
    cell, params, xs = model(kind, shape)
    calls = {("torch", task): call for task, call in by_torch(kind, params, xs, device).items()}
    flax, memory = list(by_flax(kind, params)), {}
    saving = {"gradient": by_jaxcells(cell, checkpoint=True)["gradient"]}
    for name, tasks, given in [
        ("ours", by_jaxcells(cell), params),
        ("saving", saving, params),
        *flax,
    ]:
        for task, function in tasks.items():
            calls[name, task], memory[name, task] = compiled(function, given, xs)

    names = [name for name, *_ in flax]
    expected = calls["torch", "forward"]().cpu().numpy()
    for name in ("ours", *names):
        np.testing.assert_allclose(calls[name, "forward"](), expected, atol=atol)
    expected = calls["torch", "gradient"]()[1].cpu().numpy()
    for name in ("ours", "saving"):
        got = calls[name, "gradient"]()["weight_hh"]
        np.testing.assert_allclose(got, expected, atol=10 * atol * np.abs(expected).max())

    seconds = medians_by_library(calls, budget)
    for ours, task in (key for key in calls if key[0] in ("ours", "saving")):
        time, best = seconds[ours, task], min(names, key=lambda name: seconds[name, task])
        least = min(memory[name, task] for name in names)
        yield (
            f"{kind} {shape}",
            task + ", `checkpoint`" * (ours == "saving"),
            timing.milliseconds(time),
            f"{seconds[best, task] / time:.2f}×",
            f"{seconds['torch', task] / time:.2f}×" if ("torch", task) in seconds else "",
            f"{memory[ours, task] / least:.3f}" if task == "gradient" else "",
        )


def scaling(kind, steps, budget):
    """What ten times the length multiplies each cost of a gradient by."""
    batch, _, *sizes = SHAPES[1]
    calls, costs = {}, []
    for length in (steps, 10 * steps):
        cell, params, xs = model(kind, (batch, length, *sizes))
        gradient = by_jaxcells(cell)["gradient"]
        calls[length], memory = compiled(gradient, params, xs)
        costs.append((memory, timing.compile_seconds(gradient, params, xs)))
    short, long = timing.medians(calls, budget=budget).values()
    return f"{kind}, from T = {steps}", *(
        f"{ratio:.1f}×" for ratio in (long / short, *np.divide(costs[1], costs[0]))
    )


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sequences", description=__doc__)
    parser.add_argument("--cells", nargs="+", choices=CELLS, default=list(CELLS))
    parser.add_argument("--budget", type=float, default=6.0, help="seconds of timing a shape")
    options = parser.parse_args()
    print(timing.environment("flax", "torch"), end="\n\n")
    rows = [
        row for kind in options.cells for s in SHAPES for row in compare(kind, s, options.budget)
    ]
    print(timing.table(HEADER, rows), end="\n\n")
    rows = [scaling(kind, T, options.budget / 3) for kind in options.cells for T in (200, 1000)]
    print(
        timing.table(("gradient at ten times the length", "time", "memory", "compile time"), rows)
    )


if __name__ == "__main__":
    main()
