"""Cells that are linear in their state."""

import dataclasses
from abc import abstractmethod

import jax.numpy as jnp
from jax import Array

from jaxcells.cells.base import RNNCellBase
from jaxcells.core.cell import Cell, computes_as
from jaxcells.core.placement import is_complex
from jaxcells.core.types import Params
from jaxcells.linalg.structured import UnitJacobian


@dataclasses.dataclass(frozen=True, repr=False)
class LinearCell(RNNCellBase, Cell):
    """h′ = a h + b in each unit, where a and b depend on the input alone.

    A subclass writes `_coefficients`, and `_output` if the output is not `h`.
    """

    @abstractmethod
    def _coefficients(self, params: Params, x: Array) -> tuple[Array, Array]:
        """a and b of one sample, each with the shape and dtype of `h`."""

    def _output(self, params: Params, h: Array, x: Array) -> Array:
        """The output of one sample, given its new state."""
        return h

    def step(self, params: Params, state: Array, x: Array) -> tuple[Array, Array]:
        """Return the output and the new state of one sample."""
        a, b = self._coefficients(params, x)
        h = a * state + b
        return self._output(params, h, x), h

    def _gate_counts(self) -> dict[str, int]:
        return super()._gate_counts() | {"init_recurrent_weight": 0}

    def _jacobian(self, params: Params, state: Array, x: Array) -> UnitJacobian | None:
        if is_complex(state) or not computes_as(self, LinearCell):
            return None
        a, _ = self._coefficients(params, x)
        return UnitJacobian((jnp.zeros((len(a), len(a)), a.dtype),), ((a,),))
