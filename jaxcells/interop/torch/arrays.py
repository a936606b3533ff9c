"""Copying weights between the libraries, bit for bit."""

import sys
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxcells._jax.values import is_traced
from jaxcells.core.checks import check_array

_DTYPES = ("float16", "bfloat16", "float32", "float64")


def host_copies(owner: str, weights: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Tensors or arrays of one floating dtype, as NumPy arrays that share no memory with them."""
    copies = {name: _host_copy(owner, name, value) for name, value in weights.items()}
    examples = {array.dtype.name: name for name, array in copies.items()}
    if len(examples) > 1:
        got = " and ".join(f"{name} in {dtype}" for dtype, name in examples.items())
        raise TypeError(f"{owner}: expected weights of one dtype, got {got}.")
    return copies


def as_tensor(torch: Any, array: np.ndarray) -> Any:
    """A tensor on the array's memory. PyTorch does not know NumPy's bfloat16, so bits cross."""
    if array.dtype == jnp.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _host_copy(owner: str, name: str, value: Any) -> np.ndarray:
    torch: Any = sys.modules.get("torch")  # Whoever has a tensor has imported it.
    is_tensor = torch is not None and isinstance(value, torch.Tensor)
    if not is_tensor:
        check_array(owner, name, value)
    dtype = str(value.dtype).removeprefix("torch.")
    if dtype not in _DTYPES:
        raise TypeError(f"{owner}: expected {name} in one of {_DTYPES}, got {dtype}.")
    if is_traced(value):
        raise TypeError(f"{owner}: expected concrete weights, got {name} traced by JAX.")
    if is_tensor:
        if value.is_meta:
            raise ValueError(f"{owner}: expected {name} to hold values, got a meta tensor.")
        value = value.detach().cpu()
        if dtype == "bfloat16":
            value = value.view(torch.int16).numpy().view(jnp.bfloat16)
    return np.asarray(value).copy()
