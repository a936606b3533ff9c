"""The errors of a step that the method's own estimate does not see."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells.ode.methods.base import Step
from jaxcells.ode.problem import Problem
from jaxcells.ode.stepping import dense
from jaxcells.ode.system import System


class Errors(NamedTuple):
    """Estimates of a step's errors: vectors like the state, or their sizes."""

    end: Array
    y: Any  # the state that `end` is the error of
    within: Array | None  # of the dense output, at a few points; None if there is no need
    read: Any = None  # magnitudes that this error may be relative to


def of_dense_output(
    system: System,
    t: Array,
    h: Array,
    y: Array,
    step: Step,
    gamma: float,
    lag: Array | float,
    rtol: Array,
) -> tuple[Array, Array]:
    """The polynomial's defect through (M − hγJ)⁻¹, at two points as its sign varies; and sizes.

    A stiff or algebraic variable ends every step on its constraint, however long the step, so the
    method's own estimate says nothing about the values in between. `lag` is 0, with the tangents
    of a save time relative to the start of the step.
    """
    assert step.solve is not None
    solve = step.solve

    def curve(theta: Array) -> Array:
        return dense.polynomial(y, step.increment, list(step.dense), theta)

    def at(theta: Array) -> tuple[Array, Array]:
        theta = theta + lag / jax.lax.stop_gradient(h)
        value, slope = jax.jvp(curve, (theta,), (jnp.ones_like(theta),))
        return solve(system.rhs(t + theta * h, value), -gamma * slope), value

    defects, values = jax.lax.map(at, jnp.array([0.3, 0.8], h.dtype))
    # Each derivative in time magnifies the polynomial's rounding by 1/h. Shorter steps are no cure.
    rounding = 1e3 * jnp.finfo(y.dtype).eps * jnp.exp(3 * lag / jax.lax.stop_gradient(h)) * y
    return defects, jnp.concatenate([values, rounding[None] / rtol])


def of_jacobian(problem: Problem, system: System, t: Array, y: Array, step: Step) -> Array:
    """The part of the increment that a Jacobian far stiffer than f has swallowed.

    Such a Jacobian damps the error estimate along with the step, so the state stands still with no
    sign. Here a difference of f stands in for J u, u being the increment: with the true Jacobian,
    (M − hγJ)⁻¹ (M u − hγ J u) is u again, and with one k times too stiff it is u / k.
    """
    assert step.solve is not None
    u, tolerance = step.increment, problem.tolerance(jnp.abs(y))
    reach = jnp.max(jnp.abs(u) / (jnp.abs(y) + problem.atol))
    delta = jnp.finfo(y.dtype).eps ** (1 / 3) / jnp.where(reach > 0, reach, 1)
    near, far = jax.lax.map(lambda y: system.rhs(t, y), jnp.stack([y, y + delta * u]))
    lost = jnp.abs(u) * (jnp.abs(u / step.solve((near - far) / delta, u)) - 2)
    # The method's estimate does see an increment of many tolerances that is wrong.
    return jnp.where((lost > 0) & (jnp.abs(u) < 100 * tolerance), lost, 0)
