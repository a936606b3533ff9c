"""From a Keras layer or `Sequential` to a layer."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jaxcells.core.layer import Layer
from jaxcells.core.types import Params
from jaxcells.interop.keras.cells import CONVOLUTIONAL, RECURRENT, cell_of, dropout_refusal
from jaxcells.interop.keras.functions import Directions, Flip, product_of_directions
from jaxcells.interop.keras.reading import (
    activation_of,
    check_weights,
    kind_of,
    label_of,
    refusal,
    under_policy,
    weight_of,
)
from jaxcells.layers.bidirectional import Bidirectional
from jaxcells.layers.chain import Chain
from jaxcells.layers.dense import Dense
from jaxcells.layers.dropout import Dropout
from jaxcells.layers.recurrence import Recurrence

_MERGES = {"sum": "sum", "ave": "mean"}
_HINTS = {
    "Masking": " Leave it out, and give the call mask= or lengths=.",
    "Functional": " Convert its layers one by one.",
    **dict.fromkeys(("SimpleRNNCell", "GRUCell", "LSTMCell"), " Put it in keras.layers.RNN."),
}


def from_keras(layer: Any) -> tuple[Layer, Params]:
    """Convert a recurrent layer of Keras 3, on any backend.

    Args:
        layer: A built `SimpleRNN`, `GRU`, `LSTM`, `ConvLSTM1D`, `ConvLSTM2D` or `ConvLSTM3D`, an
            `RNN` of one of the first three's cells, a `Bidirectional` of any of those, or a
            `Sequential` of them with `Dense` and `Dropout`.

    Returns:
        `(layer, params)`. The layer is batch-first and gives the same outputs. It returns its
        state, whatever `return_state` and `stateful` say, and dropout is on only in a call with a
        `key`. The params are copies, and the biases that Keras lacks are zero.

    Raises:
        TypeError: For any other layer, or a subclass.
        ValueError: For a layer without weights, or an option that cannot be converted exactly.

    Example:
        >>> import keras
        >>> from jaxcells.interop.keras import from_keras
        >>> gru, xs = keras.layers.GRU(4, return_sequences=True), np.ones((3, 5, 2), "float32")
        >>> expected = keras.ops.convert_to_numpy(gru(xs))  # The first call builds it.
        >>> layer, params = from_keras(gru)
        >>> layer, np.allclose(layer(params, None, xs)[0], expected, atol=1e-5)
        (Recurrence(GRUCell(2, 4)), True)
    """
    kind = kind_of(layer) or ""
    if kind not in _CONVERTERS:
        got = f"the class {layer.__name__}" if isinstance(layer, type) else label_of(layer)
        raise TypeError(
            f"from_keras: expected exactly one of Keras's {', '.join(_CONVERTERS)}, got {got}."
            + _HINTS.get(type(layer).__name__, "")
        )
    return _CONVERTERS[kind](layer)


def _chained(parts: list[tuple[Any, Params]]) -> tuple[Layer, Params]:
    chain = Chain(*(layer for layer, _ in parts))
    return chain, dict(zip(chain._children, (params for _, params in parts), strict=True))


def _recurrent(layer: Any) -> tuple[Layer, Params]:
    cell, params = cell_of(layer)
    sequence, reverse = bool(layer.return_sequences), bool(layer.go_backwards)
    ours = Recurrence(cell, return_sequence=sequence, reverse=reverse)
    parts: list[tuple[Any, Params]] = [(under_policy(ours, layer.cell), params)]
    time_axis = -1 - len(cell._description.input.parts[0].shape)
    if layer.cell.dropout:
        # Keras draws one mask for a whole sequence, or else one for each gate. `recurrent_dropout`
        # forces the latter on both dropouts, and then our gates share each mask.
        by_gate = getattr(layer.cell, "implementation", 2) == 1 and not layer.cell.recurrent_dropout
        if by_gate or kind_of(layer) in CONVOLUTIONAL or layer.cell.dropout == 1:
            raise dropout_refusal(layer, "dropout")
        parts.insert(0, (Dropout(float(layer.cell.dropout), broadcast_dims=(time_axis,)), {}))
    if sequence and reverse:  # Keras returns the outputs in the order of travel.
        parts.append((Flip(time_axis), {}))
    return _chained(parts) if parts[1:] else parts[0]


def _bidirectional(layer: Any) -> tuple[Layer, Params]:
    first, second = layer.forward_layer, layer.backward_layer
    for side in first, second:
        if kind_of(side) not in RECURRENT:
            raise TypeError(
                f"from_keras: expected {label_of(layer)} to hold exactly one of Keras's "
                f"{', '.join(RECURRENT)}, got {label_of(side)}."
            )
    if first.go_backwards:
        raise refusal(first, "go_backwards", True, "False in the forward direction")
    (forward, forward_params), (backward, backward_params) = cell_of(first), cell_of(second)
    for side in first, second:
        if side.cell.dropout:
            raise dropout_refusal(side, "dropout")
    if (policy := second.cell.dtype_policy.name) != first.cell.dtype_policy.name:
        raise refusal(second, "dtype", policy, f"that of {label_of(first)}")
    ours = Bidirectional(
        forward,
        None if backward == forward else backward,
        merge=_MERGES.get(layer.merge_mode, "concat"),
        return_sequence=bool(first.return_sequences),
    )
    both = under_policy(ours, first.cell), {"forward": forward_params, "backward": backward_params}
    units = [params["weight_hh"].shape[1] for params in both[1].values()]
    if layer.merge_mode is None:
        return _chained([both, (Directions(units[0]), {})])
    if layer.merge_mode != "concat" and units[0] != units[1]:
        raise refusal(layer, "merge_mode", layer.merge_mode, f"'concat' for {units} units")
    return _chained([both, (product_of_directions, {})]) if layer.merge_mode == "mul" else both


def _dense(layer: Any) -> tuple[Layer, Params]:
    check_weights(layer, layer)
    params = {"weight": jnp.asarray(weight_of(layer, "kernel").T)}  # `kernel` has LoRA merged in.
    if layer.use_bias:
        params["bias"] = jnp.asarray(weight_of(layer, "bias"))
    activation = activation_of(layer, layer, "activation")
    ours = Dense(
        params["weight"].shape[1],
        layer.units,
        activation=None if activation is jax.nn.identity else activation,
        use_bias=bool(layer.use_bias),
    )
    return under_policy(ours, layer), params


def _dropout(layer: Any) -> tuple[Layer, Params]:
    noise = tuple(layer.noise_shape or ())
    shape = getattr(getattr(layer, "input", None), "shape", ())  # Known in a built model.
    if noise and len(noise) != len(shape):
        raise refusal(layer, "noise_shape", noise, "a size for each axis of its input, in a model")
    shared = tuple(axis - len(noise) for axis, size in enumerate(noise) if size == 1)
    return Dropout(float(layer.rate), broadcast_dims=shared), {}


def _sequential(model: Any) -> tuple[Layer, Params]:
    if not model.layers:
        raise ValueError(f"from_keras: expected layers in {label_of(model)}, got none.")
    parts = [from_keras(layer) for layer in model.layers]
    seen: set[int] = set()
    for layer in _leaves(model):
        if seen & (own := {id(weight) for weight in layer.weights}):
            raise ValueError(
                f"from_keras: {label_of(model)} uses the weights of {label_of(layer)} twice. "
                "Expected each layer to have its own, since a Chain shares no params."
            )
        seen |= own
    return _chained(parts)


def _leaves(layer: Any) -> Iterator[Any]:
    if kind_of(layer) != "Sequential":
        yield layer
        return
    for inner in layer.layers:
        yield from _leaves(inner)


_CONVERTERS: dict[str, Callable[[Any], tuple[Layer, Params]]] = {
    **dict.fromkeys(RECURRENT, _recurrent),
    "Bidirectional": _bidirectional,
    "Sequential": _sequential,
    "Dense": _dense,
    "Dropout": _dropout,
}
