"""The adaptive stepper: one `while_loop` that tries steps until the end or a failure."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells._jax.unvmap import unvmap_max
from jaxcells.core.placement import vary, varying_axes
from jaxcells.ode.autodiff.probe import Directions, Probe, direction
from jaxcells.ode.methods.base import Step
from jaxcells.ode.problem import (
    Problem,
    Stepper,
    Tape,
    Values,
    add,
    count_up_to,
    larger_end,
    put,
    row,
)
from jaxcells.ode.status import Reason, Report, growth
from jaxcells.ode.stepping import control, dense

# An empty span is stretched to this, so that its polynomial still has a derivative in time.
_EMPTY_SPAN = 1e-12
# The dense output joins the error test once it has been off by this many tolerances.
_DENSE_ALARM = 10


class _Point(NamedTuple):
    """Where the last accepted step ended."""

    elapsed: Array
    y: Array
    slope: Array | None
    probe: Probe | None
    error: Array
    accepted: Array
    slot: Array  # the row that the next segment goes to


class _Carry(NamedTuple):
    point: _Point
    size: Array
    rejected: Array
    reason: Array
    alarmed: Array
    # Every attempt writes to these, at a place that later attempts overwrite unless it was
    # accepted. That spares a select over whole buffers, also for finished members of a batch.
    segments: Array | None
    tape: Tape | None


@dataclasses.dataclass(frozen=True)
class Adaptive(Stepper):
    """Steps sized by their error. Saving adds steps only where the dense output is far off.

    A step that passes save times leaves its segment in the row of the first of them, and all are
    evaluated together afterwards. With `keep_all`, every step leaves its segment, in order.
    """

    max_steps: int
    keep_all: bool = False

    @property
    def chunk(self) -> int:
        # A short tape has room for every state, and the way back then recomputes none.
        return 1 if self.max_steps <= 128 else math.isqrt(self.max_steps - 1) + 1

    def sequential_vmap(self, size: int) -> bool:
        # A member's matrices then stay in the cache, and none waits for the slowest.
        return self.method.implicit and size >= 12

    def solve(
        self, problem: Problem, perturbed: Problem | None
    ) -> tuple[Values, Report, Tape | None]:
        stepper, directions, probe_y = self, None, jnp.zeros_like(problem.y0)
        if perturbed is not None:
            indices = [i for i, flag in enumerate(perturbed.constants) if flag]
            directions = Directions({i: direction(problem.constants[i], i + 1) for i in indices})
            stepper = dataclasses.replace(self, equation=self.equation.for_probe(indices))
            if any(jax.tree.leaves(perturbed._replace(constants=()))):
                probe_y = probe_y + direction(problem.y0, 0)
        last = jax.lax.while_loop(
            lambda carry: unvmap_max(carry.reason == Reason.RUNNING.value),
            lambda carry: stepper._attempt(problem, directions, carry),
            vary(stepper._first(problem, directions, probe_y), varying_axes(problem)),
        )
        point = last.point
        report = Report(
            last.reason, point.accepted, last.rejected, point.elapsed, growth(problem.y0, point.y)
        )
        tape = last.tape and last.tape._replace(steps=jnp.where(report.ok, point.accepted, 0))
        return Values(point.y, last.segments), report, tape

    def _first(self, problem: Problem, directions: Directions | None, probe_y: Array) -> _Carry:
        y0, zero, none = problem.y0, jnp.zeros_like(problem.origin), jnp.int32(0)
        reuse = self.method.fsal and problem.stops is None

        def slope_at(problem: Problem, y: Array) -> Array:
            return self.system(problem, zero).rhs(problem.origin, y)

        def gap_at(problem: Problem, y: Array) -> Array:
            return self.system(problem, zero).inconsistency(problem.origin, y)

        probe = tape = segments = None
        if directions is not None:
            if problem.mass is not None:  # The probe must satisfy the algebraic equations too.
                probe_y = probe_y + directions.jvp(gap_at, problem, y0, probe_y)[1]
            probe_slope = directions.jvp(slope_at, problem, y0, probe_y)[1] if reuse else None
            probe = Probe(probe_y, probe_slope, jnp.abs(y0).max())
            states = jnp.zeros((-(-self.max_steps // self.chunk) + 1, len(y0)), y0.dtype)
            tape = Tape(none, jnp.zeros(self.max_steps + 2, y0.dtype), states)
        if self._interpolates(problem):
            rows = self.max_steps if self.keep_all else len(problem.saves)
            segments = jnp.zeros((rows + 1, 2 + (2 + self.method.dense_rows) * len(y0)), y0.dtype)

        slope = slope_at(problem, y0)
        reason = self.check_start(problem)
        bad_slope = ~jnp.isfinite(slope).all() & problem.good_times
        reason = jnp.where(bad_slope, Reason.BAD_START.value, reason)
        size = jnp.fmax(
            control.first_size(problem, self.method, slope), control.smallest_size(zero)
        )
        error = zero + control.ERROR_FLOOR
        point = _Point(zero, y0, slope if reuse else None, probe, error, none, none)
        return _Carry(point, size, none, reason, jnp.bool_(False), segments, tape)

    def _attempt(self, problem: Problem, directions: Directions | None, carry: _Carry) -> _Carry:
        point, running = carry.point, carry.reason == Reason.RUNNING.value
        start, limit = point.elapsed, self._limit(problem, point.elapsed)
        lands = start + 1.01 * carry.size >= limit
        end = jnp.where(lands, limit, start + carry.size)
        step, error, probe = self._try(problem, directions, point, end)
        alarmed = carry.alarmed
        if self.method.implicit and self._interpolates(problem):
            within = self._dense_error(problem, point, end, step)
            alarmed |= (error <= 1) & (within > _DENSE_ALARM)
            error = jnp.maximum(error, jnp.where(alarmed, within, 0))

        accept = running & (error <= 1)
        slot = point.slot + 1 if self.keep_all else count_up_to(problem.saves, end)
        reached = _Point(
            end,
            point.y + step.increment,
            None if point.slope is None else step.slope,
            probe,
            jnp.maximum(error, control.ERROR_FLOOR),
            point.accepted + 1,
            slot,
        )
        after = jax.tree.map(lambda new, old: jnp.where(accept, new, old), reached, point)

        factor = control.size_factor(self.method, error, point.error, point.accepted == 0)
        size = jnp.minimum(carry.size, end - start) * factor
        size = jnp.where(accept & lands, jnp.maximum(size, carry.size), size)

        stalled = jnp.where(
            jnp.isfinite(step.increment).all(), Reason.STEP_TOO_SMALL.value, Reason.NOT_FINITE.value
        )
        reason = jnp.where(size >= control.smallest_size(after.elapsed), carry.reason, stalled)
        reason = jnp.where(after.accepted >= self.max_steps, Reason.MAX_STEPS.value, reason)
        reason = jnp.where(accept & (end >= self._span(problem)), Reason.DONE.value, reason)

        segments, tape = carry.segments, carry.tape
        if segments is not None:
            segments = put(segments, point.slot, dense.segment(start, end, point.y, step))
        if tape is not None:
            tape = tape._replace(
                times=put(tape.times, point.accepted + 1, end),
                states=put(tape.states, (point.accepted + self.chunk - 1) // self.chunk, point.y),
            )
        rejected = carry.rejected + (running & ~accept).astype(jnp.int32)
        reason = jnp.where(running, reason, carry.reason)
        return _Carry(after, size, rejected, reason, alarmed, segments, tape)

    def _try(
        self, problem: Problem, directions: Directions | None, point: _Point, end: Array
    ) -> tuple[Step, Array, Probe | None]:
        """A step to `end`, its error in units of the tolerance, and the probe after it."""

        def step_from(problem: Problem, state: tuple[Array, Array | None]) -> Step:
            return self.step(problem, point.elapsed, end, *state)

        state, probe = (point.y, point.slope), point.probe
        if directions is None or probe is None:
            step, probe_error = step_from(problem, state), jnp.zeros_like(end)
        else:
            step, tangent = directions.jvp(step_from, problem, state, (probe.y, probe.slope))
            # At a kink in f the probe's equation jumps. That may shorten steps, but not stall them.
            resolved = end - point.elapsed > control.resolved_size(point.elapsed)
            size = probe.error_size(problem, tangent.increment, tangent.error)
            probe_error = jnp.where(resolved, size, 0)
            probe = probe.advanced(
                tangent.increment, None if probe.slope is None else tangent.slope
            )
        magnitude = larger_end(point.y, step.increment)
        # Where the new state is infinite, the tolerance would be too; 0 · ∞ makes it NaN instead.
        error = problem.error_size(step.error + 0 * magnitude, magnitude)
        return step, jnp.maximum(error, probe_error), probe

    def _dense_error(self, problem: Problem, point: _Point, end: Array, step: Step) -> Array:
        """The error within a step that is read from, in units of the tolerance; else 0.

        A stiff or algebraic variable ends every step on its constraint, however long the step, so
        the method's own estimate says nothing about the values in between.
        """
        start, size = point.elapsed, end - point.elapsed
        # An algebraic variable may jump at a stop. That may shorten steps, but not stall them.
        margin = control.resolved_size(start)
        inside = (problem.saves > start + margin) & (problem.saves < end)
        read = (inside.any() | self.keep_all) & (size > margin)

        def measure() -> Array:
            system, h = self.system(problem, start), problem.direction * size
            gap = dense.correction(system, problem.time(start), h, point.y, step)
            return problem.error_size(gap, larger_end(point.y, step.increment))

        error = jax.lax.cond(unvmap_max(read), measure, lambda: jnp.zeros_like(step.error[0]))
        return jnp.where(read & jnp.isfinite(error), error, 0)

    def retake(self, problem: Problem, tape: Tape, index: Array, values: Values) -> Values:
        # An idle member of a batch takes an empty step from its start, which is sure to be finite.
        active = index < tape.steps
        start, end = (jnp.where(active, row(tape.times, index + i), 0) for i in (0, 1))
        y = jnp.where(active, values.y, problem.y0)
        # Recorded times are constants, except for the user's own, which carry derivatives.
        limit = self._limit(problem, start)
        end = jnp.where(active & (end == limit), limit, end)
        if problem.stops is not None:
            stop = problem.stops.elapsed[count_up_to(problem.stops.elapsed, start) - 1]
            start = jnp.where((start == stop) & (start > 0), stop, start)
        step = self.step(problem, start, end, y)
        saved = values.saved
        if saved is not None:
            slot = jnp.where(index > 0, count_up_to(problem.saves, start), 0)
            passes = active & (count_up_to(problem.saves, end) > slot)
            segment = jnp.where(passes, dense.segment(start, end, y, step), 0)
            saved = add(saved, slot, segment)
        return Values(values.y + jnp.where(active, step.increment, 0), saved)

    def outputs(self, problem: Problem, values: Values, report: Report) -> tuple[Array, Array]:
        reached = (problem.saves <= report.elapsed) & (report.accepted > 0)
        if values.saved is None:
            return values.y[None], reached
        rows = values.saved[:-1]
        written = jnp.where(dense.is_written(rows), jnp.arange(len(rows)), 0)
        segments = jnp.where(reached[:, None], rows[jax.lax.cummax(written)], 0)
        times = jnp.where(reached, problem.saves, 0)
        return jax.vmap(dense.evaluate, (0, 0, None))(segments, times, len(problem.y0)), reached

    def _interpolates(self, problem: Problem) -> bool:
        return self.keep_all or len(problem.saves) > 1

    def _span(self, problem: Problem) -> Array:
        span = problem.saves[-1]
        return jnp.where(span > 0, span, _EMPTY_SPAN) if self._interpolates(problem) else span

    def _limit(self, problem: Problem, elapsed: Array) -> Array:
        """The next time that a step must land on."""
        span = self._span(problem)
        if problem.stops is None:
            return span
        ahead = jnp.pad(problem.stops.elapsed, (0, 1), constant_values=jnp.inf)
        stop = ahead[count_up_to(problem.stops.elapsed, elapsed)]
        return jnp.where(stop < span, stop, span)
