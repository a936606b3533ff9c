"""The adaptive stepper for a solve with events, jumps or dense output.

A step is cut short where an event fires, and ends with at most one effect. Effects at one time
are parted by empty steps. A segment serves the saves from its start up to, but not at, its end.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcells._jax.unvmap import borrowed, where_needed
from jaxcells.ode.indexing import count_below, count_up_to, row
from jaxcells.ode.problem import Problem
from jaxcells.ode.status import Reason, Report
from jaxcells.ode.stepping import algebraic, dense, locate
from jaxcells.ode.stepping.adaptive import Adaptive
from jaxcells.ode.stepping.control import Controller
from jaxcells.ode.stepping.errors import Errors
from jaxcells.ode.stepping.locate import Firing, Watch
from jaxcells.ode.stepping.saltation import Switched
from jaxcells.ode.stepping.shift import tangent_of
from jaxcells.ode.stepping.stepper import Entry, Point, Taken, Values


class Tally(NamedTuple):
    """Counts, held as floats so that a point is all of one kind."""

    jumps: Array  # passed so far, those before the start included
    effects: Array  # of each `Event` and `Jumps`


@dataclasses.dataclass(frozen=True)
class Hybrid(Adaptive):
    """The effects are `equation.effects`. Those that have a condition are the events."""

    max_events: int = 0
    fixed_steps: int | None = None  # if given, the stops make the steps, whatever their error

    @property
    def _events(self) -> list[int]:
        return [k for k, effect in enumerate(self.equation.effects) if effect.condition]

    @property
    def record_rows(self) -> list[int]:
        """How many rows of the buffer of records each effect has. A spare row follows the last."""
        return [self.max_events if e.condition else e.jumps for e in self.equation.effects]

    def most_firings(self, problem: Problem) -> int:
        return sum(self.record_rows) + 1 if self._events else 0

    def first_point(self, problem: Problem, differentiated: bool) -> Point:
        point = super().first_point(problem, differentiated)
        if not self.equation.effects:
            return point
        zero, events = point.elapsed, len(self._events)
        passed = zero if problem.jumps is None else count_below(problem.jumps.elapsed, zero)
        effects = jnp.zeros_like(zero, shape=len(self.equation.effects))
        watch = Watch(effects[:events], effects[:events]) if events else None
        return point._replace(tally=Tally(passed.astype(zero.dtype), effects), watch=watch)

    def breakpoints(self, problem: Problem) -> Array:
        span = problem.saves[-1:]
        times = [each.elapsed for each in (problem.stops, problem.jumps) if each is not None]
        return jnp.concatenate([*(jnp.where(t <= span, t, span) for t in times), span])

    def next_breakpoint(self, problem: Problem, point: Point, index: Array) -> Array:
        last = jnp.int32(len(problem.breakpoints) - 1)
        which, stops = last, 0 if problem.stops is None else len(problem.stops.elapsed)
        if problem.stops is not None:
            which = count_up_to(problem.stops.elapsed, point.elapsed)
            inside = (which < stops) & (row(problem.breakpoints, which) < problem.saves[-1])
            which = jnp.where(inside, which, last)
        if problem.jumps is None:
            return which
        jump, time = _next_jump(problem, point)
        return jnp.where(time <= row(problem.breakpoints, which), stops + jump, which)

    def cut(self, problem: Problem, taken: Taken, firing: Firing | None) -> Taken:
        if not self._events:
            return taken
        before, after, step = taken.before, taken.after, taken.step
        parts = before.elapsed, after.elapsed - before.elapsed, before.y, step.increment, step.dense
        recorded = firing and firing.elapsed
        if firing is None:
            frozen, fixed = jax.lax.stop_gradient((problem, parts))
            events = [self.equation.effects[k] for k in self._events]
            found = locate.search(
                lambda theta: self._conditions(frozen, *_along(fixed, theta)),
                [event.direction for event in events],
                [event.terminal for event in events],
                jax.lax.stop_gradient(before.watch),
                fixed[1] == 0,
            )
            firing, taken = found.firing, taken._replace(search=found)
            after = after._replace(watch=found.watch)

        def at_root() -> tuple[Array, Array]:
            own, (which, theta, is_root, _) = borrowed(firing.which >= 0, (parts, firing))
            bias = self._bias(problem, own, theta)

            def place(other: Array) -> tuple[Array, Array]:
                elapsed, y = _along(own, other)
                return elapsed, y + (other - theta) * bias

            def residual(other: Array) -> Array:
                value = row(self._conditions(problem, *place(other)), jnp.maximum(which, 0))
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

    def _bias(self, problem: Problem, parts: Any, theta: Array) -> Array:
        """What to add to the polynomial's slope, which is a blend if f jumps within the step."""
        start, size, y, increment, _ = parts = jax.lax.stop_gradient(parts)
        if not self.equation.has_switches:
            return jnp.zeros_like(y)
        switched = Switched(self.equation, problem).frozen()
        modes = switched.read(switched.place(start, y)).modes
        flips = (switched.read((problem.time(start + size), y + increment)).modes != modes).any()
        (elapsed, y), (_, slope) = jax.jvp(lambda x: _along(parts, x), (theta,), (1 + 0 * theta,))
        rate = switched.flow((problem.time(elapsed), y), modes)[0]
        return jax.lax.stop_gradient(jnp.where(flips, problem.direction * size * rate - slope, 0))

    def _conditions(self, problem: Problem, elapsed: Array, y: Array) -> Array:
        return self.equation.conditions(problem.constants, problem.time(elapsed), y)

    def affect(self, problem: Problem, taken: Taken) -> Taken:
        if not self.equation.effects:
            return taken
        point, source, number = taken.after, jnp.int32(-1), jnp.int32(0)
        jumped = jnp.bool_(False)
        for position, k in enumerate(self._events):
            source = jnp.where(taken.firing.which == position, k, source)
        if problem.jumps is not None:
            jump, time = _next_jump(problem, point)
            jumped = (source < 0) & (time <= point.elapsed)
            source = jnp.where(jumped, row(problem.jumps.source, jump), source)
            number = row(problem.jumps.number, jump)

        t, y = problem.time(point.elapsed), point.y
        for k, effect in enumerate(self.equation.effects):
            if effect.change is not None:

                def apply(k: int = k) -> Array:
                    given = borrowed(source == k, (number, t, point.y))
                    return self.equation.effect(k, problem.constants, *given)

                y = where_needed(source == k, apply, y)
        watch, changed = point.watch, y
        if problem.mass is not None:
            system = self.system(problem, point.elapsed)
            y = where_needed(
                source >= 0, lambda: algebraic.restarted(system, t, changed, problem), y
            )
        if watch is not None:
            frozen = jax.lax.stop_gradient((problem, point, changed, y))
            watch = where_needed(source >= 0, lambda: self._rewatched(*frozen), frozen[1].watch)

        happened = (jnp.arange(len(self.record_rows)) == source).astype(y.dtype)
        tally = Tally(point.tally.jumps + jumped.astype(y.dtype), point.tally.effects + happened)
        after = point._replace(y=y, tally=jax.lax.stop_gradient(tally), watch=watch)
        return taken._replace(after=after, source=source, unaffected=point.y)

    def _rewatched(self, problem: Problem, point: Point, changed: Array, y: Array) -> Watch:
        """The watch after an effect has turned `point.y` into `changed`, made consistent as `y`."""
        system, t = self.system(problem, point.elapsed), problem.time(point.elapsed)

        def reading(pair: tuple[Array, Array]) -> tuple[Array, Array, Array]:
            def conditions(t: Array, y: Array) -> Array:
                return self.equation.conditions(problem.constants, t, y)

            of_t, of_y = jax.jacrev(conditions, (0, 1))(t, pair[0])
            terms = jnp.abs(of_t * t) + (jnp.abs(of_y) * jnp.abs(pair[0])[None]).sum(1)
            speed = problem.direction * (of_t + (of_y * system.rate(t, pair[1])[None]).sum(1))
            return conditions(t, pair[0]), speed, 16 * jnp.finfo(t.dtype).eps * terms

        pairs = jnp.stack([point.y, changed]), jnp.stack([point.y, y])
        (old, new), (speed, new_speed), (rounding, _) = jax.lax.map(reading, pairs)
        side, pending = point.watch
        stays = jnp.abs(new) <= 4 * jnp.abs(old) + rounding
        # A stiff f is noisy, so its sign counts only if the effect has changed it. A condition that
        # the effect brings to rest has not passed its zero.
        turned = jnp.abs(new_speed - speed) > jnp.abs(speed) / 2
        leaves = jnp.where(turned, jnp.where(new_speed == 0, -side, jnp.sign(new_speed)), side)
        side = jnp.where(stays & (side != 0) & ((speed != 0) | turned), leaves, 0)
        return Watch(side, jnp.where((pending != 0) & ~stays, 2, pending))

    def weighed(self, taken: Taken, sizes: Errors, swallowed: Any) -> tuple[Errors, Any]:
        if self.fixed_steps:
            sizes, swallowed = Errors(0 * sizes.end, None, None), None
        if taken.search is not None:
            refused = taken.search.too_long | ~taken.search.finite
            sizes = sizes._replace(end=jnp.where(refused, jnp.inf, sizes.end))
        return sizes, swallowed

    def failure(self, controller: Controller, elapsed: Array, taken: Taken, finite: Array) -> Array:
        if (search := taken.search) is None:
            return super().failure(controller, elapsed, taken, finite)
        reason = super().failure(controller, elapsed, taken, finite & search.finite)
        endless = search.endless | search.too_long & (reason == Reason.STEP_TOO_SMALL.value)
        return jnp.where(endless, Reason.MAX_EVENTS.value, reason)

    def ending(self, problem: Problem, taken: Taken) -> Array:
        if not self.equation.effects:
            return super().ending(problem, taken)
        after, effects = taken.after, self.equation.effects
        done = (after.elapsed >= problem.saves[-1]) & (taken.source < 0)
        if problem.jumps is not None:
            done &= _next_jump(problem, after)[1] > after.elapsed
        terminal = np.array([effect.terminal for effect in effects])
        stopped = (terminal & (jnp.arange(len(effects)) == taken.source)).any()
        reason = jnp.where(done, Reason.DONE.value, Reason.RUNNING.value)
        reason = jnp.where(stopped, Reason.EVENT.value, reason)
        spent = (after.tally.effects > np.array(self.record_rows, after.y.dtype)).any()
        reason = jnp.where(spent, Reason.MAX_EVENTS.value, reason)
        return jnp.where(jnp.isfinite(after.y).all(), reason, Reason.BAD_EFFECT.value)

    def saves_inside(self, problem: Problem) -> bool:
        return True

    def reads_every_step(self) -> bool:
        return self.keep_all or bool(self._events)

    def blank(self, problem: Problem) -> list[Array]:
        shape = sum(self.record_rows) + 1, 1 + len(problem.y0)
        records = [jnp.zeros(shape, problem.y0.dtype)] if self.equation.effects else []
        return super().blank(problem) + records

    def to_save(self, problem: Problem, index: Array, taken: Taken) -> list[Entry]:
        (entry,), end = super().to_save(problem, index, taken), taken.after.elapsed
        if not self.keep_all:
            slot = count_below(problem.saves, taken.before.elapsed)
            entry = Entry(row(problem.saves, slot) < end, slot, entry.value)
        if not self.equation.effects:
            return [entry]
        rows, source = np.array(self.record_rows, np.int32), jnp.maximum(taken.source, 0)
        count = row(taken.before.tally.effects, source).astype(jnp.int32)
        kept = (taken.source >= 0) & (count < row(rows, source))
        slot = jnp.where(
            kept, row(rows.cumsum(dtype=np.int32) - rows, source) + count, sum(rows.tolist())
        )
        return [entry, Entry(kept, slot, jnp.concatenate([end[None], taken.unaffected]))]

    def values(self, point: Point, saved: list[Array]) -> Values:
        return Values(point.y, saved, point.elapsed)

    def outputs(self, problem: Problem, values: Values, report: Report) -> tuple[Array, Array]:
        if self.keep_all:
            starts = dense.starts(values.saved[0], report.accepted)
            reached = (problem.saves <= report.elapsed) & (report.accepted > 0)
            at = jax.vmap(dense.at, (None, None, 0, None))
            ys = at(values.saved[0], starts, jnp.where(reached, problem.saves, 0), values.y)
        else:
            ys, reached = super().outputs(problem, values, report)
        return jnp.where((problem.saves >= report.elapsed)[:, None], values.y[None], ys), reached


def _along(parts: Any, theta: Array) -> tuple[Array, Array]:
    start, size, y, increment, coefficients = parts
    return start + theta * size, dense.polynomial(y, increment, list(coefficients), theta)


def _divided(linear: Any, b: Array) -> Array:
    """The root of a scalar linear function. A condition that only steps gives no tangent."""
    slope = linear(jnp.ones_like(b))
    return b * jnp.where(slope == 0, 0, 1 / jnp.where(slope == 0, 1, slope))


def _next_jump(problem: Problem, point: Point) -> tuple[Array, Array]:
    """Its position, and its elapsed time; infinite if none is left within the span."""
    assert problem.jumps is not None
    times, passed = problem.jumps.elapsed, point.tally.jumps.astype(jnp.int32)
    jump = jnp.minimum(passed, len(times) - 1)
    time = row(times, jump)
    return jump, jnp.where((passed < len(times)) & (time <= problem.saves[-1]), time, jnp.inf)
