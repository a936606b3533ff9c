"""The adaptive stepper: one `while_loop` that tries steps until the end or a failure."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells._jax.unvmap import unvmap_max, where_needed
from jaxcells.core.placement import vary, varying_axes
from jaxcells.ode.indexing import count_up_to, put, row, rows_of
from jaxcells.ode.memory import check_fits
from jaxcells.ode.methods.base import Step
from jaxcells.ode.problem import Problem
from jaxcells.ode.status import Reason, Report, growth
from jaxcells.ode.stepping import control, dense, errors
from jaxcells.ode.stepping.control import Controller
from jaxcells.ode.stepping.errors import Errors
from jaxcells.ode.stepping.shift import Shift, tangent_of
from jaxcells.ode.stepping.stepper import Point, Stepper, Values

# An empty span is stretched to this, so that its polynomial still has a derivative in time.
_EMPTY_SPAN = 1e-12


class _Carry(NamedTuple):
    point: Point  # where the last accepted step ended
    tangents: Any  # the probe's, at that point
    controller: Controller
    reason: Array
    # Every attempt writes to these, at a place that later attempts overwrite unless it was
    # accepted. That spares a select over whole buffers, also for finished members of a batch.
    segments: Array | None
    tape: Any


@dataclasses.dataclass(frozen=True)
class Adaptive(Stepper):
    """Steps sized by their error. Saving adds steps only where the dense output is far off.

    A step that passes save times leaves its segment in the row of the first of them, and all are
    evaluated together afterwards. With `keep_all`, every step leaves its segment, in order.
    """

    max_steps: int
    keep_all: bool = False

    def solve(
        self, problem: Problem, probe: Any = None, tape: Any = None
    ) -> tuple[Values, Report, Any]:
        last = jax.lax.while_loop(
            lambda carry: unvmap_max(carry.reason == Reason.RUNNING.value),
            lambda carry: self._attempt(problem, probe, carry),
            vary(self._first(problem, probe, tape), varying_axes(problem)),
        )
        point, counts = last.point, last.controller
        report = Report(
            last.reason,
            counts.accepted,
            counts.rejected,
            point.elapsed,
            growth(problem.y0, point.y),
            counts.size,
        )
        return Values(point.y, last.segments), report, last.tape

    def _first(self, problem: Problem, probe: Any, tape: Any) -> _Carry:
        differentiated = probe is not None or tape is not None

        def start(problem: Problem) -> tuple[Point, Array]:
            point = self.first_point(problem, differentiated)
            slope = self.system(problem, point.elapsed).rhs(problem.origin, point.y)
            fsal = self.method.fsal and problem.stops is None
            return point._replace(slope=slope if fsal else None), slope

        point, slope = start(problem)
        bad_slope = ~jnp.isfinite(slope).all() & problem.good_times
        reason = jnp.where(bad_slope, Reason.BAD_START.value, self.check_start(problem))
        tangents = probe and probe.start(lambda problem: start(problem)[0], problem)
        controller = Controller.first(problem, self.method, slope)
        return _Carry(point, tangents, controller, reason, self.blank(problem), tape)

    def _attempt(self, problem: Problem, probe: Any, carry: _Carry) -> _Carry:
        point, controller, index = carry.point, carry.controller, carry.controller.accepted
        start, which = point.elapsed, self.next_breakpoint(problem, point, index)
        limit = row(problem.breakpoints, which)
        end = control.end(
            start, carry.tape.rounded(controller.size) if carry.tape else controller.size, limit
        )

        def trial(problem: Problem, point: Point) -> tuple[tuple[Point, Errors], Any]:
            before, after, step = self.advance(problem, point, end, row(problem.breakpoints, which))
            found = Errors(step.error, *self._dense_error(problem, before, after, step))
            saved = self.saves_inside(problem) and self.to_save(problem, index, before, after, step)
            return (after, found), (saved, self._jacobian_error(problem, before, step))

        if probe is None:
            (after, found), (saved, swallowed) = trial(problem, point)
            sizes, tangents = control.sizes(problem, found, point.y, after.y), None
        else:
            (after, found), (saved, swallowed), tangents, probed = probe.alongside(
                trial, problem, point, carry.tangents
            )
            sizes = control.sizes(problem, found, point.y, after.y)
            # At a kink in f the probe's equation jumps. That may shorten steps, but not stall them.
            resolved = end - start > control.resolved_size(start)
            sizes = jax.tree.map(lambda a, b: jnp.maximum(a, resolved * b), sizes, probed)

        running = carry.reason == Reason.RUNNING.value
        accept, controller = controller.judge(
            self.method, sizes, swallowed, end - start, end == limit, running
        )
        reached, tangents = jax.tree.map(
            lambda new, old: jnp.where(accept, new, old), (after, tangents), (point, carry.tangents)
        )
        reason = controller.failure(reached.elapsed, jnp.isfinite(after.y).all(), self.max_steps)
        reason = jnp.where(accept & (end >= problem.breakpoints[-1]), Reason.DONE.value, reason)
        return _Carry(
            reached,
            tangents,
            controller,
            jnp.where(running, reason, carry.reason),
            put(carry.segments, *saved[1:]) if saved else None,
            carry.tape and carry.tape.write(index, point, carry.controller.size, end == limit),
        )

    def _dense_error(
        self, problem: Problem, before: Point, after: Point, step: Step
    ) -> tuple[Any, Any]:
        if not (self.method.implicit and self.saves_inside(problem)):
            return None, None
        start, end = before.elapsed, after.elapsed
        margin = control.resolved_size(start)
        slot = jnp.minimum(count_up_to(problem.saves, start + margin), len(problem.saves) - 1)
        read = ((row(problem.saves, slot) < end) | self.keep_all) & (end - start > margin)

        def measure() -> tuple[Array, Array]:
            # Any save time may have a tangent if the last one has.
            lag = (
                0
                if self.keep_all
                else problem.direction * tangent_of(problem.breakpoints[-1] - start)
            )
            system, h = self.system(problem, start), problem.direction * (end - start)
            t, gamma = problem.time(start), self.method.gamma
            return errors.of_dense_output(system, t, h, before.y, step, gamma, lag, problem.rtol)

        return where_needed(read, measure, (rows_of(before.y, 2), rows_of(before.y, 3)))

    def _jacobian_error(self, problem: Problem, before: Point, step: Step) -> Array | None:
        if not (self.method.implicit and self.equation.jacobian_in_doubt):
            return None
        system, t = self.system(problem, before.elapsed), problem.time(before.elapsed)
        lost = errors.of_jacobian(problem, system, t, before.y, step)
        return problem.error_size(jax.lax.stop_gradient(lost), jnp.abs(before.y))

    def first_point(self, problem: Problem, differentiated: bool) -> Point:
        point = super().first_point(problem, differentiated)
        shifts = differentiated and self.shifts
        return point._replace(shift=Shift(point.elapsed, point.elapsed) if shifts else None)

    @property
    def shifts(self) -> bool:
        """Whether the steps move with a perturbation. Transitions that fast need a stiff method."""
        return self.method.implicit and self.equation.may_shift

    def breakpoints(self, problem: Problem) -> Array:
        span = problem.saves[-1:]
        if self.saves_inside(problem):
            span = jnp.where(span > 0, span, _EMPTY_SPAN)
        if problem.stops is None:
            return span
        stops = problem.stops.elapsed
        return jnp.concatenate([jnp.where(stops < span, stops, span), span])

    def next_breakpoint(self, problem: Problem, point: Point, index: Array) -> Array:
        if problem.stops is None:
            return jnp.int32(0)
        return count_up_to(problem.stops.elapsed, point.elapsed)

    def most_steps(self, problem: Problem) -> int:
        return self.max_steps

    def end_of(self, point: Point, index: Array, limit: Array, tape: Any) -> Array:
        return tape.end(index, point.elapsed, limit)

    def blank(self, problem: Problem) -> Array | None:
        if not self.saves_inside(problem):
            return None
        rows = self.max_steps if self.keep_all else len(problem.saves)
        width = dense.width(self.method.dense_rows, len(problem.y0))
        segments = jax.ShapeDtypeStruct((rows + 1, width), problem.y0.dtype)
        check_fits(
            segments,
            "the dense output",
            "Lower max_steps." if self.keep_all else "Save at fewer ts.",
        )
        return jnp.zeros(segments.shape, segments.dtype)

    def to_save(
        self, problem: Problem, index: Array, before: Point, after: Point, step: Step
    ) -> tuple[Array, Array, Array]:
        segment = dense.segment(before.elapsed, after.elapsed, before.y, step)
        if self.keep_all:
            return jnp.bool_(True), index, segment
        slot = jnp.where(index > 0, count_up_to(problem.saves, before.elapsed), 0)
        first = row(problem.saves, jnp.minimum(slot, len(problem.saves) - 1))
        return first <= after.elapsed, slot, segment

    def outputs(self, problem: Problem, values: Values, report: Report) -> tuple[Array, Array]:
        reached = (problem.saves <= report.elapsed) & (report.accepted > 0)
        if values.saved is None:
            return values.y[None], reached
        rows = values.saved[:-1]
        written = jnp.where(dense.is_written(rows), jnp.arange(len(rows)), 0)
        segments = jnp.where(reached[:, None], rows[jax.lax.cummax(written)], 0)
        times = jnp.where(reached, problem.saves, 0)
        return jax.vmap(dense.evaluate, (0, 0, None))(segments, times, len(problem.y0)), reached

    def sequential_vmap(self, size: int) -> bool:
        # A member's matrices then stay in the cache, and none waits for the slowest.
        return self.method.implicit and size >= 12

    def saves_inside(self, problem: Problem) -> bool:
        return self.keep_all or len(problem.saves) > 1
