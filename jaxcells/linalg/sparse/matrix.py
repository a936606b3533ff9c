"""A sparse matrix, with as much of an array's arithmetic as the solvers use."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array

from jaxcells.core.types import DType
from jaxcells.linalg.sparse.pattern import Pattern


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class SparseMatrix:
    """A fixed pattern, and a value for each of its entries."""

    pattern: Pattern = dataclasses.field(metadata={"static": True})
    values: Array

    @classmethod
    def of(cls, matrix: Any) -> "SparseMatrix":
        """The non-zero entries of a NumPy or SciPy matrix."""
        entries = scipy.sparse.csr_array(matrix, copy=True)
        entries.sum_duplicates()
        entries.eliminate_zeros()
        return cls(Pattern(entries.shape, *entries.nonzero()), jnp.asarray(entries.data))

    @classmethod
    def diagonal(cls, values: Array) -> "SparseMatrix":
        """The matrix with this diagonal."""
        return cls(Pattern.diagonal(len(values)), values)

    @property
    def dtype(self) -> DType:
        """The dtype of the values."""
        return self.values.dtype

    @property
    def T(self) -> "SparseMatrix":
        """The transpose."""
        pattern = self.pattern
        flipped = Pattern(pattern.shape[::-1], pattern.columns, pattern.rows)
        return SparseMatrix(flipped, take(self.values, pattern.find(flipped.columns, flipped.rows)))

    def astype(self, dtype: DType) -> "SparseMatrix":
        """The matrix in another dtype."""
        return SparseMatrix(self.pattern, self.values.astype(dtype))

    def dense(self) -> Array:
        """The matrix as an array."""
        zeros = jnp.zeros_like(self.values, shape=self.pattern.shape)
        return zeros.at[self.pattern.rows, self.pattern.columns].add(self.values)

    def __len__(self) -> int:
        return self.pattern.shape[0]

    def __abs__(self) -> "SparseMatrix":
        return SparseMatrix(self.pattern, jnp.abs(self.values))

    def __rmul__(self, scalar: Any) -> "SparseMatrix":
        return SparseMatrix(self.pattern, scalar * self.values)

    def __add__(self, other: "SparseMatrix") -> "SparseMatrix":
        pattern = self.pattern | other.pattern
        large, small = sorted((self, other), key=lambda term: -len(term.pattern))
        values = large.values
        if large.pattern != pattern:
            values = large._added_to(jnp.zeros_like(values, shape=len(pattern)), pattern)
        return SparseMatrix(pattern, small._added_to(values, pattern))

    def __sub__(self, other: "SparseMatrix") -> "SparseMatrix":
        return self + -1 * other

    def __matmul__(self, other: Any) -> Any:
        """The product with a vector, or with another sparse matrix."""
        if not isinstance(other, SparseMatrix):
            terms = self.values * take(other, self.pattern.columns)
            return _summed(terms, self.pattern.rows, len(self))
        pattern, left, right, places = _product(self.pattern, other.pattern)
        terms = take(self.values, left) * take(other.values, right)
        return SparseMatrix(pattern, _summed(terms, places, len(pattern)))

    def _added_to(self, values: Array, pattern: Pattern) -> Array:
        return scatter_add(
            values, pattern.find(self.pattern.rows, self.pattern.columns), self.values
        )


def take(vector: Array, indices: np.ndarray | Array) -> Array:
    """`vector[indices]`, for indices that are in range."""
    return (
        jnp.asarray(vector).at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)
    )


def scatter_add(vector: Array, indices: np.ndarray, terms: Array) -> Array:
    """`vector` with `terms` added at `indices`. Those past its end are dropped."""
    return vector.at[indices].add(terms, mode="drop", wrap_negative_indices=False)


def _summed(terms: Array, places: np.ndarray, size: int) -> Array:
    return scatter_add(jnp.zeros_like(terms, shape=size), places, terms)


@functools.lru_cache(32)
def _product(a: Pattern, b: Pattern) -> tuple[Pattern, np.ndarray, np.ndarray, np.ndarray]:
    """The pattern of a product; and for each term, its entry in `a`, in `b` and in the result."""
    starts = b.ones.indptr[a.columns]
    counts = b.ones.indptr[a.columns + 1] - starts
    left = np.repeat(np.arange(len(a)), counts)
    right = np.arange(len(left)) + (starts - np.cumsum(counts) + counts)[left]
    pattern = Pattern((a.shape[0], b.shape[1]), a.rows[left], b.columns[right])
    places = pattern.find(a.rows[left], b.columns[right])
    return pattern, left.astype(np.int32), right.astype(np.int32), places
