"""Making the algebraic variables of a DAE consistent with the rest."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells.core.placement import vary, varying_axes
from jaxcells.linalg.factor import factor
from jaxcells.linalg.jacobian import matrix_of
from jaxcells.ode.problem import Problem
from jaxcells.ode.status import Reason
from jaxcells.ode.system import System

# From above, Newton's method comes down an exponential by one e-fold an iteration, so a diode needs
# dozens. More would only delay a failure.
_MOST_ITERATIONS = 200
_SLIGHT = 10  # tolerances by which the end of a solve may miss its algebraic equations


def correction(system: System, t: Array, y: Array) -> Array:
    """The Newton step towards the algebraic equations that leaves M y as it is."""
    return _corrector(system, t, y)(y)


def _corrector(system: System, t: Array, y: Array) -> Callable[[Array], Array]:
    """`correction` at any state, with the Jacobian factored once, at `y`."""
    solve = system.solver(t, y, jnp.zeros_like(t))
    return lambda z: solve(system.rhs(t, z), jnp.zeros_like(z))


def check_start(system: System, problem: Problem) -> Array:
    """Why a DAE cannot start from `y0`, or `Reason.RUNNING`."""
    gap = correction(system, problem.origin, problem.y0)
    near = is_slight(gap, problem.y0, problem)
    reason = jnp.where(near, jnp.int32(Reason.RUNNING), Reason.INCONSISTENT.value)
    return jnp.where(jnp.isfinite(gap).all(), reason, Reason.SINGULAR.value)


def is_slight(gap: Array, y: Array, problem: Problem) -> Array:
    """Whether a `correction` of `y` is so small that an earlier solve may have ended there."""
    # That solve's state, which scales the default atol, may have been larger than this one.
    return problem.having_seen(jnp.ones_like(y)).error_size(gap, jnp.abs(y)) <= _SLIGHT


def consistent(system: System, t: Array, y: Array, tolerance: Array) -> Array:
    """The state with the same M y that satisfies the algebraic equations; NaN if none is found."""
    mass = system.mass
    assert mass is not None

    def residual(z: Array) -> Array:
        return mass.matrix @ (z - y) - mass.algebraic @ system.rhs(t, z)

    def search(_: object, guess: Array) -> Array:
        return _newton(system, t, guess, tolerance)

    def solve(linear: Callable[[Array], Array], b: Array) -> Array:
        like = jax.eval_shape(lambda: mass.limit(system.jacobian(t, y).matrix()))
        matrix = matrix_of(linear, jnp.zeros_like(y), sparsity=getattr(like, "pattern", None))
        return factor(matrix, limit=matrix)(b)

    return jax.lax.custom_root(residual, y, search, solve)


def restarted(system: System, t: Array, y: Array, problem: Problem) -> Array:
    """`consistent`, well within the problem's tolerance."""
    return consistent(system, t, y, jax.lax.stop_gradient(problem.tolerance(jnp.abs(y))) / 100)


class _Iterate(NamedTuple):
    value: Array
    size: Array  # of the Newton step that led here, in units of the tolerance; NaN to give up
    iterations: Array


def _newton(system: System, t: Array, guess: Array, tolerance: Array) -> Array:
    """Newton's method, damped by Deuflhard's natural monotonicity test.

    A step is halved until the next one, taken with the *same* factorisation, is shorter. With a new
    Jacobian, a diode's voltage would pass the test however far it had overshot, since from there
    every Newton step is one thermal voltage long.
    """
    eps = jnp.finfo(guess.dtype).eps

    def iterate(last: _Iterate) -> _Iterate:
        correct = _corrector(system, t, last.value)
        step, unit = correct(last.value), tolerance + 100 * eps * jnp.abs(last.value)
        # Weights of at most 1, since a long step over a tiny tolerance would overflow.
        weights, least = unit.min() / unit, unit.min()
        size = jnp.max(jnp.abs(step) * weights)

        def halve(trial: tuple[Array, Array]) -> tuple[Array, Array]:
            damping = trial[0] / 2
            left = jnp.max(jnp.abs(correct(last.value + damping * step)) * weights)
            # On the flat side of an exponential, a good step may gain less than rounding shows.
            return damping, left <= (1 - damping / 4 + 16 * eps) * size

        damping, passed = jax.lax.while_loop(
            lambda trial: ~trial[1] & (trial[0] * size > 2 * least) & jnp.isfinite(size),
            halve,
            (jnp.full_like(size, 2), size <= least),
        )
        value = last.value + jnp.minimum(damping, 1) * step
        return _Iterate(value, jnp.where(passed, size / least, jnp.nan), last.iterations + 1)

    first = _Iterate(guess, jnp.full((), jnp.inf, guess.dtype), jnp.int32(0))
    last = jax.lax.while_loop(
        lambda i: (i.size > 1) & (i.iterations < _MOST_ITERATIONS),
        iterate,
        vary(first, varying_axes(guess)),
    )
    return jnp.where(last.size <= 1, last.value, jnp.nan)
