"""Dividing a sequence into chunks of steps."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells.core.types import PyTree


def chunk_size(length: int, most: int) -> int:
    """`most`, unless the whole sequence is known to be shorter."""
    return most if jax.export.is_symbolic_dim(length) else min(length, most)


def in_chunks(tree: PyTree, size: int) -> PyTree:
    """Each leaf `(T, ...)` as `(chunks, size, ...)`, with zeros after its end."""

    def one(leaf: Array) -> Array:
        count = (leaf.shape[0] + size - 1) // size
        padding = [(0, count * size - leaf.shape[0])] + [(0, 0)] * (leaf.ndim - 1)
        return jnp.pad(leaf, padding).reshape(count, size, *leaf.shape[1:])

    return jax.tree.map(one, tree)


def from_chunks(chunks: Array, length: int) -> Array:
    """The array of that length which `in_chunks` was given."""
    return jax.lax.dynamic_slice_in_dim(jax.lax.collapse(chunks, 0, 2), 0, length)
