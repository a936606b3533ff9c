"""Reductions across the members of every enclosing `vmap`."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxcells._jax.values import PyTree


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
