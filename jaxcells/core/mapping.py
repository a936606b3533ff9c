"""From a function of one sample to a function of a batch."""

from collections.abc import Callable
from typing import Any

import jax


def over_axes(function: Callable[..., Any], count: int) -> Callable[..., Any]:
    """`function`, mapped over so many leading axes of every argument."""
    for _ in range(count):
        function = jax.vmap(function)
    return function
