"""The adaptive stepper: one `while_loop` that tries steps until the end or a failure."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells._jax.unvmap import unvmap_max, where_needed
from jaxcells.core.memory import check_fits
from jaxcells.core.placement import vary, varying_axes
from jaxcells.ode.indexing import count_up_to, put, row, rows_of
from jaxcells.ode.problem import Problem
from jaxcells.ode.status import Reason, Report, growth
from jaxcells.ode.stepping import control, dense, errors
from jaxcells.ode.stepping.control import Controller
from jaxcells.ode.stepping.errors import Errors
from jaxcells.ode.stepping.saltation import Switched, slides
from jaxcells.ode.stepping.shift import Shift, tangent_of
from jaxcells.ode.stepping.stepper import Entry, Point, Stepper, Taken, Values, written

# An empty span is stretched to this, so that its polynomial still has a derivative in time.
_EMPTY_SPAN = 1e-12


class _Carry(NamedTuple):
    point: Point  # where the last accepted step ended
    tangents: Any  # the probe's, at that point
    controller: Controller
    reason: Array
    # Every attempt writes to these, at a place that later attempts overwrite unless it was
    # accepted. That spares a select over whole buffers, also for finished members of a batch.
    saved: list[Array]
    probed: list[Array]  # the probe's of these, if it keeps them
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
            point.tally and point.tally.effects,
        )
        tape = last.tape
        if probe and probe.kept:
            found = probe.sensitivities(last.tangents, last.probed)
            tape = dataclasses.replace(tape, sensitivities=found)
        return self.values(point, last.saved), report, tape

    def _first(self, problem: Problem, probe: Any, tape: Any) -> _Carry:
        differentiated = probe is not None or tape is not None

        def start(problem: Problem) -> tuple[Point, Array]:
            point = self.first_point(problem, differentiated)
            slope = self.system(problem, point.elapsed).rhs(problem.origin, point.y)
            fsal = self.method.fsal and problem.stops is None and point.tally is None
            fsal &= not self.equation.has_switches  # The slope would lack their saltation.
            return point._replace(slope=slope if fsal else None), slope

        point, slope = start(problem)
        bad_slope = ~jnp.isfinite(slope).all() & problem.good_times
        reason = jnp.where(bad_slope, Reason.BAD_START.value, self.check_start(problem))
        tangents = probe and probe.start(lambda problem: start(problem)[0], problem)
        controller = Controller.first(problem, self.method, slope)
        saved = self.blank(problem)
        probed = probe.blank(saved) if probe else []
        return _Carry(point, tangents, controller, reason, saved, probed, tape)

    def _attempt(self, problem: Problem, probe: Any, carry: _Carry) -> _Carry:
        point, controller, index = carry.point, carry.controller, carry.controller.accepted
        start, which = point.elapsed, self.next_breakpoint(problem, point, index)
        limit = row(problem.breakpoints, which)
        end = control.end(
            start, carry.tape.rounded(controller.size) if carry.tape else controller.size, limit
        )

        def trial(problem: Problem, point: Point) -> tuple[tuple[Point, Errors, list[Array]], Any]:
            taken = self.advance(problem, point, end, row(problem.breakpoints, which))
            step = taken.step
            found = Errors(
                step.error, taken.before.y + step.increment, *self._dense_error(problem, taken)
            )
            checks = self._jacobian_error(problem, taken), self._slides(problem, taken)
            entries = self.to_save(problem, index, taken) if carry.probed else []
            differentiable = taken.after, found, [entry.value for entry in entries]
            return differentiable, (taken._replace(step=step._replace(solve=None)), *checks)

        if probe is None:
            (_, found, changes), (taken, swallowed, slides) = trial(problem, point)
            sizes, tangents = control.sizes(problem, found, point.y), None
        else:
            (_, found, _), (taken, swallowed, slides), tangents, probed, changes = probe.alongside(
                trial, problem, point, carry.tangents
            )
            sizes = control.sizes(problem, found, point.y)
            # At a kink in f the probe's equation jumps. That may shorten steps, but not stall them.
            resolved = end - start > control.resolved_size(start)
            sizes = jax.tree.map(lambda a, b: jnp.maximum(a, resolved * b), sizes, probed)

        running = carry.reason == Reason.RUNNING.value
        sizes, swallowed = self.weighed(taken, sizes, swallowed)
        accept, controller = controller.judge(
            self.method, sizes, swallowed, end - start, end == limit, running
        )
        reached, tangents = jax.tree.map(
            lambda new, old: jnp.where(accept, new, old),
            (taken.after, tangents),
            (point, carry.tangents),
        )
        reason = self.failure(controller, reached.elapsed, taken, jnp.isfinite(found.y).all())
        ending = self.ending(problem, taken)
        if slides is not None:
            ending = jnp.where(slides, Reason.SLIDING.value, ending)
        reason = jnp.where(accept & (ending != Reason.RUNNING.value), ending, reason)
        entries = self.to_save(problem, index, taken)
        return _Carry(
            reached,
            tangents,
            controller,
            jnp.where(running, reason, carry.reason).astype(jnp.int32),
            written(carry.saved, entries),
            [put(b, e.slot, c) for b, e, c in zip(carry.probed, entries, changes, strict=False)],
            carry.tape
            and carry.tape.write(index, point, carry.controller.size, end == limit, taken.firing),
        )

    def weighed(self, taken: Taken, sizes: Errors, swallowed: Any) -> tuple[Errors, Any]:
        """The errors that decide on a step."""
        return sizes, swallowed

    def failure(self, controller: Controller, elapsed: Array, taken: Taken, finite: Array) -> Array:
        """Why no further step can be tried after this one, or `Reason.RUNNING`."""
        return controller.failure(elapsed, finite, self.max_steps)

    def ending(self, problem: Problem, taken: Taken) -> Array:
        """Why the solve is over if this step is accepted, or `Reason.RUNNING`."""
        done = taken.after.elapsed >= problem.breakpoints[-1]
        return jnp.where(done, Reason.DONE.value, Reason.RUNNING.value)

    def reads_every_step(self) -> bool:
        """Whether the dense output matters also where there is no save."""
        return self.keep_all

    def _dense_error(self, problem: Problem, taken: Taken) -> tuple[Any, Any]:
        if not (self.method.implicit and self.saves_inside(problem)):
            return None, None
        start, end, y = taken.before.elapsed, taken.end, taken.before.y
        margin = control.resolved_size(start)
        slot = jnp.minimum(count_up_to(problem.saves, start + margin), len(problem.saves) - 1)
        saves = row(problem.saves, slot) < end
        read = (saves | self.reads_every_step()) & (end - start > margin)

        def measure() -> tuple[Array, Array]:
            # Any save time may have a tangent if the last one has.
            lag = saves * problem.direction * tangent_of(problem.breakpoints[-1] - start)
            system, h = self.system(problem, start), problem.direction * (end - start)
            t, gamma = problem.time(start), self.method.gamma
            return errors.of_dense_output(system, t, h, y, taken.step, gamma, lag, problem.rtol)

        return where_needed(read, measure, (rows_of(y, 2), rows_of(y, 3)))

    def _jacobian_error(self, problem: Problem, taken: Taken) -> Array | None:
        if not (self.method.implicit and self.equation.jacobian_in_doubt):
            return None
        start, y = taken.before.elapsed, taken.before.y
        lost = errors.of_jacobian(
            problem, self.system(problem, start), problem.time(start), y, taken.step
        )
        return problem.error_size(jax.lax.stop_gradient(lost), jnp.abs(y))

    def _slides(self, problem: Problem, taken: Taken) -> Array | None:
        """Whether an Euler step meets a switch that the solution slides along."""
        if not self.equation.has_switches:
            return None
        switched, solve = Switched(self.equation, problem), taken.step.solve
        t, y = switched.place(taken.before.elapsed, taken.before.y)
        h = problem.direction * (taken.after.elapsed - taken.before.elapsed)
        slope = switched.read((t, y)).value
        change = h * slope if solve is None else solve(slope, 0 * y) / self.method.gamma
        return slides(switched, (t, y), (t + h, y + change)) & (taken.after.elapsed == taken.end)

    def first_point(self, problem: Problem, differentiated: bool) -> Point:
        point = super().first_point(problem, differentiated)
        breaks = problem.stops is not None or self.equation.effects
        shifts = differentiated and (
            self.follows or (breaks and self.equation.switches_after_breaks)
        )
        return point._replace(shift=Shift(point.elapsed, point.elapsed) if shifts else None)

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

    def blank(self, problem: Problem) -> list[Array]:
        if not self.saves_inside(problem):
            return []
        rows = self.max_steps if self.keep_all else len(problem.saves)
        width = dense.width(self.method.dense_rows, len(problem.y0))
        segments = jax.ShapeDtypeStruct((rows + 1, width), problem.y0.dtype)
        check_fits(
            segments,
            "the dense output",
            "Lower max_steps." if self.keep_all else "Save at fewer ts.",
        )
        return [jnp.zeros(segments.shape, segments.dtype)]

    def to_save(self, problem: Problem, index: Array, taken: Taken) -> list[Entry]:
        if not self.saves_inside(problem):
            return []
        segment = dense.segment(taken.before.elapsed, taken.end, taken.before.y, taken.step)
        if self.keep_all:
            return [Entry(jnp.bool_(True), index, segment)]
        slot = jnp.where(index > 0, count_up_to(problem.saves, taken.before.elapsed), 0)
        first = row(problem.saves, jnp.minimum(slot, len(problem.saves) - 1))
        return [Entry(first <= taken.end, slot, segment)]

    def outputs(self, problem: Problem, values: Values, report: Report) -> tuple[Array, Array]:
        reached = (problem.saves <= report.elapsed) & (report.accepted > 0)
        if not values.saved:
            return values.y[None], reached
        rows = values.saved[0][:-1]
        filled = jnp.where(dense.is_written(rows), jnp.arange(len(rows)), 0)
        segments = jnp.where(reached[:, None], rows[jax.lax.cummax(filled)], 0)
        times = jnp.where(reached, problem.saves, 0)
        return jax.vmap(dense.evaluate, (0, 0, None))(segments, times, len(problem.y0)), reached

    def sequential_vmap(self, size: int) -> bool:
        # A member's matrices then stay in the cache, and none waits for the slowest.
        return self.method.implicit and size >= 12

    def saves_inside(self, problem: Problem) -> bool:
        """Whether steps leave their segments."""
        return self.keep_all or len(problem.saves) > 1
