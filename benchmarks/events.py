"""Gradients through doses and bounces beside Diffrax at equal error, and how our costs scale."""

import argparse
import functools
import itertools

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import optimistix

import jaxcells as jc
from benchmarks import ladders, timing

SUBJECTS, DOSES, END = 256, 10, 120.0
BOUNCES = 10
RTOLS = np.logspace(-1, -10, 19).tolist()  # Diffrax's; atol is rtol / 1000 for both
# A flight is a parabola, which Tsit5 solves exactly. Errors below this count as equal.
ROUNDING = 1e-11


def by_diffrax(f, t0, t1, y0, args, rtol, dt0, max_steps, event=None):
    """The end of one solve, with a checkpoint for each step so that none is recomputed."""
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(f),
        diffrax.Tsit5(),
        t0,
        t1,
        dt0,
        y0,
        args,
        stepsize_controller=diffrax.PIDController(rtol, rtol / 1000),
        max_steps=max_steps,
        adjoint=diffrax.RecursiveCheckpointAdjoint(max_steps),
        event=event,
        throw=False,
    )
    failed = solution.result == diffrax.RESULTS.max_steps_reached
    return solution.ts[-1], solution.ys[-1] * jnp.where(failed, jnp.nan, 1)


def by_jaxcells(f, y0, ts, args, rtol, **options):
    return jc.solve(f, y0, ts, args, method=jc.Tsit5(), rtol=rtol, atol=rtol / 1000, **options).ys


def compartments(t, y, rates):
    """The gut, the blood, and the area under the blood's curve."""
    return jnp.stack([-rates[0] * y[0], rates[0] * y[0] - rates[1] * y[1], y[1]])


def exposure(y):
    return y[1] + y[2] / END


def doses_exactly(rates, times, amounts):
    (absorption, elimination), age = rates, END - jnp.minimum(times, END)
    gut = jnp.exp(-absorption * age)
    blood = absorption / (absorption - elimination) * (jnp.exp(-elimination * age) - gut)
    return exposure(jnp.stack([gut, blood, (1 - gut - blood) / elimination]) @ amounts)


def doses_by_jaxcells(rates, times, amounts, rtol):
    doses = jc.Jumps(times, lambda t, y, args, i: y.at[0].add(amounts[i]))
    return exposure(
        by_jaxcells(compartments, jnp.zeros(3), [0, END], rates, rtol, events=doses)[-1]
    )


def doses_by_diffrax(rates, times, amounts, rtol, dt0, max_steps):
    def dose_and_flow(y, interval):
        start, end, amount = interval
        y = y.at[0].add(amount)
        return by_diffrax(compartments, start, end, y, rates, rtol, dt0, max_steps)[1], None

    # Nothing happens before the first dose, so no solve is spent on that time.
    starts = jnp.minimum(times, END)
    intervals = starts, jnp.append(starts[1:], END), jnp.where(times < END, amounts, 0)
    return exposure(jax.lax.scan(dose_and_flow, jnp.zeros(3), intervals)[0])


def doses(budget):
    rng = np.random.default_rng(0)
    rates = np.array([1.0, 0.1]) * rng.lognormal(0, 0.25, (SUBJECTS, 2))
    times = 12 * np.arange(DOSES) + rng.uniform(0, 4, (SUBJECTS, DOSES))
    times[np.arange(DOSES) >= rng.integers(DOSES // 2, DOSES + 1, (SUBJECTS, 1))] = np.inf
    amounts = rng.uniform(0.5, 1.5, (SUBJECTS, DOSES))

    def gradient(model):
        def total(rates, times, amounts, *setting):
            return jax.vmap(lambda *own: model(*own, *setting))(rates, times, amounts).sum()

        return jax.grad(total)

    args = jax.device_put((rates, times, amounts))
    peers = {
        f"max_steps={steps}": gradient(functools.partial(doses_by_diffrax, max_steps=steps))
        for steps in (32, 256)
    }
    exact = gradient(doses_exactly)(*args)
    ours = gradient(doses_by_jaxcells)
    return compare("doses", args, exact, ours, (1e-3, 1e-6), peers, (0.05, 0.2, 0.8), budget)


def falling(t, y, gravity):
    return jnp.stack([y[1], -gravity])


def last_flight(p):
    """When the ball of this height, gravity and restitution last leaves the floor, and how fast."""
    speeds = jnp.sqrt(2 * p[0] * p[1]) * p[2] ** jnp.arange(BOUNCES + 1)
    return (speeds[0] + 2 * speeds[1:-1].sum()) / p[1], speeds[-1]


def ball_exactly(p, end):
    start, speed = last_flight(p)
    return speed * (end - start) - p[1] * (end - start) ** 2 / 2


def ball_by_jaxcells(p, end, rtol):
    floor = jc.Event(lambda t, y, _: y[0], lambda t, y, _: y.at[1].multiply(-p[2]), direction=-1)
    y0, ts = jnp.stack([p[0], 0]), jnp.stack([0, end])
    return by_jaxcells(falling, y0, ts, p[1], rtol, events=floor)[-1, 0]


def ball_by_diffrax(p, end, rtol, dt0, max_steps, finder):
    floor = diffrax.Event(lambda t, y, args, **_: y[0], finder, direction=False)

    def fly(carry, _):
        t, y = by_diffrax(falling, carry[0], end, carry[1], p[1], rtol, dt0, max_steps, floor)
        # A ball that started a rounding error below the floor could be missed in one long step.
        return (t, jnp.stack([1e-300, -p[2] * y[1]])), y[0]

    return jax.lax.scan(fly, (0 * end, jnp.stack([p[0], 0])), length=BOUNCES + 1)[1][-1]


def ball(budget):
    p = jnp.array([10, 9.81, 0.9])
    start, speed = last_flight(p)
    args = p, start + 0.7 * speed / p[1]
    finders = {
        "Newton": optimistix.Newton(1e-9, 1e-9),
        "Bisection": optimistix.Bisection(1e-12, 1e-12),
    }
    peers = {
        f"max_steps={steps}, {name}": jax.grad(
            functools.partial(ball_by_diffrax, max_steps=steps, finder=finders[name])
        )
        for steps, name in ((1, "Newton"), (2, "Newton"), (2, "Bisection"))
    }
    exact, ours = jax.grad(ball_exactly)(*args), jax.grad(ball_by_jaxcells)
    return compare("ball", args, exact, ours, (1e-6,), peers, (0.1, 0.5, 3.0), budget)


def compare(job, args, exact, ours, rtols, peers, first_steps, budget):
    """A row for each of our tolerances, with Diffrax's best time interpolated to our error."""

    def error(call):
        return max(float(np.linalg.norm(call() - exact) / np.linalg.norm(exact)), ROUNDING)

    program, rungs = timing.compile_timed(ours, *args, 1.0)[0], []
    for rtol in rtols:
        call = functools.partial(program, *args, rtol)
        rungs.append(ladders.Rung(found := error(call), call))
        assert found < 100 * rtol, f"{job}: an error of {found:.0e} at rtol {rtol:.0e}"

    settings, target = {}, min(rung.error for rung in rungs)
    for name, peer in peers.items():
        program = timing.compile_timed(peer, *args, 1.0, 1.0)[0]
        for dt0 in first_steps:
            calls = [functools.partial(program, *args, rtol, dt0) for rtol in RTOLS]
            settings[f"{name}, dt0={dt0}"] = ladders.climb(calls, error, target)

    rows = []
    for rung in rungs:
        seconds, theirs = ladders.race(rung, settings, budget)
        best = min(theirs, key=theirs.get)
        rows.append((job, f"{rung.error:.0e}", *ladders.compared(seconds, theirs[best]), best))
    header = "job", "gradient's error", "ms", "Diffrax, ms", "speed", "its setting"
    return timing.table(header, rows)


def leak(t, y, k):
    return -k * y


def with_jumps(k, n):
    jumps = jc.Jumps(np.arange(n) + 0.5, lambda t, y, k, i: y + 1)
    return by_jaxcells(leak, 0.0, [0, n], k, 1e-6, events=jumps, max_steps=16 * n)[-1]


def jumps_exactly(k, n):
    return jnp.exp(-k * (np.arange(n) + 0.5)).sum()


def with_events(k, n):
    """At k = 1, the state is refilled at the times 1, 2, … n."""
    refill = jc.Event(lambda t, y, k: y - np.exp(-1), lambda t, y, k: y * np.e, direction=-1)
    options = {"events": refill, "max_events": n, "max_steps": 16 * n}
    return by_jaxcells(leak, 1.0, [0, n + 0.5], k, 1e-6, **options)[-1]


def events_exactly(k, n):
    return jnp.exp(n - k * (n + 0.5))


def with_saves(k, n):
    return by_jaxcells(leak, 1.0, np.linspace(0, 5, n), k, 1e-6).mean()


def saves_exactly(k, n):
    return jnp.exp(-k * np.linspace(0, 5, n)).mean()


def with_knots(k, n):
    path = jc.Path(np.arange(n + 1.0), np.sin(np.arange(n + 1.0)), kind="hold")
    options = {"stops": path.times, "max_steps": 16 * n}
    return by_jaxcells(lambda t, y, k: k * (path(t) - y), 0.0, [0, n], k, 1e-6, **options)[-1]


def knots_exactly(k, n):
    return (1 - jnp.exp(-k)) * jnp.exp(-k * np.arange(n)[::-1]) @ np.sin(np.arange(n))


SCALED = {
    "jumps": (with_jumps, jumps_exactly),
    "events": (with_events, events_exactly),
    "saves": (with_saves, saves_exactly),
    "knots": (with_knots, knots_exactly),
}


def scaling(budget, sizes=(100, 1000)):
    """Where each of N things takes steps, `max_steps` is in proportion to N."""
    rows, k = [], jnp.array(1.0)
    jobs = {"solve": lambda function: function, "gradient": jax.grad}
    for (name, functions), (job, transform) in itertools.product(SCALED.items(), jobs.items()):
        calls, memory = {}, []
        for n in sizes:
            ours, exact = (transform(functools.partial(each, n=n)) for each in functions)
            program = timing.compile_timed(ours, k)[0]
            np.testing.assert_allclose(program(k), jax.jit(exact)(k), rtol=1e-3, err_msg=name)
            calls[n] = functools.partial(program, k)
            memory.append(program.memory_analysis().temp_size_in_bytes / 1000)
        few, many = timing.medians(calls, budget=budget / len(SCALED)).values()
        growth = f"{many / few:.1f}×", f"{memory[1] / memory[0]:.1f}×"
        rows.append((name, job, timing.milliseconds(many), f"{memory[1]:.1f}", *growth))
    header = ("from {} to {}".format(*sizes), "job", "time, ms", "temporary memory, kB")
    return timing.table((*header, "growth in time", "growth in memory"), rows)


def kinks(budget):
    """A leaky-ReLU field's gradient, with and without comparisons that the solver must examine."""
    rng, calls = np.random.default_rng(0), {}
    weights = [rng.normal(size=shape) / shape[1] ** 0.5 for shape in ((64, 16), (16, 64))]
    starts = rng.normal(size=(32, 16))
    ways = {"maximum": lambda x: jnp.maximum(x, 0.01 * x), "leaky_relu": jax.nn.leaky_relu}
    for name, activation in ways.items():

        def loss(weights, activation=activation):
            def f(t, y, w):
                return w[1] @ activation(w[0] @ y)

            return (
                jax.vmap(lambda y0: by_jaxcells(f, y0, (0, 1), weights, 1e-3))(starts) ** 2
            ).sum()

        calls[name] = functools.partial(jax.jit(jax.grad(loss)), jax.device_put(weights))
    np.testing.assert_allclose(*(call()[0] for call in calls.values()), rtol=1e-6)
    seconds = timing.medians(calls, budget=budget)
    return timing.table(
        ("activation", "ms"), [(n, timing.milliseconds(s)) for n, s in seconds.items()]
    )


PARTS = {"doses": doses, "ball": ball, "kinks": kinks, "scaling": scaling}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.events", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--budget", type=float, default=2.0, help="seconds of timing a row")
    options = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    print(timing.environment("diffrax"))
    for part in options.parts:
        print("\n" + PARTS[part](options.budget), flush=True)


if __name__ == "__main__":
    main()
