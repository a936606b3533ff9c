"""Mass matrices, singular ones included."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells.core.types import DType
from jaxcells.linalg.factor import Matrix, as_dense, factor, identity_like
from jaxcells.linalg.sparse.matrix import SparseMatrix
from jaxcells.linalg.sparse.pattern import Pattern


class Mass(NamedTuple):
    """M, and a projector P onto the algebraic equations, for which P M = 0. Dense or sparse."""

    matrix: Any
    algebraic: Any

    @classmethod
    def of(cls, given: "Array | Mass", dtype: DType, sparsity: Pattern | None) -> "Mass":
        """From what `checked_mass` gave. It is sparse only if the Jacobian is."""
        if not isinstance(given, Mass):
            return cls(given.astype(dtype), _algebraic(given.astype(dtype)))
        mass = cls(*(part.astype(dtype) for part in given))
        return mass if sparsity is not None and sparsity.is_sparse else cls(*map(as_dense, mass))

    def limit(self, jacobian: Matrix) -> Matrix:
        """M − P J, which is regular for a DAE of index 1."""
        matrix, algebraic, jacobian = self._alike(jacobian)
        return matrix - algebraic @ jacobian

    def solver(
        self, jacobian: Matrix, scale: Array, zeros: Array | None
    ) -> Callable[[Array, Array], Array]:
        """Return `(a, b) ↦ (M − scale·J)⁻¹ (scale·a + M b)`.

        The algebraic equations are divided by `scale`, which keeps the matrix regular at 0.
        """
        matrix, algebraic, jacobian = self._alike(jacobian)
        weights = scale * (identity_like(matrix) - algebraic) + algebraic
        solve = factor(matrix - weights @ jacobian, zeros, self._pivots(jacobian))
        return lambda a, b: solve(weights @ a + matrix @ b)

    def rate(self, jacobian: Matrix, f: Array, dfdt: Array) -> Array:
        """dy/dt, from the differential equations and the derivative of the algebraic ones."""
        limit = self.limit(jacobian)
        return factor(limit, limit=limit)(f + self.algebraic @ (dfdt - f))

    def _pivots(self, jacobian: Matrix) -> Matrix | None:
        return self.limit(jacobian) if isinstance(jacobian, SparseMatrix) else None

    def _alike(self, jacobian: Matrix) -> tuple[Any, ...]:
        """M, P and J, all sparse or all dense."""
        parts = *self, jacobian
        sparse = all(isinstance(part, SparseMatrix) for part in parts)
        return parts if sparse else tuple(map(as_dense, parts))


def _algebraic(matrix: Array) -> Array:
    """P for a dense M. Scaling first keeps small units from passing for zeros."""

    def largest(values: Array, axis: int) -> Array:
        size = jnp.abs(jax.lax.stop_gradient(values)).max(axis, keepdims=True)
        return jnp.where(size > 0, size, 1)

    rows = largest(matrix, 1)
    scaled = matrix / rows
    scaled = scaled / largest(scaled, 0)
    rest = jnp.eye(len(matrix), dtype=matrix.dtype) - scaled @ jnp.linalg.pinv(scaled)
    # Entries at the level of rounding would leak, magnified by 1/h, into other equations.
    noise = jnp.abs(rest) < 10 * len(matrix) * jnp.finfo(matrix.dtype).eps
    rest = rest - jax.lax.stop_gradient(jnp.where(noise, rest, 0))
    return rows * rest / rows.T
