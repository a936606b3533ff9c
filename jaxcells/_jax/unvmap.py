"""Reductions across the members of every enclosing `vmap`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxcells._jax.values import PyTree, is_inexact


@custom_vmap
def unvmap_max(value: Array) -> Array:
    """The largest value in the batch, the same for all members.

    A loop or a branch whose condition differs between members makes `vmap` run every branch and
    select over all that the loop carries, buffers included.
    """
    return value


@unvmap_max.def_vmap
def _max_rule(size: int, batched: list[bool], value: Array) -> tuple[Array, bool]:
    return unvmap_max(value.max(0, initial=value.dtype.type(0)) if batched[0] else value), False


def where_needed(needed: Array, compute: Callable[[], PyTree], otherwise: PyTree) -> PyTree:
    """`compute()` if `needed`, else `otherwise`. A batch skips it unless a member needs it."""

    def chosen() -> PyTree:
        return jax.tree.map(lambda new, old: jnp.where(needed, new, old), compute(), otherwise)

    return lax.cond(unvmap_max(needed), chosen, lambda: otherwise)


def borrowed(ok: Array, tree: PyTree) -> PyTree:
    """`tree` or, for a member that is not `ok`, the values of one that is. Tangents pass unchanged.

    Such a member's cotangents are zero, but zero times its NaN would still spoil the gradient of
    whatever the members share.
    """
    lent = _borrow(ok, jax.lax.stop_gradient(tree))
    return jax.tree.map(
        lambda own, new: _standing_in(own, new) if is_inexact(own) else new, tree, lent
    )


@jax.custom_jvp
def _standing_in(own: Array, lent: Array) -> Array:
    return lent


@_standing_in.defjvp
def _standing_in_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    return _standing_in(*primals), tangents[0]


@custom_vmap
def _borrow(ok: Array, tree: PyTree) -> PyTree:
    return tree


@_borrow.def_vmap
def _borrow_rule(size: int, batched: Any, ok: Array, tree: PyTree) -> tuple[PyTree, PyTree]:
    if not batched[0]:
        return _borrow(ok, tree), batched[1]
    donor = jnp.arange(size) == jnp.where(ok, jnp.arange(size), 0).max(initial=0)

    def one(leaf: Array, own: bool) -> Array:
        if not own or not jnp.issubdtype(leaf.dtype, jnp.number):
            return leaf
        # A sum, since indexing would gather a sharded batch.
        shape = (size,) + (1,) * (leaf.ndim - 1)
        lent = jnp.where(donor.reshape(shape), leaf, 0).sum(0, keepdims=True, dtype=leaf.dtype)
        return jnp.where(ok.reshape(shape), leaf, lent)

    return _borrow(ok.any(), jax.tree.map(one, tree, batched[1])), batched[1]
