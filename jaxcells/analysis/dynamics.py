"""A cell or a field as a function of real vectors, which is how every analysis sees it."""

from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells._jax.values import is_inexact
from jaxcells.continuous.field import Field
from jaxcells.core.calling import compiled
from jaxcells.core.layer import Layer, filled_in
from jaxcells.core.placement import common_dtype, widened
from jaxcells.core.stateful import input_for
from jaxcells.core.types import Params, PyTree, State
from jaxcells.layers.checks import check_cell, check_offline

System: TypeAlias = Layer | Field


def check_system(owner: str, cell: Any) -> None:
    """Require a cell or a field."""
    if not isinstance(cell, Layer | Field):
        raise TypeError(f"{owner}: expected a cell or a field, got {cell!r}.")
    if isinstance(cell, Layer):
        check_cell(owner, cell)
        check_offline(owner, cell, "Give the cell inside it, and state.inner.")


def evaluate(cell: System, params: Params, state: State, x: Array, **context: Any) -> State:
    """The new state of a cell, or the derivative of a field."""
    if isinstance(cell, Field):
        return cell.derivative(params, state, x, **context)
    return cell(params, state, x, **context)[1]


@compiled
def start(
    cell: System, params: Params, state: State, x: Array, **context: Any
) -> tuple[State, Array]:
    """The checked, concrete state and the input, with the same batch axes."""
    x = input_for(cell, params, filled_in(state, jax.eval_shape(cell.init_state, params)), x)
    state = cell._description.start(params, state, x, **context)
    if not any(map(is_inexact, jax.tree.leaves(state))):
        raise TypeError(f"Expected a cell or a field with a floating state, got {cell!r}.")
    return state, x


def rank_of(cell: System, x: PyTree) -> int:
    """The number of axes before those of one input."""
    return len(cell._description.input.axes(x))


def at_least_float32(cell: System, params: Params, x: PyTree) -> PyTree:
    """`x` in a dtype that makes a call run in float32 or wider."""
    x = jax.tree.map(jnp.asarray, x)
    return cell._description.input.converted(x, widened(common_dtype(params, x)))
