"""Starting some samples anew, between two calls."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcells._jax.failed import failed_unless
from jaxcells._jax.values import concrete_or_none
from jaxcells.core.calling import compiled
from jaxcells.core.checks import ZEROS_AND_ONES, as_booleans, checked_array, hint_for
from jaxcells.core.layer import Layer, filled_in
from jaxcells.core.placement import common_dtype, place, select
from jaxcells.core.stateful import check_state
from jaxcells.core.types import Params, State


def reset_state(cell: Layer, params: Params, state: State, where: Any) -> State:
    """The initial state for the samples in `where`, and `state` for the others.

    It does between two calls what `resets` does within a sequence. Nothing of a sample's old state
    gets through, NaN and derivatives included. An initial state that depends on the input cannot
    be made here: that raises, or under `jit` gives NaN.

    Args:
        cell: A cell, or any other layer.
        params: Its params, which hold a trained initial state.
        state: Its state; None for the initial state.
        where: `(*batch,)` booleans, or 0 and 1 as for `resets`: true for those that start anew.

    Example:
        >>> cell = jc.GRUCell(2, 4)
        >>> params, _ = jc.setup(jax.random.key(0), cell)
        >>> done = jnp.array([False, True, False])
        >>> print(jc.reset_state(cell, params, jnp.ones((3, 4)), done))
        [[1. 1. 1. 1.]
         [0. 0. 0. 0.]
         [1. 1. 1. 1.]]
    """
    if not isinstance(cell, Layer):
        raise TypeError(f"reset_state: expected a cell, got {cell!r}.{hint_for(cell)}")
    if where is None:
        raise TypeError("reset_state: expected where to be booleans, got None.")
    shape = jnp.shape(jnp.asarray(where))
    where = checked_array("reset_state", "where", where, ZEROS_AND_ONES, shape)
    where, ok = as_booleans("reset_state", "where", where)
    state, unknown = _reset(cell, params, state, where)
    if concrete_or_none(unknown):
        raise ValueError(
            f"reset_state: got {cell!r}, whose initial state depends on the input. Expected one "
            "that does not; select from cell.init_state(params, x) yourself, or use resets."
        )
    return failed_unless(ok, state, shared=params)


@compiled
def _reset(cell: Layer, params: Params, state: State, where: Any) -> tuple[State, Any]:
    initial = cell._description.start_without_input(params)
    state = filled_in(state, initial)
    check_state("reset_state", state, initial, where.shape, f"where of shape {where.shape}")

    def one(new: Any, old: Any) -> Any:
        dtype = common_dtype(new, old) if jnp.issubdtype(new.dtype, jnp.inexact) else new.dtype
        return select(where, *(place(jnp.asarray(a, dtype), new.shape, where) for a in (new, old)))

    pairs = zip(*map(jax.tree.leaves, (initial, cell.init_state(params))), strict=True)
    unknown = sum((jnp.sum(jnp.isnan(a) & ~jnp.isnan(b)) for a, b in pairs), np.int32(0))
    return jax.tree.map(one, initial, state), unknown
