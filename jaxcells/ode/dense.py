"""Dense output. A segment is one step's polynomial, packed into one row of a buffer."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells.ode.indexing import count_up_to
from jaxcells.ode.methods.base import Step


def segment(start: Array, end: Array, y: Array, step: Step) -> Array:
    """The row for a step from `y`, between two elapsed times."""
    return jnp.concatenate(
        [start[None], (end - start)[None], y, step.increment, step.dense.ravel()]
    )


def width(dense_rows: int, size: int) -> int:
    """The length of a row, for a method's `dense_rows` and a state of this size."""
    return 2 + (2 + dense_rows) * size


def is_written(segments: Array) -> Array:
    """Which rows of a buffer that started as zeros hold a step."""
    return segments[..., 1] > 0


def evaluate(segment: Array, elapsed: Array, size: int) -> Array:
    """The state, of `size` entries, at a time within the segment."""
    return from_parts(parts(segment, size), elapsed[None])


def parts(segments: Array, size: int) -> list[Array]:
    """Along the last axis: the start, the length, y, the increment and the coefficients."""
    return jnp.split(segments, [1, *range(2, segments.shape[-1], size)], -1)


def from_parts(parts: list[Array], elapsed: Array) -> Array:
    """`evaluate`, given the `parts`. The time has an axis of size 1, as the start does."""
    start, length, y, increment, *coefficients = parts
    theta = (elapsed - start) / jnp.where(length > 0, length, 1)
    return polynomial(y, increment, coefficients, theta)


def starts(segments: Array, steps: Array) -> Array:
    """Where each of a solve's consecutive segments starts; infinite for the unused rows."""
    used = jnp.arange(len(segments)) < steps
    return jnp.where(used, jax.lax.stop_gradient(segments[:, 0]), jnp.inf)


def at(segments: Array, starts: Array, elapsed: Array, last: Array) -> Array:
    """The state from consecutive segments. Only the last to start at `elapsed` can be empty."""
    return from_row(segments, count_up_to(starts, elapsed) - 1, elapsed, last)


def from_row(segments: Array, index: Array, elapsed: Array, last: Array) -> Array:
    """`at`, given the last segment to start by `elapsed`, or −1."""
    segment = segments[jnp.maximum(index, 0)]
    return jnp.where(is_written(segment), evaluate(segment, elapsed, len(last)), last)


def velocity(segment: Array, elapsed: Array, size: int) -> Array:
    """The derivative of `evaluate` in the elapsed time."""
    return jax.jvp(lambda e: evaluate(segment, e, size), (elapsed,), (jnp.ones_like(elapsed),))[1]


def polynomial(y: Array, increment: Array, coefficients: list[Array], theta: Array) -> Array:
    """The state at the fraction `theta` of a step; see `Step`."""
    if not coefficients:
        return y + theta * increment
    inner = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        inner = coefficient + theta * inner
    return y + theta * (increment + (1 - theta) * inner)
