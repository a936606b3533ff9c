"""One step of a sequence, with its mask and its reset."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells._jax.values import is_inexact
from jaxcells.cells.timed import known_valid
from jaxcells.core.calling import split_flags
from jaxcells.core.layer import Layer
from jaxcells.core.placement import select
from jaxcells.core.types import Params, PyTree, Shape, State


class Steps(NamedTuple):
    """What differs from step to step, with time as the leading axis."""

    x: PyTree
    keep: Array | None
    reset: Array | None
    context: dict[str, Array]

    def kept(self, ys: PyTree) -> PyTree:
        """The outputs, with zeros at dropped steps."""
        return ys if self.keep is None else select(self.keep, ys, jax.tree.map(jnp.zeros_like, ys))


def filler_like(cell: Layer, x: Array) -> Array:
    """What the cell is given at a dropped step, whose results are discarded."""
    return jnp.full_like(x, cell._description.filler if is_inexact(x) else 0)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sweep:
    """What all steps share."""

    cell: Any = dataclasses.field(metadata={"static": True})
    flags: tuple[tuple[str, bool | str], ...] = dataclasses.field(metadata={"static": True})
    params: Params
    initial: State  # where a reset leads
    context: dict[str, Any]
    outputs_state: bool = dataclasses.field(default=False, metadata={"static": True})

    @classmethod
    def of(cls, cell: Any, params: Params, initial: State, context: dict[str, Any]) -> "Sweep":
        """Set the flags and strings of `context` apart from its arrays."""
        flags, arrays = split_flags(context)
        return cls(cell, flags, params, initial, arrays)

    def axes(self, steps: Steps) -> Shape:
        """`(T, *batch)`."""
        return self.cell._description.input.axes(steps.x)

    def before(self, state: State, step: Steps) -> State:
        """The state that the cell is given."""
        return state if step.reset is None else select(step.reset, self.initial, state)

    def step(self, state: State, step: Steps) -> tuple[State, Array]:
        """The body of the scan: the state after `step`, and the output."""
        context = dict(self.flags) | self.context | step.context
        with known_valid(step.context.get("dt")):  # It is from the schedule.
            y, after = self.cell(self.params, self.before(state, step), step.x, **context)
        if step.keep is not None:
            after, y = select(step.keep, (after, y), (state, jax.tree.map(jnp.zeros_like, y)))
        return after, after if self.outputs_state else y
