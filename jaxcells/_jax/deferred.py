"""A choice that waits to see whether the call is one of many under `vmap`."""

import dataclasses
import functools
from collections.abc import Callable

import jax
from jax import Array
from jax.extend.core import jaxpr_as_fun

from jaxcells._jax.arguments import replaced
from jaxcells._jax.operation import Arrays, Axes, Operation, Tangents
from jaxcells._jax.values import PyTree, is_inexact


def until_mapped(
    alone: Callable[..., PyTree], among: Callable[..., PyTree], shared: int, *args: PyTree
) -> PyTree:
    """`alone(*args)`, or `among(n, *args)` for each of n members that share so many first leaves.

    Both must compute the same, and close over no tracer. A derivative that is taken inside the
    `vmap` is that of `alone`.
    """
    leaves, structure = jax.tree.flatten(args)
    if not all(jax.typeof(leaf).sharding.mesh.empty for leaf in leaves):
        return alone(*args)
    traced, shapes = jax.make_jaxpr(
        lambda *leaves: alone(*jax.tree.unflatten(structure, leaves)), return_shape=True
    )(*leaves)

    def flat(members: int, *leaves: Array) -> Arrays:
        return jax.tree.leaves(among(members, *jax.tree.unflatten(structure, leaves)))

    function: Callable[..., Arrays] = jaxpr_as_fun(traced)
    if not traced.effects and all(map(is_inexact, jax.tree.leaves(shapes))):
        function = _Deferred(function, flat, shared)
    return jax.tree.unflatten(jax.tree.structure(shapes), function(*leaves))


@dataclasses.dataclass(frozen=True, repr=False)
class _Deferred(Operation):
    alone: Callable[..., Arrays]
    among: Callable[..., Arrays]
    shared: int

    def run(self, *args: Array) -> Arrays:
        return self.alone(*args)

    @property
    def plain(self) -> Callable[..., Arrays]:
        return self.alone

    def jvp(self, primals: Arrays, tangents: Tangents) -> tuple[Arrays, Arrays]:
        given = {i: tangent for i, tangent in enumerate(tangents) if tangent is not None}
        values = {i: primals[i] for i in given}
        return jax.jvp(lambda own: self.alone(*replaced(primals, own)), (values,), (given,))

    def vmap(self, args: Arrays, axes: Axes) -> Arrays:
        members = args[axes.index(0)].shape[0]
        known = isinstance(members, int) and 0 not in axes[: self.shared]
        each = functools.partial(self.among, members) if known else self.alone
        return jax.vmap(each, axes)(*args)
