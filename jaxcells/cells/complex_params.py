"""Params are real, so a complex array is stored as a pair, `<name>_real` and `<name>_imag`."""

import jax.numpy as jnp
from jax import Array

from jaxcells.core.placement import widened
from jaxcells.core.types import DType, Params


def from_pair(params: Params, name: str) -> Array:
    """The complex array that is stored under `name`, in complex64 or wider."""
    re, im = params[f"{name}_real"], params[f"{name}_imag"]
    dtype = widened(re.dtype, jnp.complex64)
    return re.astype(dtype) + 1j * im.astype(dtype)


def as_pair(name: str, value: Array, dtype: DType) -> dict[str, Array]:
    """The two params that store `value`."""
    return {f"{name}_real": value.real.astype(dtype), f"{name}_imag": value.imag.astype(dtype)}
