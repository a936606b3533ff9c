"""Mass matrices, singular ones included."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells.linalg.factor import factor


class Mass(NamedTuple):
    """M, and the projector P onto the algebraic equations, for which P M = 0."""

    matrix: Array
    algebraic: Array

    @classmethod
    def of(cls, matrix: Array) -> "Mass":
        """Find the algebraic equations. Scaling first keeps small units from passing for zeros."""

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
        return cls(matrix, rows * rest / rows.T)

    def solver(
        self, jacobian: Array, scale: Array, zeros: Array | None
    ) -> Callable[[Array, Array], Array]:
        """Return `(a, b) ↦ (M − scale·J)⁻¹ (scale·a + M b)`.

        The algebraic equations are divided by `scale`, which keeps the matrix regular at 0.
        """
        eye = jnp.eye(len(self.matrix), dtype=self.matrix.dtype)
        weights = scale * (eye - self.algebraic) + self.algebraic
        solve = factor(self.matrix - weights @ jacobian, zeros)
        return lambda a, b: solve(weights @ a + self.matrix @ b)

    def rate(self, jacobian: Array, f: Array, dfdt: Array) -> Array:
        """dy/dt, from the differential equations and the derivative of the algebraic ones."""
        return factor(self.matrix - self.algebraic @ jacobian)(f + self.algebraic @ (dfdt - f))
