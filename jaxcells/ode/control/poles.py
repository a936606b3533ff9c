"""Whether a step has passed over a pole of f.

−y / (k + y) is −1 far on either side of its pole, so the stages of a long step can all agree, and
the error estimate sees nothing. But the denominator has changed its sign. Its zero is then found on
the step's chord, and f is evaluated ever closer to it. If f stays finite, the zero is removable.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells._jax.program import Program
from jaxcells._jax.unvmap import unvmap_max, where_needed
from jaxcells.core.placement import vary, varying_axes
from jaxcells.ode.indexing import row
from jaxcells.ode.problem import Problem, resolved_size
from jaxcells.ode.step import Taken

Place: TypeAlias = Array  # t, and then y

# f is evaluated at these distances from the zero, in units of what rounding resolves there. Nearer,
# the cancellation in 1 − exp(−x) would pass for a pole; farther, a weak pole would not stand out.
_DISTANCES = (2.0**8, 2.0**12, 2.0**16)
_GROWTH = 6  # From one to the next a pole grows 16-fold, and the integrable 1 / ∛x 2.5-fold.
_HALVINGS = 80  # They are of the state, which near 0 has more digits than a fraction of the step.
# A solution that runs into a pole stalls short of it, by up to so many of its steps.
_AHEAD = 256


class Poles(NamedTuple):
    """What a step has met."""

    crossed: Array  # within the step, which must be retried
    near: Array  # or just ahead of a step that cannot be much shorter


def poles(rhs: Program, problem: Problem, taken: Taken) -> Poles:
    """The poles of f along a step."""
    problem, start, end, y, increment = jax.lax.stop_gradient(
        (problem, taken.before.elapsed, taken.end, taken.before.y, taken.step.increment)
    )
    times, window = problem.time(jnp.stack([start, end])), problem.window(start)
    times = times if window is None else jnp.clip(times, *window)
    first, last = jnp.concatenate([times[:1], y]), jnp.concatenate([times[1:], y + increment])
    stalls = end - start <= resolved_size(start)
    ahead = jnp.where(stalls, first + _AHEAD * (last - first), last)

    def denominators(place: Place) -> Array:
        return rhs.denominators(problem.constants, place[0], place[1:])

    values = jax.lax.map(denominators, jnp.stack([first, ahead]))
    changes = _changes_sign(*values)

    def look() -> Poles:
        entries = jnp.arange(len(changes), dtype=jnp.int32)

        def next_zero(carry: tuple[Array, Poles]) -> tuple[Array, Poles]:
            left, found = carry
            which = jnp.argmax(left).astype(jnp.int32)
            ends = row(values.T, which)
            zero = _bisected(lambda place: row(denominators(place), which), first, ahead, ends)
            pole = left.any() & _blows_up(rhs, problem, zero.near, zero.unit * (first - ahead))
            within = ~stalls | (zero.fraction * _AHEAD <= 1)
            found = Poles(found.crossed | (pole & within), found.near | pole)
            return left & (entries != which) & ~found.crossed, found

        return jax.lax.while_loop(lambda c: unvmap_max(c[0].any()), next_zero, (changes, none))[1]

    none = Poles(*[changes.any() & False] * 2)
    return where_needed(changes.any(), look, none)


def _changes_sign(before: Array, after: Array) -> Array:
    """To end on the zero counts, but not to start there."""
    return ((before > 0) & (after <= 0)) | ((before < 0) & (after >= 0))


class _Bracket(NamedTuple):
    near: Place  # on the side of the step's start
    far: Place
    values: Array  # of the denominator at the two
    fraction: Array  # of the chord, up to `near`
    width: Array  # as a fraction of the chord
    unit: Array  # the last width at which halving still changed the denominator


def _bisected(
    denominator: Callable[[Place], Array], start: Place, end: Place, ends: Array
) -> _Bracket:
    def halve(_: Array, last: _Bracket) -> _Bracket:
        middle, width = last.near + (last.far - last.near) / 2, last.width / 2
        value = denominator(middle)
        passed = _changes_sign(last.values[0], value)
        values = jnp.where(jnp.stack([~passed, passed]), value, last.values)
        return _Bracket(
            jnp.where(passed, last.near, middle),
            jnp.where(passed, middle, last.far),
            values,
            jnp.where(passed, last.fraction, last.fraction + width),
            width,
            jnp.where((values != last.values).any(), width, last.unit),
        )

    zero = jnp.zeros_like(start[0])
    first = vary(_Bracket(start, end, ends, zero, zero + 1, zero + 1), varying_axes((start, ends)))
    return jax.lax.fori_loop(0, _HALVINGS, halve, first)


def _blows_up(rhs: Program, problem: Problem, zero: Place, unit: Place) -> Array:
    """Whether a quotient grows towards the zero, and f with it. 1 / (1 + 1 / y) does not."""
    places = jnp.stack([zero + distance * unit for distance in _DISTANCES])
    quotients, f = jax.lax.map(lambda at: rhs.blowup(problem.constants, at[0], at[1:]), places)
    grows = abs(quotients[0]) > _GROWTH * abs(quotients[1])
    return grows.any() & (abs(f[0] - f[1]) > _GROWTH * abs(f[1] - f[2])).any()
