"""A cell or a field as a function of real vectors, which is how every analysis sees it."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells.continuous.field import Field
from jaxcells.core.calling import compiled
from jaxcells.core.layer import Layer
from jaxcells.core.mapping import over_axes
from jaxcells.core.placement import common_dtype, is_inexact, real_dtype, widened
from jaxcells.core.stateful import input_for
from jaxcells.core.types import Params, State
from jaxcells.layers.checks import check_cell
from jaxcells.linalg.ravel import Layout

System: TypeAlias = Layer | Field


def check_system(owner: str, cell: Any) -> None:
    """Require a cell or a field."""
    if not isinstance(cell, Layer | Field):
        raise TypeError(f"{owner}: expected a cell or a field, got {cell!r}.")
    if isinstance(cell, Layer):
        check_cell(owner, cell)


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
    x = input_for(cell, params, _filled(state, jax.eval_shape(cell.init_state, params)), x)
    state = cell._start(params, state, x, **context)
    if not any(map(is_inexact, jax.tree.leaves(state))):
        raise TypeError(f"Expected a cell or a field with a floating state, got {cell!r}.")
    return state, x


def at_least_float32(params: Params, x: Array) -> Array:
    """`x` in a dtype that makes a call run in float32 or wider."""
    return jnp.asarray(x, widened(common_dtype(params, x)))


def _filled(state: State, initial: State) -> State:
    """A chain's state, with the parts that were left as None taken from `initial`."""
    if isinstance(state, dict) and isinstance(initial, dict):
        return {name: _filled(state.get(name), part) for name, part in initial.items()}
    return initial if state is None else state


class Coordinates:
    """States like `state`, which has `rank` batch axes, as real vectors `(*batch, size)`.

    Integer leaves, such as a step counter, have no coordinates and keep their values in `state`.
    """

    def __init__(self, state: State, rank: int) -> None:
        moving = _moving(state)
        self.state, self.rank = state, rank
        self.layout = Layout.of([jax.ShapeDtypeStruct(v.shape[rank:], v.dtype) for v in moving])
        self.size = self.layout.size
        self.dtype = widened(real_dtype(common_dtype(moving)))

    def vector(self, state: State) -> Array:
        """The coordinates of a state."""
        return over_axes(lambda one: self.layout.ravel(one, self.dtype), self.rank)(_moving(state))

    def at(self, vector: Array) -> State:
        """The state with these coordinates."""
        parts = iter(self.layout.unravel(vector))
        return jax.tree.map(
            lambda like: next(parts).astype(like.dtype) if is_inexact(like) else like, self.state
        )

    def push(self, function: Callable[[State], State], frame: Array) -> tuple[State, Array]:
        """`function(state)`, and its Jacobian times `frame`, which is `(*batch, size, k)`.

        Samples do not mix, so one forward-mode product moves a column of every sample.
        """

        def flat(vector: Array) -> tuple[Array, State]:
            result = function(self.at(vector))
            return self.vector(result), result

        def product(column: Array) -> tuple[State, Array]:
            _, moved, result = jax.jvp(flat, (self.vector(self.state),), (column,), has_aux=True)
            return result, moved

        results, moved = jax.vmap(product, in_axes=-1, out_axes=(0, -1))(frame)
        return jax.tree.map(lambda leaf: leaf[0], results), moved


def _moving(state: State) -> list[Array]:
    return [leaf for leaf in jax.tree.leaves(state) if is_inexact(leaf)]
