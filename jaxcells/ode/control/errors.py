"""The errors of a step that the method's own estimate does not see."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells._jax.unvmap import unvmap_max, where_needed
from jaxcells.core.placement import vary, varying_axes
from jaxcells.ode import dense
from jaxcells.ode.control.shift import tangent_of
from jaxcells.ode.indexing import count_below, count_up_to, row, rows_of
from jaxcells.ode.methods.base import Step
from jaxcells.ode.problem import Problem, resolved_size
from jaxcells.ode.step import Taken
from jaxcells.ode.system import System

# A defect of so many tolerances means a pulse. A good step's own reaches about a tenth of it.
_MISSED = 30
_DEFECT_AT = 0.3, 0.8  # the fractions of a step at which its dense output is checked


class Errors(NamedTuple):
    """Estimates of a step's errors: vectors like the state, or their sizes."""

    end: Array
    y: Array | None  # the state that `end` is the error of
    within: Array | None  # of the dense output, at a few points; None if there is no need
    read: Array | None = None  # magnitudes that this error may be relative to
    estimates: tuple[Array, Array] | None = None  # see `Step`


def of_method(taken: Taken) -> Errors:
    """The errors that the method itself estimates."""
    step, y = taken.step, taken.before.y + taken.step.increment
    within, read = (None, None) if step.within is None else (step.within[None], y[None])
    return Errors(step.error, y, within, read, step.estimates)


def of_dense_output(
    problem: Problem, system: System, taken: Taken, gamma: float, always: bool
) -> tuple[Array, Array]:
    """`Errors.within` and `read` of a stiff step: if it holds a save, or `always`."""
    start, end, y = taken.before.elapsed, taken.end, taken.before.y
    margin = resolved_size(start)
    slot = jnp.minimum(count_up_to(problem.saves, start + margin), len(problem.saves) - 1)
    saves = row(problem.saves, slot) < end

    def measure() -> tuple[Array, Array]:
        # Any save time may have a tangent if the last one has.
        lag = saves * problem.direction * tangent_of(problem.breakpoints[-1] - start)
        t, h = problem.time(start), problem.direction * (end - start)
        return defects(system, t, h, y, taken.step, gamma, lag, problem.rtol)

    read = (saves | always) & (end - start > margin)
    return where_needed(read, measure, (rows_of(y, 2), rows_of(y, 3)))


def defects(
    system: System,
    t: Array,
    h: Array,
    y: Array,
    step: Step,
    gamma: float,
    lag: Array | float,
    rtol: Array,
) -> tuple[Array, Array]:
    """The dense output's defect, times (M − hγJ)⁻¹; and the magnitudes that scale its tolerance.

    A stiff or algebraic variable ends every step on its constraint, however long the step, so the
    method's own estimate says nothing about the values in between. The defect changes its sign
    along the step, so one point would not do. `lag` is 0, with the tangents of a save time relative
    to the start of the step.
    """
    assert step.solve is not None
    solve = step.solve

    def at(theta: Array) -> tuple[Array, Array]:
        theta = theta + lag / jax.lax.stop_gradient(h)
        value, slope = _on_polynomial(y, step, theta)
        return solve(system.rhs(t + theta * h, value), -gamma * slope), value

    found, values = jax.lax.map(at, jnp.array(_DEFECT_AT, h.dtype))
    # Each derivative in time magnifies the polynomial's rounding by 1/h. Shorter steps are no cure.
    rounding = 1e3 * jnp.finfo(y.dtype).eps * jnp.exp(3 * lag / jax.lax.stop_gradient(h)) * y
    return found, jnp.concatenate([values, rounding[None] / rtol])


def of_forcing(problem: Problem, system: System, taken: Taken, gamma: float) -> Array:
    """Whether f, at a save within the step, is far from the slope of the step's polynomial.

    The stages may have passed over a pulse in t. The saves are the best sign of how fine one is.
    """
    step = taken.step._replace(solve=None)
    start, end, until, y, step = jax.lax.stop_gradient(
        (taken.before.elapsed, taken.end, taken.after.elapsed, taken.before.y, step)
    )
    h, magnitude = problem.direction * (end - start), jnp.maximum(abs(y), abs(y + step.increment))

    def look(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        save = row(problem.saves, jnp.minimum(carry[0], len(problem.saves) - 1))
        theta = (save - start) / (end - start)
        value, slope = _on_polynomial(y, step, theta)
        f, solve = system.rhs(problem.time(save), value), taken.step.solve
        defect = (h * f - slope) / 4 if solve is None else solve(f, -gamma * slope)
        size = problem.error_size(jax.lax.stop_gradient(defect), jnp.maximum(magnitude, abs(value)))
        return carry[0] + 1, carry[1] | ((carry[0] < last) & (size > _MISSED))

    first, last = count_up_to(problem.saves, start), count_below(problem.saves, until)
    last = jnp.where(end - start > resolved_size(start), last, first)
    blank = vary((first, first < 0), varying_axes(y))
    return jax.lax.while_loop(lambda c: unvmap_max((c[0] < last) & ~c[1]), look, blank)[1]


def of_jacobian(problem: Problem, system: System, taken: Taken) -> Array:
    """The size of `lost_increment`."""
    t, y, step = problem.time(taken.before.elapsed), taken.before.y, taken.step
    lost = lost_increment(system, t, y, step, problem.atol)
    # The method's estimate does see an increment of many tolerances that is wrong.
    lost = jnp.where(jnp.abs(step.increment) < 100 * problem.tolerance(y), lost, 0)
    return problem.error_size(jax.lax.stop_gradient(lost), jnp.abs(y))


def lost_increment(system: System, t: Array, y: Array, step: Step, atol: Array | float) -> Array:
    """The part of the increment that is lost to a Jacobian far stiffer than f.

    Such a Jacobian damps the error estimate along with the step, so the state stands still with no
    sign. Here a difference of f stands in for J u, u being the increment: with the true Jacobian,
    (M − hγJ)⁻¹ (M u − hγ J u) is u again, and with one k times too stiff it is u / k.
    """
    assert step.solve is not None
    u = step.increment
    reach = jnp.max(jnp.abs(u) / (jnp.abs(y) + atol))
    delta = jnp.finfo(y.dtype).eps ** (1 / 3) / jnp.where(reach > 0, reach, 1)
    near, far = jax.lax.map(lambda y: system.rhs(t, y), jnp.stack([y, y + delta * u]))
    lost = jnp.abs(u) * (jnp.abs(u / step.solve((near - far) / delta, u)) - 2)
    return jnp.where(lost > 0, lost, 0)


def _on_polynomial(y: Array, step: Step, theta: Array) -> tuple[Array, Array]:
    """The state at the fraction `theta` of a step from `y`, and its slope in `theta`."""
    curve = functools.partial(dense.polynomial, y, step.increment, list(step.dense))
    return jax.jvp(curve, (theta,), (jnp.ones_like(theta),))
