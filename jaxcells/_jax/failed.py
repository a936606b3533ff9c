"""Results that have failed, and their derivatives."""

import functools

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxcells._jax.slopes import times
from jaxcells._jax.values import PyTree, is_inexact


def failed_unless(
    ok: Array | None, results: PyTree, *, shared: PyTree = (), own: PyTree = ()
) -> PyTree:
    """`results`, with NaN in each floating leaf where `ok` is false. None counts as all true.

    Every derivative of a failed entry is NaN too, but a tangent or cotangent of 0 gives 0. So a
    failure that is masked out spoils nothing, provided that it was computed from finite values.

    What was computed in a failure's place may not depend on the inputs at all, so name them: `own`
    for those that begin with the axes of `ok`, as `results` do, and `shared` for the others.
    """
    if ok is None:
        return results
    cause = jnp.zeros_like(ok, jnp.float32)
    for inputs, rank in ((shared, 0), (own, ok.ndim)):
        for leaf in map(_nan, filter(is_inexact, jax.tree.leaves(inputs))):
            cause += leaf.real.sum(range(rank, leaf.ndim)).astype(cause.dtype)

    def one(leaf: Array) -> Array:
        axes = range(ok.ndim, leaf.ndim)
        failed = _nan(leaf + jnp.expand_dims(cause, axes).astype(leaf.dtype))
        # On an explicit mesh, `where` wants all three sharded alike. Adding −0 changes no value.
        good = jnp.expand_dims(ok, axes) | jnp.zeros_like(failed, bool)
        return jnp.where(good, leaf + jnp.full_like(failed, -0.0), failed)

    return jax.tree.map(lambda leaf: one(leaf) if is_inexact(leaf) else leaf, results)


@jax.custom_jvp
def without_derivatives_unless(
    oks: list[Array], results: list[PyTree], inputs: PyTree
) -> list[PyTree]:
    """`results` as they are, but each with the derivatives that `failed_unless` gives."""
    return results


@functools.partial(without_derivatives_unless.defjvp, symbolic_zeros=True)
def _failed_jvp(primals: PyTree, tangents: PyTree) -> tuple[list[PyTree], list[PyTree]]:
    (oks, results, inputs), (_, changes, of_inputs) = primals, tangents
    pairs = zip(jax.tree.leaves(inputs), jax.tree.leaves(of_inputs), strict=True)
    moved = [pair for pair in pairs if not isinstance(pair[1], SymbolicZero)]

    def failed(results: list[PyTree], shared: list[Array]) -> list[PyTree]:
        return [failed_unless(*pair, shared=shared) for pair in zip(oks, results, strict=True)]

    changes = jax.tree.map(
        lambda r, c: jnp.zeros_like(r) if isinstance(c, SymbolicZero) else c, results, changes
    )
    given = (results, [pair[0] for pair in moved]), (changes, [pair[1] for pair in moved])
    return without_derivatives_unless(*primals), jax.jvp(failed, *given)[1]


def _nan(x: Array) -> Array:
    """NaN, as are all its derivatives. A gradient keeps none, or `debug_nans` would stop."""
    return _spoilt.bind(_one(x))


@jax.custom_jvp
def _one(x: Array) -> Array:
    # Under `vmap` it must be batched as its tangent is. The compiler removes the select, and `x`.
    return jnp.where(jnp.zeros_like(x, bool), x, jnp.ones_like(x))


_one.defjvps(lambda tangent, one, x: times(one, tangent))


def _nan_unless_zero(x: Array) -> Array:
    return jnp.where(x == 0, x, jnp.full_like(x, jnp.nan))


# The product with NaN, in which 0 wins. A primitive, since JAX could not tell that it is linear.
_spoilt = Primitive("jaxcells_spoilt")
_spoilt.def_impl(jax.jit(_nan_unless_zero))
_spoilt.def_abstract_eval(lambda x: x)
mlir.register_lowering(_spoilt, mlir.lower_fun(_nan_unless_zero, multiple_results=False))
ad.deflinear2(_spoilt, lambda ct, _: [_spoilt.bind(ct)])
batching.defvectorized(_spoilt)


def finite_part(x: Array, *, of_cotangent: bool = False) -> Array:
    """`x` with 0 for NaN and infinities, in its value and its tangents; or else in its cotangents.

    The other direction passes unchanged. It keeps a NaN out of a product with a matrix whose zeros
    stand for no dependence. The caller must carry the NaN to where it belongs.
    """
    return _finite_part.bind(x, active=not of_cotangent)


def _cleared(x: Array, *, active: bool) -> Array:
    return jnp.where(jnp.isfinite(x), x, 0) if active else x


# A primitive, since JAX could not tell that it is linear wherever it is given finite numbers.
_finite_part = Primitive("jaxcells_finite_part")
_finite_part.def_impl(_cleared)
_finite_part.def_abstract_eval(lambda x, active: x)
mlir.register_lowering(_finite_part, mlir.lower_fun(_cleared, multiple_results=False))
ad.deflinear2(_finite_part, lambda ct, _, active: [_finite_part.bind(ct, active=not active)])
batching.defvectorized(_finite_part)
