"""Finding the kernel of a pass, and checking a new one against the scan."""

import functools
import os

import jax
import jax.numpy as jnp
import numpy as np

from jaxcells._jax.platforms import Lowering, filled
from jaxcells._jax.values import apart
from jaxcells.core.types import PyTree
from jaxcells.fused import build, cpu, cuda
from jaxcells.fused.backend import Backend, Outputs, Samples, Target
from jaxcells.fused.job import Job
from jaxcells.fused.passes import Backward, Forward, Kernel, Pass, Shared, Tangents

BACKENDS: dict[str, Backend] = {"cpu": cpu, "cuda": cuda}


def can_build() -> bool:
    """Whether there seem to be a compiler and a cache folder. It takes milliseconds to tell."""
    try:
        cpu.compiler()
        folder = build.cache_folder()
    except (ValueError, OSError, RuntimeError):
        return False
    return os.access(folder, os.W_OK) or any(folder.glob("*.so"))


def kernel_for(which: Pass, lowering: Lowering) -> Kernel | None:
    """The kernel for the program that is being lowered, or None if the scan is to run."""
    platforms, insists = lowering.platforms, which.job.insists
    if not insists and (platforms != ("cpu",) or lowering.exported):
        return None
    if len(platforms) > 1 or platforms[0] not in BACKENDS:
        raise ValueError(
            f"fused=True: got a program for {' and '.join(platforms)}; expected one for "
            f"{' or '.join(BACKENDS)} alone. Use fused=False."
        )
    try:
        kernel = _of_values(which.job, platforms[0])
        return _of_tangents(which, kernel) if isinstance(which, Tangents) else kernel
    except (ValueError, OSError):
        if insists:
            raise
        return None


def _of_values(job: Job, platform: str) -> Kernel:
    backend = BACKENDS[platform]

    def check(target: Target) -> None:
        kernel = Kernel(backend, target)
        apart(_compare, Backward(job), kernel, kernel, platform)

    return Kernel(backend, build.load(backend.recipe(job.equations, job.cell.hidden_size), check))


def _of_tangents(which: Tangents, of_values: Kernel) -> Kernel | None:
    equations = which.job.equations
    if of_values.backend is not cpu:
        return None
    try:
        pushforward = apart(equations.pushforward, which.moving)
    except Exception:  # Such as of a `custom_vjp`. The scan either has a `jvp`, or says why not.
        return None

    def check(target: Target) -> None:
        apart(_compare, which, Kernel(cpu, target), of_values, "cpu")

    return Kernel(cpu, build.load(cpu.tangents_recipe(equations, pushforward), check))


def _compare(which: Backward | Tangents, kernel: Kernel, of_values: Kernel, platform: str) -> None:
    """Require that a new kernel gives the scan's values and derivatives, on a small input."""
    try:
        device = jax.local_devices(backend=platform)[0]
    except RuntimeError:
        raise ValueError(
            f"fused=True: got a program for {platform}; expected such a device here, on which to "
            "check the new kernel."
        ) from None

    def run(each: Pass, kernel: Kernel, *args: PyTree) -> PyTree:
        like = each.like(*args)
        return filled(each.by_kernel(kernel, jax.tree.map(lambda _: True, like), *args), like)

    @functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})
    @jax.default_matmul_precision("highest")
    def both(shared: Shared, samples: Samples, given: PyTree) -> list[PyTree]:
        outputs, record = run(Forward(which.job, True), of_values, shared, samples)[1]
        args = shared, samples, record, given
        expected = which.job.scan(shared.params, samples), which.by_scan(*args)
        return [(outputs, run(which, kernel, *args)), expected]

    found = jax.device_get(both(*jax.device_put(_small_input(which), device)))
    for got, expected in zip(*map(jax.tree.leaves, found), strict=True):
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
        if not np.allclose(got, expected, 0, 1e-3 * scale, equal_nan=True):
            raise ValueError(
                f"fused=True: the new kernel of {which.job.cell!r} disagrees with the scan on a "
                "small input, so it is not used. Try another compiler, or use fused=False."
            )


def _small_input(which: Backward | Tangents) -> tuple[Shared, Samples, PyTree]:
    """Two samples of three steps, and their cotangents or their tangents in one direction."""
    rng, cell, equations = np.random.default_rng(0), which.job.cell, which.job.equations
    size, rows = cell.hidden_size, equations.update.inputs
    parts, noises = len(rows["state"]), len(rows["noise"])

    def drawn(*shape: int) -> PyTree:
        return rng.uniform(0.1, 0.9, shape).astype(np.float32)

    shapes = jax.eval_shape(lambda: cell.init(jax.random.key(0), jnp.float32))
    params = jax.tree.map(lambda like: drawn(*like.shape), shapes)
    for name in ("weight_ih", "weight_hh"):
        params[name] = (params[name] - 0.5) / params[name].shape[1] ** 0.5
    keep, reset = np.array([[[1, 1, 1], [1, 0, 1]], [[0, 1, 0], [0, 0, 1]]], bool)
    moving = drawn(2, 3, cell.input_size) * keep[..., None], *drawn(2, 2, parts, size)
    noise = drawn(2, 3, noises, size) < 0.3 if noises else None
    samples = Samples(*moving)._replace(keep=keep, reset=reset, noise=noise)
    shared = Shared(params, equations.constants, {})
    if isinstance(which, Backward):
        return shared, samples, Outputs(drawn(2, 3, size), drawn(2, parts, size))
    leaves = jax.tree.leaves(params)
    xs, *states = (drawn(2, 1, *each.shape[1:]) for each in moving)
    shared = shared._replace(tangents={i: drawn(1, *leaves[i].shape) for i in which.moving.params})
    return shared, samples, Samples(xs if which.moving.from_x else None, *states)
