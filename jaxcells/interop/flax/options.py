"""Recognising a Flax cell, and refusing what makes it compute something else than ours."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx
from flax.nnx.nn.dtypes import promote_dtype

from jaxcells.cells.conv import ConvLSTMCell
from jaxcells.cells.rnn import RNNCell
from jaxcells.core.checks import name_of
from jaxcells.interop.flax.layouts import LAYOUTS, Layout

_ACTIVATIONS = {"activation": "activation_fn", "gate_activation": "gate_fn"}
_SPELLINGS = (jax.lax.logistic, jax.nn.sigmoid), (jax.lax.tanh, jnp.tanh)

# The values of an option that leave the equations ours. A message names the first.
_ANY_CELL = {"carry_init": (jax.nn.initializers.zeros, None), "promote_dtype": (promote_dtype,)}
_LINEAR = {
    "promote_dtype": (promote_dtype,),
    "dot_general": (jax.lax.dot_general,),
    "precision": (None,),
    "preferred_element_type": (None,),
}


def layout_of(module: Any) -> Layout:
    """Where the cell keeps its weights. One whose computation is overridden is refused."""
    for base, layout in LAYOUTS.items():
        if isinstance(module, base):
            _check_not_overridden(module, base)
            return layout
    got = f"the class {module.__name__}" if isinstance(module, type) else name_of(module)
    hint = " Convert its .cell." if isinstance(module, linen.RNN | nnx.RNN) else ""
    raise TypeError(
        "from_flax: expected an instance of Linen's or NNX's SimpleCell, LSTMCell, "
        f"OptimizedLSTMCell, GRUCell or ConvLSTMCell, got {got}.{hint}"
    )


def _check_not_overridden(module: Any, base: type) -> None:
    classes = type(module).__mro__
    for owner in classes[: classes.index(base)]:
        for method in "__call__", "initialize_carry", "setup":
            if method in vars(owner):
                raise TypeError(
                    f"from_flax: got {name_of(module)}, which overrides {method}. Expected the "
                    f"equations of Flax's {base.__name__}."
                )


def cell_options(module: Any, layout: Layout) -> dict[str, Any]:
    """The options of our cell, after refusing those of Flax's that it has no match for."""
    owner = name_of(module)
    _check_options(owner, module, _ANY_CELL)
    if layout.cell is ConvLSTMCell:
        _check_window(owner, module)
        return {"kernel_size": tuple(module.kernel_size)}
    if layout.cell is not RNNCell:
        found = {ours: _function(module, theirs) for ours, theirs in _ACTIVATIONS.items()}
        return {
            name: next((usual for other, usual in _SPELLINGS if function is other), function)
            for name, function in found.items()
        }
    if module.residual:
        raise ValueError(f"from_flax: {owner} has residual={module.residual}, expected False.")
    return {"activation": _function(module, "activation_fn")}


def _function(module: Any, option: str) -> Any:
    if isinstance(function := getattr(module, option), linen.Module | nnx.Module):
        raise ValueError(
            f"from_flax: {name_of(module)} has the module {name_of(function)} as its {option}, "
            "expected a plain function."
        )
    return function


def _check_window(owner: str, module: Any) -> None:
    """Flax applies these two to `h` as well, where we apply them to the input alone."""
    if module.strides is not None and (np.asarray(module.strides) != 1).any():
        raise ValueError(f"from_flax: {owner} has strides={module.strides}, expected 1.")
    if module.padding != "SAME":
        raise ValueError(f"from_flax: {owner} has padding={module.padding!r}, expected 'SAME'.")


def _check_options(owner: str, module: Any, allowed: Mapping[str, tuple[Any, ...]]) -> None:
    for option, values in allowed.items():
        value = getattr(module, option, values[0])
        if not any(value is other for other in values):
            got, expected = (getattr(v, "__name__", v) for v in (value, values[0]))
            raise ValueError(
                f"from_flax: {owner} has {option}={got}, expected Flax's default, {expected}."
            )


def nnx_linears(module: Any, layout: Layout) -> dict[str, nnx.Linear]:
    """The dense maps of an NNX cell, which may have been replaced or changed since it was made."""
    linears = {}
    for name in layout.from_x + layout.from_h:
        owner, linear = f"{name_of(module)}.{name}", getattr(module, name, None)
        if not isinstance(linear, nnx.Linear):
            raise TypeError(f"from_flax: expected {owner} to be a Linear, got {name_of(linear)}.")
        _check_not_overridden(linear, nnx.Linear)
        _check_options(owner, linear, _LINEAR)
        linears[owner] = linear
    return linears
