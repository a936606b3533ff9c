"""Step control: judging a step by its errors, and choosing the size of the next."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxcells.ode.methods.base import Method
from jaxcells.ode.problem import Problem
from jaxcells.ode.status import Reason
from jaxcells.ode.stepping.errors import Errors

_SHRINK = 0.2
_GROW = 10.0
_GROW_FIRST = 1e4
_ERROR_FLOOR = 1e-4
# The dense output joins the error test once it has been off by this many tolerances.
_DENSE_ALARM = 10


class Controller(NamedTuple):
    """What step control remembers. Errors are in units of the tolerance."""

    size: Array  # of the next step to try
    error: Array  # of the last accepted step
    accepted: Array
    rejected: Array
    alarmed: Array  # whether the dense output has joined the error test
    swallowed: Array  # how many steps were rejected for the Jacobian alone

    @classmethod
    def first(cls, problem: Problem, method: Method, slope: Array) -> "Controller":
        """The controller at the start, where f is `slope`."""
        zero, none = jnp.zeros_like(problem.origin), jnp.int32(0)
        size = jnp.fmax(_first_size(problem, method, slope), smallest_size(zero))
        return cls(size, zero + _ERROR_FLOOR, none, none, jnp.bool_(False), none)

    def judge(
        self,
        method: Method,
        errors: Errors,
        jacobian_error: Array | None,
        size: Array,
        lands: Array,
        running: Array,
    ) -> tuple[Array, "Controller"]:
        """Whether to accept a step of this size, and the controller after it."""
        error, alarmed, swallowed = errors.end, self.alarmed, self.swallowed
        if errors.within is not None:
            alarmed |= (error <= 1) & (errors.within > _DENSE_ALARM)
            error = jnp.maximum(error, jnp.where(alarmed, errors.within, 0))
        if jacobian_error is not None:
            swallowed += ((jacobian_error > 0.1) & (jacobian_error > error)).astype(jnp.int32)
            error = jnp.maximum(error, jacobian_error)
        accept = running & (error <= 1)

        size = jnp.minimum(self.size, size) * self._factor(method, error)
        return accept, Controller(
            jnp.where(accept & lands, jnp.maximum(size, self.size), size),
            jnp.where(accept, jnp.maximum(error, _ERROR_FLOOR), self.error),
            self.accepted + accept.astype(jnp.int32),
            self.rejected + (running & ~accept).astype(jnp.int32),
            alarmed,
            swallowed,
        )

    def failure(self, elapsed: Array, finite: Array, max_steps: int) -> Array:
        """Why no further step can be tried from `elapsed`, or `Reason.RUNNING`."""
        stalled = jnp.where(finite, Reason.STEP_TOO_SMALL.value, Reason.NOT_FINITE.value)
        blamed = self.swallowed > self.accepted // 16
        spent = jnp.where(blamed, Reason.JACOBIAN.value, Reason.MAX_STEPS.value)
        reason = jnp.where(self.size >= smallest_size(elapsed), Reason.RUNNING.value, stalled)
        return jnp.where(self.accepted >= min(max_steps, 2**31 - 1), spent, reason).astype(
            jnp.int32
        )

    def _factor(self, method: Method, error: Array) -> Array:
        """By how much to scale a step that had this error.

        An explicit method remembers the last error, which steadies it at the edge of its stability.
        An implicit one has no such edge, and at loose tolerances saves a quarter of its steps.
        """
        order = method.error_order
        if method.implicit:
            factor = 0.75 * error ** (-1 / order)
        else:
            memory = jnp.where(error <= 1, self.error, 1)
            factor = 0.9 * error ** (-0.85 / order) * memory ** (0.2 / order)
        most = jnp.where(self.accepted == 0, _GROW_FIRST, _GROW)
        return jnp.fmax(jnp.minimum(factor, most), _SHRINK)


def end(start: Array, size: Array, limit: Array) -> Array:
    """Where a step of this size ends. One that would nearly reach `limit` lands on it."""
    return jnp.where(start + 1.01 * size >= limit, limit, start + size)


def sizes(problem: Problem, errors: Errors, y: Array, floor: Array | float = 0) -> Errors:
    """The errors of a step from `y`, in units of the tolerance.

    An entry's tolerance is that of its larger end, or of `floor`.
    """
    magnitude = jnp.maximum(jnp.maximum(jnp.abs(y), jnp.abs(errors.y)), floor)
    # Where the new state is infinite, the tolerance would be too; 0 · ∞ makes it NaN instead.
    at_end = problem.error_size(errors.end + 0 * magnitude, magnitude)
    if errors.within is None:
        return Errors(at_end, None, None)
    magnitude = jnp.maximum(magnitude, jnp.abs(errors.read).max(0))
    within = problem.error_size(jnp.abs(errors.within).max(0), magnitude)
    return Errors(at_end, None, jnp.where(jnp.isfinite(within), within, 0))


def smallest_size(elapsed: Array) -> Array:
    """Below this, a step no longer moves the time."""
    finfo = jnp.finfo(elapsed.dtype)
    return jnp.maximum(2 * finfo.eps * elapsed, finfo.tiny / finfo.eps)


def resolved_size(elapsed: Array) -> Array:
    """Below this, only the solution's own error may shorten a step."""
    return 64 * smallest_size(elapsed)


def _first_size(problem: Problem, method: Method, slope: Array) -> Array:
    """A first guess, from the size of y0 and the rate at which it changes."""
    if problem.dt0 is not None:
        return jnp.abs(problem.dt0)
    magnitude = jnp.abs(problem.y0)
    size, rate = (problem.error_size(value, magnitude) for value in (problem.y0, slope))
    guess = jnp.minimum(jnp.maximum(size, 1) / rate, (0.01 / rate) ** (1 / method.error_order))
    # At rest there is nothing to go by, and a long step could pass over whatever ends the rest.
    cautious = 1e-4 * jnp.minimum(problem.saves[-1], 1)
    return jnp.where((rate > 1e-5) & (guess > 0), guess, cautious)
