"""Checking that a graph does no more than its recurrent node, and finding the node's constants."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxcells.interop.onnx.cells import checked_sizes
from jaxcells.interop.onnx.node import STANDARD_DOMAINS, STATES, WEIGHTS, Node
from jaxcells.interop.onnx.values import Value, evaluate, look_up, stand_in, starting_values


def constant_inputs(model: Any, node: Node) -> dict[str, np.ndarray]:
    """The node's weights and constant initial states, the latter `(directions, batch, hidden)`."""
    opsets = [opset.version for opset in model.opset_import if opset.domain in STANDARD_DOMAINS]
    if not opsets or opsets[0] < 7:
        raise ValueError(f"from_onnx: expected opset 7 or later, got {opsets or 'none'}.")
    values = starting_values(model.graph)
    constants: dict[str, np.ndarray] = {}
    layouts: dict[str | None, list[np.ndarray]] = {}
    for proto in model.graph.node:
        if proto != node.proto:
            values |= evaluate(proto, values, opsets[0])
            continue
        constants = _weights(node, values)
        input_size, hidden = checked_sizes(node, constants)
        steps, batch = _sequence_sizes(model.graph, node, values, input_size)
        _check_lengths(model.graph, node, values, steps)
        constants |= _states(node, values, (node.directions, batch, hidden))
        for index, name in enumerate(proto.output):
            if name:
                shape = (steps,) * (index == 0) + (node.directions, batch, hidden)
                values[name], layouts[name] = _output(node, name, shape)
    for output in model.graph.output:
        value = look_up(values, output.name)
        if not _is_among(value.array, layouts.get(value.source, [])):
            raise ValueError(
                f"from_onnx: expected the output {output.name!r} to be an output of the "
                f"{node.kind} node, time-first or batch-first with its units last, got something "
                f"else of shape {value.array.shape}."
            )
    return constants


def _weights(node: Node, values: dict[str, Value]) -> dict[str, np.ndarray]:
    weights = {role: look_up(values, node.inputs[role]) for role in WEIGHTS if role in node.inputs}
    for role, value in weights.items():
        if value.source or value.sized:
            raise ValueError(
                f"from_onnx: expected {role} ({node.inputs[role]!r}) to be stored in the model, "
                "got a value that depends on the model's inputs. Make it an initialiser."
            )
    return {role: value.array for role, value in weights.items()}


def _sequence_sizes(graph: Any, node: Node, values: dict[str, Value], size: int) -> tuple[int, int]:
    """The number of steps and of samples in X."""
    x = _model_input(node, values, "X", 3)
    if x.array.shape[-1] != size and _has_fixed_size(graph, x, slice(-1, None)):
        raise ValueError(
            f"from_onnx: expected X to have {size} features, like W, got {x.array.shape[-1]}."
        )
    first, second, _ = x.array.shape
    return (second, first) if node.batch_first else (first, second)


def _check_lengths(graph: Any, node: Node, values: dict[str, Value], steps: int) -> None:
    if "sequence_lens" not in node.inputs:
        return
    lengths = look_up(values, node.inputs["sequence_lens"])
    if lengths.source:
        _model_input(node, values, "sequence_lens", 1)
    elif np.any(lengths.array != steps) or not _has_fixed_size(graph, values[node.inputs["X"]]):
        raise ValueError(
            f"from_onnx: got sequence_lens fixed in the model, as {lengths.array}; a layer holds "
            "no lengths. Expected an input of the model, to be passed as lengths= in a call."
        )


def _states(node: Node, values: dict[str, Value], shape: tuple[int, ...]) -> dict[str, np.ndarray]:
    states = {}
    for role in filter(node.inputs.__contains__, STATES):
        value = look_up(values, node.inputs[role])
        if value.source:
            _model_input(node, values, role, 3)
            continue
        state = value.array
        if node.batch_first and state.ndim == 3:
            state = state.swapaxes(0, 1)
        if state.ndim != 3 or state.shape[::2] != shape[::2] or not state.size:
            raise ValueError(
                f"from_onnx: expected {role} for {shape[0]} direction(s) of {shape[2]} units, "
                f"got shape {value.array.shape}."
            )
        states[role] = state
    return states


def _model_input(node: Node, values: dict[str, Value], role: str, ndim: int) -> Value:
    """An input of the node, which must be one of the model's up to its layout."""
    value = look_up(values, node.inputs[role])
    array = value.array
    if role in STATES and value.source == values[node.inputs["X"]].source:
        raise ValueError(f"from_onnx: got {role} made from X; expected an input of its own.")
    if value.source and array.ndim == ndim:
        layouts = [array, array.swapaxes(0, 1)] if ndim == 3 else [array]
        if _is_among(values[value.source].array, layouts):
            return value
    raise ValueError(
        f"from_onnx: expected {role} ({node.inputs[role]!r}) to be an input of the model, "
        f"time-first or batch-first with {ndim} axes, got something else of shape {array.shape}."
    )


def _output(node: Node, name: str, shape: tuple[int, ...]) -> tuple[Value, list[np.ndarray]]:
    """A stand-in for an output, `([T,] directions, batch, hidden)`, and its acceptable layouts."""
    time_first = stand_in(name, shape).array
    batch_first = np.moveaxis(time_first, -2, 0)
    joinable = [time_first.swapaxes(-3, -2), batch_first]
    joined = [array.reshape(*array.shape[:-2], -1) for array in joinable]
    own = batch_first if node.batch_first else time_first
    return Value(own, name), [time_first, *joinable, *joined]


def _is_among(array: np.ndarray, layouts: Iterable[np.ndarray]) -> bool:
    return any(np.array_equal(array.squeeze(), layout.squeeze()) for layout in layouts)


def _has_fixed_size(graph: Any, value: Value, axes: slice = slice(None)) -> bool:
    """Whether the model declares the size of these axes of the input that `value` comes from."""
    (info,) = (info for info in graph.input if info.name == value.source)
    sizes = [axis.dim_value for axis in info.type.tensor_type.shape.dim][axes]
    return bool(sizes) and min(sizes) > 0
