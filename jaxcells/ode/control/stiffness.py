"""What an explicit step shows of stiffness, and the error that this gives its slope."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells.core.placement import select
from jaxcells.ode.methods.base import Secant
from jaxcells.ode.problem import Problem
from jaxcells.ode.step import Taken

# Stiffness may be holding a step back if |h|·ρ is above the first of these, or if the stiff mode
# decays by more than the second in it, which costs an explicit method its order. With lower limits
# smooth problems are taken for stiff, and with higher ones mild stiffness goes unseen.
_STIFF, _DECAYS = 1.5, 0.5
_ROUNDING = 30  # An error estimate has so many roundings of the state in it.
# Each further derivative may be off by so many more tolerances. With none, ROCK4 takes five times
# the steps for a second derivative.
_SLACK = 30


class Stiffness(NamedTuple):
    """Inner products of a stiff direction v and its image w = h J v, weighed by the tolerance."""

    vv: Array
    ww: Array
    decay: Array  # −v·w

    @classmethod
    def of(cls, problem: Problem, y: Array, secant: Secant, size: Array) -> "Stiffness":
        """That in a step of this size from `y`. The secant may be a stack of them."""
        scale = jax.lax.broadcast_to_rank(1 / problem.tolerance(y), secant.image.ndim)
        v, w = secant.direction * scale, secant.image * scale * (problem.direction * size)
        return cls(jnp.sum(v * v), jnp.sum(w * w), -jnp.sum(v * w))

    def or_stiffer(self, other: "Stiffness") -> "Stiffness":
        """Whichever shows the larger eigenvalue."""
        return select((other.h_rho > self.h_rho) | ((self.vv == 0) & (other.vv > 0)), other, self)

    @property
    def h_rho(self) -> Array:
        """The step's size times the spectral radius."""
        return jnp.sqrt(self.ww / self.vv)

    @property
    def is_mild(self) -> Array:
        """False for NaN and 0 too, which come of a step that overflows, or of a state at rest."""
        return (self.ww < _STIFF**2 * self.vv) & (self.decay < _DECAYS * self.vv)


def slope_error(problem: Problem, taken: Taken, stiffness: Stiffness, order: int) -> Array:
    """The error of a step's derivative in time of this order, in units of the tolerance.

    A stiff mode as large as the tolerance does the solution no harm, but each derivative in time
    multiplies it by about 1 / h. That matters where a save or an event moves. A second derivative
    is spoilt even by a mode that is too small to show as stiffness.
    """
    y, step, size = taken.before.y, taken.step, taken.end - taken.before.elapsed
    allowed = problem.rtol * jnp.abs(step.increment if order == 1 else step.dense[0])
    allowed += problem.tolerance(y) * (size / problem.breakpoints[-1]) ** order
    allowed = _SLACK ** (order - 1) * allowed + _ROUNDING * jnp.finfo(y.dtype).eps * jnp.abs(y)
    error = jnp.sqrt(jnp.mean(jnp.square(step.error / allowed)))
    matters = (stiffness.decay > _DECAYS * stiffness.vv) | (order > 1)
    return jnp.where(matters & jnp.isfinite(error), error, 0)
