"""What each module of `cases/` lists in its `CASES`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jaxcells as jc


class Case(NamedTuple):
    """A small cell, and its equations written independently in float64 NumPy.

    `equations(params, state, x, **context)` returns `(y, state)` for one sample. Its arguments are
    pytrees of NumPy arrays, and it is given `dt` if the cell is timed. `tolerance` is for a cell
    that only approximates its equations, as a solver does.
    """

    cell: jc.Layer
    equations: Callable[..., tuple[Any, Any]]
    tolerance: float = 1e-10
