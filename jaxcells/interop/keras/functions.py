"""The functions in converted layers. Pickles name them and this module, and load without Keras."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells.core.types import Activation


def gelu(x: Array) -> Array:
    """The exact one, where JAX's default is an approximation."""
    return jax.nn.gelu(x, approximate=False)


def leaky_relu(x: Array) -> Array:
    """With the slope 0.2, where JAX's default is 0.01."""
    return jax.nn.leaky_relu(x, 0.2)


def hard_shrink(x: Array) -> Array:
    """Zero within ±1/2."""
    return jnp.where(abs(x) > 0.5, x, 0)


def soft_shrink(x: Array) -> Array:
    """Moved towards zero by up to 1/2."""
    return jnp.where(abs(x) > 0.5, x - jnp.sign(x) / 2, 0)


def tanh_shrink(x: Array) -> Array:
    """What tanh takes away."""
    return x - jnp.tanh(x)


_AS_IN_JAX = (
    "celu elu glu hard_sigmoid hard_silu hard_tanh log_sigmoid log_softmax mish relu relu6 selu "
    "sigmoid silu softmax softplus sparse_plus sparse_sigmoid squareplus tanh"
)

# By their names in `keras.activations`.
ACTIVATIONS: dict[str, Activation] = {
    **{name: getattr(jax.nn, name) for name in _AS_IN_JAX.split()},
    **{own.__name__: own for own in (gelu, leaky_relu, hard_shrink, soft_shrink, tanh_shrink)},
    "exponential": jnp.exp,
    "linear": jax.nn.identity,
    "softsign": jax.nn.soft_sign,
}


@dataclasses.dataclass(frozen=True)
class Flip:
    """Reverse one axis."""

    axis: int

    def __call__(self, x: Array) -> Array:
        return jnp.flip(x, self.axis)


@dataclasses.dataclass(frozen=True)
class Directions:
    """Part a concatenation into the forward output, of `units`, and the backward one."""

    units: int

    def __call__(self, x: Array) -> tuple[Array, Array]:
        return x[..., : self.units], x[..., self.units :]


def product_of_directions(x: Array) -> Array:
    """The forward half of a concatenation times the backward half."""
    return jnp.multiply(*jnp.split(x, 2, -1))
