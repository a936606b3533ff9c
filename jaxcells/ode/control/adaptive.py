"""Step control: judging a step by its errors, and choosing the size of the next."""

import dataclasses
from abc import ABC, abstractmethod
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxcells.ode.control.errors import Errors
from jaxcells.ode.indexing import count_up_to
from jaxcells.ode.methods.base import Method
from jaxcells.ode.problem import Problem, resolved_size, smallest_size
from jaxcells.ode.status import Reason
from jaxcells.ode.step import Taken

# The bounds on the factor from one step's size to the next. Wider ones trust the error estimate too
# far; narrower ones waste steps. The first size is a mere guess, so it may grow by more.
SHRINK, _GROW, _GROW_FIRST = 0.2, 10.0, 1e4
# The safety factors on the step size that the error suggests (Hairer and Wanner, IV.2). Nearer to
# 1, more steps are rejected; further off, all are shorter than they need be.
_SAFETY_EXPLICIT, _SAFETY_IMPLICIT = 0.9, 0.75
# The exponents of PI control, times the order: of this step's error, and of the last one's.
_ALPHA, _BETA = 0.85, 0.2
STRETCH = 1.01  # by which a step may grow to reach a breakpoint, and so spare a tiny one
_ERROR_FLOOR = 1e-4  # A smaller remembered error would hold the next step back.
# The dense output joins the error test once it has been off by this many tolerances.
DENSE_ALARM = 10
# The Jacobian is blamed for a failure if it has shortened more than one step in so many: where the
# steps have stalled, and where they have run out.
_BLAME_IF_STALLED, _BLAME_IF_SPENT = 4, 16


class Verdict(NamedTuple):
    """What a step is judged by. Errors are in units of the tolerance."""

    errors: Errors
    of_jacobian: Array | None
    size: Array
    lands: Array  # whether it ends on a breakpoint


class Controller(NamedTuple):
    """What step control remembers."""

    size: Array  # of the next step to try
    error: Array  # of the last accepted step
    accepted: Array
    rejected: Array
    alarmed: Array  # whether the dense output has joined the error test
    held_back: Array  # how many steps the error of the Jacobian has shortened

    @classmethod
    def first(cls, size: Array) -> "Controller":
        """The controller before a first step of this size."""
        none = jnp.int32(0)
        return cls(size, jnp.full_like(size, _ERROR_FLOOR), none, none, jnp.bool_(False), none)

    def counted(self, accept: Array, running: Array) -> "Controller":
        """The controller after one more attempt."""
        return self._replace(
            accepted=self.accepted + accept.astype(jnp.int32),
            rejected=self.rejected + (running & ~accept).astype(jnp.int32),
        )

    def bounded(self, problem: Problem) -> "Controller":
        """The controller, whose next step stays within `dt_max` even if it is stretched to land."""
        if problem.dt_max is None:
            return self
        return self._replace(size=jnp.minimum(self.size, problem.dt_max / STRETCH))

    def failure(self, elapsed: Array, finite: Array, max_steps: int) -> Array:
        """Why no further step can be tried from `elapsed`, or `Reason.RUNNING`."""
        stalled = jnp.where(finite, Reason.STEP_TOO_SMALL.value, Reason.NOT_FINITE.value)
        blamed = self.held_back > self.accepted // _BLAME_IF_SPENT
        stalled = jnp.where(
            finite & (_BLAME_IF_STALLED * self.held_back > self.accepted),
            Reason.JACOBIAN.value,
            stalled,
        )
        spent = jnp.where(blamed, Reason.JACOBIAN.value, Reason.MAX_STEPS.value)
        reason = jnp.where(self.size >= smallest_size(elapsed), Reason.RUNNING.value, stalled)
        return jnp.where(self.accepted >= min(max_steps, 2**31 - 1), spent, reason).astype(
            jnp.int32
        )


@dataclasses.dataclass(frozen=True)
class Control(ABC):
    """A way to choose the steps."""

    max_steps: int

    def most_steps(self, breakpoints: int) -> int:
        """How many steps a solve with so many breakpoints may take."""
        return self.max_steps

    @abstractmethod
    def breakpoints(self, problem: Problem) -> Array:
        """The elapsed times that steps must land on, in order, with the end last."""

    @abstractmethod
    def next_breakpoint(self, problem: Problem, breakpoints: Array, elapsed: Array) -> Array:
        """Which of those a step from `elapsed` must not pass."""

    @abstractmethod
    def first_size(self, problem: Problem, method: Method, slope: Array) -> Array:
        """The size of the first step to try, where f is `slope`."""

    @abstractmethod
    def judge(self, method: Method, last: Controller, verdict: Verdict) -> tuple[Array, Controller]:
        """Whether to accept a step, and the controller after it."""


@dataclasses.dataclass(frozen=True)
class Adaptive(Control):
    """Steps sized by their error. Saving adds steps only where the dense output is far off."""

    def breakpoints(self, problem: Problem) -> Array:
        span = problem.saves[-1:]
        if problem.stops is None:
            return span
        stops = problem.stops.elapsed
        return jnp.concatenate([jnp.where(stops < span, stops, span), span])

    def next_breakpoint(self, problem: Problem, breakpoints: Array, elapsed: Array) -> Array:
        return count_up_to(problem.stops.elapsed, elapsed) if problem.stops else jnp.int32(0)

    def first_size(self, problem: Problem, method: Method, slope: Array) -> Array:
        guess = _first_guess(problem, method, slope) if problem.dt0 is None else problem.dt0
        return jnp.fmax(guess, smallest_size(jnp.zeros_like(guess)))

    def judge(self, method: Method, last: Controller, verdict: Verdict) -> tuple[Array, Controller]:
        (error, _, within, *_), alarmed, held_back = verdict.errors, last.alarmed, last.held_back
        if within is not None:
            alarmed |= (error <= 1) & (within > DENSE_ALARM)
            error = jnp.maximum(error, jnp.where(alarmed, within, 0))
        if (of_jacobian := verdict.of_jacobian) is not None:
            held_back += ((of_jacobian > 0.1) & (of_jacobian > error)).astype(jnp.int32)
            error = jnp.maximum(error, of_jacobian)
        accept = error <= 1
        size = jnp.minimum(last.size, verdict.size) * self._factor(method, last, error)
        return accept, last._replace(
            size=jnp.where(accept & verdict.lands, jnp.maximum(size, last.size), size),
            error=jnp.where(accept, jnp.maximum(error, _ERROR_FLOOR), last.error),
            alarmed=alarmed,
            held_back=held_back,
        )

    def _factor(self, method: Method, last: Controller, error: Array) -> Array:
        """By how much to scale a step that had this error.

        An explicit method remembers the last error, which steadies it at the edge of its stability.
        An implicit one has no such edge, and at loose tolerances saves a quarter of its steps.
        """
        order = method.error_order
        if method.implicit:
            factor = _SAFETY_IMPLICIT * error ** (-1 / order)
        else:
            memory = jnp.where(error <= 1, last.error, 1)
            factor = _SAFETY_EXPLICIT * error ** (-_ALPHA / order) * memory ** (_BETA / order)
        most = jnp.where(last.accepted == 0, _GROW_FIRST, _GROW)
        return jnp.fmax(jnp.minimum(factor, most), SHRINK)


def end(start: Array, size: Array, limit: Array) -> Array:
    """Where a step of this size ends. One that would nearly reach `limit` lands on it."""
    return jnp.where(start + STRETCH * size >= limit, limit, start + size)


def with_step_atol(problem: Problem, taken: Taken) -> Problem:
    """The problem with the `atol` for a step, which by default counts the step's end too.

    Where a state leaves 0 at a kink or as a root, a step's error is the same share of its end
    however short it is. So a step that is too short to matter is judged at the scale of 1.
    """
    if problem.peak is None:
        return problem
    start, y = taken.before.elapsed, taken.before.y + taken.step.increment
    at_rest = jnp.where(problem.peak > 0, 0, 1e-8 * jnp.minimum(problem.saves[-1], 1))
    short = taken.end - start <= jnp.maximum(resolved_size(start), at_rest)
    return problem.having_seen(jnp.where(short, 1, y))


def sizes(problem: Problem, errors: Errors, y: Array, floor: Array | float = 0) -> Errors:
    """The errors of a step from `y`, in units of the tolerance.

    An entry's tolerance is that of its larger end, or of `floor`.
    """
    assert errors.y is not None
    magnitude = jnp.maximum(jnp.maximum(jnp.abs(y), jnp.abs(errors.y)), floor)
    # Where the new state is infinite, the tolerance would be too; 0 · ∞ makes it NaN instead.
    at_end = problem.error_size(errors.end + 0 * magnitude, magnitude)
    if errors.estimates is not None:
        # What has been added to the method's own estimate, as at a switch, counts in full.
        at_end = problem.error_size(errors.end - errors.estimates[0] + 0 * magnitude, magnitude)
        at_end += _combined(*(problem.error_size(each, magnitude) for each in errors.estimates))
    if errors.within is None or errors.read is None:
        return Errors(at_end, None, None)
    magnitude = jnp.maximum(magnitude, jnp.abs(errors.read).max(0))
    within = problem.error_size(jnp.abs(errors.within).max(0), magnitude)
    return Errors(at_end, None, jnp.where(jnp.isfinite(within), within, 0))


def _combined(fine: Array, coarse: Array) -> Array:
    """DOP853's error, from the sizes of two estimates (Hairer, Nørsett and Wanner, II.10).

    They shrink like h⁶ and h⁴, and this like h⁸. It is not linear, so a probe combines its own two.
    """
    both = jnp.sqrt(fine**2 + 0.01 * coarse**2)
    return fine * (fine / jnp.where(both > 0, both, 1)) + 0 * coarse  # Overflow must not give 0.


def _first_guess(problem: Problem, method: Method, slope: Array) -> Array:
    """A first guess, from the size of y0 and the rate at which it changes."""
    magnitude = jnp.abs(problem.y0)
    size, rate = (problem.error_size(value, magnitude) for value in (problem.y0, slope))
    guess = jnp.minimum(jnp.maximum(size, 1) / rate, (0.01 / rate) ** (1 / method.error_order))
    # At rest there is nothing to go by, and a long step could pass over whatever ends the rest.
    cautious = 1e-4 * jnp.minimum(problem.saves[-1], 1)
    return jnp.where((rate > 1e-5) & (guess > 0), guess, cautious)
