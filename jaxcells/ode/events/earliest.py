"""The earliest crossing among the samples of a step, and how a perturbation moves it."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcells.core.placement import vary, varying_axes
from jaxcells.ode.events.conditions import Table
from jaxcells.ode.events.roots import Sample, root, sample_at
from jaxcells.ode.events.samples import THETAS, TIE, Samples, reach_of
from jaxcells.ode.indexing import row

# An extremum is looked at if a tangent beside it reaches zero within this many gaps. One would do
# for a convex condition; more costs only time.
TANGENT = 2


class Outset(NamedTuple):
    """How each entry stands at the start of a step."""

    at_zero: Array  # whether it is leaving a zero
    side: Array  # towards which side, if that is known
    left: Array  # the first sample at which it has clearly left
    zeros: Array  # at each sample, the value that counts as zero
    nudge: Array  # makes a zero count as that side
    due: Array  # ±1 if it rises or falls here


class _Crossing(NamedTuple):
    """A θ at which some entry may cross, and what was found there."""

    theta: Array
    heading: Array  # ±1 for the entries that cross there
    values: Array  # there, a little earlier and a little later
    slopes: Array


def first_crossing(
    conditions: Callable[[Array], Array], samples: Samples, table: Table, outset: Outset
) -> _Crossing:
    """Look at the places where an entry may cross, in order, until a condition does."""
    starts_at_zero, side, first_out, zeros, nudge, due = outset
    heights = samples.values - zeros + nudge[None]
    dtype, wanted = heights.dtype, table.direction.astype(heights.dtype)
    thetas, reach, immediate = THETAS.astype(dtype), reach_of(samples), (due != 0).any()
    # An entry is searched once for each way in which it may cross. Axes: sample, way, entry.
    ways = np.stack([np.where(wanted == 0, 1, wanted), np.where(wanted == 0, -1, 0)]).astype(dtype)
    ways = ways[: 1 + (wanted == 0).any()]
    ahead, rate = -ways[None] * heights[:, None], -ways[None] * samples.slopes[:, None]
    gaps = np.arange(len(thetas) - 1, dtype=np.int32)[:, None, None]
    before, after, run = ahead[:-1], ahead[1:], TANGENT * np.diff(thetas)[:, None, None]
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

        def distances(place: Sample) -> Array:
            """Positive up to the crossing; or, if there is none, up to the extremum."""
            ahead, rate = -ways * (place.values - zero + nudge)[None], -ways * place.slopes[None]
            # From beyond zero, an entry must first come back over it and turn.
            either = jnp.where(outside, jnp.minimum(ahead, -rate), jnp.maximum(ahead, rate))
            return jnp.where(own, jnp.where(turning, either, ahead), jnp.inf)

        sampled = Sample(jnp.asarray(thetas), samples.values, samples.slopes)
        ends = row(sampled, jnp.where(immediate, 0, gap)), row(sampled, (gap + 1) * ~immediate)
        low, high = root(conditions, lambda place: distances(place).min(), *ends)
        theta = high.theta
        tie = samples.tie + TIE * jnp.finfo(dtype).eps * theta
        if table.is_switch.any():  # A switch flips anywhere within rounding of its level's zero.
            at_zero = table.is_switch & own.any(0) & (jnp.abs(high.values) <= samples.rounding)
            band = jnp.fmin(samples.rounding / jnp.abs(high.slopes), reach)
            tie += jnp.where(at_zero, band, 0).max()
        places = theta + jnp.stack([0 * tie, -reach, reach, -tie, tie])
        _, values, slopes = jax.vmap(lambda theta: sample_at(conditions, theta))(places)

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
            heading = of_firing_events(table, jnp.where(table.is_switch, flips, heading))
        found = _Crossing(theta, jnp.where(immediate, due, heading), values[:3], slopes[:3])
        return suspects & ~((gaps == gap) & reached[None]), found

    def goes_on(carry: tuple[Array, _Crossing]) -> Array:
        return (carry[0].any() | immediate) & (carry[1].heading == 0).all()

    nothing = jnp.zeros_like(heights[:3])
    first = suspects, _Crossing(nothing[0, 0], nothing[0], nothing, nothing)
    return jax.lax.while_loop(goes_on, look, vary(first, varying_axes((heights, due))))[1]


def of_firing_events(table: Table, heading: Array) -> Array:
    """`heading`, without the switches of conditions that do not cross themselves."""
    for event in np.unique(table.event[table.is_switch]):
        own = table.event == event
        fires = ((heading != 0) & own & ~table.is_switch).any()
        heading = jnp.where(own & ~fires, 0, heading)
    return heading


def time_derivative(
    samples: Samples, table: Table, found: _Crossing, fired: Array, is_pinned: Array
) -> tuple[Array, Array, Array, Array]:
    """`Firing.weights` and `offset`; `Watch.speed`; and which entries are at a zero with a slope.

    A perturbation moves a crossing by −δg / ġ. That is the same however g is spelled, wherever
    ġ ≠ 0. So for a cube, or a g that is clipped on one side, it is taken a little to one side.
    """
    reach, size = reach_of(samples), jnp.where(samples.size > 0, samples.size, 1)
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
