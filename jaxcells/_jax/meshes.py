"""Solving on an explicit mesh, by leaving the sharding inside the solver to the compiler.

An explicit mesh needs a sharding rule for every operation, and `vmap` over a sharded axis has none
for a solver's gathers, scatters and factorisations. So the solver sees the mesh as automatic. But
`f` may close over arrays of the explicit mesh, so it is traced there and then moved across.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal
from jax.sharding import NamedSharding, get_abstract_mesh, use_abstract_mesh
from jax.sharding import PartitionSpec as P

from jaxcells._jax.arguments import replaced
from jaxcells._jax.values import PyTree, explicit_mesh, is_inexact


def with_auto_axes(function: Callable[..., PyTree], *args: PyTree) -> PyTree:
    """`function(*args)` with no explicit axes. Results are sharded only as `vmap` shards them."""
    if (mesh := explicit_mesh(args)) is None:
        return function(*args)
    with use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=P())(*args)


def evaluate_here(jaxpr: Any, consts: Sequence[Array], *args: Array) -> list[Array]:
    """`eval_jaxpr` on the current mesh, whichever mesh `jaxpr` was traced on."""
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*consts, *args), strict=True))

    def read(var: Any) -> Any:
        return var.val if isinstance(var, Literal) else values[var]

    for eqn in jaxpr.eqns:
        values.update(zip(eqn.outvars, _apply(eqn, *map(read, eqn.invars)), strict=True))
    return list(map(read, jaxpr.outvars))


def _call(closed: Any, *args: Array) -> list[Array]:
    return evaluate_here(closed.jaxpr, closed.consts, *args)


def _apply(eqn: Any, *args: Array) -> Sequence[Array]:
    name = eqn.primitive.name
    if name in ("reshard", "sharding_constraint"):
        return args
    if name == "jit":
        return _call(eqn.params["jaxpr"], *args)
    if name == "custom_jvp_call":
        return _with_its_rule(eqn)(*args)
    return _bind(eqn, {key: _moved(value) for key, value in eqn.params.items()}, *args)


def _bind(eqn: Any, params: dict[str, Any], *args: Array) -> Sequence[Array]:
    results = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(params))
    return results if eqn.primitive.multiple_results else [results]


def _moved(value: Any) -> Any:
    """A parameter of an operation, for the current mesh."""
    if isinstance(value, NamedSharding):
        return NamedSharding(get_abstract_mesh(), P(*[None] * len(value.spec)))
    if isinstance(value, ClosedJaxpr):
        types = [aval.update(sharding=_moved(aval.sharding)) for aval in value.in_avals]
        return jax.make_jaxpr(lambda *args: _call(value, *args))(*types)
    if isinstance(value, Jaxpr):
        return _moved(ClosedJaxpr(value, ())).jaxpr
    if isinstance(value, tuple) and any(isinstance(part, ClosedJaxpr) for part in value):
        return getattr(type(value), "_make", tuple)(map(_moved, value))
    return value


def _with_its_rule(eqn: Any) -> Callable[..., Sequence[Array]]:
    """A `custom_jvp` function. Its rule too must be traced on the old mesh, and then moved."""
    types = [var.aval for var in eqn.invars]
    mesh = max((aval.sharding.mesh for aval in types), key=lambda mesh: not mesh.empty)

    @jax.custom_jvp
    def function(*args: Array) -> list[Array]:
        return _call(eqn.params["call_jaxpr"], *args)

    def rule(primals: Any, tangents: Any) -> tuple[list[Array], list[Any]]:
        moved = {
            i: tangent
            for i, tangent in enumerate(tangents)
            if not isinstance(tangent, jax.custom_derivatives.SymbolicZero)
        }

        def push(args: list[Array], changes: dict[int, Array]) -> list[Array]:
            def original(given: dict[int, Array]) -> Sequence[Array]:
                return _bind(eqn, eqn.params, *replaced(args, given))

            results, pushed = jax.jvp(original, ({i: args[i] for i in moved},), (changes,))
            return [*results, *(t for r, t in zip(results, pushed, strict=True) if is_inexact(r))]

        with use_abstract_mesh(mesh):
            traced = jax.make_jaxpr(push)(types, {i: types[i] for i in moved})
        both = _call(traced, *primals, *moved.values())
        results, pushed = both[: len(eqn.outvars)], iter(both[len(eqn.outvars) :])
        return results, [
            next(pushed) if is_inexact(r) else np.zeros(r.shape, jax.dtypes.float0) for r in results
        ]

    function.defjvp(rule, symbolic_zeros=True)
    return function
