"""Events and jumps, as a part of the driver.

A step is cut short where an event fires, and ends with at most one effect. Effects at one time
are parted by empty steps.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcells._jax.unvmap import borrowed, where_needed
from jaxcells.ode import algebraic, dense
from jaxcells.ode.control.shift import tangent_of
from jaxcells.ode.equation import Effect, Equation, system_from
from jaxcells.ode.events import locate
from jaxcells.ode.events.locate import Firing, Watch
from jaxcells.ode.events.saltation import Switched
from jaxcells.ode.indexing import count_below, row
from jaxcells.ode.problem import Problem
from jaxcells.ode.status import Reason, Report
from jaxcells.ode.step import Entry, Point, Taken, Tally, Values


@dataclasses.dataclass(frozen=True)
class Events:
    """The effects of a solve. Those that have a condition are the events."""

    effects: tuple[Effect, ...]
    max_events: int

    @property
    def _events(self) -> list[int]:
        return [k for k, effect in enumerate(self.effects) if effect.condition]

    @property
    def record_rows(self) -> list[int]:
        """How many rows of the buffer of records each effect has. A spare row follows the last."""
        return [self.max_events if e.condition else e.jumps for e in self.effects]

    @property
    def most_firings(self) -> int:
        """How many effects a tape needs room for, if any is that of an event."""
        return sum(self.record_rows) + 1 if self._events else 0

    def started(self, equation: Equation, problem: Problem, point: Point) -> Point:
        """The first point, at which nothing has happened yet."""
        zero, events = point.elapsed, len(self._events)
        passed = zero if problem.jumps is None else count_below(problem.jumps.elapsed, zero)
        effects = jnp.zeros_like(zero, shape=len(self.effects))
        watch = Watch(effects[:events], effects[:events]) if events else None
        return point._replace(tally=Tally(passed.astype(zero.dtype), effects), watch=watch)

    def cut(
        self, equation: Equation, problem: Problem, taken: Taken, firing: Firing | None
    ) -> Taken:
        """The step up to its first event. A replay gives the `firing` that was recorded."""
        if not self._events:
            return taken
        before, after, step = taken.before, taken.after, taken.step
        parts = before.elapsed, after.elapsed - before.elapsed, before.y, step.increment, step.dense
        recorded = firing and firing.elapsed
        if firing is None:
            assert before.watch is not None
            frozen, fixed = jax.lax.stop_gradient((problem, parts))
            events = [self.effects[k] for k in self._events]
            found = locate.search(
                lambda theta: _conditions(equation, frozen, *_along(fixed, theta)),
                [event.direction for event in events],
                [event.terminal for event in events],
                jax.lax.stop_gradient(before.watch),
                fixed[1] == 0,
            )
            firing, taken = found.firing, taken._replace(search=found)
            after = after._replace(watch=found.watch)

        def at_root() -> tuple[Array, Array]:
            own, (which, theta, is_root, _) = borrowed(firing.which >= 0, (parts, firing))
            bias = self._bias(equation, problem, own, theta)

            def place(other: Array) -> tuple[Array, Array]:
                elapsed, y = _along(own, other)
                return elapsed, y + (other - theta) * bias

            def residual(other: Array) -> Array:
                value = row(_conditions(equation, problem, *place(other)), jnp.maximum(which, 0))
                return jnp.where(is_root, value, other - theta)

            return place(jax.lax.custom_root(residual, theta, lambda _, root: root, _divided))

        elapsed, y = where_needed(firing.which >= 0, at_root, (after.elapsed, after.y))
        # The time decides which saves a step serves, so a replay must get the very same.
        reached = jnp.clip(elapsed, before.elapsed, after.elapsed)
        reached = jax.lax.stop_gradient(reached if recorded is None else recorded)
        elapsed = jnp.where(firing.which >= 0, reached + tangent_of(elapsed), elapsed)
        return taken._replace(
            after=after._replace(elapsed=elapsed, y=y), firing=firing._replace(elapsed=reached)
        )

    def _bias(self, equation: Equation, problem: Problem, parts: Any, theta: Array) -> Array:
        """What to add to the polynomial's slope, which is a blend if f jumps within the step."""
        start, size, y, increment, _ = parts = jax.lax.stop_gradient(parts)
        if not equation.has_switches:
            return jnp.zeros_like(y)
        switched = Switched(equation, problem).frozen()
        modes = switched.read(switched.place(start, y)).modes
        flips = (switched.read((problem.time(start + size), y + increment)).modes != modes).any()
        (elapsed, y), (_, slope) = jax.jvp(lambda x: _along(parts, x), (theta,), (1 + 0 * theta,))
        rate = switched.flow((problem.time(elapsed), y), modes)[0]
        return jax.lax.stop_gradient(jnp.where(flips, problem.direction * size * rate - slope, 0))

    def affect(self, equation: Equation, problem: Problem, taken: Taken) -> Taken:
        """The step with the effect that is due at its end."""
        point, source, number = taken.after, jnp.int32(-1), jnp.int32(0)
        jumped = jnp.bool_(False)
        assert point.tally is not None
        for position, k in enumerate(self._events):
            assert taken.firing is not None
            source = jnp.where(taken.firing.which == position, k, source)
        if problem.jumps is not None:
            jump, time = next_jump(problem, point)
            jumped = (source < 0) & (time <= point.elapsed)
            source = jnp.where(jumped, row(problem.jumps.source, jump), source)
            number = row(problem.jumps.number, jump)

        t, y = problem.time(point.elapsed), point.y
        for k, effect in enumerate(self.effects):
            if effect.change is not None:

                def apply(k: int = k) -> Array:
                    given = borrowed(source == k, (number, t, point.y))
                    return equation.effect(k, problem.constants, *given)

                y = where_needed(source == k, apply, y)
        watch, changed = point.watch, y
        if problem.mass is not None:
            system = system_from(equation, problem, point.elapsed)
            y = where_needed(
                source >= 0, lambda: algebraic.restarted(system, t, changed, problem), y
            )
        if watch is not None:
            frozen = jax.lax.stop_gradient((problem, point, changed, y))
            watch = where_needed(
                source >= 0, lambda: self._rewatched(equation, *frozen), frozen[1].watch
            )

        happened = (jnp.arange(len(self.record_rows)) == source).astype(y.dtype)
        tally = Tally(point.tally.jumps + jumped.astype(y.dtype), point.tally.effects + happened)
        after = point._replace(y=y, tally=jax.lax.stop_gradient(tally), watch=watch)
        return taken._replace(after=after, source=source, unaffected=point.y)

    def _rewatched(
        self, equation: Equation, problem: Problem, point: Point, changed: Array, y: Array
    ) -> Watch:
        """The watch after an effect has turned `point.y` into `changed`, made consistent as `y`."""
        system, t = system_from(equation, problem, point.elapsed), problem.time(point.elapsed)

        def reading(pair: tuple[Array, Array]) -> tuple[Array, Array, Array]:
            def conditions(t: Array, y: Array) -> Array:
                return equation.conditions(problem.constants, t, y)

            of_t, of_y = jax.jacrev(conditions, (0, 1))(t, pair[0])
            terms = jnp.abs(of_t * t) + (jnp.abs(of_y) * jnp.abs(pair[0])[None]).sum(1)
            speed = problem.direction * (of_t + (of_y * system.rate(t, pair[1])[None]).sum(1))
            return conditions(t, pair[0]), speed, 16 * jnp.finfo(t.dtype).eps * terms

        pairs = jnp.stack([point.y, changed]), jnp.stack([point.y, y])
        (old, new), (speed, new_speed), (rounding, _) = jax.lax.map(reading, pairs)
        assert point.watch is not None
        side, pending = point.watch
        stays = jnp.abs(new) <= 4 * jnp.abs(old) + rounding
        # A stiff f is noisy, so its sign counts only if the effect has changed it. A condition that
        # the effect brings to rest has not passed its zero.
        turned = jnp.abs(new_speed - speed) > jnp.abs(speed) / 2
        leaves = jnp.where(turned, jnp.where(new_speed == 0, -side, jnp.sign(new_speed)), side)
        side = jnp.where(stays & (side != 0) & ((speed != 0) | turned), leaves, 0)
        return Watch(side, jnp.where((pending != 0) & ~stays, 2, pending))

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
        terminal = np.array([effect.terminal for effect in effects])
        stopped = (terminal & (jnp.arange(len(effects)) == taken.source)).any()
        reason = jnp.where(done, Reason.DONE.value, Reason.RUNNING.value)
        reason = jnp.where(stopped, Reason.EVENT.value, reason)
        spent = (after.tally.effects > np.array(self.record_rows, after.y.dtype)).any()
        reason = jnp.where(spent, Reason.MAX_EVENTS.value, reason)
        return jnp.where(jnp.isfinite(after.y).all(), reason, Reason.BAD_EFFECT.value)

    def blank(self, problem: Problem) -> Array:
        """The buffer of records. A row is an elapsed time, and the state before the effect."""
        return jnp.zeros((sum(self.record_rows) + 1, 1 + len(problem.y0)), problem.y0.dtype)

    def entry(self, taken: Taken) -> Entry:
        """What a step has for that buffer."""
        assert taken.source is not None and taken.before.tally and taken.unaffected is not None
        rows, source = np.array(self.record_rows, np.int32), jnp.maximum(taken.source, 0)
        count = row(taken.before.tally.effects, source).astype(jnp.int32)
        kept = (taken.source >= 0) & (count < row(rows, source))
        slot = jnp.where(
            kept, row(rows.cumsum(dtype=np.int32) - rows, source) + count, sum(rows.tolist())
        )
        return Entry(kept, slot, jnp.concatenate([taken.after.elapsed[None], taken.unaffected]))

    def records(self, values: Values, report: Report) -> list[tuple[Array, Array]]:
        """For each effect, how many rows it has filled; and all of its rows."""
        parts = jnp.split(values.saved[-1], np.cumsum(self.record_rows))
        pairs = zip(report.effects.astype(jnp.int32), parts, strict=False)
        return [(jnp.minimum(count, len(rows)), rows) for count, rows in pairs]


def _conditions(equation: Equation, problem: Problem, elapsed: Array, y: Array) -> Array:
    return equation.conditions(problem.constants, problem.time(elapsed), y)


def _along(parts: Any, theta: Array) -> tuple[Array, Array]:
    start, size, y, increment, coefficients = parts
    return start + theta * size, dense.polynomial(y, increment, list(coefficients), theta)


def _divided(linear: Any, b: Array) -> Array:
    """The root of a scalar linear function. A condition that only steps gives no tangent."""
    slope = linear(jnp.ones_like(b))
    return b * jnp.where(slope == 0, 0, 1 / jnp.where(slope == 0, 1, slope))


def next_jump(problem: Problem, point: Point) -> tuple[Array, Array]:
    """Its position, and its elapsed time; infinite if none is left within the span."""
    assert problem.jumps is not None and point.tally is not None
    times, passed = problem.jumps.elapsed, point.tally.jumps.astype(jnp.int32)
    jump = jnp.minimum(passed, len(times) - 1)
    time = row(times, jump)
    return jump, jnp.where((passed < len(times)) & (time <= problem.saves[-1]), time, jnp.inf)
