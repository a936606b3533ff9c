"""The driver: the parts of a solve, and one step by them.

`advance` is that step, as the solve takes it and as its derivative takes it again. `attempt` judges
it, and `loop` tries steps until the end or a failure.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells._jax.unvmap import where_needed
from jaxcells.ode import algebraic
from jaxcells.ode.control.adaptive import Adaptive, Control
from jaxcells.ode.control.shift import Shift, tangent_of, time_weights
from jaxcells.ode.delay.past import Past
from jaxcells.ode.equation import Equation, system_from
from jaxcells.ode.events import saltation
from jaxcells.ode.events.effects import Events, next_jump
from jaxcells.ode.indexing import row
from jaxcells.ode.methods.base import Method
from jaxcells.ode.problem import Problem
from jaxcells.ode.saving import Landings, Saver, Segments
from jaxcells.ode.status import Report
from jaxcells.ode.step import Choices, Entry, Point, Taken, Values

# An empty span is stretched to this, so that its polynomial still has a derivative in time.
_EMPTY_SPAN = 1e-12


class Result(NamedTuple):
    """The solution at the saves, whether each was reached, and how the solve ended."""

    ys: Array
    reached: Array
    report: Report
    values: Values


@dataclasses.dataclass(frozen=True)
class Driver:
    """All that a compiled solve depends on, other than arrays."""

    equation: Equation
    methods: tuple[Method, ...]  # one for each phase, in the order in which they may run
    control: Control
    saver: Saver
    events: Events | None = None
    progress: bool = False
    stiff_cost: float = 0.0  # of a step of the last method, if it is implicit; see `control.costs`
    phase: int = -1  # whose method takes the steps; see `phases`
    # Whether the last phase is left out, since the Jacobians of a whole batch would not fit.
    without_last: bool = False
    in_turn: bool = False  # whether the members of a batch take implicit steps one after another

    @property
    def method(self) -> Method:
        """That of this phase."""
        return self.methods[self.phase]

    @property
    def phases(self) -> list["Driver"]:
        """The driver of each phase that may run."""
        count = len(self.methods) - self.without_last
        return [dataclasses.replace(self, phase=phase) for phase in range(count)]

    @property
    def later_phases(self) -> dict[int, Method]:
        """The methods that this one may hand over to, by their phase."""
        return {each.phase: each.method for each in self.phases[self.phase + 1 :]}

    @property
    def in_lockstep(self) -> bool:
        """Whether attempt number i ends on breakpoint number i, whatever the numbers are.

        A batch then writes its buffers at one index, which is far cheaper than a scatter.
        """
        return isinstance(self.saver, Landings)

    @property
    def past(self) -> Past | None:
        """The saver, if steps read what it has saved, as those of a delay equation do."""
        return self.saver if isinstance(self.saver, Past) else None

    def reading(self, problem: Problem, point: Point) -> Problem:
        """The problem for a step from `point`, which includes what that reads of the past."""
        if self.past is None or point.windows is None:
            return problem
        return self.past.reading(problem, point.elapsed, point.windows)

    @property
    def follows(self) -> bool:
        """Whether steps follow a fast transition. One that is fast enough needs a stiff method."""
        return self.method.implicit and self.equation.may_shift

    def shifts(self, problem: Problem) -> bool:
        """Whether the times of steps move with a perturbation; see `control.shift`."""
        breaks = bool(problem.stops is not None or self.events)
        wanted = self.follows or (breaks and self.equation.switches_after_breaks)
        return wanted and isinstance(self.control, Adaptive)

    def prepare(self, problem: Problem) -> Problem:
        """The problem with its breakpoints, through which alone the steps depend on any time.

        They are the times of the jumps and then the control's own, of which the last is the end.
        """
        breakpoints, span = self.control.breakpoints(problem), problem.saves[-1]
        if isinstance(self.saver, Segments) and not self.saver.from_start:
            breakpoints = jnp.where((span > 0) | (breakpoints < 0), breakpoints, _EMPTY_SPAN)
        if problem.jumps is not None:
            times = problem.jumps.elapsed
            breakpoints = jnp.concatenate([jnp.where(times <= span, times, span), breakpoints])
        saves, stops, jumps = jax.lax.stop_gradient((problem.saves, problem.stops, problem.jumps))
        return problem._replace(saves=saves, stops=stops, jumps=jumps, breakpoints=breakpoints)

    def next_breakpoint(self, problem: Problem, point: Point, index: Array) -> Array:
        """Which breakpoint step number `index`, from `point`, must not pass."""
        if self.in_lockstep:
            return index
        jumps = 0 if problem.jumps is None else len(problem.jumps.elapsed)
        own = problem.breakpoints[jumps:] if jumps else problem.breakpoints
        which = jumps + self.control.next_breakpoint(problem, own, point.elapsed)
        if not jumps:
            return which
        jump, time = next_jump(problem, point)
        return jnp.where(time <= row(problem.breakpoints, which), jump, which)

    def most_steps(self, problem: Problem) -> int:
        """How many steps a solve may take."""
        return self.control.most_steps(problem.breakpoints.shape[-1])

    def first_point(self, problem: Problem, differentiated: bool) -> Point:
        """Where the first step starts."""
        point = Point(jnp.zeros_like(problem.origin), problem.y0)
        if self.past:
            point = point._replace(windows=self.past.no_windows(problem))
        if differentiated and dataclasses.replace(self, phase=-1).shifts(problem):
            point = point._replace(shift=Shift(point.elapsed, point.elapsed))
        return self.events.started(self.equation, problem, point) if self.events else point

    def blank(self, problem: Problem) -> list[Array]:
        """`Values.saved` before the first step."""
        saved = self.saver.blank(problem, self.most_steps(problem))
        return [*saved, self.events.blank(problem)] if self.events else saved

    def entries(self, problem: Problem, index: Array, taken: Taken) -> list[Entry]:
        """What step number `index` has for each of those buffers."""
        entries = self.saver.entries(problem, index, taken)
        return [*entries, self.events.entry(taken)] if self.events else entries

    def values(self, point: Point, saved: list[Array]) -> Values:
        """The results, given the last point and the buffers."""
        return Values(point.y, saved, point.elapsed if self.events else None)

    def last_result(self, problem: Problem, values: Values, report: Report) -> Array:
        """The elapsed time of the last save or record that was reached; −1 if there is none."""
        last = jnp.where(report.reaches(problem.saves), problem.saves, -1).max()
        return jnp.maximum(last, values.saved[-1][:-1, 0].max(initial=0)) if self.events else last

    def advance(
        self, problem: Problem, point: Point, end: Array, limit: Array, choices: Choices
    ) -> Taken:
        """Step from `point` to `end`. If that is `limit`, the next breakpoint, it moves with it."""
        equation, start = self.equation, point.elapsed
        shift = point.shift if point.shift and self.shifts(problem) else None
        problem = problem.having_seen(point.y)
        system, t = system_from(equation, problem, start), problem.time(start)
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

        h = problem.direction * (end - start)
        take = self.method.step if isinstance(self.saver, Segments) else self.method.bare_step
        step = take(system, t, h, point.y, point.state, choices.method)
        after = point._replace(elapsed=end, y=point.y + step.increment, state=step.state)
        taken = Taken(point, after, step, end)
        if self.events:
            taken = self.events.cut(equation, problem, taken, choices.firing)
        if equation.has_switches:
            taken = saltation.across_switches(equation, self.method, problem, taken)
        if shift is not None:
            shift = self._shifted(problem, shift, taken, lands)
            taken = taken._replace(after=taken.after._replace(shift=shift))
        return self.events.affect(equation, problem, taken) if self.events else taken

    def _shifted(self, problem: Problem, shift: Shift, taken: Taken, lands: Array) -> Shift:
        before, after = taken.before, taken.after
        size = after.elapsed - before.elapsed
        short = jnp.where(lands | (not self.follows), 0, shift.longest / self.equation.shift_onset)
        if self.equation.switches_after_breaks:
            # A step across a jump of f blends both sides, so its size must have no large tangent.
            shift = shift._replace(tau=tangent_of(after.elapsed))
        return shift.following(time_weights(problem, short, size, before.y, after.y), size, after.y)
