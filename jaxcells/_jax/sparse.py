"""The product of a constant sparse matrix and a vector, as a primitive.

A gather transposes to a scatter, which cannot join a single CPU kernel. A dense product would
spread one entry's NaN or infinity to all.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import PartitionSpec as P

Row: TypeAlias = tuple[tuple[float, int], ...]

_PADDING = 64  # So many idle terms cost about as much as a further block.
# Rows of uneven length run faster as scalar code, which is slow to compile past so many terms.
_MOST_WRITTEN_OUT = 256


@dataclasses.dataclass(frozen=True, repr=False)
class Sparse:
    """Each row lists (coefficient, column) in the order in which its terms are added."""

    rows: tuple[Row, ...]
    columns: int

    def times(self, *parts: Array) -> Array:
        """The product with the concatenation of `parts`."""
        if len(parts) == 1 and self.rows == tuple(((1, i),) for i in range(self.columns)):
            return parts[0]
        return _product.bind(*parts, matrix=self)

    @functools.cached_property
    def transposed(self) -> "Sparse":
        """The transpose."""
        rows: list[list[tuple[float, int]]] = [[] for _ in range(self.columns)]
        for i, row in enumerate(self.rows):
            for coefficient, column in row:
                rows[column].append((coefficient, i))
        return Sparse(tuple(map(tuple, rows)), len(self.rows))

    def __repr__(self) -> str:
        return f"Sparse({len(self.rows)}, {self.columns})"


def _multiply(*parts: Array, matrix: Sparse) -> Array:
    """Along the first axis."""
    x, blocks = lax.concatenate(parts, 0), _blocks(matrix.rows)
    if len(blocks) == 1:
        return _padded(x, matrix.rows)
    if x.ndim == 1 and sum(map(len, matrix.rows)) <= _MOST_WRITTEN_OUT:
        return _written_out(x, matrix.rows)
    results = [_padded(x, [matrix.rows[i] for i in block]) for block in blocks]
    return _take(lax.concatenate(results, 0), np.argsort(np.concatenate(blocks)))


def _written_out(x: Array, rows: Sequence[Row]) -> Array:
    entries, zero = lax.split(x, [1] * len(x)), jnp.zeros_like(x, shape=1)

    def total(row: Row) -> Array:
        terms = [
            entries[i] if c == 1 else -entries[i] if c == -1 else c * entries[i] for c, i in row
        ]
        return functools.reduce(lax.add, terms or [zero])

    return lax.concatenate(list(map(total, rows)), 0)


def _blocks(rows: Sequence[Row]) -> list[list[int]]:
    """The numbers of the rows, in sets that need little padding to have one length."""
    blocks, padding = list[list[int]](), 0
    for i in sorted(range(len(rows)), key=lambda i: -len(rows[i])):
        if blocks and (padding := padding + len(rows[blocks[-1][0]]) - len(rows[i])) <= _PADDING:
            blocks[-1].append(i)
        else:
            blocks, padding = [*blocks, [i]], 0
    return list(map(sorted, blocks))


def _take(x: Array, indices: np.ndarray) -> Array:
    numbers = lax.GatherDimensionNumbers(tuple(range(1, x.ndim)), (0,), (0,))
    column = indices.astype(np.int32).reshape(-1, 1)
    return lax.gather(x, column, numbers, (1, *x.shape[1:]), mode="promise_in_bounds")


def _padded(x: Array, rows: Sequence[Row]) -> Array:
    shape = max(1, *map(len, rows)), len(rows)
    columns, weights = np.zeros(shape, np.int32), np.zeros(shape, x.dtype)
    used = np.zeros(shape, bool)
    for i, row in enumerate(rows):
        for j, (coefficient, column) in enumerate(row):
            columns[j, i], weights[j, i], used[j, i] = column, coefficient, True
    terms = _take(x, columns)
    if (weights != used).any():
        terms = terms * lax.broadcast_in_dim(weights.ravel(), terms.shape, (0,))
    if not used.all():
        mask = lax.broadcast_in_dim(used.ravel(), terms.shape, (0,))
        terms = lax.select(mask, terms, jnp.zeros_like(terms))
    return functools.reduce(lax.add, lax.split(terms, [len(rows)] * shape[0]))


def _type(x: Any, *others: Any, matrix: Sparse) -> Any:
    sharding = x.sharding.update(spec=P(None, *x.sharding.spec[1:]))
    return x.update(shape=(len(matrix.rows), *x.shape[1:]), sharding=sharding, weak_type=False)


def _jvp(parts: Sequence[Array], tangents: Any, *, matrix: Sparse) -> tuple[Array, Array]:
    tangents = map(ad.instantiate_zeros, tangents)
    return _product.bind(*parts, matrix=matrix), _product.bind(*tangents, matrix=matrix)


def _transpose(cotangent: Any, *parts: Any, matrix: Sparse) -> list[Array | None]:
    whole = _product.bind(ad.instantiate_zeros(cotangent), matrix=matrix.transposed)
    sizes = [(part.aval if ad.is_undefined_primal(part) else part).shape[0] for part in parts]
    pairs = zip(parts, lax.split(whole, sizes), strict=True)
    return [piece if ad.is_undefined_primal(part) else None for part, piece in pairs]


def _batched(axis: Any, parts: Sequence[Array], dims: Any, *, matrix: Sparse) -> tuple[Array, Any]:
    """The batch goes last, so that what is gathered is contiguous."""
    if all(dim is None for dim in dims):
        return _product.bind(*parts, matrix=matrix), None
    parts = [
        jnp.broadcast_to(x[..., None], (*x.shape, axis.size))
        if d is None
        else jnp.moveaxis(x, d, -1)
        for x, d in zip(parts, dims, strict=True)
    ]
    return _product.bind(*parts, matrix=matrix), parts[0].ndim - 1


_product = Primitive("jaxcells_sparse")
_product.def_impl(jax.jit(_multiply, static_argnames="matrix"))
_product.def_abstract_eval(_type)
mlir.register_lowering(_product, mlir.lower_fun(_multiply, multiple_results=False))
ad.primitive_jvps[_product] = _jvp
ad.primitive_transposes[_product] = _transpose
batching.fancy_primitive_batchers[_product] = _batched
