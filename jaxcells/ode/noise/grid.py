"""The steps between the saves, and the blocks in which they are taken."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxcells._jax.values import concrete_or_none
from jaxcells.core.checks import check_count, check_number
from jaxcells.core.types import DType
from jaxcells.ode.times import from_start

# Blocks have about this many steps or more. In shorter ones, setting up costs more than stepping.
_BLOCK = 128


class Blocks(NamedTuple):
    """About √steps blocks of √steps steps, so that a gradient keeps few states and little noise."""

    number: int
    length: int  # The last block runs past the end, and what it finds there is dropped.
    saves: int  # the most that any block holds

    @classmethod
    def of(cls, ends: np.ndarray) -> "Blocks":
        """Those for saves that come after so many steps each."""
        steps = max(int(ends[-1]), 1)
        length = math.ceil(steps / math.ceil(steps / max(_BLOCK, steps**0.5)))
        saves = np.bincount((ends[ends > 0] - 1) // length).max(initial=1)
        return cls(-(-steps // length), length, int(saves))

    def steps(self, block: Array) -> Array:
        """The numbers of the steps of a block."""
        return block * self.length + jnp.arange(self.length, dtype=block.dtype)


def starts_and_sizes(saves: Array, ends: Array, steps: Array) -> tuple[Array, Array]:
    """The time elapsed at the start of each of these steps, and its size."""
    interval = jnp.minimum(jnp.searchsorted(ends, steps, side="right"), len(ends) - 1)
    before, start = (jnp.where(interval > 0, each[interval - 1], 0) for each in (ends, saves))
    size = (saves[interval] - start) / jnp.maximum(ends[interval] - before, 1).astype(saves.dtype)
    return start + (steps - before).astype(saves.dtype) * size, size


def step_ends(
    t0: ArrayLike | None, ts: Array, dt: ArrayLike | None, steps: int | None, dtype: DType
) -> np.ndarray:
    """How many steps have been taken at each save after the start."""
    if (dt is None) == (steps is None):
        raise TypeError(f"solve_sde: expected one of dt and steps, got {dt=} and {steps=}.")
    if dt is None:
        check_count("solve_sde", steps=steps)
        counts = np.full(max(len(ts) - (t0 is None), 1), steps, float)
    else:
        counts = _counts(t0, ts, dt)
    # With more, a step is lost in the rounding of the time and of the state.
    most = min(1 / float(jnp.finfo(dtype).eps), 2**30)
    if not counts.sum() <= most:
        raise ValueError(
            f"solve_sde: got {counts.sum():.3g} steps; expected at most {most:.3g} in "
            f"{jnp.dtype(dtype)}. " + ("Lower steps." if dt is None else "Raise dt.")
        )
    return counts.cumsum().astype(np.int32)


def _counts(t0: ArrayLike | None, ts: Array, dt: ArrayLike) -> np.ndarray:
    """The fewest equal steps of at most `dt` in each interval."""
    start, times, size = map(concrete_or_none, (t0, ts, dt))
    if times is None or size is None or (start is None and t0 is not None):
        raise TypeError(
            "solve_sde: got a traced dt, t0 or ts; expected concrete ones, which fix the number of "
            "steps. In place of dt give steps=n, for n steps between saves."
        )
    check_number("solve_sde", dt=size.item() if size.shape == () else dt)
    stamps = from_start(start, times)[0]
    with np.errstate(invalid="ignore", over="ignore"):
        gaps = np.diff(stamps).astype(float) if len(stamps) > 1 else np.zeros(1)
        if not (np.isfinite(gaps) & (gaps >= 0)).all():  # The solve will fail, with BAD_TIMES.
            return np.ones_like(gaps)
        # A gap that only rounding has made longer than `dt`, as in a `linspace`, is one step.
        rounding = _eps(times) * float(np.abs(stamps).max()) + _eps(size) * gaps
        slack = np.minimum(4 * rounding / float(size), 0.5)
        return np.maximum(np.ceil(gaps / float(size) - slack), gaps > 0)


def _eps(value: np.ndarray) -> float:
    return float(jnp.finfo(value.dtype).eps) if jnp.issubdtype(value.dtype, jnp.floating) else 0.0
