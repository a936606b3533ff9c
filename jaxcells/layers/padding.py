"""Clearing the padding for the layers that come before a sequence layer.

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
from jaxcells.core.types import PyTree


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
