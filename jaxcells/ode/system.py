"""M y′ = f(t, y) on real vectors, as a method sees it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells.ode.mass import Mass


class System(NamedTuple):
    """The right-hand side, its Jacobian (see `linalg.structured`) and the mass matrix."""

    rhs: Callable[[Array, Array], Array]
    jacobian: Callable[[Array, Array], Any]
    mass: Mass | None = None

    def solver(self, t: Array, y: Array, scale: Array) -> Callable[[Array, Array], Array]:
        """Return `(a, b) ↦ (M − scale·J)⁻¹ (scale·a + M b)`, with J taken at `(t, y)`."""
        jacobian = self.jacobian(t, y)
        if self.mass is not None:
            return self.mass.solver(jacobian.matrix(), scale)
        solve = jacobian.solver(scale)
        return lambda a, b: solve(scale * a + b)

    def inconsistency(self, t: Array, y: Array) -> Array:
        """The Newton correction that would make `y` satisfy the algebraic equations."""
        return self.solver(t, y, jnp.zeros_like(t))(self.rhs(t, y), jnp.zeros_like(y))

    def within(self, low: Array, high: Array) -> "System":
        """The system with time held inside [low, high], so that no stage sees across a jump."""

        def inside(t: Array) -> Array:
            return t + jax.lax.stop_gradient(jnp.clip(t, low, high) - t)

        return self._replace(
            rhs=lambda t, y: self.rhs(inside(t), y),
            jacobian=lambda t, y: self.jacobian(inside(t), y),
        )
