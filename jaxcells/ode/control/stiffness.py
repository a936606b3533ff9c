"""What an explicit step shows of stiffness, and the error that this gives its slope."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxcells.ode.methods.base import Step
from jaxcells.ode.problem import Problem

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
    def of(cls, problem: Problem, y: Array, step: Step, size: Array) -> "Stiffness":
        """That in a step of this size from `y`."""
        assert step.secant is not None
        v, w = (vector / problem.tolerance(y) for vector in step.secant)
        w *= problem.direction * size
        return cls(jnp.sum(v * v), jnp.sum(w * w), -jnp.sum(v * w))

    @property
    def h_rho(self) -> Array:
        """The step's size times the spectral radius."""
        return jnp.sqrt(self.ww / self.vv)

    @property
    def is_mild(self) -> Array:
        """False for NaN and 0 too, which come of a step that overflows, or of a state at rest."""
        return (self.ww < _STIFF**2 * self.vv) & (self.decay < _DECAYS * self.vv)


def slope_error(problem: Problem, y: Array, step: Step, size: Array, order: int) -> Array:
    """The error of a step's derivative in time of this order, in units of the tolerance.

    A stiff mode as large as the tolerance does the solution no harm, but each derivative in time
    multiplies it by about 1 / h. That matters where a save or an event moves. A second derivative
    is spoilt even by a mode that is too small to show as stiffness.
    """
    stiffness = Stiffness.of(problem, y, step, size)
    allowed = problem.rtol * jnp.abs(step.increment if order == 1 else step.dense[0])
    allowed += problem.tolerance(y) * (size / problem.breakpoints[-1]) ** order
    allowed = _SLACK ** (order - 1) * allowed + _ROUNDING * jnp.finfo(y.dtype).eps * jnp.abs(y)
    error = jnp.sqrt(jnp.mean(jnp.square(step.error / allowed)))
    matters = (stiffness.decay > _DECAYS * stiffness.vv) | (order > 1)
    return jnp.where(matters & jnp.isfinite(error), error, 0)
