"""Choosing step sizes."""

import jax.numpy as jnp
from jax import Array

from jaxcells.ode.methods.base import Method
from jaxcells.ode.problem import Problem

SHRINK = 0.2
GROW = 10.0
GROW_FIRST = 1e4
ERROR_FLOOR = 1e-4


def first_size(problem: Problem, method: Method, slope: Array) -> Array:
    """A first guess, from the size of y0 and the rate at which it changes."""
    if problem.dt0 is not None:
        return jnp.abs(problem.dt0)
    magnitude = jnp.abs(problem.y0)
    size, rate = (problem.error_size(value, magnitude) for value in (problem.y0, slope))
    guess = jnp.minimum(jnp.maximum(size, 1) / rate, (0.01 / rate) ** (1 / method.error_order))
    # At rest there is nothing to go by, and a long step could pass over whatever ends the rest.
    cautious = 1e-4 * jnp.minimum(problem.saves[-1], 1)
    return jnp.where((rate > 1e-5) & (guess > 0), guess, cautious)


def size_factor(method: Method, error: Array, last_error: Array, first: Array) -> Array:
    """By how much to scale a step that had this error, 1 being the tolerance.

    An explicit method remembers the last error, which steadies it at the edge of its stability.
    An implicit one has no such edge, and at loose tolerances takes a quarter fewer steps without.
    """
    order = method.error_order
    if method.implicit:
        factor = 0.75 * error ** (-1 / order)
    else:
        memory = jnp.where(error <= 1, last_error, 1)
        factor = 0.9 * error ** (-0.85 / order) * memory ** (0.2 / order)
    return jnp.fmax(jnp.minimum(factor, jnp.where(first, GROW_FIRST, GROW)), SHRINK)


def smallest_size(elapsed: Array) -> Array:
    """Below this, a step no longer moves the time."""
    finfo = jnp.finfo(elapsed.dtype)
    return jnp.maximum(2 * finfo.eps * elapsed, finfo.tiny / finfo.eps)


def resolved_size(elapsed: Array) -> Array:
    """Below this, only the solution's own error may shorten a step."""
    return 64 * smallest_size(elapsed)
