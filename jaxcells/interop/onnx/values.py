"""Evaluating the operators around the recurrent nodes, with a record of what each value follows.

An input of the model, or an output of a node, is stood in for by an array of numbers that occur
nowhere else. Only operators that move entries may touch it, so the result shows where they went.
"""

import itertools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple, NoReturn

import numpy as np

from jaxcells.core.extras import require
from jaxcells.interop.onnx.node import STANDARD_DOMAINS, WEIGHTS, Node
from jaxcells.interop.onnx.search import subgraphs
from jaxcells.interop.onnx.sizes import TRIALS, fixed_sizes

LAYOUT = ("Identity", "Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze")
CUTTING = ("Gather", "Slice", "Split")
# What exporters use to work out a shape from another, and to fill it with a constant.
_ARITHMETIC = (*CUTTING, "Add", "Mul", "Equal", "Where")
_FILLING = ("Concat", "Expand", "Tile", "ConstantOfShape")
_RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")


class Value(NamedTuple):
    """A tensor of the graph. It is a constant if it has no `source` and is not `sized`."""

    array: np.ndarray
    source: str | None = None  # the stand-in whose entries it holds; of several, the first
    sized: bool = False  # whether it depends on the shape of a stand-in
    cut: Any = None  # an operator that took a part of it, which only an initial state may be


class Values:
    """The tensors of a graph by name, at one of the `TRIALS` of its free axes."""

    def __init__(self, model: Any, trial: tuple[int, int] = TRIALS[0]) -> None:
        opsets = [o.version for o in model.opset_import if o.domain in STANDARD_DOMAINS]
        if not opsets or opsets[0] < 7:
            raise ValueError(f"from_onnx: expected opset 7 or later, got {opsets or 'none'}.")
        self.known: dict[str, Value] = {}
        self.inputs: dict[str, Any] = {}  # what each input of the model is declared as
        self._opset, self._trial, self._entries = opsets[0], trial, 0

    def __getitem__(self, name: str) -> Value:
        if name not in self.known:
            raise ValueError(
                f"from_onnx: expected {name!r} to be an input, a dense initialiser or the output "
                "of an earlier node, but it is none of them."
            )
        return self.known[name]

    def add_initializer(self, tensor: Any) -> None:
        """Read a stored tensor."""
        onnx = require("onnx", "onnx")
        if onnx.external_data_helper.uses_external_data(tensor):
            raise ValueError(
                f"from_onnx: got {tensor.name!r} as a reference to another file; expected its "
                "data. Pass the path of the model."
            )
        self.known[tensor.name] = Value(onnx.numpy_helper.to_array(tensor))

    def add_input(self, info: Any) -> None:
        """Stand in for a tensor of a declared type."""
        declared, free = info.type.tensor_type, itertools.count(*self._trial)
        integer = _is_index_type(declared.elem_type)
        sizes = fixed_sizes(info)
        if not declared.HasField("shape"):
            sizes = [0] if integer else [0, 0, 0]
        shape = [size if size > 0 else next(free) for size in sizes]
        self.known[info.name] = Value(self.fresh(shape, np.int64 if integer else float), info.name)
        self.inputs[info.name] = info

    def fresh(self, shape: Iterable[int], dtype: Any = float) -> np.ndarray:
        """An array of distinct numbers that no other stand-in holds."""
        shape, start = tuple(shape), self._entries
        self._entries += math.prod(shape)
        return np.arange(start, self._entries, dtype=dtype).reshape(shape)

    def weights(self, node: Node) -> dict[str, np.ndarray]:
        """The weights that the node has."""
        weights = {role: self[node.inputs[role]] for role in WEIGHTS if role in node.inputs}
        for role, value in weights.items():
            if value.source or value.sized:
                refuse_weight(node, role)
        return {role: value.array for role, value in weights.items()}

    def evaluate(self, proto: Any) -> None:
        """Add the outputs of an operator. One that computes with the data is refused."""
        if self._is_idle_dropout(proto):
            self.known[proto.output[0]] = self[proto.input[0]]
            return
        inputs = {name: self[name] for name in proto.input if name}
        operands = [inputs[name] for name in proto.input if name]
        cut = None
        if not _keeps_everything(proto, operands):
            if not self._cuts_a_state(proto, operands):
                refuse_operator(proto)
            cut = proto
        arrays = _run(proto, {name: value.array for name, value in inputs.items()}, self._opset)
        held = [] if proto.op_type == "Shape" else operands
        source = held[0].source if held else None
        sized = any(v.sized or v.source for v in operands) and not self._counts_units(proto)
        cut = next((value.cut for value in held if value.cut is not None), cut)
        for name, array in zip(proto.output, arrays, strict=True):
            self.known[name] = Value(np.asarray(array), source, sized, cut)

    def _is_idle_dropout(self, proto: Any) -> bool:
        if proto.op_type != "Dropout" or proto.domain not in STANDARD_DOMAINS or not proto.input:
            return False
        training = [self[name] for name in proto.input[2:] if name]
        return not any(mode.source or mode.sized or mode.array.any() for mode in training)

    def _counts_units(self, proto: Any) -> bool:
        """Whether it gives only the size of an input's last axis, and the model fixes that."""
        if proto.op_type != "Shape" or proto.input[0] not in self.inputs:
            return False
        sizes = fixed_sizes(self.inputs[proto.input[0]])
        start = next((a.i for a in proto.attribute if a.name == "start"), 0)
        return len(sizes) == 3 and start in (2, -1) and sizes[2] > 0

    def _cuts_a_state(self, proto: Any, operands: list[Value]) -> bool:
        """Whether it takes a fixed part of an input, or of a constant spread over the batch."""
        if proto.op_type not in CUTTING or is_opaque(proto):
            return False
        data, *where = operands
        fixed = not any(value.source or value.sized for value in where)
        return fixed and (data.source is None or data.source in self.inputs)


def is_opaque(proto: Any) -> bool:
    """Whether an operator's inputs alone do not tell us its outputs."""
    custom = proto.domain not in STANDARD_DOMAINS
    return custom or bool(subgraphs(proto)) or proto.op_type.startswith(_RANDOM)


def refuse_operator(proto: Any) -> NoReturn:
    """Raise for an operator that is no part of a recurrent layer."""
    raise ValueError(
        f"from_onnx: got {_label(proto)}, which the layer would leave out. Expected only constants "
        "and changes of layout around the recurrent nodes."
    )


def refuse_weight(node: Node, role: str) -> NoReturn:
    """Raise for a weight that is not a constant."""
    raise ValueError(
        f"from_onnx: expected {role} ({node.inputs[role]!r}) to be stored in the model, got a "
        "value that is known only when the model runs. Make it an initialiser."
    )


def _label(proto: Any) -> str:
    return f"the {proto.op_type} node that gives {', '.join(map(repr, proto.output))}"


def _run(proto: Any, feeds: dict[str, np.ndarray], opset: int) -> list[Any]:
    evaluator = require("onnx.reference", "onnx").ReferenceEvaluator
    helper = require("onnx", "onnx").helper
    ends = [map(helper.make_empty_tensor_value_info, names) for names in (feeds, proto.output)]
    graph = helper.make_graph([proto], "operator", *map(list, ends))
    try:
        return evaluator(graph, opsets={proto.domain: opset}).run(None, feeds)
    except Exception as error:
        raise ValueError(f"from_onnx: could not evaluate {_label(proto)}: {error}") from error


def _keeps_everything(proto: Any, operands: list[Value]) -> bool:
    """Whether it works on constants, shapes or zeros, or else moves every entry of the data."""
    kind = proto.op_type
    if is_opaque(proto):
        return False
    if kind == "Shape" or not any(value.source or value.sized for value in operands):
        return True
    if kind == "Cast":
        to_index = any(a.name == "to" and _is_index_type(a.i) for a in proto.attribute)
        return to_index and operands[0].array.dtype.kind == "i"
    if any(value.source for value in operands[1:]):
        return kind == "Concat" and all(value.source for value in operands)
    if operands[0].source:
        return kind in LAYOUT or (kind == "Concat" and len(operands) == 1)
    if kind in _ARITHMETIC:
        # Zeros are zeros at any size, as when one initial state is cut from a larger one.
        return all(value.array.dtype.kind in "ib" or not value.array.any() for value in operands)
    return kind in (*LAYOUT, *_FILLING)


def _is_index_type(element_type: int) -> bool:
    types = require("onnx", "onnx").TensorProto
    return element_type in (types.INT32, types.INT64)
