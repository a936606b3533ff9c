"""What the Linen and NNX wrappers share: params, dropout keys, the first carry and checks."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells.core.checks import check_flag, name_of
from jaxcells.core.layer import Layer, setup
from jaxcells.core.placement import common_dtype
from jaxcells.core.types import DType, Params, Shape, State
from jaxcells.layers.checks import is_sequence_layer


def draw(key: Array, layer: Layer, dtype: DType) -> Params:
    """The layer's params, with the arguments in the order of a Flax initialiser."""
    return setup(key, layer, dtype)[0]


def with_key(
    module: Any,
    layer: Layer,
    deterministic: bool | None,
    context: dict[str, Any],
    draw_key: Callable[[bool], Array | None],
) -> dict[str, Any]:
    """The context of a call, with the key that the layer is to get, if any."""
    if deterministic is None:
        deterministic = module.deterministic
    if deterministic is not None:
        check_flag(module, deterministic=deterministic)
    context = dict(context)
    key = context.pop("key", None)
    if deterministic or "key" not in layer._keywords():
        return context
    if key is None:
        key = draw_key(deterministic is not None)
    return context if key is None else {**context, "key": key}


# Where Flax withholds a value, NaN stands in for it below. An initial state that reads such a value
# is then NaN, instead of plausible and wrong.


@functools.partial(jax.jit, static_argnums=(0, 1), keep_unused=True)
def first_carry(cell: Layer, input_shape: Shape, params: Params) -> State:
    """The initial state for an input of which only the shape is known."""
    return cell.init_state(params, jnp.full(input_shape, jnp.nan, common_dtype(params)))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def first_carry_unbound(cell: Layer, input_shape: Shape, dtype: DType) -> State:
    """`first_carry` where the params are not known either."""
    params = jax.tree.map(lambda leaf: leaf * jnp.nan, draw(jax.random.key(0), cell, dtype))
    return first_carry(cell, input_shape, params)


def has_trained_state(cell: Layer, params: Params) -> bool:
    """Whether any part of the initial state is among the params."""
    full, copied = jax.eval_shape(lambda p: (cell.init_state(p), cell._setup_state(p)), params)
    return len(jax.tree.leaves(full)) > len(jax.tree.leaves(copied))


def check_layer(owner: object, layer: Any) -> None:
    """Require a layer."""
    if not isinstance(layer, Layer):
        hint = " A field needs ODECell around it." if hasattr(layer, "derivative") else ""
        raise TypeError(f"{name_of(owner)}: expected a jaxcells layer, got {layer!r}.{hint}")


def check_cell(owner: object, cell: Any, alternative: str) -> None:
    """Require a layer that takes one step, not a sequence."""
    check_layer(owner, cell)
    if is_sequence_layer(cell):
        raise TypeError(
            f"{name_of(owner)}: expected a cell, got the sequence layer {cell!r}. "
            f"Wrap that in {alternative}."
        )
