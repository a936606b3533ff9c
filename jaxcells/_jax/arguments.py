"""Varying some of a function's arguments while the others are held."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import jax
from jax import Array
from jax.custom_derivatives import SymbolicZero

Leaves: TypeAlias = dict[int, Array]  # some of the arguments, by position


def replaced(values: Sequence[Any], changes: Mapping[int, Any]) -> tuple[Any, ...]:
    """`values`, with the entries of `changes` at their positions."""
    return tuple(changes.get(i, value) for i, value in enumerate(values))


def nonzero_leaves(tangents: object) -> Leaves:
    """The leaves that are no `SymbolicZero`, by position: those that a derivative moves."""
    pairs = enumerate(jax.tree.leaves(tangents))
    return {i: tangent for i, tangent in pairs if not isinstance(tangent, SymbolicZero)}
