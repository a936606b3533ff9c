"""Giving the float32 products of a computation narrower operands."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jax.lax import DotAlgorithmPreset

from jaxcells._jax.jaxprs import bind, is_jaxpr, opened, primitives
from jaxcells._jax.values import PyTree

_PRODUCTS = frozenset({"dot_general", "conv_general_dilated"})


def with_narrow_products(function: Callable[[], PyTree], dtype: Any) -> PyTree:
    """`function()`, with operands of `dtype` and sums in float32 in its real float32 products.

    A product that names its precision keeps it, as those inside a solver do.
    """
    with jax.default_matmul_precision(None):
        traced, shapes = jax.make_jaxpr(function, return_shape=True)()
    results = jaxpr_as_fun(_narrowed(traced, jnp.dtype(dtype)))()
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


@functools.cache
def _known(dtype: Any) -> weakref.WeakKeyDictionary[Any, Any]:
    """What has been rewritten. `jit` finds a compiled program by the identity of its jaxpr."""
    return weakref.WeakKeyDictionary()


def _narrowed(value: Any, dtype: Any) -> Any:
    """A jaxpr or a parameter of an equation, rewritten. No type changes, so its holder stands."""
    if type(value) is tuple or (isinstance(value, tuple) and any(map(is_jaxpr, value))):
        return getattr(type(value), "_make", type(value))(_narrowed(item, dtype) for item in value)
    if not is_jaxpr(value) or not primitives(value) & _PRODUCTS:
        return value
    if value not in _known(dtype):
        eqns = [new for eqn in opened(value).eqns for new in _equations(eqn, dtype)]
        jaxpr = opened(value).replace(eqns=eqns)
        _known(dtype)[value] = jaxpr if value is opened(value) else ClosedJaxpr(jaxpr, value.consts)
    return _known(dtype)[value]


def _equations(eqn: Any, dtype: Any) -> list[Any]:
    if eqn.primitive.name not in _PRODUCTS:
        return [eqn.replace(params={k: _narrowed(v, dtype) for k, v in eqn.params.items()})]
    types = [var.aval for var in eqn.invars]
    if eqn.params["precision"] is not None or any(t.dtype != jnp.float32 for t in types):
        return [eqn]
    params = eqn.params | {"preferred_element_type": jnp.dtype(jnp.float32)}
    if eqn.primitive.name == "dot_general" and dtype == jnp.bfloat16:
        # With it, the products of a gradient round their cotangents too. A CPU has no other one.
        params["precision"] = DotAlgorithmPreset.BF16_BF16_F32

    def product(*operands: Any) -> Any:
        return bind(eqn, *(a.astype(dtype) for a in operands), params=params)

    with eqn.ctx.manager:
        inner = opened(jax.make_jaxpr(product)(*types))
    names = dict(zip((*inner.invars, *inner.outvars), (*eqn.invars, *eqn.outvars), strict=True))
    return [
        new.replace(
            invars=[names.get(var, var) for var in new.invars],
            outvars=[names.get(var, var) for var in new.outvars],
        )
        for new in inner.eqns
    ]
