"""ROCK4: a recurrence of m stages that damps the stiff modes, and four stages that give the order.

    δⱼ = μⱼ h f(gⱼ₋₁) + κⱼ δⱼ₋₁,    gⱼ = gⱼ₋₁ + δⱼ,    g₀ = y

The recurrence sums the δⱼ apart from y, so that it rounds only increments.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcells._jax.countdown import countdown, reversible_countdown
from jaxcells._jax.unvmap import unvmap_max
from jaxcells.core.placement import vary, varying_axes
from jaxcells.core.types import DType
from jaxcells.ode.indexing import count_below, put, row, rows_of
from jaxcells.ode.methods.base import Method, MethodState, Step
from jaxcells.ode.methods.radius import Estimate, first_estimate, length, next_estimate
from jaxcells.ode.methods.rock4_tables import FINISHING, GROWTH, MOST_STAGES, OFFSET, tables
from jaxcells.ode.system import System

# The power iteration comes from below. A smaller margin has steps rejected as unstable, and the
# stages grow with the root of a larger one.
_MARGIN = 1.15
_MOST_GROWTH = 2.0  # of the radius, that is expected to go on for one more step
# The finishing stages magnify rounding by about (hρ)⁴ over this, which the error estimate sees.
_ROUNDING_DIVISOR = 400
# A step is never so long that this share of the state would be lost to rounding.
_MOST_ROUNDING = 1e-3
# The error of an unstable step points along the mode that the power iteration has missed. An error
# as large as the last is added to the direction at this share, and a growing one at more, up to 1.
_HINT = 0.03

REACH = (GROWTH * MOST_STAGES**2 - OFFSET) / _MARGIN  # the largest |h|·ρ of a step


def reach(dtype: DType, rounding: Array | float = _MOST_ROUNDING) -> Array:
    """The largest |h|·ρ at which a step loses no more than this share of the state to rounding."""
    longest = (_ROUNDING_DIVISOR * rounding / float(jnp.finfo(dtype).eps)) ** 0.25
    return jnp.minimum(longest, REACH).astype(dtype)


def stages(h_rho: Array) -> Array:
    """About how many evaluations of f a step with this |h|·ρ takes, the radius's included."""
    return jnp.maximum(jnp.sqrt((_MARGIN * h_rho + OFFSET) / GROWTH) + 0.5, FINISHING + 1) + 1


class _State(NamedTuple):
    slope: Array | None  # f, since first is same as last; None if f may change between steps
    estimate: Estimate
    radius: Array  # the largest that the next step is expected to meet
    error: Array  # the length of the last step's


@dataclasses.dataclass(frozen=True)
class ROCK4(Method):
    """A stabilised explicit method of order 4, for diffusion on a large grid. It needs no Jacobian.

    A step of s stages is stable for real eigenvalues down to −0.35 s² / h. Each step takes the 5
    to 124 stages that the spectral radius calls for, which a power iteration tracks. It is slow if
    large eigenvalues lie far from the real axis. The dense output has order 3. With `fixed_steps`,
    a step that is too long to be stable fails the solve, and a stable one may damp a stiff mode by
    as little as 5%.

    Abdulle (2002), Fourth order Chebyshev methods with recurrence relation, SIAM J. Sci. Comput.
    23.

    Example:
        >>> def heat(t, u, _):
        ...     return 50**2 * jnp.diff(jnp.pad(u, 1), 2)
        >>> u0 = jnp.sin(jnp.pi * jnp.arange(1, 50) / 50)
        >>> print(jc.solve(heat, u0, [0, 0.1, 0.2], method=jc.ROCK4()).ys[:, 24])
        [1.    0.373 0.139]
    """

    order = 4
    error_order = 4
    dense_rows = 3
    dense_order = 3
    implicit = False
    chooses = True

    def first_state(
        self, system: System, t: Array, y: Array, slope: Array, unbroken: bool
    ) -> MethodState:
        estimate = first_estimate(system, t, y)
        return _State(slope if unbroken else None, estimate, estimate.radius, 0 * estimate.radius)

    def bounded(self, state: MethodState, size: Array) -> Array:
        return jnp.minimum(size, reach(size.dtype) / state.radius)

    def choose(self, state: MethodState, size: Array) -> Array:
        """The row of the tables: the least degree that is stable."""
        reaches = jnp.asarray(tables().reaches[:-1], size.dtype)
        return count_below(reaches, _MARGIN * state.radius * size)

    def step(
        self, system: System, t: Array, h: Array, y: Array, state: MethodState, choice: Array | None
    ) -> Step:
        assert choice is not None
        table = tables()
        nodes, a, of_error, of_dense, stable = (
            row(jnp.asarray(part, y.dtype), choice)
            for part in (table.nodes, table.a, table.error, table.dense, table.reaches)
        )
        known = state and state.slope
        damped, degree = _recurrence(system, t, h, y, known, choice, reversible=state is None)

        # The increment is carried, or XLA would sum it again for each point of a stencil in f.
        def finish(carry: tuple[Array, Array], i: Array) -> tuple[tuple[Array, Array], None]:
            increment, slopes = carry
            slopes = put(slopes, i, system.rhs(t + row(nodes, i) * h, y + increment))
            return (
                damped + h * _weighed(row(a, jnp.minimum(i + 1, FINISHING)), slopes),
                slopes,
            ), None

        # One stage more gives f at the end, for the error. With no state it stands outside the
        # loop, where the compiler drops it if the error is not read, as in a replay.
        count = FINISHING + (state is not None)
        first = damped, rows_of(damped, count)
        increment, slopes = lax.scan(finish, first, jnp.arange(count, dtype=jnp.int32))[0]
        dense = jnp.stack([w[0] * damped + h * _weighed(w[1:], slopes) for w in of_dense])
        last = system.rhs(t + h, y + increment) if state is None else slopes[-1]
        error = of_error[0] * damped + h * (_weighed(of_error[1:-1], slopes) + of_error[-1] * last)
        if state is None:
            return Step(increment, error, dense, degree + FINISHING)

        after, rounds = _next_state(system, t + h, y + increment, error, state)
        return Step(
            increment,
            error,
            dense,
            degree + FINISHING + (known is None) + rounds,
            after._replace(slope=None if known is None else slopes[-1]),
            secant=after.estimate.secant,
            unstable=_is_unstable(jnp.abs(h), y, increment, after, stable),
        )


def _recurrence(
    system: System,
    t: Array,
    h: Array,
    y: Array,
    slope: Array | None,
    choice: Array,
    reversible: bool,
) -> tuple[Array, Array]:
    """gₘ − y, and m. `slope` is f at the start, if that is known."""
    table = tables()
    degree, start = (row(jnp.asarray(part), choice) for part in (table.degrees, table.starts))
    count = degree - (slope is not None)

    def coefficients(left: Array) -> Array:
        return row(jnp.asarray(table.recurrence, y.dtype), start + jnp.minimum(left, degree - 1))

    def stage(left: Array, total: Array, delta: Array) -> tuple[Array, Array]:
        """The stage with so many after it. A member of a batch that has fewer stages waits."""
        mu, kappa, node = coefficients(left)
        new = mu * h * system.rhs(t + node * h, y + total) + kappa * delta
        return jnp.where(left < count, total + new, total), jnp.where(left < count, new, delta)

    first = jnp.zeros_like(y) if slope is None else coefficients(count)[0] * h * slope
    first = vary(first, varying_axes((t, h, y, choice)))
    most = MOST_STAGES - FINISHING
    loop = functools.partial(reversible_countdown, most=most) if reversible else countdown
    return loop(stage, unvmap_max(count), first, first)[0], degree


def _weighed(weights: Array, slopes: Array) -> Array:
    """Σ weights[i] · slopes[i], which unlike a matrix product fuses with what follows."""
    return functools.reduce(jnp.add, map(jnp.multiply, weights, slopes))


def _next_state(
    system: System, t: Array, y: Array, error: Array, last: _State
) -> tuple[_State, Array]:
    """The state at the end of a step, but for its slope; and the products that this took."""
    error, last = lax.stop_gradient((error, last))
    size = length(error)
    hint = jnp.where(size > 0, error / jnp.maximum(size, last.error / _HINT), 0)
    estimate, rounds = next_estimate(system, t, y, last.estimate, hint)
    now, before = estimate.radius, last.estimate.radius
    growth = jnp.where(now > before, jnp.minimum(now / before, _MOST_GROWTH), 1)
    return _State(None, estimate, now * growth, size), rounds


def _is_unstable(size: Array, y: Array, increment: Array, after: _State, stable: Array) -> Array:
    """Whether a step has outrun its stages, or lost its digits, or has grown by a large error.

    The last catches eigenvalues off the real axis, which the radius alone does not tell.
    """
    h_rho, old, new = jax.lax.stop_gradient(
        (size * after.estimate.radius, length(y), length(y + increment))
    )
    too_long = h_rho > jnp.minimum(stable, _MARGIN * reach(y.dtype))
    return too_long | ((h_rho > 1) & (new > old) & (after.error > 0.1 * new))
