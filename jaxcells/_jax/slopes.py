"""Other derivatives for the primitives whose own may be NaN where their value is finite.

JAX multiplies the slope of sqrt at 0 by a tangent of 0, and gets NaN. A solver meets that product
all the time: its Jacobian has a tangent of 0 for all states but one, and so has a state that does
not depend on the input. These are rules for an `Interpreter`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxcells._jax.jaxprs import Interpreter, Rule, bodies, primitives

Product: TypeAlias = Callable[[Array, Array], Array]  # of a slope and a tangent

# Each gives the slope in each argument, in terms of functions `op` that have these same rules.
_SLOPES: dict[str, tuple[Callable[..., Array], ...]] = {
    "sqrt": (lambda op, x: op("rsqrt", x) / 2,),
    "rsqrt": (lambda op, x: -op("pow", x, jnp.full_like(x, -1.5)) / 2,),
    "cbrt": (lambda op, x: op("pow", jnp.abs(x), jnp.full_like(x, -2 / 3)) / 3,),
    "asin": (lambda op, x: op("rsqrt", 1 - x * x),),
    "acos": (lambda op, x: -op("rsqrt", 1 - x * x),),
    "acosh": (lambda op, x: op("rsqrt", x * x - 1),),
    "pow": (
        lambda op, x, n: n * op("pow", jnp.where((n == 0) & (x == 0), 1, x), n - 1),
        lambda op, x, n: op("pow", x, n) * jnp.log(jnp.where(x == 0, 1, x)),
    ),
}
SINGULAR = frozenset(_SLOPES)
OPAQUE = frozenset({"pure_callback", "io_callback", "ffi_call", "pallas_call"})


def _zero_wins(slope: Array, tangent: Array) -> Array:
    return jnp.where((tangent == 0) | (slope == 0), 0, slope * tangent)


# A primitive, since JAX could not tell that the comparison leaves it linear.
_times = Primitive("jaxcells_times")


def _times_batched(axis: Any, args: Sequence[Array], dims: Sequence[Any]) -> tuple[Array, Any]:
    if all(dim is None for dim in dims):
        return _times.bind(*args), None
    pairs = list(zip(args, dims, strict=True))
    model = next(jnp.moveaxis(arg, dim, 0) for arg, dim in pairs if dim is not None)
    args = [jnp.expand_dims(a, 0) if d is None else jnp.moveaxis(a, d, 0) for a, d in pairs]
    return _times.bind(*(arg + jnp.zeros_like(model) for arg in args)), 0


_times.def_impl(_zero_wins)
_times.def_abstract_eval(lambda slope, tangent: tangent)
mlir.register_lowering(_times, mlir.lower_fun(_zero_wins, multiple_results=False))
ad.defbilinear(_times, lambda ct, _, b: _times.bind(b, ct), lambda ct, a, _: _times.bind(a, ct))
batching.fancy_primitive_batchers[_times] = _times_batched


def _finite_times(slope: Array, tangent: Array) -> Array:
    return jnp.where(jnp.isfinite(slope), slope, 0) * tangent


@functools.cache
def _function(name: str, product: Product) -> Callable[..., Array]:
    function = jax.custom_jvp(lambda *args: getattr(lax, name)(*args))

    def op(name: str, *args: Array) -> Array:
        return _function(name, product)(*args)

    def rule(args: Sequence[Array], tangents: Sequence[Any]) -> tuple[Array, Array]:
        pairs = zip(_SLOPES[name], tangents, strict=True)
        terms = [product(s(op, *args), t) for s, t in pairs if not isinstance(t, SymbolicZero)]
        return function(*args), functools.reduce(jnp.add, terms)

    function.defjvp(rule, symbolic_zeros=True)
    return function


def _singular(product: Product, interpreter: Interpreter, eqn: Any, *args: Array) -> Any:
    if not all(jnp.issubdtype(var.aval.dtype, jnp.floating) for var in eqn.invars):
        return interpreter.default(eqn, *args)
    return [_function(eqn.primitive.name, product)(*jnp.broadcast_arrays(*args))]


def _by_selection(interpreter: Interpreter, eqn: Any, a: Array, b: Array) -> Any:
    """`max` or `min`. JAX's rule multiplies by a mask, which lets an infinite cotangent through."""
    if not jnp.issubdtype(eqn.outvars[0].aval.dtype, jnp.floating):
        return interpreter.default(eqn, a, b)
    first = (a > b if eqn.primitive.name == "max" else a < b) | jnp.isnan(a)
    tie = a == b
    return [
        jnp.where(tie, jnp.where(tie, a, 0) / 2 + jnp.where(tie, b, 0) / 2, jnp.where(first, a, b))
    ]


@jax.custom_jvp
def _largest(x: Array) -> Array:
    return x.max(-1)


@_largest.defjvp
def _largest_jvp(args: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (x,), (dx,), value = args, tangents, _largest(*args)
    first = jnp.argmax(x, -1, keepdims=True)
    leads = lax.broadcasted_iota(first.dtype, x.shape, x.ndim - 1) == first
    leads |= x == value[..., None]
    return value, jnp.where(leads, dx, 0).sum(-1) / leads.sum(-1, dtype=x.dtype)


def _by_index(interpreter: Interpreter, eqn: Any, x: Array) -> Any:
    """The largest or least entry. JAX's rule shares the tangent among the entries that equal it.

    XLA may compute an entry twice and round it differently. Then none is equal, and that gives 0/0.
    """
    if not (jnp.issubdtype(x.dtype, jnp.floating) and x.size):
        return interpreter.default(eqn, x)
    axes = eqn.params["axes"]
    x = jnp.moveaxis(x, axes, range(-len(axes), 0)).reshape(*eqn.outvars[0].aval.shape, -1)
    return [_largest(x) if eqn.primitive.name == "reduce_max" else -_largest(-x)]


def _without_its_rule(interpreter: Interpreter, eqn: Any, *args: Array) -> Any:
    body = bodies(eqn)[0]
    return interpreter.call(body, *(lax.stop_gradient(args) if primitives(body) & OPAQUE else args))


def times(slope: Array, tangent: Array) -> Array:
    """The product of arrays of one shape, which is 0 wherever either is, whatever the other."""
    return _times.bind(slope, tangent)


# An infinite slope times a tangent of 0 is 0. A derivative that is truly infinite stays so.
EXACT: dict[str, Rule] = {
    **dict.fromkeys(SINGULAR, functools.partial(_singular, times)),
    **dict.fromkeys(("max", "min"), _by_selection),
}
# An infinite slope counts as 0. For a Jacobian that only serves to stabilise a step.
FINITE: dict[str, Rule] = dict.fromkeys(SINGULAR, functools.partial(_singular, _finite_times))
# The largest or least entry has a derivative, however it is rounded.
EXTREMES: dict[str, Rule] = dict.fromkeys(("reduce_max", "reduce_min"), _by_index)
# A `custom_vjp` function has the derivative of its body, so that forward mode can pass through.
FORWARD: dict[str, Rule] = {"custom_vjp_call": _without_its_rule}
