"""Normalising the last axis."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells.cells.normalisation import EPSILON, normalised, rms_normalised
from jaxcells.core.checks import check_count, check_number
from jaxcells.core.placement import widened
from jaxcells.core.types import DType, Params
from jaxcells.layers.stateless import Stateless


@dataclasses.dataclass(frozen=True, repr=False)
class _Norm(Stateless):
    """The options of a normalisation."""

    size: int
    _: dataclasses.KW_ONLY
    epsilon: float = EPSILON

    def __post_init__(self) -> None:
        check_count(self, size=self.size)
        check_number(self, epsilon=self.epsilon)

    @property
    def input_size(self) -> int:
        """The number of features."""
        return self.size


@dataclasses.dataclass(frozen=True, repr=False)
class LayerNorm(_Norm):
    """y = scale * (x − mean) / √(variance + epsilon) + bias, along the last axis.

    The params are `scale (size,)`, which starts at 1, and `bias (size,)`, which starts at 0. The
    arithmetic is in float32 or wider.

    Args:
        size: The number of features.
        epsilon: Added to the variance.

    Example:
        >>> layer = jc.LayerNorm(2)
        >>> params, _ = jc.setup(jax.random.key(0), layer)
        >>> print(layer(params, None, jnp.array([[1.0, 3.0], [500.0, 100.0]]))[0])
        [[-1.  1.]
         [ 1. -1.]]
    """

    def init(self, key: Array, dtype: DType = jnp.float32) -> Params:
        """Make the params."""
        return {"scale": jnp.ones(self.size, dtype), "bias": jnp.zeros(self.size, dtype)}

    def _apply(self, params: Params, x: Array) -> Array:
        y = normalised(x.astype(widened(x.dtype)), params["scale"], float(self.epsilon))
        bias = jax.lax.broadcast_to_rank(params["bias"].astype(y.dtype), x.ndim)
        return (y + bias).astype(x.dtype)


@dataclasses.dataclass(frozen=True, repr=False)
class RMSNorm(_Norm):
    """y = scale * x / √(mean(x²) + epsilon), along the last axis (Zhang and Sennrich 2019).

    The one param is `scale (size,)`, which starts at 1. The arithmetic is in float32 or wider.

    Args:
        size: The number of features.
        epsilon: Added to the mean square.

    Example:
        >>> layer = jc.RMSNorm(2)
        >>> params, _ = jc.setup(jax.random.key(0), layer)
        >>> print(layer(params, None, jnp.array([100.0, -700.0]))[0])
        [ 0.2 -1.4]
    """

    def init(self, key: Array, dtype: DType = jnp.float32) -> Params:
        """Make the params."""
        return {"scale": jnp.ones(self.size, dtype)}

    def _apply(self, params: Params, x: Array) -> Array:
        return rms_normalised(x, params["scale"], float(self.epsilon))
