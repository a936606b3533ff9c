"""One training step of an ODE-RNN with an LSTM, beside Flax with Diffrax at equal error."""

import argparse
import functools
import itertools

import diffrax
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

import jaxcells as jc
from benchmarks import timing
from benchmarks.flax_weights import flax_variables

BATCH, STEPS, INPUT, HIDDEN, WIDTH = 32, 50, 12, 32, 64
MAX_STEPS = 64  # of one solve by Diffrax, which keeps a checkpoint for each. Ours is the default.
DRIFT = jc.Chain(jc.Dense(HIDDEN, WIDTH, activation=jnp.tanh), jc.Dense(WIDTH, HIDDEN))
OPTIMISER = optax.adam(1e-3)


def ode_rnn(**options):
    return jc.ODERNNCell(jc.LSTMCell(INPUT, HIDDEN), DRIFT, method=jc.Tsit5(), **options)


def by_jaxcells(params, xs, times, **options):
    return jc.Recurrence(ode_rnn(**options))(params, None, xs, times=times)[0]


def by_diffrax(params, xs, times, rtol, dt0):
    def f(t, h, drift):
        for name, size, activation in (("layer_0", WIDTH, jnp.tanh), ("layer_1", HIDDEN, None)):
            variables = {"kernel": drift[name]["weight"].T, "bias": drift[name]["bias"]}
            h = nn.Dense(size).apply({"params": variables}, h)
            h = activation(h) if activation else h
        return h

    def flow(h, dt):
        return diffrax.diffeqsolve(
            diffrax.ODETerm(f),
            diffrax.Tsit5(),
            0.0,
            dt,
            dt0,
            h,
            params["drift"],
            stepsize_controller=diffrax.PIDController(rtol, rtol / 10),
            max_steps=MAX_STEPS,
            adjoint=diffrax.RecursiveCheckpointAdjoint(MAX_STEPS),
            throw=False,
        ).ys[-1]

    lstm, variables = nn.OptimizedLSTMCell(HIDDEN), flax_variables("LSTM", params["cell"])

    def step(carry, inputs):
        (c, h), (x, dt) = carry, inputs
        return lstm.apply(variables, (c, jax.vmap(flow)(h, dt)), x)

    gaps, zeros = jnp.diff(times, prepend=times[:, :1]), jnp.zeros((BATCH, HIDDEN), xs.dtype)
    return jax.lax.scan(step, (zeros, zeros), (xs.swapaxes(0, 1), gaps.T))[1].swapaxes(0, 1)


def training_step(model):
    """It returns the gradient too, so that its error can be measured."""

    def step(params, moments, xs, times, *setting):
        gradient = jax.grad(lambda p: ((model(p, xs, times, *setting) - 0.5) ** 2).mean())(params)
        updates, moments = OPTIMISER.update(gradient, moments)
        return gradient, optax.apply_updates(params, updates), moments

    return step


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.ode_lstm", description=__doc__)
    parser.add_argument("--budget", type=float, default=3.0, help="seconds of timing a row")
    budget = parser.parse_args().budget
    print(timing.environment("flax", "diffrax"), end="\n\n")

    rng, (params, _) = np.random.default_rng(0), jc.setup(jax.random.key(0), ode_rnn())
    # Freshly drawn, the drift is so gentle that one step of any length is exact.
    params["drift"] = jax.tree.map(lambda leaf: 2 * leaf, params["drift"])
    xs = rng.normal(size=(BATCH, STEPS, INPUT)).astype(np.float32)
    times = rng.exponential(0.5, (BATCH, STEPS)).cumsum(1).astype(np.float32)
    args = jax.device_put((params, OPTIMISER.init(params), xs, times))
    with jax.enable_x64(True):
        wide = jax.tree.map(lambda v: v.astype(float) if v.dtype == "float32" else v, args)
        tight = jax.jit(training_step(by_diffrax))(*wide, 1e-8, 0.1)[0]
        exact = np.array(ravel_pytree(tight)[0])

    def error(call):
        return np.linalg.norm(np.array(ravel_pytree(call()[0])[0]) - exact) / np.linalg.norm(exact)

    peer = training_step(by_diffrax)
    program = jax.jit(peer).lower(*args, 1.0, 1.0).compile()
    ladders = []
    for dt0 in (0.1, 0.5, 2.0):
        calls = [
            functools.partial(program, *args, r, dt0) for r in np.logspace(-1, -6, 11).tolist()
        ]
        ladders.append([(error(call), call) for call in calls])

    rows, peer_compiles = [], timing.compile_seconds(peer, *args, 1.0, 1.0)
    for rtol in (1e-3, 1e-5):
        options = {"rtol": rtol, "atol": rtol / 10}
        step = training_step(functools.partial(by_jaxcells, **options))
        compiles = timing.compile_seconds(step, *args)
        ours = functools.partial(jax.jit(step).lower(*args).compile(), *args)
        target = error(ours)
        brackets = [
            next((pair for pair in itertools.pairwise(ladder) if pair[1][0] <= target), ladder[-2:])
            for ladder in ladders
        ]
        calls = [ours, *(call for pair in brackets for _, call in pair)]
        seconds = timing.medians({call: call for call in calls}, budget=budget)
        theirs = min(
            np.interp(-np.log(target), [-np.log(e) for e, _ in pair], [seconds[c] for _, c in pair])
            for pair in brackets
        )
        run = f"{timing.milliseconds(seconds[ours])} / {timing.milliseconds(theirs)}"
        rows.append(
            (
                f"{target:.0e}",
                f"{run}: {theirs / seconds[ours]:.1f}×",
                f"{compiles:.1f} / {peer_compiles:.1f}: {peer_compiles / compiles:.1f}×",
            )
        )
    print(timing.table(("gradient's error", "ms, jaxcells / Diffrax", "compile time, s"), rows))


if __name__ == "__main__":
    main()
