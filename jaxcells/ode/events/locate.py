"""Finding where in a step a condition first crosses zero.

The step is sampled at fractions θ of its length. Step control keeps it so short that a condition
has at most one extremum between two samples, so every crossing shows: as a change of sign, or as an
extremum that is near enough to zero to be looked at.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcells._jax.signs import least
from jaxcells._jax.unvmap import where_needed
from jaxcells.core.placement import vary, varying_axes
from jaxcells.ode.events.conditions import Table
from jaxcells.ode.indexing import row

# The gaps are uneven, so that no periodic condition looks the same at all samples.
THETAS = np.array([0, 0.097, 0.211, 0.318, 0.442, 0.545, 0.663, 0.771, 0.892, 1])
# The share of a condition's size by which it may bend between samples. This gives a sine about nine
# samples a period. With four, two extrema could share a gap.
_BEND = 0.03
# The same for a wiggle that the slopes at two samples betray, such as the foot of a narrow peak.
_WIGGLE = 0.01
# A condition is at rest if its slope is below this share of the steepest in the step. The slope of
# a stiff method's polynomial is too inexact for much less; more only costs rejected steps.
_AT_REST = 0.05
# Crossings within this many roundings of the time are one tie. With far fewer, rounding would
# decide which of two equal neurons spikes, and its effect could carry the other across unnoticed.
TIE = 100
# An extremum is looked at if a tangent beside it reaches zero within this many gaps. One would do
# for a convex condition; more costs only time.
_TANGENT = 2
_MOST_ITERATIONS = 256  # enough for 64 bisections


class Samples(NamedTuple):
    """The conditions along a step."""

    values: Array  # at `THETAS`
    slopes: Array  # in θ
    rounding: Array  # how much rounding t and y changes them
    tolerance: Array  # and how much the error that y may have
    size: Array  # of the step
    tie: Array  # `TIE` roundings of the time at its start, in θ; at most 1


class Firing(NamedTuple):
    """The event that cuts a step short."""

    which: Array  # its position among the effects, or −1 for none
    theta: Array
    elapsed: Array
    fired: Array  # which entries
    # The time moves as the root of Σ weights · conditions(θ + offset) does. With no weights it
    # moves with the ends of the step, and with NaN it has no derivative.
    weights: Array
    offset: Array


class Watch(NamedTuple):
    """What is remembered of each entry between steps. Flags are floats, as all of a point is."""

    value: Array  # at the end of the last step; 0 at the start
    # ±1 while it is leaving its zero towards that side. A ball that has just bounced may be a
    # rounding error below the floor, and must not count as coming up through it.
    side: Array
    speed: Array  # with which it has just crossed, or 0 if it has no one slope there
    crossed: Array  # whether it has, and no time has passed since
    leapt: Array  # whether it did so by a jump, and so is not near zero
    turned: Array  # whether an effect has sent it back, or brought it to rest
    pending: Array  # ±1 if it rose or fell in a tie, and waits for its turn to fire
    disturbed: Array  # whether the solve has just started, or an effect just changed the state


class Search(NamedTuple):
    """What is found in a step."""

    firing: Firing
    watch: Watch  # before any effect
    rounding: Array
    error: Array  # of the samples as a picture of the conditions; above 1 is too much
    # A condition returns to the zero that it is leaving before the first sample. The step is then
    # too long to tell where; and a ball whose bounces get ever shorter never falls through.
    too_long: Array
    endless: Array  # it does so within rounding, where no step is short enough
    finite: Array


class _Outset(NamedTuple):
    """How each entry stands at the start of a step."""

    at_zero: Array  # whether it is leaving a zero
    side: Array  # towards which side, if that is known
    left: Array  # the first sample at which it has clearly left
    zeros: Array  # at each sample, the value that counts as zero
    nudge: Array  # makes a zero count as that side
    due: Array  # ±1 if it rises or falls here


class _Crossing(NamedTuple):
    """A place that has been looked at."""

    theta: Array
    heading: Array  # ±1 for the entries that cross there
    values: Array  # there, a little earlier and a little later
    slopes: Array


class _Place(NamedTuple):
    theta: Array
    values: Array
    slopes: Array


def _place(conditions: Callable[[Array], Array], theta: Array) -> _Place:
    """The conditions and their slopes. An infinite slope, as of a root at 0, counts as none."""
    values, slopes = jax.jvp(conditions, (theta,), (jnp.ones_like(theta),))
    return _Place(theta, values, jnp.where(jnp.isfinite(slopes), slopes, 0))


def search(
    conditions: Callable[[Array], Array],
    at_stop: Callable[[Array], Array],
    samples: Samples,
    table: Table,
    watch: Watch,
) -> Search:
    """The first firing of `conditions(theta)`, for theta from 0 to 1."""
    values, slopes, rounding, _, _, tie = samples
    # Most steps are far from any event, and are spared the rest.
    dips = (jnp.abs(values) <= _TANGENT * np.diff(THETAS).max().item() * jnp.abs(slopes)) & (
        slopes * slopes[-1:] <= 0
    ).any(0)[None]
    busy = (watch.side != 0) | (watch.pending != 0) | (watch.crossed + watch.disturbed > 0)
    needed = ((values * jnp.sign(watch.value)[None] <= 0) | dips | busy[None]).any()
    zero, no = jnp.zeros_like(tie), jnp.zeros_like(tie, bool)
    zeros = jnp.zeros_like(rounding)
    nothing = Firing(jnp.full_like(tie, -1, jnp.int32), zero + 1, zero, zeros > 0, zeros, zero)
    firing, watch, too_long, endless = where_needed(
        needed,
        lambda: _closer_look(conditions, at_stop, samples, table, watch),
        (nothing, watch._replace(value=values[-1]), no, no),
    )
    error = jnp.where(tie < 1, _error(samples), 0)
    return Search(firing, watch, rounding, error, too_long, endless, jnp.isfinite(values).all())


def _closer_look(
    conditions: Callable[[Array], Array],
    at_stop: Callable[[Array], Array],
    samples: Samples,
    table: Table,
    watch: Watch,
) -> tuple[Firing, Watch, Array, Array]:
    """`Search.firing`, `watch`, `too_long` and `endless`."""
    values, slopes, rounding, _, size, tie = samples
    first, dtype = values[0], values.dtype
    wanted, floor = table.direction.astype(dtype), least(dtype)
    resolved, leapt = tie < 1, watch.leapt > 0

    # Which entries are leaving a zero, and towards which side.
    steepest, disturbed = jnp.abs(slopes).max(0), watch.disturbed > 0
    onward = watch.side * slopes[0]
    halted = (onward < jnp.abs(watch.speed) * size / 2) & (onward <= _AT_REST * steepest)
    turns = disturbed & (watch.crossed > 0) & ((onward < 0) | halted & (watch.speed != 0))
    near_zero = jnp.abs(first) <= rounding + tie * jnp.abs(slopes[0]) + 2 * floor
    from_zero = table.fires_from_zero & disturbed & near_zero & (watch.crossed == 0)
    side = jnp.where(from_zero, -wanted, jnp.where(turns, -watch.side, watch.side))
    turned = (turns | (watch.turned > 0)) & ~from_zero
    # `y > 0` is false at y = 0, but a solve that starts there has crossed nothing.
    starts_at_zero = (side != 0) | disturbed & (jnp.abs(first) <= 2 * floor)

    # Until such an entry has clearly left its zero, its first value stands for that zero.
    numbers = np.arange(len(THETAS), dtype=np.int32)[:, None]
    # A narrow peak is over before the first sample, so far out on the other side counts too.
    far = jnp.abs(values) > (4 * jnp.abs(first) + rounding + samples.tolerance)[None]
    left = jnp.where(leapt, 0, _first_row(((side[None] * values > 0) | far) & (numbers > 0)))
    stands_in = starts_at_zero[None] & (numbers < jnp.where(side == 0, 1, left)[None])
    zeros = jnp.where(stands_in, first[None], 0)
    nudge = jnp.where(from_zero, side * floor, 0)

    # One that is back before the first sample needs a shorter step, unless it never left.
    away = jnp.where(numbers > 0, side[None] * (values - zeros), 0)
    back = (_first_row(away < 0) < _first_row(away > 0)) & (wanted != side) & (size > 0)
    sets_out = side * slopes[0] > 100 * jnp.finfo(dtype).eps * steepest
    at_once = from_zero & (away[1] < 0) & ~(sets_out & resolved)
    too_long = (
        back
        & (steepest > 0)
        & (turned | (away[1] < 0) & resolved & ((slopes[0] * side > 0) | (away[1] < -rounding)))
    )

    # A restart of a DAE at a stop moves the state between two steps.
    last = jnp.where(watch.side == 0, jnp.sign(watch.value), watch.side)
    moved = jnp.abs(first - watch.value) > 4 * jnp.abs(watch.side * watch.value) + rounding
    moved |= (watch.side == 0) & (last * slopes[0] < 0)
    across = (last != 0) & (jnp.sign(first) != last) & (wanted != last) & moved
    due = jnp.where(watch.pending != 0, watch.pending, jnp.where(across, -last, 0))
    due = _of_firing_events(table, jnp.where(at_once, wanted, due))
    immediate = (due != 0).any()

    outset = _Outset(starts_at_zero, side, left, zeros, nudge, due)
    found = _first_crossing(conditions, samples, table, outset)
    crossed = found.heading != 0
    turn = jnp.where(crossed, table.turn, table.turn.max() + 1).min()
    fired = crossed & (table.turn == turn)
    which = jnp.where(fired, table.event, -1).max()
    pinned = immediate | at_stop(found.theta)
    weights, offset, speed, at_zero = _shift(samples, table, found, fired, pinned)

    theta = jnp.where(which >= 0, found.theta, 1)
    value = jnp.where(which >= 0, found.values[0], values[-1])
    still = (size == 0) | (which >= 0) & (theta <= tie)
    has_left = (side[None] * values > rounding[None]) & (THETAS.astype(dtype)[:, None] <= theta)
    leaving = (side != 0) & (side * value <= rounding) & ~has_left.any(0)
    leaving &= side * (value - first) >= jnp.where(side * slopes[0] > 0, -rounding, 0)
    passing = leaving & ~from_zero & ~leapt
    new = crossed & (watch.pending == 0)
    side = jnp.where(still, watch.side, jnp.where(passing, side, 0))
    after = Watch(
        value,
        jnp.where(new, found.heading, side),
        jnp.where(new, speed, watch.speed),
        crossed | still & (watch.crossed > 0),
        jnp.where(new, ~at_zero, still & leapt),
        ~new & jnp.where(still, watch.turned > 0, turned & passing),
        jnp.where(fired, 0, found.heading),
        disturbed & ~new & (still | from_zero & leaving),
    )
    too_long &= ~immediate
    return (
        Firing(which, theta, jnp.zeros_like(theta), fired & ~table.is_switch, weights, offset),
        Watch(*(part.astype(dtype) for part in after)),
        too_long.any(),
        (too_long & (away[1] == 0)).any(),
    )


def _first_row(flags: Array) -> Array:
    """The first row in which each column is true, or the number of rows."""
    return jnp.where(flags, np.arange(len(flags), dtype=np.int32)[:, None], len(flags)).min(0)


def _of_firing_events(table: Table, heading: Array) -> Array:
    """`heading`, without the switches of conditions that do not cross themselves."""
    for event in np.unique(table.event[table.is_switch]):
        own = table.event == event
        fires = ((heading != 0) & own & ~table.is_switch).any()
        heading = jnp.where(own & ~fires, 0, heading)
    return heading


def _error(samples: Samples) -> Array:
    """How far the conditions are from having at most one extremum between two samples."""
    values, slopes = samples.values, samples.slopes
    widths = np.diff(THETAS).astype(values.dtype)[:, None]
    rise, a, b = values[1:] - values[:-1], widths * slopes[:-1], widths * slopes[1:]
    sizes = jnp.maximum(jnp.abs(values[1:]), jnp.abs(values[:-1]))
    floor = samples.tolerance + least(values.dtype)
    # No step resolves a jump, so only as much counts as the slopes account for.
    most = jnp.abs(a) + jnp.abs(b)
    # The trapezoidal rule's error counts if it is large in each third of the step, unlike a kink's.
    bend = jnp.minimum(jnp.abs(rise - (a + b) / 2), most).reshape(3, 3, -1).max(1).min(0)
    # If the slope changes one way only, the rise lies between a and b. A steeper one is harmless.
    low, high = jnp.minimum(a, b), jnp.maximum(a, b)
    short = jnp.where(high > 0, jnp.minimum(low, low / 2) - rise, 0)
    over = jnp.where(low < 0, rise - jnp.maximum(high, high / 2), 0)
    wiggle = jnp.minimum(jnp.maximum(short, over), most) / (_WIGGLE * sizes + floor[None])
    return jnp.maximum(bend / (_BEND * sizes.max(0) + floor), wiggle.max(0)).max()


def _reach(samples: Samples) -> Array:
    """A distance in θ that is well beyond rounding, but over which a slope hardly changes."""
    return jnp.maximum(samples.tie, float(jnp.finfo(samples.tie.dtype).eps) ** 0.5)


def _first_crossing(
    conditions: Callable[[Array], Array], samples: Samples, table: Table, outset: _Outset
) -> _Crossing:
    """Look at the places where an entry may cross, in order, until a condition does."""
    starts_at_zero, side, first_out, zeros, nudge, due = outset
    heights = samples.values - zeros + nudge[None]
    dtype, wanted = heights.dtype, table.direction.astype(heights.dtype)
    thetas, reach, immediate = THETAS.astype(dtype), _reach(samples), (due != 0).any()
    # An entry is searched once for each way in which it may cross. Axes: sample, way, entry.
    ways = np.stack([np.where(wanted == 0, 1, wanted), np.where(wanted == 0, -1, 0)]).astype(dtype)
    ways = ways[: 1 + (wanted == 0).any()]
    ahead, rate = -ways[None] * heights[:, None], -ways[None] * samples.slopes[:, None]
    gaps = np.arange(len(thetas) - 1, dtype=np.int32)[:, None, None]
    before, after, run = ahead[:-1], ahead[1:], _TANGENT * np.diff(thetas)[:, None, None]
    way = jnp.where(before > 0, 1, -1).astype(dtype)
    turns = (way * rate[:-1] < 0) & (way * rate[1:] >= 0) & ((before > 0) == (after > 0))
    turns &= (way * (before + run * rate[:-1]) < 0) | (way * (after - run * rate[1:]) < 0)
    suspects = ((before > 0) & (after <= 0) | turns) & ~(starts_at_zero[None, None] & (gaps == 0))
    flat = (samples.slopes == 0).all(0)

    def look(carry: tuple[Array, _Crossing]) -> tuple[Array, _Crossing]:
        suspects = carry[0]
        gap = jnp.where(suspects, gaps, len(gaps) - 1).min()
        own, turning, outside = row((suspects, turns, before > 0), gap)
        zero = row(zeros, gap + 1)

        def distances(place: _Place) -> Array:
            """Positive up to the crossing; or, if there is none, up to the extremum."""
            ahead, rate = -ways * (place.values - zero + nudge)[None], -ways * place.slopes[None]
            # From beyond zero, an entry must first come back over it and turn.
            either = jnp.where(outside, jnp.minimum(ahead, -rate), jnp.maximum(ahead, rate))
            return jnp.where(own, jnp.where(turning, either, ahead), jnp.inf)

        sampled = _Place(jnp.asarray(thetas), samples.values, samples.slopes)
        ends = row(sampled, jnp.where(immediate, 0, gap)), row(sampled, (gap + 1) * ~immediate)
        low, high = _root(conditions, lambda place: distances(place).min(), *ends)
        theta = high.theta
        tie = samples.tie + TIE * jnp.finfo(dtype).eps * theta
        if table.is_switch.any():  # A switch flips anywhere within rounding of its level's zero.
            at_zero = table.is_switch & own.any(0) & (jnp.abs(high.values) <= samples.rounding)
            band = jnp.fmin(samples.rounding / jnp.abs(high.slopes), reach)
            tie += jnp.where(at_zero, band, 0).max()
        places = theta + jnp.stack([0 * tie, -reach, reach, -tie, tie])
        _, values, slopes = jax.vmap(lambda theta: _place(conditions, theta))(places)

        # Whatever changes its sign within the tie crosses here. Rounding can hide that from any one
        # evaluation, so for what was searched for, the samples and the bracket count as well.
        left = distances(high)
        reached = own & ~(left > jnp.maximum(left.min(), 0))
        looks = jnp.stack([*values[3:], low.values, high.values]) - zero[None] + nudge[None]
        earlier, later, at_low, at_high = -ways[None] * looks[:, None] > 0
        crosses = earlier & ~later | reached & (~turning | (outside | at_low) & ~(at_high & later))
        crosses &= (~starts_at_zero | (gap > 0) | flat & (theta > reach))[None]
        crosses &= (ways != side[None]) | (gap >= first_out)[None]
        heading = jnp.where(crosses[0], ways[0], jnp.where(crosses[-1], ways[-1], 0))
        if table.is_switch.any():
            flips = jnp.sign(jnp.sign(values[2]) - jnp.sign(values[1]))
            heading = _of_firing_events(table, jnp.where(table.is_switch, flips, heading))
        found = _Crossing(theta, jnp.where(immediate, due, heading), values[:3], slopes[:3])
        return suspects & ~((gaps == gap) & reached[None]), found

    def goes_on(carry: tuple[Array, _Crossing]) -> Array:
        return (carry[0].any() | immediate) & (carry[1].heading == 0).all()

    nothing = jnp.zeros_like(heights[:3])
    first = suspects, _Crossing(nothing[0, 0], nothing[0], nothing, nothing)
    return jax.lax.while_loop(goes_on, look, vary(first, varying_axes((heights, due))))[1]


def _shift(
    samples: Samples, table: Table, found: _Crossing, fired: Array, is_pinned: Array
) -> tuple[Array, Array, Array, Array]:
    """`Firing.weights` and `offset`; `Watch.speed`; and which entries are at a zero with a slope.

    A perturbation moves a crossing by −δg / ġ. That is the same however g is spelled, wherever
    ġ ≠ 0. So for a cube, or a g that is clipped on one side, it is taken a little to one side.
    """
    reach, size = _reach(samples), jnp.where(samples.size > 0, samples.size, 1)
    at, earlier, later = steep = jnp.abs(found.slopes)
    central = (2 * steep.min(0) >= steep.max(0)) | (at >= 2 * jnp.maximum(earlier, later))
    offsets = jnp.where(central, 0, jnp.where(earlier > later, -reach, reach))
    value, slope = (
        jnp.where(central, rows[0], jnp.where(earlier > later, rows[1], rows[2]))
        for rows in (found.values, found.slopes)
    )
    # Where a condition has jumped over zero, its slope says nothing.
    at_zero = (slope != 0) & (jnp.abs(value) <= 4 * reach * jnp.abs(slope) + samples.tolerance)
    used = fired & ~table.is_switch
    has_root, clear = (at_zero | ~used).all(), jnp.bool_(True)
    if table.is_switch.any():
        used = jnp.where(has_root, used, fired & table.is_switch & at_zero)
        # Of several switches, any may be the cause. They must then all move alike.
        leeway = samples.tolerance / jnp.abs(slope)
        alike = jnp.where(used, leeway, 0).max() <= 1.001 * jnp.where(used, leeway, jnp.inf).min()
        has_root, clear = has_root | used.any(), has_root | alike
    offset = jnp.where(used, offsets, -reach).max()
    if len(table.event) > len(np.unique(table.event)):
        clear &= ((used & ~table.is_switch).sum() < 2) | (central | ~used).all()
    weights = jnp.where(used & has_root, size / jnp.where(at_zero, slope, 1), 0)
    weights = jnp.where(fired & ~jnp.where(has_root, clear, is_pinned), jnp.nan, weights)
    return weights, offset, jnp.where(central & at_zero, slope / size, 0), at_zero


class _Bracket(NamedTuple):
    low: _Place
    high: _Place
    above: Array  # the distance at `low`
    below: Array  # and at `high`
    raised: Array  # whether `low` was the last to move
    stride: Array  # how far to go back from an exact zero, relative to `high`
    turn: Array


def _root(
    conditions: Callable[[Array], Array],
    distance: Callable[[_Place], Array],
    low: _Place,
    high: _Place,
) -> tuple[_Place, _Place]:
    """A bracket, narrowed to rounding, in which `distance` falls to 0.

    It is the Illinois form of regula falsi, with a bisection at every fourth turn.
    """
    eps, floor = jnp.finfo(low.theta.dtype).eps, least(low.theta.dtype)

    def narrow(last: _Bracket) -> _Bracket:
        low, high, (above, below, raised, stride, turn) = last.low.theta, last.high.theta, last[2:]
        share = above / (above - below)
        share = jnp.where((turn % 4 == 3) | ~(share >= 0) | ~(share <= 1), 0.5, share)
        margin = eps * high / 2
        theta = jnp.clip(low + share * (high - low), low + margin, high - margin)
        # An exact zero may be one of many, as for `maximum(g, 0)`, and the first is wanted.
        is_zero = below >= -2 * floor
        theta = jnp.where(is_zero, jnp.maximum(high - stride * high, (low + high) / 2), theta)
        place = _place(conditions, theta)
        value = distance(place)
        up = value > 0
        halved = jnp.where(up == raised, 0.5, 1).astype(value.dtype)
        stride = jnp.where(is_zero, jnp.minimum(16 * stride, 1), stride)
        return jax.tree.map(
            lambda a, b: jnp.where(up, a, b),
            _Bracket(place, last.high, value, halved * below, up, stride, turn + 1),
            _Bracket(last.low, place, halved * above, value, up, stride, turn + 1),
        )

    def is_wide(last: _Bracket) -> Array:
        width = last.high.theta - last.low.theta
        return (width > 3 * eps * last.high.theta) & (last.turn < _MOST_ITERATIONS)

    stride = jnp.full_like(low.theta, 2 * eps)
    first = _Bracket(
        low, high, distance(low), distance(high), jnp.bool_(False), stride, jnp.int32(0)
    )
    return jax.lax.while_loop(is_wide, narrow, vary(first, varying_axes(first)))[:2]
