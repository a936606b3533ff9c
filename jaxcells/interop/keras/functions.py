"""Parts of converted layers. Pickles name them and this module, and load without Keras."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells._jax.meshes import with_auto_axes
from jaxcells.core.calling import compiled
from jaxcells.core.description import Description
from jaxcells.core.layer import Layer
from jaxcells.core.mapping import over_axes
from jaxcells.core.types import Activation, DType, Params, State
from jaxcells.layers.padding import kept_steps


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
class Flip(Layer):
    """Reverse the kept steps among themselves, so that `lengths` and `mask` still describe them."""

    axis: int

    def init(self, key: Array, dtype: DType = jnp.float32) -> Params:
        """There are no params."""
        return {}

    def __call__(  # type: ignore[override]
        self,
        params: Params,
        state: State,
        x: Array,
        *,
        lengths: Any = None,
        mask: Any = None,
        resets: Any = None,
        times: Any = None,
    ) -> tuple[Array, None]:
        if resets is not None or times is not None:
            raise ValueError(
                f"from_keras: got {'times' if resets is None else 'resets'} for a layer with "
                "go_backwards, whose outputs are in another order than those. Expected none; "
                "Recurrence(cell, reverse=True) takes them, and keeps the order."
            )
        keep, _ = kept_steps(self, x.shape[: self.axis % x.ndim + 1], lengths, mask)
        return jnp.flip(x, self.axis) if keep is None else self._among_kept(x, keep), None

    @compiled
    def _among_kept(self, x: Array, keep: Array) -> Array:
        def one(x: Array, keep: Array) -> Array:
            later = keep.sum() - jnp.cumsum(keep)
            return x[jnp.where(keep, jnp.argsort(~keep)[later], jnp.arange(keep.shape[0]))]

        each = over_axes(one, keep.ndim - 1)
        return with_auto_axes(each, x, keep, leading=(x, keep.ndim - 1))

    def _described(self, inner: list[Description]) -> Description:
        return dataclasses.replace(super()._described(inner), stepwise=True)


@dataclasses.dataclass(frozen=True)
class Directions:
    """Part a concatenation into the forward output, of `units`, and the backward one."""

    units: int

    def __call__(self, x: Array) -> tuple[Array, Array]:
        return x[..., : self.units], x[..., self.units :]


def product_of_directions(x: Array) -> Array:
    """The forward half of a concatenation times the backward half."""
    return jnp.multiply(*jnp.split(x, 2, -1))
