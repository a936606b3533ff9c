"""Drawing weights, gate by gate."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells.core.checks import check_callable, check_shape, name_of
from jaxcells.core.placement import real_dtype, widened
from jaxcells.core.types import DType, GateInitializers, Initializer, Shape


def draw(key: Array, init: Initializer | None, shape: Shape, dtype: DType, fan: int) -> Array:
    """One array, by default uniform on ±1/√fan. It is drawn in float32 or wider, then cast.

    JAX's initialisers read a matrix as (in, out) and ours are (out, in), so a matrix is drawn
    transposed, which gives them the right fan-in.
    """
    wide = widened(dtype)
    if init is None:
        bound = 1 / math.sqrt(fan)
        return jax.random.uniform(key, shape, real_dtype(wide), -bound, bound).astype(dtype)
    drawn = jnp.asarray(init(key, shape[::-1], wide))
    check_shape("initialiser", "a result", drawn, shape[::-1])
    return drawn.T.astype(dtype)


def draw_gates(
    key: Array, init: GateInitializers, gates: int, shape: Shape, dtype: DType, fan: int
) -> Array:
    """One block of `shape` for each gate, joined along the first axis."""
    each = init if isinstance(init, tuple) else (init,) * gates
    keys = jax.random.split(key, gates)
    return jnp.concatenate([draw(k, i, shape, dtype, fan) for k, i in zip(keys, each, strict=True)])


def draw_layer(key: Array, shape: Shape, dtype: DType, bias: bool = False) -> dict[str, Array]:
    """A `Linear` or a `Conv1d` with a weight of this shape, drawn as by PyTorch."""
    keys, fan = jax.random.split(key), math.prod(shape[1:])
    layer = {"weight": draw(keys[0], None, shape, dtype, fan)}
    return layer | {"bias": draw(keys[1], None, shape[:1], dtype, fan)} if bias else layer


def with_default(init: GateInitializers, default: Initializer | None) -> GateInitializers:
    """`init`, with `default` in place of None, also inside a tuple."""
    if isinstance(init, tuple):
        return tuple(default if one is None else one for one in init)
    return default if init is None else init


def check_initializers(owner: object, name: str, init: GateInitializers, gates: int) -> None:
    """Require an initialiser, or a tuple with one for each gate."""
    if isinstance(init, tuple) and len(init) != gates:
        raise ValueError(
            f"{name_of(owner)}: expected {name} to hold {gates} initialisers, one for each gate, "
            f"got {len(init)}."
        )
    for one in init if isinstance(init, tuple) else (init,):
        if one is not None:
            check_callable(owner, **{name: one})
