"""Cells whose step spans a time `dt`."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxcells.core.cell import Cell
from jaxcells.core.description import Description
from jaxcells.core.placement import select
from jaxcells.core.types import DType


class TimedCell(Cell):
    """A cell whose `step` names `dt`. A negative one raises if it is concrete, else gives NaN."""

    def _described(self, inner: list[Description]) -> Description:
        return dataclasses.replace(super()._described(inner), refuses_negative_dt=True)

    def _as_time(self, time: Any, dtype: DType) -> Array:
        time = super()._as_time(time, dtype)
        return select(time >= 0, time, jnp.nan)
