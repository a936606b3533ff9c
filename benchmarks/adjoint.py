"""The continuous adjoint of a batched neural ODE, beside the default gradient and Diffrax's."""

import argparse
import functools

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

import jaxcells as jc
from benchmarks import ladders, timing

STATES, WIDTH, BATCH, END = 24, 96, 48, 3.0
FIELD = jc.Chain(jc.Dense(STATES, WIDTH, activation=jnp.tanh), jc.Dense(WIDTH, STATES))
RTOLS = np.logspace(-1, -7, 13).tolist()  # Diffrax's; its atol is rtol / 1000


def slope(t, y, params):
    return FIELD(params, None, y)[0]


def by_jaxcells(params, x, **options):
    return jc.NeuralODE(FIELD, ts=(0, END), **options)(params, None, x)[0]


def by_diffrax(params, x, rtol, dt0):
    controller = diffrax.PIDController(rtol, rtol / 1000)
    options = {"stepsize_controller": controller, "adjoint": diffrax.BacksolveAdjoint()}
    term = diffrax.ODETerm(slope)
    return diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, END, dt0, x, params, **options).ys[-1]


def by_runge_kutta(params, x, steps=300):
    """The reference, which shares nothing with either solver."""

    def step(y, _):
        h, stages = END / steps, [slope(0, y, params)]
        for share in (0.5, 0.5, 1):
            stages.append(slope(0, y + share * h * stages[-1], params))
        return y + h / 6 * (stages[0] + 2 * stages[1] + 2 * stages[2] + stages[3]), None

    return jax.lax.scan(step, x, length=steps)[0]


def gradient(flow):
    """That of a loss on `flow(params, x, *settings)`, in the params."""
    return jax.grad(lambda *args: jnp.mean(jnp.square(flow(*args))))


def megabytes(program):
    return f"{program.memory_analysis().temp_size_in_bytes / 1e6:.1f}"


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.adjoint", description=__doc__)
    parser.add_argument("--budget", type=float, default=3.0, help="seconds for each comparison")
    parser.add_argument("--method", help="the name of one of our methods; default: that of solve")
    given = parser.parse_args()
    options = {"method": getattr(jc, given.method)()} if given.method else {}
    args = FIELD.init(jax.random.key(0)), jax.random.normal(jax.random.key(1), (BATCH, STATES))
    with jax.enable_x64():
        doubles = jax.tree.map(lambda leaf: np.asarray(leaf, float), args)
        exact = np.asarray(ravel_pytree(jax.jit(gradient(by_runge_kutta))(*doubles))[0])

    def error(call):
        return float(np.linalg.norm(ravel_pytree(call())[0] - exact) / np.linalg.norm(exact))

    rungs, facts = {}, {}
    for name, adjoint in (("default", None), ("InterpolatingAdjoint", jc.InterpolatingAdjoint())):
        flow = functools.partial(by_jaxcells, adjoint=adjoint, **options)
        program, seconds = timing.compile_timed(gradient(flow), *args)
        call = functools.partial(program, *args)
        rungs[name], facts[name] = ladders.Rung(error(call), call), (program, seconds)
        assert rungs[name].error < 1e-3, f"{name}: an error of {rungs[name].error:.0e}"

    ours, settings = rungs["InterpolatingAdjoint"], {}
    peers = {
        "Diffrax, a solve for each sample": jax.vmap(by_diffrax, (None, 0, None, None)),
        "Diffrax, the batch as one system": by_diffrax,
    }
    for name, flow in peers.items():
        facts[name] = timing.compile_timed(gradient(flow), *args, 1.0, 1.0)
        for dt0 in (0.1, 0.3, 1.0):
            calls = [functools.partial(facts[name][0], *args, rtol, dt0) for rtol in RTOLS]
            settings[name, dt0] = ladders.climb(calls, error, ours.error)

    # The default gradient is timed in the same turns, as a ladder whose one rung always counts.
    settings["default", None] = [rungs["default"]._replace(error=ours.error)]
    seconds, others = ladders.race(ours, settings, given.budget)
    rows = []
    for name, (program, compiling) in facts.items():
        best = min((time for (whose, _), time in others.items() if whose == name), default=seconds)
        cells = timing.milliseconds(best), megabytes(program), f"{compiling:.1f}"
        rows.append((name, f"{rungs.get(name, ours).error:.0e}", *cells))
    print(timing.environment("diffrax"))
    print(timing.table(("gradient", "error", "ms", "memory, MB", "compile, s"), rows))


if __name__ == "__main__":
    main()
