"""Cells that are two affine maps followed by a function of each unit."""

import dataclasses
from abc import abstractmethod

from jax import Array

from jaxcells.cells.base import Units, affine
from jaxcells.core.cell import Cell, hidden_of
from jaxcells.core.placement import is_complex
from jaxcells.core.types import Params, State
from jaxcells.linalg.structured import UnitJacobian


@dataclasses.dataclass(frozen=True, repr=False)
class GatedCell(Units, Cell):
    """A subclass writes `_update`. The step and its closed-form Jacobian both follow from that."""

    @abstractmethod
    def _update(self, params: Params, state: State, from_x: Array, from_h: Array) -> State:
        """The new state, given `weight_ih @ x + bias_ih` and `weight_hh @ h + bias_hh`."""

    @property
    def _unitwise(self) -> bool:
        """Whether each unit of `_update` depends on that unit's own inputs alone."""
        return True

    def step(self, params: Params, state: State, x: Array) -> tuple[Array, State]:
        """Return the output and the new state of one sample."""
        from_h = affine(params, "hh", hidden_of(state))
        state = self._update(params, state, affine(params, "ih", x), from_h)
        return hidden_of(state), state

    def _jacobian(self, params: Params, state: State, x: Array) -> UnitJacobian | None:
        if not self._unitwise or is_complex(x) or type(self).step is not GatedCell.step:
            return None
        from_x = affine(params, "ih", x)
        # For one sample, XLA would make a transposed copy of the weights for `affine`, and that
        # takes longer than the whole Jacobian.
        from_h = params["weight_hh"] @ hidden_of(state) + params.get("bias_hh", 0)
        return UnitJacobian.of(
            lambda state, from_h: self._update(params, state, from_x, from_h),
            state,
            from_h,
            params["weight_hh"],
        )
