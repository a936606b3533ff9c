"""The linearly implicit trapezoidal rule."""

import dataclasses
from typing import ClassVar

from jax import Array

from jaxcells.ode.system import System


@dataclasses.dataclass(frozen=True)
class Trapezoid:
    """A method of `solve_sde` for a stiff drift f. With J = ∂f/∂y, a step adds the Δ of

        (I − h J / 2) Δ = h f(t + h/2, y) + g(t, y) ΔW

    It damps nothing, so a linear equation with additive noise keeps its stationary variance at
    any step size. For the same reason a fast transient rings: it shrinks by only
    |2 − kh| / (2 + kh) a step, at the rate k. So `solve` refuses it; `Rosenbrock23` serves there.

    Example:
        >>> def final(key):  # dy = −1000 y dt + 100 dW, whose variance tends to 5
        ...     drift, diffusion = lambda t, y, _: -1000 * y, lambda t, y, _: 100.0
        ...     options = dict(key=key, dt=0.01, calculus="ito", method=jc.Trapezoid())
        ...     return jc.solve_sde(drift, diffusion, 0.0, [0, 1], **options).y_end
        >>> print(jax.vmap(final)(jax.random.split(jax.random.key(0), 2000)).var().round())
        5.0
    """

    implicit: ClassVar[bool] = True

    def increment(self, system: System, t: Array, h: Array, y: Array, noise: Array) -> Array:
        """Δ, given g ΔW as `noise`."""
        middle = t + h / 2
        return system.solver(middle, y, h / 2)(2 * system.rhs(middle, y), noise)
