"""Which steps of a sequence are kept, where it restarts, and how much time each step spans."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcells._jax.values import concrete_or_none, eagerly_if, is_traced
from jaxcells.core.checks import ZEROS_AND_ONES, as_booleans, checked_array, name_of
from jaxcells.core.placement import select, widened
from jaxcells.core.prefixes import associative_scan
from jaxcells.core.stamps import spacing, too_coarse
from jaxcells.core.types import DType, Shape


class Schedule(NamedTuple):
    """Arrays of shape `(T, *batch)`, in the order of the input. None where not asked for."""

    keep: Array | None
    reset: Array | None
    dt: Array | None  # meaningless for a sample that is not valid
    valid: Array | None  # (*batch,): false for impossible values of a keyword, or too coarse times


class Traversal(NamedTuple):
    """The axes of some sequences, and how a layer goes through them."""

    batch: Shape
    steps: int
    time_major: bool
    reverse: bool
    restart_at_t0: bool

    @property
    def time_axis(self) -> int:
        """In the input and the output."""
        return 0 if self.time_major else len(self.batch)


def make_schedule(
    owner: object, traversal: Traversal, lengths: Any, mask: Any, resets: Any, times: Any, t0: Any
) -> Schedule:
    """Check the keywords of a sequence layer. Wrong values raise if they are concrete."""
    if t0 is not None and times is None:
        raise ValueError(f"{name_of(owner)}: got t0 without times; expected both or neither.")
    full = (
        (traversal.steps, *traversal.batch)
        if traversal.time_major
        else (*traversal.batch, traversal.steps)
    )
    lengths = checked_array(owner, "lengths", lengths, "iu", traversal.batch)
    mask = checked_array(owner, "mask", mask, ZEROS_AND_ONES, full)
    resets = checked_array(owner, "resets", resets, ZEROS_AND_ONES, full)
    times = checked_array(owner, "times", times, "iuf", (traversal.steps,), full)
    t0 = checked_array(owner, "t0", t0, "iuf", (), traversal.batch)
    known = not jax.export.is_symbolic_dim(traversal.steps)
    values = concrete_or_none(lengths) if known else None
    if values is not None and ((values < 0) | (values > traversal.steps)).any():
        raise ValueError(
            f"{name_of(owner)}: expected lengths from 0 to T = {traversal.steps}, "
            f"got {values.min()} to {values.max()}."
        )
    if lengths is None and mask is None and resets is None and times is None:
        return Schedule(None, None, None, None)

    mask, mask_ok = as_booleans(owner, "mask", mask)
    resets_ok = None
    if resets is not None and resets.dtype != bool:  # At a dropped step they may hold anything.
        with eagerly_if(not is_traced((lengths, mask))):
            keep = _kept(traversal, lengths, mask)
        resets, resets_ok = as_booleans(owner, "resets", resets, keep)
    oks = [ok for ok in (mask_ok, resets_ok) if ok is not None]

    # Concrete stamps are worked on at once, even inside `jit`, so that bad ones can raise.
    checkable = times is not None and not is_traced((lengths, mask, resets, times, t0))
    checkable &= not any(map(jax.export.is_symbolic_dim, full))
    dtypes = tuple(None if stamps is None else stamps.dtype for stamps in (times, t0))
    with eagerly_if(checkable):
        exact = _exact_parts(times), _exact_parts(t0)
        schedule, coarse = _schedule(traversal, dtypes, lengths, mask, resets, oks, *exact)
    if (valid := concrete_or_none(schedule.valid)) is None:
        return schedule
    if valid.all():
        return schedule._replace(valid=None)
    sample = tuple(np.argwhere(~valid)[0].tolist())
    if np.asarray(coarse)[sample]:
        given = f"{times.dtype} times" + ("" if t0 is None else f" and a {t0.dtype} t0")
        raise ValueError(
            f"{name_of(owner)}: got {given} too coarse for their gaps, for the sample at {sample}. "
            "Expected integers, NumPy's float64, or stamps whose origin was subtracted before they "
            "were rounded."
        )
    side = "after the last" if traversal.reverse else "before the first"
    raise ValueError(
        f"{name_of(owner)}: expected times that are finite and never decrease over the kept "
        f"steps, with t0 at or {side} of them; got others for the sample at {sample}."
    )


def t0_for(owner: object, t0: Any, direction: str) -> Any:
    """`t0` as it is, or its entry for one direction if it is a dict."""
    if not isinstance(t0, Mapping):
        return t0
    if t0.keys() - {"forward", "backward"}:
        raise ValueError(
            f"{name_of(owner)}: expected t0 with the keys 'forward' and 'backward', got {list(t0)}."
        )
    return t0.get(direction)


def _exact_parts(times: Any) -> Any:
    """Times as terms that sum to them exactly, along a new last axis.

    Without x64 a float64 stamp would be rounded on its way to the device. Three float32 terms hold
    it whole, and differencing them term by term is as good as differencing in float64.
    """
    if times is None:
        return None
    if isinstance(times, jax.Array):
        return _parts_on_device(times)
    dtype, rest, parts = jax.dtypes.canonicalize_dtype(float), times.astype(np.longdouble), []
    with np.errstate(invalid="ignore", over="ignore"):
        for _ in range(3):
            parts.append(np.asarray(rest).astype(dtype))
            rest = rest - parts[-1]
    return np.stack(parts, -1)


@jax.jit
def _parts_on_device(times: Array) -> Array:
    if jnp.issubdtype(times.dtype, jnp.floating):
        return times.astype(widened(times.dtype))[..., None]
    # An int32 has more digits than a float32, but its last 12 bits and the rest each fit in one.
    low = times % 4096 if times.dtype.itemsize > 2 else jnp.zeros_like(times)
    return jnp.stack([times - low, low], -1).astype(float)


@functools.partial(jax.jit, static_argnums=0)
def _kept(traversal: Traversal, lengths: Array | None, mask: Array | None) -> Array | None:
    """The steps that pass both, with the axes of the input."""
    if lengths is None:
        return mask
    steps = jnp.arange(traversal.steps).reshape(traversal.steps, *[1] * len(traversal.batch))
    within = jnp.moveaxis(steps < lengths.astype(int)[None], 0, traversal.time_axis)
    return within if mask is None else mask & within


@functools.partial(jax.jit, static_argnums=(0, 1))
def _schedule(
    traversal: Traversal,
    dtypes: tuple[DType, DType],
    lengths: Array | None,
    mask: Array | None,
    resets: Array | None,
    oks: list[Array],
    times: Array | None,
    t0: Array | None,
) -> tuple[Schedule, Array | None]:
    """Also which samples' times are too coarse.

    `dtypes` are those that times and t0 came in. `oks` are false where a traced mask or reset was
    neither 0 nor 1.
    """
    rank = len(traversal.batch)

    def time_first(array: Array) -> Array:
        return array if traversal.time_major else jnp.moveaxis(array, rank, 0)

    keep = _kept(traversal, lengths, mask)
    keep = None if keep is None else time_first(keep)
    reset = None if resets is None else time_first(resets)
    dt = valid = coarse = None
    if lengths is not None:
        lengths = lengths.astype(int)
        valid = (lengths >= 0) & (lengths <= traversal.steps)
    for ok in oks:
        valid = (
            ok.all(traversal.time_axis) if valid is None else valid & ok.all(traversal.time_axis)
        )
    if reset is not None and keep is not None:
        reset &= keep
    if times is not None:
        shared = times.ndim == 2 and rank > 0
        stamps = jnp.expand_dims(times, range(1, rank + 1)) if shared else time_first(times)
        dt, coarse = _gaps(traversal, dtypes, stamps, t0, keep, reset)
        good = ((dt >= 0) & jnp.isfinite(dt)).all(0)
        valid = good & ~coarse if valid is None else valid & good & ~coarse
        coarse &= good
    return Schedule(keep, reset, dt, valid), coarse


def _gaps(
    traversal: Traversal,
    dtypes: tuple[DType, DType],
    stamps: Array,
    t0: Array | None,
    keep: Array | None,
    reset: Array | None,
) -> tuple[Array, Array]:
    """The time since the previous kept step, in the direction of travel; 0 at dropped steps.

    Also whether each sample's stamps are too coarse for those gaps.
    """
    shape = (traversal.steps, *traversal.batch)
    keep = jnp.ones(shape, bool) if keep is None else keep
    fresh = jnp.zeros(shape, bool) if reset is None else reset
    stamps = select(keep, stamps, 0)
    keep |= jnp.zeros_like(stamps[..., 0], bool)  # Now both are sharded alike.
    if t0 is not None:
        terms, dtype = max(stamps.shape[-1], t0.shape[-1]), widened(stamps.dtype, t0.dtype)
        stamps, t0 = (
            jnp.pad(a.astype(dtype), [(0, 0)] * (a.ndim - 1) + [(0, terms - a.shape[-1])])
            for a in (stamps, t0)
        )
        t0 = jax.lax.broadcast_to_rank(t0, stamps.ndim)

    def latest(earlier: Any, later: Any) -> Any:
        return earlier[0] | later[0], jnp.where(later[0][..., None], later[1], earlier[1])

    if traversal.reverse:
        keep, fresh, stamps = keep[::-1], fresh[::-1], stamps[::-1]
    seen, last = associative_scan(latest, (keep, stamps))
    seen = jnp.concatenate([jnp.zeros_like(seen[:1]), seen[:-1]])
    last = jnp.concatenate([last[:1], last[:-1]])
    first = stamps if t0 is None else t0
    previous = select(seen, last, first)
    previous = select(fresh, first if traversal.restart_at_t0 else stamps, previous)
    gaps = select(keep, (stamps - previous).sum(-1), 0)

    between = keep & seen & ~fresh  # The gap lies between two stamps, and does not start at t0.
    whole = ((stamps % 1 == 0) & (previous % 1 == 0)).all(-1)
    at_end, at_start = (spacing(a[..., 0], dtypes[0]) for a in (stamps, previous))
    coarse = too_coarse(gaps, jnp.maximum(at_end, at_start), whole, between)
    if t0 is not None:  # Judged with and without it, since one long gap would lift the mean.
        at_start = select(between, at_start, spacing(previous[..., 0], dtypes[1]))
        counted = keep if traversal.restart_at_t0 else keep & ~fresh
        coarse |= too_coarse(gaps, jnp.maximum(at_end, at_start), whole, counted)
    return -gaps[::-1] if traversal.reverse else gaps, coarse
