"""Running all steps at once."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells._jax.products import with_narrow_products
from jaxcells._jax.values import is_inexact
from jaxcells.cells.linear import LinearCell
from jaxcells.core.cell import Breaks, computes_as, has_sequence_form, sequence_form
from jaxcells.core.layer import Layer
from jaxcells.core.placement import select, widened
from jaxcells.core.types import DType, State
from jaxcells.layers.chain import Chain
from jaxcells.layers.container import child_context
from jaxcells.layers.mixed_precision import MixedPrecision
from jaxcells.layers.parallel import newton
from jaxcells.layers.parallel.affine_scan import affine_scan
from jaxcells.layers.scan import scan
from jaxcells.layers.steps import Steps, Sweep


def parallel(
    sweep: Sweep, state: State, steps: Steps, reverse: bool, checkpoint: bool
) -> tuple[State, Array]:
    """What `scan` returns."""
    direct = _needs_no_iteration_somewhere(sweep.cell)
    if 0 in sweep.axes(steps) or not (direct or _is_precise(state)):
        return scan(sweep, state, steps, reverse, checkpoint)
    run = _layer_by_layer if direct else _at_once
    ordered = functools.partial(jax.tree.map, lambda leaf: leaf[::-1] if reverse else leaf)
    last, ys = (jax.checkpoint(run) if checkpoint else run)(sweep, state, ordered(steps))
    return last, ordered(ys)


def _layer_by_layer(sweep: Sweep, state: State, steps: Steps) -> tuple[State, Array]:
    """Each layer of a chain takes the whole output of the one before, in the way that suits it."""
    if (chain := _as_chain(sweep.cell)) is None:
        return _at_once(sweep, state, steps)
    last, ys, length = {}, steps.x, jax.tree.leaves(steps.x)[0].shape[0]
    for index, (name, child, params, start) in enumerate(chain._parts(sweep.params, state)):
        initial = None if sweep.initial is None else sweep.initial[name]
        shared = child_context(child, index, dict(sweep.flags) | sweep.context)
        own = jax.vmap(functools.partial(child_context, child, index), axis_size=length)
        last[name], ys = _layer_by_layer(
            Sweep.of(child, params, initial, shared),
            start,
            steps._replace(x=ys, context=own(steps.context)),
        )
    return last, ys


def _at_once(sweep: Sweep, state: State, steps: Steps) -> tuple[State, Array]:
    """By the cell's own form; or first the state before each step, then all the steps together."""
    cell, _ = _unwrapped(sweep.cell)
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
    cell, dtype = _unwrapped(sweep.cell)
    breaks = Breaks(steps.keep, steps.reset, sweep.initial)
    run = functools.partial(sequence_form, cell, sweep.params, state, steps.x, breaks)
    # Under `MixedPrecision` the state is wide already, and the cell promotes the rest to it.
    ys, last = run() if dtype is None else with_narrow_products(run, dtype)
    if steps.keep is not None:
        ys = select(steps.keep, ys, jax.tree.map(jnp.zeros_like, ys))
    return last, ys


def _needs_no_iteration_somewhere(cell: Layer) -> bool:
    """Whether it is, or is a chain that holds, a cell that is linear or has a form of its own."""
    if (chain := _as_chain(cell)) is not None:
        return any(map(_needs_no_iteration_somewhere, chain._children.values()))
    cell, _ = _unwrapped(cell)
    return has_sequence_form(cell) or computes_as(cell, LinearCell)


def _is_precise(state: State) -> bool:
    """An integer has no Jacobian, and 16 bits cannot tell convergence from rounding."""
    leaves = jax.tree.leaves(state)
    return all(is_inexact(leaf) and widened(leaf.dtype) == leaf.dtype for leaf in leaves)


def _unwrapped(cell: Layer) -> tuple[Any, DType | None]:
    """The cell inside any `MixedPrecision`, and the dtype of its products if there is one."""
    dtype = None
    while isinstance(cell, MixedPrecision) and type(cell).__call__ is MixedPrecision.__call__:
        dtype, cell = cell.dtype, cell.layer
    return cell, dtype


def _as_chain(cell: Layer) -> Chain | None:
    """A chain that computes what the cell does, with any `MixedPrecision` moved to its layers."""
    chain, dtype = _unwrapped(cell)
    if not isinstance(chain, Chain) or type(chain).__call__ is not Chain.__call__:
        return None
    if dtype is None:
        return chain
    return Chain(*(MixedPrecision(child, dtype) for child in chain._children.values()))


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
