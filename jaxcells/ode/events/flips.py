"""The times at which a switch that depends on t alone flips, found ahead of the solve as stops.

The search marches over the span. It passes an interval once bounds show that no switch flips in it,
and halves any other, down to neighbouring floats. So it finds a pulse however short. These stops
have no tangent: the saltation gives the derivative in the time of a flip.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells._jax.program import Program
from jaxcells._jax.small import in_one_kernel
from jaxcells._jax.unvmap import unvmap_max
from jaxcells.core.placement import vary, varying_axes
from jaxcells.ode.indexing import count_below, count_up_to, put, row
from jaxcells.ode.problem import Problem, Stops, margin

# Where bounds tell nothing, the span is sampled so many times. More cost time in every such solve;
# fewer miss longer pulses.
_SAMPLES = 4096
# Bounds that are too wide, as for t² − 2t + 1 < 0 near 1, would hold the search to tiny intervals.
# So each time that they halve one in vain, that entry may be passed unproven over one so much
# longer. Homing in on a true pulse takes at most about 100 halvings, which must leave this small.
_TRUST_GROWTH = 1.02
_MOST_ROOM = 2**20  # Every solve clears the room, also where max_steps stands for no limit.


def room_for_flips(owner: str, rhs: Program, max_steps: int, has_stops: bool) -> int:
    """How many flips to make room for. Each sample of an input that t indexes may be one."""
    switches = rhs.time_switches
    if switches is None:
        return 0
    if switches.in_a_while_loop and not has_stops:
        raise ValueError(
            f"{owner}: got a comparison or a rounding of t inside a while_loop in f, where steps "
            "could pass over it; expected a loop of known length. Or, except in solve_dde, pass "
            "the times at which f jumps in stops, or stops=[] if it does not."
        )
    return switches.most_flips or min(max_steps, _MOST_ROOM) + switches.samples


def with_flips(rhs: Program, problem: Problem, room: int) -> Problem:
    """The problem with a stop at each flip. The `horizon` is the first that finds no room."""
    assert rhs.time_switches is not None
    frozen, given = jax.lax.stop_gradient(problem), problem.stops
    direction, never = frozen.direction, jnp.full_like(frozen.origin, jnp.inf, shape=1)
    # With the others left out, a batch that shares these also shares the search.
    read = {rhs.uses[i] for i in rhs.time_switches.inputs if i < len(rhs.uses)}
    constants = [value if i in read else None for i, value in enumerate(frozen.constants)]
    known = jnp.concatenate([direction * frozen.stops.times, never]) if frozen.stops else never
    span = direction * frozen.origin, direction * frozen.time(frozen.saves[-1])
    search = functools.partial(_search, rhs, room + 1)
    found = in_one_kernel(search, constants, direction, *span, known)

    elapsed = found - direction * problem.origin
    stops = Stops(elapsed, direction * found)
    if given is not None:
        places = (
            jnp.arange(len(given.times), dtype=jnp.int32) + count_below(found, known[:-1]),
            jnp.arange(len(found), dtype=jnp.int32) + count_up_to(known[:-1], found),
        )
        stops = Stops(*(_merged(places, pair) for pair in zip(given[:2], stops[:2], strict=True)))
    horizon = jax.lax.stop_gradient(elapsed[-1])
    return problem._replace(stops=stops._replace(horizon=horizon))


def _merged(places: Sequence[Array], parts: Sequence[Array]) -> Array:
    joined = jnp.concatenate(parts)
    return jnp.zeros_like(joined).at[jnp.concatenate(places)].set(joined)


class _March(NamedTuple):
    """The state of the search. Its times are multiplied by the direction, and so grow."""

    time: Array  # up to which all flips have been found
    modes: Array  # there, unless `fresh`
    fresh: Array  # whether a piece starts there
    size: Array  # of the next interval to try
    flipped: Array  # a later time with other modes, or inf
    trusted: Array  # for each entry, the length relative to t over which equal ends suffice
    passed: Array  # how many of the known stops
    flips: Array  # how many have been found
    found: Array


def _search(
    rhs: Program,
    room: int,
    constants: Sequence[Array | None],
    direction: Array,
    start: Array,
    end: Array,
    known: Array,
) -> Array:
    """The first flips, padded with inf. It skips what no step sees: the margin around each stop."""
    assert rhs.time_switches is not None
    finfo, sample = jnp.finfo(start.dtype), (end - start) / _SAMPLES
    longest = jnp.inf if rhs.time_switches.bounded else sample

    def running(last: _March) -> Array:
        return (last.time < end) & (last.flips < room)

    def attempt(last: _March) -> _March:
        a, stop = last.time, row(known, last.passed)
        limit, shortest = jnp.fmin(stop - margin(stop), end), finfo.eps * abs(a) + finfo.tiny
        reach = jnp.minimum(_middle(a, last.flipped), limit)
        b = jnp.minimum(a + jnp.maximum(jnp.minimum(last.size, longest), shortest), reach)
        b = jnp.where(last.fresh, a, b)
        modes, steady = rhs.survey(constants, direction * a, direction * b)

        changed = (modes != last.modes) & ~last.fresh
        unproven = ~steady & (b - a > jnp.minimum(last.trusted * abs(b), sample))
        unproven &= (b - a > 2 * shortest) & ~changed.any()
        clear = ~changed.any() & ~unproven.any()
        trusted = jnp.where(unproven & (b - a <= sample), _TRUST_GROWTH, 1) * last.trusted
        size = jnp.where(unproven.any(), (b - a) / 2, jnp.maximum(last.size, 2 * (b - a)))
        a, flipped = jnp.where(clear, b, a), jnp.where(changed.any(), b, last.flipped)

        middle = _middle(a, flipped)
        close = (middle <= a) | (middle >= flipped) | (flipped - a <= 2 * finfo.tiny)
        flips = running(last) & (flipped < jnp.inf) & close
        # A flip just after the start would only make a step too short to be of use.
        time = jnp.where(flipped <= start + margin(start), start, flipped)
        # The next is looked for at a like distance, so that a longer span costs no more a flip.
        since = jnp.where(last.flips > 0, row(last.found, jnp.maximum(last.flips - 1, 0)), start)
        size = jnp.where(flips, jnp.maximum(2 * (time - since), finfo.eps * sample), size)
        passes = ~flips & (a >= limit)
        a = jnp.where(passes, jnp.fmax(a, stop + margin(stop)), a)
        return _March(
            jnp.where(flips, jnp.maximum(flipped, time + margin(time)), a),
            jnp.where(last.fresh, modes, last.modes),
            flips | passes,
            size,
            jnp.where(flips, jnp.inf, flipped),
            jnp.where(changed, finfo.eps, jnp.minimum(trusted, 1)),
            jnp.minimum(last.passed + passes.astype(jnp.int32), len(known) - 1),
            last.flips + flips.astype(jnp.int32),
            put(last.found, last.flips, jnp.where(flips, time, jnp.inf)),
        )

    like = jax.eval_shape(rhs.survey, constants, start, start).modes
    modes, trusted = jnp.zeros(like.shape, like.dtype), jnp.full(like.shape, finfo.eps, start.dtype)
    never, none = jnp.full((), jnp.inf, start.dtype), jnp.int32(0)
    found = jnp.full(room + 1, never)  # A member of a batch that is full writes to the last.
    first = _March(start, modes, jnp.bool_(True), end - start, never, trusted, none, none, found)
    first = vary(first, varying_axes((start, constants)))
    return jax.lax.while_loop(lambda last: unvmap_max(running(last)), attempt, first).found[:-1]


def _middle(a: Array, b: Array) -> Array:
    return a + (b - a) / 2
