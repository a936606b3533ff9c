"""The fixed stepper: equal steps between save times, with no control of the error."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells.core.placement import vary, varying_axes
from jaxcells.ode.problem import Problem, Stepper, Tape, Values, add, put, row
from jaxcells.ode.status import Reason, Report, growth


@dataclasses.dataclass(frozen=True)
class Fixed(Stepper):
    """`steps` steps in each interval between neighbouring saves and stops."""

    steps: int

    @property
    def chunk(self) -> int:
        return 1

    def solve(
        self, problem: Problem, perturbed: Problem | None
    ) -> tuple[Values, Report, Tape | None]:
        knots, y0 = _knots(problem)[0], problem.y0
        intervals = len(knots) - 1

        def take(carry: Values, index: Array) -> tuple[Values, Array | None]:
            y = carry.y + self.step(problem, *self._ends(knots, index), carry.y).increment
            saved = put(carry.saved, index // self.steps, y)
            return Values(y, saved), None if perturbed is None else carry.y

        first = vary(Values(y0, jnp.zeros((intervals, len(y0)), y0.dtype)), varying_axes(problem))
        values, states = jax.lax.scan(
            take, first, jnp.arange(intervals * self.steps, dtype=jnp.int32)
        )

        reason = self.check_start(problem)
        started = reason == Reason.RUNNING.value
        # A state that is not finite stays so, which makes this the number of leading good rows.
        done = jnp.where(started, jnp.isfinite(values.saved).all(1).sum(dtype=jnp.int32), 0)
        ending = jnp.where(done == intervals, Reason.DONE.value, Reason.FIXED_STEP.value)
        reason, accepted = jnp.where(started, ending, reason), done * self.steps
        report = Report(reason, accepted, 0 * done, knots[done], growth(y0, y0))
        tape = None if states is None else Tape(jnp.where(report.ok, accepted, 0), None, states)
        return values, report, tape

    def retake(self, problem: Problem, tape: Tape, index: Array, values: Values) -> Values:
        active = index < tape.steps
        start, end = (jnp.where(active, time, 0) for time in self._ends(_knots(problem)[0], index))
        increment = self.step(
            problem, start, end, jnp.where(active, values.y, problem.y0)
        ).increment
        y = values.y + jnp.where(active, increment, 0)
        ends_interval = active & (index % self.steps == self.steps - 1)
        return Values(y, add(values.saved, index // self.steps, jnp.where(ends_interval, y, 0)))

    def outputs(self, problem: Problem, values: Values, report: Report) -> tuple[Array, Array]:
        rows = _knots(problem)[1]
        return values.saved[rows], rows < report.accepted // self.steps

    def _ends(self, knots: Array, index: Array) -> tuple[Array, Array]:
        interval, part = jnp.divmod(index, self.steps)
        left, right = row(knots, interval), row(knots, interval + 1)
        size = (right - left) / self.steps
        start = left + part.astype(knots.dtype) * size
        return start, jnp.where(part == self.steps - 1, right, start + size)


def _knots(problem: Problem) -> tuple[Array, Array]:
    """The ends of the intervals, from 0 on, and which interval ends at each save."""
    ends, rows = problem.saves, jnp.arange(len(problem.saves))
    if problem.stops is not None:
        stops, span = problem.stops.elapsed, ends[-1]
        ends = jnp.concatenate(
            [ends, jnp.where(stops > 0, jnp.where(stops < span, stops, span), 0)]
        )
        order = jnp.argsort(jax.lax.stop_gradient(ends))
        ends, rows = ends[order], jnp.argsort(order)[rows]
    return jnp.pad(ends, (1, 0)), rows
