"""Factoring a square matrix once, to solve with it several times."""

from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import lu_factor, lu_solve

Solver: TypeAlias = Callable[[Array], Array]

# Up to this size the time goes into launching operations, not into arithmetic, so one inverse and
# plain products beat triangular solves.
INVERT_UP_TO = 24


def factor(matrix: Array) -> Solver:
    """Return `b ↦ matrix⁻¹ b`. Derivatives of any order reuse the one factorisation."""
    frozen = lax.stop_gradient(matrix)
    if len(matrix) <= INVERT_UP_TO:
        inverse = lax.platform_dependent(frozen, cpu=gauss_jordan, default=jnp.linalg.inv)

        def solve(b: Array, transposed: bool) -> Array:
            return b @ inverse if transposed else inverse @ b
    else:
        lu = lu_factor(frozen)

        def solve(b: Array, transposed: bool) -> Array:
            return lu_solve(lu, b, trans=int(transposed))

    return lambda b: lax.custom_linear_solve(
        lambda x: matrix @ x, b, lambda _, r: solve(r, False), lambda _, r: solve(r, True)
    )


def gauss_jordan(matrix: Array) -> Array:
    """The inverse, with partial pivoting, in operations that XLA can compile into one kernel."""
    size = len(matrix)
    index = jnp.arange(size)

    def eliminate(k: Array, table: Array) -> Array:
        column = lax.dynamic_index_in_dim(table, k, 1, keepdims=False)
        p = jnp.argmax(jnp.where(index >= k, jnp.abs(column), -1))
        pivot_row = lax.dynamic_index_in_dim(table, p, 0) / column[p]
        swapped = jnp.where((index == p)[:, None], lax.dynamic_index_in_dim(table, k, 0), table)
        multipliers = jnp.where(index == p, column[k], column)[:, None]
        return jnp.where((index == k)[:, None], pivot_row, swapped - multipliers * pivot_row)

    table = jnp.concatenate([matrix, jnp.eye(size, dtype=matrix.dtype)], 1)
    return jax.lax.fori_loop(0, size, eliminate, table)[:, size:]
