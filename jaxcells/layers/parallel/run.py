"""Running all steps at once."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells._jax.values import is_inexact
from jaxcells.cells.linear import LinearCell
from jaxcells.core.cell import computes_as
from jaxcells.core.placement import widened
from jaxcells.core.types import State
from jaxcells.layers.parallel import newton
from jaxcells.layers.parallel.affine_scan import affine_scan
from jaxcells.layers.scan import scan
from jaxcells.layers.steps import Steps, Sweep


def parallel(
    sweep: Sweep, state: State, steps: Steps, reverse: bool, checkpoint: bool
) -> tuple[State, Array]:
    """What `scan` returns: first the state before each step, then all the steps together."""
    leaves = jax.tree.leaves(state)
    linear = computes_as(sweep.cell, LinearCell)
    # An integer has no Jacobian, and 16 bits cannot tell convergence from rounding.
    precise = all(is_inexact(leaf) and widened(leaf.dtype) == leaf.dtype for leaf in leaves)
    if 0 in sweep.axes(steps) or not (linear or precise):
        return scan(sweep, state, steps, reverse, checkpoint)

    def run(sweep: Sweep, state: State, steps: Steps) -> tuple[State, Array]:
        states_before = _linear_states_before if linear else newton.states_before
        before = states_before(sweep, state, steps) if leaves else state
        after, ys = jax.vmap(sweep.step)(before, steps)
        return jax.tree.map(lambda leaf: leaf[-1], after), ys

    ordered = functools.partial(jax.tree.map, lambda leaf: leaf[::-1] if reverse else leaf)
    last, ys = (jax.checkpoint(run) if checkpoint else run)(sweep, state, ordered(steps))
    return last, ordered(ys)


def _linear_states_before(sweep: Sweep, state: Array, steps: Steps) -> Array:
    """A step, with its mask and its reset, is a·h + b: b is its value at 0, and a its slope."""

    def coefficients(step: Steps) -> tuple[Array, Array]:
        b, a = jax.jvp(
            lambda h: sweep.step(h, step)[0], (jnp.zeros_like(state),), (jnp.ones_like(state),)
        )
        return a.astype(dtype), b.astype(dtype)

    dtype = widened(state.dtype)
    a, b = jax.vmap(coefficients)(jax.tree.map(lambda leaf: leaf[:-1], steps))
    first = state[None].astype(dtype)
    cut = None if steps.reset is None else jnp.concatenate([steps.reset[:1], steps.reset[:-1]])
    a, b = jnp.concatenate([jnp.zeros_like(first), a]), jnp.concatenate([first, b])
    return affine_scan(a, b, cut).astype(state.dtype)
