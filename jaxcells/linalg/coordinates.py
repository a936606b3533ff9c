"""A batch of states as real vectors."""

from collections.abc import Callable

import jax
from jax import Array

from jaxcells._jax.values import is_inexact
from jaxcells.core.mapping import over_axes
from jaxcells.core.placement import common_dtype, real_dtype, widened
from jaxcells.core.types import State
from jaxcells.linalg.ravel import Layout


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
