"""The cell of a Keras recurrent layer, and its weights in our layout."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxcells.cells.conv import ConvLSTMCell
from jaxcells.cells.gru import GRUCell
from jaxcells.cells.lstm import LSTMCell
from jaxcells.cells.rnn import RNNCell
from jaxcells.core.cell import Cell
from jaxcells.core.checks import name_of
from jaxcells.core.types import Params
from jaxcells.interop.keras.reading import (
    activation_of,
    check_weights,
    holds_a_state,
    kind_of,
    label_of,
    refusal,
    weight_of,
)

CONVOLUTIONAL = "ConvLSTM1D", "ConvLSTM2D", "ConvLSTM3D"
RECURRENT = "SimpleRNN", "GRU", "LSTM", "RNN", *CONVOLUTIONAL
_CELLS = {"SimpleRNNCell": RNNCell, "GRUCell": GRUCell, "LSTMCell": LSTMCell}


def cell_of(layer: Any) -> tuple[Cell, Params]:
    """For a layer of one of the `RECURRENT` kinds."""
    theirs = layer.cell
    kind: Any = (
        ConvLSTMCell if kind_of(layer) in CONVOLUTIONAL else _CELLS.get(kind_of(theirs) or "")
    )
    if kind is None:
        raise TypeError(
            f"from_keras: expected the cell of {label_of(layer)} to be exactly one of "
            f"{', '.join(_CELLS)}, got {name_of(theirs)}."
        )
    check_weights(layer, theirs)
    if holds_a_state(layer):
        expected = "its state to be zero. Keep its .states to pass as the state, and reset_state()"
        raise refusal(layer, "stateful", True, expected)

    options = {
        "use_bias": bool(theirs.use_bias),
        "activation": activation_of(layer, theirs, "activation"),
    }
    if rate := float(theirs.recurrent_dropout):
        if kind is ConvLSTMCell or rate == 1:  # Most of Keras's cells take 1 for no dropout.
            raise dropout_refusal(layer, "recurrent_dropout")
        options["recurrent_dropout"] = rate
    if kind is not RNNCell:
        options["gate_activation"] = activation_of(layer, theirs, "recurrent_activation")
    if kind is GRUCell:
        options["reset_after"] = bool(theirs.reset_after)
    params = _params(theirs, gru=kind is GRUCell)
    if kind is ConvLSTMCell:
        return _convolutional(layer, options), params
    return kind(params["weight_ih"].shape[1], theirs.units, **options), params


def dropout_refusal(layer: Any, option: str) -> Exception:
    """The error for a dropout that our cells do not have."""
    expected = f"0. It acts only in training, so to go without it, set .cell.{option} = 0"
    return refusal(layer, option, getattr(layer.cell, option), expected)


def _convolutional(layer: Any, options: dict[str, Any]) -> Cell:
    theirs = layer.cell
    if theirs.data_format != "channels_last":
        raise refusal(layer, "data_format", theirs.data_format, "'channels_last'")
    if set(theirs.dilation_rate) != {1}:
        raise refusal(layer, "dilation_rate", theirs.dilation_rate, "1")
    sizes = (*theirs.spatial_dims, theirs.input_dim), theirs.filters, theirs.kernel_size
    return ConvLSTMCell(*sizes, padding=theirs.padding, strides=theirs.strides, **options)


def _params(cell: Any, gru: bool) -> Params:
    """Keras's kernels are `(*kernel_size, in, gates)`, and its GRU's gates are z, r, n."""
    params = {
        name: np.moveaxis(weight_of(cell, theirs), (-1, -2), (0, 1))
        for name, theirs in (("weight_ih", "kernel"), ("weight_hh", "recurrent_kernel"))
    }
    if cell.use_bias:
        bias = weight_of(cell, "bias")
        params["bias_ih"], params["bias_hh"] = (
            bias if bias.ndim == 2 else (bias, np.zeros_like(bias))
        )
    for name, value in params.items() if gru else ():
        z, r, n = np.split(value, 3)
        params[name] = np.concatenate([r, z, n])
    return {name: jnp.asarray(value) for name, value in params.items()}
