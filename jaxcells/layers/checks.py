"""Checks on what a sequence layer is given: its cell and its sequences."""

from typing import Any

from jaxcells.core.checks import hint_for, name_of
from jaxcells.core.layer import Layer
from jaxcells.core.types import PyTree, Shape


def is_sequence_layer(layer: Layer) -> bool:
    """Whether the layer is, or holds, one that reads a whole sequence."""
    return {"lengths", "mask"} <= layer._keywords()


def check_cell(owner: object, cell: Any) -> None:
    """Require a layer that takes one step at a time."""
    if not isinstance(cell, Layer):
        raise TypeError(f"{name_of(owner)}: expected a cell, got {cell!r}.{hint_for(cell)}")
    if is_sequence_layer(cell):
        raise TypeError(f"{name_of(owner)}: expected a cell, got the sequence layer {cell!r}.")


def check_sized_cell(owner: object, cell: Any) -> None:
    """Require a cell that declares its `input_size`."""
    check_cell(owner, cell)
    if not hasattr(cell, "input_size"):
        raise TypeError(f"{name_of(owner)}: expected a cell with an input_size, got {cell!r}.")


def checked_sequence(owner: Any, xs: PyTree) -> Shape:
    """Require sequences that a sequence layer can read, and return their axes of batch and time."""
    axes = "T, *batch" if owner.time_major else "*batch, T"
    return owner._input_spec().checked_axes(owner, xs, "xs", axes)
