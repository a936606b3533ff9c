"""Sequence layers whose last state is ONNX Runtime's. Pickles name them and this module."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxcells.core.placement import filled_unless
from jaxcells.core.types import Params, State
from jaxcells.layers.bidirectional import Bidirectional
from jaxcells.layers.recurrence import Recurrence


class _ZeroAtLengthZero:
    """At length 0, `Y_h` and `Y_c` are zero, where our layers return the state they were given."""

    def __call__(
        self, params: Params, state: State, xs: Array, *, lengths: Any = None, **context: Any
    ) -> tuple[Array, State]:
        ys, state = super().__call__(params, state, xs, lengths=lengths, **context)  # type: ignore[misc]
        return ys, state if lengths is None else filled_unless(jnp.asarray(lengths) != 0, state, 0)


class ONNXRecurrence(_ZeroAtLengthZero, Recurrence):  # type: ignore[misc]
    """A `Recurrence` that returns a state of zeros where `lengths` is 0."""


class ONNXBidirectional(_ZeroAtLengthZero, Bidirectional):  # type: ignore[misc]
    """A `Bidirectional` that returns a state of zeros where `lengths` is 0."""
