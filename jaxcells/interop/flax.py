"""Layers and cells as modules of Flax, for both Linen and NNX."""

import functools
from collections.abc import Callable
from dataclasses import field
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen, nnx
from flax.core import unfreeze
from jax import Array

from jaxcells.core.checks import check_flag, name_of
from jaxcells.core.layer import Layer, setup
from jaxcells.core.placement import common_dtype
from jaxcells.core.types import DType, Params, Shape, State

__all__ = ["LinenCell", "LinenLayer", "NNXCell", "NNXLayer"]


class _LinenWrapper(linen.Module):
    """What the Linen wrappers share: the params, and a call that may draw a key."""

    @property
    def _wrapped(self) -> Layer:
        raise NotImplementedError

    def setup(self) -> None:
        """Declare the one param, `layer`."""
        self._params = self.param("layer", _draw, self._wrapped, self.param_dtype)

    @linen.nowrap
    def _run(
        self, state: State, x: Array, deterministic: bool | None, context: dict[str, Any]
    ) -> tuple[Any, State]:
        def draw_key(required: bool) -> Array | None:
            if self.has_rng("dropout"):
                return self.make_rng("dropout")
            if required and not self.is_initializing():
                raise ValueError(
                    f"{name_of(self)}: got deterministic=False but no key. Expected key=, or "
                    "rngs={'dropout': ...} in apply; flax.linen.RNN passes that stream on only "
                    "with split_rngs={'params': False, 'dropout': True}."
                )
            return None

        context = _with_key(self, self._wrapped, deterministic, context, draw_key)
        return self._wrapped(unfreeze(self._params), state, x, **context)


class LinenLayer(_LinenWrapper):
    """Any layer as a Linen module, whose params are the layer's, under the name `layer`.

    Args:
        layer: The layer.
        param_dtype: The dtype in which the params are drawn.
        deterministic: True withholds every key from the layer, which turns dropout off. Otherwise
            a layer that takes `key` and is given none gets one from the `dropout` stream. If there
            is no such stream, None leaves dropout off and False is an error.
    """

    layer: Layer
    param_dtype: DType = field(default=jnp.float32, kw_only=True)
    deterministic: bool | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        _check_layer(self, self.layer)
        super().__post_init__()

    @property
    def _wrapped(self) -> Layer:
        return self.layer

    def __call__(
        self, x: Array, state: State = None, *, deterministic: bool | None = None, **context: Any
    ) -> tuple[Any, State]:
        """Return `(y, state)`. A `deterministic` given here overrides the module's."""
        return self._run(state, x, deterministic, context)


class LinenCell(_LinenWrapper, linen.RNNCellBase):
    """A cell that `flax.linen.RNN` accepts. Its carry is the cell's state.

    Args:
        cell: A cell, or a chain of cells and stateless layers.
        param_dtype: The dtype in which the params are drawn.
        deterministic: As for `LinenLayer`.
    """

    cell: Layer
    param_dtype: DType = field(default=jnp.float32, kw_only=True)
    deterministic: bool | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        _check_cell(self, self.cell, "LinenLayer")
        super().__post_init__()

    @property
    def _wrapped(self) -> Layer:
        return self.cell

    def __call__(
        self, carry: State, inputs: Array, *, deterministic: bool | None = None, **context: Any
    ) -> tuple[State, Array]:
        """Take one step, and return `(carry, y)`, in Flax's order."""
        y, carry = self._run(carry, inputs, deterministic, context)
        return carry, y

    @linen.nowrap
    def initialize_carry(self, rng: Array, input_shape: Shape) -> State:
        """The cell's initial state for inputs of shape `(*batch, input_size)`; `rng` is unused.

        A trained state is among the params, so for that the module must be bound.
        """
        if self.scope is not None:
            return _first_carry(self.cell, tuple(input_shape), unfreeze(self._params))
        params = jax.eval_shape(lambda: _draw(jax.random.key(0), self.cell, self.param_dtype))
        if _has_trained_state(self.cell, params):
            raise ValueError(
                f"LinenCell: got initialize_carry on an unbound module, but {self.cell!r} keeps "
                "its initial state in its params. Expected module.bind(variables) first."
            )
        return _first_carry_unbound(self.cell, tuple(input_shape), jnp.dtype(self.param_dtype))

    @property
    def num_feature_axes(self) -> int:
        """An input has one axis after those of the batch."""
        return 1


class _NNXWrapper(nnx.Module):
    """What the NNX wrappers share: the params, and a call that may draw a key."""

    def __init__(
        self, layer: Layer, rngs: nnx.Rngs, param_dtype: DType, deterministic: bool | None
    ) -> None:
        if not isinstance(rngs, nnx.Rngs):
            raise TypeError(f"{name_of(self)}: rngs must be an nnx.Rngs, got {name_of(rngs)}.")
        self.wrapped = nnx.static(layer)
        self.deterministic = deterministic
        self.layer = nnx.data(jax.tree.map(nnx.Param, _draw(rngs.params(), layer, param_dtype)))
        stream = getattr(rngs, "dropout", None) if "key" in layer._keywords() else None
        self.rngs = nnx.data(None if stream is None else stream.fork())

    def set_view(self, deterministic: bool | None = None) -> None:
        """Let `nnx.view` set `deterministic`.

        Args:
            deterministic: Whether dropout is off.
        """
        if deterministic is not None:
            self.deterministic = deterministic

    @property
    def _params(self) -> Params:
        return jax.tree.map(
            lambda leaf: leaf[...], self.layer, is_leaf=lambda leaf: isinstance(leaf, nnx.Variable)
        )

    def _run(
        self, state: State, x: Array, deterministic: bool | None, context: dict[str, Any]
    ) -> tuple[Any, State]:
        def draw_key(required: bool) -> Array | None:
            if self.rngs is not None:
                return self.rngs()
            if required:
                raise ValueError(
                    f"{name_of(self)}: got deterministic=False but no key. Expected key=, or a "
                    "module made from rngs with a dropout or a default stream."
                )
            return None

        context = _with_key(self, self.wrapped, deterministic, context, draw_key)
        return self.wrapped(self._params, state, x, **context)


class NNXLayer(_NNXWrapper):
    """Any layer as an NNX module. Its attribute `layer` holds the params, each an `nnx.Param`.

    Args:
        layer: The layer.
        rngs: Its `params` stream draws the params. If the layer takes `key`, the module keeps a
            fork of the `dropout` stream.
        param_dtype: The dtype in which the params are drawn.
        deterministic: As for `LinenLayer`. `eval()` and `train()` set it.
    """

    def __init__(
        self,
        layer: Layer,
        *,
        rngs: nnx.Rngs,
        param_dtype: DType = jnp.float32,
        deterministic: bool | None = None,
    ) -> None:
        _check_layer(self, layer)
        super().__init__(layer, rngs, param_dtype, deterministic)

    def __call__(
        self, x: Array, state: State = None, *, deterministic: bool | None = None, **context: Any
    ) -> tuple[Any, State]:
        """Return `(y, state)`. A `deterministic` given here overrides the module's."""
        return self._run(state, x, deterministic, context)


class NNXCell(_NNXWrapper, nnx.RNNCellBase):
    """A cell that `nnx.RNN` accepts. Its carry is the cell's state.

    Args:
        cell: A cell, or a chain of cells and stateless layers.
        rngs: As for `NNXLayer`.
        param_dtype: The dtype in which the params are drawn.
        deterministic: As for `NNXLayer`.
    """

    def __init__(
        self,
        cell: Layer,
        *,
        rngs: nnx.Rngs,
        param_dtype: DType = jnp.float32,
        deterministic: bool | None = None,
    ) -> None:
        _check_cell(self, cell, "NNXLayer")
        super().__init__(cell, rngs, param_dtype, deterministic)

    def __call__(
        self, carry: State, inputs: Array, *, deterministic: bool | None = None, **context: Any
    ) -> tuple[State, Array]:
        """Take one step, and return `(carry, y)`, in Flax's order."""
        y, carry = self._run(carry, inputs, deterministic, context)
        return carry, y

    def initialize_carry(
        self, input_shape: Shape, rngs: Any = None, carry_init: Any = None
    ) -> State:
        """The cell's initial state for inputs of shape `(*batch, input_size)`; `rngs` is unused."""
        if carry_init is not None:
            raise TypeError(
                "NNXCell: got carry_init, but the cell makes its own initial state. Expected "
                "None; to start elsewhere, give the RNN an initial_carry."
            )
        return _first_carry(self.wrapped, tuple(input_shape), self._params)

    @property
    def num_feature_axes(self) -> int:
        """An input has one axis after those of the batch."""
        return 1


def _draw(key: Array, layer: Layer, dtype: DType) -> Params:
    return setup(key, layer, dtype)[0]


def _with_key(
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
def _first_carry(cell: Layer, input_shape: Shape, params: Params) -> State:
    return cell.init_state(params, jnp.full(input_shape, jnp.nan, common_dtype(params)))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _first_carry_unbound(cell: Layer, input_shape: Shape, dtype: DType) -> State:
    params = jax.tree.map(lambda leaf: leaf * jnp.nan, _draw(jax.random.key(0), cell, dtype))
    return _first_carry(cell, input_shape, params)


def _has_trained_state(cell: Layer, params: Params) -> bool:
    full, copied = jax.eval_shape(lambda p: (cell.init_state(p), cell._setup_state(p)), params)
    return len(jax.tree.leaves(full)) > len(jax.tree.leaves(copied))


def _check_layer(owner: object, layer: Any) -> None:
    if not isinstance(layer, Layer):
        hint = " A field needs ODECell around it." if hasattr(layer, "derivative") else ""
        raise TypeError(f"{name_of(owner)}: expected a jaxcells layer, got {layer!r}.{hint}")


def _check_cell(owner: object, cell: Any, alternative: str) -> None:
    _check_layer(owner, cell)
    if {"lengths", "mask"} <= cell._keywords():
        raise TypeError(
            f"{name_of(owner)}: expected a cell, got the sequence layer {cell!r}. "
            f"Wrap that in {alternative}."
        )
