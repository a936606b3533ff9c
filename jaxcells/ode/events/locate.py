"""Which event cuts a step short, and what must be remembered of the conditions for the next.

A condition that has just fired starts the next step at its zero, and must not fire there again.
This file keeps track of that. `earliest` finds the crossing itself, among the `samples`.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcells._jax.signs import least
from jaxcells._jax.unvmap import where_needed
from jaxcells.ode.events.conditions import Table
from jaxcells.ode.events.earliest import (
    TANGENT,
    Outset,
    first_crossing,
    of_firing_events,
    time_derivative,
)
from jaxcells.ode.events.samples import THETAS, Samples, sampling_error

# A condition is at rest if its slope is below this share of the steepest in the step. The slope of
# a stiff method's polynomial is too inexact for much less; more only costs rejected steps.
_AT_REST = 0.05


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
    dips = (jnp.abs(values) <= TANGENT * np.diff(THETAS).max().item() * jnp.abs(slopes)) & (
        slopes * slopes[-1:] <= 0
    ).any(0)[None]
    busy = (watch.side != 0) | (watch.pending != 0) | (watch.crossed + watch.disturbed > 0)
    needed = ((values * jnp.sign(watch.value)[None] <= 0) | dips | busy[None]).any()
    zero, no = jnp.zeros_like(tie), jnp.zeros_like(tie, bool)
    zeros = jnp.zeros_like(rounding)
    nothing = Firing(jnp.full_like(tie, -1, jnp.int32), zero + 1, zero, zeros > 0, zeros, zero)
    firing, watch, too_long, endless = where_needed(
        needed,
        lambda: _full_search(conditions, at_stop, samples, table, watch),
        (nothing, watch._replace(value=values[-1]), no, no),
    )
    error = jnp.where(tie < 1, sampling_error(samples), 0)
    return Search(firing, watch, rounding, error, too_long, endless, jnp.isfinite(values).all())


def _full_search(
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

    # A ball that has just bounced may start a rounding below the floor. So until such an entry has
    # clearly left its zero, heights are measured from its first value, and not from 0.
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
    due = of_firing_events(table, jnp.where(at_once, wanted, due))
    immediate = (due != 0).any()

    outset = Outset(starts_at_zero, side, left, zeros, nudge, due)
    found = first_crossing(conditions, samples, table, outset)
    crossed = found.heading != 0
    turn = jnp.where(crossed, table.turn, table.turn.max() + 1).min()
    fired = crossed & (table.turn == turn)
    which = jnp.where(fired, table.event, -1).max()
    pinned = immediate | at_stop(found.theta)
    weights, offset, speed, at_zero = time_derivative(samples, table, found, fired, pinned)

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
