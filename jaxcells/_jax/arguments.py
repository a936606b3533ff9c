"""Varying some of a function's arguments while the others are held."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from jax import Array

Leaves: TypeAlias = dict[int, Array]  # some of the arguments, by position


def replaced(values: Sequence[Any], changes: Mapping[int, Any]) -> tuple[Any, ...]:
    """`values`, with the entries of `changes` at their positions."""
    return tuple(changes.get(i, value) for i, value in enumerate(values))
