"""What the cells need to know about activation functions."""

import jax
import jax.numpy as jnp

from jaxcells.core.types import Activation

_ELEMENTWISE = (jnp.tanh, jax.nn.tanh, jax.nn.relu, jax.nn.sigmoid, jax.nn.softplus, jax.nn.silu)


def is_elementwise(activation: Activation) -> bool:
    """Whether the function is known to treat each unit alone. A softmax, for one, does not."""
    return any(activation is known for known in _ELEMENTWISE)
