"""Running all steps at once."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells._jax.products import with_narrow_products
from jaxcells._jax.values import is_inexact
from jaxcells.cells.linear import LinearCell
from jaxcells.core.cell import Breaks, computes_as, has_sequence_form, sequence_form
from jaxcells.core.layer import Layer
from jaxcells.core.placement import filled_unless, widened
from jaxcells.core.types import State
from jaxcells.layers.parallel import newton
from jaxcells.layers.parallel.affine_scan import affine_scan
from jaxcells.layers.scan import scan
from jaxcells.layers.series import layer_by_layer, layers_in, unwrapped
from jaxcells.layers.steps import Steps, Sweep


def parallel(
    sweep: Sweep, state: State, steps: Steps, reverse: bool, checkpoint: bool
) -> tuple[State, Array]:
    """What `scan` returns."""
    direct = any(_needs_no_iteration(cell) for cell, _ in layers_in(sweep.cell, None))
    if 0 in sweep.axes(steps) or not (direct or _is_precise(state)):
        return scan(sweep, state, steps, reverse, checkpoint)
    run = functools.partial(layer_by_layer, _at_once) if direct else _at_once
    ordered = functools.partial(jax.tree.map, lambda leaf: leaf[::-1] if reverse else leaf)
    last, ys = (jax.checkpoint(run) if checkpoint else run)(sweep, state, ordered(steps))
    return last, ordered(ys)


def _at_once(sweep: Sweep, state: State, steps: Steps) -> tuple[State, Array]:
    """By the cell's own form; or first the state before each step, then all the steps together."""
    cell, _ = unwrapped(sweep.cell)
    if has_sequence_form(cell):
        return _by_sequence_form(sweep, state, steps)
    if not jax.tree.leaves(state):
        before = state
    elif computes_as(cell, LinearCell):
        before = _linear_states_before(sweep, state, steps)
    elif _is_precise(state):
        before = newton.states_before(sweep, state, steps)
    else:
        return scan(sweep, state, steps, reverse=False, checkpoint=False)
    after, ys = jax.vmap(sweep.step)(before, steps)
    return jax.tree.map(lambda leaf: leaf[-1], after), ys


def _by_sequence_form(sweep: Sweep, state: State, steps: Steps) -> tuple[State, Array]:
    cell, dtype = unwrapped(sweep.cell)
    breaks = Breaks(steps.keep, steps.reset, sweep.initial)
    run = functools.partial(sequence_form, cell, sweep.params, state, steps.x, breaks)
    # Under `MixedPrecision` the state is wide already, and the cell promotes the rest to it.
    ys, last = run() if dtype is None else with_narrow_products(run, dtype)
    return last, steps.kept(ys)


def _needs_no_iteration(cell: Layer) -> bool:
    """Whether it is linear or has a form of its own."""
    cell, _ = unwrapped(cell)
    return has_sequence_form(cell) or computes_as(cell, LinearCell)


def _is_precise(state: State) -> bool:
    """An integer has no Jacobian, and 16 bits cannot tell convergence from rounding."""
    leaves = jax.tree.leaves(state)
    return all(is_inexact(leaf) and widened(leaf.dtype) == leaf.dtype for leaf in leaves)


def _linear_states_before(sweep: Sweep, state: State, steps: Steps) -> State:
    """A step, with its mask and its reset, is a·h + b: b is its value at 0, and a its slope."""
    zeros, ones = (jax.tree.map(fill, state) for fill in (jnp.zeros_like, jnp.ones_like))
    cut = None if steps.reset is None else jnp.concatenate([steps.reset[:1], steps.reset[:-1]])

    def value_and_slope(step: Steps) -> tuple[State, State]:
        return jax.jvp(lambda h: sweep.step(h, step)[0], (zeros,), (ones,))

    def scanned(h: Array, b: Array, a: Array) -> Array:
        # A refused step is NaN by its b alone. In a, times a cotangent of 0, NaN would spoil the
        # gradient of the other samples.
        a = filled_unless(b == b, a, 1)
        first, a, b = (part.astype(widened(h.dtype)) for part in (h[None], a, b))
        a, b = jnp.concatenate([jnp.zeros_like(first), a]), jnp.concatenate([first, b])
        return affine_scan(a, b, cut).astype(h.dtype)

    earlier = jax.tree.map(lambda leaf: leaf[:-1], steps)
    return jax.tree.map(scanned, state, *jax.vmap(value_and_slope)(earlier))
