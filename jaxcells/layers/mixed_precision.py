"""Products in 16 bits, and all else in 32."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells._jax.products import with_narrow_products
from jaxcells._jax.values import is_inexact
from jaxcells.core.description import Description
from jaxcells.core.layer import components
from jaxcells.core.placement import widened
from jaxcells.core.types import DType, Params, PyTree, State
from jaxcells.core.wrapper import Wrapper


@dataclasses.dataclass(frozen=True, repr=False)
class MixedPrecision(Wrapper):
    """A layer whose products take 16-bit operands, while sums, params and state stay float32.

    It has the layer's params, state and keywords, and is a cell if the layer is. A model that is
    bfloat16 throughout cannot add a small change to a large memory; this one can. Params, states
    and inputs that come in 16 bits are widened, and the output is float32.

    Matrix products and convolutions are narrowed, also in your own layers. Those in float64, of
    complex numbers, inside `solve`, or with a `precision` of their own stay as they are.

    Args:
        layer: Any layer, but none with `fused=True`, whose kernels are float32.
        dtype: `jnp.bfloat16` or `jnp.float16`. The latter overflows beyond 65,504, and would lose
            small gradients, so with it the products of derivatives are float32.

    Example:
        >>> layer = jc.MixedPrecision(jc.Dense(2, 1, use_bias=False))
        >>> params = {"weight": jnp.ones((1, 2))}
        >>> y, _ = layer(params, None, jnp.array([1024.5, 0.25]))
        >>> print(y, y.dtype)  # bfloat16 rounds 1024.5 to 1024, but the sum keeps the 0.25.
        [1024.25] float32
    """

    dtype: DType = jnp.bfloat16

    def __post_init__(self) -> None:
        super().__post_init__()
        known = [dtype for dtype in (jnp.bfloat16, jnp.float16) if dtype.dtype == self.dtype]
        if not known:
            raise ValueError(
                f"MixedPrecision: expected dtype to be bfloat16 or float16, got {self.dtype!r}."
            )
        object.__setattr__(self, "dtype", known[0])
        if any(getattr(part, "fused", None) is True for part in components(self.layer)):
            raise ValueError(
                f"MixedPrecision: got {self.layer!r}; expected no fused=True in it, since a fused "
                "kernel is float32 throughout."
            )

    def init(self, key: Array, dtype: DType = jnp.float32) -> Params:
        """Draw the layer's params, in float32 or wider."""
        return self.layer.init(key, widened(dtype))

    def init_state(self, params: Params, x: PyTree = None) -> State:
        """The layer's initial state."""
        return self.layer.init_state(*_wide((params, x)))

    def __call__(self, params: Params, state: State, x: Any, **context: Any) -> tuple[Any, State]:
        """Return the layer's output and new state."""
        call = functools.partial(super().__call__, *_wide((params, state, x)), **context)
        return with_narrow_products(call, self.dtype)

    def _described(self, inner: list[Description]) -> Description:
        usual = super()._described(inner)
        return dataclasses.replace(
            usual,
            start=lambda *given, **context: usual.start(*_wide(given), **context),
            start_without_input=lambda params: usual.start_without_input(_wide(params)),
        )


def _wide(tree: PyTree) -> PyTree:
    def one(leaf: Any) -> Any:
        narrow = hasattr(leaf, "dtype") and is_inexact(leaf) and leaf.dtype.itemsize < 4
        return leaf.astype(jnp.float32) if narrow else leaf

    return jax.tree.map(one, tree)
