"""`solve_sde` and its gradient beside a hand-written scan and Diffrax, on the same steps.

The scan draws all its noise first, by `jax.random.normal`. Diffrax has `UnsafeBrownianPath` for a
solve, and for a gradient `VirtualBrownianTree` and every checkpoint.
"""

import argparse
import functools
import sys
from collections.abc import Callable
from typing import NamedTuple

import diffrax
import jax
import jax.numpy as jnp
import numpy as np

import jaxcells as jc
from benchmarks import timing


class Job(NamedTuple):
    """An equation with diagonal noise over [0, 1], in the calculus that its method tends to."""

    drift: Callable
    diffusion: Callable
    y0: np.ndarray
    params: tuple
    heun: bool
    steps: int
    paths: int


def geometric(steps, paths):
    y0, params = np.float32([0.5]), (1.01, 0.87)
    return Job(lambda t, y, p: p[0] * y, lambda t, y, p: p[1] * y, y0, params, False, steps, paths)


def neural():
    rng, shapes = np.random.default_rng(0), ((64, 16), (16, 64), (16, 16))
    params = tuple(np.float32(rng.normal(size=shape) / shape[1] ** 0.5) for shape in shapes)

    def drift(t, y, p):
        return p[1] @ jnp.tanh(p[0] @ y)

    def diffusion(t, y, p):
        return jax.nn.sigmoid(p[2] @ y)

    return Job(drift, diffusion, np.ones(16, np.float32), params, True, 200, 64)


JOBS = {
    "geometric": functools.partial(geometric, 1024, 128),
    "neural": neural,
    "long": functools.partial(geometric, 100_000, 16),
}


def by_jaxcells(job, params, key):
    method, calculus = (jc.Heun(), "stratonovich") if job.heun else (jc.Euler(), "ito")
    options = {"key": key, "steps": job.steps, "method": method, "calculus": calculus}
    return jc.solve_sde(job.drift, job.diffusion, job.y0, [0, 1], params, **options).ys[-1]


def by_scan(job, params, key):
    """All the noise is drawn first, and a gradient keeps every step."""
    h = 1 / job.steps

    def step(y, x):
        def change(t, y):
            return h * job.drift(t, y, params) + job.diffusion(t, y, params) * x[1]

        first = change(x[0], y)
        return y + ((first + change(x[0] + h, y + first)) / 2 if job.heun else first), None

    noise = h**0.5 * jax.random.normal(key, (job.steps, len(job.y0)))
    return jax.lax.scan(step, jnp.asarray(job.y0), (h * jnp.arange(job.steps), noise))[0]


class Diagonal(diffrax.ControlTerm):
    """A noise for each entry, as a plain product."""

    def prod(self, vf, control):
        return vf * control


def by_diffrax(job, params, key, *, path, adjoint):
    h, shape = 1 / job.steps, job.y0.shape
    if path == "unsafe path":
        noise = diffrax.UnsafeBrownianPath(shape, key)
    elif path == "tree":
        noise = diffrax.VirtualBrownianTree(0, 1, h / 2, shape, key)
    else:  # Drawn first, as for the scan.
        increments = h**0.5 * jax.random.normal(key, (job.steps, *shape))

        def noise(t0, t1):
            return increments[jnp.round(t0 / h).astype(int)]

    terms = diffrax.MultiTerm(diffrax.ODETerm(job.drift), Diagonal(job.diffusion, noise))
    solver, most = diffrax.Heun() if job.heun else diffrax.Euler(), job.steps + 1
    adjoint = {
        "forward": diffrax.ForwardMode(),
        "every checkpoint": diffrax.RecursiveCheckpointAdjoint(checkpoints=most),
    }[adjoint]
    options = {"adjoint": adjoint, "max_steps": most, "throw": False}
    return diffrax.diffeqsolve(terms, solver, 0, 1, h, jnp.asarray(job.y0), params, **options).ys[0]


def contenders(gradient, peer):
    """Diffrax's unsafe path has no reverse mode, so its own source of noise is then the tree."""
    adjoint = "every checkpoint" if gradient else "forward"
    own = "tree" if gradient else "unsafe path"
    peers = {
        "Diffrax": functools.partial(by_diffrax, path=own, adjoint=adjoint),
        "Diffrax, noise drawn first": functools.partial(by_diffrax, path="array", adjoint=adjoint),
    }
    return {"jaxcells": by_jaxcells, "scan": by_scan} | (peers if peer else {})


def measured(job, gradient, peer):
    """For each contender, the seconds and the bytes of its temporaries."""
    calls, memory, finals = {}, {}, {}
    args = job.params, jax.random.split(jax.random.key(0), job.paths)
    for name, solve in contenders(gradient, peer).items():

        def loss(params, keys, solve=solve):
            ys = jax.vmap(lambda key: solve(job, params, key))(keys)
            return ys.mean(), ys.mean(1)

        function = jax.grad(loss, has_aux=True) if gradient else loss
        compiled = timing.compile_timed(function, *args)[0]
        calls[name] = functools.partial(compiled, *jax.device_put(args))
        memory[name], finals[name] = compiled.memory_analysis().temp_size_in_bytes, calls[name]()[1]
    for name, ys in finals.items():  # Each draws other noise, so only the means can agree.
        error = np.hypot(ys.std(), finals["scan"].std()) / job.paths**0.5
        assert abs(ys.mean() - finals["scan"].mean()) < 4 * error, name
    return timing.medians(calls, budget=2), memory


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument(
        "--diffrax",
        nargs="*",
        choices=JOBS,
        default=["geometric", "neural"],
        help="the jobs that it takes too; the long one takes minutes",
    )
    args = parser.parse_args()
    print(timing.environment("diffrax"))
    rows, names = [], list(contenders(False, True))
    for name in args.jobs:
        for gradient in (False, True):
            times, memory = measured(JOBS[name](), gradient, name in args.diffrax)
            ratio = f"{times['jaxcells'] / times['scan']:.2f}"
            sizes = " / ".join(f"{memory[each] / 1e6:.2g}" for each in ("jaxcells", "scan"))
            label = name + ", gradient" * gradient
            cells = [timing.milliseconds(times[each]) if each in times else "" for each in names]
            rows.append([label, *cells, ratio, sizes])
            print(*rows[-1], file=sys.stderr)
    header = ["job", *(f"{name}, ms" for name in names), "over the scan", "MB, ours / scan's"]
    print(timing.table(header, rows))


if __name__ == "__main__":
    main()
