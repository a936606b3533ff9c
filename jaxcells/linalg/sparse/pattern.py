"""Where a matrix may be non-zero."""

import functools
from typing import Any

import numpy as np
import scipy.sparse

from jaxcells._jax.values import concrete_or_none
from jaxcells.core.checks import check_shape
from jaxcells.core.types import Shape

_DENSE_UP_TO = 32


class Pattern:
    """The places of a matrix's entries, row by row. It is hashable, and compares by value."""

    def __init__(self, shape: Shape, rows: Any, columns: Any) -> None:
        """The pattern with these entries, which may repeat and come in any order."""
        self.shape = tuple(map(int, shape))
        self._keys = np.unique(self._key(rows, columns))
        self.rows, self.columns = (i.astype(np.int32) for i in np.divmod(self._keys, shape[1] or 1))
        self._hash = hash((self.shape, self._keys.tobytes()))

    @classmethod
    def of(cls, owner: str, name: str, given: Any, shape: Shape) -> "Pattern":
        """Check a user's pattern: an array, nested sequences or a SciPy sparse matrix."""
        matrix = given if scipy.sparse.issparse(given) else concrete_or_none(given)
        if matrix is None:
            raise TypeError(
                f"{owner}: {name} must be concrete, such as a NumPy array, got a tracer."
            )
        check_shape(owner, name, np.broadcast_to(False, matrix.shape), shape)
        return cls(shape, *matrix.nonzero())

    @classmethod
    def diagonal(cls, size: int) -> "Pattern":
        """The pattern of the identity."""
        return cls((size, size), np.arange(size), np.arange(size))

    @property
    def is_sparse(self) -> bool:
        """Whether the matrix is large and empty enough to be worth storing by its entries."""
        return min(self.shape) > _DENSE_UP_TO and 4 * len(self) < self.shape[0] * self.shape[1]

    def find(self, rows: Any, columns: Any) -> np.ndarray:
        """The positions of entries that the pattern has."""
        return np.searchsorted(self._keys, self._key(rows, columns)).astype(np.int32)

    @functools.cached_property
    def ones(self) -> scipy.sparse.csr_array:
        """The matrix that is 1 at each entry."""
        values = np.ones(len(self), np.int32)
        return scipy.sparse.csr_array((values, (self.rows, self.columns)), self.shape)

    def _key(self, rows: Any, columns: Any) -> np.ndarray:
        return np.asarray(rows, np.int64) * self.shape[1] + np.asarray(columns, np.int64)

    def __or__(self, other: "Pattern") -> "Pattern":
        return self if self == other else Pattern(self.shape, *(self.ones + other.ones).nonzero())

    def __len__(self) -> int:
        return len(self._keys)

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Pattern)
            and self.shape == other.shape
            and np.array_equal(self._keys, other._keys)
        )

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        return f"Pattern({self.shape}, {len(self)} entries)"
