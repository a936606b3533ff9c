"""Running a stack of layers one after another, each over the whole sequence."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import TypeAlias

import jax
import jax.numpy as jnp

from jaxcells.core.layer import Layer
from jaxcells.core.placement import select
from jaxcells.core.types import PyTree, State
from jaxcells.layers.chain import Chain
from jaxcells.layers.container import child_context
from jaxcells.layers.mixed_precision import MixedPrecision
from jaxcells.layers.residual import Residual
from jaxcells.layers.steps import Steps, Sweep, filler_like

Run: TypeAlias = Callable[[Sweep, State, Steps], tuple[State, PyTree]]


def layers_in(cell: Layer, state: State) -> Iterator[tuple[Layer, State]]:
    """The layers that `layer_by_layer` runs, with their states."""
    opened = _opened(cell)
    if is_plain(opened, Residual):
        yield from layers_in(opened.layer, state)
    elif is_plain(opened, Chain):
        for name, child in opened._children.items():
            yield from layers_in(child, None if state is None else state[name])
    else:
        yield cell, state


def layer_by_layer(run: Run, sweep: Sweep, state: State, steps: Steps) -> tuple[State, PyTree]:
    """What `scan` returns, with `run` for each layer inside any `Chain` and `Residual`."""
    cell = _opened(sweep.cell)
    if is_plain(cell, Residual):
        last, ys = layer_by_layer(run, dataclasses.replace(sweep, cell=cell.layer), state, steps)
        return last, steps.kept(jax.vmap(cell._added)(steps.x, ys))
    if not is_plain(cell, Chain):
        return run(sweep, state, steps)
    last, xs, length = {}, steps.x, jax.tree.leaves(steps.x)[0].shape[0]
    idle = jax.tree.map(lambda x: filler_like(cell, x[0]), xs)
    parts = cell._parts(sweep.params, state)
    for index, (name, child, params, start) in enumerate(parts):
        initial = None if sweep.initial is None else sweep.initial[name]
        shared = child_context(child, index, dict(sweep.flags) | sweep.context)
        keys = jax.vmap(functools.partial(child_context, child, index), axis_size=length)
        own, context = Sweep.of(child, params, initial, shared), keys(steps.context)
        last[name], ys = layer_by_layer(run, own, start, steps._replace(x=xs, context=context))
        xs = ys
        if steps.keep is not None and index + 1 < len(parts):
            # At a dropped step the next layer gets a real output, as it does in a scan of them
            # all. Of zeros it might make NaN, and that would reach the gradient of the params.
            step = Steps(idle, None, None, jax.tree.map(lambda leaf: leaf[0], context))
            idle = own.step(*jax.lax.stop_gradient((last[name], step)))[1]
            idle = jax.lax.stop_gradient(idle)
            xs = select(steps.keep, ys, jax.tree.map(jnp.full_like, ys, idle))
    return last, ys


def unwrapped(cell: Layer) -> tuple[PyTree, PyTree]:
    """The cell inside any `MixedPrecision`, and the dtype of its products if there is one."""
    dtype = None
    while is_plain(cell, MixedPrecision):
        dtype, cell = cell.dtype, cell.layer  # type: ignore[attr-defined]
    return cell, dtype


def _opened(cell: Layer) -> PyTree:
    """A layer that computes what `cell` does, with any `MixedPrecision` moved to its parts."""
    inner, dtype = unwrapped(cell)
    if dtype is not None and is_plain(inner, Residual):
        return Residual(MixedPrecision(inner.layer, dtype))
    if dtype is not None and is_plain(inner, Chain):
        return Chain(**{name: MixedPrecision(c, dtype) for name, c in inner._children.items()})
    return cell


def is_plain(cell: Layer, kind: type[Layer]) -> bool:
    """Whether it is one, and still computes what that class does."""
    return isinstance(cell, kind) and type(cell).__call__ is kind.__call__
