"""An associative scan whose length may be symbolic, as under `jax.export`."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells.core.placement import select
from jaxcells.core.types import PyTree


def associative_scan(combine: Callable[[PyTree, PyTree], PyTree], items: PyTree) -> PyTree:
    """`jax.lax.associative_scan` along the first axis, for which JAX needs a known length."""
    length = jax.tree.leaves(items)[0].shape[0]
    if not jax.export.is_symbolic_dim(length):
        return jax.lax.associative_scan(combine, items) if length else items

    def doubled(items: PyTree, span: Array) -> PyTree:  # Each item covers `span` steps so far.
        before = jnp.arange(length) - span
        earlier = jax.tree.map(lambda leaf: leaf[jnp.maximum(before, 0)], items)
        return select(before >= 0, combine(earlier, items), items)

    def if_needed(items: PyTree, span: Array) -> tuple[PyTree, None]:
        return jax.lax.cond(jnp.asarray(length) > span, doubled, lambda a, _: a, items, span), None

    return jax.lax.scan(if_needed, items, 2 ** jnp.arange(31))[0]
