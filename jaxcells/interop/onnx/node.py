"""A recurrent node, and its attributes."""

import dataclasses
from typing import Any

import numpy as np

from jaxcells.core.extras import require

STANDARD_DOMAINS = ("", "ai.onnx")
WEIGHTS = ("W", "R", "B", "P")
STATES = ("initial_h", "initial_c")

_INPUTS = ("X", "W", "R", "B", "sequence_lens", *STATES, "P")
_OWN_ATTRIBUTES = {"RNN": (), "GRU": ("linear_before_reset",), "LSTM": ("input_forget",)}
_ATTRIBUTES = ("activation_alpha", "activation_beta", "activations", "direction", "hidden_size")
_CHOICES = {
    "direction": ("forward", "reverse", "bidirectional"),
    "layout": (0, 1),
    "input_forget": (0,),
}


@dataclasses.dataclass(frozen=True)
class Node:
    """A recurrent node. `inputs` maps ONNX's name of each input it has to the graph's."""

    proto: Any
    inputs: dict[str, str]
    attributes: dict[str, Any]

    @property
    def kind(self) -> str:
        """RNN, GRU or LSTM."""
        return self.proto.op_type

    @property
    def direction(self) -> str:
        """Forward, reverse or bidirectional."""
        return self.attributes.get("direction", "forward")

    @property
    def directions(self) -> int:
        """The length of the weights' first axis."""
        return 2 if self.direction == "bidirectional" else 1

    @property
    def batch_first(self) -> bool:
        """Whether the node's own inputs and outputs have the batch axis first."""
        return self.attributes.get("layout", 0) == 1

    def batch_second(self, array: np.ndarray) -> np.ndarray:
        """The node's X or initial state, with the batch as the second of its three axes."""
        return array.swapaxes(0, 1) if self.batch_first and array.ndim == 3 else array


def read_node(proto: Any) -> Node:
    """A recurrent node's inputs and attributes. Attributes that no cell has are refused."""
    names = _INPUTS if proto.op_type == "LSTM" else _INPUTS[:6]
    if len(proto.input) > len(names) or len(proto.input) < 3 or not all(proto.input[:3]):
        raise ValueError(
            f"from_onnx: expected the {proto.op_type} node to have the inputs X, W, R and at most "
            f"{', '.join(names[3:])}, got {list(proto.input)}."
        )
    inputs = {role: name for role, name in zip(names, proto.input, strict=False) if name}
    return Node(proto, inputs, _attributes(proto))


def is_recurrent(proto: Any) -> bool:
    """Whether an operator is ONNX's RNN, GRU or LSTM."""
    return proto.op_type in _OWN_ATTRIBUTES and proto.domain in STANDARD_DOMAINS


def _attributes(proto: Any) -> dict[str, Any]:
    value_of = require("onnx", "onnx").helper.get_attribute_value
    attributes = {attribute.name: _decoded(value_of(attribute)) for attribute in proto.attribute}
    for name, value in attributes.items():
        got = f"from_onnx: got {name}={value!r} on the {proto.op_type} node"
        if name not in (*_ATTRIBUTES, "layout", *_OWN_ATTRIBUTES[proto.op_type]):
            raise ValueError(f"{got}; expected no {name}, since the cells have no such option.")
        if value not in _CHOICES.get(name, (value,)):
            raise ValueError(f"{got}; expected {' or '.join(map(repr, _CHOICES[name]))}.")
    return attributes


def _decoded(value: Any) -> Any:
    if isinstance(value, list):
        return [_decoded(item) for item in value]
    return value.decode() if isinstance(value, bytes) else value
