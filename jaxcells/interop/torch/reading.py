"""From a PyTorch module or its `state_dict` to a layer."""

import re
import sys
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcells.core.checks import check_choice, check_representable, check_shape, name_of
from jaxcells.core.layer import Layer
from jaxcells.core.types import Params
from jaxcells.interop.torch.arrays import host_copies
from jaxcells.interop.torch.layout import ACTIVATIONS, GATES, Layout
from jaxcells.layers.chain import Chain

_KEY = re.compile(
    r"(?P<name>weight_(ih|hh|hr)|bias_(ih|hh))(_l(?P<depth>\d+)(?P<reverse>_reverse)?)?"
)


def from_torch(module: Any, *, nonlinearity: str | None = None) -> tuple[Layer, Params]:
    """Convert a recurrent module of PyTorch, or its `state_dict`.

    Args:
        module: An `nn.RNN`, `nn.GRU` or `nn.LSTM`, one of their cells, or the `state_dict` of any
            of these. One of NumPy arrays needs no PyTorch. A `state_dict` does not record dropout.
        nonlinearity: `"tanh"` or `"relu"`. The `state_dict` of a plain RNN needs it.

    Returns:
        `(layer, params)`. The layer is batch-first: a cell for a cell, a `Recurrence` or a
        `Bidirectional` for one layer, and for several a `Chain` of those, with a `Dropout` between
        them if the module has dropout. The params are copies, in the dtype of the weights.

    Example:
        >>> import torch
        >>> from jaxcells.interop.torch import from_torch
        >>> module, xs = torch.nn.GRU(2, 4, batch_first=True), torch.ones(3, 5, 2)
        >>> layer, params = from_torch(module)
        >>> ys, _ = layer(params, None, xs.numpy())
        >>> layer, np.allclose(ys, module(xs)[0].detach().numpy(), atol=1e-5)
        (Recurrence(GRUCell(2, 4)), True)
    """
    if nonlinearity is not None:
        check_choice("from_torch", "nonlinearity", nonlinearity, tuple(ACTIVATIONS))
    if isinstance(module, Mapping):
        layout, weights = _layout_of_state_dict(module, nonlinearity), module
    else:
        layout = _layout_of_module(module)
        weights = dict(module.named_parameters(remove_duplicate=False))
        weights |= dict(module.named_buffers(remove_duplicate=False))
    if nonlinearity not in (None, layout.nonlinearity):
        has = repr(layout.nonlinearity) if layout.nonlinearity else "no such option"
        raise ValueError(
            f"from_torch: got nonlinearity={nonlinearity!r}, but this nn.{layout.name} has {has}."
        )
    _check_keys(layout, weights)
    arrays, layer = host_copies("from_torch", weights), layout.layer()
    params: dict[str, Any] = {n: {} for n in layer._children} if isinstance(layer, Chain) else {}
    for key, (*parents, name), shape in layout.weights():
        check_shape(f"from_torch (nn.{layout.name})", key, arrays[key], shape)
        branch = params
        for parent in parents:
            branch = branch.setdefault(parent, {})
        branch[name] = _unrounded(arrays[key])
    return layer, params


def _unrounded(array: np.ndarray) -> jax.Array:
    advice = ", or round them yourself, as with module.float()"
    check_representable("from_torch", "weights in", array.dtype, advice)
    return jnp.asarray(array)


def _check_keys(layout: Layout, weights: Mapping[str, Any]) -> None:
    expected = [key for key, _, _ in layout.weights()]
    faults = {
        "missing": [key for key in expected if key not in weights],
        "unexpected": [key for key in weights if key not in expected],
    }
    if got := " and ".join(f"{what} keys {keys}" for what, keys in faults.items() if keys):
        raise ValueError(f"from_torch: expected the weights of an nn.{layout.name}, got {got}.")


def _layout_of_module(module: Any) -> Layout:
    torch: Any = sys.modules.get("torch")  # Whoever has a module has imported it.
    names = [kind + suffix for kind in GATES for suffix in ("", "Cell")]
    name = next((n for n in names if torch and isinstance(module, getattr(torch.nn, n))), None)
    if name is None:
        raise TypeError(
            f"from_torch: expected one of torch.nn's {', '.join(names)}, or its state_dict, got "
            f"{type(module).__module__}.{type(module).__name__}. Of a larger model, pass the "
            "recurrent submodule."
        )
    _check_unmodified(module, getattr(torch.nn, name))
    kind = name.removesuffix("Cell")
    options = ["input_size", "hidden_size", "bias"]
    if kind == name:
        options += ["proj_size", "num_layers", "bidirectional", "dropout"]
    nonlinearity = None
    if kind == "RNN":
        # `nn.RNN` computes by its mode, whatever its attribute `nonlinearity` was later set to.
        nonlinearity = module.mode[len("RNN_") :].lower() if kind == name else module.nonlinearity
        check_choice("from_torch", "nonlinearity", nonlinearity, tuple(ACTIVATIONS))
    values = {option: getattr(module, option) for option in options}
    values["bias"] = bool(values["bias"])
    return Layout(kind=kind, sequence=kind == name, nonlinearity=nonlinearity, **values)


def _check_unmodified(module: Any, base: Any) -> None:
    """Refuse whatever could make the module compute something else than its base class."""
    for method in ("forward", "__call__"):
        if getattr(getattr(module, method), "__func__", None) is not getattr(base, method):
            raise TypeError(
                f"from_torch: expected the computation of nn.{base.__name__}, got a "
                f"{name_of(module)} that overrides {method}. To take the weights alone, pass its "
                "state_dict()."
            )
    if parametrised := list(getattr(module, "parametrizations", ())):
        raise ValueError(
            f"from_torch: expected plain weights, got parametrizations of {parametrised}. "
            "torch.nn.utils.parametrize.remove_parametrizations keeps their present values."
        )
    if module._forward_hooks or module._forward_pre_hooks:
        raise ValueError(
            f"from_torch: expected a module without forward hooks, got a {name_of(module)} with "
            "some. Remove them first; for those of pruning and weight_norm, torch.nn.utils has "
            "prune.remove and remove_weight_norm."
        )


def _layout_of_state_dict(weights: Mapping[str, Any], nonlinearity: str | None) -> Layout:
    """Read the options off the keys and the first layer's shapes. The rest is checked later."""
    keys = [match for key in weights if (match := _KEY.fullmatch(str(key)))]
    if not keys:
        raise ValueError(
            "from_torch: expected a state_dict with keys such as 'weight_ih_l0' or 'weight_ih', "
            f"got {list(weights)}. Of a larger model, pass the recurrent submodule's keys, without "
            "their prefix."
        )
    depths = {key["depth"] for key in keys} - {None}
    names, suffix = {key["name"] for key in keys}, "_l0" if depths else ""
    _, input_size = _matrix_shape(weights, f"weight_ih{suffix}")
    rows, hidden_size = _matrix_shape(weights, f"weight_hh{suffix}")
    kind = next((kind for kind, gates in GATES.items() if rows == gates * hidden_size), None)
    proj_size = 0
    if depths and "weight_hr" in names:
        kind, (proj_size, hidden_size) = "LSTM", _matrix_shape(weights, "weight_hr_l0")
    if kind is None:
        raise ValueError(
            f"from_torch: expected weight_hh{suffix} of shape (H, H), (3H, H) or (4H, H), got "
            f"{(rows, hidden_size)}. An LSTM with proj_size also needs weight_hr_l0."
        )
    if kind == "RNN" and nonlinearity is None:
        raise ValueError(
            "from_torch: got the state_dict of a plain RNN, which does not record its activation. "
            "Expected nonlinearity='tanh' (PyTorch's default) or nonlinearity='relu'."
        )
    return Layout(
        kind=kind,
        sequence=bool(depths),
        input_size=input_size,
        hidden_size=hidden_size,
        bias=bool(names & {"bias_ih", "bias_hh"}),
        nonlinearity=nonlinearity if kind == "RNN" else None,
        proj_size=proj_size,
        num_layers=len(depths) or 1,
        bidirectional=any(key["reverse"] for key in keys),
    )


def _matrix_shape(weights: Mapping[str, Any], key: str) -> tuple[int, int]:
    if key not in weights:
        raise ValueError(f"from_torch: the key {key!r} is missing; got {list(weights)}.")
    shape = tuple(np.shape(weights[key]))
    if len(shape) != 2 or 0 in shape:
        raise ValueError(f"from_torch: expected {key} to be a matrix, got the shape {shape}.")
    return shape[0], shape[1]
