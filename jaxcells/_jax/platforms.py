"""A computation that is chosen only once the platform is known.

`lax.platform_dependent` traces every branch. Here a branch may need a compiler that is missing.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.interpreters.partial_eval import dce_rules
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jaxcells._jax.jaxprs import told_which_are_used
from jaxcells._jax.values import PyTree

_primitive = Primitive("jaxcells_on_platform")
_primitive.multiple_results = True


class Lowering(NamedTuple):
    """What is known of a program once it is lowered."""

    platforms: tuple[str, ...]
    exported: bool
    used: PyTree  # for each result, whether anything reads it


def over_samples(
    natively: Callable[[Lowering], Callable[..., PyTree] | None],
    otherwise: Callable[..., PyTree],
    like: Callable[..., tuple[PyTree, PyTree]],
    shared: PyTree,
    *samples: PyTree,
) -> tuple[PyTree, PyTree]:
    """`(natively(lowering) or otherwise)(shared, *samples)`, with no derivative and no `vmap`.

    It returns sums over the samples, and results for each, shaped like those of `like`, and None
    for zeros. Samples lie along the first axis. If that is sharded, each device works on its own.
    """
    args, structure = jax.tree.flatten((shared, *samples))
    shapes, result = jax.tree.flatten(like(shared, *samples))
    model = jax.typeof(jax.tree.leaves(samples)[0])
    types = tuple(
        model.update(
            shape=each.shape,
            dtype=each.dtype,
            weak_type=False,
            sharding=model.sharding.update(spec=P(*[None] * len(each.shape))),
        )
        for each in shapes
    )

    def choose(lowering: Lowering) -> tuple[Callable[..., list[Array]], bool]:
        native = natively(lowering._replace(used=jax.tree.unflatten(result, lowering.used)))
        function = native or otherwise

        def flat(*args: Array) -> list[Array]:
            given = jax.tree.unflatten(structure, args)
            return jax.tree.leaves(filled(function(*given), like(*given)))

        return flat, native is not None

    counts = len(jax.tree.leaves(shared)), len(jax.tree.leaves(like(shared, *samples)[0]))
    options = {"choose": choose, "types": types, "counts": counts, "native": True}
    return jax.tree.unflatten(result, _primitive.bind(*args, **options, used=(True,) * len(types)))


def filled(results: PyTree, like: PyTree) -> PyTree:
    """`results`, with zeros where it has None for some part of `like`."""

    def one(found: PyTree, like: PyTree) -> PyTree:
        zeros = functools.partial(jax.tree.map, lambda leaf: jnp.zeros(leaf.shape, leaf.dtype))
        return zeros(like) if found is None else found

    return jax.tree.map(one, results, like, is_leaf=lambda part: part is None)


def _evaluate(*args: Array, **params: Any) -> Any:
    with jax.disable_jit(False):
        return jax.jit(functools.partial(_primitive.bind, **params))(*args)


def _lower(
    context: Any,
    *args: Any,
    choose: Callable[[Lowering], tuple[Callable[..., Any], bool]],
    types: Any,
    counts: tuple[int, int],
    native: bool,  # which the operations around it read
    used: tuple[bool, ...],
) -> Any:
    module = context.module_context
    exported = module.lowering_parameters.for_export
    function, is_native = choose(Lowering(tuple(module.platforms), exported, used))
    count = getattr(module.axis_context, "num_devices", 1)
    mesh = max((aval.sharding.mesh for aval in context.avals_in), key=lambda mesh: mesh.size)
    if is_native and 1 < count == mesh.size <= len(devices := jax.devices(module.platforms[0])):
        function = _partitioned(function, context.avals_in, types, *counts)
        # Partitioning asks for devices only to make a mesh of this shape, so any will do. JAX would
        # hand over the real ones if told ahead, but would then refuse to export the scan too.
        known = {"device_assignment": tuple(devices[:count]), "abstract_mesh": mesh}
        axes = dataclasses.replace(module.axis_context, **known)
        context = context.replace(module_context=module.replace(axis_context=axes))

    def typed(*args: Array) -> list[Array]:
        pairs = zip(function(*args), types, strict=True)
        return [_varying_like(result, aval) for result, aval in pairs]

    return mlir.lower_fun(typed, multiple_results=True)(context, *args)


def _varying_like(value: Array, aval: Any) -> Array:
    missing = aval.manual_axis_type.varying - jax.typeof(value).manual_axis_type.varying
    return jax.lax.pcast(value, tuple(missing), to="varying") if missing else value


def _partitioned(
    function: Callable[..., list[Array]], given: Any, types: Any, shared: int, sums: int
) -> Callable[..., Sequence[Array]]:
    def partition(mesh: Any, args: Any, _: Any) -> Any:
        specs: Any = (getattr(arg.sharding, "spec", ()) for arg in args[shared:])
        axes = next((spec[0] for spec in specs if len(spec) and spec[0]), None)
        devices = math.prod(mesh.shape[name] for name in jax.tree.leaves(axes))
        if given[shared].shape[0] % devices:  # The padding of the last shard would enter the sums.
            axes = None

        def local(*args: Array) -> tuple[Array, ...]:
            results = function(*args)
            totals = jax.lax.psum(results[:sums], axes) if axes else results[:sums]
            return tuple(totals) + tuple(results[sums:])

        def shardings(count: int, whole: int) -> tuple[NamedSharding, ...]:
            return tuple(NamedSharding(mesh, P() if i < whole else P(axes)) for i in range(count))

        return mesh, local, shardings(len(types), sums), shardings(len(given), shared)

    def factors(side: str, avals: Any, whole: int) -> list[list[str]]:
        return [
            ["b" if i >= whole and not axis else f"{side}{i}_{axis}" for axis in range(aval.ndim)]
            for i, aval in enumerate(avals)
        ]

    sides = factors("i", given, shared), factors("o", types, sums)
    wrapped = custom_partitioning(lambda *args: tuple(function(*args)))
    wrapped.def_partition(
        partition,
        infer_sharding_from_operands=lambda *args: partition(*args)[2],
        sharding_rule=" -> ".join(", ".join(map(" ".join, side)) for side in sides),
        need_replication_factors=tuple(
            f for side in sides for each in side for f in each if f != "b"
        ),
    )
    return wrapped


_primitive.def_impl(_evaluate)
_primitive.def_abstract_eval(lambda *args, types, **_: types)
mlir.register_lowering(_primitive, _lower)
dce_rules[_primitive] = told_which_are_used
