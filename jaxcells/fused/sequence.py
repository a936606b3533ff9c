"""A batch of sequences as one differentiable operation.

Its value and its gradient are native calls. Every other derivative is that of the scan.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcells._jax.arguments import replaced
from jaxcells._jax.operation import Arrays, Axes, Linear, LinearMap, Operation, Tangents
from jaxcells._jax.platforms import over_samples
from jaxcells._jax.values import apart
from jaxcells.cells.equations import UnitEquations
from jaxcells.core.placement import vary, varying_axes
from jaxcells.core.types import Params, PyTree
from jaxcells.fused import build, cpu, cuda
from jaxcells.fused.backend import Backend, Options, Outputs, Record, Samples, Target, Weights

BACKENDS: dict[str, Backend] = {"cpu": cpu, "cuda": cuda}


class Job(NamedTuple):
    """The static part of running a cell."""

    cell: Any
    equations: UnitEquations
    scan: Callable[[Params, Samples], Outputs]  # what the kernel must agree with
    reverse: bool
    checkpoint: bool
    on_trial: tuple[Backend, Target] | None = None  # a new kernel, while it is being checked


def run(job: Job, params: Params, samples: Samples) -> Outputs:
    """The outputs and the last state."""
    leaves, structure = jax.tree.flatten((params, samples))
    return _Forward(job, structure, Options(job.reverse))(*leaves)[0]


@dataclasses.dataclass(frozen=True, repr=False)
class _Native(Operation):
    """A native call. The first of its arguments' pytrees is the params; the rest is by sample."""

    job: Job
    structure: Any
    options: Options

    def call(self, name: str, params: Params, rest: PyTree, like: PyTree) -> PyTree:
        job = self.job

        def choose(platforms: tuple[str, ...]) -> Callable[..., PyTree]:
            backend, target = job.on_trial or _kernel(job, platforms)
            function = functools.partial(
                getattr(backend, name), target, job.equations, self.options
            )
            if name == "forward":
                return lambda weights, rest: (None, function(weights, *rest))
            return lambda weights, rest: function(weights, *rest)

        return over_samples(choose, _weights(job, params), rest, like)

    def vmap(self, args: Arrays, axes: Axes) -> PyTree:
        own = {i: args[i] for i, axis in enumerate(axes) if axis == 0}
        return jax.lax.map(lambda own: self(*replaced(args, own)), own)


class _Forward(_Native):
    def run(self, *leaves: Array) -> tuple[Outputs, Record]:
        params, samples = self.structure.unflatten(leaves)
        (batch, steps, _), (_, parts, size) = samples.xs.shape, samples.state.shape

        def each_step(*shape: int) -> Any:
            return jax.ShapeDtypeStruct((batch, steps, *shape), jnp.float32)

        record = Record(
            each_step(parts, size) if self.options.keeps_states else None,
            each_step(len(self.job.equations.drives), size) if self.options.keeps_drives else None,
        )
        like = None, (Outputs(each_step(size), samples.state), record)
        return self.call("forward", params, (samples,), like)[1]

    def jvp(self, primals: Arrays, tangents: Tangents) -> tuple[PyTree, Arrays]:
        given = {i: tangent for i, tangent in enumerate(tangents) if tangent is not None}
        count, job = len(primals), self.job
        wants_xs = self.structure.unflatten(range(count))[1].xs in given
        options = Options(job.reverse, True, not job.checkpoint)
        outputs, record = dataclasses.replace(self, options=options)(*primals)
        kept, of_record = jax.tree.flatten(record)

        def scan(fixed: Arrays) -> tuple[Callable[..., Arrays], tuple[Array, ...]]:
            def function(*values: Array) -> Arrays:
                leaves = replaced(fixed[:count], dict(zip(given, values, strict=True)))
                return list(job.scan(*self.structure.unflatten(leaves)))

            return function, tuple(fixed[i] for i in given)

        def push(fixed: Arrays, changes: Arrays) -> Arrays:
            return jax.jvp(*scan(fixed), tuple(changes))[1]

        def pull(fixed: Arrays, cotangents: Arrays) -> Arrays:
            function, values = scan(fixed)
            return list(jax.vjp(function, *values)[1](list(cotangents)))

        def pull_natively(fixed: Arrays, cotangents: Arrays) -> Arrays:
            inputs = self.structure.unflatten(fixed[:count])
            rest = jax.tree.unflatten(of_record, fixed[count:]), Outputs(*cotangents)
            leaves, structure = jax.tree.flatten((*inputs, *rest))
            found = _Backward(job, structure, options._replace(wants_xs=wants_xs))(*leaves)
            gradients = self.structure.flatten_up_to(found)
            return [gradients[i] for i in given]

        linear = Linear(LinearMap(push, push), LinearMap(pull_natively, pull), count + len(kept))
        changes = linear(*primals, *kept, *given.values())
        return (outputs, record if self.options.keeps_states else None), changes

    def vmap(self, args: Arrays, axes: Axes) -> PyTree:
        shared = self.structure.children()[0].num_leaves
        count = len(args[axes.index(0)])
        if 0 in axes[:shared] or not count:
            return super().vmap(args, axes)
        samples = (
            arg if axis == 0 else jnp.broadcast_to(arg, (count, *arg.shape))
            for arg, axis in zip(args[shared:], axes[shared:], strict=True)
        )
        found = self(*args[:shared], *(jax.lax.collapse(arg, 0, 2) for arg in samples))
        return jax.tree.map(lambda leaf: leaf.reshape(count, -1, *leaf.shape[1:]), found)


class _Backward(_Native):
    def run(self, *leaves: Array) -> tuple[Params, Samples]:
        params, samples, *rest = self.structure.unflatten(leaves)
        weights, pullback = jax.vjp(functools.partial(_weights, self.job), params)
        xs = samples.xs if self.options.wants_xs else None
        like = weights, samples._replace(xs=xs, keep=None, reset=None)
        of_weights, of_samples = self.call("backward", params, (samples, *rest), like)
        return pullback(of_weights)[0], of_samples

    def jvp(self, primals: Arrays, tangents: Tangents) -> tuple[PyTree, Arrays]:
        raise AssertionError("`Linear` differentiates its other form, the scan's pullback.")


def _weights(job: Job, params: Params) -> Weights:
    size, zeros = job.cell.hidden_size, jnp.zeros_like(params["weight_hh"][:, 0])
    from_x, from_h = (params.get(name, zeros).reshape(-1, size) for name in ("bias_ih", "bias_hh"))
    bias = [
        sum(part[gate] for part, flag in zip((from_x, from_h), reads, strict=True) if flag)
        for gate, *reads in job.equations.drives
    ]
    return Weights(
        params["weight_ih"].reshape(len(from_x), size, -1),
        params["weight_hh"].reshape(len(from_x), size, -1),
        jnp.stack(bias),
        vary(job.equations.unit_rows(params), varying_axes(params)),
    )


def _kernel(job: Job, platforms: tuple[str, ...]) -> tuple[Backend, Target]:
    """The back end for the program that is being lowered, and its library."""
    if len(platforms) > 1 or platforms[0] not in BACKENDS:
        raise ValueError(
            f"fused=True: got a program for {' and '.join(platforms)}; expected one for "
            f"{' or '.join(BACKENDS)} alone. Use fused=False."
        )
    backend = BACKENDS[platforms[0]]

    def check(target: Target) -> None:
        apart(_compare, job._replace(on_trial=(backend, target)), platforms[0])

    return backend, build.load(backend.recipe(job.equations, job.cell.hidden_size), check)


def _compare(job: Job, platform: str) -> None:
    """Require that a new kernel gives the scan's values and gradients, on a small input."""
    try:
        device = jax.local_devices(backend=platform)[0]
    except RuntimeError:
        raise ValueError(
            f"fused=True: got a program for {platform}; expected such a device here, on which to "
            "check the new kernel."
        ) from None
    rng, cell, parts = np.random.default_rng(0), job.cell, len(job.equations.next)

    def drawn(*shape: int) -> Any:
        return rng.uniform(0.1, 0.9, shape).astype(np.float32)

    size = cell.hidden_size
    masks: Any = np.array([[[1, 1, 1], [1, 0, 1]], [[0, 1, 0], [0, 0, 1]]], bool)  # keep, reset
    shapes = jax.eval_shape(lambda: cell.init(jax.random.key(0), jnp.float32))
    params = jax.tree.map(lambda like: drawn(*like.shape), shapes)
    for name in ("weight_ih", "weight_hh"):
        params[name] = (params[name] - 0.5) / params[name].shape[1] ** 0.5
    xs = drawn(2, 3, cell.input_size) * masks[0, ..., None]
    inputs = params, xs, drawn(2, parts, size), drawn(2, parts, size)
    cotangents = Outputs(drawn(2, 3, size), drawn(2, parts, size))

    @jax.jit
    @jax.default_matmul_precision("highest")
    def both(inputs: PyTree) -> list[PyTree]:
        def by(way: Callable[..., Outputs]) -> PyTree:
            found, pullback = jax.vjp(lambda p, *s: way(p, Samples(*s, *masks)), *inputs)
            return found, pullback(cotangents)

        return [by(functools.partial(run, job)), by(job.scan)]

    for got, expected in zip(
        *map(jax.tree.leaves, jax.device_get(both(jax.device_put(inputs, device)))), strict=True
    ):
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
        if not np.allclose(got, expected, 0, 1e-3 * scale, equal_nan=True):
            raise ValueError(
                f"fused=True: the new kernel of {cell!r} disagrees with the scan on a small input, "
                "so it is not used. Try another compiler, or use fused=False."
            )
