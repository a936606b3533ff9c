"""From a layer to a PyTorch module."""

import dataclasses
import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp

from jaxcells.cells.gru import GRUCell
from jaxcells.cells.lstm import LSTMCell
from jaxcells.cells.rnn import RNNCell
from jaxcells.core.checks import name_of
from jaxcells.core.extras import require
from jaxcells.core.layer import Layer
from jaxcells.core.types import Params
from jaxcells.interop.torch.arrays import as_tensor, host_copies
from jaxcells.interop.torch.layout import ACTIVATIONS, Layout
from jaxcells.layers.bidirectional import Bidirectional
from jaxcells.layers.chain import Chain
from jaxcells.layers.dropout import Dropout
from jaxcells.layers.recurrence import Recurrence

# Types are compared exactly, since a subclass may compute anything.
_KINDS: dict[type, str] = {RNNCell: "RNN", GRUCell: "GRU", LSTMCell: "LSTM"}

# The options of which PyTorch has one value only.
_FIXED = {
    "peephole": False,
    "layer_norm": False,
    "recurrent_dropout": 0,
    "reset_after": True,
    "train_state": False,
    "reverse": False,
    "merge": "concat",
    "return_sequence": True,
    "time_major": False,
    "broadcast_dims": (),
}

# The functions of its GRU and LSTM, each in all its spellings.
_GATED = {
    "activation": (jnp.tanh, jax.lax.tanh),
    "gate_activation": (jax.nn.sigmoid, jax.lax.logistic),
}


def to_torch(layer: Layer, params: Params) -> Any:
    """Convert a layer to a recurrent module of PyTorch: the inverse of `from_torch`.

    Args:
        layer: An `RNNCell`, `GRUCell` or `LSTMCell`, a `Recurrence` or `Bidirectional` of one, or a
            `Chain` of those that are alike, with the same `Dropout` or none between them.
        params: Its params, of one dtype.

    Returns:
        A PyTorch cell, or an `nn.RNN`, `nn.GRU` or `nn.LSTM` with `batch_first=True`. It holds
        copies of the params, on the CPU, and is in `eval()` mode, so dropout is off as it is in a
        call without a key. PyTorch's random state is left as it was.

    Example:
        >>> from jaxcells.interop.torch import to_torch
        >>> layer = jc.Bidirectional(jc.GRUCell(2, 4))
        >>> params, _ = jc.setup(jax.random.key(0), layer)
        >>> to_torch(layer, params)
        GRU(2, 4, batch_first=True, bidirectional=True)
    """
    torch = require("torch", "torch")
    layout, renamed = _layout_of(layer)
    layer._check_params(params)
    if renamed is not None:
        params = {new: params[old] for new, old in renamed.items()}
        params = params if len(renamed) > 1 else params["layer_0"]
    weights = {
        key: functools.reduce(operator.getitem, path, params) for key, path, _ in layout.weights()
    }
    tensors = {key: as_tensor(torch, a) for key, a in host_copies("to_torch", weights).items()}
    # On the meta device, the constructor draws no random numbers.
    module = getattr(torch.nn, layout.name)(**_arguments(layout), device="meta")
    module.load_state_dict(tensors, assign=True)
    return module.eval()


def _arguments(layout: Layout) -> dict[str, Any]:
    names = ["input_size", "hidden_size", "bias"]
    names += [name for name in ("nonlinearity", "proj_size") if getattr(layout, name)]
    if not layout.sequence:
        return {name: getattr(layout, name) for name in names}
    names += ["num_layers", "bidirectional", "dropout"]
    return {name: getattr(layout, name) for name in names} | {"batch_first": True}


def _layout_of(layer: Any) -> tuple[Layout, dict[str, str] | None]:
    """The layout; for a chain, also its own name for each child of `Layout.layer` with params."""
    if type(layer) is Chain:
        return _layout_of_chain(layer)
    if type(layer) in (Recurrence, Bidirectional):
        return _layout_of_sequence(layer), None
    layout = _layout_of_cell(layer)
    if layout.proj_size:
        raise ValueError(
            f"to_torch: nn.LSTMCell has no proj_size, got {layer!r}. Expected it in a Recurrence."
        )
    return layout, None


def _layout_of_chain(chain: Chain) -> tuple[Layout, dict[str, str]]:
    names, layouts = [], []
    gaps: list[list[float]] = [[]]  # the dropout rates before, between and after the layers
    for name, child in zip(chain._children, chain.layers, strict=True):
        if type(child) is Dropout:
            _check_fixed(child)
            gaps[-1] += [float(child.rate)] if child.rate else []
        elif type(child) in (Recurrence, Bidirectional):
            names.append(name)
            layouts.append(_layout_of_sequence(child))
            gaps.append([])
        else:
            raise TypeError(
                "to_torch: expected a Chain of Recurrence or Bidirectional layers and Dropout, got "
                f"{child!r} as {name}. Convert the recurrent layers on their own."
            )
    between = gaps[1:-1]
    if not layouts or gaps[0] or gaps[-1] or any(len(g) > 1 or g != between[0] for g in between):
        raise ValueError(
            "to_torch: expected one Dropout of the same rate between all recurrent layers and "
            f"nowhere else, or none at all, got {chain!r}."
        )
    first = layouts[0]
    for depth, (name, layout) in enumerate(zip(names, layouts, strict=True)):
        _check_same(name, layout, dataclasses.replace(first, input_size=first.input_size_at(depth)))
    rate = between[0][0] if any(between) else 0.0
    renamed = {f"layer_{2 * i if rate else i}": name for i, name in enumerate(names)}
    return dataclasses.replace(first, num_layers=len(layouts), dropout=rate), renamed


def _layout_of_sequence(layer: Any) -> Layout:
    _check_fixed(layer)
    layout, both = _layout_of_cell(layer.cell), type(layer) is Bidirectional
    if both and layer.backward_cell is not None:
        _check_same("backward_cell", _layout_of_cell(layer.backward_cell), layout)
    return dataclasses.replace(layout, sequence=True, bidirectional=both)


def _layout_of_cell(cell: Any) -> Layout:
    if type(cell) not in _KINDS:
        raise TypeError(
            "to_torch: expected exactly an RNNCell, GRUCell or LSTMCell, a Recurrence or "
            f"Bidirectional of one, or a Chain of those two, got {name_of(cell)}."
        )
    _check_fixed(cell)
    for option, known in () if type(cell) is RNNCell else _GATED.items():
        if getattr(cell, option) not in known:
            raise ValueError(f"to_torch: expected {option}={known[0].__name__}, got {cell!r}.")
    proj_size = int(getattr(cell, "proj_size", None) or 0)
    if proj_size >= cell.hidden_size:
        raise ValueError(f"to_torch: expected a proj_size below hidden_size, got {cell!r}.")
    return Layout(
        kind=_KINDS[type(cell)],
        sequence=False,
        input_size=int(cell.input_size),
        hidden_size=int(cell.hidden_size),
        bias=bool(cell.use_bias),
        nonlinearity=_nonlinearity(cell) if type(cell) is RNNCell else None,
        proj_size=proj_size,
    )


def _nonlinearity(cell: RNNCell) -> str:
    for name, function in (*ACTIVATIONS.items(), ("tanh", jax.nn.tanh)):
        if cell.activation is function:
            return name
    raise ValueError(f"to_torch: expected the activation jnp.tanh or jax.nn.relu, got {cell!r}.")


def _check_fixed(layer: Layer) -> None:
    for option, expected in _FIXED.items():
        if (value := getattr(layer, option, expected)) != expected:
            raise ValueError(
                f"to_torch: expected {option}={expected!r}, got {option}={value!r} in {layer!r}."
            )


def _check_same(name: str, layout: Layout, expected: Layout) -> None:
    for option, value in vars(layout).items():
        if value != getattr(expected, option):
            raise ValueError(
                "to_torch: the layers and directions of a PyTorch module are alike, so expected "
                f"{option}={getattr(expected, option)!r} in {name}, got {value!r}."
            )
