"""Normalisation, for `LayerNorm` and `RMSNorm` and for the cells that have one inside."""

import jax
from jax import Array

from jaxcells.core.placement import widened

EPSILON = 1e-5


def normalised(x: Array, scale: Array, epsilon: float = EPSILON) -> Array:
    """scale * (x − mean) / √(variance + epsilon) along the last axis, in float32 or wider."""
    wide = x.astype(widened(x.dtype))
    centred = wide - wide.sum(-1, keepdims=True) / x.shape[-1]
    return rms_normalised(centred, scale, epsilon).astype(x.dtype)


def rms_normalised(x: Array, scale: Array, epsilon: float) -> Array:
    """scale * x / √(mean(|x|²) + epsilon) along the last axis, in float32 or wider."""
    dtype = widened(x.dtype)
    wide, scale = x.astype(dtype), jax.lax.broadcast_to_rank(scale.astype(dtype), x.ndim)
    mean_square = (wide * wide.conj()).sum(-1, keepdims=True) / x.shape[-1]
    return (scale * wide * jax.lax.rsqrt(mean_square + epsilon)).astype(x.dtype)
