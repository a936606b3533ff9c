"""Checks on what a sequence layer is given: its cell and its sequences."""

from typing import Any

from jax import Array

from jaxcells.core.checks import check_array, name_of
from jaxcells.core.layer import Layer


def is_sequence_layer(layer: Layer) -> bool:
    """Whether the layer is, or holds, one that reads a whole sequence."""
    return {"lengths", "mask"} <= layer._keywords()


def check_cell(owner: object, cell: Any) -> None:
    """Require a layer that takes one step at a time."""
    if not isinstance(cell, Layer):
        raise TypeError(
            f"{name_of(owner)}: expected a cell, got {cell!r}. A field needs ODECell around it."
        )
    if is_sequence_layer(cell):
        raise TypeError(f"{name_of(owner)}: expected a cell, got the sequence layer {cell!r}.")


def check_sized_cell(owner: object, cell: Any) -> None:
    """Require a cell that declares its `input_size`."""
    check_cell(owner, cell)
    if not hasattr(cell, "input_size"):
        raise TypeError(f"{name_of(owner)}: expected a cell with an input_size, got {cell!r}.")


def check_sequence(owner: Any, cell: Layer, xs: Array) -> None:
    """Require sequences that `cell` can read."""
    check_array(owner, "xs", xs)
    # A chain may begin with a function that changes the size, so its layers check it.
    size = vars(cell).get("input_size")
    if xs.ndim < 2 or size not in (None, xs.shape[-1]):
        axes = "T, *batch" if owner.time_major else "*batch, T"
        raise ValueError(
            f"{owner!r}: expected xs of shape ({axes}, {size or 'features'}), got {xs.shape}."
        )
