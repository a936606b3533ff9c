"""The numeric factorisation of a sparse matrix, and solves with it; see `symbolic`."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcells.linalg.sparse.matrix import scatter_add, take
from jaxcells.linalg.sparse.symbolic import SMALL_FRONT, Plan

_PANEL = 32


class Factors(NamedTuple):
    """Of each front [[A, B], [C, 0]] of a level."""

    inverse: Array  # A⁻¹
    lower: Array  # −C A⁻¹
    upper: Array  # −A⁻¹ B


@functools.partial(jax.jit, static_argnums=0)
def factorise(plan: Plan, values: Array, shift: Array | None = None) -> list[Factors]:
    """The factors of the matrix with these entries, with its pivots as the plan has them.

    A `shift` is added to each equation's pivot, and better ones are then sought within each front.
    """
    storage = scatter_add(
        jnp.zeros_like(values, shape=plan.storage),
        np.append(plan.entries, plan.padding),
        jnp.pad(values, (0, len(plan.padding)), constant_values=1),
    )
    if shift is not None:
        storage = scatter_add(storage, plan.pivots, shift)
    factors = []
    for level in plan.levels:
        count, side = len(level.border), level.own + level.border.shape[1]
        fronts = storage[level.offset : level.offset + count * side**2].reshape(count, side, side)
        *parts, schur = _eliminated(fronts, level.own, shift is not None)
        factors.append(Factors(*parts))
        storage = scatter_add(storage, level.updates, schur)
    return factors


@functools.partial(jax.jit, static_argnums=(0, 3))
def substitute(plan: Plan, factors: list[Factors], b: Array, transposed: bool) -> Array:
    """The solution for `b`, by forward and back substitution."""
    into, out_of = (plan.columns, plan.rows) if transposed else (plan.rows, plan.columns)
    if transposed:
        factors = [Factors(inverse, upper, lower) for inverse, lower, upper in factors]
    times = functools.partial(jnp.einsum, "fji,fj->fi" if transposed else "fij,fj->fi")

    source = np.zeros(plan.length, np.int32)  # What the padding holds never reaches the rest.
    source[into] = np.arange(len(b))
    x, pieces = take(b, source), []
    for level, (_, lower, _) in zip(plan.levels, factors, strict=True):
        count = len(level.border)
        pieces.append(x[level.start : level.start + count * level.own].reshape(count, -1))
        x = scatter_add(x, level.border, times(lower, pieces[-1]))
    for level, (inverse, _, upper), piece in reversed(
        list(zip(plan.levels, factors, pieces, strict=True))
    ):
        known = take(x, np.minimum(level.border, plan.length - 1))
        own = times(inverse, piece) + times(upper, known)
        x = lax.dynamic_update_slice(x, own.ravel(), (level.start,))
    return take(x, out_of)


def _eliminated(fronts: Array, own: int, pivoting: bool) -> tuple[Array, ...]:
    """The `Factors` of the fronts, and their Schur complements."""
    if fronts.shape[1] <= SMALL_FRONT and not pivoting:
        swept = _sweep(fronts, own)
        inverse, upper = swept[:, :own, :own], swept[:, :own, own:]
        return inverse, -swept[:, own:, :own], upper, swept[:, own:, own:]
    a, b, c = fronts[:, :own, :own], fronts[:, :own, own:], fronts[:, own:, :own]
    inverse = _pivoted_inverse(a) if pivoting else _inverse(a)
    upper = -inverse @ b
    return inverse, -c @ inverse, upper, c @ upper


def _sweep(matrices: Array, count: int) -> Array:
    """[[A, B], [C, D]] ↦ [[A⁻¹, −A⁻¹ B], [C A⁻¹, D − C A⁻¹ B]], where A has `count` rows."""
    batch, side, _ = matrices.shape
    order = (1, 2, 0) if batch > side else (0, 1, 2)  # The longer axis goes last, to be vectorised.
    rows, columns = order.index(1), order.index(2)

    def exchange(k: Array, table: Array) -> Array:
        in_row, in_column = (
            lax.broadcasted_iota(k.dtype, table.shape, axis) == k for axis in (rows, columns)
        )
        row, column = (
            lax.dynamic_index_in_dim(table, k, axis, allow_negative_indices=False)
            for axis in (rows, columns)
        )
        scale = 1 / lax.dynamic_index_in_dim(row, k, columns, allow_negative_indices=False)
        product = jnp.where(in_row, 1, column) * jnp.where(in_column, scale, -row * scale)
        return jnp.where(in_row | in_column, 0, table) + product

    swept = lax.fori_loop(jnp.int32(0), count, exchange, matrices.transpose(order))
    return swept.transpose(np.argsort(order))


def _inverse(matrices: Array) -> Array:
    """By `_sweep`, a panel at a time, so that most of the work is in matrix products."""
    size = matrices.shape[1]
    panels = -(-size // _PANEL)
    width = -(-size // panels)
    if panels == 1:
        return _sweep(matrices, size)
    index, extra = np.arange(panels * width), (0, panels * width - size)
    padded = jnp.pad(matrices, ((0, 0), extra, extra))
    padded += jnp.diag(jnp.asarray(index >= size, padded.dtype))[None]

    def exchange(k: Array, table: Array) -> Array:
        row, column = (lax.dynamic_slice_in_dim(table, k * width, width, axis) for axis in (1, 2))
        pivot = _sweep(lax.dynamic_slice_in_dim(row, k * width, width, 2), width)
        row = lax.dynamic_update_slice_in_dim(-pivot @ row, pivot, k * width, 2)
        table = jnp.where((index // width == k)[None, None], 0, table) + column @ row
        return lax.dynamic_update_slice_in_dim(table, row, k * width, 1)

    return lax.fori_loop(0, panels, exchange, padded)[:, :size, :size]


def _pivoted_inverse(matrices: Array) -> Array:
    """Where no chain of entries leads from a row to a column, the result is exactly 0."""
    size, dtype = matrices.shape[1], matrices.dtype
    reach = ((matrices != 0) | np.eye(size, dtype=bool)[None]).astype(dtype)
    reach = lax.fori_loop(0, size.bit_length(), lambda _, r: jnp.minimum(r @ r, 1), reach)
    return jnp.where(reach > 0, jnp.linalg.inv(matrices), 0)
