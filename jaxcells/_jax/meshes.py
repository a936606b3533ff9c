"""Solving on an explicit mesh, by leaving the sharding inside the solver to the compiler.

An explicit mesh needs a sharding rule for every operation, and `vmap` over a sharded axis has none
for a solver's gathers, scatters and factorisations. So the solver sees the mesh as automatic. But
`f` may close over arrays of the explicit mesh, so it is traced there and then moved across.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, get_abstract_mesh, use_abstract_mesh
from jax.sharding import PartitionSpec as P

from jaxcells._jax.arguments import replaced
from jaxcells._jax.jaxprs import Interpreter, Rule, bind, bodies
from jaxcells._jax.values import PyTree, explicit_mesh, is_inexact


def with_auto_axes(
    function: Callable[..., PyTree], *args: PyTree, leading: tuple[Array, int] | None = None
) -> PyTree:
    """`function(*args)` with no explicit axes.

    Results are sharded only as `vmap` shards them, and like so many `leading` axes of an array.
    """
    if (mesh := explicit_mesh(args)) is None:
        return function(*args)
    spec = P() if leading is None else P(*jax.typeof(leading[0]).sharding.spec[: leading[1]])
    with use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=spec)(*args)


def on_each_shard(
    function: Callable[[PyTree, PyTree], PyTree], shared: PyTree, batched: PyTree, rank: int
) -> PyTree:
    """`function(shared, batched)`, on an explicit mesh for each device's part of `rank` axes.

    Those axes lead in `batched` and in the results, and are sharded as in the first leaf.
    """
    if (mesh := explicit_mesh((shared, batched))) is None:
        return function(shared, batched)
    specs = P(), P(*jax.typeof(jax.tree.leaves(batched)[0]).sharding.spec[:rank])
    with use_abstract_mesh(mesh):
        args = map(jax.sharding.reshard, (shared, batched), specs)
        axes = frozenset(mesh.explicit_axes)
        return jax.shard_map(function, in_specs=specs, out_specs=specs[1], axis_names=axes)(*args)


def on_this_mesh(rules: Mapping[str, Rule]) -> Interpreter:
    """An interpreter for the current mesh, whichever mesh a jaxpr was traced on."""
    dropped = dict.fromkeys(("reshard", "sharding_constraint"), lambda _, eqn, *args: args)
    return Interpreter({**dropped, "custom_jvp_call": _with_its_rule, **rules}, _moved)


def _moved(value: Any) -> Any:
    if isinstance(value, NamedSharding):
        return NamedSharding(get_abstract_mesh(), P(*[None] * len(value.spec)))
    return value


def _with_its_rule(interpreter: Interpreter, eqn: Any, *args: Array) -> Sequence[Array]:
    """A `custom_jvp` function. Its rule too must be traced on the old mesh, and then moved."""
    types = [var.aval for var in eqn.invars]
    mesh = max((aval.sharding.mesh for aval in types), key=lambda mesh: not mesh.empty)

    @jax.custom_jvp
    def function(*args: Array) -> list[Array]:
        return interpreter.call(bodies(eqn)[0], *args)

    def rule(primals: Any, tangents: Any) -> tuple[list[Array], list[Any]]:
        perturbed = {
            i: tangent
            for i, tangent in enumerate(tangents)
            if not isinstance(tangent, jax.custom_derivatives.SymbolicZero)
        }

        def push(args: list[Array], changes: dict[int, Array]) -> list[Array]:
            def original(given: dict[int, Array]) -> Sequence[Array]:
                return bind(eqn, *replaced(args, given))

            results, pushed = jax.jvp(original, ({i: args[i] for i in perturbed},), (changes,))
            return [*results, *(t for r, t in zip(results, pushed, strict=True) if is_inexact(r))]

        with use_abstract_mesh(mesh):
            traced = jax.make_jaxpr(push)(types, {i: types[i] for i in perturbed})
        both = interpreter.call(traced, *primals, *perturbed.values())
        results, pushed = both[: len(eqn.outvars)], iter(both[len(eqn.outvars) :])
        return results, [
            next(pushed) if is_inexact(r) else np.zeros(r.shape, jax.dtypes.float0) for r in results
        ]

    function.defjvp(rule, symbolic_zeros=True)
    return function(*args)
