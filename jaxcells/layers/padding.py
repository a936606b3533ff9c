"""Padding, for the layers around a sequence layer: finding it, and clearing it ahead of one.

A sequence layer gives its dropped steps a zero cotangent, but the gradient of a layer ahead of it
multiplies that zero by the layer's own input, and 0 × NaN is NaN.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells._jax.values import is_inexact
from jaxcells.core.description import Description
from jaxcells.core.keywords import Context
from jaxcells.core.placement import select
from jaxcells.core.types import PyTree, Shape
from jaxcells.layers.schedule import Traversal, make_schedule


def kept_steps(
    owner: object, axes: Shape, lengths: Any, mask: Any
) -> tuple[Array | None, Array | None]:
    """For `axes` of `(*batch, T)`, the kept steps, and which samples' keywords are valid."""
    traversal = Traversal(axes[:-1], axes[-1], time_major=False, reverse=False, restart_at_t0=False)
    keep, _, _, valid = make_schedule(owner, traversal, lengths, mask, None, None, None)
    return None if keep is None else jnp.moveaxis(keep, 0, -1), valid


def without_padding(x: PyTree, layer: Description, context: Context) -> PyTree:
    """The input of such a layer, with zeros at the steps that it will drop.

    A function or a user's layer on the way might move steps about. Then only NaN and infinities
    are cleared, which cannot change the result for finite data.
    """
    lengths, mask = context.get("lengths"), context.get("mask")
    if "lengths" not in layer.keywords.named or (lengths is None and mask is None):
        return x

    def one(leaf: Array) -> Array:
        floating = hasattr(leaf, "dtype") and is_inexact(leaf)
        return _cleared(leaf, lengths, mask, layer.time_major, layer.stepwise) if floating else leaf

    return jax.tree.map(one, x)


@functools.partial(jax.jit, static_argnums=(3, 4))
def _cleared(x: Array, lengths: Any, mask: Any, time_major: bool, stepwise: bool) -> Array:
    # A shape that does not fit is for the sequence layer to judge: a function may yet reshape x.
    keeps = [] if mask is None else [jnp.asarray(mask, bool)]
    if lengths is not None and (lengths := jnp.asarray(lengths, int)).ndim < x.ndim:
        axis = 0 if time_major else lengths.ndim
        steps = jnp.arange(x.shape[axis]).reshape(-1, *[1] * lengths.ndim)
        keeps.append(jnp.moveaxis(steps < lengths[None], 0, axis))
    for keep in keeps:
        if keep.shape == x.shape[: keep.ndim]:
            zeros = jnp.zeros_like(x)
            x = select(keep, x, zeros if stepwise else select(jnp.isfinite(x), x, zeros))
    return x
