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

from jaxcells._jax import kernel

Row: TypeAlias = tuple[tuple[float, int], ...]

# Written out as scalar code, a term runs faster than if it is gathered, but compiles slower.
_WRITTEN_COST = 4  # in gathered terms
_MOST_WRITTEN = 256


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
    """Along the first axis. Short rows are padded to one length, and long ones written out."""
    x, rows = lax.concatenate(parts, 0), matrix.rows
    lengths = np.array(list(map(len, rows)))

    def cost(width: int) -> int:
        return width * len(rows) + _WRITTEN_COST * int(lengths[lengths > width].sum())

    width = min({1, *map(len, rows)} - {0}, key=cost)
    long = np.flatnonzero(lengths > width).tolist()
    # Newer JAX would no longer find the loop around this small enough for one kernel.
    if long and x.ndim == 1 and lengths.sum() <= _MOST_WRITTEN and kernel.can_mark():
        return lax.concatenate([_written_out(x, row) for row in rows], 0)
    if (lengths != width).any():
        x = lax.concatenate([*parts, jnp.zeros_like(x[:1])], 0)
    padding = ((1, len(x) - 1),) * width
    result = _gathered(x, [padding if len(r) > width else (r + padding)[:width] for r in rows])
    for i in long:
        result = lax.dynamic_update_slice_in_dim(result, _written_out(x, rows[i]), i, 0)
    return result


def _written_out(x: Array, row: Row) -> Array:
    entries = ((c, lax.slice_in_dim(x, i, i + 1)) for c, i in row)
    terms = [entry if c == 1 else -entry if c == -1 else c * entry for c, entry in entries]
    return functools.reduce(lax.add, terms or [jnp.zeros_like(x[:1])])


def _gathered(x: Array, rows: Sequence[Row]) -> Array:
    """The product with rows of one length."""
    weights, columns = np.array(rows).T.reshape(2, -1)
    numbers = lax.GatherDimensionNumbers(tuple(range(1, x.ndim)), (0,), (0,))
    indices = columns.astype(np.int32)[:, None]
    terms = lax.gather(x, indices, numbers, (1, *x.shape[1:]), mode="promise_in_bounds")
    if (weights != 1).any():
        terms *= lax.broadcast_in_dim(weights.astype(x.dtype), terms.shape, (0,))
    return functools.reduce(lax.add, lax.split(terms, [len(rows)] * len(rows[0])))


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
