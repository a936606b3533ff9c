"""What the Linen and NNX wrappers share: params, dropout keys, the first carry and checks."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells.core.calling import check_given, checked_context
from jaxcells.core.checks import (
    check_array,
    check_flag,
    check_params,
    hint_for,
    leaf_shapes,
    name_of,
)
from jaxcells.core.keywords import KEYS
from jaxcells.core.layer import Layer, setup
from jaxcells.core.placement import cast, common_dtype
from jaxcells.core.types import DType, Params, PyTree, Shape, State


def draw(key: Array, layer: Layer, dtype: DType) -> Params:
    """The layer's params, with the arguments in the order of a Flax initialiser."""
    return setup(key, layer, dtype)[0]


def param_shapes(layer: Layer, dtype: DType) -> Params:
    """Those of what `draw` gives."""
    return jax.eval_shape(lambda: draw(jax.random.key(0), layer, dtype))


def imported(owner: object, layer: Layer, params: Params, dtype: DType) -> Params:
    """`params` as JAX arrays, nested as the layer does it. Any `dtype` but the default casts."""
    expected = param_shapes(layer, dtype)
    given = dict(zip(leaf_shapes(params), jax.tree.leaves(params), strict=True))
    if given.keys() != (shapes := leaf_shapes(expected)).keys():
        raise ValueError(
            f"{name_of(owner)}: expected params {sorted(shapes)} for {layer!r}, "
            f"got {sorted(given)}."
        )
    check_params(owner, params, shapes)
    for name, leaf in given.items():
        check_array(owner, f"params[{name!r}]", leaf)
    leaves = [jnp.asarray(given[name]) for name in shapes]
    if jnp.dtype(dtype) != jnp.float32:
        leaves = cast(leaves, dtype)
    return jax.tree.unflatten(jax.tree.structure(expected), leaves)


def initial_state(layer: Layer, params: Params, x: PyTree, context: dict[str, Any]) -> State:
    """The state that a call on `x` starts from, of the very type that the call returns."""
    check_given(layer, params, x)
    return layer._description.start(params, None, x, **checked_context(layer, context))


def with_key(
    module: Any,
    layer: Layer,
    deterministic: bool | None,
    context: dict[str, Any],
    draw_key: Callable[[bool], Array | None],
) -> dict[str, Any]:
    """The context of a call, with the keys that the layer is to get, if any."""
    if deterministic is None:
        deterministic = module.deterministic
    if deterministic is not None:
        check_flag(module, deterministic=deterministic)
    keywords = layer._description.keywords
    if deterministic or not ("key" in keywords or keywords.asks_for("sequence_key")):
        return {name: value for name, value in context.items() if name not in KEYS}
    if context.get("key") is not None:
        return context
    context = context | {"key": draw_key(deterministic is not None)}
    if keywords.asks_for("sequence_key") and context.get("sequence_key") is None:
        context["sequence_key"] = module._sequence_key(context["key"])
    return context


def feature_axes(owner: object, cell: Layer) -> int:
    """How many axes one sample's input has, for Flax's RNN, which takes only a single array."""
    spec = cell._description.input
    if not spec.is_one_array:
        raise TypeError(
            f"{name_of(owner)}: Flax's RNN takes a single array, but the input of {cell!r} is a "
            f"pytree. Expected {name_of(owner).removesuffix('Cell')}Layer(jc.Recurrence(cell))."
        )
    return len(spec.parts[0].shape) or _NoAxes()


class _NoAxes(int):
    """Zero, such that `shape[1:-axes]` runs to the end.

    Flax's RNNs find a time-major batch so. With a plain 0 they find none, and mix up its lengths.
    """

    def __neg__(self) -> Any:
        return None


# Where Flax withholds a value, NaN stands in for it below. An initial state that reads such a value
# is then NaN, instead of plausible and wrong.


@functools.partial(jax.jit, static_argnums=(0, 1), keep_unused=True)
def first_carry(cell: Layer, input_shape: Shape, params: Params) -> State:
    """The initial state for an input of which only the shape is known."""
    spec = cell._description.input
    spec = dataclasses.replace(spec, parts=(dataclasses.replace(spec.parts[0], shape=input_shape),))
    return spec.without_values(functools.partial(cell.init_state, params), common_dtype(params))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def first_carry_unbound(cell: Layer, input_shape: Shape, dtype: DType) -> State:
    """`first_carry` where the params are not known either."""
    params = jax.tree.map(
        lambda a: jnp.zeros(a.shape, a.dtype) * jnp.nan, param_shapes(cell, dtype)
    )
    return first_carry(cell, input_shape, params)


def check_layer(owner: object, layer: Any) -> None:
    """Require a layer."""
    if not isinstance(layer, Layer):
        raise TypeError(
            f"{name_of(owner)}: expected a jaxcells layer, got {layer!r}.{hint_for(layer)}"
        )


def check_cell(owner: object, cell: Any, alternative: str) -> None:
    """Require a layer that takes one step, not a sequence."""
    check_layer(owner, cell)
    if cell._description.reads_sequences:
        raise TypeError(
            f"{name_of(owner)}: expected a cell, got the sequence layer {cell!r}. "
            f"Wrap that in {alternative}."
        )
