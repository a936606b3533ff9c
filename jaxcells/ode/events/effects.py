"""The effects of events and jumps, and their records, as a part of the driver.

A step ends with at most one effect. Effects at one time are parted by steps of no length.
"""

import dataclasses
import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcells._jax.unvmap import borrowed, where_needed
from jaxcells.core.memory import check_fits
from jaxcells.ode import algebraic
from jaxcells.ode.equation import Effect, Equation, system_from
from jaxcells.ode.events import ties, watching
from jaxcells.ode.events.locate import Firing
from jaxcells.ode.indexing import count_below, count_up_to, row
from jaxcells.ode.problem import Problem
from jaxcells.ode.status import Reason, Report
from jaxcells.ode.step import Entry, Point, Taken, Tally, Values


@dataclasses.dataclass(frozen=True)
class Events:
    """The effects of a solve. Those that have a condition are the events."""

    effects: tuple[Effect, ...]
    max_events: int

    @property
    def record_rows(self) -> list[int]:
        """How many rows of the buffer of records each effect has. A spare row follows the last."""
        return [self.max_events if e.condition else e.jumps for e in self.effects]

    @property
    def most_firings(self) -> int:
        """How many effects a tape needs room for, if any is that of an event."""
        return sum(self.record_rows) + 1 if any(e.condition for e in self.effects) else 0

    @property
    def _widest(self) -> int:
        """The length of the longest condition that is a vector."""
        return max(sum(effect.shape) for effect in self.effects)

    def with_early_saves(self, problem: Problem) -> Problem:
        """The problem, with each save that is to precede a jump a rounding early."""
        early = np.array([effect.saves_before for effect in self.effects])
        if (jumps := problem.jumps) is None or not early.any():
            return problem
        saves, times = jax.lax.stop_gradient((problem.saves, jumps.elapsed))
        passed = jnp.pad(jnp.cumsum(jnp.asarray(early)[jumps.source]), (1, 0))
        meets = passed[count_up_to(times, saves)] > passed[count_below(times, saves)]
        finfo = jnp.finfo(saves.dtype)
        saves = jnp.where(meets, saves - jnp.maximum(finfo.eps * saves, finfo.tiny), saves)
        return problem._replace(jumps=jumps._replace(saves=saves))

    def started(self, equation: Equation, problem: Problem, point: Point) -> Point:
        """The first point, at which nothing has happened yet."""
        zero = point.elapsed
        passed = zero if problem.jumps is None else count_below(problem.jumps.elapsed, zero)
        tally = Tally(passed.astype(zero.dtype), jnp.zeros_like(zero, shape=len(self.effects)))
        watch = watching.first_watch(equation, zero) if equation.has_events else None
        return point._replace(tally=tally, watch=watch)

    def cut(
        self, equation: Equation, problem: Problem, taken: Taken, firing: Firing | None
    ) -> Taken:
        """The step up to its first event. A replay gives the `firing` that was recorded."""
        return watching.cut(equation, problem, taken, firing) if equation.has_events else taken

    def affect(self, equation: Equation, problem: Problem, taken: Taken) -> Taken:
        """The step with the effect that is due at its end."""
        point, number, jumped = taken.after, jnp.int32(0), jnp.bool_(False)
        source = taken.firing.which if taken.firing else jnp.int32(-1)
        assert point.tally is not None
        if problem.jumps is not None:
            jump, time = next_jump(problem, point)
            jumped = (source < 0) & (time <= point.elapsed)
            source = jnp.where(jumped, row(problem.jumps.source, jump), source)
            number = row(problem.jumps.number, jump)

        t, y = problem.time(point.elapsed), point.y
        for k, effect in enumerate(self.effects):
            if effect.change is not None:

                def apply(k: int = k) -> Array:
                    which = self._fired(taken, k) if self.effects[k].shape else number
                    given = borrowed(source == k, (which, t, point.y))
                    return equation.effect(k, problem.constants, *given)

                y = where_needed(source == k, apply, y)
        changed, unchanged = (y != point.y).any(), None
        if problem.mass is not None:
            y, unchanged = _restarted(equation, problem, taken, source >= 0, y)
        for k, effect in enumerate(self.effects):
            if equation.moving and math.prod(effect.shape) > 1:
                y += ties.tangent(equation, problem, taken, k, self._entries(k))

        watch = point.watch
        if taken.search is not None:
            frozen = jax.lax.stop_gradient((problem, point.elapsed, unchanged, y))
            watch = watching.after_effect(equation, taken.search, source >= 0, changed, *frozen)
        happened = (jnp.arange(len(self.record_rows)) == source).astype(y.dtype)
        tally = Tally(point.tally.jumps + jumped.astype(y.dtype), point.tally.effects + happened)
        after = point._replace(y=y, tally=jax.lax.stop_gradient(tally), watch=watch)
        return taken._replace(after=after, source=source, unaffected=point.y)

    def _entries(self, k: int) -> slice:
        """Where the condition of event `k` is among all that is watched."""
        first = sum(effect.watched for effect in self.effects[:k])
        return slice(first, first + math.prod(self.effects[k].shape))

    def _fired(self, taken: Taken, k: int) -> Array:
        assert taken.firing is not None
        return taken.firing.fired[self._entries(k)]

    def failure(self, taken: Taken, reason: Array) -> Array:
        """Why no further step can be tried, where step control gives this `reason`."""
        if (search := taken.search) is None:
            return reason
        endless = search.endless | search.too_long & (reason == Reason.STEP_TOO_SMALL.value)
        return jnp.where(endless, Reason.MAX_EVENTS.value, reason)

    def ending(self, problem: Problem, taken: Taken, at_end: Array) -> Array:
        """Why the solve is over if this step is accepted, or `Reason.RUNNING`."""
        after, effects = taken.after, self.effects
        assert taken.source is not None and after.tally is not None
        done = at_end & (taken.source < 0)
        if problem.jumps is not None:
            done &= next_jump(problem, after)[1] > after.elapsed
        last = np.array([effect.terminal or np.inf for effect in effects], after.y.dtype)
        stopped = (after.tally.effects >= last).any()
        reason = jnp.where(done, Reason.DONE.value, Reason.RUNNING.value)
        reason = jnp.where(stopped, Reason.EVENT.value, reason)
        spent = (after.tally.effects > np.array(self.record_rows, after.y.dtype)).any()
        reason = jnp.where(spent, Reason.MAX_EVENTS.value, reason)
        return jnp.where(jnp.isfinite(after.y).all(), reason, Reason.BAD_EFFECT.value)

    def blank(self, problem: Problem) -> Array:
        """The buffer of records.

        A row is an elapsed time, the state before the effect, and which entries of a vector fired.
        """
        shape = sum(self.record_rows) + 1, 1 + len(problem.y0) + self._widest
        like = jax.ShapeDtypeStruct(shape, problem.y0.dtype)
        check_fits(like, "the records of the events", "Lower max_events.")
        return jnp.zeros(like.shape, like.dtype)

    def entry(self, taken: Taken) -> Entry:
        """What a step has for that buffer."""
        assert taken.source is not None and taken.before.tally and taken.unaffected is not None
        rows, source = np.array(self.record_rows, np.int32), jnp.maximum(taken.source, 0)
        count = row(taken.before.tally.effects, source).astype(jnp.int32)
        kept = (taken.source >= 0) & (count < row(rows, source))
        slot = jnp.where(
            kept, row(rows.cumsum(dtype=np.int32) - rows, source) + count, sum(rows.tolist())
        )
        parts = [taken.after.elapsed[None], taken.unaffected]
        if vectors := [self._fired(taken, k) for k, e in enumerate(self.effects) if e.shape]:
            padded = jnp.stack(
                [jnp.pad(fired, (0, self._widest - len(fired))) for fired in vectors]
            )
            parts.append(padded.any(0).astype(taken.unaffected.dtype))
        return Entry(kept, slot, jnp.concatenate(parts))

    def records(
        self, values: Values, report: Report
    ) -> Iterator[tuple[Array, Array, Array, Array | None]]:
        """For each effect, how many rows it has filled; and all times, states and `fired`."""
        parts, size = jnp.split(values.saved[-1], np.cumsum(self.record_rows)), len(values.y)
        for effect, count, rows in zip(self.effects, report.effects, parts, strict=False):
            count = jnp.minimum(count.astype(jnp.int32), len(rows))
            used = (jnp.arange(len(rows)) < count)[:, None]
            fired = used & (rows[:, 1 + size :][:, : sum(effect.shape)] > 0)
            yield count, rows[:, 0], rows[:, 1 : 1 + size], fired if effect.shape else None


def _restarted(
    equation: Equation, problem: Problem, taken: Taken, needed: Array, y: Array
) -> tuple[Array, Array]:
    """A DAE's consistent state after an effect; and, while events are searched for, without it.

    It keeps the step's f. What changes at a stop is no effect's doing, and waits for the next step.
    """
    system, point = system_from(equation, problem, taken.before.elapsed), taken.after
    states = jnp.stack([y] if taken.search is None else [y, jax.lax.stop_gradient(point.y)])

    def one(state: Array) -> Array:
        return algebraic.restarted(system, problem.time(point.elapsed), state, problem)

    states = where_needed(needed, lambda: jax.lax.map(one, states), states)
    return states[0], states[-1]


def next_jump(problem: Problem, point: Point) -> tuple[Array, Array]:
    """Its position, and its elapsed time; infinite if none is left within the span."""
    assert problem.jumps is not None and point.tally is not None
    times, passed = problem.jumps.elapsed, point.tally.jumps.astype(jnp.int32)
    jump = jnp.minimum(passed, len(times) - 1)
    time = row(times, jump)
    return jump, jnp.where((passed < len(times)) & (time <= problem.saves[-1]), time, jnp.inf)
