"""The forward solution for the continuous adjoint: kept in part, and recomputed a block at a time.

The solve keeps the time of every step, and the state at the start of every block. A block's length
is about the root of `max_steps`, and so the room for states and polynomials is too.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells._jax.unvmap import unvmap_max
from jaxcells.core.memory import check_fits
from jaxcells.core.placement import select, vary, varying_axes
from jaxcells.ode import dense
from jaxcells.ode.control import adaptive
from jaxcells.ode.control.errors import Errors
from jaxcells.ode.driver import Driver
from jaxcells.ode.equation import system_from
from jaxcells.ode.indexing import put, row, rows_of
from jaxcells.ode.methods.base import MethodState
from jaxcells.ode.problem import Problem
from jaxcells.ode.saving import Segments
from jaxcells.ode.status import Report
from jaxcells.ode.step import Entry, Taken, Values

# A step that is taken again had an error of at most one tolerance. Rounding may change that a
# little. With this many it has left the forward solution, and the gradient is NaN.
_MOST_ERROR = 100


@dataclasses.dataclass(frozen=True)
class Checkpoints(Segments):
    """Keeps the segments that hold saves, the times of all steps, and each block's first state."""

    every_step: bool = True  # The way back reads every polynomial, so all are controlled.
    length: int = 1  # of a block

    @classmethod
    def of(cls, driver: Driver) -> "Checkpoints":
        """The blocks that take the least room, a polynomial being about four times a state."""
        return cls(driver.method.dense_rows, length=math.isqrt(driver.control.max_steps // 4) + 1)

    def blank(self, problem: Problem, steps: int) -> list[Array]:
        times = jax.ShapeDtypeStruct((steps + 2,), problem.y0.dtype)
        check_fits(times, "the record of the steps that a derivative needs", "Lower max_steps.")
        kept = rows_of(problem.origin, steps + 2), rows_of(problem.y0, steps // self.length + 2)
        return [*Segments(self.dense_rows).blank(problem, steps), *kept]

    def entries(self, problem: Problem, index: Array, taken: Taken) -> list[Entry]:
        # Of the steps that write to a block's row, the last is the block's first.
        block, wanted = -(-index // self.length), jnp.bool_(True)
        kept = Entry(wanted, index + 1, taken.end), Entry(wanted, block, taken.before.y)
        return [*Segments(self.dense_rows).entries(problem, index, taken), *kept]

    def outputs(self, problem: Problem, values: Values, report: Report) -> tuple[Array, Array]:
        return Segments(self.dense_rows).outputs(problem, values, report)


class Record(NamedTuple):
    """What is kept of the forward solve."""

    times: Array  # elapsed at the start of each step, and at the end of the last; then infinite
    states: Array  # at the start of each block
    handovers: tuple[Array, ...]  # the number of the first step of each phase but the first

    @classmethod
    def of(cls, values: Values, report: Report) -> "Record":
        """That of a solve whose saver was `Checkpoints`."""
        times, states = values.saved[1:]
        times = jnp.where(jnp.arange(len(times)) <= report.accepted, times, jnp.inf)
        return cls(times, states, tuple(itertools.accumulate(report.by_method[:-1])))

    def phase(self, index: Array) -> Array:
        """Which of the methods took step `index`."""
        return sum(((first <= index).astype(jnp.int32) for first in self.handovers), 0 * index)


class Retaken(NamedTuple):
    """A step of the forward solve. With a leading axis, those of a block."""

    segment: Array
    choice: Array  # the method's, or 0
    longest: Array  # of the steps so far


class _Carry(NamedTuple):
    step: Array
    y: Array
    longest: Array
    block: Retaken


def recomputed(phases: Sequence[Driver], problem: Problem, record: Record, last: Array) -> Retaken:
    """The block of step `last`, as far as that step. Each is taken by the method that took it."""
    saver = Checkpoints.of(phases[0])
    number = last // saver.length
    first = number * saver.length
    problem = problem.having_seen(jnp.ones_like(problem.y0))  # The default atol at its largest.

    def is_due(phase: int, carry: _Carry) -> Array:
        return (carry.step <= last) & (record.phase(carry.step) == phase)

    def any_due(phase: int, carry: _Carry) -> Array:
        return unvmap_max(is_due(phase, carry))

    def retake(phase: int, carry: _Carry, state: MethodState) -> tuple[_Carry, MethodState]:
        method, (index, y, longest, block) = phases[phase].method, carry
        due = is_due(phase, carry)
        start = row(record.times, index)
        end = jnp.where(due, row(record.times, index + 1), start)
        system = system_from(phases[phase].equation, problem, start)
        choice, h = method.choose(state, end - start), problem.direction * (end - start)
        step = method.step(system, problem.time(start), h, y, state, choice)
        errors = Errors(step.error, y + step.increment, None, estimates=step.estimates)
        error = adaptive.sizes(problem, errors, y).end
        step = step._replace(increment=jnp.where(error < _MOST_ERROR, step.increment, jnp.nan))
        longest, choice = jnp.maximum(longest, end - start), 0 * index if choice is None else choice
        # A member that is not due writes to a row that is overwritten later, or never read.
        block = put(
            block, index - first, Retaken(dense.segment(start, end, y, step), choice, longest)
        )
        after = index + 1, y + step.increment, step.state
        index, y, state = select(due, after, (index, y, state))
        return _Carry(index, y, longest, block), state

    def run(phase: int, carry: _Carry) -> _Carry:
        start, method = row(record.times, carry.step), phases[phase].method
        system, t = system_from(phases[phase].equation, problem, start), problem.time(start)
        state = method.first_state(system, t, carry.y, system.rhs(t, carry.y), unbroken=False)
        return jax.lax.while_loop(
            lambda both: any_due(phase, both[0]),
            lambda both: retake(phase, *both),
            vary((carry, state), varying_axes(problem)),
        )[0]

    sizes = jnp.diff(record.times)
    longest = jnp.where(jnp.arange(len(sizes)) < first, sizes, 0).max()
    segment = jnp.zeros_like(problem.y0, shape=dense.width(saver.dense_rows, len(problem.y0)))
    block = rows_of(Retaken(segment, first, longest), saver.length + 1)
    carry = vary(_Carry(first, row(record.states, number), longest, block), varying_axes(problem))
    for phase in range(len(phases)):
        # This runs at most once, so that a method's state is found only if it is needed.
        carry = jax.lax.while_loop(
            functools.partial(any_due, phase),
            functools.partial(run, phase),
            carry,
        )
    return carry.block
