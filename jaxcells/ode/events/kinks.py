"""Keeping a step across a kink short, as a second derivative needs.

The term in `saltation` is exact only as the step shrinks. At a kink the probe's equation jumps, and
an implicit method notices. An explicit one's estimate sees as little as 1% of that jump.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcells._jax.switches import KINKS
from jaxcells._jax.unvmap import where_needed
from jaxcells.ode.equation import Equation
from jaxcells.ode.events.crossings import Place, Switched, differ, on_chord, stacked
from jaxcells.ode.step import Taken
from jaxcells.ode.system import clipped


def without_kinks(equation: Equation) -> Equation:
    """The equation whose only switches are its jumps."""
    return dataclasses.replace(equation, moving=equation.moving - {KINKS})


def jump_of_slope(switched: Switched, ends: Place) -> Array:
    """f⁺ − f⁻ in the middle of a step. Its tangent is the jump in the probe's equation."""
    frozen = switched.frozen()
    modes = lax.map(lambda place: frozen.read(place).modes, lax.stop_gradient(ends))
    middle = on_chord(ends, jnp.full_like(ends[0][0], 0.5))

    def jump() -> Array:
        before, after = lax.map(lambda forced: switched.read(middle, forced).value, modes)
        return jnp.where(jnp.isfinite(after - before), after - before, 0)

    return where_needed(differ(*modes).any(), jump, jnp.zeros_like(middle[1]))


def uncut(switched: Switched, taken: Taken) -> Place:
    """The ends of the step as the method took it: past any event, and on this side of a stop."""
    before, problem = taken.before, switched.problem
    t, window = problem.time(taken.end), problem.window(before.elapsed)
    if window is not None:
        t = clipped(t, *window)
    return stacked(switched.place(before.elapsed, before.y), (t, before.y + taken.step.increment))


def meets_an_event(switched: Switched, taken: Taken) -> Array:
    """Whether a step that blends two modes has an end that moves with an event.

    That is so if an event cuts it short, or if an effect has left the state right on a switch.
    """
    frozen, ends = switched.frozen(), lax.stop_gradient(uncut(switched, taken))

    def with_next(pair: Array) -> Array:
        finfo = jnp.finfo(pair.dtype)
        nudge = jnp.sign(pair[1] - pair[0]) * (4 * finfo.eps * jnp.abs(pair[0]) + finfo.tiny**0.5)
        return jnp.concatenate([pair, (pair[0] + nudge)[None]])

    start, end, next_ = lax.map(lambda at: frozen.read(at).modes, jax.tree.map(with_next, ends))
    # With `switches_after_breaks`, both ends of the step after an effect move together.
    on_it = differ(start, next_) & (not switched.equation.switches_after_breaks)
    return (differ(start, end) & (on_it | (taken.after.elapsed != taken.end))).any()
