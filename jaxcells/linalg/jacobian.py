"""Jacobians by forward mode."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcells._jax.values import is_inexact
from jaxcells.core.checks import check_count
from jaxcells.core.placement import common_dtype, real_dtype, vary, varying_axes, widened
from jaxcells.core.types import PyTree
from jaxcells.linalg.colouring import Sparsity
from jaxcells.linalg.ravel import Layout


def jacobian(
    f: Callable[[PyTree], PyTree], x: PyTree, *, chunk_size: int | None = None, sparsity: Any = None
) -> Array:
    """The forward-mode Jacobian of `f` at `x`, as one matrix.

    Args:
        f: A function from a pytree to a pytree.
        x: A pytree of floating or complex arrays.
        chunk_size: How many columns to compute at a time, to bound the memory. Default: all.
        sparsity: A concrete boolean matrix, true wherever the Jacobian may be non-zero. Columns
            that share no row are then computed together. A pattern that misses a non-zero entry
            makes its row NaN, unless the entry could be rounding: below √eps of its row, or
            100 eps of the largest row.

    Returns:
        A real matrix of shape `(outputs, inputs)`. Both axes are in `ravel_pytree` order, with
        complex values as all real parts, then the imaginary parts.
    """
    if chunk_size is not None:
        check_count("jacobian", chunk_size=chunk_size)
    x = jax.tree.map(jnp.asarray, x)
    if not jax.tree.leaves(x) or not all(map(is_inexact, jax.tree.leaves(x))):
        dtypes = [str(leaf.dtype) for leaf in jax.tree.leaves(x)]
        raise TypeError(f"jacobian: expected x to hold floating or complex arrays, got {dtypes}.")
    layout = Layout.of(x)

    def flat(vector: Array) -> Array:
        out = f(jax.tree.map(lambda v, like: v.astype(like.dtype), layout.unravel(vector), x))
        return Layout.of(out).ravel(out, real_dtype(common_dtype(out, x)))

    vector = layout.ravel(x, widened(real_dtype(common_dtype(x))))
    if sparsity is None:
        return matrix_of(flat, vector, chunk_size=chunk_size)
    shape = jax.eval_shape(flat, vector).size, layout.size
    pattern = Sparsity.of("jacobian", "sparsity", sparsity, shape)
    return matrix_of(flat, vector, chunk_size=chunk_size, sparsity=pattern)


def matrix_of(
    f: Callable[[Array], Array],
    x: Array,
    *,
    chunk_size: int | None = None,
    sparsity: Sparsity | None = None,
) -> Array:
    """The Jacobian of a function from a real vector to a real vector."""

    def product(seed: Array) -> Array:
        return jax.jvp(f, (x,), (vary(seed, varying_axes(x)),))[1]

    def products(seeds: Array) -> Array:
        if chunk_size is None or chunk_size >= len(seeds):
            return jax.vmap(product, out_axes=1)(seeds)
        return jax.lax.map(product, seeds, batch_size=chunk_size).T

    if sparsity is None:
        return products(jnp.eye(x.size, dtype=x.dtype))

    colours = sparsity.colours
    # One more product, along an irregular direction, shows whether the pattern holds.
    witness = np.random.default_rng(0).uniform(1, 2, x.size)
    seeds = np.vstack([colours == np.arange(colours.max() + 1)[:, None], witness])
    packed = products(jnp.asarray(seeds, x.dtype))
    matrix = jnp.where(sparsity.mask, packed[:, colours], 0)
    terms = matrix * witness[None].astype(matrix.dtype)
    size = jnp.abs(terms).sum(1)
    eps = float(jnp.finfo(matrix.dtype).eps)
    missed = jnp.abs(terms.sum(1) - packed[:, -1]) > eps**0.5 * size + 100 * eps * size.max()
    return jnp.where(missed[:, None], jnp.nan, matrix)
