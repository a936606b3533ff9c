"""Letting the times of the steps move with a perturbation, across a fast transition.

Most perturbations make such a transition come a little earlier or later. At fixed times, that is a
tangent as large as y′, and the error made while it is large stays when it shrinks again. So while
steps are far shorter than they have been, the part of the tangent along y′ is handed to the times,
whose tangent τ is then paid back gradually, and in full by the next breakpoint.

No value changes. The exact solution does not depend on where steps end, so any such choice gives
the same derivatives, of every order, but for their error.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells.ode.problem import Problem

# Times begin to follow when a step is so many times shorter than the longest. If f depends on t, a
# short step is more often the work of an input, whose timing no perturbation changes.
ONSET, ONSET_IF_DRIVEN = 4.0, 30.0
# They follow at this multiple of the state's own relative rate of change.
_GAIN = 4.0
# τ fades over about this many ordinary steps, since it costs the dense output some accuracy.
_FADE_STEPS = 8.0


class Shift(NamedTuple):
    """τ, and what decides how it changes."""

    tau: Array  # always 0; only its tangents count
    longest: Array  # step so far

    def paid_back(self, start: Array, end: Array, limit: Array) -> "Shift":
        """The shift at the end of a step. It is 0 at `limit`, the next breakpoint."""
        left = (limit - end) / jnp.where(limit > start, limit - start, 1)
        left *= jnp.exp(-(end - start) / jnp.where(self.longest > 0, _FADE_STEPS * self.longest, 1))
        return self._replace(tau=self.tau * jax.lax.stop_gradient(left))

    def following(self, weights: Array, size: Array, after: Array) -> "Shift":
        """The shift, having taken up the tangent at the end of a step; see `time_weights`."""
        taken = jnp.sum(weights * tangent_of(after))
        return Shift(self.tau - taken, jnp.maximum(self.longest, jax.lax.stop_gradient(size)))


def time_weights(problem: Problem, short: Array, size: Array, y: Array, after: Array) -> Array:
    """w, such that w·δy is the time by which a change δy after a step puts the solution ahead.

    It is 0 unless the step's `size` is less than `short`.
    """
    size, y, after = jax.lax.stop_gradient((size, y, after))
    scale = problem.atol / problem.rtol + jnp.maximum(jnp.abs(y), jnp.abs(after))
    change = (after - y) / scale
    length = jnp.sqrt(jnp.sum(change**2))
    gain = jnp.clip(short / size - 1, 0, 1) * jnp.minimum(_GAIN * length, 1)
    weights = gain / length * size * (change / length) / scale
    return jax.lax.stop_gradient(jnp.where(jnp.isfinite(weights), weights, 0))


def tangent_of(value: Array) -> Array:
    """0, with all the derivatives of `value`."""
    return value - jax.lax.stop_gradient(value)
