"""Telling a layer which axes of its input are the batch's, where its container knows.

It serves checks alone. No result depends on it, so nothing that is cached need know of it.
"""

import contextlib
import contextvars
from collections.abc import Iterator, Mapping
from typing import TypeAlias

import jax

from jaxcells.core.description import Description
from jaxcells.core.types import PyTree

BatchAxes: TypeAlias = Mapping[int, int]  # the size of each, by its position

_TOLD = contextvars.ContextVar[BatchAxes]("batch axes")


def known_batch() -> BatchAxes:
    """Those of the input of the layer that is being called; empty if nothing has told."""
    return _TOLD.get({})


@contextlib.contextmanager
def told_batch(axes: BatchAxes) -> Iterator[None]:
    """A context in which `known_batch` gives these."""
    token = _TOLD.set(axes)
    try:
        yield
    finally:
        _TOLD.reset(token)


def batch_axes(layer: Description, x: PyTree, side: int) -> BatchAxes:
    """Those of the layer's input `x` (side 0), or of the output for it (side 1)."""
    if layer.batch_from is None or not jax.tree.leaves(x):
        return {}
    axes, start = layer.input.axes(x), layer.batch_from[0]
    count = len(axes) - layer.reads_sequences
    return dict(enumerate(axes[start : start + count], layer.batch_from[side]))
