"""One step, as the solve takes it and as its derivative takes it again."""

import dataclasses
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells._jax.unvmap import where_needed
from jaxcells.ode.indexing import put
from jaxcells.ode.methods.base import Method, Step
from jaxcells.ode.problem import Problem
from jaxcells.ode.status import Reason, Report
from jaxcells.ode.stepping import algebraic
from jaxcells.ode.stepping.saltation import Switched, saltation
from jaxcells.ode.stepping.shift import Shift, tangent_of, time_weights
from jaxcells.ode.system import System


class Point(NamedTuple):
    """Where a step starts or ends. All of it may have tangents, the time included."""

    elapsed: Array
    y: Array
    slope: Array | None = None  # f here, for a method that is FSAL
    shift: Shift | None = None
    tally: Any = None  # of effects; see `hybrid`
    watch: Any = None  # on the conditions of events; see `locate`

    def bare(self) -> "Point":
        """The point without what only the forward solve needs."""
        return self._replace(slope=None, watch=None)

    def pinned(self) -> "Point":
        """The point, whose time has no tangent unless a shift gives it one."""
        return self if self.shift else self._replace(elapsed=jax.lax.stop_gradient(self.elapsed))


class Taken(NamedTuple):
    """A step that has been taken."""

    before: Point  # with consistent algebraic variables
    after: Point
    step: Step  # the method's, from `before` to `end`
    end: Array  # where it would have ended but for an event
    search: Any = None  # for events; see `locate`
    firing: Any = None
    source: Any = None  # which effect it ends with, or −1
    unaffected: Any = None  # the state before that effect


class Entry(NamedTuple):
    """What a step has for one of the buffers. Only a wanted entry is read afterwards."""

    wanted: Array
    slot: Array
    value: Array


class Values(NamedTuple):
    """The differentiable results of a stepper."""

    y: Array
    saved: list[Array]  # the buffers
    elapsed: Any = None


class Result(NamedTuple):
    """The solution at the saves, whether each was reached, and how the solve ended."""

    ys: Array
    reached: Array
    report: Report
    values: Any = None


@dataclasses.dataclass(frozen=True)
class Stepper(ABC):
    """A way to choose steps. What a step does, once chosen, is `advance`."""

    equation: Any
    method: Method

    def advance(
        self, problem: Problem, point: Point, end: Array, limit: Array, firing: Any = None
    ) -> Taken:
        """Step from `point` to `end`. If that is `limit`, the next breakpoint, it moves with it.

        A replay gives the `firing` that was recorded; without it, events are searched for.
        """
        start, shift = point.elapsed, point.shift
        system, t = self.system(problem, start), problem.time(start)
        if problem.mass is not None:
            y = where_needed(
                problem.starts_piece(start),
                lambda: algebraic.restarted(system, t, point.y, problem),
                point.y,
            )
            point = point._replace(y=y)

        lands = end == limit
        if shift is not None:
            shift = shift.paid_back(start, end, limit)
            end = end + shift.tau
        end = jnp.where(lands, limit, end)

        step = self.method.step(system, t, problem.direction * (end - start), point.y, point.slope)
        slope = None if point.slope is None else step.slope
        after = point._replace(elapsed=end, y=point.y + step.increment, slope=slope)
        taken = self.cut(problem, Taken(point, after, step, end), firing)

        after = taken.after
        if self.equation.has_switches:
            switched = Switched(self.equation, problem)
            places = (switched.place(each.elapsed, each.y) for each in (point, after))
            term, jump = saltation(switched, *places)
            after = after._replace(y=after.y + term)
            if not self.method.implicit:  # Its own estimate sees as little as 1% of a jump.
                lost = jax.lax.stop_gradient((after.elapsed - start) * jump / 4)
                error = step.error + jnp.where(jax.lax.stop_gradient(step.error) < 0, -lost, lost)
                taken = taken._replace(step=taken.step._replace(error=error))
        if shift is not None:
            after = after._replace(shift=self._shifted(problem, shift, taken, lands))
        return self.affect(problem, taken._replace(after=after))

    def _shifted(self, problem: Problem, shift: Shift, taken: Taken, lands: Array) -> Shift:
        before, after = taken.before, taken.after
        size = after.elapsed - before.elapsed
        short = jnp.where(lands | (not self.follows), 0, shift.longest / self.equation.shift_onset)
        if self.equation.switches_after_breaks:
            # A step across a jump of f blends both sides, so its size must have no large tangent.
            shift = shift._replace(tau=tangent_of(after.elapsed))
        return shift.following(time_weights(problem, short, size, before.y, after.y), size, after.y)

    @property
    def follows(self) -> bool:
        """Whether steps follow a fast transition. One that is fast enough needs a stiff method."""
        return self.method.implicit and self.equation.may_shift

    def cut(self, problem: Problem, taken: Taken, firing: Any) -> Taken:
        """The step up to its first event."""
        return taken

    def affect(self, problem: Problem, taken: Taken) -> Taken:
        """The step with the effect that is due at its end."""
        return taken

    def system(self, problem: Problem, elapsed: Array) -> System:
        """The system from `elapsed` to the next stop."""
        system = self.equation.bind(problem.constants)._replace(mass=problem.mass)
        window = problem.window(elapsed)
        return system if window is None else system.within(*window)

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
        saves, stops, jumps = jax.lax.stop_gradient((problem.saves, problem.stops, problem.jumps))
        breakpoints = self.breakpoints(problem)
        return problem._replace(saves=saves, stops=stops, jumps=jumps, breakpoints=breakpoints)

    def first_point(self, problem: Problem, differentiated: bool) -> Point:
        """Where the first step starts."""
        return Point(jnp.zeros_like(problem.origin), problem.y0)

    def values(self, point: Point, saved: list[Array]) -> Values:
        """The results, given the last point and the buffers."""
        return Values(point.y, saved)

    def most_firings(self, problem: Problem) -> int:
        """How many effects a tape needs room for, if any is that of an event."""
        return 0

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
    def blank(self, problem: Problem) -> list[Array]:
        """`Values.saved` before the first step."""

    @abstractmethod
    def to_save(self, problem: Problem, index: Array, taken: Taken) -> list[Entry]:
        """What step number `index` has for each buffer."""

    @abstractmethod
    def outputs(self, problem: Problem, values: Values, report: Report) -> tuple[Array, Array]:
        """The solution at each of `problem.saves`, and whether it was reached."""


def written(saved: list[Array], entries: list[Entry]) -> list[Array]:
    """The buffers with a step's entries, wanted or not: a later step overwrites the unwanted."""
    return [put(buffer, e.slot, e.value) for buffer, e in zip(saved, entries, strict=True)]
