"""v[t] = A[t] v[t − 1] + b[t] for all t at once, in about log₂ T rounds."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells.core.placement import select
from jaxcells.core.prefixes import associative_scan


class _Map(NamedTuple):
    a: Array
    b: Array
    cut: Array | None


def affine_scan(a: Array, b: Array, cut: Array | None = None) -> Array:
    """All v, from v[−1] = 0. `a` holds matrices, or their diagonals if it is shaped like `b`.

    Where `cut` is true, v[t] = b[t] whatever came before, NaN included.
    """

    def compose(first: _Map, then: _Map) -> _Map:
        if first.cut is not None and then.cut is not None:
            cleared = select(then.cut, jax.tree.map(jnp.zeros_like, first[:2]), first[:2])
            first = _Map(cleared[0], cleared[1], first.cut | then.cut)
        if a.shape == b.shape:
            return _Map(then.a * first.a, then.a * first.b + then.b, first.cut)
        return _Map(then.a @ first.a, jnp.matvec(then.a, first.b) + then.b, first.cut)

    return associative_scan(compose, _Map(a, b, cut)).b


def transposed_affine_scan(a: Array, b: Array) -> Array:
    """The transpose of `affine_scan` in `b`: u[t] = A[t + 1]ᵀ u[t + 1] + b[t]."""
    turned = a if a.shape == b.shape else a.mT
    return affine_scan(jnp.concatenate([turned[:1], turned[:0:-1]]), b[::-1])[::-1]
