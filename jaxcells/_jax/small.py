"""A small loop as one CPU kernel, and each of its first derivatives as another."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from jax.extend.core import jaxpr_as_fun

from jaxcells._jax import kernel
from jaxcells._jax.arguments import replaced
from jaxcells._jax.operation import Arrays, Axes, Linear, LinearMap, Operation, Tangents
from jaxcells._jax.values import PyTree, is_inexact


def in_one_kernel(function: Callable[..., PyTree], *args: PyTree, mapped: bool = False) -> PyTree:
    """`function(*args)`, which must close over no tracer. A derivative computes the value twice.

    With `mapped` it stays one kernel under `vmap`, where each member then has its own copy of the
    gradient of what they share.
    """
    leaves, structure = jax.tree.flatten(args)
    meshless = all(jax.typeof(leaf).sharding.mesh.empty for leaf in leaves)
    if not (meshless and kernel.can_mark()):
        return function(*args)
    traced, shapes = jax.make_jaxpr(
        lambda *leaves: function(*jax.tree.unflatten(structure, leaves)), return_shape=True
    )(*leaves)
    flat: Any = jaxpr_as_fun(traced)
    if kernel.fits(traced) and all(map(is_inexact, jax.tree.leaves(shapes))):
        flat = _Small(flat, mapped)
    return jax.tree.unflatten(jax.tree.structure(shapes), flat(*leaves))


@dataclasses.dataclass(frozen=True, repr=False)
class _Small(Operation):
    function: Callable[..., Arrays]
    mapped: bool

    @property
    def plain(self) -> Callable[..., Arrays]:
        return self.function

    def run(self, *args: Array) -> Arrays:
        return self.function(*args)

    def jvp(self, primals: Arrays, tangents: Tangents) -> tuple[Arrays, Arrays]:
        perturbed = [i for i, tangent in enumerate(tangents) if tangent is not None]

        def of_perturbed(args: Arrays) -> tuple[Callable[..., Arrays], tuple[Array, ...]]:
            def function(*values: Array) -> Arrays:
                given = dict(zip(perturbed, values, strict=True))
                return self.function(*replaced(args, given))

            return function, tuple(args[i] for i in perturbed)

        def push(args: Arrays, changes: Arrays) -> Arrays:
            return jax.jvp(*of_perturbed(args), tuple(changes))[1]

        def pull(args: Arrays, cotangents: Arrays) -> Arrays:
            function, values = of_perturbed(args)
            return list(jax.vjp(function, *values)[1](list(cotangents)))

        linear = Linear(LinearMap(push, push), LinearMap(pull, pull), len(primals))
        return self(*primals), linear(*primals, *(t for t in tangents if t is not None))

    def vmap(self, args: Arrays, axes: Axes) -> Arrays:
        function = jax.vmap(self.function, axes)
        return (_Small(function, True) if self.mapped else function)(*args)
