"""Checks on what a sequence layer is given: its cell and its sequences."""

from typing import Any

from jaxcells.core.checks import check_flag, hint_for, name_of
from jaxcells.core.layer import Layer
from jaxcells.core.types import PyTree, Shape


def check_cell(owner: object, cell: Any) -> None:
    """Require a layer that takes one step at a time."""
    if not isinstance(cell, Layer):
        raise TypeError(f"{name_of(owner)}: expected a cell, got {cell!r}.{hint_for(cell)}")
    if cell._description.reads_sequences:
        raise TypeError(f"{name_of(owner)}: expected a cell, got the sequence layer {cell!r}.")


def check_offline(owner: object, cell: Layer, advice: str) -> None:
    """Require a cell with no `RTRL` in it, for what would take a sensitivity for a state."""
    if cell._description.online:
        raise TypeError(f"{name_of(owner)}: expected a cell without RTRL, got {cell!r}. {advice}")


def check_sized_cell(owner: object, cell: Any) -> None:
    """Require a cell that declares its `input_size`, and whose state an ODE may move."""
    check_cell(owner, cell)
    check_offline(owner, cell, "Put the RTRL around the whole cell.")
    if not hasattr(cell, "input_size"):
        raise TypeError(f"{name_of(owner)}: expected a cell with an input_size, got {cell!r}.")


def checked_sequence(owner: Any, xs: PyTree) -> Shape:
    """Require sequences that a sequence layer can read, and return their axes of batch and time."""
    axes = "T, *batch" if owner.time_major else "*batch, T"
    return owner._description.input.checked_axes(owner, xs, "xs", axes)


def check_options(owner: object, options: dict[str, bool | None]) -> None:
    """Require flags, of which `fused` may also be None."""
    check_flag(owner, **{k: v for k, v in options.items() if k != "fused" or v is not None})
