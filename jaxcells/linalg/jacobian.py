"""Jacobians by automatic differentiation."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcells._jax.failed import failed_unless
from jaxcells._jax.values import is_inexact
from jaxcells.core.checks import check_count
from jaxcells.core.placement import common_dtype, real_dtype, vary, varying_axes, widened
from jaxcells.core.types import PyTree
from jaxcells.linalg.factor import Matrix, as_dense
from jaxcells.linalg.ravel import Layout
from jaxcells.linalg.sparse.colouring import colours_of, long_rows
from jaxcells.linalg.sparse.matrix import SparseMatrix, take
from jaxcells.linalg.sparse.pattern import Pattern


def jacobian(
    f: Callable[[PyTree], PyTree], x: PyTree, *, chunk_size: int | None = None, sparsity: Any = None
) -> Array:
    """The forward-mode Jacobian of `f` at `x`, as one matrix.

    Args:
        f: A function from a pytree to a pytree.
        x: A pytree of floating or complex arrays.
        chunk_size: How many columns to compute at a time, to bound the memory. Default: all.
        sparsity: A concrete boolean matrix or a SciPy sparse one, non-zero wherever the Jacobian
            may be. Columns that share no row are then computed together, and a few long rows by
            reverse mode. A pattern that misses a non-zero entry puts NaN in its row, unless the
            entry could be rounding: below √eps of its row, or 100 eps of the largest row.

    Returns:
        A real matrix of shape `(outputs, inputs)`. Both axes are in `ravel_pytree` order, with
        complex values as all real parts, then the imaginary parts.

    Example:
        >>> def differences(x):
        ...     return jnp.diff(x**2)
        >>> print(jc.jacobian(differences, jnp.array([1.0, 2.0, 3.0])))
        [[-2.  4.  0.]
         [ 0. -4.  6.]]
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
        return as_dense(matrix_of(flat, vector, chunk_size=chunk_size))
    shape = jax.eval_shape(flat, vector).size, layout.size
    pattern = Pattern.of("jacobian", "sparsity", sparsity, shape)
    return as_dense(matrix_of(flat, vector, chunk_size=chunk_size, sparsity=pattern))


def matrix_of(
    f: Callable[[Array], Array],
    x: Array,
    *,
    chunk_size: int | None = None,
    sparsity: Pattern | None = None,
) -> Matrix:
    """The Jacobian of a function from a real vector to a real vector; sparse if its pattern is."""

    def product(seed: Array) -> Array:
        return jax.jvp(f, (x,), (vary(seed, varying_axes(x)),))[1]

    def products(seeds: Array, axis: int) -> Array:
        if chunk_size is None or chunk_size >= len(seeds):
            return jax.vmap(product, out_axes=axis)(seeds)
        return jnp.moveaxis(jax.lax.map(product, seeds, batch_size=chunk_size), 0, axis)

    if sparsity is None:
        return products(jnp.eye(x.size, dtype=x.dtype), 1)

    (height, width), rows, columns = sparsity.shape, sparsity.rows, sparsity.columns
    long = long_rows(sparsity)
    long = long if long.size and sparsity.is_sparse and has_reverse_mode(f, x) else long[:0]
    short = ~np.isin(rows, long)
    colours = colours_of(Pattern(sparsity.shape, rows[short], columns[short]))
    count = colours.max() + 1
    # One more product, along an irregular direction, shows whether the pattern holds.
    witness = np.random.default_rng(0).uniform(1, 2, width).astype(x.dtype)
    seeds = jnp.vstack([colours[None] == jnp.arange(count)[:, None], witness], dtype=x.dtype)
    packed = products(seeds, 0)

    weights = np.zeros((count, height), packed.dtype)
    weights[colours[columns[short]], rows[short]] = witness[columns[short]]
    total, size = _sums(packed[:-1], weights)
    places = colours[columns] * height + rows
    if long.size:
        value, pullback = jax.vjp(f, x)
        seeds = vary(jax.nn.one_hot(long, height, dtype=value.dtype), varying_axes(value))
        (whole,) = jax.vmap(pullback)(seeds)
        weights = (sparsity.ones[long].toarray() * witness).T.astype(packed.dtype)
        total, size = (
            a.at[long].set(b) for a, b in zip((total, size), _sums(whole.T, weights), strict=True)
        )
        after = count * height + np.searchsorted(long, rows) * width + columns
        places = np.where(short, places, after)
    eps = float(jnp.finfo(packed.dtype).eps)
    missed = jnp.abs(total - packed[-1]) > eps**0.5 * size + 100 * eps * size.max()

    packed = failed_unless(~missed, packed[:-1].T, shared=x).T
    if not sparsity.is_sparse:
        return jnp.where((sparsity.ones.toarray() > 0) | missed[:, None], packed[colours].T, 0)
    found = packed.ravel()
    if long.size:
        found = jnp.concatenate([found, failed_unless(~missed[long], whole, shared=x).ravel()])
    # A row with no entry must have somewhere to be NaN.
    empty = np.flatnonzero(np.diff(sparsity.ones.indptr) == 0)
    extra = np.minimum(empty, width - 1)
    pattern = Pattern(sparsity.shape, np.append(rows, empty), np.append(columns, extra))
    order = np.argsort(np.append(rows, empty), kind="stable")
    return SparseMatrix(pattern, take(found, np.append(places, empty)[order].astype(np.int32)))


def _sums(entries: Array, weights: np.ndarray) -> tuple[Array, Array]:
    """Down each column, the sum of the entries that have a weight, and of their sizes."""
    terms = jnp.where(weights > 0, entries * weights, 0)
    ones = jnp.ones(len(terms), terms.dtype)
    return ones @ terms, ones @ jnp.abs(terms)


def has_reverse_mode(f: Callable[[Array], Array], x: Array) -> bool:
    """Whether `f` has a `vjp`. One with a `while_loop`, say, has only a `jvp`."""

    def pulled_back(x: Array) -> Any:
        value, pullback = jax.vjp(f, x)
        return pullback(value)

    try:
        jax.eval_shape(pulled_back, x)
    except (ValueError, NotImplementedError):
        return False
    return True
