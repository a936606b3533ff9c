"""The derivative across a switch, where f jumps from f⁻ to f⁺.

A perturbation that changes the switch's level by δg moves the crossing by δτ = −δg / ġ, and so
changes the state by (f⁻ − f⁺) δτ. A step that flips a switch adds that to its tangent, as a term
whose value is 0. Step control has already made that step short, so the crossing is looked for on
its chord. At a mere kink the term vanishes.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells._jax.switches import Reading
from jaxcells._jax.unvmap import where_needed
from jaxcells.core.placement import vary, varying_axes
from jaxcells.ode import algebraic
from jaxcells.ode.control.shift import tangent_of
from jaxcells.ode.equation import Equation
from jaxcells.ode.indexing import put, row, rows_of
from jaxcells.ode.methods.base import Method
from jaxcells.ode.problem import Problem
from jaxcells.ode.step import Taken

Place: TypeAlias = tuple[Array, Array]  # t and y

_ROOM = 2**20  # for the vectors f⁻ − f⁺ of one step


class Switched(NamedTuple):
    """A problem whose f has switches."""

    equation: Equation
    problem: Problem

    def read(self, place: Place, forced: Array | None = None) -> Reading:
        """f with its switches. An entry of `forced` that is not NaN overrules that mode."""
        return self.equation.read(self.problem.constants, *place, forced)

    def place(self, elapsed: Array, y: Array) -> Place:
        """A point as the step from it sees it. At a stop, that is from the far side."""
        t, window = self.problem.time(elapsed), self.problem.window(elapsed)
        return t if window is None else t + jax.lax.stop_gradient(jnp.clip(t, *window) - t), y

    def flow(self, place: Place, forced: Array) -> tuple[Array, Array]:
        """dy/dt with these modes, and the rate of change of each level."""
        (t, y), problem = place, self.problem
        system = self.equation.bind_forced(problem.constants, forced)._replace(mass=problem.mass)
        if problem.mass is not None:
            y = algebraic.restarted(system, t, y, problem)
        rate = system.rate(t, y)
        ones = jnp.ones_like(t)
        return rate, jax.jvp(lambda *at: self.read(at, forced).levels, (t, y), (ones, rate))[1]

    def frozen(self) -> "Switched":
        """The same with no tangents."""
        return self._replace(problem=jax.lax.stop_gradient(self.problem))


def across_switches(equation: Equation, method: Method, problem: Problem, taken: Taken) -> Taken:
    """The step, with the tangent that the switches which it has flipped add."""
    switched, (before, after, step, *_) = Switched(equation, problem), taken
    term, jump = saltation(switched, *(switched.place(p.elapsed, p.y) for p in (before, after)))
    if not method.implicit:  # Its own estimate sees as little as 1% of a jump.
        lost = jax.lax.stop_gradient((after.elapsed - before.elapsed) * jump / 4)
        lost = jnp.where(jax.lax.stop_gradient(step.error) < 0, -lost, lost)
        step = step._replace(error=step.error + lost)
    return taken._replace(after=after._replace(y=after.y + term), step=step)


def saltation(switched: Switched, start: Place, end: Place) -> tuple[Array, Array]:
    """0, with the tangent that the switches between two places add to the state; and |f⁺ − f⁻|."""
    ends = _stacked(start, end)
    frozen, fixed = switched.frozen(), jax.lax.stop_gradient(ends)
    modes = jax.lax.map(lambda place: frozen.read(place).modes, fixed)

    def term() -> tuple[Array, Array]:
        levels = jax.lax.map(lambda place: switched.read(place).levels, ends)
        (which, theta, vectors), jump = _crossings(
            frozen, fixed, jax.lax.stop_gradient(levels), modes
        )
        before, after = tangent_of(jnp.where(jnp.isfinite(levels), levels, 0))[:, which]
        return ((1 - theta) * before + theta * after) @ vectors, jump

    return where_needed((modes[0] != modes[1]).any(), term, (jnp.zeros_like(end[1]),) * 2)


def _crossings(switched: Switched, ends: Place, levels: Array, modes: Array) -> tuple[Any, Array]:
    """For each flip in turn: the entry, the fraction of the step, and (f⁺ − f⁻) / ġ. And the sum
    of the sizes of the jumps.
    """

    def levels_at(theta: Array, forced: Array | None = None) -> Array:
        return switched.read(_on_chord(ends, theta), forced).levels

    # A level that jumps because another switch flips has no crossing of its own.
    zero, change = jnp.zeros_like(levels[0, 0]), levels[1] - levels[0]
    ratio = change / jax.jvp(levels_at, (zero,), (zero + 1,))[1]
    crosses = (modes[0] != modes[1]) & (ratio > 0.1) & (ratio < 10)
    thresholds = switched.equation.switches.threshold(*modes)
    fractions = jnp.where(crosses, jnp.clip((thresholds - levels[0]) / change, 0, 1), jnp.inf)
    entries, size = jnp.arange(len(change), dtype=jnp.int32), ends[1].shape[1]
    room = min(len(change), max(_ROOM // size, 16))

    def flip(carry: Any) -> Any:
        count, left, found, jump = carry
        which = jnp.argmin(jnp.where(left, fractions, jnp.inf)).astype(jnp.int32)
        forced = jnp.where(crosses, jnp.where(left, modes[0], modes[1]), jnp.nan)
        gap = lambda theta: row(levels_at(theta, forced) - thresholds, which)  # noqa: E731
        theta = jax.lax.fori_loop(0, 3, functools.partial(_newton, gap), row(fractions, which))
        # The speed is from before any flip, as the levels' tangents are.
        flipped = jnp.where(entries == which, modes[1], forced)
        each = jnp.stack([jnp.where(crosses, modes[0], jnp.nan), forced, flipped])
        rates, speeds = jax.lax.map(functools.partial(switched.flow, _on_chord(ends, theta)), each)
        speed = row(speeds[0], which)
        vector = jnp.where(speed == 0, 0, (rates[2] - rates[1]) / speed)
        vector = jnp.where(count < room, vector, jnp.nan)
        found = put(found, jnp.minimum(count, room - 1), (which, theta, vector))
        return count + 1, left & (entries != which), found, jump + jnp.abs(rates[2] - rates[1])

    first = (
        jnp.int32(0),
        crosses,
        rows_of((jnp.int32(0), zero, ends[1][0]), room),
        jnp.zeros_like(ends[1][0]),
    )
    return jax.lax.while_loop(lambda c: c[1].any(), flip, vary(first, varying_axes(ends)))[2:]


def _newton(gap: Callable[[Array], Array], _: Array, theta: Array) -> Array:
    value, slope = jax.jvp(gap, (theta,), (jnp.ones_like(theta),))
    return jnp.where(jnp.isfinite(value / slope), jnp.clip(theta - value / slope, 0, 1), theta)


def slides(equation: Equation, method: Method, problem: Problem, taken: Taken) -> Array:
    """Whether an Euler step meets a switch, and the flow on both sides pushes towards it.

    The steps then chatter along it, and their derivative means nothing.
    """
    switched, solve = Switched(equation, problem).frozen(), taken.step.solve
    t, y = switched.place(taken.before.elapsed, taken.before.y)
    h = problem.direction * (taken.after.elapsed - taken.before.elapsed)
    slope = switched.read((t, y)).value
    euler = h * slope if solve is None else solve(slope, 0 * y) / method.gamma
    ends = jax.lax.stop_gradient(_stacked((t, y), (t + h, y + euler)))
    _, levels, modes = jax.lax.map(switched.read, ends)
    flips = modes[0] != modes[1]

    def both_push_in() -> Array:
        which, change = jnp.argmax(flips).astype(jnp.int32), levels[1] - levels[0]
        gaps = switched.equation.switches.threshold(*modes) - levels[0]
        place = _on_chord(ends, jnp.clip(row(gaps / change, which), 0, 1))
        speeds = jax.lax.map(lambda forced: row(switched.flow(place, forced)[1], which), modes)
        shares = speeds * (ends[0][1] - ends[0][0]) / row(change, which)
        return (shares[0] > 1e-3) & (shares[1] < -1e-3)

    uncut = taken.after.elapsed == taken.end
    return where_needed(flips.any(), both_push_in, flips.any() & False) & uncut


def _stacked(start: Place, end: Place) -> Place:
    return jax.tree.map(lambda *pair: jnp.stack(pair), start, end)


def _on_chord(ends: Place, theta: Array) -> Place:
    return jax.tree.map(lambda pair: pair[0] + theta * (pair[1] - pair[0]), ends)
