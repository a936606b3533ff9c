"""Giving the float32 products of a computation narrower operands."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import ClosedJaxpr, Literal, jaxpr_as_fun

from jaxcells._jax.jaxprs import equations, is_jaxpr, opened
from jaxcells._jax.kernel import can_mark
from jaxcells._jax.loops import hoisted
from jaxcells._jax.operation import plain_jaxpr
from jaxcells._jax.small import in_one_kernel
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
    if not is_jaxpr(value) or not any(_is_wide(e) or plain_jaxpr(e) for e in equations(value)):
        return value
    if value not in _known(dtype):
        eqns = [new for eqn in opened(value).eqns for new in _equations(eqn, dtype)]
        jaxpr = opened(value).replace(eqns=eqns)
        _known(dtype)[value] = jaxpr if value is opened(value) else ClosedJaxpr(jaxpr, value.consts)
    return _known(dtype)[value]


def _is_wide(eqn: Any) -> bool:
    if eqn.primitive.name not in _PRODUCTS or eqn.params["precision"] is not None:
        return False
    return all(var.aval.dtype == jnp.float32 for var in (*eqn.invars, *eqn.outvars))


def _equations(eqn: Any, dtype: Any) -> list[Any]:
    if _is_wide(eqn):
        return _in_place_of(eqn, _narrow_product(eqn.primitive, eqn.params, dtype))
    if (loop := plain_jaxpr(eqn)) is not None:
        return _called(eqn, functools.partial(in_one_kernel, jaxpr_as_fun(_narrowed(loop, dtype))))
    new = eqn.replace(params={k: _narrowed(v, dtype) for k, v in eqn.params.items()})
    if eqn.primitive.name == "scan" and new.params["jaxpr"] is not eqn.params["jaxpr"]:
        return _called(eqn, functools.partial(hoisted, new))  # It now casts its weights.
    return [new]


def _called(eqn: Any, function: Callable[..., PyTree]) -> list[Any]:
    return _in_place_of(eqn, lambda *args: list(map(jnp.copy, jax.jit(function)(*args))))


def _narrow_product(primitive: Any, params: dict[str, Any], dtype: Any) -> Callable[..., Array]:
    """The rule for its tangent is what makes a gradient's products narrow too.

    float16 would lose small cotangents, so there they stay float32.
    """
    inner = dtype if dtype == jnp.bfloat16 else jnp.dtype(jnp.float32)

    def apply(operands: Any, given: Any, result: Any) -> Array:
        operands = (operand.astype(given) for operand in operands)
        own = params | {"preferred_element_type": jnp.dtype(result)}
        return primitive.bind(*operands, **own).astype(jnp.float32)

    @jax.custom_jvp
    def product(left: Array, right: Array) -> Array:
        result = apply((left, right), dtype, jnp.float32)
        # jaxlib 0.12.1 would fuse a vector's product with the sum after it, and fail to compile it.
        return result if can_mark() else jax.lax.optimization_barrier(result)

    def rule(primals: Any, tangents: Any) -> tuple[Array, Array]:
        pairs = (tangents[0], primals[1]), (primals[0], tangents[1])
        moved = (pair for pair in pairs if not any(isinstance(a, SymbolicZero) for a in pair))
        terms = (apply(pair, inner, inner) for pair in moved)
        return product(*primals), functools.reduce(jnp.add, terms)

    product.defjvp(rule, symbolic_zeros=True)
    # Cast outside the rule, where a loop can do it once for its weights.
    return lambda left, right: product(left.astype(inner), right.astype(inner))


def _in_place_of(eqn: Any, function: Callable[..., PyTree]) -> list[Any]:
    """The equations of `function`, which has no constants, on the variables of `eqn`."""
    with eqn.ctx.manager:
        inner = opened(jax.make_jaxpr(function)(*(var.aval for var in eqn.invars)))
    names = dict(zip((*inner.invars, *inner.outvars), (*eqn.invars, *eqn.outvars), strict=True))

    def renamed(variables: Any) -> list[Any]:
        return [var if isinstance(var, Literal) else names.get(var, var) for var in variables]

    return [e.replace(invars=renamed(e.invars), outvars=renamed(e.outvars)) for e in inner.eqns]
