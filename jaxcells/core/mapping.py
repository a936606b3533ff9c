"""From a function of one sample to a function of a batch."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from jaxcells.core.placement import varying_axes


def over_axes(function: Callable[..., Any], count: int) -> Callable[..., Any]:
    """`function`, mapped over so many leading axes of every argument."""
    for _ in range(count):
        function = jax.vmap(function)
    return function


def key_for_shard(key: Array, x: Array) -> Array:
    """Inside `shard_map`, a key of its own for each shard of `x`; elsewhere `key` as it is."""
    for axis in sorted(varying_axes(x) - varying_axes(key)):
        key = jax.random.fold_in(key, jax.lax.axis_index(axis))
    return key
