"""Keeping a step across a kink short, as a second derivative needs.

The term in `saltation` is exact only as the step shrinks. At a kink the probe's equation jumps, and
an implicit method notices. An explicit one's estimate sees as little as 1% of that jump.
"""

import dataclasses

import jax.numpy as jnp
from jax import Array, lax

from jaxcells._jax.switches import KINKS
from jaxcells._jax.unvmap import where_needed
from jaxcells.ode.equation import Equation
from jaxcells.ode.events.crossings import Place, Switched, differ, on_chord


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
