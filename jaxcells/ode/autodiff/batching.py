"""Many solves at once: what changes under `vmap`."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import custom_vmap

from jaxcells._jax.operation import Axes
from jaxcells._jax.values import is_inexact
from jaxcells.core.mapping import over_axes
from jaxcells.core.placement import select
from jaxcells.core.types import PyTree


@dataclasses.dataclass(frozen=True)
class Batch:
    """Which leaves of a problem each enclosing `vmap` maps, innermost first."""

    structure: Any
    levels: tuple[Axes, ...] = ()

    def map(self, function: Callable[..., Any], *axes: int | None) -> Callable[..., Any]:
        """Map `function(problem, *rest)` over the batch, with `rest` along `axes`."""
        for level in self.levels:
            function = jax.vmap(function, (self.structure.unflatten(level), *axes))
        return function

    def each(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Map a function over the batch, whose axes every argument has."""
        return over_axes(function, len(self.levels))

    def healthy(self, problem: PyTree, ok: Array) -> PyTree:
        """The problem, with the failed members' arrays borrowed from a member that is `ok`."""
        function: Any = _healthy
        for level in self.levels:
            axes = self.structure.unflatten(level)
            function = jax.vmap(function, (0, axes), axes)
        return function(ok, problem)


def _healthy(ok: Array, tree: PyTree) -> PyTree:
    # A failed member's cotangents are zero, but zero times its NaN would still spoil the gradient
    # of whatever the members share. Tangents pass unchanged.
    borrowed = _borrow(ok, jax.lax.stop_gradient(tree))
    return jax.tree.map(
        lambda own, new: _standing_in(own, new) if is_inexact(own) else new, tree, borrowed
    )


@jax.custom_jvp
def _standing_in(own: Array, borrowed: Array) -> Array:
    return borrowed


@_standing_in.defjvp
def _standing_in_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    return _standing_in(*primals), tangents[0]


@custom_vmap
def _borrow(ok: Array, tree: PyTree) -> PyTree:
    return tree


@_borrow.def_vmap
def _borrow_rule(size: int, batched: Any, ok: Array, tree: PyTree) -> tuple[PyTree, PyTree]:
    if not batched[0]:
        return _borrow(ok, tree), batched[1]
    donor = jnp.arange(size) == jnp.where(ok, jnp.arange(size), 0).max(initial=0)

    def one(leaf: Array, own: bool) -> Array:
        if not own or not jnp.issubdtype(leaf.dtype, jnp.number):
            return leaf
        # A sum, since indexing would gather a sharded batch.
        lent = select(donor, leaf, jnp.zeros_like(leaf)).sum(0, keepdims=True, dtype=leaf.dtype)
        return select(ok, leaf, lent)

    return _borrow(ok.any(), jax.tree.map(one, tree, batched[1])), batched[1]
