"""M y′ = f(t, y) on real vectors, as a method sees it."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells.ode.mass import Mass

StageSolver: TypeAlias = Callable[[Array, Array], Array]


class System(NamedTuple):
    """The right-hand side, its derivatives and the mass matrix."""

    rhs: Callable[[Array, Array], Array]
    jacobian: Callable[[Array, Array], Any]  # ∂f/∂y, as one of `linalg.structured`
    with_dfdt: Callable[[Array, Array], tuple[Array, Array]]  # f and ∂f/∂t
    mass: Mass | None = None
    smooth: Callable[[Array, Array], Array] | None = None  # f, if forward mode gives its true slope

    def along(self, t: Array, y: Array, direction: Array) -> Array:
        """∂f/∂y times a direction of length 1: by forward mode, or else by a difference of f."""
        if (smooth := self.smooth) is not None:
            return jax.jvp(lambda y: smooth(t, y), (y,), (direction,))[1]
        size = jnp.abs(y).sum() * jnp.abs(direction).mean()
        delta = jnp.finfo(y.dtype).eps ** 0.5 * jnp.where(size > 0, size, 1)
        near, far = jax.lax.map(lambda y: self.rhs(t, y), jnp.stack([y, y + delta * direction]))
        # An entry may have been moved out of the domain of f.
        return jnp.where(jnp.isfinite(far), far - near, 0) / delta

    def solver(self, t: Array, y: Array, scale: Array, zeros: Array | None = None) -> StageSolver:
        """Return `(a, b) ↦ (M − scale·J)⁻¹ (scale·a + M b)`, with J taken at `(t, y)`.

        Rounding does not reach the entries marked in `zeros`; see `linalg.factor`.
        """
        jacobian = self.jacobian(t, y)
        if self.mass is not None:
            return self.mass.solver(jacobian.matrix(), scale, zeros)
        solve = jacobian.solver(scale, zeros)
        return lambda a, b: solve(scale * a + b)

    def rate(self, t: Array, y: Array) -> Array:
        """dy/dt, where `y` satisfies any algebraic equations."""
        if self.mass is None:
            return self.rhs(t, y)
        return self.mass.rate(self.jacobian(t, y).matrix(), *self.with_dfdt(t, y))

    def within(self, low: Array, high: Array) -> "System":
        """The system with time held inside [low, high], so that no stage sees across a jump."""

        def held(function: Callable[[Array, Array], Any]) -> Callable[[Array, Array], Any]:
            return lambda t, y: function(clipped(t, low, high), y)

        smooth = self.smooth and held(self.smooth)
        return System(held(self.rhs), held(self.jacobian), held(self.with_dfdt), self.mass, smooth)


def clipped(t: Array, low: Array, high: Array) -> Array:
    """`jnp.clip`, with the tangent of `t` also where it clips."""
    return t + jax.lax.stop_gradient(jnp.clip(t, low, high) - t)


def and_dfdt(rhs: Callable[[Array, Array], Array], t: Array, y: Array) -> tuple[Array, Array]:
    """f and ∂f/∂t, by forward mode."""
    return jax.jvp(lambda t: rhs(t, y), (t,), (jnp.ones_like(t),))
