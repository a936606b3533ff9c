"""Layer normalisation, for the layer of that name and for the cells that have it inside."""

import jax
from jax import Array

from jaxcells.core.placement import widened

EPSILON = 1e-5


def normalised(x: Array, scale: Array, epsilon: float = EPSILON) -> Array:
    """scale * (x − mean) / √(variance + epsilon) along the last axis, in float32 or wider."""
    dtype, size = widened(x.dtype), x.shape[-1]
    wide, scale = x.astype(dtype), jax.lax.broadcast_to_rank(scale.astype(dtype), x.ndim)
    centred = wide - wide.sum(-1, keepdims=True) / size
    variance = (centred * centred.conj()).sum(-1, keepdims=True) / size
    return (scale * centred * jax.lax.rsqrt(variance + epsilon)).astype(x.dtype)
