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
from jax import Array

from jaxcells._jax.unvmap import unvmap_max
from jaxcells.core.placement import vary, varying_axes
from jaxcells.core.types import State
from jaxcells.layers.parallel.affine_scan import affine_scan, transposed_affine_scan
from jaxcells.layers.parallel.trajectory import Trajectory
from jaxcells.layers.steps import Steps, Sweep

WHOLE_JACOBIAN_UP_TO = 32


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

    def correction(vectors: Array) -> Array:
        return affine_scan(trajectory.jacobians(vectors, diagonal), -trajectory.residual(vectors))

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
        return _or_else(
            _iterate(lambda v: approximate(jacobians, b - matvec(v)), zero, diagonal),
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


def _iterate(correction: Callable[[Array], Array], guess: Array, diagonal: bool) -> Iteration:
    # It is the correction that must be small, not the residual: in a chaotic sequence a tiny
    # residual stands for a large error. The diagonal alone converges linearly, so its last
    # correction understates the error, and is held to less.
    finfo = jnp.finfo(guess.dtype)
    most, tolerance = (100, 30 * finfo.eps) if diagonal else (30, 250 * finfo.eps)

    def improve(last: Iteration) -> Iteration:
        with jax.default_matmul_precision("highest"):
            step = correction(last.value)
        value = last.value + step
        size = jnp.abs(value).max(0, keepdims=True)
        size = jnp.maximum(size, jnp.maximum(size.max(-1, keepdims=True) / 4, finfo.tiny))
        ratio = jnp.abs(step) / size / tolerance
        # A maximum across devices may pass over NaN, where a sum does not.
        return Iteration(value, last.rounds + 1, ratio.max() + 0 * ratio.sum())

    first = vary(Iteration(guess, jnp.int32(0), jnp.full((), 2, guess.dtype)), varying_axes(guess))
    return jax.lax.while_loop(lambda i: (i.change > 1) & (i.rounds < most), improve, first)


def _or_else(iteration: Iteration, fallback: Callable[[], Array]) -> Array:
    return jax.lax.cond(unvmap_max(~iteration.converged), fallback, lambda: iteration.value)
