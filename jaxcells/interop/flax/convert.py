"""Flax's own cells, with their weights, as ours."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx
from jax import Array

from jaxcells.cells.conv import ConvLSTMCell
from jaxcells.core.checks import check_representable, name_of
from jaxcells.core.layer import Layer
from jaxcells.core.types import DType, Params, Shape
from jaxcells.interop.flax.layouts import Layout
from jaxcells.interop.flax.options import cell_options, layout_of, nnx_linears
from jaxcells.layers.mixed_precision import MixedPrecision


def from_flax(
    module: Any, variables: Mapping[str, Any] | None = None, *, input_size: Any = None
) -> tuple[Layer, Params]:
    """Convert a `SimpleCell`, `LSTMCell`, `OptimizedLSTMCell`, `GRUCell` or `ConvLSTMCell` of Flax.

    Args:
        module: The cell, of Linen or NNX.
        variables: For a Linen cell that is not bound, `{"params": ...}` as its `init` returns it.
            The arrays may be boxed. An NNX cell holds its own.
        input_size: That of our cell. Only a `ConvLSTMCell` needs it, as `(*spatial, channels)`,
            since its weights do not tell the size of an image.

    Returns:
        `(cell, params)`, with an `RNNCell`, `LSTMCell`, `GRUCell` or `ConvLSTMCell` that gives the
        same outputs. It is inside `MixedPrecision` if Flax's has float32 params and a 16-bit
        `dtype`. The biases that Flax lacks are zero. An LSTM's state is `LSTMState(h, c)`, where
        Flax carries `(c, h)`.

    Raises:
        TypeError: For any other module, or a subclass that overrides the computation.
        ValueError: For an option, key or shape that cannot be converted exactly.

    Example:
        >>> from flax import nnx
        >>> from jaxcells.interop.flax import from_flax
        >>> module, h, x = nnx.GRUCell(2, 4, rngs=nnx.Rngs(0)), jnp.ones(4), jnp.ones(2)
        >>> cell, params = from_flax(module)
        >>> cell, np.allclose(cell(params, h, x)[0], module(h, x)[1], atol=1e-5)
        (GRUCell(2, 4), True)
    """
    layout = layout_of(module)
    options = cell_options(module, layout)
    if not getattr(module, "use_bias", True):
        layout = layout._replace(biased=())
    if isinstance(module, nnx.Module):
        arrays = _nnx_arrays(module, variables)
        prefix, linears = "", nnx_linears(module, layout)
    else:
        arrays = _linen_arrays(module, variables)
        prefix, linears = "params/", {}
    window = options.get("kernel_size", ())
    inputs, hidden = _checked_sizes(module, layout, arrays, prefix, window)
    dtype, narrow = _checked_dtypes(module, linears, arrays)

    params = {}
    for suffix, names in ("ih", layout.from_x), ("hh", layout.from_h):
        kernels = [jnp.moveaxis(arrays[f"{prefix}{n}/kernel"], (-1, -2), (0, 1)) for n in names]
        zeros = jnp.zeros_like(kernels[0], shape=len(kernels[0]))
        biases = [arrays.get(f"{prefix}{name}/bias", zeros) for name in names]
        params[f"weight_{suffix}"] = jnp.concatenate(kernels, dtype=dtype)
        params[f"bias_{suffix}"] = jnp.concatenate(biases, dtype=dtype)
    cell = layout.cell(_input_size(module, input_size, inputs, window), hidden, **options)
    if layout.cell is ConvLSTMCell:
        params = _with_our_gates(params)
    return cell if narrow is None else MixedPrecision(cell, narrow), params


def _input_size(module: Any, given: Any, inputs: int, window: Shape) -> Any:
    if not window and given is None:
        return inputs
    if np.shape(given) != ((len(window) + 1,) if window else ()) or np.ravel(given)[-1] != inputs:
        expected = f"({'size, ' * len(window)}{inputs})" if window else inputs
        raise ValueError(
            f"from_flax: expected input_size={expected} for the weights of {name_of(module)}, "
            f"got {given!r}."
        )
    return given


def _with_our_gates(params: dict[str, Array]) -> dict[str, Array]:
    """Flax's `ConvLSTMCell` has the order i, g, f, o, and adds 1 to f."""
    ours = {}
    for name, value in params.items():
        i, g, f, o = jnp.split(value, 4)
        ours[name] = jnp.concatenate([i, f + 1 if name == "bias_ih" else f, g, o])
    return ours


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
            check_representable("from_flax", f"{path} of dtype", value.dtype)
            arrays[path] = jnp.asarray(value)
        elif value is not None:
            raise TypeError(f"from_flax: expected an array at {path}, got {name_of(value)}.")
    return arrays


def _shapes(
    layout: Layout, prefix: str, window: Shape, inputs: int, hidden: int
) -> dict[str, Shape]:
    width = layout.gates * hidden
    shapes: dict[str, Shape] = {f"{prefix}{name}/bias": (width,) for name in layout.biased}
    for names, rows in (layout.from_x, inputs), (layout.from_h, hidden):
        shapes |= {f"{prefix}{name}/kernel": (*window, rows, width) for name in names}
    return shapes


def _checked_sizes(
    module: Any, layout: Layout, arrays: dict[str, Array], prefix: str, window: Shape
) -> tuple[int, int]:
    """The input's and the state's features, once the keys and shapes are found to be the cell's."""
    if isinstance(module, nnx.Module):
        sizes = module.in_features, module.hidden_features  # type: ignore[attr-defined]
    else:  # A Linen cell does not know the size of its input.
        first = arrays.get(f"{prefix}{layout.from_x[0]}/kernel")
        sizes = first.shape[-2] if first is not None and first.ndim > 1 else 1, module.features
    shapes = _shapes(layout, prefix, window, *sizes)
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


def _checked_dtypes(
    module: Any, linears: dict[str, nnx.Linear], arrays: dict[str, Array]
) -> tuple[DType, DType | None]:
    """The dtype of our params, and that of the products where Flax makes them narrower."""
    for path, array in arrays.items():
        if not jnp.issubdtype(array.dtype, jnp.floating):
            raise TypeError(f"from_flax: expected {path} to be real floating, got {array.dtype}.")
    stored = jnp.result_type(*arrays.values())
    parts = linears or {name_of(module): module}
    dtypes = {
        owner: stored if part.dtype is None else jax.dtypes.canonicalize_dtype(part.dtype)
        for owner, part in parts.items()
    }
    if stored == jnp.float32:
        for narrow in jnp.bfloat16, jnp.float16:
            if all(dtype == narrow for dtype in dtypes.values()):
                return stored, narrow
    widest = jnp.result_type(stored, *dtypes.values())
    for owner, dtype in dtypes.items():
        if dtype != widest:
            raise ValueError(
                f"from_flax: {owner} has dtype={dtype}, which rounds the cell's {widest} values. "
                f"Expected dtype={widest} or None, or with float32 params the same 16 bits in all."
            )
    return widest, None
