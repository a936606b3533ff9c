"""The Jacobian of a cell or a field with respect to its state."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells.analysis.dynamics import System, check_system, evaluate, rank_of, start
from jaxcells.continuous.field import Field
from jaxcells.core.calling import checked_context, compiled
from jaxcells.core.cell import Cell
from jaxcells.core.placement import common_dtype, place, real_dtype
from jaxcells.core.types import Params, State
from jaxcells.linalg.coordinates import Coordinates


def state_jacobian(cell: System, params: Params, state: State, x: Array, **context: Any) -> Array:
    """∂(new state)/∂(state) of each sample; for a field, ∂(derivative)/∂(state).

    It uses the cell's closed form where there is one, and forward mode otherwise.

    Args:
        cell: A cell, a chain of cells or a field.
        params: Its params.
        state: Where to differentiate; None for the initial state.
        x: The input, `(*batch, input_size)`. A single input also serves a batch of states.
        **context: The keywords of a call, such as `dt`.

    Returns:
        Real matrices `(*batch, N, N)`. Both axes are in `ravel_pytree` order, with a complex state
        as all real parts, then the imaginary parts. Integer parts of the state are left out.

    Example:
        >>> cell = jc.RNNCell(2, 4, use_bias=False)
        >>> params, h = jc.setup(jax.random.key(0), cell)
        >>> jacobian = jc.state_jacobian(cell, params, h, jnp.zeros(2))
        >>> np.allclose(jacobian, params["weight_hh"])  # At 0, tanh has the slope 1.
        True
    """
    check_system("state_jacobian", cell)
    cell._description.input.checked_axes("state_jacobian", x)
    return _state_jacobian(cell, params, state, x, **checked_context(cell, context))


@compiled
def _state_jacobian(cell: System, params: Params, state: State, x: Array, **context: Any) -> Array:
    state, x = start(cell, params, state, x, **context)
    matrix = _closed_form(cell, params, state, x)
    if matrix is None:
        coordinates = Coordinates(state, rank_of(cell, x))
        identity = jnp.eye(coordinates.size, dtype=coordinates.dtype)
        frame = place(identity, identity.shape, coordinates.vector(state)[..., 0])
        _, matrix = coordinates.push(lambda s: evaluate(cell, params, s, x, **context), frame)
    return matrix.astype(real_dtype(common_dtype(jax.tree.leaves(state))))


def _closed_form(cell: System, params: Params, state: State, x: Array) -> Array | None:
    # A closed form is given no context, so it cannot speak for a cell that takes one.
    if not isinstance(cell, Cell | Field) or cell._description.keywords:
        return None

    def one(params: Params, state: State, x: Array) -> Array | None:
        jacobian = cell._jacobian(params, state, x)
        return None if jacobian is None else jacobian.matrix()

    return cell._each_sample(one, *cell._prepare(params, state, x), {})
