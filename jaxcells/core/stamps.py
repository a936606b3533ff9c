"""Whether time stamps have the digits for the gaps between them."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells.core.types import DType

# The fewest spacings in a gap. With fewer, rounding changes one gap by over 1%, or the usual gap
# by over 10%. Asking for more would refuse stamps that serve well, such as minutes over a year.
_IN_EACH_GAP, _IN_THE_MEAN_GAP = 100, 10


def spacing(stamps: Array, dtype: DType) -> Array:
    """The distance between the numbers of `dtype` at these floats; 0 if `dtype` is an integer."""
    eps = float(jnp.finfo(dtype).eps) if jnp.issubdtype(dtype, jnp.floating) else 0.0
    stamps = jax.lax.stop_gradient(stamps)
    return jnp.spacing(jnp.abs(stamps)) * (eps / float(jnp.finfo(stamps.dtype).eps))


def too_coarse(gaps: Array, spacings: Array, whole: Array, counted: Array) -> Array:
    """Whether rounding may have spoilt the `counted` gaps, which lie along the first axis.

    Each has the larger `spacing` of its two stamps, and is `whole` if both are whole numbers. Those
    are taken as exact while the spacing is 1 or less. Other stamps may lie close, or tie, as long
    as the mean gap is wide.
    """
    gaps, spacings = jnp.where(counted, jnp.abs(gaps), 0), jnp.where(counted, spacings, 0)
    merged = ((spacings > 1) & (gaps < _IN_EACH_GAP * spacings)).any(0)
    mean = gaps.sum(0) / jnp.maximum(counted.sum(0), 1).astype(gaps.dtype)
    narrow = (mean > 0) & (mean < _IN_THE_MEAN_GAP * spacings.max(0, initial=0))
    return merged | (narrow & (counted & ~whole).any(0))
