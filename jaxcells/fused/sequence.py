"""A batch of sequences as one differentiable operation.

Its value and its first derivatives are passes of a kernel. Higher derivatives are the scan's.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells._jax import operation
from jaxcells._jax.arguments import replaced
from jaxcells._jax.operation import Arrays, Axes, Linear, LinearMap, Operation
from jaxcells._jax.platforms import Lowering, filled, over_samples
from jaxcells.core.memory import fits
from jaxcells.core.placement import vary, varying_axes
from jaxcells.core.types import Params, PyTree
from jaxcells.fused.backend import Outputs, Samples
from jaxcells.fused.job import Job
from jaxcells.fused.kernels import kernel_for
from jaxcells.fused.passes import Backward, Forward, Pass, Shared, Tangents

# `jacrev` goes back once for each cotangent. Below so many samples that is slower than the scan,
# which takes all cotangents through one product.
_FEWEST_TO_GO_BACK_IN_TURN = 8


def run(job: Job, params: Params, samples: Samples) -> Outputs:
    """The outputs and the last state."""
    constants = vary(jnp.asarray(job.equations.constants), varying_axes(params))
    return _Forward.apply(Forward(job), Shared(params, constants, {}), samples)[0]


@dataclasses.dataclass(frozen=True, repr=False)
class _Native(Operation):
    """A pass. Its arguments are the leaves of `Shared`, and then those of what samples have."""

    which: Pass
    structure: jax.tree_util.PyTreeDef

    @classmethod
    def apply(cls, which: Pass, *args: PyTree) -> PyTree:
        leaves, structure = jax.tree.flatten(args)
        return cls(which, structure)(*leaves)

    def run(self, *leaves: Array) -> PyTree:
        which: PyTree = self.which
        shared, *own = self.structure.unflatten(leaves)

        def natively(lowering: Lowering) -> Callable[..., PyTree] | None:
            kernel = kernel_for(which, lowering)
            return kernel and functools.partial(which.by_kernel, kernel, lowering.used)

        sums, each = over_samples(natively, which.by_scan, which.like, shared, *own)
        return each if sums is None else (sums, each)

    def jvp(self, primals: Arrays, tangents: operation.Tangents) -> tuple[PyTree, Arrays]:
        raise AssertionError("`Linear` differentiates its other form, which is the scan's.")

    def vmap(self, args: Arrays, axes: Axes) -> PyTree:
        """One call for each member."""
        own = {i: args[i] for i, axis in enumerate(axes) if axis == 0}
        return jax.lax.map(lambda own: self(*replaced(args, own)), own)

    def _mapped(self, axes: Axes) -> PyTree:
        """The arguments, with True for each leaf that is mapped."""
        return self.structure.unflatten([axis == 0 for axis in axes])

    def _with_more_samples(self, args: Arrays, axes: Axes) -> PyTree:
        """One call on the samples of all members, unless these differ in what is shared."""
        count, (shared, *own) = args[axes.index(0)].shape[0], self.structure.unflatten(args)
        shared_differs, *differs = self._mapped(axes)
        if _any(shared_differs) or count == 0:
            return _Native.vmap(self, args, axes)
        return _split(self.apply(self.which, shared, *_merged(own, differs, count, 0)), count, 0)


class _Forward(_Native):
    def jvp(self, primals: Arrays, tangents: operation.Tangents) -> tuple[PyTree, Arrays]:
        assert isinstance(self.which, Forward)
        given = [i for i, tangent in enumerate(tangents) if tangent is not None]
        changes = [tangent for tangent in tangents if tangent is not None]
        job, count, recording = self.which.job, len(primals), Forward(self.which.job, True)
        shared, samples = self.structure.unflatten(primals)

        def scan(fixed: Arrays) -> tuple[Callable[..., Arrays], tuple[Array, ...]]:
            def function(*values: Array) -> Arrays:
                return self._by_scan(
                    *replaced(fixed[:count], dict(zip(given, values, strict=True)))
                )

            return function, tuple(fixed[i] for i in given)

        def push(fixed: Arrays, changes: Arrays) -> Arrays:
            return jax.jvp(*scan(fixed), tuple(changes))[1]

        def pull(fixed: Arrays, cotangents: Arrays) -> Arrays:
            function, values = scan(fixed)
            return list(jax.vjp(function, *values)[1](list(cotangents)))

        # The scan's `jvp` keeps nothing of its steps, so it may fit where a record does not.
        if not (job.insists or self.which.records or fits(recording.like(shared, samples))):
            return jax.jvp(*scan(primals), tuple(changes))

        outputs, record = self.apply(recording, shared, samples)
        fixed, of_fixed = jax.tree.flatten((shared, samples, record))

        def push_natively(fixed: Arrays, changes: Arrays) -> Arrays:
            every = replaced([None] * count, dict(zip(given, changes, strict=True)))
            return _pushed(
                job, *jax.tree.unflatten(of_fixed, fixed), *self.structure.unflatten(every)
            )

        def pull_natively(fixed: Arrays, cotangents: Arrays) -> Arrays:
            args = *jax.tree.unflatten(of_fixed, fixed), Outputs(*cotangents)
            of_params, of_samples = _Backward.apply(Backward(job), *args)
            gradients = self.structure.flatten_up_to((Shared(of_params, None, {}), of_samples))
            return [filled(gradients[i], fixed[i]) for i in given]

        linear = Linear(LinearMap(push_natively, push), LinearMap(pull_natively, pull), len(fixed))
        return (outputs, record if self.which.records else None), linear(*fixed, *changes)

    def vmap(self, args: Arrays, axes: Axes) -> PyTree:
        return self._with_more_samples(args, axes)

    @property
    def plain(self) -> Callable[..., Arrays] | None:
        return None if self.which == Forward(self.which.job, True) else self._by_scan

    def _by_scan(self, *leaves: Array) -> Arrays:
        shared, samples = self.structure.unflatten(leaves)
        return list(self.which.job.scan(shared.params, samples))


class _Backward(_Native):
    def vmap(self, args: Arrays, axes: Axes) -> PyTree:
        *primals, _ = self._mapped(axes)
        batch = self.structure.unflatten(args)[1].xs.shape[0]
        many = isinstance(batch, int) and batch >= _FEWEST_TO_GO_BACK_IN_TURN
        if self.which.job.insists or _any(primals) or many:
            return super().vmap(args, axes)
        return jax.vmap(lambda *a: self.which.by_scan(*self.structure.unflatten(a)), axes)(*args)


class _Tangents(_Native):
    def vmap(self, args: Arrays, axes: Axes) -> PyTree:
        """Members that differ only in their tangents are further directions of one call."""
        count = args[axes.index(0)].shape[0]
        shared, *primals, tangents = self.structure.unflatten(args)
        of_shared, *of_primals, of_tangents = self._mapped(axes)
        if _any((of_shared[:2], of_primals)) or count == 0:
            return self._with_more_samples(args, axes)
        shared = shared._replace(tangents=_merged(shared.tangents, of_shared.tangents, count, 0))
        found = self.apply(self.which, shared, *primals, _merged(tangents, of_tangents, count, 1))
        return _split(found, count, 1)


def _pushed(
    job: Job, shared: Shared, samples: Samples, record: PyTree, t_shared: Shared, t_samples: Samples
) -> Arrays:
    """The outputs' tangents in one direction. A tangent of None is zero."""
    structure: PyTree = jax.tree.structure(shared.params)
    leaves = structure.flatten_up_to(t_shared.params)
    of_params = {i: tangent[None] for i, tangent in enumerate(leaves) if tangent is not None}
    states = (
        jax.tree.map(jnp.zeros_like, state) if tangent is None else tangent
        for state, tangent in zip(samples[1:3], t_samples[1:3], strict=True)
    )
    own = jax.tree.map(lambda tangent: tangent[:, None], Samples(t_samples.xs, *states))
    which = Tangents(job, job.moving(shared.params, of_params, own.xs is not None))
    found = _Tangents.apply(which, shared._replace(tangents=of_params), samples, record, own)
    return [tangent[:, 0] for tangent in found]


def _any(flags: PyTree) -> bool:
    return any(jax.tree.leaves(flags))


def _merged(tree: PyTree, mapped: PyTree, count: int, axis: int) -> PyTree:
    """The members of a `vmap`, one after another along an axis of theirs."""

    def merged(leaf: Array, is_mapped: bool) -> Array:
        leaf = leaf if is_mapped else jnp.broadcast_to(leaf, (count, *leaf.shape))
        return jax.lax.collapse(jnp.moveaxis(leaf, 0, axis), axis, axis + 2)

    return jax.tree.map(merged, tree, mapped)


def _split(tree: PyTree, count: int, axis: int) -> PyTree:
    def split(leaf: Array) -> Array:
        shape = *leaf.shape[:axis], count, leaf.shape[axis] // count, *leaf.shape[axis + 1 :]
        return jnp.moveaxis(leaf.reshape(shape), axis, 0)

    return jax.tree.map(split, tree)
