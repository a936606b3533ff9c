"""Cells whose step spans a time `dt`."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells._jax.failed import failed_unless
from jaxcells._jax.values import concrete_or_none
from jaxcells.core.calling import compiled
from jaxcells.core.cell import Cell
from jaxcells.core.checks import checked_array
from jaxcells.core.description import Description
from jaxcells.core.placement import filled_unless, select
from jaxcells.core.types import Params, State

_VALID = contextvars.ContextVar[Array | None]("valid dt", default=None)


@contextlib.contextmanager
def known_valid(dt: Array | None) -> Iterator[None]:
    """A context in which this very array is not checked again, which would slow a loop."""
    token = _VALID.set(dt)
    try:
        yield
    finally:
        _VALID.reset(token)


class TimedCell(Cell):
    """A cell whose `step` names `dt`. A negative one raises if it is concrete, else gives NaN."""

    def _described(self, inner: list[Description]) -> Description:
        return dataclasses.replace(super()._described(inner), refuses_negative_dt=True)

    def _call(self, params: Params, state: State, x: Array, **context: Any) -> tuple[Array, State]:
        dt = context.get("dt") if self._description.refuses_negative_dt else None
        valid = dt is None or dt is _VALID.get() or concrete_or_none(dt) is not None
        return (super()._call if valid else self._guarded_call)(params, state, x, **context)

    @compiled
    def _guarded_call(
        self, params: Params, state: State, x: Array, *, dt: Array, **context: Any
    ) -> tuple[Array, State]:
        batch, (_, state, _) = self._checked_batch(x), self._prepare(params, state, x)
        dt = checked_array(self, "dt", dt, "iuf", (), batch)
        ok, given = jnp.broadcast_to(dt >= 0, batch), (state, x, jnp.broadcast_to(dt, batch))

        def usable(leaf: Array) -> Array:
            return filled_unless(select(ok, True, leaf == leaf), leaf, 1)

        # A refused step is taken all the same, and without NaN: its own comes back as the next
        # state, and times a cotangent of 0 it would spoil the gradient of the params.
        state, x = jax.tree.map(usable, (state, x))
        result = super()._call(params, state, x, dt=select(dt >= 0, dt, 1), **context)
        return failed_unless(ok, result, own=given)
