"""Watching the conditions of events: cutting a step short where one fires, and going on after."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcells._jax.unvmap import borrowed, where_needed
from jaxcells.ode import dense
from jaxcells.ode.control.shift import tangent_of
from jaxcells.ode.equation import Equation
from jaxcells.ode.events import locate
from jaxcells.ode.events.conditions import Table
from jaxcells.ode.events.crossings import Switched
from jaxcells.ode.events.locate import Firing, Search, Watch
from jaxcells.ode.events.samples import THETAS, TIE, Samples
from jaxcells.ode.indexing import count_below, count_up_to
from jaxcells.ode.problem import Problem
from jaxcells.ode.step import Taken

_ROUNDINGS = 16  # that a condition may be off by, in each of its terms
_GOLDEN = 0.618  # The multiples of the golden ratio spread evenly modulo 1.


class _Curve(NamedTuple):
    """A step's polynomial."""

    start: Array
    size: Array
    y: Array
    increment: Array
    coefficients: Array

    def at(self, theta: Array) -> tuple[Array, Array]:
        """The elapsed time and the state at a fraction of the step."""
        y = dense.polynomial(self.y, self.increment, list(self.coefficients), theta)
        return self.start + theta * self.size, y


def table_of(equation: Equation) -> Table:
    """What is known of each entry of `equation.conditions`."""
    count, rows = len(equation.effects), []
    for k, effect in enumerate(equation.effects):
        # Of events at one time, a terminal one comes last.
        turn, own = k + count * bool(effect.terminal), math.prod(effect.shape)
        from_zero = bool(effect.change and effect.direction)
        rows += [(k, effect.direction, turn, False, from_zero)] * min(own, effect.watched)
        rows += [(k, 0, turn, True, False)] * (effect.watched - own)
    event, direction, turns, is_switch, leaves = np.array(rows, np.int32).T
    return Table(event, direction, turns, is_switch > 0, leaves > 0)


def first_watch(equation: Equation, zero: Array) -> Watch:
    """The watch at the start of a solve."""
    zeros = jnp.zeros_like(zero, shape=sum(effect.watched for effect in equation.effects))
    return Watch(*[zeros] * len(Watch._fields))._replace(disturbed=zeros + 1)


def conditions_at(equation: Equation, problem: Problem, elapsed: Array, y: Array) -> Array:
    """`equation.conditions` at an elapsed time."""
    return equation.conditions(problem.constants, problem.time(elapsed), y)


def cut(equation: Equation, problem: Problem, taken: Taken, firing: Firing | None) -> Taken:
    """The step up to its first event. A replay gives the `firing` that was recorded."""
    before, after, step = taken.before, taken.after, taken.step
    size = after.elapsed - before.elapsed
    curve = _Curve(before.elapsed, size, before.y, step.increment, step.dense)
    recorded = firing and firing.elapsed
    if firing is None:
        assert before.watch is not None
        found = _search(equation, *jax.lax.stop_gradient((problem, curve, before.watch)))
        firing, taken = found.firing, taken._replace(search=found)
        after = after._replace(watch=found.watch)
    fires = firing.which >= 0

    def at_root() -> tuple[Array, Array]:
        own, theta, offset = borrowed(fires, (curve, firing.theta, firing.offset))
        correction = _slope_correction(equation, problem, own, theta)
        weights = jnp.where(fires, firing.weights, 0)

        def place(other: Array) -> tuple[Array, Array]:
            elapsed, y = own.at(other)
            return elapsed, y + (other - theta) * correction

        def residual(other: Array) -> Array:
            values = conditions_at(equation, problem, *place(other + offset))
            total = (weights * jnp.where(weights != 0, values, 0)).sum()
            return jnp.where((weights != 0).any(), total, other - theta)

        def divided(linear: Callable[[Array], Array], b: Array) -> Array:
            return b / linear(jnp.ones_like(b))

        return place(jax.lax.custom_root(residual, theta, lambda _, root: root, divided))

    elapsed, y = where_needed(fires, at_root, (after.elapsed, after.y))
    # The time decides which saves a step serves, so a replay must get the very same.
    reached = jnp.clip(elapsed, before.elapsed, after.elapsed)
    reached = jax.lax.stop_gradient(reached if recorded is None else recorded)
    elapsed = jnp.where(fires, reached + tangent_of(elapsed), elapsed)
    return taken._replace(
        after=after._replace(elapsed=elapsed, y=y), firing=firing._replace(elapsed=reached)
    )


def _search(equation: Equation, problem: Problem, curve: _Curve, watch: Watch) -> Search:
    def conditions(elapsed: Array, y: Array) -> Array:
        return conditions_at(equation, problem, elapsed, y)

    dtype, end = curve.y.dtype, curve.start + curve.size
    eps, time = jnp.finfo(dtype).eps, jnp.maximum(jnp.abs(problem.time(end)), end)

    def at_stop(theta: Array) -> Array:
        if problem.stops is None:
            return jnp.bool_(False)
        there, near, stops = curve.at(theta)[0], TIE * eps * time, problem.stops.elapsed
        return count_up_to(stops, there + near) > count_below(stops, there - near)

    # Four more samples, at two θ, are differentiated in other directions. The first two tell how
    # much rounding t and y changes the conditions, and the last two how much the error of y does.
    count = len(THETAS)
    thetas = jnp.asarray(np.append(THETAS, [0, 0.55, 0, 0.55]), dtype)
    places, (of_t, of_y) = jax.jvp(jax.vmap(curve.at), (thetas,), (jnp.ones_like(thetas),))
    uneven, y = _uneven(curve.y)[None], places[1][count : count + 2]
    of_t = jnp.concatenate([of_t[:count], time * np.array([1, 1, 0, 0], dtype)])
    errors = uneven * jnp.abs(y), uneven * jax.vmap(problem.tolerance)(y)
    of_y = jnp.concatenate([of_y[:count], *errors])
    values, slopes = jax.jvp(jax.vmap(conditions), places, (of_t, of_y))
    slopes = jnp.where(jnp.isfinite(slopes), slopes, 0)
    terms, tolerance = jnp.abs(slopes[count:]).reshape(2, 2, -1).max(1)
    rounding = _ROUNDINGS * eps * terms
    tie = jnp.fmin(TIE * eps * curve.start / curve.size, 1)
    samples = Samples(
        values[:count], slopes[:count], rounding, tolerance + 8 * rounding, curve.size, tie
    )
    return locate.search(
        lambda theta: conditions(*curve.at(theta)), at_stop, samples, table_of(equation), watch
    )


def _uneven(y: Array) -> Array:
    """Weights near 1, under which the terms of a difference such as y[0] - y[1] do not cancel."""
    return 1 + jnp.arange(1, len(y) + 1, dtype=y.dtype) * _GOLDEN % 1


def _slope_correction(equation: Equation, problem: Problem, curve: _Curve, theta: Array) -> Array:
    """What to add to the polynomial's slope, which is a blend if f jumps within the step."""
    start, size, y, increment, _ = curve = jax.lax.stop_gradient(curve)
    if not equation.has_switches:
        return jnp.zeros_like(y)
    switched = Switched(equation, problem).frozen()
    modes = switched.read(switched.place(start, y)).modes
    flips = (switched.read((problem.time(start + size), y + increment)).modes != modes).any()
    (elapsed, y), (_, slope) = jax.jvp(curve.at, (theta,), (1 + 0 * theta,))
    rate = switched.flow((problem.time(elapsed), y), modes)[0]
    return jax.lax.stop_gradient(jnp.where(flips, problem.direction * size * rate - slope, 0))


def after_effect(
    equation: Equation,
    search: Search,
    happened: Array,
    changed: Array,
    problem: Problem,
    elapsed: Array,
    without: Array | None,
    y: Array,
) -> Watch:
    """The watch after an effect, if one has `happened`, which may have `changed` the state to `y`.

    What the effect carries across zero does not fire, and what it carries away has left its zero.
    `without` is what a DAE's restart would have given with no effect.
    """
    conditions = functools.partial(conditions_at, equation, problem)
    # A steep condition is far more sensitive to rounding here than anywhere else in the step.
    new, terms = jax.jvp(conditions, (elapsed, y), (elapsed, _uneven(y) * jnp.abs(y)))
    here = _ROUNDINGS * jnp.finfo(y.dtype).eps * jnp.where(jnp.isfinite(terms), jnp.abs(terms), 0)
    watch, rounding = search.watch, jnp.maximum(search.rounding, here)
    old = watch.value if without is None else conditions(elapsed, without)
    leapt, table = watch.leapt > 0, table_of(equation)
    near = jnp.abs(new - old) <= jnp.where(leapt, 0, 4 * jnp.abs(old)) + rounding
    # A condition that has jumped is still at that place if the switches that made it jump are.
    for event in np.unique(table.event[table.is_switch]):
        own = table.event == event
        causes = own & table.is_switch & (watch.crossed > 0)
        near = jnp.where(own & leapt & causes.any(), (near | ~causes).all(), near)
    # The restart may itself cross a zero, which the next step must still notice.
    unseen = (watch.crossed == 0) & (watch.side == 0) & (jnp.sign(new) == jnp.sign(old))
    # A ball that rests on the floor fires as it starts to sink, and its effect changes nothing.
    # That counts as being stopped dead, so the solve fails where the ball would fall through.
    rests = search.firing.fired & table.fires_from_zero & (search.firing.theta == 0) & ~changed
    rests &= (watch.speed == 0) & ~leapt
    return watch._replace(
        turned=jnp.where(rests, 1, watch.turned),
        value=jnp.where(happened & ~unseen, new, watch.value),
        side=jnp.where(changed & ~near, 0, jnp.where(rests, -watch.side, watch.side)),
        disturbed=jnp.where(changed, 1, watch.disturbed),
    )
