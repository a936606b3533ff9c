"""The arrays of a problem.

The driver counts the time *elapsed* since the start. It always grows, whichever way `ts` runs,
and it resolves a fast start even where t is large.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells.ode.indexing import count_up_to, row
from jaxcells.ode.mass import Mass

DEFAULT_ATOL = 1e-6  # for a state of size 1 or more


class Stops(NamedTuple):
    """The times where f jumps, in the order in which the solve meets them."""

    elapsed: Array
    times: Array
    horizon: Array | None = None  # the elapsed time past which some are missing; see `flips`


class Schedule(NamedTuple):
    """The times of all `Jumps`, in the order in which the solve meets them."""

    elapsed: Array
    source: Array  # which of the events
    number: Array  # its i
    saves: Array | None = None  # `Problem.saves`, if some must be put just ahead of a jump


class Problem(NamedTuple):
    """Every array that a solve depends on."""

    y0: Array
    constants: tuple[Any, ...]
    origin: Array  # the time of y0
    direction: Array  # ±1
    saves: Array  # the time elapsed at the later saves, where padding repeats the last
    refusal: Array  # the `Reason` why these times will not do, or `RUNNING`
    stops: Stops | None
    mass: Mass | None
    rtol: Array
    atol: Array
    dt0: Array | None
    jumps: Schedule | None = None
    dt_max: Array | None = None
    peak: Array | None = None  # with the default `atol`, the largest |entry| of the state so far
    breakpoints: Any = None  # the elapsed times that steps land on; see `Driver.prepare`

    def time(self, elapsed: Array) -> Array:
        """The user's time."""
        return self.origin + self.direction * elapsed

    def having_seen(self, y: Array) -> "Problem":
        """The problem, with the default `atol` scaled to the state, which has been `y` too."""
        if self.peak is None:
            return self
        peak = jnp.fmax(self.peak, jnp.abs(jax.lax.stop_gradient(y)).max())
        atol = DEFAULT_ATOL * jnp.where(peak > 0, jnp.minimum(peak, 1), 1)
        atol = jnp.zeros_like(self.atol) + jnp.maximum(atol, jnp.finfo(y.dtype).tiny)
        return self._replace(peak=peak, atol=atol)

    def tolerance(self, y: Array) -> Array:
        """The error that each entry of such a state may have."""
        return self.atol + self.rtol * jnp.abs(y)

    def error_size(self, error: Array, magnitude: Array) -> Array:
        """The root mean square of an error, in units of the tolerance."""
        return jnp.sqrt(jnp.mean(jnp.square(error / self.tolerance(magnitude))))

    def interval_ends(self) -> tuple[Array, Array]:
        """The saves, stops and jumps in order, within the span; and the place of each save."""
        span, given = self.saves[-1], (each.elapsed for each in (self.stops, self.jumps) if each)
        inner = [jnp.where(t > 0, jnp.where(t < span, t, span), 0) for t in given]
        if not inner:
            return self.saves, jnp.arange(len(self.saves))
        ends = jnp.concatenate([self.saves, *inner])
        order = jnp.argsort(jax.lax.stop_gradient(ends))
        return ends[order], jnp.argsort(order)[: len(self.saves)]

    def starts_piece(self, elapsed: Array) -> Array:
        """Whether this is the start or a stop, where a smooth piece of f begins."""
        if self.stops is None:
            return elapsed == 0
        last = jnp.maximum(count_up_to(self.stops.elapsed, elapsed) - 1, 0)
        return (elapsed == 0) | (elapsed == row(self.stops.elapsed, last))

    def window(self, elapsed: Array) -> tuple[Array, Array] | None:
        """The least and the greatest t of the smooth piece that goes on from `elapsed`."""
        if self.stops is None:
            return None
        times, passed = self.stops.times, count_up_to(self.stops.elapsed, elapsed)

        def edge(index: Array, side: int) -> Array:
            time = jax.lax.stop_gradient(row(times, jnp.clip(index, 0, len(times) - 1)))
            inward = -side * self.direction
            exists = (index >= 0) & (index < len(times))
            return jnp.where(exists, time + inward * margin(time), -inward * jnp.inf)

        behind, ahead = edge(passed - 1, -1), edge(passed, 1)
        return jnp.minimum(behind, ahead), jnp.maximum(behind, ahead)


def margin(stop: Array) -> Array:
    """How far from a stop t is held, so that f's own rounding cannot carry it across."""
    finfo = jnp.finfo(stop.dtype)
    return 2 * finfo.eps * jnp.minimum(jnp.abs(stop), finfo.max) + 4 * finfo.tiny


def smallest_size(elapsed: Array) -> Array:
    """Below this, a step no longer moves the time."""
    finfo = jnp.finfo(elapsed.dtype)
    return jnp.maximum(2 * finfo.eps * elapsed, finfo.tiny / finfo.eps)


def resolved_size(elapsed: Array) -> Array:
    """Below this, only the solution's own error may shorten a step."""
    return 64 * smallest_size(elapsed)
