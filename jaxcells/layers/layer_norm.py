"""Layer normalisation."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells.cells.normalisation import EPSILON, normalised
from jaxcells.core.checks import check_count, check_number
from jaxcells.core.placement import widened
from jaxcells.core.types import DType, Params
from jaxcells.layers.stateless import Stateless


@dataclasses.dataclass(frozen=True, repr=False)
class LayerNorm(Stateless):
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

    def init(self, key: Array, dtype: DType = jnp.float32) -> Params:
        """Make the params."""
        return {"scale": jnp.ones(self.size, dtype), "bias": jnp.zeros(self.size, dtype)}

    def _apply(self, params: Params, x: Array) -> Array:
        y = normalised(x.astype(widened(x.dtype)), params["scale"], float(self.epsilon))
        bias = jax.lax.broadcast_to_rank(params["bias"].astype(y.dtype), x.ndim)
        return (y + bias).astype(x.dtype)
