"""The derivative where several entries of a vector condition fire at once.

They share one effect, at a time that moves by the mean of their shifts. A perturbation parts them,
though. An entry that fires later than the mean by δτ changes the state by δτ (Ṙ − f⁺), where R is
the effect of that entry alone, Ṙ its rate of change along the flow, and f⁺ the flow after it.
"""

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells._jax.unvmap import borrowed, where_needed
from jaxcells.ode.control.shift import tangent_of
from jaxcells.ode.equation import Equation, system_from
from jaxcells.ode.events.watching import conditions_at
from jaxcells.ode.problem import Problem
from jaxcells.ode.step import Taken


def tangent(equation: Equation, problem: Problem, taken: Taken, k: int, entries: slice) -> Array:
    """0, with the tangent that a tie in event `k`, whose condition is at `entries`, adds to y."""
    point, firing = taken.after, taken.firing
    assert firing is not None
    zeros, weights = jnp.zeros_like(point.y), firing.weights[entries]
    if equation.effects[k].change is None:
        return zeros
    tied = (firing.which == k) & ((weights != 0).sum() > 1)

    def term() -> Array:
        elapsed, y = borrowed(tied, (point.elapsed, point.y))
        values = conditions_at(equation, problem, elapsed, y)[entries]
        lags = jnp.where(tied, weights, 0) * tangent_of(jnp.where(weights != 0, values, 0))
        lags = _first_order_only(lags, tied)
        if problem.mass is not None:  # Each entry would need a restart of its own.
            return zeros + _undefined(lags.sum(), tied)
        frozen, elapsed, y = jax.lax.stop_gradient((problem, elapsed, y))
        rhs, t = system_from(equation, frozen, elapsed).rhs, frozen.time(elapsed)
        numbers, flow = jnp.arange(len(lags)), (jnp.ones_like(t), rhs(t, y))

        def of_entry(number: Array, lag: Array) -> Array:
            def effect(t: Array, y: Array) -> Array:
                return equation.effect(k, frozen.constants, numbers == number, t, y)

            after, rate = jax.jvp(effect, (t, y), flow)
            return lag * frozen.direction * (rhs(t, after) - rate)

        @jax.checkpoint  # or the way back would keep a state for each entry
        def add(total: Array, entry: tuple[Array, Array, Array]) -> tuple[Array, None]:
            return total + where_needed(entry[0], lambda: of_entry(*entry[1:]), zeros), None

        return jax.lax.scan(add, zeros, (weights != 0, numbers, lags))[0]

    return where_needed(tied, term, zeros)


@jax.custom_jvp
def _undefined(value: Array, where: Array) -> Array:
    """0, whose derivative is NaN `where` that is true."""
    return jnp.zeros_like(value)


_undefined.defjvps(lambda dv, zero, _, where: jnp.where(where, jnp.nan, zero) * dv, None)


@jax.custom_jvp
def _first_order_only(value: Array, where: Array) -> Array:
    """`value`, whose second derivative is NaN `where` that is true."""
    return value


_first_order_only.defjvps(lambda dv, value, _, where: dv * (1 + _undefined(value, where)), None)
