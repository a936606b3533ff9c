"""A solve as one differentiable operation.

Undifferentiated, it runs the stepper and nothing else. Differentiated, it also records a tape of
the accepted steps, and the derivative is that of taking those steps again (see `replay`). Rejected
steps and the choice of step sizes are no part of it.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells._jax.arguments import replaced
from jaxcells._jax.operation import Arrays, Axes, Operation, Tangents
from jaxcells.core.types import PyTree
from jaxcells.ode.autodiff.batching import Batch
from jaxcells.ode.autodiff.replay import Replay
from jaxcells.ode.problem import Problem, Stepper, Values
from jaxcells.ode.status import Report


def integrate(stepper: Stepper, problem: Problem) -> tuple[Values, Report]:
    """`stepper.solve(problem)`, with every derivative."""
    leaves, structure = jax.tree.flatten(problem)
    return _Integrate(stepper, Batch(structure))(*leaves)[:2]


@dataclasses.dataclass(frozen=True, repr=False)
class _Integrate(Operation):
    stepper: Stepper
    batch: Batch
    perturbed: tuple[bool, ...] | None = None  # the leaves that a tape is recorded for

    def run(self, *leaves: Array) -> PyTree:
        perturbed = self.batch.structure.unflatten(self.perturbed) if self.perturbed else None
        solve = self.batch.map(lambda problem: self.stepper.solve(problem, perturbed))
        return solve(self.batch.structure.unflatten(leaves))

    def on_one_cpu(self, *leaves: Any) -> Callable[..., Arrays] | None:
        size = self.batch.structure.unflatten(leaves).y0.shape[-1]
        if not self.batch.levels or not self.stepper.sequential_vmap(size):
            return None
        *inner, outer = self.batch.levels
        member = dataclasses.replace(self, batch=Batch(self.batch.structure, tuple(inner)))

        def sequential(*leaves: Array) -> Arrays:
            def one(own: dict[int, Array]) -> Arrays:
                return jax.tree.leaves(member(*replaced(leaves, own)))

            own = {i: leaves[i] for i, axis in enumerate(outer) if axis == 0}
            return jax.lax.map(one, own)

        return sequential

    def jvp(self, primals: Arrays, tangents: Tangents) -> tuple[PyTree, Arrays]:
        perturbed = {i: tangent for i, tangent in enumerate(tangents) if tangent is not None}
        # A higher derivative keeps the steps that were chosen for the first.
        flags = self.perturbed or tuple(tangent is not None for tangent in tangents)
        values, report, tape = dataclasses.replace(self, perturbed=flags)(*primals)
        saved = None if values.saved is None else values.saved.shape[-2:]
        replay = Replay(self.stepper, self.batch, tuple(perturbed), saved)
        changes = replay.tangent(primals, tape, list(perturbed.values()))
        return (values, report, self.perturbed and tape), changes

    def vmap(self, args: Arrays, axes: Axes) -> PyTree:
        # What differs between inner members is spread over the outer ones too, so that a failed
        # member can always borrow it.
        model = next(arg for arg, axis in zip(args, axes, strict=True) if axis == 0)
        spread = [
            axis is None and any(level[i] == 0 for level in self.batch.levels)
            for i, axis in enumerate(axes)
        ]
        args = [
            jax.vmap(lambda _, arg=arg: jnp.asarray(arg))(model) if flag else arg
            for arg, flag in zip(args, spread, strict=True)
        ]
        level = tuple(0 if flag else axis for axis, flag in zip(axes, spread, strict=True))
        batch = Batch(self.batch.structure, (*self.batch.levels, level))
        return dataclasses.replace(self, batch=batch)(*args)
