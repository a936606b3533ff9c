"""Grouping the columns of a sparse Jacobian, so that one `jvp` yields several."""

import dataclasses
import functools
from typing import Any

import numpy as np

from jaxcells._jax.values import concrete_or_none
from jaxcells.core.checks import check_shape
from jaxcells.core.types import Shape


@dataclasses.dataclass(frozen=True)
class Sparsity:
    """A boolean matrix in a hashable form."""

    shape: Shape
    bits: bytes

    @classmethod
    def of(cls, owner: str, name: str, pattern: Any, shape: Shape) -> "Sparsity":
        """Check a user's pattern: an array, nested sequences or a SciPy sparse matrix."""
        matrix = concrete_or_none(pattern.toarray() if hasattr(pattern, "toarray") else pattern)
        if matrix is None:
            raise TypeError(
                f"{owner}: {name} must be concrete, such as a NumPy array, got a tracer."
            )
        check_shape(owner, name, matrix, shape)
        return cls(shape, (matrix != 0).tobytes())

    @property
    def mask(self) -> np.ndarray:
        """True where the Jacobian may be non-zero."""
        return np.frombuffer(self.bits, bool).reshape(self.shape)

    @functools.cached_property
    def colours(self) -> np.ndarray:
        """A colour for each column; columns of one colour share no row.

        Greedy, in the better of two orders: as given (optimal for a band) and fullest first.
        """
        mask = self.mask
        orders = np.arange(mask.shape[1]), np.argsort(-mask.sum(0), kind="stable")
        return min((_greedy(mask, order) for order in orders), key=np.max)


def _greedy(mask: np.ndarray, order: np.ndarray) -> np.ndarray:
    colours = np.zeros(mask.shape[1], np.int32)
    taken = np.zeros(mask.shape, bool)  # by row and colour
    for column in order:
        rows = mask[:, column]
        colours[column] = np.argmin(taken[rows].any(0))
        taken[rows, colours[column]] = True
    return colours
