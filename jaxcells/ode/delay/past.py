"""The dense output as the memory of a delay equation.

No step is longer than the shortest delay, so all that it reads is known when it starts. It is
handed a *window* for each delay: the next few segments from t − τ on. Its cost, and that of its
derivative, then does not grow with the span.

A step also ends before it would read past a window. So where earlier steps were short, as in a
boundary layer, the steps one delay later cannot pass over the echo.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells.core.placement import vary, varying_axes
from jaxcells.ode import dense
from jaxcells.ode.indexing import row
from jaxcells.ode.problem import Problem
from jaxcells.ode.saving import Segments
from jaxcells.ode.system import clipped

# The segments in a window. With fewer, short steps are echoed long after the need has passed; with
# more, every stage pays for choosing among them.
WINDOW = 5
# A segment is continued by at most this share of its length. Only rounding asks for any, but a
# segment from near the start may be far shorter than the rounding of a later time.
_OVERHANG = 0.25


def blur(elapsed: Array) -> Array:
    """By how much rounding may put `elapsed − τ` beside the breaking point that it stands for."""
    return 4 * jnp.finfo(elapsed.dtype).eps * elapsed


class Windows(NamedTuple):
    """Where the windows for a step lie in the buffer of segments."""

    first: Array  # the first row, for each delay
    written: Array  # which of their rows hold an accepted step

    def of(self, buffer: Array) -> Array:
        """Those rows of the segments or of their probes, with the axes (..., delay, row, entry)."""
        rows = jnp.moveaxis(_rows(buffer, self.first), (0, 1), (-3, -2))
        return jnp.where(jax.lax.broadcast_to_rank(self.written[..., None], rows.ndim), rows, 0)

    def added(self, buffer: Array, rows: Array) -> Array:
        """The transpose of `of`, added to a buffer in place."""
        for first, written, part in zip(*self, rows, strict=True):
            total = _rows(buffer, first[None])[0] + jnp.where(written[:, None], part, 0)
            buffer = jax.lax.dynamic_update_slice_in_dim(
                buffer, total, first, 0, allow_negative_indices=False
            )
        return buffer


def _rows(buffer: Array, firsts: Array) -> Array:
    def window(first: Array) -> Array:
        return jax.lax.dynamic_slice_in_dim(buffer, first, WINDOW, allow_negative_indices=False)

    return jnp.stack([window(first) for first in firsts])


@dataclasses.dataclass(frozen=True, kw_only=True)
class Past(Segments):
    """Keeps every step's segment, for later steps to read."""

    every_step: bool = True
    # Positions among the constants: of the delays, and of whether each still reads the history.
    delays_at: int
    in_history_at: int

    def blank(self, problem: Problem, steps: int) -> list[Array]:
        return super().blank(problem, steps + WINDOW)

    def no_windows(self, problem: Problem) -> Array:
        """What the first step is handed."""
        width = dense.width(self.dense_rows, len(problem.y0))
        return jnp.zeros_like(problem.y0, shape=(len(self._delays(problem)), WINDOW, width))

    def windows(self, problem: Problem, segments: Array, elapsed: Array) -> Windows:
        """Those for a step from `elapsed`. Later steps in the buffer make no difference."""
        segments, elapsed = jax.lax.stop_gradient((segments, elapsed))
        times, last = elapsed + blur(elapsed) - self._delays(problem), len(segments) - WINDOW

        def is_past(rows: Array) -> Array:
            return dense.is_written(rows) & (rows[..., 0] < elapsed)

        def bisect(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            first, stride = carry
            middle = jnp.minimum(first + stride, last)
            rows = jnp.stack([row(segments, index)[:2] for index in middle])
            return jnp.where(
                is_past(rows) & (rows[:, 0] <= times), middle, first
            ), jax.lax.shift_right_logical(stride, jnp.int32(1))

        bits = last.bit_length()
        start = vary(jnp.zeros(len(times), jnp.int32), varying_axes((segments, times)))
        first, _ = jax.lax.fori_loop(0, bits, bisect, (start, jnp.int32(1 << bits - 1)))
        return Windows(first, is_past(_rows(segments, first)))

    def reading(self, problem: Problem, elapsed: Array, windows: Array) -> Problem:
        """The problem for a step from `elapsed`, with the windows as its last constant."""
        constants = [*problem.constants, windows]
        # Steps land on each delay, so none reads both the history and the solution through one.
        constants[self.in_history_at] = elapsed < self._delays(problem)
        return problem._replace(constants=tuple(constants))

    def reach(self, problem: Problem, elapsed: Array, windows: Array) -> Array:
        """The longest step from `elapsed` that stays within full windows."""
        start, length = windows[:, -1, 0], windows[:, -1, 1]
        ends = jnp.where(length > 0, start + length + self._delays(problem), jnp.inf)
        return jnp.maximum(ends.min() - elapsed, blur(elapsed))

    def _delays(self, problem: Problem) -> Array:
        return jax.lax.stop_gradient(problem.constants[self.delays_at])


def lagged(windows: Array, delays: Array, elapsed: Array, size: int) -> Array:
    """y(t − τ) for each delay. Where two segments meet, a step reads the one on its own side."""
    times = (elapsed - delays)[:, None]
    segments = windows[:, 0]
    for later in jnp.unstack(windows[:, 1:], axis=1):
        begun = (later[:, 1:2] > 0) & (later[:, :1] < times - blur(elapsed))
        segments = jnp.where(begun, later, segments)
    start, length, *_ = parts = dense.parts(segments, size)
    held = clipped(times, start - _OVERHANG * length, start + (1 + _OVERHANG) * length)
    return dense.from_parts(parts, held)
