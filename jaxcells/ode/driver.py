"""The driver: one loop that tries steps until the end or a failure.

`advance` is one step, as the solve takes it and as its derivative takes it again.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells._jax.unvmap import unvmap_max, where_needed
from jaxcells.core.placement import vary, varying_axes
from jaxcells.ode import algebraic
from jaxcells.ode.autodiff.probe import Probe, Tangents
from jaxcells.ode.autodiff.tape import Tape
from jaxcells.ode.control import adaptive, errors
from jaxcells.ode.control.adaptive import Adaptive, Control, Controller, Verdict
from jaxcells.ode.control.errors import Errors
from jaxcells.ode.control.poles import poles
from jaxcells.ode.control.shift import Shift, tangent_of, time_weights
from jaxcells.ode.equation import Equation, system_from
from jaxcells.ode.events import saltation
from jaxcells.ode.events.effects import Events, next_jump
from jaxcells.ode.indexing import put, row
from jaxcells.ode.methods.base import Method
from jaxcells.ode.problem import Problem, resolved_size
from jaxcells.ode.progress import show_progress
from jaxcells.ode.saving import Landings, Saver, Segments
from jaxcells.ode.status import Reason, Report, growth
from jaxcells.ode.step import Choices, Entry, Point, Taken, Values

# An empty span is stretched to this, so that its polynomial still has a derivative in time.
_EMPTY_SPAN = 1e-12


class Result(NamedTuple):
    """The solution at the saves, whether each was reached, and how the solve ended."""

    ys: Array
    reached: Array
    report: Report
    values: Values


class _Carry(NamedTuple):
    point: Point  # where the last accepted step ended
    tangents: Tangents | None  # the probe's, at that point
    controller: Controller
    reason: Array
    attempts: Array  # the same for all members of a batch
    evaluations: Array
    peak: Array | None  # see `Problem.peak`
    # Every attempt writes to these, at a place that later attempts overwrite unless it was
    # accepted. That spares a select over whole buffers, also for finished members of a batch.
    saved: list[Array]
    probed: list[Array]  # the probe's of these, if it keeps them
    tape: Tape | None


@dataclasses.dataclass(frozen=True)
class Driver:
    """All that a compiled solve depends on, other than arrays."""

    equation: Equation
    method: Method
    control: Control
    saver: Saver
    events: Events | None = None
    progress: bool = False

    @property
    def in_lockstep(self) -> bool:
        """Whether attempt number i ends on breakpoint number i, whatever the numbers are.

        A batch then writes its buffers at one index, which is far cheaper than a scatter.
        """
        return isinstance(self.saver, Landings)

    @property
    def follows(self) -> bool:
        """Whether steps follow a fast transition. One that is fast enough needs a stiff method."""
        return self.method.implicit and self.equation.may_shift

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
        if differentiated and isinstance(self.control, Adaptive):
            breaks = problem.stops is not None or self.events
            if self.follows or (breaks and self.equation.switches_after_breaks):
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
        equation, start, shift = self.equation, point.elapsed, point.shift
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

    def solve(
        self, problem: Problem, probe: Probe | None = None, tape: Tape | None = None
    ) -> tuple[Values, Report, Tape | None]:
        """Solve a prepared problem. See `autodiff` for the probe to heed and the tape to fill."""
        last = jax.lax.while_loop(
            lambda carry: unvmap_max(carry.reason == Reason.RUNNING.value),
            lambda carry: self._attempt(problem, probe, carry),
            vary(self._first(problem, probe, tape), varying_axes(problem)),
        )
        point, counts, tape = last.point, last.controller, last.tape
        report = Report(
            last.reason,
            counts.accepted,
            counts.rejected,
            last.evaluations,
            point.elapsed,
            growth(problem.y0, point.y),
            counts.size,
            point.tally and point.tally.effects,
        )
        if probe and probe.kept and tape and last.tangents:
            found = probe.sensitivities(last.tangents, last.probed)
            tape = dataclasses.replace(tape, sensitivities=found)
        return self.values(point, last.saved), report, tape

    def _first(self, problem: Problem, probe: Probe | None, tape: Tape | None) -> _Carry:
        # An effect or a stop changes f between two steps, and a slope would lack a saltation.
        unbroken = problem.stops is None and not self.events and not self.equation.has_switches

        def start(problem: Problem) -> tuple[Point, Array]:
            point = self.first_point(problem, probe is not None or tape is not None)
            system = system_from(self.equation, problem, point.elapsed)
            slope = system.rhs(problem.origin, point.y)
            state = self.method.first_state(system, problem.origin, point.y, slope, unbroken)
            return point._replace(state=state), slope

        point, slope = start(problem)
        finite = jnp.isfinite(problem.y0 if self.in_lockstep else problem.y0 + 0 * slope).all()
        reason = jnp.int32(Reason.RUNNING)
        if problem.mass is not None:
            system = system_from(self.equation, problem, point.elapsed)
            reason = algebraic.check_start(system, problem)
        reason = jnp.where(finite, reason, Reason.BAD_START.value)
        reason = jnp.where(problem.refusal == Reason.RUNNING.value, reason, problem.refusal)
        tangents = probe.start(lambda problem: start(problem)[0], problem) if probe else None
        controller = Controller.first(self.control.first_size(problem, self.method, slope))
        controller = controller.bounded(problem)
        counts = jnp.int32(0), jnp.int32(not self.in_lockstep or point.state is not None)
        saved = self.blank(problem)
        probed = probe.blank(saved) if probe else []
        return _Carry(
            point, tangents, controller, reason, *counts, problem.peak, saved, probed, tape
        )

    def _attempt(self, problem: Problem, probe: Probe | None, carry: _Carry) -> _Carry:
        point, controller, tape = carry.point, carry.controller, carry.tape
        problem = problem._replace(peak=carry.peak).having_seen(point.y)
        index = carry.attempts if self.in_lockstep else controller.accepted
        start, which = point.elapsed, self.next_breakpoint(problem, point, index)
        limit = row(problem.breakpoints, which)
        size = self.method.bounded(point.state, controller.size)
        size = tape.rounded(size) if tape else size
        end = limit if self.in_lockstep else adaptive.end(start, size, limit)
        choice = self.method.choose(point.state, end - start)

        def trial(
            problem: Problem, point: Point
        ) -> tuple[tuple[Point, Errors, list[Array]], tuple[Taken, Array | None, Array | None]]:
            """What the probe differentiates, and what it does not."""
            own_limit = row(problem.breakpoints, which)
            taken = self.advance(problem, point, end, own_limit, Choices(choice))
            found, of_jacobian, slides = self._errors(problem, taken)
            entries = self.entries(problem, index, taken) if carry.probed else []
            taken = taken._replace(step=taken.step._replace(solve=None, secant=None))
            return (taken.after, found, [entry.value for entry in entries]), (
                taken,
                of_jacobian,
                slides,
            )

        if probe is None or carry.tangents is None:
            (_, found, changes), (taken, of_jacobian, slides) = trial(problem, point)
            sizes, tangents = adaptive.sizes(adaptive.judging(problem, taken), found, point.y), None
        else:
            (_, found, _), (taken, of_jacobian, slides), tangents, probed, changes = (
                probe.alongside(trial, problem, point, carry.tangents)
            )
            sizes = adaptive.sizes(adaptive.judging(problem, taken), found, point.y)
            # At a kink in f the probe's equation jumps. That may shorten steps, but not stall them.
            resolved = end - start > resolved_size(start)
            sizes = jax.tree.map(lambda a, b: jnp.maximum(a, resolved * b), sizes, probed)

        finite = jnp.isfinite(taken.before.y + taken.step.increment).all()
        if not isinstance(self.control, Adaptive):
            finite &= taken.step.unstable is None or ~taken.step.unstable
            sizes = Errors(jnp.where(finite, 0, jnp.inf), None, None)
        if taken.search is not None:
            finite &= taken.search.finite
            refused = taken.search.too_long | ~taken.search.finite
            error = jnp.maximum(sizes.end, taken.search.error * isinstance(self.control, Adaptive))
            sizes = sizes._replace(end=jnp.where(refused, jnp.inf, error))
        met = None
        if isinstance(self.control, Adaptive) and self.equation.has_poles:
            met = poles(self.equation.rhs, problem, taken)
            sizes = sizes._replace(end=jnp.where(met.crossed, jnp.inf, sizes.end))
        running, lands = carry.reason == Reason.RUNNING.value, end == limit
        verdict = Verdict(sizes, of_jacobian, end - start, lands)
        accept, controller = self.control.judge(self.method, controller, verdict)
        accept &= running
        controller = controller.counted(accept, running).bounded(problem)
        reached, tangents = jax.tree.map(
            lambda new, old: jnp.where(accept, new, old),
            (taken.after, tangents),
            (point, carry.tangents),
        )
        seen = problem.having_seen(reached.y)
        if tangents and seen.peak is not None:  # Their peaks are in units of atol.
            ratio = problem.atol[0] / seen.atol[0]
            peaks = [
                jnp.minimum(peak * ratio, jnp.finfo(ratio.dtype).max) for peak in tangents.peaks
            ]
            tangents = tangents._replace(peaks=peaks)

        if self.in_lockstep:
            reason = jnp.where(accept, Reason.RUNNING.value, Reason.FIXED_STEP.value)
            done = index + 1 >= len(problem.breakpoints)
        else:
            reason = controller.failure(reached.elapsed, finite, self.most_steps(problem))
            done = taken.after.elapsed >= problem.breakpoints[-1]
        if met is not None:
            stalled = (reason == Reason.STEP_TOO_SMALL.value) | (reason == Reason.NOT_FINITE.value)
            reason = jnp.where(met.near & stalled, Reason.POLE.value, reason)
        if problem.mass is not None:  # No shorter step mends a restart that has failed.
            reason = jnp.where(jnp.isfinite(taken.before.y).all(), reason, Reason.NO_RESTART.value)
        ending = jnp.where(done, Reason.DONE.value, Reason.RUNNING.value)
        if self.events:
            reason = self.events.failure(taken, reason)
            ending = self.events.ending(problem, taken, done)
        if slides is not None:
            ending = jnp.where(slides, Reason.SLIDING.value, ending)
        if problem.stops and problem.stops.horizon is not None:
            beyond = taken.after.elapsed >= problem.stops.horizon
            ending = jnp.where(
                beyond & (ending == Reason.RUNNING.value), Reason.FLIPS.value, ending
            )
        reason = jnp.where(accept & (ending != Reason.RUNNING.value), ending, reason)
        reason = jnp.where(running, reason, carry.reason).astype(jnp.int32)
        if self.progress:
            goes_on = reason == Reason.RUNNING.value
            show_progress(problem, start, reached.elapsed, carry.attempts == 0, goes_on)
        entries = self.entries(problem, index, taken)
        choices = Choices(choice, taken.firing)
        return _Carry(
            reached,
            tangents,
            controller,
            reason,
            carry.attempts + 1,
            carry.evaluations + running.astype(jnp.int32) * taken.step.evaluations,
            seen.peak,
            [put(buffer, e.slot, e.value) for buffer, e in zip(carry.saved, entries, strict=True)],
            [put(b, e.slot, c) for b, e, c in zip(carry.probed, entries, changes, strict=False)],
            tape and tape.write(index, point, size, lands, choices),
        )

    def _errors(self, problem: Problem, taken: Taken) -> tuple[Errors, Array | None, Array | None]:
        """A step's errors; that of its Jacobian; and whether it slides along a switch."""
        equation, method, saver = self.equation, self.method, self.saver
        found = errors.of_method(taken)
        if not isinstance(self.control, Adaptive):
            return found, None, None
        system, of_jacobian = system_from(equation, problem, taken.before.elapsed), None
        if method.implicit and isinstance(saver, Segments):
            always = saver.every_step or equation.has_events
            within = errors.of_dense_output(problem, system, taken, method.gamma, always)
            found = Errors(found.end, found.y, *within)
        if (
            isinstance(saver, Segments)
            and len(problem.saves) > 1 + saver.from_start
            and "t" in equation.rhs.traits.result
        ):
            missed = errors.of_forcing(problem, system, taken, method.gamma)
            off = adaptive.sizes(adaptive.judging(problem, taken), found, taken.before.y).within
            if off is not None:  # A step further off is rejected anyway, and must raise the alarm.
                missed &= off <= adaptive.DENSE_ALARM
            found = found._replace(end=jnp.where(missed, jnp.inf, found.end))
        if method.implicit and equation.jacobian_in_doubt:
            of_jacobian = errors.of_jacobian(problem, system, taken)
        slides = equation.has_switches and saltation.slides(equation, method, problem, taken)
        return found, of_jacobian, None if slides is False else slides

    def _shifted(self, problem: Problem, shift: Shift, taken: Taken, lands: Array) -> Shift:
        before, after = taken.before, taken.after
        size = after.elapsed - before.elapsed
        short = jnp.where(lands | (not self.follows), 0, shift.longest / self.equation.shift_onset)
        if self.equation.switches_after_breaks:
            # A step across a jump of f blends both sides, so its size must have no large tangent.
            shift = shift._replace(tau=tangent_of(after.elapsed))
        return shift.following(time_weights(problem, short, size, before.y, after.y), size, after.y)
