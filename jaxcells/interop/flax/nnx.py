"""Layers and cells as NNX modules."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxcells.core.checks import name_of
from jaxcells.core.layer import Layer
from jaxcells.core.types import DType, Params, PyTree, Shape, State
from jaxcells.interop.flax.wrapping import (
    check_cell,
    check_layer,
    draw,
    feature_axes,
    first_carry,
    imported,
    initial_state,
    with_key,
)


class _NNXWrapper(nnx.Module):
    """What the NNX wrappers share: the params, and a call that may draw a key."""

    def __init__(
        self,
        layer: Layer,
        rngs: nnx.Rngs | None,
        params: Params | None,
        param_dtype: DType,
        deterministic: bool | None,
    ) -> None:
        if not isinstance(rngs, nnx.Rngs) and (rngs is not None or params is None):
            raise TypeError(
                f"{name_of(self)}: rngs must be an nnx.Rngs, or left out if params are given, "
                f"got {name_of(rngs)}."
            )
        if params is not None:
            params = imported(self, layer, params, param_dtype)
        elif rngs is not None:
            params = draw(rngs.params(), layer, param_dtype)
        self.wrapped = nnx.static(layer)
        self.deterministic = deterministic
        self.layer = nnx.data(jax.tree.map(nnx.Param, params))
        keywords = layer._description.keywords
        random = "key" in keywords or keywords.asks_for("sequence_key")
        stream = getattr(rngs, "dropout", None) if random else None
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

    def _sequence_key(self, key: Array | None) -> Array | None:
        """The one that goes with a `key` from the stream. A `Recurrence` makes its own."""
        return None

    def _run(
        self, state: State, x: PyTree, deterministic: bool | None, context: dict[str, Any]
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
            fork of the `dropout` stream. With `params` it may be left out.
        params: The layer's params, such as imported ones, instead of drawing them.
        param_dtype: The dtype in which the params are drawn. Given ones keep theirs, unless this
            is another than the default.
        deterministic: As for `LinenLayer`. `eval()` and `train()` set it.

    Example:
        >>> from flax import nnx
        >>> from jaxcells.interop.flax import NNXLayer
        >>> module = NNXLayer(jc.Chain(jc.Dense(2, 4), jc.Dropout(1.0)), rngs=nnx.Rngs(0))
        >>> print((module(jnp.ones(2))[0] == 0).all())  # Training drops everything.
        True
        >>> module.eval()
        >>> print((module(jnp.ones(2))[0] == 0).any())
        False
    """

    def __init__(
        self,
        layer: Layer,
        *,
        rngs: nnx.Rngs | None = None,
        params: Params | None = None,
        param_dtype: DType = jnp.float32,
        deterministic: bool | None = None,
    ) -> None:
        check_layer(self, layer)
        super().__init__(layer, rngs, params, param_dtype, deterministic)

    def __call__(
        self, x: PyTree, state: State = None, *, deterministic: bool | None = None, **context: Any
    ) -> tuple[Any, State]:
        """Return `(y, state)`. A `deterministic` given here overrides the module's."""
        return self._run(state, x, deterministic, context)

    def initial_state(self, x: PyTree, **context: Any) -> State:
        """The state that a call on `x` starts from, of the very type that the call returns.

        It is a first carry for a scan of one's own.
        """
        return initial_state(self.wrapped, self._params, x, context)


class NNXCell(_NNXWrapper, nnx.RNNCellBase):
    """A cell that `nnx.RNN` accepts. Its carry is the cell's state.

    Recurrent dropout gets a new mask at each call of the RNN, and at `initialize_carry`.

    Args:
        cell: A cell, or a chain of cells and stateless layers.
        rngs: As for `NNXLayer`.
        params: As for `NNXLayer`.
        param_dtype: As for `NNXLayer`.
        deterministic: As for `NNXLayer`.

    Example:
        >>> from flax import nnx
        >>> from jaxcells.interop.flax import NNXCell
        >>> rnn = nnx.RNN(NNXCell(jc.LSTMCell(2, 4), rngs=nnx.Rngs(0)))
        >>> rnn(jnp.ones((3, 5, 2))).shape
        (3, 5, 4)
    """

    def __init__(
        self,
        cell: Layer,
        *,
        rngs: nnx.Rngs | None = None,
        params: Params | None = None,
        param_dtype: DType = jnp.float32,
        deterministic: bool | None = None,
    ) -> None:
        check_cell(self, cell, "NNXLayer")
        super().__init__(cell, rngs, params, param_dtype, deterministic)
        if self.rngs is not None and cell._description.keywords.asks_for("sequence_key"):
            self.sequence_rngs = self.rngs.fork()  # Its count is that of the sequences begun.

    def _begin_sequence(self) -> None:
        if hasattr(self, "sequence_rngs") and not self.deterministic:
            self.sequence_rngs.count[...] += 1

    def _sequence_key(self, key: Array | None) -> Array | None:
        if key is None:
            return None
        count = self.sequence_rngs.count[...]
        # A loop that never says where a sequence begins must not keep one mask for ever.
        return jax.lax.select(
            count > 0, jax.random.fold_in(self.sequence_rngs.key[...], count), key
        )

    def __call__(
        self, carry: State, inputs: PyTree, *, deterministic: bool | None = None, **context: Any
    ) -> tuple[State, Array]:
        """Take one step, and return `(carry, y)`, in Flax's order."""
        y, carry = self._run(carry, inputs, deterministic, context)
        return carry, y

    def initialize_carry(
        self, input_shape: Shape, rngs: Any = None, carry_init: Any = None
    ) -> State:
        """The initial state for inputs of shape `(*batch, *input_size)`; `rngs` is unused."""
        if carry_init is not None:
            raise TypeError(
                "NNXCell: got carry_init, but the cell makes its own initial state. Expected "
                "None; to start elsewhere, give the RNN an initial_carry."
            )
        feature_axes(self, self.wrapped)
        self._begin_sequence()
        return first_carry(self.wrapped, tuple(input_shape), self._params)

    @property
    def num_feature_axes(self) -> int:
        """How many axes an input has after those of the batch."""
        self._begin_sequence()  # Given an `initial_carry`, this is all that the RNN asks first.
        return feature_axes(self, self.wrapped)
