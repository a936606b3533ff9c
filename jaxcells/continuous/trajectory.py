"""The times of a batch of trajectories: shared or each sample's own, and padded with NaN."""

from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcells.core.checks import checked_array, name_of
from jaxcells.core.mapping import PerSample, begins_with_batch
from jaxcells.core.placement import select
from jaxcells.core.types import PyTree, Shape

Stamps: TypeAlias = Array | np.ndarray  # What is on the host stays there, with all its digits.

# Times within so many spans of 0 are rounded by under 1e-5 of a span in float32. With more, that
# would exceed tight tolerances; with fewer, ordinary batches would be solved sample by sample.
_NEAR = 100


class Grid(NamedTuple):
    """`ts` of shape `(T,)` or `(*batch, T)`, and `t0` of shape `()` or `(*batch,)`."""

    ts: Stamps
    t0: Stamps | float | None

    @classmethod
    def checked(cls, owner: object, ts: PyTree, t0: PyTree, batch: Shape) -> "Grid":
        """Those of a call. Nothing else is broadcast, since it could be meant for either axis."""
        marked = isinstance(ts, PerSample)
        ts, t0 = _unmarked(ts, batch, 1), _unmarked(t0, batch, 0)
        on_device = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(ts))
        stamps = jnp.asarray(ts) if on_device else np.asarray(ts)
        *axes, count = stamps.shape or (0,)
        if (tuple(axes) != batch and (axes or marked)) or count < 1 + (t0 is None):
            own = f" or ({', '.join(map(str, batch))}, T)" if batch else ""
            raise ValueError(
                f"{name_of(owner)}: expected ts of shape (T,){own}, with two times or more unless "
                f"t0 is given, got shape {stamps.shape}."
            )
        start = checked_array(owner, "t0", t0, "iuf", (), batch)
        stamps = checked_array(owner, "ts", stamps, "iuf", stamps.shape)
        return cls(stamps, t0 if isinstance(t0, int | float) else start)

    @property
    def own(self) -> dict[str, Stamps]:
        """Those of the two that have the axes of the batch."""
        parts = ("ts", self.ts, 1), ("t0", self.t0, 0)
        return {name: part for name, part, rank in parts if np.ndim(part) > rank}  # type: ignore[misc, arg-type]

    def of_sample(self, index: tuple[int, ...]) -> "Grid":
        """One sample's times."""
        return self._replace(**{name: part[index] for name, part in self.own.items()})

    def for_device(self, autonomous: bool) -> "Grid | None":
        """Times that give the same solutions once `vmap` has made 32 bits of each sample's own.

        None if there are none: they are far from 0, and the equation reads t itself.
        """
        given = [part for part in self if part is not None]
        if not self.own or all(map(_fits, given)):
            return self
        on_host = not any(isinstance(part, jax.Array) for part in given)
        if on_host and np.result_type(*given).itemsize > 4:  # Others may be rounded already.
            ts, t0 = _signed(self.ts), self.t0
            origin = ts[..., :1] if t0 is None else _signed(t0)[..., None]
            with np.errstate(invalid="ignore"):
                elapsed = (ts - origin).astype(float)
            if autonomous:  # A bad origin must not turn times into padding.
                lost = np.isnan(elapsed) & ~np.isnan(ts)
                return Grid(np.where(lost, np.inf, elapsed), None if t0 is None else 0.0)
            span, size = np.fmax.reduce(abs(elapsed), -1), abs(origin[..., 0])
            if (((span > 0) & (size > _NEAR * span)) | (size * np.finfo("f").eps > 1)).any():
                return None
        # An integer would wrap round, whereas `solve` refuses floats that have become too coarse.
        wide = {name: part.astype(float) for name, part in self.own.items() if not _fits(part)}
        return self._replace(**wide)


def trajectory(
    solve: Callable[[Array, Grid], Array], x: Array, grid: Grid, return_sequence: bool
) -> Array:
    """One sample's `solve(x, grid)`, with zeros at padded times; or its last row that is none."""
    ts, t0 = grid
    xp: ModuleType = jnp if isinstance(ts, jax.Array) else np
    if not jnp.issubdtype(ts.dtype, jnp.floating) or (xp is np and not np.isnan(ts[-1])):
        ys = solve(x, grid)
        return ys if return_sequence else ys[-1]

    # NaN ahead of a time is no padding, and fails the solve.
    places = xp.arange(1, len(ts) + 1)
    count = xp.where(xp.isnan(ts), 0, places).max()
    # A sample that is all padding must not fail, whatever it holds.
    empty = count == 0
    x = select(empty & jnp.isnan(x), jnp.zeros_like(x), x)
    if t0 is None:
        grid = grid._replace(ts=xp.where(empty, 0, ts))
    elif isinstance(t0, jax.Array) or np.isnan(t0):
        grid = grid._replace(t0=select(empty & jnp.isnan(t0), jnp.zeros_like(t0), t0))
    ys = solve(x, grid)
    ys = select(places <= count if return_sequence else places == count, ys, jnp.zeros_like(ys))
    return ys if return_sequence else ys.sum(0, dtype=ys.dtype)


def _unmarked(times: PyTree, batch: Shape, rank: int) -> PyTree:
    """The value of a `PerSample`, broadcast over the batch. One sample's has `rank` axes."""
    if not isinstance(times, PerSample):
        return times
    value, shape = times.value, getattr(times.value, "shape", ())
    if len(shape) != len(batch) + rank or not begins_with_batch(shape, batch):
        return value
    whole = batch + shape[len(batch) :]
    broadcast = jnp.broadcast_to if isinstance(value, jax.Array) else np.broadcast_to
    return value if shape == whole else broadcast(value, whole)


def _fits(part: Stamps | float) -> bool:
    """Whether the device would hold these very numbers."""
    if isinstance(part, jax.Array):
        return True
    part = np.asarray(part)
    with np.errstate(over="ignore"):
        held = part.astype(jax.dtypes.canonicalize_dtype(part.dtype))
    # Large float32 times are refused even if they are exact, so only integers are compared.
    return held.dtype == part.dtype or (part.dtype.kind in "iu" and bool((held == part).all()))


def _signed(part: Stamps | float) -> np.ndarray:
    """In 64 bits, and such that a difference may be negative."""
    return np.asarray(part, np.int64 if np.asarray(part).dtype.kind in "iu" else np.float64)
