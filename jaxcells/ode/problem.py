"""The arrays of a problem, and what a stepper makes of them.

Steppers count the time *elapsed* since `ts[0]`. It always grows, whichever way `ts` runs, and it
resolves a fast start even where `ts[0]` is large.
"""

import dataclasses
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells.ode.mass import Mass
from jaxcells.ode.methods.base import Method, Step
from jaxcells.ode.status import Reason, Report
from jaxcells.ode.system import System


class Stops(NamedTuple):
    """The times where f jumps, in the order in which the solve meets them."""

    elapsed: Array
    times: Array


class Problem(NamedTuple):
    """Every array that a solve depends on."""

    y0: Array
    constants: tuple[Any, ...]
    origin: Array  # ts[0]
    direction: Array  # ±1
    saves: Array  # the time elapsed at ts[1:]
    good_times: Array
    stops: Stops | None
    mass: Mass | None
    rtol: Array
    atol: Array
    dt0: Array | None

    def time(self, elapsed: Array) -> Array:
        """The user's time."""
        return self.origin + self.direction * elapsed

    def error_size(self, error: Array, magnitude: Array) -> Array:
        """The root mean square of an error, in units of the tolerance."""
        return rms(error / (self.atol + self.rtol * magnitude))

    def between_stops(self, system: System, elapsed: Array) -> System:
        """The system, kept to the smooth piece that goes on from `elapsed`."""
        if self.stops is None:
            return system
        times = jax.lax.stop_gradient(self.direction * self.stops.times)
        finfo = jnp.finfo(times.dtype)
        margin = jnp.where(jnp.isfinite(times), 2 * finfo.eps * jnp.abs(times), 0) + 4 * finfo.tiny
        passed = count_up_to(self.stops.elapsed, elapsed)
        behind = self.direction * jnp.pad(times + margin, (1, 0), constant_values=-jnp.inf)[passed]
        ahead = self.direction * jnp.pad(times - margin, (0, 1), constant_values=jnp.inf)[passed]
        return system.within(jnp.minimum(behind, ahead), jnp.maximum(behind, ahead))


class Tape(NamedTuple):
    """What is kept of a solve in order to take its accepted steps again."""

    steps: Array  # 0 if the solve failed
    times: Any  # elapsed, at the start and after each step; None if the steps are fixed
    states: Array  # at the start of each chunk


class Values(NamedTuple):
    """The differentiable results of a stepper."""

    y: Array
    saved: Any  # the stepper's buffer for the save times, or None


@dataclasses.dataclass(frozen=True)
class Stepper(ABC):
    """A way to choose the steps of a solve, and to take the same steps again."""

    equation: Any
    method: Method

    @property
    @abstractmethod
    def chunk(self) -> int:
        """How many steps lie between the states on a tape."""

    @abstractmethod
    def solve(
        self, problem: Problem, perturbed: Problem | None
    ) -> tuple[Values, Report, Tape | None]:
        """Solve. For a derivative, `perturbed` flags the leaves that have a tangent."""

    @abstractmethod
    def retake(self, problem: Problem, tape: Tape, index: Array, values: Values) -> Values:
        """Take step `index` again, differentiably. Past `tape.steps`, change nothing.

        `values.saved` is only ever added to, so the derivative does not depend on it.
        """

    @abstractmethod
    def outputs(self, problem: Problem, values: Values, report: Report) -> tuple[Array, Array]:
        """The solution at each of `problem.saves`, and whether it was reached."""

    def sequential_vmap(self, size: int) -> bool:
        """Whether a CPU solves a batch of states of this size faster one after another."""
        return False

    def system(self, problem: Problem, elapsed: Array) -> System:
        """The system from `elapsed` to the next stop."""
        system = self.equation.bind(problem.constants)._replace(mass=problem.mass)
        return problem.between_stops(system, elapsed)

    def step(
        self, problem: Problem, start: Array, end: Array, y: Array, slope: Array | None = None
    ) -> Step:
        """One step between two elapsed times."""
        h = problem.direction * (end - start)
        return self.method.step(self.system(problem, start), problem.time(start), h, y, slope)

    def check_start(self, problem: Problem) -> Array:
        """Why the solve cannot start, or `Reason.RUNNING`."""
        reason = jnp.int32(Reason.RUNNING)
        if problem.mass is not None:
            system = self.system(problem, jnp.zeros_like(problem.origin))
            gap = system.inconsistency(problem.origin, problem.y0)
            size = problem.error_size(gap, jnp.abs(problem.y0))
            # The slack admits a start that an earlier solve, at the same tolerance, ended on.
            reason = jnp.where(size > 10, Reason.INCONSISTENT.value, reason)
            reason = jnp.where(jnp.isfinite(gap).all(), reason, Reason.SINGULAR.value)
        reason = jnp.where(jnp.isfinite(problem.y0).all(), reason, Reason.BAD_START.value)
        return jnp.where(problem.good_times, reason, Reason.BAD_TIMES.value)


def larger_end(y: Array, change: Array) -> Array:
    """The magnitude that a step's error is relative to."""
    return jnp.maximum(jnp.abs(y), jnp.abs(y + change))


def rms(vector: Array) -> Array:
    """The root mean square."""
    return jnp.sqrt(jnp.mean(jnp.square(vector)))


def count_up_to(ascending: Array, value: Array) -> Array:
    """How many entries are at most `value`."""
    method = "compare_all" if len(ascending) <= 64 else "scan"
    frozen = jax.lax.stop_gradient((ascending, value))
    return jnp.searchsorted(*frozen, side="right", method=method).astype(jnp.int32)


def row(buffer: Array, index: Array) -> Array:
    """`buffer[index]` for an index known to be in range."""
    return jax.lax.dynamic_index_in_dim(buffer, index, keepdims=False, allow_negative_indices=False)


def put(buffer: Array, index: Array, value: Array) -> Array:
    """`buffer.at[index].set(value)` for an index known to be in range."""
    return jax.lax.dynamic_update_index_in_dim(
        buffer, value, index, 0, allow_negative_indices=False
    )


def add(buffer: Array, index: Array, value: Array) -> Array:
    """`buffer.at[index].add(value)` without a scatter, which cannot join a single kernel."""
    return put(buffer, index, row(buffer, index) + value)
