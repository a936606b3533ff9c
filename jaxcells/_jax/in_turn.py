"""A function that `vmap` runs for one member after another, if there is a single CPU device."""

import dataclasses
import functools
from collections.abc import Callable

import jax
from jax import Array
from jax.core import ShapedArray

from jaxcells._jax.arguments import replaced
from jaxcells._jax.jaxprs import Interpreter
from jaxcells._jax.operation import Arrays, Axes, Plain
from jaxcells._jax.values import PyTree


def in_turn(function: Callable[[PyTree], PyTree], argument: PyTree) -> PyTree:
    """`function(argument)`. It has no derivative."""
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(argument)
    operation = _InTurn(functools.partial(Interpreter({}).evaluate, traced))
    results = operation(*traced.consts, *jax.tree.leaves(argument))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


@dataclasses.dataclass(frozen=True, repr=False)
class _InTurn(Plain):
    member: "_InTurn | None" = None  # what the outermost `vmap` maps, along `axes`
    axes: Axes = ()

    def vmap(self, args: Arrays, axes: Axes) -> Arrays:
        return _InTurn(jax.vmap(self.function, axes), self, axes)(*args)

    def on_one_cpu(self, *args: ShapedArray) -> Callable[..., Arrays] | None:
        if (member := self.member) is None:
            return None

        def sequential(*args: Array) -> Arrays:
            own = {i: args[i] for i, axis in enumerate(self.axes) if axis == 0}
            return jax.lax.map(lambda own: member(*replaced(args, own)), own)

        return sequential
