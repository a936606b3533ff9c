"""Mackey–Glass beside jitcdde, its gradient beside torchdde, and the cost against the span.

Errors are against SciPy by the method of steps. The gradient, in two rates and the delay, is in
float32, since torchdde has no other. torchdde backpropagates through the faster of Dopri5 and RK4;
its adjoint did not converge here.
"""

import argparse
import contextlib
import functools
import itertools
import tempfile
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from scipy.integrate import solve_ivp

import jaxcells as jc
from benchmarks import ladders, timing

PARAMS = np.array([0.2, 0.1, 17.0])  # the gain, the rate of decay and the delay
HISTORY = 1.2
TOLERANCES = np.logspace(-2, -12, 21).tolist()  # the peers'; every atol is rtol / 1000


def mackey_glass(t, y, lagged, params):
    return params[0] * lagged[0] / (1 + lagged[0] ** 10) - params[1] * y


def by_jaxcells(params, ts, rtol, **options):
    options |= {"delays": params[2:], "rtol": rtol, "atol": rtol / 1000}
    return jc.solve_dde(mackey_glass, HISTORY, ts, params, **options).ys


def by_scipy(params, ts):
    """The reference: DOP853 by the method of steps."""
    edges, pieces = np.arange(0, ts[-1] + params[2], params[2]), [lambda t: np.array([HISTORY])]
    for span in itertools.pairwise(edges):

        def f(t, y, last=pieces[-1]):
            return mackey_glass(t, y, [last(t - params[2])], params)

        options = {"method": "DOP853", "rtol": 1e-13, "atol": 1e-15, "dense_output": True}
        pieces.append(solve_ivp(f, span, pieces[-1](span[0]), **options).sol)
    return np.array([pieces[np.searchsorted(edges, t)](t)[0] for t in ts])


def jitcdde_calls(ts):
    import jitcdde

    lagged = [jitcdde.y(0, jitcdde.t - PARAMS[2])]
    equation = jitcdde.jitcdde([mackey_glass(0, jitcdde.y(0), lagged, PARAMS)], verbose=False)
    # Its build would read our pyproject.toml.
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        print(f"jitcdde compiles in {timing.seconds(equation.compile_C):.1f} s")

    def solve(rtol):
        equation.purge_past()
        equation.constant_past([HISTORY])
        equation.set_integration_parameters(rtol=rtol, atol=rtol / 1000, max_step=PARAMS[2])
        equation.adjust_diff(1e-10)
        return np.array([HISTORY, *(equation.integrate(t)[0] for t in ts[1:])])

    return [functools.partial(solve, rtol) for rtol in TOLERANCES]


def torchdde_calls(ts):
    """For each way to take the gradient, the calls from the coarsest to the finest."""
    import torch
    import torchdde

    torch.set_num_threads(1)

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.delays, self.rates = (
                torch.nn.Parameter(torch.tensor(p).float()) for p in (PARAMS[2:], PARAMS[:2])
            )

        def forward(self, t, y, args, *, history):
            return mackey_glass(t, y, history, self.rates)

    def gradient(solver, backpropagate=True, **options):
        model, times, past = Model(), torch.tensor(ts).float(), torch.full((1, 1), HISTORY)
        problem = model, solver, times[0], times[-1], times, lambda t: past, None
        ys = torchdde.integrate(
            *problem, delays=model.delays, discretize_then_optimize=backpropagate, **options
        )
        slopes = torch.autograd.grad((ys**2).mean(), [model.rates, model.delays])
        return torch.cat(slopes).detach().numpy()

    def adaptive(rtol):
        controller = torchdde.AdaptiveStepSizeController(rtol / 1000, rtol)
        return gradient(torchdde.Dopri5(), stepsize_controller=controller)

    def fixed(backpropagate, steps):
        return gradient(torchdde.RK4(), backpropagate, dt0=torch.tensor(float(PARAMS[2]) / steps))

    return {
        "Dopri5": [functools.partial(adaptive, rtol) for rtol in TOLERANCES[:11]],
        "RK4": [functools.partial(fixed, True, 2**k) for k in range(2, 8)],
        "RK4, adjoint": [functools.partial(fixed, False, 2**k) for k in range(2, 7)],
    }


def races(function, rtols, exact, theirs, budget):
    """A row for each of our tolerances, beside the fastest of the peer's settings."""

    def error(call):
        return float(np.abs(np.asarray(call()) - exact).max() / np.abs(exact).max())

    compiled, seconds = timing.compile_timed(function, PARAMS, rtols[0])
    print(f"jaxcells compiles in {seconds:.1f} s")
    calls = [functools.partial(compiled, jnp.asarray(PARAMS), jnp.asarray(r)) for r in rtols]
    ours = [ladders.Rung(error(call), call) for call in calls]
    climbed = {name: ladders.climb(each, error, ours[-1].error) for name, each in theirs.items()}
    rows = []
    for rtol, rung in zip(rtols, ours, strict=True):
        own, others = ladders.race(rung, climbed, budget)
        rows.append(
            (f"{rtol:g}", f"{rung.error:.0e}", *ladders.compared(own, min(others.values())))
        )
    print(timing.table(("rtol", "error", "jaxcells, ms", "peer, ms", "speed"), rows))
    for name, ladder in climbed.items():
        print(f"{name}: errors of", ", ".join(f"{rung.error:.0e}" for rung in ladder))


def loss(params, ts, rtol, **options):
    return jnp.mean(by_jaxcells(params, ts, rtol, **options) ** 2)


def solve(budget):
    ts = np.linspace(0, 500, 51)
    exact, theirs = by_scipy(PARAMS, ts), {"jitcdde": jitcdde_calls(ts)}
    races(lambda p, rtol: by_jaxcells(p, ts, rtol), [1e-3, 1e-6, 1e-9], exact, theirs, budget)


def gradient(budget):
    ts = np.linspace(0, 100, 51)

    def reference(params):
        return np.mean(by_scipy(params, ts) ** 2)

    exact = [(reference(PARAMS + h) - reference(PARAMS - h)) / 2e-6 for h in 1e-6 * np.eye(3)]
    ours = jax.grad(lambda p, rtol: loss(p, ts, rtol))
    with jax.enable_x64(False):  # torchdde has only float32.
        races(ours, [1e-2, 1e-3, 1e-4], np.array(exact), torchdde_calls(ts), budget)


def span(budget):
    """At a delay of 10 the solution is periodic, so its gradient stays finite."""
    params, rows = jnp.asarray(PARAMS).at[2].set(10), []
    for name, function in (("solve", loss), ("gradient", jax.grad(loss))):
        calls, memory = {}, []
        for end in (1000, 10_000):
            given = {"ts": np.linspace(0, end, 51), "rtol": 1e-6, "max_steps": 4 * end}
            compiled, _ = timing.compile_timed(functools.partial(function, **given), params)
            assert np.isfinite(compiled(params)).all()
            calls[end] = functools.partial(compiled, params)
            memory.append(compiled.memory_analysis().temp_size_in_bytes)
        short, long = timing.medians(calls, budget=budget).values()
        ratios = (f"{ratio:.1f}×" for ratio in (long / short, memory[1] / memory[0]))
        rows.append((name, *map(timing.milliseconds, (short, long)), *ratios))
    print(timing.table(("", "to 1,000, ms", "to 10,000, ms", "time", "memory"), rows))


def main():
    jobs = {job.__name__: job for job in (solve, gradient, span)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--job", choices=jobs, action="append", help="default: all")
    parser.add_argument("--budget", type=float, default=2.0, help="seconds of timing for each row")
    args = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    warnings.filterwarnings("ignore", module="jitcdde|torchdde")  # Both remark on their own steps.
    print(timing.environment("jitcdde", "torchdde", "torch"))
    for name in args.job or jobs:
        jobs[name](args.budget)


if __name__ == "__main__":
    main()
