"""Clearing the padding for the layers that come before a sequence layer.

A sequence layer gives its dropped steps a zero cotangent, but the gradient of a layer ahead of it
multiplies that zero by the layer's own input, and 0 × NaN is NaN.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells._jax.values import is_inexact
from jaxcells.core.layer import Layer
from jaxcells.core.placement import select
from jaxcells.layers.stateless import Stateless


def without_padding(x: Array, layers: Sequence[Layer], lengths: Any, mask: Any) -> Array:
    """The input of `layers`, with zeros at the steps that the first sequence layer will drop.

    A function or a user's layer on the way might move steps about. Then only NaN and infinities
    are cleared, which cannot change the result for finite data.
    """
    first = next((i for i, layer in enumerate(layers) if "lengths" in layer._keywords()), 0)
    if first == 0 or (lengths is None and mask is None):
        return x
    stepwise = all(map(_is_stepwise, layers[:first]))
    time_major = bool(getattr(layers[first], "time_major", False))

    def one(leaf: Array) -> Array:
        floating = hasattr(leaf, "dtype") and is_inexact(leaf)
        return _cleared(leaf, lengths, mask, time_major, stepwise) if floating else leaf

    return jax.tree.map(one, x)


def _is_stepwise(layer: Layer) -> bool:
    """Whether it reads one axis at most, which cannot be that of time."""
    parts = layer._input_spec().parts if isinstance(layer, Stateless) else None
    return parts is not None and all(len(part.shape) <= 1 for part in parts)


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
