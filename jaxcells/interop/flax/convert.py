"""Flax's own cells, with their weights, as ours."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx
from flax.nnx.nn.dtypes import promote_dtype
from jax import Array

from jaxcells.cells.rnn import RNNCell
from jaxcells.core.cell import Cell
from jaxcells.core.checks import name_of
from jaxcells.core.types import DType, Params, Shape
from jaxcells.interop.flax.layouts import LAYOUTS, Layout

# The values of an option that leave the equations ours. A message names the first.
_GATED = {
    "gate_fn": (jax.nn.sigmoid, jax.lax.logistic),
    "activation_fn": (jnp.tanh, jax.lax.tanh),
}
_ANY_CELL = {"carry_init": (jax.nn.initializers.zeros, None), "promote_dtype": (promote_dtype,)}
_LINEAR = {
    "promote_dtype": (promote_dtype,),
    "dot_general": (jax.lax.dot_general,),
    "precision": (None,),
    "preferred_element_type": (None,),
}


def from_flax(module: Any, variables: Mapping[str, Any] | None = None) -> tuple[Cell, Params]:
    """Convert a `SimpleCell`, `LSTMCell`, `OptimizedLSTMCell` or `GRUCell` of Linen or NNX.

    Args:
        module: The Flax cell.
        variables: For a Linen cell that is not bound, `{"params": ...}` as its `init` returns it.
            The arrays may be boxed. An NNX cell holds its own.

    Returns:
        `(cell, params)`, with an `RNNCell`, `LSTMCell` or `GRUCell` that gives the same outputs.
        The biases that Flax lacks are zero. An LSTM's state is `LSTMState(h, c)`, where Flax
        carries `(c, h)`.

    Raises:
        TypeError: For any other module, or a subclass that overrides the computation.
        ValueError: For an option, key or shape that cannot be converted exactly.
    """
    layout = _layout_of(module)
    options = _cell_options(module, layout)
    if isinstance(module, nnx.Module):
        arrays = _nnx_arrays(module, variables)
        prefix, linears = "", _nnx_linears(module, layout)
    else:
        arrays = _linen_arrays(module, variables)
        prefix, linears = "params/", {}
    sizes = _checked_sizes(module, layout, arrays, prefix)
    dtype = _checked_dtype(module, linears, arrays)

    params = {}
    for suffix, names in ("ih", layout.from_x), ("hh", layout.from_h):
        kernels = [arrays[f"{prefix}{name}/kernel"].T for name in names]
        zeros = jnp.zeros_like(kernels[0][:, 0])
        biases = [arrays.get(f"{prefix}{name}/bias", zeros) for name in names]
        params[f"weight_{suffix}"] = jnp.concatenate(kernels, dtype=dtype)
        params[f"bias_{suffix}"] = jnp.concatenate(biases, dtype=dtype)
    return layout.cell(*sizes, **options), params


def _layout_of(module: Any) -> Layout:
    for base, layout in LAYOUTS.items():
        if isinstance(module, base):
            _check_not_overridden(module, base)
            return layout
    got = f"the class {module.__name__}" if isinstance(module, type) else name_of(module)
    hint = " Convert its .cell." if isinstance(module, linen.RNN | nnx.RNN) else ""
    raise TypeError(
        "from_flax: expected an instance of Linen's or NNX's SimpleCell, LSTMCell, "
        f"OptimizedLSTMCell or GRUCell, got {got}.{hint}"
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


def _cell_options(module: Any, layout: Layout) -> dict[str, Any]:
    """The options of our cell, after refusing those of Flax's that it has no match for."""
    owner = name_of(module)
    _check_options(owner, module, _ANY_CELL)
    if layout.cell is not RNNCell:
        _check_options(owner, module, _GATED)
        return {}
    if module.residual:
        raise ValueError(f"from_flax: {owner} has residual={module.residual}, expected False.")
    if isinstance(module.activation_fn, linen.Module | nnx.Module):
        raise ValueError(
            f"from_flax: {owner} has the module {name_of(module.activation_fn)} as its "
            "activation_fn, expected a plain function."
        )
    return {"activation": module.activation_fn}


def _check_options(owner: str, module: Any, allowed: Mapping[str, tuple[Any, ...]]) -> None:
    for option, values in allowed.items():
        value = getattr(module, option, values[0])
        if not any(value is other for other in values):
            got, expected = (getattr(v, "__name__", v) for v in (value, values[0]))
            raise ValueError(
                f"from_flax: {owner} has {option}={got}, expected Flax's default, {expected}."
            )


def _linen_arrays(module: Any, variables: Mapping[str, Any] | None) -> dict[str, Array]:
    if variables is None and module.scope is not None:
        variables = module.variables
    if not isinstance(variables, Mapping):
        raise TypeError(
            f"from_flax: Linen's {name_of(module)} needs its variables, as {{'params': ...}}, "
            f"got {'None' if variables is None else name_of(variables)}."
        )
    return _flattened(linen.meta.unbox(variables))


def _nnx_arrays(module: Any, variables: Mapping[str, Any] | None) -> dict[str, Array]:
    if variables is not None:
        raise TypeError(
            f"from_flax: got variables, but NNX's {name_of(module)} holds its own. Expected "
            "None; load other weights with nnx.update first."
        )
    return _flattened(nnx.state(module, nnx.Not(nnx.RngState)))


def _nnx_linears(module: Any, layout: Layout) -> dict[str, nnx.Linear]:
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


def _flattened(tree: Mapping[Any, Any], prefix: str = "") -> dict[str, Array]:
    """The arrays of nested mappings, by their paths."""
    arrays: dict[str, Array] = {}
    for key, value in tree.items():
        path = f"{prefix}{key}"
        if isinstance(value, nnx.Variable):
            value = value.get_value()
        if isinstance(value, Mapping):
            arrays |= _flattened(value, f"{path}/")
        elif isinstance(value, jax.Array | np.ndarray):
            arrays[path] = jnp.asarray(value)
        elif value is not None:
            raise TypeError(f"from_flax: expected an array at {path}, got {name_of(value)}.")
    return arrays


def _shapes(layout: Layout, prefix: str, inputs: int, hidden: int) -> dict[str, Shape]:
    width = layout.gates * hidden
    shapes: dict[str, Shape] = {f"{prefix}{name}/bias": (width,) for name in layout.biased}
    for names, rows in (layout.from_x, inputs), (layout.from_h, hidden):
        shapes |= {f"{prefix}{name}/kernel": (rows, width) for name in names}
    return shapes


def _checked_sizes(
    module: Any, layout: Layout, arrays: dict[str, Array], prefix: str
) -> tuple[int, int]:
    """`(input_size, hidden_size)`, once the keys and shapes are found to be those of the cell."""
    if isinstance(module, nnx.Module):
        sizes = module.in_features, module.hidden_features  # type: ignore[attr-defined]
    else:  # A Linen cell does not know the size of its input.
        first = arrays.get(f"{prefix}{layout.from_x[0]}/kernel")
        sizes = len(first) if first is not None and first.ndim else 1, module.features
    shapes = _shapes(layout, prefix, *sizes)
    faults = {"missing": shapes.keys() - arrays.keys(), "unexpected": arrays.keys() - shapes.keys()}
    if any(faults.values()):
        found = "; ".join(f"{kind} {', '.join(sorted(k))}" for kind, k in faults.items() if k)
        raise ValueError(f"from_flax: the keys are not those of {name_of(module)}: {found}.")
    for path, shape in shapes.items():
        if arrays[path].shape != shape:
            raise ValueError(
                f"from_flax: expected {path} of {name_of(module)} to have shape {shape}, "
                f"got {arrays[path].shape}."
            )
    return sizes


def _checked_dtype(module: Any, linears: dict[str, nnx.Linear], arrays: dict[str, Array]) -> DType:
    """The dtype that Flax computes in. Our cells take that from their params."""
    for path, array in arrays.items():
        if not jnp.issubdtype(array.dtype, jnp.floating):
            raise TypeError(f"from_flax: expected {path} to be real floating, got {array.dtype}.")
    stored = jnp.result_type(*arrays.values())
    parts = linears or {name_of(module): module}
    dtypes = {
        owner: stored if part.dtype is None else jax.dtypes.canonicalize_dtype(part.dtype)
        for owner, part in parts.items()
    }
    widest = jnp.result_type(stored, *dtypes.values())
    for owner, dtype in dtypes.items():
        if dtype != widest:
            raise ValueError(
                f"from_flax: {owner} has dtype={dtype}, which rounds the cell's {widest} values. "
                f"Expected dtype={widest} or None."
            )
    return widest
