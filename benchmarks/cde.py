"""One training step of a neural CDE beside the same model in Diffrax, at equal error."""

import argparse
import functools
import itertools

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

import jaxcells as jc
from benchmarks import timing
from benchmarks.ode_lstm import OPTIMISER, training_step

BATCH, STEPS, INPUT, HIDDEN, WIDTH = 32, 100, 4, 32, 64
LAYER = jc.Chain(
    jc.Dense(HIDDEN, WIDTH, activation=jnp.tanh),
    jc.Dense(WIDTH, HIDDEN * INPUT, activation=jnp.tanh),
)
MAX_STEPS = 768  # of Diffrax, over a whole series. It keeps a checkpoint for each.


def cde(**options):
    cell = jc.CDECell(INPUT, HIDDEN, LAYER, method=jc.Tsit5(), **options)
    return jc.Recurrence(cell, return_sequence=False)


def by_jaxcells(params, xs, times, **options):
    return cde(**options)(params, None, xs, times=times)[0]


def by_diffrax(params, xs, times, rtol, *, knots, thirds=False, max_steps=MAX_STEPS):
    """One solve for each series. `knots` names the option that makes steps end on the stamps.

    With `thirds` they also end a third of the way through each interval, as ours first try to.
    """

    def f(t, h, layers):
        for layer in layers.values():
            h = jnp.tanh(layer["weight"] @ h + layer["bias"])
        return h.reshape(HIDDEN, INPUT)

    def series(xs, ts):
        path = diffrax.CubicInterpolation(ts, diffrax.backward_hermite_coefficients(ts, xs))
        ends = jnp.sort(jnp.append(ts, ts[:-1] + jnp.diff(ts) / 3)) if thirds else ts
        return diffrax.diffeqsolve(
            diffrax.ControlTerm(f, path).to_ode(),
            diffrax.Tsit5(),
            ts[0],
            ts[-1],
            ts[1] - ts[0],
            params["initial"]["weight"] @ xs[0] + params["initial"]["bias"],
            params["layer"],
            stepsize_controller=diffrax.PIDController(rtol, rtol / 10, **{knots: ends}),
            max_steps=max_steps,
            adjoint=diffrax.RecursiveCheckpointAdjoint(max_steps),
            throw=False,
        ).ys[-1]

    return jax.vmap(series)(xs, times)


def series():
    """Random walks at uneven stamps, with the time as their first channel."""
    rng = np.random.default_rng(0)
    gaps = rng.uniform(0.02, 0.18, (BATCH, STEPS, 1))
    moves = np.sqrt(gaps) * rng.normal(size=(BATCH, STEPS, INPUT - 1))
    xs = np.concatenate([gaps, moves], -1).cumsum(1).astype(np.float32)
    return xs, xs[..., 0]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cde", description=__doc__)
    parser.add_argument("--budget", type=float, default=6.0, help="seconds of timing a row")
    budget = parser.parse_args().budget
    print(timing.environment("diffrax"), end="\n\n")

    params, _ = jc.setup(jax.random.key(0), cde())
    args = jax.device_put((params, OPTIMISER.init(params), *series()))
    with jax.enable_x64(True):
        wide = jax.tree.map(lambda v: v.astype(float) if v.dtype == "float32" else v, args)
        reference = training_step(functools.partial(by_diffrax, knots="step_ts", max_steps=2048))
        exact = np.array(ravel_pytree(jax.jit(reference)(*wide, 1e-9)[0])[0])

    def error(call):
        return np.linalg.norm(np.array(ravel_pytree(call()[0])[0]) - exact) / np.linalg.norm(exact)

    ours = []
    for rtol in (1e-3, 1e-5):
        step = training_step(functools.partial(by_jaxcells, rtol=rtol, atol=rtol / 10))
        call = functools.partial(timing.compile_timed(step, *args)[0], *args)
        ours.append((rtol, error(call), call))

    ladders = []
    for knots, thirds in (("step_ts", False), ("jump_ts", False), ("step_ts", True)):
        peer = training_step(functools.partial(by_diffrax, knots=knots, thirds=thirds))
        program, ladder = timing.compile_timed(peer, *args, 1.0)[0], []
        for rtol in np.logspace(0, -6, 13).tolist():
            call = functools.partial(program, *args, rtol)
            ladder.append((error(call), call))
            if len(ladder) > 1 and ladder[-1][0] <= min(target for _, target, _ in ours):
                break
        ladders.append(ladder)

    rows = []
    for rtol, target, call in ours:
        # If Diffrax never gets as close, it is timed at the closest that it does get.
        brackets = [
            next(pair for pair in itertools.pairwise(ladder) if pair[1][0] <= reachable)
            for ladder in ladders
            for reachable in [max(target, np.nanmin([e for e, _ in ladder[1:]]))]
        ]
        calls = [call, *(c for pair in brackets for _, c in pair)]
        seconds = timing.medians({c: c for c in calls}, budget=budget)
        *usual, by_hand = (
            np.interp(-np.log(target), [-np.log(e) for e, _ in pair], [seconds[c] for _, c in pair])
            for pair in brackets
        )
        peers = (
            f"{timing.milliseconds(s)}: {s / seconds[call]:.1f}×" for s in (min(usual), by_hand)
        )
        rows.append((f"{rtol:.0e}", f"{target:.0e}", timing.milliseconds(seconds[call]), *peers))
    header = "rtol", "gradient's error", "ms, jaxcells", "Diffrax", "Diffrax, steps at thirds too"
    print(timing.table(header, rows))


if __name__ == "__main__":
    main()
