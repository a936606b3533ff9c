"""Breaking points: the slope of y jumps at the start, and each delay passes that on, smoother."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcells.ode.delay.past import blur

# Longer sums are left to step control once there would be more points than this. Each costs a step,
# and with so many the steps are short anyway.
_MOST = 512
_APART = 8  # Equal delays are set so many blurs apart, which keeps their sums apart too.


def multiples(delays: int, order: int) -> np.ndarray:
    """How often each delay occurs in each sum of up to `order` of them, the shorter sums first."""
    longest = max(n for n in range(1, order + 1) if n == 1 or math.comb(delays + n, n) <= _MOST)
    sums = (
        itertools.combinations_with_replacement(range(delays), n) for n in range(1, longest + 1)
    )
    return np.array([np.bincount(terms, minlength=delays) for terms in itertools.chain(*sums)])


def set_apart(delays: Array) -> Array:
    """The delays, with equal ones moved by a few roundings.

    A second derivative needs a step to end at each delay, and to move with that one alone.
    """
    ties = _ties(delays).sum(1, dtype=delays.dtype)
    return delays + jax.lax.stop_gradient(_APART * ties * blur(delays))


def breaking_points(delays: Array, order: int, span: Array) -> Array:
    """Their elapsed times, with inf for a sum that ties with an earlier one or with the end."""
    counts = jnp.asarray(multiples(len(delays), order), delays.dtype)
    points = (counts * delays[None]).sum(1)
    at_end = (jnp.abs(points - span) <= blur(span)) & (counts.sum(1) > 1)
    return jnp.where(_ties(points).any(1) | at_end, jnp.inf, points)


def _ties(times: Array) -> Array:
    """Whether time i differs from an earlier time j only by rounding."""
    return jnp.tril(jnp.abs(times[:, None] - times[None]) <= blur(times)[:, None], -1)
