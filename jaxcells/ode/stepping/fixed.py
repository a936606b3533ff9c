"""The fixed stepper: equal steps between save times, with no control of the error."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells.core.placement import vary, varying_axes
from jaxcells.ode.indexing import row, rows_of
from jaxcells.ode.problem import Problem
from jaxcells.ode.status import Reason, Report, growth
from jaxcells.ode.stepping.stepper import Entry, Point, Stepper, Taken, Values, written


@dataclasses.dataclass(frozen=True)
class Fixed(Stepper):
    """`steps` steps in each interval between neighbouring saves and stops."""

    steps: int

    def breakpoints(self, problem: Problem) -> Array:
        return _ends(problem)[0]

    def next_breakpoint(self, problem: Problem, point: Point, index: Array) -> Array:
        return index // self.steps

    def most_steps(self, problem: Problem) -> int:
        return problem.breakpoints.shape[-1] * self.steps

    def end_of(self, point: Point, index: Array, limit: Array, tape: Any = None) -> Array:
        left = self.steps - index % self.steps
        size = (limit - point.elapsed) / left.astype(limit.dtype)
        return jnp.where(left == 1, limit, point.elapsed + size)

    def blank(self, problem: Problem) -> list[Array]:
        return [rows_of(problem.y0, len(problem.breakpoints))]

    def to_save(self, problem: Problem, index: Array, taken: Taken) -> list[Entry]:
        return [Entry(index % self.steps == self.steps - 1, index // self.steps, taken.after.y)]

    def solve(
        self, problem: Problem, probe: Any = None, tape: Any = None
    ) -> tuple[Values, Report, Any]:
        def take(index: Array, carry: Any) -> Any:
            point, saved, tape = carry
            limit = row(problem.breakpoints, self.next_breakpoint(problem, point, index))
            taken = self.advance(problem, point, self.end_of(point, index, limit), limit)
            saved = written(saved, self.to_save(problem, index, taken))
            return taken.after, saved, tape and tape.write(index, point, limit, True)

        first = self.first_point(problem, tape is not None), self.blank(problem), tape
        (point, (saved,), tape), _ = jax.lax.scan(
            lambda carry, index: (take(index, carry), None),
            vary(first, varying_axes(problem)),
            jnp.arange(self.most_steps(problem), dtype=jnp.int32),
        )

        reason = self.check_start(problem)
        started = reason == Reason.RUNNING.value
        # A state that is not finite stays so, which makes this the number of leading good rows.
        done = jnp.where(started, jnp.isfinite(saved).all(1).sum(dtype=jnp.int32), 0)
        ending = jnp.where(done == len(saved), Reason.DONE.value, Reason.FIXED_STEP.value)
        elapsed = jnp.pad(problem.breakpoints, (1, 0))[done]
        report = Report(
            jnp.where(started, ending, reason),
            done * self.steps,
            0 * done,
            elapsed,
            growth(problem.y0, problem.y0),
            0 * elapsed,
        )
        return Values(point.y, [saved]), report, tape

    def outputs(self, problem: Problem, values: Values, report: Report) -> tuple[Array, Array]:
        rows = _ends(problem)[1]
        return values.saved[0][rows], rows < report.accepted // self.steps


def _ends(problem: Problem) -> tuple[Array, Array]:
    """The ends of the intervals, and which interval ends at each save."""
    ends, rows = problem.saves, jnp.arange(len(problem.saves))
    if problem.stops is not None:
        stops, span = problem.stops.elapsed, ends[-1]
        ends = jnp.concatenate(
            [ends, jnp.where(stops > 0, jnp.where(stops < span, stops, span), 0)]
        )
        order = jnp.argsort(jax.lax.stop_gradient(ends))
        ends, rows = ends[order], jnp.argsort(order)[rows]
    return ends, rows
