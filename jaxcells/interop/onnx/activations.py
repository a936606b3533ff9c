"""A recurrent node's `activations` as the options of a cell."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells.core.types import Activation
from jaxcells.interop.onnx.node import Node

# For one direction: of the gates, of the candidate, and of an LSTM's memory on its way out.
_DEFAULTS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
_FUNCTIONS: dict[str, Activation] = {
    "Tanh": jnp.tanh,
    "Relu": jax.nn.relu,
    "Sigmoid": jax.nn.sigmoid,
    "Softplus": jax.nn.softplus,
    "Softsign": jax.nn.soft_sign,
}


@dataclasses.dataclass(frozen=True)
class HardSigmoid:  # Pickles name this class and its module.
    """ONNX's hard sigmoid. That of JAX has the slope 1/6."""

    alpha: float = 0.2
    beta: float = 0.5

    def __call__(self, x: Array) -> Array:
        """Return alpha x + beta, clipped to [0, 1]."""
        return jnp.clip(self.alpha * x + self.beta, 0, 1)


def activation_options(node: Node, index: int) -> dict[str, Any]:
    """The keywords that give the cell of direction `index` the node's activations."""
    count = len(_DEFAULTS[node.kind])
    functions = _functions(node)[index * count : (index + 1) * count]
    if node.kind == "RNN":
        return {"activation": functions[0]}
    if functions[1] != functions[-1]:
        raise ValueError(
            f"{_got(node)}; expected the second and third of a direction to be the same, since "
            "LSTMCell has one activation for the candidate and the memory."
        )
    return {"gate_activation": functions[0], "activation": functions[1]}


def _functions(node: Node) -> list[Activation]:
    default = _DEFAULTS[node.kind] * node.directions
    known = [*_FUNCTIONS, *["HardSigmoid"] * (node.kind != "RNN")]
    spelling = {name.lower(): name for name in known}
    names = [spelling.get(name.lower(), "") for name in node.attributes.get("activations", default)]
    if node.kind == "RNN" and names == ["Tanh", "Tanh"]:  # ONNX's default, even for one direction
        names = default
    if len(names) != len(default) or not all(names):
        raise ValueError(
            f"{_got(node)}; expected, for each direction, {len(_DEFAULTS[node.kind])} of "
            f"{', '.join(known)}."
        )
    hard = iter(_hard_sigmoids(node, names.count("HardSigmoid")))
    return [_FUNCTIONS.get(name) or next(hard) for name in names]


def _hard_sigmoids(node: Node, count: int) -> list[Activation]:
    """Only they take an alpha and a beta, so they consume the node's lists in order."""
    options: list[dict[str, float]] = [{} for _ in range(count)]
    for name in ("alpha", "beta"):
        values = node.attributes.get(f"activation_{name}")
        if count and values:
            if len(values) != count:
                raise ValueError(
                    f"{_got(node)}, with activation_{name}={values}; expected one {name} for each "
                    "HardSigmoid, or none."
                )
            options = [one | {name: value} for one, value in zip(options, values, strict=True)]
    return [HardSigmoid(**one) for one in options]


def _got(node: Node) -> str:
    return (
        f"from_onnx: got activations={node.attributes['activations']} on a {node.direction} "
        f"{node.kind} node"
    )
