"""One step, as the solve takes it and as its derivative takes it again."""

import dataclasses
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells._jax.unvmap import where_needed
from jaxcells.core.types import PyTree
from jaxcells.ode.methods.base import Method, Step
from jaxcells.ode.problem import Problem
from jaxcells.ode.status import Reason, Report
from jaxcells.ode.stepping import algebraic
from jaxcells.ode.stepping.shift import Shift, time_weights
from jaxcells.ode.system import System


class Point(NamedTuple):
    """Where a step starts or ends. All of it may have tangents, the time included."""

    elapsed: Array
    y: Array
    slope: Array | None = None  # f here, for a method that is FSAL
    shift: Shift | None = None

    def pinned(self) -> "Point":
        """The point, where no breakpoint has a tangent: then only a shift can give its time one."""
        return self if self.shift else self._replace(elapsed=jax.lax.stop_gradient(self.elapsed))


class Values(NamedTuple):
    """The differentiable results of a stepper."""

    y: Array
    saved: Any  # the stepper's buffer for the save times, or None


@dataclasses.dataclass(frozen=True)
class Stepper(ABC):
    """A way to choose steps. What a step does, once chosen, is `advance`."""

    equation: Any
    method: Method

    def advance(
        self, problem: Problem, point: Point, end: Array, limit: Array
    ) -> tuple[Point, Point, Step]:
        """Step from `point` to `end`. If that is `limit`, the next breakpoint, it moves with it.

        Returns:
            The point that the step starts from, which has consistent algebraic variables; the
            point that it reaches; and the method's step between the two.
        """
        start, shift = point.elapsed, point.shift
        system, t = self.system(problem, start), problem.time(start)
        if problem.mass is not None:
            tolerance = jax.lax.stop_gradient(problem.tolerance(jnp.abs(point.y))) / 100
            y = where_needed(
                problem.starts_piece(start),
                lambda: algebraic.consistent(system, t, point.y, tolerance),
                point.y,
            )
            point = point._replace(y=y)

        lands = end == limit
        if shift is not None:
            shift = shift.paid_back(start, end, limit)
            end = end + shift.tau
        end = jnp.where(lands, limit, end)

        step = self.method.step(system, t, problem.direction * (end - start), point.y, point.slope)
        y = point.y + step.increment
        if shift is not None:
            short = jnp.where(lands, 0, shift.longest / self.equation.shift_onset)
            weights = time_weights(problem, short, end - start, point.y, y)
            shift = shift.following(weights, end - start, y)
        return point, Point(end, y, None if point.slope is None else step.slope, shift), step

    def system(self, problem: Problem, elapsed: Array) -> System:
        """The system from `elapsed` to the next stop."""
        system = self.equation.bind(problem.constants)._replace(mass=problem.mass)
        return problem.between_stops(system, elapsed)

    def check_start(self, problem: Problem) -> Array:
        """Why the solve cannot start, or `Reason.RUNNING`."""
        reason = jnp.int32(Reason.RUNNING)
        if problem.mass is not None:
            system = self.system(problem, jnp.zeros_like(problem.origin))
            gap = algebraic.correction(system, problem.origin, problem.y0)
            size = problem.error_size(gap, jnp.abs(problem.y0))
            # The slack admits a start that an earlier solve, at the same tolerance, ended on.
            reason = jnp.where(size > 10, Reason.INCONSISTENT.value, reason)
            reason = jnp.where(jnp.isfinite(gap).all(), reason, Reason.SINGULAR.value)
        reason = jnp.where(jnp.isfinite(problem.y0).all(), reason, Reason.BAD_START.value)
        return jnp.where(problem.good_times, reason, Reason.BAD_TIMES.value)

    def prepare(self, problem: Problem) -> Problem:
        """The problem with its breakpoints, through which alone the steps depend on any time."""
        saves, stops = jax.lax.stop_gradient((problem.saves, problem.stops))
        return problem._replace(saves=saves, stops=stops, breakpoints=self.breakpoints(problem))

    def first_point(self, problem: Problem, differentiated: bool) -> Point:
        """Where the first step starts."""
        return Point(jnp.zeros_like(problem.origin), problem.y0)

    def saves_inside(self, problem: Problem) -> bool:
        """Whether the steps leave anything in `Values.saved`."""
        return True

    def sequential_vmap(self, size: int) -> bool:
        """Whether a CPU solves a batch of states of this size faster one after another."""
        return False

    @abstractmethod
    def breakpoints(self, problem: Problem) -> Array:
        """The elapsed times that steps must land on."""

    @abstractmethod
    def next_breakpoint(self, problem: Problem, point: Point, index: Array) -> Array:
        """Which breakpoint step number `index`, from `point`, must not pass."""

    @abstractmethod
    def most_steps(self, problem: Problem) -> int:
        """How many steps a solve may take."""

    @abstractmethod
    def solve(
        self, problem: Problem, probe: Any = None, tape: Any = None
    ) -> tuple[Values, Report, Any]:
        """Solve a prepared problem. See `autodiff` for the probe to heed and the tape to fill."""

    @abstractmethod
    def end_of(self, point: Point, index: Array, limit: Array, tape: Any) -> Array:
        """Where step number `index` of a recorded solve ended."""

    @abstractmethod
    def blank(self, problem: Problem) -> PyTree:
        """`Values.saved` before the first step."""

    @abstractmethod
    def to_save(
        self, problem: Problem, index: Array, before: Point, after: Point, step: Step
    ) -> tuple[Array, Array, PyTree]:
        """Whether step number `index` has something for `Values.saved`; for which row; and what."""

    @abstractmethod
    def outputs(self, problem: Problem, values: Values, report: Report) -> tuple[Array, Array]:
        """The solution at each of `problem.saves`, and whether it was reached."""
