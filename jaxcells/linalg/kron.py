"""Products with a Kronecker product of matrices."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcells.core.checks import check_array, name_of
from jaxcells.core.placement import widened

# Each factor costs a pass over x, so neighbours are multiplied out up to this size.
_MERGED_SIZE = 16


def kron_matvec(factors: Sequence[Array | np.ndarray], x: Array | np.ndarray) -> Array:
    """(A₁ ⊗ … ⊗ Aₖ) x along the last axis of `x`, without forming the product.

    For square factors of sizes pᵢ and N = Π pᵢ, the work is of order N Σ pᵢ rather than N².

    Args:
        factors: A list or tuple of one or more matrices `(mᵢ, nᵢ)`, ordered as for `numpy.kron`.
        x: An array `(*batch, Π nᵢ)`.

    Returns:
        An array `(*batch, Π mᵢ)`, placed like `x`. Its dtype is JAX's promotion of the arguments,
        so integers stay integers. Products use the highest precision, and 16-bit floats are
        rounded once, at the end.

    Example:
        >>> a, b, x = np.array([[1, 2], [3, 4]]), np.array([[0, 1], [1, 0]]), np.arange(4)
        >>> print(jc.kron_matvec([a, b], x), np.kron(a, b) @ x)
        [ 7  4 15  8] [ 7  4 15  8]
    """
    _check(factors, x)
    return _kron_matvec(tuple(factors), x)


def _check(factors: Sequence[Array | np.ndarray], x: Array | np.ndarray) -> None:
    if not isinstance(factors, list | tuple):
        raise TypeError(
            f"kron_matvec: expected factors as a list or tuple of matrices, got {name_of(factors)}."
        )
    if not factors:
        raise ValueError("kron_matvec: expected at least one factor, got none.")
    for k, factor in enumerate(factors):
        check_array("kron_matvec", f"factors[{k}]", factor)
        if factor.ndim != 2:
            raise ValueError(
                f"kron_matvec: expected factors[{k}] to be a matrix, got shape {factor.shape}."
            )
    check_array("kron_matvec", "x", x)
    columns = math.prod(factor.shape[1] for factor in factors)
    if x.shape[-1:] != (columns,):
        raise ValueError(
            f"kron_matvec: expected x of shape (*batch, {columns}) for factors of shapes "
            f"{[factor.shape for factor in factors]}, got {x.shape}."
        )


@jax.jit
def _kron_matvec(factors: tuple[Array, ...], x: Array) -> Array:
    dtype = jnp.result_type(*factors, x)
    wide = widened(dtype) if jnp.issubdtype(dtype, jnp.inexact) else dtype
    matrices = _merged([_whole(factor.astype(wide), 0) for factor in factors])
    batch = x.shape[:-1]
    y = _whole(x.astype(wide), len(batch)).reshape(*batch, *(a.shape[1] for a in matrices))
    order = list(range(len(matrices)))  # the factor that each axis after the batch belongs to
    # Factors that shrink go first, so no intermediate is larger than both x and the result.
    # Otherwise the last goes first, which brings the axes round to where they began.
    for k in sorted(order, key=lambda k: (matrices[k].shape[0] > matrices[k].shape[1], -k)):
        y = _applied(matrices[k], y, len(batch), len(batch) + order.index(k))
        order = [k, *(other for other in order if other != k)]
    y = y.transpose(*range(len(batch)), *(len(batch) + order.index(k) for k in sorted(order)))
    y = y.reshape(*batch, math.prod(a.shape[0] for a in matrices))
    return _sharded_like(y.astype(dtype), x)


def _applied(a: Array, y: Array, lead: int, axis: int) -> Array:
    """Multiply an axis of `y` by `a`, and put it first after the `lead` batch axes."""
    small = max(a.shape) <= _MERGED_SIZE and a.size <= math.prod(y.shape[lead:])
    if not small or any(jax.typeof(y).sharding.spec):
        return jnp.moveaxis(jnp.tensordot(y, a, (axis, 1), precision="highest"), -1, lead)
    # With a copy of a small factor for each sample, the product comes out in the order wanted.
    batch = tuple(range(lead))
    copies = jnp.broadcast_to(a, y.shape[:lead] + a.shape)
    return jax.lax.dot_general(copies, y, (((lead + 1,), (axis,)), (batch, batch)), "highest")


def _merged(factors: list[Array]) -> list[Array]:
    """The same product in fewer factors."""
    merged = factors[:1]
    for b in factors[1:]:
        a = merged[-1]
        shape = (a.shape[0] * b.shape[0], a.shape[1] * b.shape[1])
        if max(shape) <= _MERGED_SIZE:
            merged[-1] = (a[:, None, :, None] * b[None, :, None, :]).reshape(shape)
        else:
            merged.append(b)
    return merged


def _whole(array: Array, start: int) -> Array:
    """On an explicit mesh, gather the axes from `start` on, which are about to be reshaped."""
    sharding = jax.typeof(array).sharding
    if not any(sharding.spec[start:]):
        return array
    return jax.sharding.reshard(array, sharding.update(spec=jax.P(*sharding.spec[:start])))


def _sharded_like(y: Array, x: Array) -> Array:
    """On an explicit mesh, split the last axis as that of `x` is, if its length allows."""
    sharding = jax.typeof(x).sharding
    if not any(sharding.spec[x.ndim - 1 :]):
        return y
    shards = x.shape[-1] // sharding.shard_shape(x.shape)[-1]
    return y if y.shape[-1] % shards else jax.sharding.reshard(y, sharding)
