"""One training step of a neural CDE beside the same model in Diffrax, at equal error."""

import functools

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

import jaxcells as jc
from benchmarks import ladders, timing
from benchmarks.ode_lstm import OPTIMISER, beside_methods, compiled, parsed, training_step

BATCH, STEPS, INPUT, HIDDEN, WIDTH = 32, 100, 4, 32, 64
LAYER = jc.Chain(
    jc.Dense(HIDDEN, WIDTH, activation=jnp.tanh),
    jc.Dense(WIDTH, HIDDEN * INPUT, activation=jnp.tanh),
)
MAX_STEPS = 768  # of Diffrax, over a whole series. It keeps a checkpoint for each.


def cde(**options):
    cell = jc.CDECell(INPUT, HIDDEN, LAYER, **options)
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
    options = parsed("cde", __doc__, 6.0)
    print(timing.environment("diffrax"), end="\n\n")

    params, _ = jc.setup(jax.random.key(0), cde())
    args = jax.device_put((params, OPTIMISER.init(params), *series()))
    with jax.enable_x64(True):
        wide = jax.tree.map(lambda v: v.astype(float) if v.dtype == "float32" else v, args)
        reference = training_step(functools.partial(by_diffrax, knots="step_ts", max_steps=2048))
        exact = np.array(ravel_pytree(jax.jit(reference)(*wide, 1e-9)[0])[0])

    def error(call):
        return np.linalg.norm(np.array(ravel_pytree(call()[0])[0]) - exact) / np.linalg.norm(exact)

    if options.methods:
        beside_methods(by_jaxcells, args, error, options)
        return
    ours = []
    for rtol in options.rtols:
        call, _ = compiled(by_jaxcells, args, rtol)
        ours.append(ladders.Rung(error(call), call))

    settings, rtols = {}, np.logspace(0, -6, 13).tolist()
    for knots, thirds in (("step_ts", False), ("jump_ts", False), ("step_ts", True)):
        peer = training_step(functools.partial(by_diffrax, knots=knots, thirds=thirds))
        program = timing.compile_timed(peer, *args, 1.0)[0]
        calls = [functools.partial(program, *args, rtol) for rtol in rtols]
        name = knots + ", at thirds too" * thirds
        settings[name] = ladders.climb(calls, error, min(rung.error for rung in ours))

    rows = []
    for rung in ours:
        seconds, theirs = ladders.race(rung, settings, options.budget)
        best = min(theirs, key=theirs.get)
        rows.append((f"{rung.error:.0e}", *ladders.compared(seconds, theirs[best]), best))
    print(timing.table(("gradient's error", "ms", "Diffrax, ms", "speed", "its setting"), rows))


if __name__ == "__main__":
    main()
