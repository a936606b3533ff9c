"""All states of a sequence at once, by Newton's method.

Each iteration linearises every step and solves the linear recurrence by an associative scan (DEER;
Lim et al. 2024, arXiv:2309.12252). For a wide state it keeps only the diagonal of each Jacobian
(quasi-DEER; Gonzalez et al. 2024, arXiv:2407.19115). Derivatives come from the implicit function
theorem at the solution. Whatever does not converge is computed step by step instead.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcells._jax.unvmap import unvmap_max
from jaxcells.core.placement import vary, varying_axes
from jaxcells.core.types import State
from jaxcells.layers.parallel.affine_scan import affine_scan, transposed_affine_scan
from jaxcells.layers.parallel.trajectory import Trajectory
from jaxcells.layers.steps import Steps, Sweep

WHOLE_JACOBIAN_UP_TO = 32  # entries in the state
# The most iterations, and the tolerance in roundings. With the diagonal alone the iteration
# converges linearly, so its last correction understates the error, and is held to less.
_WHOLE_LIMITS, _DIAGONAL_LIMITS = (30, 250), (100, 30)
_SIGN_ROWS = 61  # The random signs repeat after so many steps, a prime.


class Iteration(NamedTuple):
    """An estimate, and how far the iteration that made it has come."""

    value: Array
    rounds: Array
    change: Array  # the last, in units of the tolerance; NaN if the iteration has overflowed

    @property
    def converged(self) -> Array:
        """Whether the last change was within the tolerance."""
        return self.change <= 1


def newton(trajectory: Trajectory) -> Iteration:
    """Iterate from a trajectory that stays at its first state. This is never differentiated."""
    diagonal = _is_wide(trajectory)

    def correction(vectors: Array, noise: Array) -> tuple[Array, Array]:
        residual, passed = jax.jvp(trajectory.residual, (vectors,), (noise,))
        return affine_scan(trajectory.jacobians(vectors, diagonal), -residual), passed

    guess = jnp.repeat(trajectory.first[None], trajectory.length, 0)
    return _iterate(correction, guess, diagonal)


def states_before(sweep: Sweep, state: State, steps: Steps) -> State:
    """The state before each step, with every derivative."""
    trajectory = Trajectory(sweep, state, steps)
    frozen = Trajectory(*jax.lax.stop_gradient((sweep, state, steps)))
    diagonal, solution = _is_wide(frozen), _or_else(newton(frozen), frozen.sequential)
    sequential = functools.partial(frozen.sequential_tangent, solution)

    def solve(matvec: Callable[[Array], Array], b: Array, transposed: bool) -> Array:
        approximate = transposed_affine_scan if transposed else affine_scan
        jacobians, zero = frozen.jacobians(solution, diagonal), jnp.zeros_like(b)

        def correction(v: Array, noise: Array) -> tuple[Array, Array]:
            return approximate(jacobians, b - matvec(v)), matvec(noise)

        return _or_else(
            _iterate(correction, zero, diagonal),
            lambda: jax.vjp(sequential, zero)[1](b)[0] if transposed else sequential(b),
        )

    def tangent_solve(matvec: Callable[[Array], Array], b: Array) -> Array:
        ways = (functools.partial(solve, transposed=flag) for flag in (False, True))
        return jax.lax.custom_linear_solve(matvec, b, *ways)

    # The `matvec` of the derivatives is traced here. In TF32 its rounding would never let their
    # iteration converge.
    with jax.default_matmul_precision("highest"):
        vectors = jax.lax.custom_root(trajectory.residual, solution, lambda _, s: s, tangent_solve)
    return trajectory.state(trajectory.previous(vectors))


def _is_wide(trajectory: Trajectory) -> bool:
    return trajectory.size > WHOLE_JACOBIAN_UP_TO


def _iterate(
    correction: Callable[[Array, Array], tuple[Array, Array]], guess: Array, diagonal: bool
) -> Iteration:
    """`correction(value, noise)` gives the next step, and what `noise` does to the residual."""
    # It is the correction that must be small, not the residual: in a chaotic sequence a tiny
    # residual stands for a large error.
    most, roundings = _DIAGONAL_LIMITS if diagonal else _WHOLE_LIMITS
    tolerance = roundings * jnp.finfo(guess.dtype).eps
    signs = _signs(guess)

    def improve(last: Iteration) -> Iteration:
        with jax.default_matmul_precision("highest"):
            step, passed = correction(last.value, last.value * signs)
        value = last.value + step
        ratio = jnp.abs(step) / _sizes(value, passed) / tolerance
        # A maximum across devices may pass over NaN, where a sum does not.
        return Iteration(value, last.rounds + 1, ratio.max() + 0 * ratio.sum())

    first = vary(Iteration(guess, jnp.int32(0), jnp.full((), 2, guess.dtype)), varying_axes(guess))
    return jax.lax.while_loop(lambda i: (i.change > 1) & (i.rounds < most), improve, first)


def _signs(like: Array) -> Array:
    """Fixed random signs for each step and unit. The samples of a batch share them."""
    length, *batch, size = like.shape
    table = np.random.default_rng(0).choice([-1, 1], (_SIGN_ROWS, *[1] * len(batch), size))
    return jnp.asarray(table, like.dtype)[jnp.arange(length) % len(table)]


def _sizes(value: Array, passed: Array) -> Array:
    """What the error of each unit at each step is measured against.

    That is its own size about that time, or if larger the size of what the other units pass to it,
    whose rounding it cannot escape. A unit that is large elsewhere excuses nothing.
    """
    finfo = jnp.finfo(value.dtype)
    # The slope of a root at 0 passes on nothing finite.
    near = jnp.maximum(jnp.abs(value), jnp.where(jnp.isfinite(passed), jnp.abs(passed), 0))
    padded = jnp.concatenate([near[:1], near, near[-1:]])
    near = jnp.maximum(near, jnp.maximum(padded[:-2], padded[2:]))
    # Where a unit goes through zero, it still carries the rounding of its usual size. That is a
    # harmonic mean, since a huge transient hardly moves one.
    usual = 4 / (1 / (1 + near)).mean(0, keepdims=True)
    floor = jnp.minimum(near.max(0, keepdims=True), usual)
    return jnp.maximum(near, jnp.maximum(floor, finfo.tiny / finfo.eps))


def _or_else(iteration: Iteration, fallback: Callable[[], Array]) -> Array:
    return jax.lax.cond(unvmap_max(~iteration.converged), fallback, lambda: iteration.value)
