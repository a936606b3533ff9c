"""Dense output. A segment is one step's polynomial, packed into one row of a buffer."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells.ode.methods.base import Step
from jaxcells.ode.system import System


def segment(start: Array, end: Array, y: Array, step: Step) -> Array:
    """The row for a step from `y`, between two elapsed times."""
    return jnp.concatenate(
        [start[None], (end - start)[None], y, step.increment, step.dense.ravel()]
    )


def is_written(segments: Array) -> Array:
    """Which rows of a buffer that started as zeros hold a step."""
    return segments[..., 1] > 0


def evaluate(segment: Array, elapsed: Array, size: int) -> Array:
    """The state, of `size` entries, at a time within the segment."""
    theta = (elapsed - segment[0]) / jnp.where(is_written(segment), segment[1], 1)
    y, increment, *coefficients = segment[2:].reshape(-1, size)
    return polynomial(y, increment, coefficients, theta)


def polynomial(y: Array, increment: Array, coefficients: list[Array], theta: Array) -> Array:
    """The state at the fraction `theta` of a step; see `Step`."""
    inner = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        inner = coefficient + theta * inner
    return y + theta * (increment + (1 - theta) * inner)


def correction(system: System, t: Array, h: Array, y: Array, step: Step) -> Array:
    """An estimate of the size of the polynomial's error: its defect, through (M − hJ/4)⁻¹.

    It takes two points, since the error may change sign in the middle of the step.
    """
    solve = system.solver(t, y, h / 4)

    def curve(theta: Array) -> Array:
        return polynomial(y, step.increment, list(step.dense), theta)

    def at(theta: Array) -> Array:
        value, slope = jax.jvp(curve, (theta,), (jnp.ones_like(theta),))
        return solve(system.rhs(t + theta * h, value), -slope / 4)

    return jnp.abs(jax.lax.map(at, jnp.array([0.3, 0.8], h.dtype))).max(0)
