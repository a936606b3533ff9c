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

_MOST_ITERATIONS = 60


def correction(system: System, t: Array, y: Array) -> Array:
    """The Newton step towards the algebraic equations that leaves M y as it is."""
    return system.solver(t, y, jnp.zeros_like(t))(system.rhs(t, y), jnp.zeros_like(y))


def check_start(system: System, problem: Problem) -> Array:
    """Why a DAE cannot start from `y0`, or `Reason.RUNNING`."""
    gap = correction(system, problem.origin, problem.y0)
    # The slack admits a start that an earlier solve, at the same tolerance, ended on.
    near = problem.error_size(gap, jnp.abs(problem.y0)) <= 10
    reason = jnp.where(near, jnp.int32(Reason.RUNNING), Reason.INCONSISTENT.value)
    return jnp.where(jnp.isfinite(gap).all(), reason, Reason.SINGULAR.value)


def consistent(system: System, t: Array, y: Array, tolerance: Array) -> Array:
    """The state with the same M y that satisfies the algebraic equations; NaN if none is found."""
    mass = system.mass
    assert mass is not None

    def residual(z: Array) -> Array:
        return mass.matrix @ (z - y) - mass.algebraic @ system.rhs(t, z)

    def search(_: object, guess: Array) -> Array:
        return _newton(lambda z: correction(system, t, z), guess, tolerance)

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
    step: Array
    size: Array  # of `step`, in units of the tolerance
    damping: Array
    rounds: Array


def _newton(step_at: Callable[[Array], Array], guess: Array, tolerance: Array) -> Array:
    """A step is halved until the next one is shorter (Deuflhard's natural monotonicity test)."""

    def improve(last: _Iterate) -> _Iterate:
        value = last.value + last.damping * last.step
        step = step_at(value)
        rounding = 100 * jnp.finfo(value.dtype).eps * jnp.abs(value)
        size = jnp.max(jnp.abs(step) / (tolerance + rounding))
        better = _Iterate(value, step, size, jnp.minimum(2 * last.damping, 1), last.rounds + 1)
        worse = last._replace(damping=last.damping / 2, rounds=last.rounds + 1)
        return jax.tree.map(lambda a, b: jnp.where(size < last.size, a, b), better, worse)

    one = jnp.ones((), guess.dtype)
    first = _Iterate(guess, jnp.zeros_like(guess), jnp.inf * one, one, jnp.int32(0))
    last = jax.lax.while_loop(
        lambda i: (i.size > 1) & (i.rounds < _MOST_ITERATIONS),
        improve,
        vary(first, varying_axes(guess)),
    )
    return jnp.where(last.size <= 1, last.value + last.step, jnp.nan)
