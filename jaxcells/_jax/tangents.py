"""A value with the tangent of another added, to first order only.

These are primitives, since partial evaluation may drop a `custom_jvp` rule, and a refusal with it.
"""

from collections.abc import Sequence
from typing import NoReturn

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxcells._jax.values import is_inexact


def _refuse(primals: Sequence[Array], tangents: Sequence[Array], *, message: str) -> NoReturn:
    raise TypeError(message)


_refusing = Primitive("jaxcells_refusing")
_refusing.def_impl(lambda x, message: x)
_refusing.def_abstract_eval(lambda x, message: x)
mlir.register_lowering(_refusing, lambda context, x, message: [x])
ad.primitive_jvps[_refusing] = _refuse
batching.defvectorized(_refusing)


def plus_tangent_of(value: Array, other: Array, *, message: str) -> Array:
    """`value`, with the tangent of `other`, which is of its type, added to its own.

    The value of `other` is never computed under `jit`. A derivative that has passed through `other`
    holds to first order only, so to differentiate it again is a `TypeError` with this message.
    """
    return _plus_tangent.bind(value, other, message=message) if is_inexact(value) else value


def _jvp(primals: Sequence[Array], tangents: Sequence[Array], *, message: str) -> tuple[Array, ...]:
    result = _plus_tangent.bind(*primals, message=message)
    if isinstance(tangents[1], ad.Zero):
        return result, tangents[0]
    return _refusing.bind(result, message=message), ad.add_tangents(*tangents)


def _vmap(args: Sequence[Array], axes: Sequence[int | None], *, message: str) -> tuple[Array, int]:
    value, other = jax.vmap(lambda *pair: pair, tuple(axes))(*args)
    return _plus_tangent.bind(value, other, message=message), 0


_plus_tangent = Primitive("jaxcells_plus_tangent")
_plus_tangent.def_impl(lambda value, other, message: value)
_plus_tangent.def_abstract_eval(lambda value, other, message: value)
mlir.register_lowering(_plus_tangent, lambda context, value, other, message: [value])
ad.primitive_jvps[_plus_tangent] = _jvp
batching.primitive_batchers[_plus_tangent] = _vmap
