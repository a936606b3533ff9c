"""Cells whose step spans a time `dt`."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxcells._jax.values import concrete_or_none
from jaxcells.core.cell import Cell
from jaxcells.core.checks import name_of
from jaxcells.core.placement import select
from jaxcells.core.types import DType, Params, State


class TimedCell(Cell):
    """A cell whose `step` names `dt`. A negative one raises if it is concrete, else gives NaN."""

    def __call__(
        self, params: Params, state: State, x: Array, **context: Any
    ) -> tuple[Array, State]:
        """Take one step of duration `dt` (default 1); return `(y, state)`."""
        self._check_dt(context.get("dt"))
        return super().__call__(params, state, x, **context)

    def _check_dt(self, dt: Any) -> None:
        dt = concrete_or_none(dt)
        # Other dtypes than real numbers are refused by the base class.
        if dt is not None and dt.dtype.kind in "ifV" and not (dt >= 0).all():
            raise ValueError(f"{name_of(self)}: expected dt to be 0 or more, got {dt}.")

    def _as_time(self, time: Any, dtype: DType) -> Array:
        time = super()._as_time(time, dtype)
        return select(time >= 0, time, jnp.nan)
