"""Finding where in a step the condition of an event crosses zero."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcells._jax.unvmap import where_needed
from jaxcells.core.placement import vary, varying_axes

_SAMPLES = 10  # so that one lies between crossings an eighth of a step apart
_MOST_ITERATIONS = 100


class Firing(NamedTuple):
    """The event that cuts a step short."""

    which: Array  # its position among the conditions, or −1 for none
    theta: Array  # the fraction of the step
    is_root: Array  # whether its condition is 0 there, and so gives theta a tangent
    elapsed: Array


class Watch(NamedTuple):
    """What the search must know of the last firing, for each condition."""

    # ±1 while it is leaving its zero towards that side. Rounding may have put it on the other.
    side: Array
    # 1 if it crossed together with one that fired; 2 if that one's effect then changed it.
    pending: Array


class Search(NamedTuple):
    """What is found in a step."""

    firing: Firing
    watch: Watch  # before any effect
    # A condition returns to the zero that it is leaving before the first sample. The step is then
    # too long to tell where; and a ball whose bounces get ever shorter never falls through.
    too_long: Array
    endless: Array  # it does so within rounding, where no step is short enough
    finite: Array


def search(
    conditions: Callable[[Array], Array], directions: Any, terminal: Any, watch: Watch, empty: Array
) -> Search:
    """The first crossing of `conditions(theta)` for theta from 0 to 1. The step may be `empty`."""
    side, zero = watch.side, jnp.zeros_like(watch.side[0])
    thetas = jnp.linspace(0, 1, _SAMPLES, dtype=side.dtype)
    values = jax.vmap(conditions)(thetas)
    # Until a condition has clearly left its zero, its first value stands for that zero.
    level = jnp.where((side == 0) | (side[None] * values[1:] > 0).any(0), 0, values[0])
    signs = jnp.sign(values - level[None])
    signs = jnp.concatenate([jnp.where(side == 0, signs[0], 0)[None], signs[1:]])
    before, wanted = signs[:-1], np.asarray(directions, side.dtype)
    crossings = (before != 0) & (signs[1:] != before) & (wanted[None] != before)
    returns = (signs == -side[None]) & (jnp.arange(_SAMPLES)[:, None] <= _first(signs != 0)[None])
    early = (side != 0) & (wanted != side) & returns.any(0) & ~empty & ~(watch.pending != 0).any()

    interval = _first(crossings.any(1))
    chosen = (jnp.arange(_SAMPLES - 1) == interval)[:, None]
    heading = -jnp.where(chosen & crossings, before, 0).sum(0)
    waiting = (watch.pending != 0).any()

    def distances(theta: Array) -> Array:
        return jnp.where(heading != 0, -heading * (conditions(theta) - level), jnp.inf)

    def located() -> tuple[Array, Array]:
        low = interval.astype(side.dtype) / (_SAMPLES - 1)
        high = (interval + 1).astype(side.dtype) / (_SAMPLES - 1)
        theta = _root(lambda theta: distances(theta).min(), low, high)
        found = distances(theta)
        return theta, found <= jnp.maximum(found.min(), 0)

    found = crossings.any() & ~waiting
    theta, crossed = where_needed(found, located, (jnp.where(waiting, zero, 1), side != side))
    due = jnp.where(waiting, watch.pending, crossed.astype(side.dtype))
    # Of events at one time, a terminal one comes last.
    order = np.arange(len(side)) + len(side) * np.asarray(terminal)
    turn = jnp.where(due != 0, order.astype(np.int32), 2 * len(side)).min()
    fires = order.astype(np.int32) == turn
    which = jnp.where(fires.any(), _first(fires), -1)

    progress = side * (values[-1] - values[0])
    leaving = (side * values[-1] <= 0) & (progress >= 0) | empty | waiting
    side = jnp.where(crossed, heading, jnp.where(leaving, side, 0))
    firing = Firing(which, theta, (fires & (due == 1)).any(), zero)
    after = Watch(side, jnp.where(fires, 0, due))
    return Search(
        firing, after, early.any(), (early & (signs[1] == 0)).any(), jnp.isfinite(values).all()
    )


def _first(flags: Array) -> Array:
    return jnp.argmax(flags, 0).astype(jnp.int32)


def _root(distance: Callable[[Array], Array], low: Array, high: Array) -> Array:
    """The upper end of a bracket, narrowed to rounding, in which `distance` falls to 0.

    It is the Illinois form of regula falsi, with a bisection at every fourth turn.
    """
    eps = jnp.finfo(low.dtype).eps

    def narrow(carry: Any) -> Any:
        (low, high), (above, below), moved, turn = carry
        share = above / (above - below)
        share = jnp.where((turn % 4 == 3) | ~(share >= 0) | ~(share <= 1), 0.5, share)
        margin = eps * high / 2
        theta = jnp.clip(low + share * (high - low), low + margin, high - margin)
        value = distance(theta)
        up = value > 0
        halved = jnp.where(up == moved, 0.5, 1).astype(value.dtype)
        bracket = jnp.where(up, theta, low), jnp.where(up, high, theta)
        values = jnp.where(up, value, halved * above), jnp.where(up, halved * below, value)
        return bracket, values, up, turn + 1

    def is_wide(carry: Any) -> Array:
        (low, high), (_, below), _, turn = carry
        return (high - low > eps * high) & (below != 0) & (turn < _MOST_ITERATIONS)

    first = (low, high), tuple(jax.vmap(distance)(jnp.stack([low, high]))), jnp.bool_(False), 0
    return jax.lax.while_loop(is_wide, narrow, vary(first, varying_axes(first[1])))[0][1]
