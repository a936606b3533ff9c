"""Cells over a sequence, by default and as a scan, beside Flax and PyTorch, in float32.

Flax's time is that of its fastest way: plain, with `unroll=4`, under `nn.remat` or, for the LSTM,
with one product for each gate. The cores' peak is measured by a loop of multiply-adds. With
`--budget 4` it takes about seven minutes.
"""

import argparse
import functools
import itertools
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.experimental import rnn

import jaxcells as jc
from benchmarks import kernels, timing
from benchmarks.flax_weights import flax_variables


class Janet(jc.GatedCell):
    """A cell of one's own, which neither peer has."""

    gates = 2

    def update(self, params, state, from_x, from_h):
        s, c = jnp.split(from_x + from_h, 2)
        return jax.nn.sigmoid(s) * state + (1 - jax.nn.sigmoid(s - 1)) * jnp.tanh(c)


# Batch, T, input, hidden.
SHAPES = (
    (1, 1000, 8, 32),
    (32, 200, 16, 64),
    (8, 500, 32, 128),
    (48, 120, 96, 192),
    (64, 100, 128, 256),
    (32, 50, 256, 512),
)
JACOBIAN_SHAPES = ((1, 1000, 8, 32), (32, 200, 16, 64), (1, 500, 32, 128), (1, 100, 128, 256))
CELLS = {"LSTM": jc.LSTMCell, "GRU": jc.GRUCell, "JANET": Janet}
FLAX_CELLS = {"LSTM": nn.OptimizedLSTMCell, "GRU": nn.GRUCell}
# Our ways to run a cell: their options, and the programs that are timed.
WAYS = {
    "default": ({}, ("forward", "gradient", "jvp")),
    "checkpoint": ({"checkpoint": True}, ("gradient",)),
    "scan": ({"fused": False}, ("forward", "gradient", "jvp")),
}
# There the default is the scan.
ON_A_GPU = {"default": WAYS["default"], "fused": ({"fused": True}, ("forward", "gradient"))}
HEADER = (
    "cell (batch, T, in, hidden)",
    "",
    "ms",
    "speed over Flax",
    "over PyTorch",
    "over the scan",
    "MB",
    "Flax, MB",
    "Flax with `remat`, MB",
)


def programs(outputs):
    """From `outputs(params, xs)`: itself, the gradient of a loss, and the `jvp`, both in params."""
    return {
        "forward": outputs,
        "gradient": jax.grad(lambda params, xs: (outputs(params, xs) ** 2).sum()),
        # With the params as their own tangent, XLA would compute some products only once.
        "jvp": lambda params, xs: jax.jvp(
            lambda p: outputs(p, xs), (params,), (jax.tree.map(jnp.abs, params),)
        ),
    }


def by_jaxcells(cell, key=None, **options):
    layer = jc.Recurrence(cell, **options)
    return programs(lambda params, xs: layer(params, None, xs, key=key)[0])


def flax_layers(kind, size):
    cell = FLAX_CELLS[kind]
    layers = {"plain": nn.RNN(cell(size)), "unrolled": nn.RNN(cell(size), unroll=4)}
    if kind == "LSTM":
        layers["gate by gate"] = nn.RNN(nn.LSTMCell(size))
    return layers


def by_flax(kind, params):
    """Flax's ways to run this kind of cell, and its variables with the values of `params`."""
    size = params["weight_hh"].shape[1]
    ways = {name: programs(layer.apply) for name, layer in flax_layers(kind, size).items()}
    remat = nn.RNN(nn.remat(FLAX_CELLS[kind], prevent_cse=False)(size))
    ways["remat"] = {"gradient": programs(remat.apply)["gradient"]}
    return ways, {"params": {"cell": flax_variables(kind, params)["params"]}}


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


def by_jax_rnn(params, xs):
    """The programs of JAX's own cuDNN LSTM, and `params` packed as their weights.

    It runs only on a GPU. Elsewhere its reference stands in, which checks the packing.
    """
    (batch, steps, inputs), hidden = xs.shape, params["weight_hh"].shape[1]
    zeros, lengths = jnp.zeros((1, batch, hidden), xs.dtype), jnp.full(batch, steps, jnp.int32)
    sizes = {"input_size": inputs, "hidden_size": hidden, "num_layers": 1, "bidirectional": False}

    def outputs(weights, xs):
        if jax.default_backend() == "gpu":
            return rnn.lstm(xs, zeros, zeros, weights, lengths, dropout=0.0, **sizes)[0]
        parts = rnn.unpack_lstm_weights(weights, **sizes)
        return rnn.lstm_ref(xs, zeros, zeros, *parts, lengths, dropout=0.0, **sizes)[0]

    return programs(outputs), packed(params)


def packed(params):
    """An LSTM's params, or their gradient, as the one vector that cuDNN takes."""
    names = "weight_ih", "weight_hh", "bias_ih", "bias_hh"
    return jnp.concatenate([params[name].ravel() for name in names])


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


def compare(kind, shape, budget, jax_rnn=False):
    """One row of times and ratios for each program. PyTorch runs on a GPU if JAX does.

    `jax_rnn` adds a last column, for the speed over `jax.experimental.rnn.lstm`.
    """
    # On a GPU, products are in TF32 by default.
    device, atol = ("cuda", 5e-3) if jax.default_backend() == "gpu" else ("cpu", 1e-4)
    cell, params, xs = model(kind, shape)
    calls, memory, flax = {}, {}, {}
    for way, (options, tasks) in (ON_A_GPU if device == "cuda" else WAYS).items():
        functions = by_jaxcells(cell, **options)
        try:
            for task in tasks:
                calls[way, task], memory[way, task] = compiled(functions[task], params, xs)
        except ValueError as error:
            if way != "fused":
                raise
            print(f"{kind} {shape}: left out {way}. {error}", file=sys.stderr)
    ours = list(calls)
    scan = "default" if device == "cuda" else "scan"
    expected, slope = calls[scan, "forward"](), calls[scan, "gradient"]()["weight_hh"]
    if kind in FLAX_CELLS:
        calls |= {("torch", task): f for task, f in by_torch(kind, params, xs, device).items()}
        expected = calls["torch", "forward"]().cpu().numpy()
        slope = calls["torch", "gradient"]()[1].cpu().numpy()
        flax, given = by_flax(kind, params)
        for name, functions in flax.items():
            for task, function in functions.items():
                calls[name, task], memory[name, task] = compiled(function, given, xs)

    for name, task in memory:
        if task == "forward":
            np.testing.assert_allclose(calls[name, task](), expected, atol=atol)
        elif task == "gradient" and name not in flax:
            got = calls[name, task]()["weight_hh"]
            np.testing.assert_allclose(got, slope, atol=10 * atol * np.abs(slope).max())
        elif task == "jvp" and name not in flax:
            got, change = calls[name, task]()[1], calls[scan, task]()[1]
            np.testing.assert_allclose(got, change, atol=10 * atol * np.abs(change).max())

    if jax_rnn and kind == "LSTM":
        functions, weights = by_jax_rnn(params, xs)
        for task in ("forward", "gradient"):  # It has no `jvp`.
            calls["jax_rnn", task] = compiled(functions[task], weights, xs)[0]
        np.testing.assert_allclose(calls["jax_rnn", "forward"](), expected, atol=atol)
        got, slopes = calls["jax_rnn", "gradient"](), packed(calls[scan, "gradient"]())
        np.testing.assert_allclose(got, slopes, atol=10 * atol * np.abs(slopes).max())

    seconds = medians_by_library(calls, budget)

    def speed_over(names, way, task):
        times = [seconds[name, task] for name in names if (name, task) in seconds]
        return f"{min(times) / seconds[way, task]:.2f}×" if times else ""

    def megabytes(names, task):
        sizes = [memory[name, task] for name in names if (name, task) in memory]
        return f"{min(sizes) / 1e6:.3g}" if sizes and task == "gradient" else ""

    for way, task in ours:
        yield (
            f"{kind} {shape}",
            f"{task}, {way}",
            timing.milliseconds(seconds[way, task]),
            *(speed_over(names, way, task) for names in (flax, ["torch"], {scan} - {way})),
            *(megabytes(names, task) for names in ([way], flax.keys() - {"remat"}, ["remat"])),
            *([speed_over(["jax_rnn"], way, task)] if jax_rnn else []),
        )


def jacobians(kind, shape, budget):
    """Each sample's last state in its first, by `jacfwd`."""
    cell, params, xs = model(kind, shape)
    variables, first = by_flax(kind, params)[1], cell.init_state(params)

    def ours(params, xs, **options):
        last = jax.jacfwd(lambda state, x: jc.Recurrence(cell, **options)(params, state, x)[1])
        return jax.vmap(last, (None, 0))(first, xs)

    def flax(layer, variables, xs):
        def last(state, x):
            return layer.apply(variables, x, initial_carry=state, return_carry=True)[0]

        carry = tuple(first[::-1]) if kind == "LSTM" else first
        return jax.vmap(jax.jacfwd(last), (None, 0))(carry, xs)

    layers = flax_layers(kind, cell.hidden_size)
    calls = {
        name: compiled(functools.partial(flax, layer), variables, xs)[0]
        for name, layer in layers.items()
    }
    default, scan = (
        compiled(functools.partial(ours, fused=fused), params, xs)[0] for fused in (None, False)
    )
    # Over all steps the Jacobian decays to nothing, so it is checked over five.
    got = jax.tree.leaves(ours(params, xs[:, :5], fused=True))
    expected = jax.tree.leaves(flax(layers["plain"], variables, xs[:, :5]))
    np.testing.assert_allclose(got, expected[::-1], atol=1e-5)
    seconds = timing.medians(calls | {"default": default, "scan": scan}, budget=budget)
    others = min(map(seconds.get, calls)), seconds["scan"]
    ratios = (f"{time / seconds['default']:.2f}×" for time in others)
    return f"{kind} {shape}", timing.milliseconds(seconds["default"]), *ratios


def regularised(shape, budget):
    """The gradient of an LSTM with all three regularisers, beside that of PyTorch's plain one."""
    _, plain, xs = model("LSTM", shape)
    cell = jc.Zoneout(jc.LSTMCell(*shape[2:], layer_norm=True, recurrent_dropout=0.25), 0.1)
    params, key = jc.setup(jax.random.key(0), cell)[0], jax.random.key(2)

    def gradient(fused, params, xs, key):
        return by_jaxcells(cell, key, fused=fused)["gradient"](params, xs)

    calls = {("torch",): by_torch("LSTM", plain, xs, "cpu")["gradient"]}
    for fused in (None, False):
        calls[fused,] = compiled(functools.partial(gradient, fused), params, xs, key)[0]
    torch_time, default, scan = medians_by_library(calls, budget).values()
    ratios = (f"{time / default:.2f}×" for time in (scan, torch_time))
    return f"LSTM {shape}", timing.milliseconds(default), *ratios


def share_of_peak(kind, shape, budget):
    """The fused kernel's rate in its matrix products, beside that of a loop of multiply-adds."""
    cell, params, xs = model(kind, shape)
    of_x, of_h = (2 * shape[0] * shape[1] * params[f"weight_{n}"].size for n in ("ih", "hh"))
    operations = {"forward": of_x + of_h, "gradient": 2 * of_x + 3 * of_h}
    functions = by_jaxcells(cell)
    calls = {task: compiled(functions[task], params, xs)[0] for task in operations}
    with kernels.multiply_adds() as (calls["peak"], count):
        seconds = timing.medians(calls, budget=budget)
    peak = count / seconds["peak"]
    for task, count in operations.items():
        rate = count / seconds[task]
        yield (
            f"{kind} {shape}",
            task,
            f"{rate / 1e9:.0f}",
            f"{peak / 1e9:.0f}",
            f"{rate / peak:.0%}",
        )


def first_use(kind):
    """The seconds to compile a gradient: fused and new, fused from the cache, and as a scan."""
    cell, params, xs = model(kind, SHAPES[1])

    def seconds(fused):
        return timing.compile_seconds(by_jaxcells(cell, fused=fused)["gradient"], params, xs)

    with kernels.empty_cache() as unload:
        new = seconds(None)
        unload()
        return kind, *(f"{time:.2f}" for time in (new, seconds(None), seconds(False)))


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
    parser.add_argument("--shapes", type=int, default=len(SHAPES), help="only so many of them")
    options = parser.parse_args()
    kinds, shapes, budget = options.cells, SHAPES[: options.shapes], options.budget

    def show(header, rows):
        print(timing.table(header, rows), end="\n\n", flush=True)

    print(timing.environment("flax", "torch"), end="\n\n")
    show(HEADER, (row for kind in kinds for s in shapes for row in compare(kind, s, budget)))
    if jax.default_backend() == "cpu":
        cases = itertools.product(sorted(FLAX_CELLS.keys() & kinds), JACOBIAN_SHAPES[: len(shapes)])
        show(
            ("`jacfwd` in the first state", "ms", "speed over Flax", "over the scan"),
            (jacobians(*case, budget / 2) for case in cases),
        )
        show(
            ("regularised gradient", "ms", "speed over the scan", "over PyTorch's plain LSTM"),
            (regularised(shape, budget / 2) for shape in shapes[1:] if "LSTM" in kinds),
        )
        show(
            ("kernel", "", "GFLOP/s", "peak", "share of peak"),
            (row for shape in shapes[-3:] for row in share_of_peak(kinds[0], shape, budget / 3)),
        )
        header = "seconds to compile a gradient", "first use", "from the cache", "scan"
        show(header, map(first_use, kinds))
    header = "gradient at ten times the length", "time", "memory", "compile time"
    show(header, (scaling(kinds[0], steps, budget / 3) for steps in (200, 1000)))


if __name__ == "__main__":
    main()
