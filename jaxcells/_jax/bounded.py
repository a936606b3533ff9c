"""A loop of unknown length that reverse mode can pass."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcells._jax.values import PyTree


def bounded_loop(
    body: Callable[[Array, PyTree], PyTree], count: Array, most: int, carry: PyTree
) -> PyTree:
    """`fori_loop(0, count, ...)` for `count ≤ most`, as transposable scans."""

    def scan(function: Callable[[Array, PyTree], PyTree], indices: Array, carry: PyTree) -> PyTree:
        @functools.partial(jax.checkpoint, prevent_cse=False)
        def turn(carry: PyTree, index: Array) -> tuple[PyTree, None]:
            return lax.cond(index < count, function, lambda _, carry: carry, index, carry), None

        return lax.scan(turn, carry, indices)[0]

    chunk = 1 if most <= 128 else math.isqrt(most - 1) + 1

    def whole_chunk(first: Array, carry: PyTree) -> PyTree:
        return scan(body, first + jnp.arange(chunk, dtype=jnp.int32), carry)

    firsts = jnp.arange(0, most, chunk, dtype=jnp.int32)
    return scan(body if chunk == 1 else whole_chunk, firsts, carry)
