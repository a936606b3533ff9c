"""From a model, or its file, to a layer and its params."""

import os
from typing import Any

from jaxcells.core.extras import require
from jaxcells.core.layer import Layer
from jaxcells.core.types import Params
from jaxcells.interop.onnx.cells import cell_and_params
from jaxcells.interop.onnx.graph import constant_inputs
from jaxcells.interop.onnx.node import Node, find_node
from jaxcells.layers.bidirectional import Bidirectional
from jaxcells.layers.recurrence import Recurrence


def from_onnx(model: Any) -> tuple[Layer, Params]:
    """Convert an ONNX model with one RNN, GRU or LSTM node.

    The rest of the graph may compute constants and change the layout of the node's inputs and
    outputs. An initial state or `sequence_lens` that is an input of the model is given to the layer
    when it is called, as `state` or `lengths`. A constant, non-zero initial state becomes
    `train_state=True`.

    Args:
        model: An `onnx.ModelProto`, or the path of one.

    Returns:
        `(layer, params)`. The layer is a `Recurrence` or a `Bidirectional`. It takes `(*batch, T,
        input_size)`, whatever the layout of the model, and returns every output and the last state.

    Raises:
        ValueError: If any part of the model cannot be converted exactly. The message names it.
    """
    onnx = require("onnx", "onnx")
    if isinstance(model, str | os.PathLike):
        try:
            model = onnx.load(model)
        except require("google.protobuf.message", "onnx").DecodeError as error:
            raise ValueError(
                f"from_onnx: expected an ONNX model in {os.fspath(model)!r}, got other data."
            ) from error
    if not isinstance(model, onnx.ModelProto):
        raise TypeError(
            f"from_onnx: expected an onnx.ModelProto or a path, got {type(model).__name__}."
        )
    node = find_node(model)
    return _layer(node, constant_inputs(model, node))


def _layer(node: Node, constants: dict[str, Any]) -> tuple[Layer, Params]:
    cell, params = cell_and_params(node, constants, 0)
    if node.directions == 1:
        return Recurrence(cell, reverse=node.direction == "reverse"), params
    backward, backward_params = cell_and_params(node, constants, 1)
    layer = Bidirectional(cell, None if backward == cell else backward)
    return layer, {"forward": params, "backward": backward_params}
