"""The conditions of events, sampled at fractions θ of a step.

Step control keeps a step so short that a condition has at most one extremum between two samples. So
every crossing shows: as a change of sign, or as an extremum that is near zero.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcells._jax.signs import least

# The gaps are uneven, so that no periodic condition looks the same at all samples.
THETAS = np.array([0, 0.097, 0.211, 0.318, 0.442, 0.545, 0.663, 0.771, 0.892, 1])
# The share of a condition's size by which it may bend between samples. This gives a sine about nine
# samples a period. With four, two extrema could share a gap.
_BEND = 0.03
# The same for a wiggle that the slopes at two samples betray, such as the foot of a narrow peak.
_WIGGLE = 0.01
# Crossings within this many roundings of the time are one tie. With far fewer, rounding would
# decide which of two equal neurons spikes, and its effect could carry the other across unnoticed.
TIE = 100


class Samples(NamedTuple):
    """The conditions along a step."""

    values: Array  # at `THETAS`
    slopes: Array  # in θ
    rounding: Array  # how much rounding t and y changes them
    tolerance: Array  # and how much the error that y may have
    size: Array  # of the step
    tie: Array  # `TIE` roundings of the time at its start, in θ; at most 1


def sampling_error(samples: Samples) -> Array:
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


def reach_of(samples: Samples) -> Array:
    """A distance in θ that is well beyond rounding, but over which a slope hardly changes."""
    return jnp.maximum(samples.tie, float(jnp.finfo(samples.tie.dtype).eps) ** 0.5)
