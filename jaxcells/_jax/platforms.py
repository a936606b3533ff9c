"""A computation that is chosen only once the platform is known.

`lax.platform_dependent` traces every branch. Here a branch may need a compiler that is missing.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jaxcells._jax.jaxprs import opened
from jaxcells._jax.values import PyTree, apart

_primitive = Primitive("jaxcells_on_platform")
_primitive.multiple_results = True


def over_samples(
    choose: Callable[[tuple[str, ...]], Callable[[PyTree, PyTree], tuple[PyTree, PyTree]]],
    shared: PyTree,
    samples: PyTree,
    like: tuple[PyTree, PyTree],
) -> tuple[PyTree, PyTree]:
    """`choose(platforms)(shared, samples)`, which has no derivative and no rule for `vmap`.

    It returns sums over the samples, and results for each, with the shapes in `like`. Samples lie
    along the first axis. If that is sharded, each device works on its own.
    """
    args, structure = jax.tree.flatten((shared, samples))
    shapes, result = jax.tree.flatten(like)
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

    def flat(platforms: tuple[str, ...]) -> Callable[..., list[Array]]:
        function = choose(platforms)
        return lambda *args: jax.tree.leaves(function(*jax.tree.unflatten(structure, args)))

    counts = len(jax.tree.leaves(shared)), len(jax.tree.leaves(like[0]))
    found = _primitive.bind(*args, choose=flat, types=types, counts=counts, shown=_witness())
    return jax.tree.unflatten(result, found)


@functools.cache
def _witness() -> tuple[Any, ...]:
    """A jaxpr that tells JAX, before it lowers a program, that partitioning needs the devices."""
    like = jax.ShapeDtypeStruct((1,), "float32")
    function = _partitioned(lambda x: [x], [like], [like], 0, 0)
    return (opened(apart(jax.make_jaxpr(function), like)),)


def _evaluate(*args: Array, **params: Any) -> Any:
    with jax.disable_jit(False):
        return jax.jit(functools.partial(_primitive.bind, **params))(*args)


def _lower(
    context: Any, *args: Any, choose: Any, types: Any, counts: tuple[int, int], shown: Any
) -> Any:
    module = context.module_context
    function = choose(tuple(module.platforms))
    if getattr(module.axis_context, "num_devices", 1) > 1:
        function = _partitioned(function, context.avals_in, types, *counts)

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
