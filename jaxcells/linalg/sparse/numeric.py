"""The numeric factorisation of a sparse matrix, and solves with it; see `symbolic`."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcells.linalg.sparse.matrix import scatter_add, take
from jaxcells.linalg.sparse.symbolic import Level, Plan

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
        fronts, storage = _split_off(storage, level.shape(level.side, level.side))
        *parts, schur = _eliminated(level, fronts, shift is not None)
        factors.append(Factors(*parts))
        if storage.size:
            storage = scatter_add(storage, level.updates, schur)
    return factors


@functools.partial(jax.jit, static_argnums=(0, 3))
def substitute(plan: Plan, factors: list[Factors], b: Array, transposed: bool) -> Array:
    """The solution for `b`, by forward and back substitution."""
    into, out_of = (plan.columns, plan.rows) if transposed else (plan.rows, plan.columns)
    if transposed:
        factors = [Factors(inverse, upper, lower) for inverse, lower, upper in factors]

    def times(level: Level, matrices: Array, vectors: Array) -> Array:
        if not level.interleaved:
            return jnp.einsum("fji,fj->fi" if transposed else "fij,fj->fi", matrices, vectors)
        # Written out, since XLA neither fuses nor vectorises a sum over so short an axis.
        pairs = zip(jnp.unstack(matrices, axis=1 - transposed), jnp.unstack(vectors), strict=True)
        return sum((column * entry[None] for column, entry in pairs), jnp.zeros((), b.dtype))

    # Scatters throughout: XLA would fuse all that feeds a gather into it, and not vectorise that.
    rest, pieces = scatter_add(jnp.zeros_like(b, shape=plan.length), into, b), []
    for level, (_, lower, _) in zip(plan.levels, factors, strict=True):
        piece, rest = _split_off(rest, level.shape(level.own))
        pieces.append(piece)
        if level.border.size:
            rest = scatter_add(rest, level.border, times(level, lower, piece))

    places = np.full(plan.length + 1, len(b), np.int32)  # in the result
    places[out_of] = np.arange(len(b))
    x = jnp.zeros_like(b)
    for level, (inverse, _, upper) in zip(plan.levels[::-1], factors[::-1], strict=True):
        own = times(level, inverse, pieces.pop())
        here, later = np.split(places[level.start :], [own.size])
        if level.border.size:
            own += times(level, upper, take(x, np.minimum(later[level.border], len(b) - 1)))
        x = scatter_add(x, here, own.ravel())
    return x


def _split_off(vector: Array, shape: tuple[int, ...]) -> tuple[Array, Array]:
    first, rest = jnp.split(vector, [math.prod(shape)])
    return first.reshape(shape), rest


def _eliminated(level: Level, fronts: Array, pivoting: bool) -> tuple[Array, ...]:
    """The `Factors` of the fronts, and their Schur complements."""
    own = level.own
    if level.interleaved and pivoting:
        parts = _eliminated(level._replace(fronts=1), jnp.moveaxis(fronts, 2, 0), pivoting)
        return tuple(jnp.moveaxis(part, 0, 2) for part in parts)
    if level.interleaved:
        swept = _sweep(fronts, own, rows=0)
        return swept[:own, :own], -swept[own:, :own], swept[:own, own:], swept[own:, own:]
    a, b, c = fronts[:, :own, :own], fronts[:, :own, own:], fronts[:, own:, :own]
    inverse = _pivoted_inverse(a) if pivoting else _inverse(a)
    upper = -inverse @ b
    return inverse, -c @ inverse, upper, c @ upper


def _sweep(matrices: Array, count: int, rows: int = 1) -> Array:
    """[[A, B], [C, D]] ↦ [[A⁻¹, −A⁻¹ B], [C A⁻¹, D − C A⁻¹ B]], where A has `count` rows.

    The matrices lie along the axis `rows` and the next.
    """
    axes = rows, rows + 1

    def exchange(k: Array, table: Array) -> Array:
        at = functools.partial(lax.dynamic_index_in_dim, index=k, allow_negative_indices=False)
        in_row, in_column = (lax.broadcasted_iota(k.dtype, table.shape, a) == k for a in axes)
        row, column = (at(table, axis=axis) for axis in axes)
        scale = 1 / at(row, axis=rows + 1)
        product = jnp.where(in_row, 1, column) * jnp.where(in_column, scale, -row * scale)
        return jnp.where(in_row | in_column, 0, table) + product

    return lax.fori_loop(0, count, exchange, matrices)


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
