"""Factoring a square matrix once, to solve with it several times."""

import functools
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
from jaxcells.linalg.sparse.matrix import SparseMatrix, take
from jaxcells.linalg.sparse.symbolic import plan_for

Solver: TypeAlias = Callable[[Array], Array]
Matrix: TypeAlias = Array | SparseMatrix

# Up to this size the time goes into launching operations, not into arithmetic, so one inverse and
# plain products beat triangular solves.
INVERT_UP_TO = 24
# LLVM leaves a shorter row in scalar code, so a row of at least half this length is padded to it.
_VECTORISED = 32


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
    """The inverse, with partial pivoting, in operations that XLA can compile into one kernel.

    Step k solves the pivot's equation for unknown k, and the column of that unknown then stands
    for the right side of that equation. So no identity is carried along, and no rows are swapped.
    """
    size = len(matrix)
    width = max(size, _VECTORISED) if 2 * size >= _VECTORISED else size
    at = functools.partial(lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)
    put = functools.partial(lax.dynamic_update_index_in_dim, axis=0, allow_negative_indices=False)
    index = lax.iota(jnp.int32, width)

    def pivot(k: Array, table: Array, turns: Array) -> tuple[Array, Array, Array]:
        column = at(table, k, 1)
        p = lax.argmax(jnp.where(turns < 0, lax.abs(column), -1), 0, jnp.int32)
        return p, column, jnp.where(index == k, 1, at(table, p)) / at(column, p)

    # The pivot is carried in, or XLA would compute its row again for every entry.
    def exchange(k: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        table, turns, pivots, p, column, row = carry
        table = put(
            table * (index != k).astype(row.dtype)[None] - column[:, None] * row[None], row, p
        )
        turns = put(turns, k, p)
        return table, turns, put(pivots, p, k), *pivot(lax.min(k + 1, last), table, turns)

    table, first, last = (
        jnp.pad(matrix, ((0, 0), (0, width - size))),
        jnp.int32(0),
        jnp.int32(size - 1),
    )
    none = jnp.full_like(matrix, -1, jnp.int32, shape=size)
    start = table, none, none, *pivot(first, table, none)
    table, turns, pivots, *_ = lax.fori_loop(first, jnp.int32(size), exchange, start)
    return take(table.ravel(), pivots[:, None] * width + turns[None])
