"""One direction of a recurrent node as a cell and its params."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxcells.cells.gru import GRUCell
from jaxcells.cells.lstm import LSTMCell
from jaxcells.cells.rnn import RNNCell
from jaxcells.core.checks import check_representable
from jaxcells.core.layer import Layer
from jaxcells.core.types import Params
from jaxcells.interop.onnx.activations import activation_options
from jaxcells.interop.onnx.node import STATES, Node

# Where ONNX keeps each of our gates. Its orders are z, r, n and i, o, f, g; peepholes i, o, f.
_GATES = {"RNN": (0,), "GRU": (1, 0, 2), "LSTM": (0, 2, 3, 1)}
_PEEPHOLES = (0, 2, 1)


def cell_and_params(node: Node, constants: dict[str, Any], index: int) -> tuple[Layer, Params]:
    """Convert direction `index`, given the node's constant inputs."""
    gates, (_, rows, input_size) = _GATES[node.kind], constants["W"].shape
    _check_dtypes(constants)
    params = {
        "weight_ih": _reordered(constants["W"][index], gates),
        "weight_hh": _reordered(constants["R"][index], gates),
    }
    if "B" in constants:
        for name, bias in zip(
            ("bias_ih", "bias_hh"), np.split(constants["B"][index], 2), strict=True
        ):
            params[name] = _reordered(bias, gates)
    if "P" in constants:
        params["weight_ph"] = _reordered(constants["P"][index], _PEEPHOLES)
    initial = _initial_state(node, constants, index)
    options: dict[str, Any] = {"use_bias": "B" in constants, "train_state": bool(initial)}
    options |= activation_options(node, index)
    sizes = input_size, rows // len(gates)

    cell: Layer
    if node.kind == "RNN":
        cell = RNNCell(*sizes, **options)
    elif node.kind == "GRU":
        reset_after = bool(node.attributes.get("linear_before_reset", 0))
        cell = GRUCell(*sizes, reset_after=reset_after, **options)
    else:
        cell = LSTMCell(*sizes, peephole="P" in constants, **options)
    return cell, {name: jnp.asarray(value) for name, value in (params | initial).items()}


def checked_sizes(node: Node, constants: dict[str, Any]) -> tuple[int, int]:
    """The input size and the hidden size, once the shapes of all weights agree with them."""
    for role in ("W", "R"):
        if constants[role].ndim != 3:
            raise ValueError(
                f"from_onnx: expected {role} to have 3 axes, got shape {constants[role].shape}."
            )
    inputs = constants["W"].shape[-1]
    hidden = node.attributes.get("hidden_size", constants["R"].shape[-1])
    rows = len(_GATES[node.kind]) * hidden
    shapes = {"W": (rows, inputs), "R": (rows, hidden), "B": (2 * rows,), "P": (3 * hidden,)}
    for role, shape in shapes.items():
        if role in constants and constants[role].shape != (node.directions, *shape):
            raise ValueError(
                f"from_onnx: expected {role} of shape {(node.directions, *shape)} for a "
                f"{node.direction} {node.kind} of hidden_size {hidden}, "
                f"got {constants[role].shape}."
            )
    return inputs, hidden


def checked_state(node: Node, role: str, array: np.ndarray, hidden: int) -> np.ndarray:
    """An initial state as `(directions, batch, hidden)`."""
    state = node.batch_second(array)
    if state.ndim != 3 or state.shape[::2] != (node.directions, hidden) or not state.size:
        raise ValueError(
            f"from_onnx: expected {role} for {node.directions} direction(s) of {hidden} units, "
            f"got shape {array.shape}."
        )
    return state


def _reordered(array: np.ndarray, order: tuple[int, ...]) -> np.ndarray:
    blocks = np.split(array, len(order))
    return np.concatenate([blocks[i] for i in order])


def _check_dtypes(constants: dict[str, Any]) -> None:
    dtype = constants["W"].dtype
    if not jnp.issubdtype(dtype, jnp.floating) or any(v.dtype != dtype for v in constants.values()):
        got = ", ".join(f"{role} {value.dtype}" for role, value in constants.items())
        raise ValueError(f"from_onnx: expected constants of one floating dtype, got {got}.")
    check_representable("from_onnx", "weights of dtype", dtype)


def _initial_state(node: Node, constants: dict[str, Any], index: int) -> dict[str, np.ndarray]:
    """The params of a trained initial state; none if every direction starts from zeros."""
    nonzero = [role for role in STATES if role in constants and np.any(constants[role] != 0)]
    if not nonzero:
        return {}
    names = ("hidden_state", "memory") if node.kind == "LSTM" else ("hidden_state",)
    params = {}
    for role, name in zip(STATES, names, strict=False):
        if role in node.inputs and role not in constants:
            raise ValueError(
                f"from_onnx: got a constant, non-zero {nonzero[0]}, but {role} as an input of the "
                "model; expected both to be constants, or both inputs."
            )
        samples = constants.get(role, np.zeros_like(constants[nonzero[0]]))[index]
        if np.any(samples != samples[:1]):
            raise ValueError(
                f"from_onnx: got a constant {role} that differs between samples; expected one "
                "state for the whole batch, or an input of the model."
            )
        params[name] = samples[0]
    return params
