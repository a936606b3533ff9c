"""One training step of an ODE-RNN with an LSTM, beside Flax with a JAX solver at equal error.

jaxcells has its default `max_steps`. Diffrax has 64 and keeps every checkpoint; tinydiffeq, which
pays for each step allowed, tries 8 and 16. Each peer tries three first steps, and its time is
interpolated at the error of our gradient, against a float64 solve.
"""

import argparse
import functools
import itertools

import diffrax
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import tinydiffeq
from jax.flatten_util import ravel_pytree

import jaxcells as jc
from benchmarks import ladders, timing
from benchmarks.flax_weights import flax_variables

BATCH, STEPS, INPUT, HIDDEN, WIDTH = 32, 50, 12, 32, 64
DRIFT = jc.Chain(jc.Dense(HIDDEN, WIDTH, activation=jnp.tanh), jc.Dense(WIDTH, HIDDEN))
OPTIMISER = optax.adam(1e-3)
METHODS = "Tsit5", "ROCK4", "Rodas5P"


def ode_rnn(**options):
    return jc.ODERNNCell(jc.LSTMCell(INPUT, HIDDEN), DRIFT, **options)


def by_jaxcells(params, xs, times, **options):
    return jc.Recurrence(ode_rnn(**options))(params, None, xs, times=times)[0]


def f(t, h, drift):
    for name, size, activation in (("layer_0", WIDTH, jnp.tanh), ("layer_1", HIDDEN, None)):
        variables = {"kernel": drift[name]["weight"].T, "bias": drift[name]["bias"]}
        h = nn.Dense(size).apply({"params": variables}, h)
        h = activation(h) if activation else h
    return h


def diffrax_flow(max_steps, h, dt, drift, rtol, dt0):
    """It keeps a checkpoint for each step, so none is taken twice."""
    return diffrax.diffeqsolve(
        diffrax.ODETerm(f),
        diffrax.Tsit5(),
        0.0,
        dt,
        dt0,
        h,
        drift,
        stepsize_controller=diffrax.PIDController(rtol, rtol / 10),
        max_steps=max_steps,
        adjoint=diffrax.RecursiveCheckpointAdjoint(max_steps),
        throw=False,
    ).ys[-1]


def tinydiffeq_flow(max_steps, h, dt, drift, rtol, dt0):
    return tinydiffeq.solve_ode(
        lambda h, t, _, drift: f(t, h, drift),
        tinydiffeq.Tsit5(),
        0.0,
        dt,
        h,
        p=drift,
        dt_0=dt0,
        controller=tinydiffeq.IController(rtol, rtol / 10),
        max_steps=max_steps,
    ).xs


# A library, and the steps that one solve is allowed. tinydiffeq pays for each. Ours is the default.
FLOWS = {
    ("Diffrax", 64): diffrax_flow,
    ("tinydiffeq", 8): tinydiffeq_flow,
    ("tinydiffeq", 16): tinydiffeq_flow,
}


def by_peer(peer, params, xs, times, rtol, dt0):
    def flow(h, dt):
        return FLOWS[peer](peer[1], h, dt, params["drift"], rtol, dt0)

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


def parsed(name, description, budget):
    parser = argparse.ArgumentParser(prog=f"python -m benchmarks.{name}", description=description)
    parser.add_argument("--budget", type=float, default=budget, help="seconds of timing a row")
    parser.add_argument("--rtols", nargs="+", type=float, default=[1e-3, 1e-5], help="ours")
    parser.add_argument(
        "--methods", nargs="+", choices=METHODS, help="compare with these of ours, not with peers"
    )
    return parser.parse_args()


def compiled(model, args, rtol, **options):
    """Our training step as a call, and the seconds to compile it."""
    step = training_step(functools.partial(model, rtol=rtol, atol=rtol / 10, **options))
    jax.clear_caches()
    program, compiling = timing.compile_timed(step, *args)
    return functools.partial(program, *args), compiling


def beside_methods(model, args, error, options):
    """Print the default's time over that of each single method, at the default's error."""
    rows = []
    for rtol in options.rtols:
        call, compiling = compiled(model, args, rtol)
        ours, each, compiles = ladders.Rung(error(call), call), {}, {}
        for name in options.methods:
            ladder = []
            # The same tolerance, and if that gives another error, a second on its other side.
            while len(ladder) < 2 and all(abs(r.error / ours.error - 1) > 0.2 for r in ladder):
                factor = np.clip((ours.error / ladder[0].error) ** 1.5, 1e-2, 1e2) if ladder else 1
                call, compiles[name] = compiled(
                    model, args, rtol * float(factor), method=getattr(jc, name)()
                )
                ladder.append(ladders.Rung(error(call), call))
            each[name] = sorted(ladder, key=lambda rung: -rung.error)
        seconds, theirs = ladders.race(ours, each, options.budget)
        for name, other in theirs.items():
            times = *map(timing.milliseconds, (seconds, other)), f"{seconds / other:.2f}×"
            rows.append(
                (f"{ours.error:.0e}", name, *times, f"{compiling:.1f}", f"{compiles[name]:.1f}")
            )
    header = "gradient's error", "method", "default, ms", "its ms", "default over it"
    print(timing.table((*header, "compile, s", "its compile, s"), rows))


def main():
    options = parsed("ode_lstm", __doc__, 3.0)
    print(timing.environment("flax", "diffrax", "tinydiffeq"), end="\n\n")

    rng, (params, _) = np.random.default_rng(0), jc.setup(jax.random.key(0), ode_rnn())
    # Freshly drawn, the drift is so gentle that one step of any length is exact.
    params["drift"] = jax.tree.map(lambda leaf: 2 * leaf, params["drift"])
    xs = rng.normal(size=(BATCH, STEPS, INPUT)).astype(np.float32)
    times = rng.exponential(0.5, (BATCH, STEPS)).cumsum(1).astype(np.float32)
    args = jax.device_put((params, OPTIMISER.init(params), xs, times))
    with jax.enable_x64(True):
        wide = jax.tree.map(lambda v: v.astype(float) if v.dtype == "float32" else v, args)
        reference = training_step(functools.partial(by_peer, ("Diffrax", 64)))
        tight = jax.jit(reference)(*wide, 1e-8, 0.1)[0]
        exact = np.array(ravel_pytree(tight)[0])

    def error(call):
        return np.linalg.norm(np.array(ravel_pytree(call()[0])[0]) - exact) / np.linalg.norm(exact)

    if options.methods:
        beside_methods(by_jaxcells, args, error, options)
        return
    ours = []
    for rtol in options.rtols:
        call, compiling = compiled(by_jaxcells, args, rtol)
        ours.append((ladders.Rung(error(call), call), compiling))

    settings, compiles, rtols = {}, {}, np.logspace(-1, -6, 11).tolist()
    for peer in FLOWS:
        step = training_step(functools.partial(by_peer, peer))
        jax.clear_caches()
        program, compiles[peer] = timing.compile_timed(step, *args, 1.0, 1.0)
        for dt0 in (0.1, 0.5, 2.0):
            calls = [functools.partial(program, *args, rtol, dt0) for rtol in rtols]
            settings[peer, dt0] = ladders.climb(calls, error, min(r.error for r, _ in ours))

    rows = []
    for (rung, compiling), library in itertools.product(ours, ("Diffrax", "tinydiffeq")):
        own = {key: ladder for key, ladder in settings.items() if key[0][0] == library}
        seconds, theirs = ladders.race(rung, own, options.budget)
        peer, dt0 = min(theirs, key=theirs.get)
        times = ladders.compared(seconds, theirs[peer, dt0])
        setting = f"{library}, max_steps={peer[1]}, dt0={dt0}"
        rows.append(
            (f"{rung.error:.0e}", setting, *times, f"{compiling:.1f}", f"{compiles[peer]:.1f}")
        )
    header = "gradient's error", "peer", "ms", "its ms", "speed", "compile, s", "its compile, s"
    print(timing.table(header, rows))


if __name__ == "__main__":
    main()
