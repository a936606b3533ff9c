"""Factoring a square matrix once, to solve with it several times."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import lu_factor, lu_solve

from jaxcells.core.memory import check_fits
from jaxcells.core.placement import vary, varying_axes
from jaxcells.core.types import DType
from jaxcells.linalg.sparse.direct import sparse_solver
from jaxcells.linalg.sparse.matrix import SparseMatrix
from jaxcells.linalg.sparse.symbolic import plan_for

Solver: TypeAlias = Callable[[Array], Array]
Matrix: TypeAlias = Array | SparseMatrix

# Up to this size the time goes into launching operations, not into arithmetic, so one inverse and
# plain products beat triangular solves.
INVERT_UP_TO = 24


def factor(
    matrix: Any, zeros: Array | None = None, limit: Any = None, product: Solver | None = None
) -> Solver:
    """Return `b ↦ matrix⁻¹ b`. Derivatives of any order reuse the one factorisation.

    Of the unknowns marked in `zeros`, those that depend only on each other come out as exactly 0
    if their entries of `b` are. Pivoting would otherwise leave rounding errors in them, and in an
    ODE those can grow: a species that is extinct would come back.

    A sparse matrix is taken to be that of a step, which tends to `limit` (default: the identity) as
    the step shrinks. Its pivots are chosen to suit that. `product` is `x ↦ matrix @ x`, if that is
    cheaper to differentiate than the entries are.
    """
    frozen, limit = lax.stop_gradient((matrix, limit))
    if not isinstance(matrix, SparseMatrix):
        solve = _dense_solver(frozen, zeros)
    elif plan := plan_for(matrix.pattern, limit and limit.pattern):
        solve = sparse_solver(plan, frozen, limit)
    else:
        check_dense_fits(len(matrix), matrix.dtype, "No ordering of jac_sparsity keeps it sparse.")
        solve = _dense_solver(frozen.dense(), zeros)
    return lambda b: lax.custom_linear_solve(
        product or (lambda x: matrix @ x),
        b,
        lambda _, r: solve(r, False),
        lambda _, r: solve(r, True),
    )


def identity_like(matrix: Any) -> Any:
    """The identity, stored as `matrix` is."""
    if isinstance(matrix, SparseMatrix):
        return SparseMatrix.diagonal(jnp.ones(len(matrix), matrix.dtype))
    return jnp.eye(len(matrix), dtype=matrix.dtype)


def as_dense(matrix: Matrix) -> Array:
    """The matrix as an array."""
    return matrix.dense() if isinstance(matrix, SparseMatrix) else matrix


def check_dense_fits(size: int, dtype: DType, advice: str) -> None:
    """Require room to factor a dense matrix of this size."""
    advice += " Make y0 smaller or, if the problem is not stiff, solve with method=Tsit5()."
    check_fits(jax.ShapeDtypeStruct((size, size), dtype), f"the Jacobian of {size} states", advice)


def _dense_solver(matrix: Array, zeros: Array | None) -> Callable[[Array, bool], Array]:
    weights = jnp.ones_like(matrix, shape=len(matrix))
    if zeros is not None:
        # With this weight their rows are the pivots of their own columns, and they have no others.
        weight = 2.0 ** (jnp.finfo(matrix.dtype).maxexp // 4)
        weights = jnp.where(_closed(matrix, zeros), weight, weights)
    scaled = matrix * weights[:, None]
    if len(matrix) <= INVERT_UP_TO:
        inverse = lax.platform_dependent(scaled, cpu=gauss_jordan, default=jnp.linalg.inv)
        inverse = inverse * weights[None]

        def solve(b: Array, transposed: bool) -> Array:
            return b @ inverse if transposed else inverse @ b
    else:
        lu = lu_factor(scaled)

        def solve(b: Array, transposed: bool) -> Array:
            return weights * lu_solve(lu, b, trans=1) if transposed else lu_solve(lu, weights * b)

    return solve


def _closed(matrix: Array, marked: Array) -> Array:
    """The largest part of the marked rows that has no entry outside its own columns."""

    def shrink(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        open_rows = carry[0] & ((matrix != 0) & ~carry[0][None]).any(1)
        return carry[0] & ~open_rows, open_rows.any()

    marked = vary(marked, varying_axes(matrix))
    return lax.while_loop(lambda carry: carry[1], shrink, (marked, marked.any()))[0]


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
