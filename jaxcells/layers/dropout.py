"""Dropout."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcells.core.checks import check_number
from jaxcells.core.mapping import key_for_shard
from jaxcells.core.placement import select, widened
from jaxcells.core.types import Params
from jaxcells.layers.stateless import Stateless


@dataclasses.dataclass(frozen=True, repr=False)
class Dropout(Stateless):
    """Zero each element with probability `rate`, and divide the others by 1 − `rate`.

    It is on only when the call is given a `key`. Every sample, every step of a `Recurrence` and
    every layer of a `Chain` gets a mask of its own. There are no params.

    Args:
        rate: The probability of dropping an element, from 0 to 1.
    """

    rate: float

    def __post_init__(self) -> None:
        check_number(self, zero=True, rate=self.rate)
        if self.rate > 1:
            raise ValueError(f"Dropout: rate must be from 0 to 1, got {self.rate!r}.")

    def _apply(self, params: Params, x: Array, *, key: Array | None = None) -> Array:
        if key is None or self.rate == 0:
            return x
        share = 1 - float(self.rate)
        kept = jax.random.bernoulli(key_for_shard(key, x), np.float32(share), x.shape)
        scaled = (x.astype(widened(x.dtype)) / (share or 1)).astype(x.dtype)
        return select(kept, scaled, jnp.zeros_like(x))
