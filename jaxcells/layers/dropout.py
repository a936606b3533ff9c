"""Dropout."""

import dataclasses
from collections.abc import Sequence
from numbers import Integral

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcells.core.batch_axes import known_batch
from jaxcells.core.checks import check_rate
from jaxcells.core.mapping import key_for_shard
from jaxcells.core.placement import select, widened
from jaxcells.core.types import Params, PyTree, Shape
from jaxcells.layers.stateless import Stateless


@dataclasses.dataclass(frozen=True, repr=False)
class Dropout(Stateless):
    """Zero each element with probability `rate`, and divide the others by 1 − `rate`.

    It is on only when the call is given a `key`. Every sample, every step of a `Recurrence` and
    every layer of a `Chain` gets a mask of its own. There are no params.

    Args:
        rate: The probability of dropping an element, from 0 to 1.
        broadcast_dims: The axes of `x` along which the mask is the same. Ahead of a `Recurrence`,
            `(-2,)` keeps one mask for all steps of a sequence of vectors. Inside one, `x` is a
            single step and has no time axis. An axis that the model around it takes for the
            batch's is refused. Inside `shard_map`, shards never share a mask.

    Example:
        >>> layer, x = jc.Dropout(0.75), jnp.ones(100)
        >>> off, _ = layer({}, None, x)
        >>> on, _ = layer({}, None, x, key=jax.random.key(0))
        >>> print(np.unique(off), np.unique(on))
        [1.] [0. 4.]
    """

    rate: float
    _: dataclasses.KW_ONLY
    broadcast_dims: Sequence[int] = ()

    def __post_init__(self) -> None:
        check_rate(self, rate=self.rate)
        dims = self.broadcast_dims
        if not isinstance(dims, tuple | list | range) or not all(
            isinstance(axis, Integral) and not isinstance(axis, bool) for axis in dims
        ):
            raise TypeError(f"Dropout: broadcast_dims must be a tuple of integers, got {dims!r}.")
        object.__setattr__(self, "broadcast_dims", tuple(map(int, dims)))

    def _call(self, params: Params, x: Array, **context: PyTree) -> Array:
        for axis, size in known_batch().items():
            if {axis, axis - x.ndim} & set(self.broadcast_dims) and x.shape[axis:][:1] == (size,):
                raise ValueError(
                    f"Dropout: got broadcast_dims={self.broadcast_dims}, but in x of shape "
                    f"{x.shape} axis {axis} is the batch's. Expected axes of time or features. "
                    "Inside a Recurrence x has no time axis, and with time_major that is axis 0."
                )
        return super()._call(params, x, **context)

    def _apply(self, params: Params, x: Array, *, key: Array | None = None) -> Array:
        shape = self._mask_shape(x.shape)
        if key is None or self.rate == 0:
            return x
        share = 1 - float(self.rate)
        kept = jax.random.bernoulli(key_for_shard(key, x), np.float32(share), shape)
        scaled = (x.astype(widened(x.dtype)) / (share or 1)).astype(x.dtype)
        return select(jnp.broadcast_to(kept, x.shape), scaled, jnp.zeros_like(x))

    def _mask_shape(self, shape: Shape) -> Shape:
        rank = len(shape)
        axes = {axis % rank for axis in self.broadcast_dims if -rank <= axis < rank}
        if len(axes) != len(self.broadcast_dims):
            raise ValueError(
                f"Dropout: expected broadcast_dims to be distinct axes of x, of shape {shape}, "
                f"got {self.broadcast_dims}."
            )
        return tuple(1 if axis in axes else size for axis, size in enumerate(shape))
