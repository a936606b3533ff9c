"""Many solves at once: what changes under `vmap`."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells._jax.operation import Arrays, Axes
from jaxcells._jax.unvmap import borrowed
from jaxcells.core.mapping import over_axes
from jaxcells.core.types import PyTree


@dataclasses.dataclass(frozen=True)
class Batch:
    """Which leaves of a problem each enclosing `vmap` maps, innermost first."""

    structure: Any
    levels: tuple[Axes, ...] = ()

    def mapped(self, leaves: Arrays, axes: Axes) -> tuple["Batch", Arrays]:
        """The batch inside one more `vmap`, which maps `leaves` along `axes`; and its leaves."""
        # What differs between inner members is spread over the outer ones too, so that a failed
        # member can always borrow it.
        model = next(leaf for leaf, axis in zip(leaves, axes, strict=True) if axis == 0)
        spread = [
            axis is None and any(level[i] == 0 for level in self.levels)
            for i, axis in enumerate(axes)
        ]
        leaves = [
            jax.vmap(lambda _, leaf=leaf: jnp.asarray(leaf))(model) if flag else leaf
            for leaf, flag in zip(leaves, spread, strict=True)
        ]
        level = tuple(0 if flag else axis for axis, flag in zip(axes, spread, strict=True))
        return Batch(self.structure, (*self.levels, level)), leaves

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
        function: Any = borrowed
        for level in self.levels:
            axes = self.structure.unflatten(level)
            function = jax.vmap(function, (0, axes), axes)
        return function(ok, problem)
