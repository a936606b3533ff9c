"""The affine layer."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells.core.checks import check_callable, check_count, check_flag
from jaxcells.core.initializers import check_initializers, draw_gates
from jaxcells.core.types import Activation, DType, Initializer, Params
from jaxcells.layers.stateless import Stateless


@dataclasses.dataclass(frozen=True, repr=False)
class Dense(Stateless):
    """y = activation(weight @ x + bias), along the last axis.

    The params are `weight (output_size, input_size)` and `bias (output_size,)`.

    Args:
        input_size: The number of input features.
        output_size: The number of output features.
        activation: Applied to the result, if given.
        use_bias: Whether there is a bias.
        init_weight: An initialiser from `jax.nn.initializers`. Default: uniform on ±1/√input_size.
        init_bias: The same for the bias.

    Example:
        >>> layer = jc.Dense(2, 2, activation=jax.nn.relu)
        >>> params = {"weight": jnp.array([[1.0, 2.0], [-3.0, 0.0]]), "bias": jnp.ones(2)}
        >>> y, state = layer(params, None, jnp.ones(2))
        >>> print(y, state)
        [4. 0.] None
    """

    input_size: int
    output_size: int
    _: dataclasses.KW_ONLY
    activation: Activation | None = None
    use_bias: bool = True
    init_weight: Initializer | None = None
    init_bias: Initializer | None = None

    def __post_init__(self) -> None:
        check_count(self, input_size=self.input_size, output_size=self.output_size)
        check_flag(self, use_bias=self.use_bias)
        check_initializers(self, "init_weight", self.init_weight, 1)
        check_initializers(self, "init_bias", self.init_bias, 1)
        if self.activation is not None:
            check_callable(self, activation=self.activation)

    def init(self, key: Array, dtype: DType = jnp.float32) -> Params:
        """Draw the params."""
        keys, rows, fan = jax.random.split(key), self.output_size, self.input_size
        params = {"weight": draw_gates(keys[0], self.init_weight, 1, (rows, fan), dtype, fan)}
        if self.use_bias:
            params["bias"] = draw_gates(keys[1], self.init_bias, 1, (rows,), dtype, fan)
        return params

    def _apply(self, params: Params, x: Array) -> Array:
        y = x @ params["weight"].T
        if self.use_bias:
            y += jax.lax.broadcast_to_rank(params["bias"], y.ndim)
        return y if self.activation is None else self.activation(y)
