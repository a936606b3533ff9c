"""A first derivative read from the probes, where each input has one of its own.

The probes are then the forward sensitivities, so no step is taken again, in either mode.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells._jax.arguments import replaced
from jaxcells._jax.slopes import times
from jaxcells.core.placement import is_complex, vary, varying_axes
from jaxcells.ode.autodiff.batching import Batch
from jaxcells.ode.autodiff.probe import OWN_PROBE_UP_TO
from jaxcells.ode.control.adaptive import Adaptive
from jaxcells.ode.driver import Driver
from jaxcells.ode.problem import Problem
from jaxcells.ode.saving import Segments
from jaxcells.ode.step import Values


def inputs_with_probes(driver: Driver, problem: Problem, perturbed: Problem) -> int:
    """How many entries `perturbed` flags, if the probes give their exact derivatives; else 0."""
    pairs = zip(*map(jax.tree.leaves, (problem, perturbed)), strict=True)
    inputs = [leaf for leaf, flag in pairs if flag]
    exact = (
        isinstance(driver.control, Adaptive)
        and not (isinstance(driver.saver, Segments) and driver.saver.from_start)
        and not any(jax.tree.leaves(perturbed.mass))
        and not any(map(is_complex, inputs))
        and "custom_vjp_call" not in driver.equation.rhs.primitives
    )
    count = sum(leaf.size for leaf in inputs)
    return count if exact and count <= OWN_PROBE_UP_TO else 0


def push(batch: Batch, leaves: Sequence[Array], found: Values, tangents: dict[int, Array]) -> Any:
    """The tangents of the values, whose sensitivities have the inputs' entries on the last axis."""

    def one(problem: Problem, found: Values) -> Values:
        given = jax.tree.leaves(problem)
        changes = vary([given[i].ravel() for i in tangents], varying_axes(found))
        amounts = jnp.unstack(jnp.concatenate(changes).astype(found.y.dtype))

        def total(slopes: Array) -> Array:
            pairs = zip(jnp.unstack(slopes, axis=-1), amounts, strict=True)
            terms = (times(slope, jnp.broadcast_to(amount, slope.shape)) for slope, amount in pairs)
            return functools.reduce(jnp.add, terms)

        return jax.tree.map(total, found)

    return batch.map(one, 0)(batch.structure.unflatten(replaced(leaves, tangents)), found)
