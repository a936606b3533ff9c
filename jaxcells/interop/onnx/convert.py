"""From a model, or its file, to a layer and its params."""

import os
from typing import Any

from jaxcells.core.extras import require
from jaxcells.core.layer import Layer
from jaxcells.core.types import Params
from jaxcells.interop.onnx.cells import cell_and_params
from jaxcells.interop.onnx.graph import stacked_nodes
from jaxcells.interop.onnx.layers import ONNXBidirectional, ONNXRecurrence
from jaxcells.interop.onnx.node import STATES, Node
from jaxcells.interop.onnx.search import Found, chosen, recurrent_nodes
from jaxcells.interop.onnx.single import single_node
from jaxcells.layers.bidirectional import Bidirectional
from jaxcells.layers.chain import Chain
from jaxcells.layers.recurrence import Recurrence


def from_onnx(model: Any, *, node: str | int | None = None) -> tuple[Layer, Params]:
    """Convert an ONNX model that is a stack of RNN, GRU or LSTM nodes, or one node of any model.

    Without `node`, the rest of the graph may compute constants, change layouts, hand each node's
    output to the next, share an initial state out among the nodes and join their last states.

    An initial state or `sequence_lens` that depends on the model's inputs is given to the layer
    when it is called, as `state` or `lengths`. A constant, non-zero initial state becomes
    `train_state=True`.

    Args:
        model: An `onnx.ModelProto`, or the path of one.
        node: The name of a recurrent node, or its index among them in the order of the file, those
            in subgraphs included. That node alone is converted, whatever the model does around it.

    Returns:
        `(layer, params)`. The layer is a `Recurrence` or a `Bidirectional` for one node, and a
        `Chain` of those for several. It takes `(*batch, T, input_size)`, whatever the layout of
        the model, and returns every output and the last state.

    Raises:
        ValueError: If any part cannot be converted exactly. The message names it, and lists the
            model's recurrent nodes.

    Example:
        >>> import onnx
        >>> from jaxcells.interop.onnx import from_onnx
        >>> model = onnx.parser.parse_model('''<ir_version: 10, opset_import: ["" : 22]>
        ...     rnn (float[T, N, 1] X) => (float[T, 1, N, 1] Y)
        ...     <float[1, 1, 1] W = {1}, float[1, 1, 1] R = {2}>
        ...     { Y = RNN<hidden_size = 1, activations = ["Relu"]>(X, W, R) }''')
        >>> layer, params = from_onnx(model)  # h′ = relu(x + 2h)
        >>> print(layer(params, None, jnp.ones((4, 1)))[0][:, 0])
        [ 1.  3.  7. 15.]
    """
    model = _loaded(model)
    found = recurrent_nodes(model)
    try:
        nodes = _whole(model, found) if node is None else [single_node(model, chosen(found, node))]
        layers, params = zip(*(_layer(*one) for one in nodes), strict=True)
    except ValueError as error:
        advice = " Pass an index or a name as node= to convert one alone." * (node is None)
        listed = ", ".join(map(str, found))
        error.args = (f"{error}\nThe model's recurrent nodes are {listed}.{advice}",)
        raise
    if len(layers) == 1:
        return layers[0], params[0]
    chain = Chain(*layers)
    return chain, dict(zip(chain._children, params, strict=True))


def _loaded(model: Any) -> Any:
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
    if model.functions:
        return require("onnx.inliner", "onnx").inline_local_functions(model)
    return model


def _whole(model: Any, found: list[Found]) -> list[tuple[Node, dict[str, Any]]]:
    if any(len(one.place) > 1 for one in found):
        raise ValueError(
            "from_onnx: expected every recurrent node in the main graph, got one in a subgraph."
        )
    return stacked_nodes(model)


def _layer(node: Node, constants: dict[str, Any]) -> tuple[Layer, Params]:
    cell, params = cell_and_params(node, constants, 0)
    # From a first state of zeros, the plain layers give zeros at length 0 too.
    given = [role for role in STATES if role in node.inputs]
    starts_elsewhere = any(role not in constants or constants[role].any() for role in given)
    zeroes = starts_elsewhere and "sequence_lens" in node.inputs
    if node.directions == 1:
        reverse = node.direction == "reverse"
        return (ONNXRecurrence if zeroes else Recurrence)(cell, reverse=reverse), params
    backward, backward_params = cell_and_params(node, constants, 1)
    kind = ONNXBidirectional if zeroes else Bidirectional
    layer = kind(cell, None if backward == cell else backward)
    return layer, {"forward": params, "backward": backward_params}
