"""Layers and cells as Linen modules."""

from dataclasses import field
from typing import Any

import jax.numpy as jnp
from flax import linen
from flax.core import unfreeze
from jax import Array

from jaxcells.core.checks import name_of
from jaxcells.core.description import is_trained
from jaxcells.core.layer import Layer
from jaxcells.core.types import DType, PyTree, Shape, State
from jaxcells.interop.flax.wrapping import (
    check_cell,
    check_layer,
    draw,
    feature_axes,
    first_carry,
    first_carry_unbound,
    initial_state,
    with_key,
)


class _LinenWrapper(linen.Module):
    """What the Linen wrappers share: the params, and a call that may draw a key."""

    @property
    def _wrapped(self) -> Layer:
        raise NotImplementedError

    def setup(self) -> None:
        """Declare the one param, `layer`."""
        self._params = self.param("layer", draw, self._wrapped, self.param_dtype)

    @linen.nowrap
    def _sequence_key(self, key: Array | None) -> Array | None:
        """The one that goes with a `key` from the stream. A `Recurrence` makes its own."""
        return None

    @linen.nowrap
    def _run(
        self, state: State, x: PyTree, deterministic: bool | None, context: dict[str, Any]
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

        context = with_key(self, self._wrapped, deterministic, context, draw_key)
        return self._wrapped(unfreeze(self._params), state, x, **context)


class LinenLayer(_LinenWrapper):
    """Any layer as a Linen module, whose params are the layer's, under the name `layer`.

    Args:
        layer: The layer.
        param_dtype: The dtype in which the params are drawn.
        deterministic: True withholds every key from the layer, which turns dropout off. Otherwise
            a layer that takes `key` and is given none gets one from the `dropout` stream. If there
            is no such stream, None leaves dropout off and False is an error.

    Example:
        >>> from jaxcells.interop.flax import LinenLayer
        >>> layer, xs = jc.Recurrence(jc.GRUCell(2, 4)), jnp.ones((3, 5, 2))
        >>> variables = LinenLayer(layer).init(jax.random.key(0), xs)
        >>> ys, state = LinenLayer(layer).apply(variables, xs)
        >>> np.allclose(ys, layer(variables["params"]["layer"], None, xs)[0])
        True
    """

    layer: Layer
    param_dtype: DType = field(default=jnp.float32, kw_only=True)
    deterministic: bool | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        check_layer(self, self.layer)
        super().__post_init__()

    @property
    def _wrapped(self) -> Layer:
        return self.layer

    def __call__(
        self, x: PyTree, state: State = None, *, deterministic: bool | None = None, **context: Any
    ) -> tuple[Any, State]:
        """Return `(y, state)`. A `deterministic` given here overrides the module's."""
        return self._run(state, x, deterministic, context)

    def initial_state(self, x: PyTree, **context: Any) -> State:
        """The state that a call on `x` starts from, of the very type that the call returns.

        It is a first carry for a scan of one's own. Bind the module, or use
        `module.apply(variables, x, method="initial_state")`.
        """
        return initial_state(self.layer, unfreeze(self._params), x, context)


class LinenCell(_LinenWrapper, linen.RNNCellBase):
    """A cell that `flax.linen.RNN` accepts. Its carry is the cell's state.

    Recurrent dropout draws from the stream `recurrent_dropout`, which the RNN must not split.

    Args:
        cell: A cell, or a chain of cells and stateless layers.
        param_dtype: The dtype in which the params are drawn.
        deterministic: As for `LinenLayer`.

    Example:
        >>> from flax import linen
        >>> from jaxcells.interop.flax import LinenCell
        >>> rnn = linen.RNN(LinenCell(jc.LSTMCell(2, 4)), return_carry=True)
        >>> xs = jnp.ones((3, 5, 2))
        >>> carry, ys = rnn.apply(rnn.init(jax.random.key(0), xs), xs)
        >>> ys.shape, carry.c.shape
        ((3, 5, 4), (3, 4))
    """

    cell: Layer
    param_dtype: DType = field(default=jnp.float32, kw_only=True)
    deterministic: bool | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        check_cell(self, self.cell, "LinenLayer")
        if isinstance(self.parent, linen.RNN):  # It would fail on a pytree before it asked.
            feature_axes(self, self.cell)
        super().__post_init__()

    @property
    def _wrapped(self) -> Layer:
        return self.cell

    @linen.nowrap
    def _sequence_key(self, key: Array | None) -> Array | None:
        if self.has_rng("recurrent_dropout"):
            return self.make_rng("recurrent_dropout")
        if key is None or self.is_initializing():
            return key
        raise ValueError(
            f"LinenCell: got only the dropout stream, but {self.cell!r} needs a key that is the "
            "same at every step. Expected a stream 'recurrent_dropout' too, with "
            "split_rngs={'params': False, 'dropout': True, 'recurrent_dropout': False} in "
            "flax.linen.RNN; or sequence_key=; or LinenLayer(jc.Recurrence(cell))."
        )

    def __call__(
        self, carry: State, inputs: PyTree, *, deterministic: bool | None = None, **context: Any
    ) -> tuple[State, Array]:
        """Take one step, and return `(carry, y)`, in Flax's order."""
        y, carry = self._run(carry, inputs, deterministic, context)
        return carry, y

    @linen.nowrap
    def initialize_carry(self, rng: Array, input_shape: Shape) -> State:
        """The cell's initial state for inputs of shape `(*batch, *input_size)`; `rng` is unused.

        A trained state is among the params, so for that the module must be bound.
        """
        feature_axes(self, self.cell)
        if self.scope is not None:
            return first_carry(self.cell, tuple(input_shape), unfreeze(self._params))
        if is_trained(self.cell._description.trained):
            raise ValueError(
                f"LinenCell: got initialize_carry on an unbound module, but {self.cell!r} keeps "
                "its initial state in its params. Expected module.bind(variables) first."
            )
        return first_carry_unbound(self.cell, tuple(input_shape), jnp.dtype(self.param_dtype))

    @property
    def num_feature_axes(self) -> int:
        """How many axes an input has after those of the batch."""
        return feature_axes(self, self.cell)
