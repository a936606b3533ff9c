"""The placement rule: what the library creates follows the input's device, sharding and dtype."""

import functools
import operator

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells._jax.values import is_inexact
from jaxcells.core.types import DType, PyTree, Shape


def is_complex(value: Array) -> bool:
    """Whether an array has a complex dtype."""
    return jnp.issubdtype(jnp.result_type(value), jnp.complexfloating)


def common_dtype(*trees: PyTree) -> DType:
    """JAX's promotion of the floating and complex leaves; the default float if there are none."""
    leaves = [leaf for leaf in jax.tree.leaves(trees) if is_inexact(leaf)]
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*leaves, float)


def widened(dtype: DType, floor: DType = jnp.float32) -> DType:
    """`dtype`, promoted to at least `floor`."""
    with jax.numpy_dtype_promotion("standard"):
        return jnp.promote_types(dtype, floor)


def real_dtype(dtype: DType) -> DType:
    """The dtype of the real part."""
    return jnp.finfo(dtype).dtype


def cast(tree: PyTree, dtype: DType) -> PyTree:
    """Cast floating leaves to `dtype`; complex leaves stay complex and integers are left alone."""

    def one(leaf: Array) -> Array:
        if not is_inexact(leaf):
            return leaf
        return jnp.asarray(leaf, widened(dtype, jnp.complex64) if is_complex(leaf) else dtype)

    return jax.tree.map(one, tree)


def at_least_float32(tree: PyTree) -> PyTree:
    """Each floating leaf in float32 or wider."""
    return jax.tree.map(lambda leaf: cast(leaf, widened(leaf.dtype)), tree)


def varying_axes(tree: PyTree) -> frozenset[str]:
    """The manual mesh axes of `jax.shard_map` along which any leaf varies."""
    types = [jax.typeof(leaf).manual_axis_type for leaf in jax.tree.leaves(tree)]
    return frozenset().union(*(manual.varying for manual in types))


def vary(tree: PyTree, axes: frozenset[str]) -> PyTree:
    """Mark every leaf as varying along the manual `axes`, as a loop's carry must be."""

    def one(leaf: Array) -> Array:
        missing = tuple(sorted(axes - varying_axes(leaf)))
        return jax.lax.pcast(leaf, missing, to="varying") if missing else leaf

    return jax.tree.map(one, tree)


def select(mask: Array, chosen: PyTree, other: PyTree) -> PyTree:
    """`jnp.where` on each leaf, with `mask` along the leading axes."""

    def one(a: Array, b: Array) -> Array:
        rank = max(jnp.ndim(a), jnp.ndim(b))
        which, a, b = _sharded_alike(jnp.expand_dims(mask, range(mask.ndim, rank)), a, b)
        return jnp.where(which, a, b)

    return jax.tree.map(one, chosen, other)


def filled_unless(ok: Array | None, tree: PyTree, value: float) -> PyTree:
    """`value` in each floating or complex leaf where `ok` is false. None counts as all true."""
    if ok is None:
        return tree
    return jax.tree.map(lambda leaf: select(ok, leaf, value) if is_inexact(leaf) else leaf, tree)


def _sharded_alike(*arrays: Array) -> tuple[Array, ...]:
    """On an explicit mesh, shard each array along every axis that any of them is sharded along.

    Arithmetic does so itself, but `jnp.where` refuses a whole array beside a sharded one.
    """
    if not any(any(jax.typeof(array).sharding.spec) for array in arrays):
        return arrays
    joint = jax.typeof(functools.reduce(operator.or_, (a != a for a in arrays)))

    def one(array: Array) -> Array:
        if jnp.shape(array) != joint.shape or jax.typeof(array).sharding == joint.sharding:
            return array
        return jax.sharding.reshard(array, joint.sharding)

    return tuple(map(one, arrays))


def place(leaf: Array, shape: Shape, samples: Array) -> Array:
    """Broadcast one sample's `shape` over the axes of `samples`, and put it where that array is.

    A select that never fires makes the result depend on `samples`. Device, sharding, manual axes
    and `vmap` axes all follow that dependence, and the compiler then removes the select.
    """
    leaf = jnp.broadcast_to(leaf, samples.shape + shape)
    return select(samples.astype(bool) & False, jnp.zeros_like(leaf), leaf)
