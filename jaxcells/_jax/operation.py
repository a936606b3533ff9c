"""A JAX primitive whose rules are the methods of an object.

`custom_jvp` leaves the transposition to JAX, which cannot transpose a loop of unknown length, and
`custom_vjp` gives up forward mode. An `Operation` can state all of its rules, so it keeps both.
"""

import dataclasses
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import ClosedJaxpr, JaxprEqn, Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir
from jax.interpreters.partial_eval import dce_jaxpr, dce_rules

from jaxcells._jax import kernel
from jaxcells._jax.arguments import replaced
from jaxcells._jax.jaxprs import (
    bind,
    bodies,
    equations,
    opened,
    primitives,
    told_which_are_used,
    walk,
)
from jaxcells._jax.values import PyTree

Arrays: TypeAlias = Sequence[Array]
Tangents: TypeAlias = Sequence[Array | None]  # None stands for zero
Axes: TypeAlias = tuple[int | None, ...]  # 0 for a batched argument


class Operation(ABC):
    """A function from arrays to a pytree, with its own rules for `jvp` and `vmap`."""

    @abstractmethod
    def run(self, *args: Array) -> PyTree:
        """Compute the results. This is never differentiated."""

    @abstractmethod
    def jvp(self, primals: Arrays, tangents: Tangents) -> tuple[PyTree, Arrays]:
        """The results, and the tangents of their leading leaves. The others have none."""

    @abstractmethod
    def vmap(self, args: Arrays, axes: Axes) -> PyTree:
        """The results for batched arguments, all batched along axis 0."""

    @property
    def plain(self) -> Callable[..., Arrays] | None:
        """The same results by JAX's own operations, if `run` is only a faster way to them."""
        return None

    def on_one_cpu(self, *args: Any) -> Callable[..., Arrays] | None:
        """A faster `run` for arguments of these types, if the program has a single CPU device."""
        return None

    def __call__(self, *args: Array) -> PyTree:
        with jax.default_matmul_precision("highest"):
            jaxpr, shapes = jax.make_jaxpr(lambda *args: self.run(*args), return_shape=True)(*args)
        native = any(eqn.params.get("native") for eqn in equations(jaxpr))  # See `platforms`.
        results = _primitive.bind(*args, traced=_Traced(self, jaxpr), native=native, used=None)
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    def __repr__(self) -> str:
        return type(self).__name__


@dataclasses.dataclass(frozen=True, repr=False)
class Plain(Operation):
    """A function that is lowered on its own, for use within the `run` of another operation."""

    function: Callable[..., Arrays]

    def run(self, *args: Array) -> Arrays:
        return self.function(*args)

    def jvp(self, primals: Arrays, tangents: Tangents) -> tuple[PyTree, Arrays]:
        raise NotImplementedError("`run` is never differentiated.")

    def vmap(self, args: Arrays, axes: Axes) -> Arrays:
        return Plain(jax.vmap(self.function, axes))(*args)


class LinearMap(NamedTuple):
    """Two ways to compute `(fixed, linear) ↦ results`, linear in the second argument."""

    fast: Callable[[Arrays, Arrays], Arrays]
    differentiable: Callable[[Arrays, Arrays], Arrays]


@dataclasses.dataclass(frozen=True, repr=False)
class Linear(Operation):
    """A linear map and its transpose. The first `fixed` arguments are its coefficients."""

    forward: LinearMap
    backward: LinearMap
    fixed: int

    def run(self, *args: Array) -> Arrays:
        return self.forward.fast(args[: self.fixed], args[self.fixed :])

    def jvp(self, primals: Arrays, tangents: Tangents) -> tuple[Arrays, Arrays]:
        perturbed = {i: tangent for i, tangent in enumerate(tangents) if tangent is not None}

        def function(values: dict[int, Array]) -> Arrays:
            args = replaced(primals, values)
            return list(self.forward.differentiable(args[: self.fixed], args[self.fixed :]))

        with jax.default_matmul_precision("highest"):
            return jax.jvp(function, ({i: primals[i] for i in perturbed},), (perturbed,))

    def vmap(self, args: Arrays, axes: Axes) -> Arrays:
        fixed, linear = axes[: self.fixed], axes[self.fixed :]

        def summed(transpose: Callable[[Arrays, Arrays], Arrays]) -> Any:
            def function(*args: Arrays) -> Arrays:
                each = jax.vmap(transpose, (fixed, 0))(*args)
                return [c.sum(0) if a is None else c for c, a in zip(each, linear, strict=True)]

            return function

        forward = LinearMap(*(jax.vmap(way, (fixed, linear)) for way in self.forward))
        return Linear(forward, LinearMap(*map(summed, self.backward)), self.fixed)(*args)


def plain_jaxpr(eqn: JaxprEqn) -> ClosedJaxpr | None:
    """What an equation stands for, if it is an operation that has a `plain` form."""
    if eqn.primitive is not _primitive:
        return None
    with eqn.ctx.manager:
        return eqn.params["traced"].plain


def only_traced(refuse: Callable[..., NoReturn]) -> Callable[[Array], Array]:
    """A function whose result is like its argument, and that calls `refuse` if it is ever run."""
    primitive = Primitive("jaxcells_unavailable")
    primitive.def_impl(refuse)
    primitive.def_abstract_eval(lambda like: like)
    mlir.register_lowering(primitive, refuse)
    batching.defvectorized(primitive)
    return primitive.bind


_primitive = Primitive("jaxcells_operation")
_primitive.multiple_results = True


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _Traced:
    """An operation and its trace. Shown a jaxpr, JAX would expect a rule to expand it early."""

    operation: Any
    jaxpr: Any

    @functools.cached_property
    def plain(self) -> ClosedJaxpr | None:
        function = self.operation.plain
        with jax.default_matmul_precision(None):
            return function and jax.make_jaxpr(lambda *a: function(*a))(*self.jaxpr.in_avals)

    def __repr__(self) -> str:
        return repr(self.operation)


def _check_forward_mode(jaxpr: Any) -> None:
    """Reverse mode also traces a `jvp`, but transposes it before it is run or mapped."""
    if primitives(jaxpr) & {"custom_lin", "call_hi_primitive_linearized"}:
        raise TypeError(
            "jaxcells: got a custom_vjp function under forward mode (jvp, jacfwd or hessian); "
            "expected reverse mode (grad, vjp or jacrev), the only one that it has. For both, "
            "give the function a custom_jvp instead."
        )


def _evaluate(*args: Array, traced: _Traced, **_: Any) -> Arrays:
    _check_forward_mode(traced.jaxpr)
    return jaxpr_as_fun(traced.jaxpr)(*args)


def _lower(
    context: Any, *args: Any, traced: _Traced, native: bool, used: tuple[bool, ...] | None
) -> Any:
    _check_forward_mode(traced.jaxpr)
    if native:  # XLA drops dead code by itself, but not the unused results of a native call.
        traced = _Traced(traced.operation, _only_used(traced.jaxpr, used))
    if kernel.on_one_cpu(context) and (function := traced.operation.on_one_cpu(*context.avals_in)):
        return mlir.lower_fun(function, multiple_results=True)(context, *args)
    function = jaxpr_as_fun(traced.jaxpr)
    if kernel.on_one_cpu(context) and kernel.can_mark() and not kernel.fits(traced.jaxpr):
        function = functools.partial(_with_loops_apart, traced.jaxpr)
    return kernel.lower(context, function, traced.jaxpr, *args)


def _only_used(jaxpr: ClosedJaxpr, used: tuple[bool, ...] | None) -> ClosedJaxpr:
    """The same without dead code, and with zeros for the results that are not used."""
    used = used or (True,) * len(jaxpr.out_avals)
    live = dce_jaxpr(opened(jaxpr), used, instantiate=True)[0]

    def function(*args: Array) -> Arrays:
        results = iter(jaxpr_as_fun(ClosedJaxpr(live, jaxpr.consts))(*args))
        pairs = zip(used, jaxpr.out_avals, strict=True)
        return [next(results) if flag else ad.zeros_like_aval(aval) for flag, aval in pairs]

    return jax.make_jaxpr(function)(*jaxpr.in_avals)


def _without_dead_code(used: list[bool], *rest: Any) -> tuple[list[bool], JaxprEqn | None]:
    inputs, told = told_which_are_used(used, *rest)
    return inputs, rest[-1] if told and not told.params["native"] else told


def _with_loops_apart(jaxpr: ClosedJaxpr, *args: Array) -> Arrays:
    """Evaluate what is no single kernel, so that each of its outer loops can still be one."""

    def apply(eqn: JaxprEqn, args: list[Array]) -> Arrays:
        function = functools.partial(bind, eqn)
        with eqn.ctx.manager:
            apart = eqn.primitive.name == "while" and all(map(kernel.fits, bodies(eqn)))
            return (Plain(function) if apart else function)(*args)

    return walk(jaxpr, [*jaxpr.consts, *args], apply, lambda var: var.val)


def _types(*args: Any, traced: _Traced, **_: Any) -> tuple[Any, Any]:
    return traced.jaxpr.out_avals, traced.jaxpr.effects


def _jvp(primals: Arrays, tangents: Any, *, traced: _Traced, **_: Any) -> tuple[Any, Any]:
    given = [None if isinstance(tangent, ad.Zero) else tangent for tangent in tangents]
    results, perturbed = traced.operation.jvp(primals, given)
    results = jax.tree.leaves(results)
    zeros = [ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results[len(perturbed) :]]
    return results, [*perturbed, *zeros]


def _transpose(cotangents: Any, *args: Any, traced: _Traced, **_: Any) -> Tangents:
    operation: Linear = traced.operation
    fixed, linear = args[: operation.fixed], args[operation.fixed :]
    transposed = Linear(operation.backward, operation.forward, operation.fixed)
    results = transposed(*fixed, *map(ad.instantiate_zeros, cotangents))
    wanted = [
        r if ad.is_undefined_primal(a) else None for r, a in zip(results, linear, strict=True)
    ]
    return [None] * len(fixed) + wanted


def _batch(
    axis: Any, args: Arrays, dims: Any, *, traced: _Traced, **params: Any
) -> tuple[Arrays, Any]:
    if all(dim is None for dim in dims):
        return _primitive.bind(*args, traced=traced, **params), [None] * len(traced.jaxpr.out_avals)
    _check_forward_mode(traced.jaxpr)
    args = [a if d is None else jnp.moveaxis(a, d, 0) for a, d in zip(args, dims, strict=True)]
    results = jax.tree.leaves(
        traced.operation.vmap(args, tuple(None if d is None else 0 for d in dims))
    )
    return results, [0] * len(results)


_primitive.def_impl(_evaluate)
_primitive.def_effectful_abstract_eval(_types)
mlir.register_lowering(_primitive, _lower)
dce_rules[_primitive] = _without_dead_code
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.fancy_primitive_batchers[_primitive] = _batch
