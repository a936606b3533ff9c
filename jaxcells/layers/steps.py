"""One step of a sequence, with its mask and its reset."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells.core.placement import select
from jaxcells.core.types import Params, State


class Steps(NamedTuple):
    """What differs from step to step, with time as the leading axis."""

    x: Array
    keep: Array | None
    reset: Array | None
    context: dict[str, Array]


class Sweep(NamedTuple):
    """What all steps share."""

    cell: Any
    params: Params
    initial: State  # where a reset leads
    context: dict[str, Any]

    def step(self, state: State, step: Steps) -> tuple[State, Array]:
        """The body of the scan: the state after `step`, and the output."""
        before = state if step.reset is None else select(step.reset, self.initial, state)
        y, after = self.cell(self.params, before, step.x, **self.context, **step.context)
        if step.keep is None:
            return after, y
        return select(step.keep, (after, y), (state, jax.tree.map(jnp.zeros_like, y)))
