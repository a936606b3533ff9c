"""Finding where, and in which order, a step has crossed the switches of f. Nothing has a tangent.

A switch, such as `y > 1`, has a *mode*, the branch that it takes, and a *level*, here y − 1, which
passes through 0 where the mode flips.

Step control has already made such a step short, so the crossings are looked for on its chord.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcells._jax.switches import Forced, Reading
from jaxcells._jax.unvmap import where_needed
from jaxcells.core.placement import vary, varying_axes
from jaxcells.ode import algebraic
from jaxcells.ode.equation import Equation
from jaxcells.ode.indexing import put, row, rows_of
from jaxcells.ode.methods.base import Method
from jaxcells.ode.problem import Problem
from jaxcells.ode.step import Taken
from jaxcells.ode.system import System, clipped

Place: TypeAlias = tuple[Array, Array]  # t and y

# The bisections of a chord, by the bytes in a float. With fewer, a steep level is flat at both ends
# of the bracket; each costs a reading of the levels.
_HALVINGS = {2: 10, 4: 24, 8: 32}
# A level is read where it has changed by so many grains, a grain being the least change that it
# shows. With fewer, a cube is read within rounding of its zero; with more, far from the switch.
_GRAINS = 256
# A level that changes by more than this many times what its slope explains is not resolved.
STEEPEST = 4
# A flow that approaches a switch at less than this share of another's speed does not cross it.
_CREEPING = 1e-3
_AT_END = 16  # roundings of t: more than `Problem.window` keeps from a stop


class Switched(NamedTuple):
    """A problem whose f has switches."""

    equation: Equation
    problem: Problem

    def read(self, place: Place, forced: Forced = None) -> Reading:
        """f with its switches. An entry of `forced` that is not NaN overrules that mode."""
        return self.equation.read(self.problem.constants, *place, forced)

    def place(self, elapsed: Array, y: Array) -> Place:
        """A point as the step from it sees it. At a stop, that is from the far side."""
        t, window = self.problem.time(elapsed), self.problem.window(elapsed)
        return t if window is None else clipped(t, *window), y

    def system(self, forced: Array) -> System:
        """The system with these modes."""
        problem = self.problem
        return self.equation.bind_forced(problem.constants, forced)._replace(mass=problem.mass)

    def consistent(self, place: Place, forced: Array) -> Place:
        """The place with the algebraic variables that go with these modes."""
        if self.problem.mass is None:
            return place
        return place[0], algebraic.restarted(self.system(forced), *place, self.problem)

    def rate(self, place: Place, forced: Array) -> Array:
        """dy/dt with these modes."""
        return self.system(forced).rate(*self.consistent(place, forced))

    def flow(self, place: Place, forced: Array) -> tuple[Array, Array]:
        """dy/dt with these modes, and the rate of change of each level."""
        place = self.consistent(place, forced)
        rate = self.system(forced).rate(*place)
        return rate, self.change(place, (jnp.ones_like(place[0]), rate), forced)[1]

    def change(self, place: Place, direction: Place, forced: Forced) -> tuple[Array, Array]:
        """The levels, and their derivative in a direction."""
        return jax.jvp(lambda *at: self.read(at, forced).levels, place, direction)

    def frozen(self) -> "Switched":
        """The same with no tangents."""
        return self._replace(problem=lax.stop_gradient(self.problem))


class Flips(NamedTuple):
    """The modes at both ends of a step, and which entries cross by themselves.

    The others keep their mode, or follow one of these, as `floor(y) > 2` follows `floor(y)`.
    """

    before: Array
    after: Array
    crosses: Array

    @classmethod
    def of(cls, switched: Switched, ends: Place, modes: Array) -> "Flips":
        """From the modes at both ends."""
        alone = switched.read(row(ends, jnp.int32(1)), modes[0]).modes
        crosses = differ(*modes) & differ(modes[0], alone)
        # Some entry must lead, even if this second reading has been rounded otherwise.
        return cls(modes[0], modes[1], jnp.where(crosses.any(), crosses, differ(*modes)))

    def forced(self, done: Array) -> Array:
        """The modes once the entries `done` have flipped."""
        return jnp.where(self.crosses, jnp.where(done, self.after, self.before), jnp.nan)


class Crossing(NamedTuple):
    """One flip. Its three θ are fractions of the step, on either side of it."""

    entry: Array
    since: Array  # the turn whose flow has brought the state here; its own, but for a tie
    theta: Array  # where to read the level; and f before and after the flip
    share: Array  # of the tangent at the end of the step, in that at the crossing
    leaps: Array  # whether the level itself jumps, at a time that is not for this entry to say


class Crossings(NamedTuple):
    """The flips of a step, in turn."""

    number: Array
    turns: Array  # of each entry; −1 if it had flipped already, and large if it does not
    each: Crossing
    jump: Array  # the sum of |f⁺ − f⁻|


def differ(first: Array, second: Array) -> Array:
    """Where two modes differ. One that is NaN, in a branch that f does not take, is no mode."""
    return (first < second) | (first > second)


def in_turn(switched: Switched, ends: Place, flips: Flips, done: Array) -> Crossings:
    """The crossings of the entries that are not `done`."""
    size, zero = len(done), jnp.zeros_like(ends[0][0])
    entries = jnp.arange(size, dtype=jnp.int32)

    def flip(found: Crossings) -> Crossings:
        turn, left = found.number, flips.crosses & (found.turns == size)
        bracket, flipped = _bracket(
            lambda theta: left & differ(switched.read(on_chord(ends, theta)).modes, flips.before),
            left,
            zero,
        )
        # In a tie, what comes on goes first: the derivative of a maximum divides by their count.
        entry = jnp.argmax(flipped * (1 + (flips.after > flips.before))).astype(jnp.int32)
        turns = jnp.where(entries == entry, turn, found.turns)
        since = jnp.where(turn > 0, row(found.each.since, jnp.maximum(turn - 1, 0)), 0)

        def level(theta: Array) -> Array:
            return row(switched.read(on_chord(ends, theta), unflipped).levels, entry)

        def flow(pair: tuple[Array, Array]) -> tuple[Array, Array]:
            rate, speeds = switched.flow(on_chord(ends, pair[0]), flips.forced(turns < pair[1]))
            return rate, row(speeds, entry)

        unflipped = flips.forced(turns < turn)
        wide = _widened(level, bracket)
        pairs = jnp.repeat(wide.sides, 3), jnp.concatenate([jnp.stack([since, turn, turn + 1])] * 2)
        rates, speeds = (each.reshape(2, 3, *each.shape[1:]) for each in lax.map(flow, pairs))

        # A level such as clip(y) is flat on one side.
        speeds = jnp.where(jnp.isfinite(speeds), speeds, 0)
        far = jnp.abs(speeds[1, :2]).max() > jnp.abs(speeds[0, :2]).max()
        earlier, own, _ = jnp.where(far, speeds[1], speeds[0])
        # `y < 1` and `y >= 1` flip together, and no state ever flows with one flipped alone.
        tied = own / earlier < _CREEPING
        leaps = jnp.zeros_like(tied)
        if (may_leap := switched.equation.switches.may_leap).any():
            leaps = row(_leaps(switched, ends, wide, unflipped) & may_leap, entry)

        # Both sides of the jump are read at one place, if f is finite there.
        beyond = jnp.isfinite(rates[1, 1:]).all(-1)
        sides = jnp.where(beyond[:, None], rates[1, 1:], rates[0, 1:])
        theta = jnp.where(jnp.concatenate([far[None], beyond]), wide.sides[1], wide.sides[0])
        # A step that ends at a stop has not seen the switch there, and may be as long as it likes.
        t, time = on_chord(ends, bracket[1])[0], ends[0][1]
        at_end = jnp.abs(time - t) <= _AT_END * jnp.finfo(t.dtype).eps * jnp.abs(time)
        at_end &= row(jnp.asarray(switched.equation.switches.timed), entry) | leaps
        share = jnp.where(at_end, 1, bracket[1])
        crossing = Crossing(entry, jnp.where(tied, since, turn), theta, share, leaps)
        jump = found.jump + jnp.where(at_end, 0, jnp.abs(sides[1] - sides[0]))
        return Crossings(turn + 1, turns, put(found.each, turn, crossing), jump)

    none = jnp.int32(0)
    blank = rows_of(Crossing(none, none, jnp.stack([zero] * 3), zero, zero > 0), size)
    turns = jnp.where(done, -1, size).astype(jnp.int32)
    return lax.while_loop(
        lambda found: (flips.crosses & (found.turns == size)).any(),
        flip,
        vary(Crossings(none, turns, blank, jnp.zeros_like(ends[1][0])), varying_axes(ends)),
    )


def _bracket(flipped: Callable[[Array], Array], at_end: Array, zero: Array) -> tuple[Array, Array]:
    """Two θ between which the first entry flips, by bisection; and which have, at the second."""

    def halve(_: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        low, high, entries = carry
        middle = (low + high) / 2
        found = flipped(middle)
        new = (low, middle, found), (middle, high, entries)
        return jax.tree.map(lambda a, b: jnp.where(found.any(), a, b), *new)

    first = vary((zero, zero + 1, at_end), varying_axes((zero, at_end)))
    low, high, entries = lax.fori_loop(0, _HALVINGS[zero.dtype.itemsize], halve, first)
    return jnp.stack([low, high]), entries


class _Wide(NamedTuple):
    """A bracket that rounding cannot carry across the switch."""

    sides: Array
    grain: Array  # the least change of the level that was seen
    width: Array  # of the bracket in which it was


def _widened(level: Callable[[Array], Array], bracket: Array) -> _Wide:
    """Widen a bracket until the level changes by many grains in it, or begins to flatten.

    The compiler may round each reading differently, so a tight one has no sure sides.
    """

    def widen(carry: tuple[_Wide, Array, Array, Array]) -> tuple[_Wide, Array, Array, Array]:
        wide, last, margin, _ = carry
        sides = jnp.clip(bracket + jnp.stack([-margin, margin]), 0, 1)
        levels = lax.map(level, jnp.concatenate([bracket[:1], sides]))
        change = jnp.abs(levels[1:] - levels[0]).max()
        seen = wide.grain > 0
        flattens = (last > _GRAINS**0.5 * wide.grain) & (change < 2 * last)
        wide = _Wide(
            jnp.where(flattens, wide.sides, sides),
            jnp.where(seen, wide.grain, change),
            jnp.where(seen, wide.width, sides[1] - sides[0]),
        )
        goes_on = ~flattens & (change <= _GRAINS * wide.grain) & (margin < 1)
        return wide, change, 4 * margin, goes_on

    zero = jnp.zeros_like(bracket[0])
    first = (
        _Wide(bracket, zero, zero),
        zero,
        zero + 0.5 ** _HALVINGS[zero.dtype.itemsize],
        zero == 0,
    )
    return lax.while_loop(lambda carry: carry[3], widen, first)[0]


def _leaps(switched: Switched, ends: Place, wide: _Wide, forced: Array) -> Array:
    """Whether a level's grain is a jump, as where it reads a held path at a knot."""

    def across(pair: Array) -> Array:
        rounding = jnp.finfo(pair.dtype).eps * jnp.abs(pair[1])
        return (pair[1] - pair[0]) * wide.width + jnp.sign(pair[1] - pair[0]) * rounding

    levels, slopes = lax.map(
        lambda theta: switched.change(on_chord(ends, theta), jax.tree.map(across, ends), forced),
        jnp.concatenate([wide.sides, jnp.array([0, 1], wide.sides.dtype)]),
    )
    # Rounding within f makes a level step too, but by little of its change in the whole step.
    beyond_rounding = STEEPEST * wide.grain > jnp.abs(levels[3] - levels[2])
    return (wide.grain > STEEPEST * jnp.abs(slopes[:2]).max(0)) & beyond_rounding


def slides(switched: Switched, method: Method, taken: Taken) -> Array:
    """Whether an Euler step meets a switch, and the flow on both sides pushes towards it.

    The steps then chatter along it, and their derivative means nothing.
    """
    switched, solve = switched.frozen(), taken.step.solve
    t, y = switched.place(taken.before.elapsed, taken.before.y)
    h = switched.problem.direction * (taken.after.elapsed - taken.before.elapsed)
    slope = switched.read((t, y)).value
    euler = h * slope if solve is None else solve(slope, 0 * y) / method.gamma
    ends = lax.stop_gradient(stacked((t, y), (t + h, y + euler)))
    modes = lax.map(lambda place: switched.read(place).modes, ends)
    flips = differ(*modes)

    def both_push_in() -> Array:
        which = jnp.argmax(flips).astype(jnp.int32)

        def flipped(theta: Array) -> Array:
            return row(differ(switched.read(on_chord(ends, theta)).modes, modes[0]), which)

        bracket = _bracket(flipped, flips.any(), jnp.zeros_like(ends[0][0]))[0]
        chord = jax.tree.map(lambda pair: pair[1] - pair[0], ends)

        def shares(theta: Array) -> Array:
            """The level's speed in both flows, over its speed along the chord."""
            place = on_chord(ends, theta)

            def speed(forced: Array) -> Array:
                flow = chord[0], chord[0] * switched.rate(place, forced)
                each = lax.map(lambda d: switched.change(place, d, None)[1], stacked(flow, chord))
                return row(each[0] / each[1], which)

            return lax.map(speed, modes)

        found = lax.map(shares, bracket)
        return ((found[:, 0] > _CREEPING) & (found[:, 1] < -_CREEPING)).any()

    uncut = taken.after.elapsed == taken.end
    return where_needed(flips.any(), both_push_in, flips.any() & False) & uncut


def stacked(start: Place, end: Place) -> Place:
    """The two ends of a chord."""
    return jax.tree.map(lambda *pair: jnp.stack(pair), start, end)


def on_chord(ends: Place, theta: Array) -> Place:
    """The place at a fraction of a chord. Its end is exact, as that may be just past a switch."""
    return jax.tree.map(lambda p: jnp.where(theta < 1, p[0] + theta * (p[1] - p[0]), p[1]), ends)
