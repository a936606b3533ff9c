"""The three passes over a batch of sequences, each by a kernel and by the scan.

A pass takes what all samples share, and what each has for itself. It returns sums over the
samples, and results for each.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells._jax.arguments import Leaves, replaced
from jaxcells.cells.equations import Moving
from jaxcells.core.placement import vary, varying_axes
from jaxcells.core.types import Params, PyTree
from jaxcells.fused import cpu
from jaxcells.fused.backend import Backend, Options, Outputs, Record, Samples, Target
from jaxcells.fused.job import Job


class Kernel(NamedTuple):
    """A back end and its library."""

    backend: Backend
    target: Target


class Shared(NamedTuple):
    """What all samples share."""

    params: Params
    constants: PyTree  # those of the equations
    tangents: Leaves  # of the params, with the directions along a first axis


class Forward(NamedTuple):
    """The outputs, and with `records` what the other passes need."""

    job: Job
    records: bool = False

    def like(self, shared: Shared, samples: Samples) -> PyTree:
        """The types of the results."""
        (batch, steps, _), (_, parts, size) = samples.xs.shape, samples.state.shape

        def each_step(*shape: int) -> PyTree:
            return jax.ShapeDtypeStruct((batch, steps, *shape), jnp.float32)

        keeps_drives = self.records and not self.job.checkpoint
        record = Record(
            each_step(parts, size) if self.records else None,
            each_step(len(self.job.equations.drives), size) if keeps_drives else None,
        )
        return None, (Outputs(each_step(size), samples.state), record)

    def by_kernel(self, kernel: Kernel, used: PyTree, shared: Shared, samples: Samples) -> PyTree:
        """The results. One that is not `used` may be None."""
        job, (outputs, record) = self.job, used[1]
        options = Options(
            job.reverse, bool(record.states), bool(record.drives), wants_ys=outputs.ys
        )
        weights = job.weights(*shared[:2])
        return None, kernel.backend.forward(kernel.target, job.equations, options, weights, samples)

    def by_scan(self, shared: Shared, samples: Samples) -> PyTree:
        """The results, without a record."""
        return None, (self.job.scan(shared.params, samples), None)


class Backward(NamedTuple):
    """The gradients in the params and in the samples."""

    job: Job

    def like(self, shared: Shared, samples: Samples, *_: PyTree) -> PyTree:
        """The types of the results."""
        return shared.params, Samples(*samples[:3])

    def by_kernel(self, kernel: Kernel, used: PyTree, shared: Shared, *own: PyTree) -> PyTree:
        """The results. One that is not `used` may be None."""
        job = self.job
        wanted = {"wants_weights": any(jax.tree.leaves(used[0])), "wants_xs": used[1].xs}
        weights, pullback = jax.vjp(job.weights, *shared[:2])
        of_weights, of_samples = kernel.backend.backward(
            kernel.target, job.equations, Options(job.reverse, **wanted), weights, *own
        )
        if of_weights is None:
            return None, of_samples
        return pullback(vary(of_weights, varying_axes(weights)))[0], of_samples

    def by_scan(self, shared: Shared, samples: Samples, _: Record, cotangents: Outputs) -> PyTree:
        """The results."""

        def scan(params: Params, moving: Samples) -> Outputs:
            return self.job.scan(params, Samples(*moving[:3], *samples[3:]))

        return jax.vjp(scan, *self.like(shared, samples))[1](cotangents)


class Tangents(NamedTuple):
    """The outputs' tangents. A sample's tangents have the directions along their second axis."""

    job: Job
    moving: Moving

    def like(self, shared: Shared, samples: Samples, _: Record, tangents: Samples) -> PyTree:
        """The types of the results."""
        (batch, steps), size = samples.xs.shape[:2], samples.state.shape[-1]
        directions = tangents.state.shape[1]
        t_ys: PyTree = jax.ShapeDtypeStruct((batch, directions, steps, size), jnp.float32)
        return None, Outputs(t_ys, tangents.state)

    def by_kernel(self, kernel: Kernel, used: PyTree, shared: Shared, *own: PyTree) -> PyTree:
        """The results. One that is not `used` may be None."""
        job, (samples, record, tangents) = self.job, own
        options, weights = Options(job.reverse, wants_ys=used[1].ys), job.weights(*shared[:2])
        of_weights = job.weight_tangents(shared.params, shared.tangents, tangents.state.shape[1])
        return None, cpu.tangents(
            kernel.target, job.equations, options, weights, samples, record, of_weights, tangents
        )

    def by_scan(self, shared: Shared, samples: Samples, _: Record, tangents: Samples) -> PyTree:
        """The results."""
        leaves, structure = jax.tree.flatten(shared.params)
        given = {name: t for name, t in tangents._asdict().items() if t is not None}

        def scan(own: Leaves, moving: dict[str, Array]) -> Outputs:
            params = jax.tree.unflatten(structure, replaced(leaves, own))
            return self.job.scan(params, samples._replace(**moving))

        primals = {i: leaves[i] for i in shared.tangents}, {n: getattr(samples, n) for n in given}
        push = functools.partial(jax.jvp, scan, primals)
        return None, jax.vmap(lambda *t: push(t)[1], (0, 1), 1)(shared.tangents, given)


Pass = Forward | Backward | Tangents
