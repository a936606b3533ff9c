"""Layers and cells as NNX modules."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxcells.core.checks import name_of
from jaxcells.core.layer import Layer
from jaxcells.core.types import DType, Params, Shape, State
from jaxcells.interop.flax.wrapping import check_cell, check_layer, draw, first_carry, with_key


class _NNXWrapper(nnx.Module):
    """What the NNX wrappers share: the params, and a call that may draw a key."""

    def __init__(
        self, layer: Layer, rngs: nnx.Rngs, param_dtype: DType, deterministic: bool | None
    ) -> None:
        if not isinstance(rngs, nnx.Rngs):
            raise TypeError(f"{name_of(self)}: rngs must be an nnx.Rngs, got {name_of(rngs)}.")
        self.wrapped = nnx.static(layer)
        self.deterministic = deterministic
        self.layer = nnx.data(jax.tree.map(nnx.Param, draw(rngs.params(), layer, param_dtype)))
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

        context = with_key(self, self.wrapped, deterministic, context, draw_key)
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
        check_layer(self, layer)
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
        check_cell(self, cell, "NNXLayer")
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
        return first_carry(self.wrapped, tuple(input_shape), self._params)

    @property
    def num_feature_axes(self) -> int:
        """An input has one axis after those of the batch."""
        return 1
