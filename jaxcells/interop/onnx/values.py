"""Evaluating the operators around the recurrent node, with a record of what each value follows.

An input of the model, or an output of the node, is stood in for by an array of distinct numbers.
Only operators that keep every entry may touch it, so the result shows how it was rearranged.
"""

import itertools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from jaxcells.core.extras import require
from jaxcells.interop.onnx.node import STANDARD_DOMAINS

_LAYOUT = ("Identity", "Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze")
# What exporters use to work out a shape from another, and to fill it with a constant.
_ARITHMETIC = ("Gather", "Slice", "Add", "Mul", "Equal", "Where")
_FILLING = ("Concat", "Expand", "Tile", "ConstantOfShape")
_RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")


class Value(NamedTuple):
    """A tensor of the graph. It is a constant if it has no `source` and is not `sized`."""

    array: np.ndarray
    source: str | None = None  # the stand-in whose entries it holds
    sized: bool = False  # whether it depends on the shape of a stand-in


def stand_in(name: str, shape: Iterable[int], dtype: Any = np.float64) -> Value:
    """An array of distinct numbers."""
    shape = tuple(shape)
    return Value(np.arange(math.prod(shape), dtype=dtype).reshape(shape), name)


def starting_values(graph: Any) -> dict[str, Value]:
    """The initialisers, and a stand-in for each other input."""
    onnx, values = require("onnx", "onnx"), {}
    for tensor in graph.initializer:
        if onnx.external_data_helper.uses_external_data(tensor):
            raise ValueError(
                f"from_onnx: got {tensor.name!r} as a reference to another file; expected its "
                "data. Pass the path of the model."
            )
        values[tensor.name] = Value(onnx.numpy_helper.to_array(tensor))
    for info in graph.input:
        if info.name not in values:
            declared, free = info.type.tensor_type, itertools.count(5, 2)
            integer = _is_index_type(declared.elem_type)
            sizes = [axis.dim_value for axis in declared.shape.dim]
            if not declared.HasField("shape"):
                sizes = [0] if integer else [0, 0, 0]
            shape = [size if size > 0 else next(free) for size in sizes]
            values[info.name] = stand_in(info.name, shape, np.int64 if integer else np.float64)
    return values


def look_up(values: dict[str, Value], name: str) -> Value:
    """The value called `name`."""
    if name not in values:
        raise ValueError(
            f"from_onnx: expected {name!r} to be an input, a dense initialiser or the output of an "
            "earlier node, but it is none of them."
        )
    return values[name]


def evaluate(proto: Any, values: dict[str, Value], opset: int) -> dict[str, Value]:
    """The outputs of an operator. One that computes with the data is refused."""
    inputs = {name: look_up(values, name) for name in proto.input if name}
    label = f"the {proto.op_type} node that gives {', '.join(map(repr, proto.output))}"
    operands = list(inputs.values())
    if not _is_allowed(proto, operands):
        raise ValueError(
            f"from_onnx: got {label}, which the layer would leave out. Expected only constants and "
            "changes of layout around the recurrent node; onnx.utils.extract_model can cut it out."
        )
    evaluator = require("onnx.reference", "onnx").ReferenceEvaluator
    helper = require("onnx", "onnx").helper
    ends = [map(helper.make_empty_tensor_value_info, names) for names in (inputs, proto.output)]
    graph = helper.make_graph([proto], "operator", *map(list, ends))
    try:
        feeds = {name: value.array for name, value in inputs.items()}
        arrays = evaluator(graph, opsets={proto.domain: opset}).run(None, feeds)
    except Exception as error:
        raise ValueError(f"from_onnx: could not evaluate {label}: {error}") from error
    source = operands[0].source if operands and proto.op_type != "Shape" else None
    sized = any(value.sized or value.source for value in operands)
    return {
        name: Value(np.asarray(array), source, sized)
        for name, array in zip(proto.output, arrays, strict=True)
    }


def _is_allowed(proto: Any, operands: list[Value]) -> bool:
    kind = proto.op_type
    has_subgraph = any(attribute.HasField("g") for attribute in proto.attribute)
    if proto.domain not in STANDARD_DOMAINS or has_subgraph or kind.startswith(_RANDOM):
        return False
    if kind == "Shape" or not any(value.source or value.sized for value in operands):
        return True
    if kind == "Cast":
        to_index = any(a.name == "to" and _is_index_type(a.i) for a in proto.attribute)
        return to_index and operands[0].array.dtype.kind == "i"
    if any(value.source for value in operands[1:]):
        return False
    if operands[0].source:
        return kind in _LAYOUT
    if kind in _ARITHMETIC:
        # Zeros are zeros at any size, as when one initial state is cut from a larger one.
        return all(value.array.dtype.kind in "ib" or not value.array.any() for value in operands)
    return kind in (*_LAYOUT, *_FILLING)


def _is_index_type(element_type: int) -> bool:
    types = require("onnx", "onnx").TensorProto
    return element_type in (types.INT32, types.INT64)
