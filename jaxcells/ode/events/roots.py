"""Narrowing a bracket around the root of a condition, within one step."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells._jax.signs import least
from jaxcells.core.placement import vary, varying_axes

_MOST_ITERATIONS = 256  # enough for 64 bisections


class Sample(NamedTuple):
    """The conditions at one fraction θ of a step."""

    theta: Array
    values: Array
    slopes: Array


def sample_at(conditions: Callable[[Array], Array], theta: Array) -> Sample:
    """The conditions and their slopes. An infinite slope, as of a root at 0, counts as none."""
    values, slopes = jax.jvp(conditions, (theta,), (jnp.ones_like(theta),))
    return Sample(theta, values, jnp.where(jnp.isfinite(slopes), slopes, 0))


class _Bracket(NamedTuple):
    low: Sample
    high: Sample
    above: Array  # the distance at `low`
    below: Array  # and at `high`
    raised: Array  # whether `low` was the last to move
    stride: Array  # how far to go back from an exact zero, relative to `high`
    iteration: Array


def root(
    conditions: Callable[[Array], Array],
    distance: Callable[[Sample], Array],
    low: Sample,
    high: Sample,
) -> tuple[Sample, Sample]:
    """A bracket, narrowed to rounding, in which `distance` falls to 0.

    It is the Illinois form of regula falsi, with a bisection at every fourth iteration.
    """
    eps, floor = jnp.finfo(low.theta.dtype).eps, least(low.theta.dtype)

    def narrow(last: _Bracket) -> _Bracket:
        low, high, (above, below, raised, stride, iteration) = (
            last.low.theta,
            last.high.theta,
            last[2:],
        )
        share = above / (above - below)
        share = jnp.where((iteration % 4 == 3) | ~(share >= 0) | ~(share <= 1), 0.5, share)
        margin = eps * high / 2
        theta = jnp.clip(low + share * (high - low), low + margin, high - margin)
        # An exact zero may be one of many, as for `maximum(g, 0)`, and the first is wanted.
        is_zero = below >= -2 * floor
        theta = jnp.where(is_zero, jnp.maximum(high - stride * high, (low + high) / 2), theta)
        place = sample_at(conditions, theta)
        value = distance(place)
        up = value > 0
        halved = jnp.where(up == raised, 0.5, 1).astype(value.dtype)
        stride = jnp.where(is_zero, jnp.minimum(16 * stride, 1), stride)
        return jax.tree.map(
            lambda a, b: jnp.where(up, a, b),
            _Bracket(place, last.high, value, halved * below, up, stride, iteration + 1),
            _Bracket(last.low, place, halved * above, value, up, stride, iteration + 1),
        )

    def is_wide(last: _Bracket) -> Array:
        width = last.high.theta - last.low.theta
        return (width > 3 * eps * last.high.theta) & (last.iteration < _MOST_ITERATIONS)

    stride = jnp.full_like(low.theta, 2 * eps)
    first = _Bracket(
        low, high, distance(low), distance(high), jnp.bool_(False), stride, jnp.int32(0)
    )
    return jax.lax.while_loop(is_wide, narrow, vary(first, varying_axes(first)))[:2]
