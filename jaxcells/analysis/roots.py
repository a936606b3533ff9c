"""A root of a small nonlinear system, by the Levenberg–Marquardt method."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular

_ITERATIONS = 200


class Trial(NamedTuple):
    """A point, the function and its Jacobian there, and how large rounding may leave each value."""

    point: Array
    value: Array
    jacobian: Array
    rounding: Array

    @property
    def is_root(self) -> Array:
        """Whether every value is zero to within rounding."""
        return ((jnp.abs(self.value) <= self.rounding) & jnp.isfinite(self.rounding)).all(-1)


def descend(trial_at: Callable[[Array], Trial], guess: Array) -> Trial:
    """Make the values as small as they get near `guess`. The result need not be a root."""
    first = trial_at(guess)
    size, eps = len(guess), float(jnp.finfo(guess.dtype).eps)
    # The equations of a stiff field differ in scale by orders of magnitude.
    scale = jnp.maximum(jnp.abs(first.jacobian).max(1), jnp.abs(first.value))
    scale = jnp.where(scale > 0, scale, 1)

    def improve(carry: tuple[Trial, Array, Array, Array]) -> tuple[Trial, Array, Array, Array]:
        best, damping, count, _ = carry
        # Least squares by QR, as the normal equations would square the condition number.
        rows = jnp.column_stack([best.jacobian, best.value]) / scale[:, None]
        penalty = damping * jnp.eye(size, size + 1, dtype=guess.dtype)
        r = jnp.linalg.qr(jnp.concatenate([rows, penalty]), mode="r")
        step = solve_triangular(r[:size, :size], r[:size, size])
        new = trial_at(best.point - step)
        better = jnp.linalg.norm(new.value / scale) < jnp.linalg.norm(best.value / scale)
        moves = (jnp.abs(step) > eps * (eps + jnp.abs(best.point))).any()
        done = ~moves | (best.is_root & ~better)
        best = jax.tree.map(lambda a, b: jnp.where(better, a, b), new, best)
        return best, jnp.where(better, jnp.maximum(damping / 3, eps), damping * 3), count + 1, done

    carry = first, jnp.asarray(0.1, guess.dtype), jnp.asarray(0), jnp.asarray(False)
    return jax.lax.while_loop(lambda c: (c[2] < _ITERATIONS) & ~c[3], improve, carry)[0]
