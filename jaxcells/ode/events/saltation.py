"""The derivative across a switch, where f or its slope jumps from f⁻ to f⁺.

A perturbation that changes the switch's level by δg delays the crossing by σ = −δg / ġ, and so
changes the state by (f⁻ − f⁺) σ. A step that flips a switch adds that to its tangent, as a term
whose value is 0. As δg and ġ are taken at one point, σ is the same however the level is written.

At a kink that term vanishes, but not its derivative. To second order in σ, the state follows f⁻ for
the time σ, which brings it to the switch, and then f⁺ back again.
"""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcells._jax.bounded import bounded_loop
from jaxcells._jax.slopes import times
from jaxcells._jax.switches import KINKS, Blend
from jaxcells._jax.unvmap import unvmap_max, where_needed
from jaxcells._jax.values import is_inexact
from jaxcells.core.placement import vary, varying_axes
from jaxcells.ode.equation import Equation
from jaxcells.ode.events import crossings, kinks
from jaxcells.ode.events.crossings import (
    STEEPEST,
    Crossings,
    Flips,
    Place,
    Switched,
    on_chord,
    stacked,
)
from jaxcells.ode.indexing import row
from jaxcells.ode.methods.base import Method
from jaxcells.ode.problem import Problem
from jaxcells.ode.step import Taken

_TIE = 0.01  # Flips of one lane that are further apart, as a share of the step, are taken in turn.


def across_switches(equation: Equation, method: Method, problem: Problem, taken: Taken) -> Taken:
    """The step, with the tangent that the switches which it has flipped add."""
    switched, (before, after, step, *_) = Switched(equation, problem), taken
    start, end = (switched.place(point.elapsed, point.y) for point in (before, after))
    size, error = lax.stop_gradient(after.elapsed - before.elapsed), step.error
    if KINKS in equation.moving and not equation.higher_order:  # Only to choose the steps.
        whole = lax.stop_gradient(taken.end - before.elapsed)
        error += whole * kinks.jump_of_slope(switched, kinks.uncut(switched, taken)) / 4
        switched = Switched(kinks.without_kinks(equation), problem)
    if switched.equation.has_switches:
        term, jump = saltation(switched, start, end)
        after = after._replace(y=after.y + term)
        # A method's own estimate sees as little as 1% of a jump. Stiffness damps what is lost.
        lost = size * jump / 4
        lost = lax.stop_gradient(jnp.abs(step.solve(0 * lost, lost)) if step.solve else lost)
        error += jnp.where(lax.stop_gradient(error) < 0, -lost, lost)
    if equation.higher_order and equation.effects:
        # Where an event meets a switch, the second order is left out, and so is NaN.
        moved = _tangent_only(after.elapsed - before.elapsed)
        slope = jnp.where(kinks.meets_an_event(switched, taken), jnp.nan, jnp.zeros_like(moved))
        nan = times(times(slope, moved), moved + _tangent_only(after.y).sum())
        after = after._replace(elapsed=after.elapsed + nan, y=after.y + nan)
    return taken._replace(after=after, step=step._replace(error=error))


def slides(
    equation: Equation, method: Method, problem: Problem, taken: Taken
) -> Array | Literal[False]:
    """Whether the solution slides along a jump of f; False if f has none."""
    equation = kinks.without_kinks(equation)
    if not equation.has_switches:
        return False
    return crossings.slides(Switched(equation, problem), method, taken)


def saltation(switched: Switched, start: Place, end: Place) -> tuple[Array, Array]:
    """0, with the tangent that the switches between two places add to the state; and |f⁺ − f⁻|."""
    ends, equation = stacked(start, end), switched.equation
    frozen, fixed = switched.frozen(), lax.stop_gradient(ends)
    modes = lax.map(lambda place: frozen.read(place).modes, fixed)
    zeros, is_dae = jnp.zeros_like(fixed[1][1]), switched.problem.mass is not None

    def terms() -> tuple[Array, Array]:
        flips = Flips.of(frozen, fixed, modes)
        term, jump, done = zeros, zeros, jnp.zeros_like(flips.crosses)
        if equation.switches.lanes and not equation.higher_order and not is_dae:
            term, jump, done = _at_once(switched, ends, flips)
        found = crossings.in_turn(frozen, fixed, flips, done)
        term += _in_turn(switched, ends, flips, found)
        if is_dae:  # The algebraic variables go with the others.
            y = switched.consistent((end[0], end[1] + term), jnp.full_like(modes[1], jnp.nan))[1]
            term = _tangent_only(y - end[1])
        return term, jump + found.jump

    return where_needed(crossings.differ(*modes).any(), terms, (zeros, zeros))


class _Sums(NamedTuple):
    """The terms of all flips so far, and of those before the last tie."""

    total: Array
    before_tie: Array


def _in_turn(switched: Switched, ends: Place, flips: Flips, found: Crossings) -> Array:
    """The term of the flips, one after another. Each moves the state that meets the next."""
    frozen, fixed = switched.frozen(), lax.stop_gradient(ends)

    def flip(turn: Array, sums: _Sums) -> _Sums:
        entry, since, theta, share, leaps = row(found.each, turn)
        active = turn < found.number  # Another member of a batch may have more.
        modes = jnp.stack([flips.forced(found.turns < n) for n in (since, turn, turn + 1)])
        modes = jnp.where(active, modes, jnp.nan)
        places = jax.vmap(on_chord, (None, 0))(fixed, theta)
        rates = lax.map(lambda each: frozen.rate(*each), (places, modes))
        rates = jnp.where(active, rates, 0)

        earlier = jnp.where(since == turn, sums.total, sums.before_tie)
        t, y = _with_tangent(row(places, jnp.int32(0)), on_chord(ends, share))
        place = t, y + _tangent_only(earlier)

        def level(place: Place) -> tuple[Array, Array]:
            """δg and ġ, from one reading."""
            at, flow = switched.consistent(place, modes[0]), (jnp.ones_like(t), rates[0])
            levels, speeds = row(switched.change(at, flow, modes[0]), entry)
            return _tangent_only(levels), lax.stop_gradient(speeds)

        change, speed = level(place)
        counts = active & ~leaps
        has_slope = counts & (speed != 0) & jnp.isfinite(speed)

        def delay(change: Array) -> Array:
            return -jnp.where(has_slope, change, 0) / jnp.where(has_slope, speed, 1)

        sigma = delay(change)
        if not switched.equation.higher_order:
            term = (rates[1] - rates[2]) * sigma
        else:
            middle = _moved(place, sigma / 2, rates[0])
            met = _moved(place, sigma, switched.rate(middle, modes[0]))
            first, sigma = sigma, sigma + delay(level(met)[0])

            def back(side: tuple[Place, Array, Array]) -> Array:
                at, forced, rate = side
                return switched.rate(_moved(_with_tangent(at, met), -first / 2, rate), forced)

            sides = lax.map(back, jax.tree.map(lambda each: each[1:], (places, modes, rates)))
            term = jnp.where(active, sides[0] - sides[1], 0) * sigma
            # The third order is left out, so it is NaN wherever the crossing moves.
            other = sigma + sum(_tangent_only(each).sum() for each in (*place, sides))
            term += times(times(times(jnp.full_like(sigma, jnp.nan), sigma), other), other)

        # A level with no slope on either side does not tell how its crossing moves.
        unknown = counts & ~has_slope & (rates[1] != rates[2])
        slope = jnp.where(unknown, jnp.nan, jnp.zeros_like(term))
        term += times(slope, jnp.broadcast_to(cause, term.shape))
        return _Sums(sums.total + _tangent_only(term), earlier)

    equation, constants = switched.equation, switched.problem.constants
    moving = [value for i, value in enumerate(constants) if i in equation.moving]
    cause = _nan_slope([*ends, *filter(is_inexact, moving)], ends[1].dtype)
    sums = vary(_Sums(*[jnp.zeros_like(fixed[1][0])] * 2), varying_axes((ends, switched.problem)))
    if len(found.turns) == 1:
        return flip(jnp.int32(0), sums).total
    return bounded_loop(flip, unvmap_max(found.number), len(found.turns), sums).total


def _at_once(switched: Switched, ends: Place, flips: Flips) -> tuple[Array, Array, Array]:
    """The term and the jump of all `Lanes` together, and which entries that has dealt with.

    σ is interpolated between the ends of the step. A lane whose level is too steep for that, or
    that has flips at different times, is left out.
    """
    frozen, fixed, switches = switched.frozen(), lax.stop_gradient(ends), switched.equation.switches
    assert switches.lanes is not None
    # A row for each switch, and a column for each lane.
    table = np.stack([np.flatnonzero(switches.entries([n])) for n in switches.lanes.switches])
    rank, column = np.full((2, len(flips.before)), [[len(table)], [0]], np.int32)
    rank[table], column[table] = np.indices(table.shape)
    chord, unflipped = jax.tree.map(lambda pair: pair[1] - pair[0], fixed), flips.before

    def rows(values: Array) -> Array:
        return jnp.stack([values[..., each[0] : each[-1] + 1] for each in table], -2)

    def reading(place: Place) -> tuple[Array, ...]:
        return *frozen.change(place, chord, unflipped), frozen.flow(place, unflipped)[1]

    levels, slopes, speeds = map(rows, lax.map(reading, fixed))
    rounding = jnp.finfo(levels.dtype).eps * jnp.abs(fixed[1]).max()
    usable = jnp.abs(levels[1:] - levels[:1]) <= STEEPEST * jnp.abs(slopes) + rounding
    usable &= (speeds != 0) & jnp.isfinite(speeds)
    # Only a comparison's level is sure to cross at 0.
    theta = jnp.where(levels[0] * levels[1] <= 0, levels[0] / (levels[0] - levels[1]), jnp.nan)
    crosses = rows(flips.crosses)
    spread = jnp.where(crosses, theta, 0).max(0) - jnp.where(crosses, theta, 1).min(0)
    served = (usable.any(0) & ~rows(jnp.asarray(switches.may_leap)) | ~crosses).all(0)
    served &= (crosses.sum(0) == 1) | (spread < _TIE)
    taken = crosses & served[None]
    theta = jnp.where(usable.all(0), jnp.where(jnp.isnan(theta), 0.5, theta), usable[1])
    weights = jnp.where(taken[None] & usable, jnp.stack([1 - theta, theta]), 0)

    done = served[column] & (rank < len(table))

    def weighed(amounts: Array) -> Array:
        """Σ amount · (f⁺ − f⁻) over both ends, the switches and the lanes."""

        def one(each: tuple[Array, Array]) -> Array:
            number, amount = each
            place, switch = row(fixed, number // len(table)), number % len(table)
            before, after = (flips.forced(done & (rank < switch + n)) for n in (0, 1))

            def value(weights: Array) -> Array:
                return frozen.read(place, Blend(before, after, weights)).value

            return jax.jvp(value, (jnp.zeros_like(amount),), (amount,))[1]

        numbers = jnp.arange(2 * len(table), dtype=jnp.int32)
        return lax.map(one, (numbers, amounts.reshape(len(numbers), -1))).sum(0)

    # A mode may be NaN beyond its own side, as sqrt(y) is. Then all flips are taken in turn.
    jump = jnp.abs(weighed(weights))
    finite = jnp.isfinite(jump).all()

    def term() -> Array:
        live = rows(lax.map(lambda place: switched.read(place, unflipped).levels, ends))
        shares = weights / jnp.where(weights != 0, speeds, 1)
        return _tangent_only(weighed(_tangent_only(jnp.where(weights != 0, live, 0)) * shares))

    zeros = jnp.zeros_like(jump)
    return where_needed(finite, term, zeros), jnp.where(finite, jump, 0), done & finite


def _with_tangent(place: Place, other: Place) -> Place:
    return place[0] + _tangent_only(other[0]), place[1] + _tangent_only(other[1])


def _moved(place: Place, time: Array, rate: Array) -> Place:
    return place[0] + time, place[1] + time * rate


@jax.custom_jvp
def _tangent_only(value: Array) -> Array:
    """`tangent_of`, which needs no value: that may be NaN, and reverse mode need not keep it."""
    # Under `vmap` it must be batched as its tangent is. The compiler removes the select.
    return jnp.where(jnp.zeros_like(value, bool), value, jnp.zeros_like(value))


_tangent_only.defjvps(lambda tangent, *_: tangent)


def _nan_slope(values: list[Array], dtype: np.dtype) -> Array:
    """0, whose derivative is NaN in any direction that moves one of the values."""
    parts = (
        times(jnp.full_like(v, jnp.nan), _tangent_only(v)).real.sum()
        for v in map(jnp.asarray, values)
    )
    return jnp.stack([part.astype(dtype) for part in parts]).sum()
