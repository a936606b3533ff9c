"""Reading and writing one row of a buffer, in operations that can join a single CPU kernel."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells.core.types import PyTree


def count_up_to(ascending: Array, value: Array, side: str = "right") -> Array:
    """How many entries are at most `value`."""
    method = "compare_all" if len(ascending) <= 64 else "scan"
    frozen = jax.lax.stop_gradient((ascending, value))
    return jnp.searchsorted(*frozen, side=side, method=method).astype(jnp.int32)


def count_below(ascending: Array, value: Array) -> Array:
    """How many entries are less than `value`."""
    return count_up_to(ascending, value, "left")


def row(buffers: PyTree, index: Array) -> PyTree:
    """`buffer[index]` of each leaf, for an index known to be in range."""

    def one(buffer: Array) -> Array:
        return jax.lax.dynamic_index_in_dim(buffer, index, 0, False, allow_negative_indices=False)

    return jax.tree.map(one, buffers)


def put(buffers: PyTree, index: Array, values: PyTree) -> PyTree:
    """`buffer.at[index].set(value)` of each leaf, for an index known to be in range."""

    def one(buffer: Array, value: Array) -> Array:
        return jax.lax.dynamic_update_index_in_dim(
            buffer, value, index, 0, allow_negative_indices=False
        )

    return jax.tree.map(one, buffers, values)


def add(buffers: PyTree, index: Array, values: PyTree) -> PyTree:
    """`buffer.at[index].add(value)` of each leaf, without a scatter."""
    return put(buffers, index, jax.tree.map(jnp.add, row(buffers, index), values))


def rows_of(tree: PyTree, count: int) -> PyTree:
    """Buffers of zeros, with `count` rows like each leaf."""
    return jax.tree.map(lambda leaf: jnp.zeros_like(leaf, shape=(count, *leaf.shape)), tree)
