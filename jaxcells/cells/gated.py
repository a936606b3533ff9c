"""Cells that are two affine maps followed by a function of each unit."""

import dataclasses
import functools
from abc import abstractmethod
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jaxcells.cells.base import RNNCellBase, affine
from jaxcells.core.cell import Cell, computes_as
from jaxcells.core.mapping import over_axes
from jaxcells.core.placement import cast, common_dtype, is_complex
from jaxcells.core.types import Params, State
from jaxcells.linalg.structured import UnitJacobian


@dataclasses.dataclass(frozen=True, repr=False)
class GatedCell(RNNCellBase, Cell):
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
        return self._step_from(params, state, affine(params, "ih", x))

    def _step_from(self, params: Params, state: State, from_x: Array) -> tuple[Array, State]:
        state = self._update(params, state, from_x, affine(params, "hh", _h(state)))
        return _h(state), state

    def _jacobian(self, params: Params, state: State, x: Array) -> UnitJacobian | None:
        return self._linearised(params, state, x, lambda weight: weight)

    def _jacobian_diagonal(self, params: Params, state: State, x: Array) -> Array | None:
        def diagonals(weight: Array) -> Array:
            return (
                weight.reshape(self._gates, -1, self.hidden_size).diagonal(0, 1, 2).reshape(-1, 1)
            )

        # With each gate's diagonal as its one column, that column of the result is the diagonal.
        jacobian = self._linearised(params, state, x, diagonals)
        if jacobian is None:
            return None
        own, *others = (row[part] for part, row in enumerate(jacobian.direct))
        return jnp.concatenate([own + jacobian.mixing[0][:, 0], *others])

    def _linearised(
        self, params: Params, state: State, x: Array, columns: Callable[[Array], Array]
    ) -> UnitJacobian | None:
        if not self._unitwise or is_complex(x) or not computes_as(self, GatedCell):
            return None
        from_x = affine(params, "ih", x)
        # For one sample, XLA would make a transposed copy of the weights for `affine`, and that
        # takes longer than the whole Jacobian.
        from_h = params["weight_hh"] @ _h(state) + params.get("bias_hh", 0)
        return UnitJacobian.of(
            lambda state, from_h: self._update(params, state, from_x, from_h),
            state,
            from_h,
            columns(params["weight_hh"]),
        )


def project_inputs(params: Params, xs: Array) -> Array:
    """The part of a gated cell's step that needs no state, for `xs` with any leading axes."""
    return over_axes(functools.partial(affine, params, "ih"), xs.ndim - 1)(xs)


def step_projected(
    cell: GatedCell, params: Params, state: State, from_x: Array
) -> tuple[Array, State]:
    """The rest of the step, for a batch whose params, state and `from_x` are of one precision."""

    def one(state: State, from_x: Array) -> tuple[Array, State]:
        y, after = cell._step_from(params, state, from_x)
        return cast(y, common_dtype(state)), cell._like_state("step", after, state)

    return over_axes(one, from_x.ndim - 1)(state, from_x)


def _h(state: State) -> Array:
    return state.h if hasattr(state, "h") else state
