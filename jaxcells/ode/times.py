"""From the user's times to time elapsed since the start."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcells._jax.meshes import with_auto_axes
from jaxcells._jax.unvmap import where_needed
from jaxcells._jax.values import concrete_or_none, eagerly_if, is_traced
from jaxcells.core import stamps
from jaxcells.core.placement import widened
from jaxcells.core.types import DType
from jaxcells.ode.problem import Problem, Schedule, Stops
from jaxcells.ode.status import Reason

# Nearer to 0 than this many spans, t is about as fine as the elapsed time.
_FAR = 16
# The fractions of the span at which f is tried. They are uneven, so that no period fits them all.
_SAMPLES = (0.07, 0.23, 0.38, 0.52, 0.69, 0.81, 0.96)


class Times(NamedTuple):
    """The fields of `Problem` that concern time."""

    origin: Array
    direction: Array
    saves: Array
    refusal: Array
    stops: Stops | None
    jumps: Schedule | None


def from_start(t0: Any, ts: Any) -> tuple[Any, Any]:
    """The time of `y0` and then the saves, with the last real time in place of padding; and which
    are padding.
    """
    xp: Any = jnp if any(isinstance(t, jax.Array) for t in (t0, ts)) else np
    if t0 is not None:
        with jax.numpy_dtype_promotion("standard"):
            dtype = xp.result_type(ts, t0)
        dtype = widened(dtype) if xp is jnp and jnp.issubdtype(dtype, jnp.floating) else dtype
        ts = xp.concatenate([xp.asarray(t0, dtype)[None], xp.asarray(ts, dtype)])
    if not jnp.issubdtype(ts.dtype, jnp.floating) or (xp is np and not np.isnan(ts[-1])):
        return ts, np.zeros(len(ts), bool)
    return (_without_padding if xp is np else _traced_without_padding)(xp, ts)


def _without_padding(xp: Any, ts: Any) -> tuple[Any, Any]:
    places = xp.arange(len(ts))
    last = xp.where(xp.isnan(ts), 0, places).max()
    return xp.where(places > last, ts[last], ts), places > last


@functools.partial(jax.jit, static_argnums=0)
def _traced_without_padding(xp: Any, ts: Array) -> tuple[Array, Array]:
    return with_auto_axes(functools.partial(_without_padding, xp), ts)


def padded_with_inf(times: Any) -> Any:
    """Stops or the times of jumps, in which NaN pads as `inf` does."""
    xp: Any = jnp if isinstance(times, jax.Array) else np
    floating = jnp.issubdtype(times.dtype, jnp.floating)
    return xp.where(xp.isnan(times), np.inf, times) if floating else times


def elapsed_times(
    ts: Any, stops: Any, dtype: DType, jumps: Mapping[int, Any], t0: Any = None
) -> Times:
    """Take the differences in the precision that the times came in, and round only afterwards.

    `ts` begins with the start, which is `t0` if the user gave one. `jumps` has the times of each
    `Jumps`, by its position among the events.
    """
    if stops is not None and not len(stops):
        stops = None
    xp: Any = jnp if any(isinstance(t, jax.Array) for t in (ts, stops, *jumps.values())) else np
    ts = jnp.asarray(ts) if xp is jnp and isinstance(ts, np.ndarray) else ts
    refusal = np.int32(Reason.RUNNING)
    if _may_be_rounded(ts, t0):
        with eagerly_if(not is_traced(ts)):
            coarse = _are_too_coarse(ts)
        coarse = coarse if xp is jnp else np.asarray(coarse)
        refusal = xp.where(coarse, Reason.COARSE_STAMPS.value, refusal)
    if xp is jnp:
        ts = ts.astype(widened(ts.dtype)) if jnp.issubdtype(ts.dtype, jnp.floating) else ts
    elif ts.dtype.kind != "i":
        ts = ts.astype(np.float64)
    with np.errstate(invalid="ignore"), jax.numpy_dtype_promotion("standard"):
        direction = xp.where(ts[-1] < ts[0], -1, 1).astype(np.int32)
        elapsed = (direction * (ts - ts[0])).astype(dtype)
        good = xp.isfinite(elapsed).all() & (direction * xp.diff(ts) >= 0).all()
        in_order, schedule = _in_order if xp is np else _traced_in_order, None
        if stops is not None:
            good &= ~xp.isnan(stops).any()
            (stops,) = in_order(direction, stops)
            stops = Stops((direction * (stops - ts[0])).astype(dtype), xp.asarray(stops, dtype))
        if labels := [(k, i) for k, times in jumps.items() for i in range(len(times))]:
            times = xp.concatenate([xp.asarray(times) - ts[0] for times in jumps.values()])
            if t0 is None:  # The first save may have been taken for the start by oversight.
                early = (xp.isfinite(times) & (direction * times < 0)).any()
                refusal = xp.where(early, Reason.EARLY_JUMP.value, refusal)
            times, source, number = in_order(direction, times, *np.array(labels, np.int32).T)
            schedule = Schedule((direction * times).astype(dtype), source, number)
    saves = xp.where(good, elapsed[min(1, len(ts) - 1) :], 0)
    refusal = xp.where(good, refusal, Reason.BAD_TIMES.value).astype(np.int32)
    return Times(xp.asarray(ts[0], dtype), direction.astype(dtype), saves, refusal, stops, schedule)


def _may_be_rounded(ts: Any, t0: Any) -> bool:
    """Seen from a start of 0, every time has all its digits. So has float64 on the host."""
    if len(ts) < 2 or not jnp.issubdtype(ts.dtype, jnp.floating):
        return False
    known = concrete_or_none(ts if t0 is None else t0)
    exact = isinstance(ts, np.ndarray) and ts.dtype.itemsize >= 8
    return not exact and (known is None or bool(known.ravel()[0] != 0))


@jax.jit
def _are_too_coarse(ts: Array) -> Array:
    """Whether rounding has spoilt the time from the start to the saves."""

    def judged(wide: Array) -> Array:
        spacings, whole = stamps.spacing(wide, ts.dtype), wide % 1 == 0
        gaps, spacings = wide[1:] - wide[0], jnp.maximum(spacings[1:], spacings[0])
        return stamps.too_coarse(gaps, spacings, whole[1:] & whole[0], gaps == gaps)

    return with_auto_axes(judged, jax.lax.stop_gradient(ts).astype(widened(ts.dtype)))


def _in_order(direction: Any, times: Any, *labels: Any) -> list[Any]:
    order = (direction * times).argsort(stable=True)
    return [array[order] for array in (times, *labels)]


@jax.jit
def _traced_in_order(*arrays: Array) -> list[Array]:
    return with_auto_axes(_in_order, *arrays)


def may_be_coarse(times: Times) -> bool:
    """Whether t could be rounded much more than the elapsed time is."""
    origin, saves = concrete_or_none(times.origin), concrete_or_none(times.saves)
    return origin is None or saves is None or bool(abs(origin) > _FAR * saves[-1])


def too_coarse(problem: Problem, rhs: Callable[[Array, Array], Array]) -> Array:
    """Whether f, over most of the span, changes visibly from one float t to the next."""
    span, finfo = problem.saves[-1], jnp.finfo(problem.origin.dtype)
    offsets = 0.75 * finfo.eps * jnp.abs(problem.origin) * jnp.arange(-1, 2, dtype=span.dtype)

    def sample(fraction: Array) -> Array:
        return jax.lax.map(lambda t: rhs(t, problem.y0), problem.time(fraction * span) + offsets)

    def measure() -> Array:
        slopes = jax.lax.map(sample, jnp.asarray(_SAMPLES, span.dtype))
        gaps, sizes = jnp.abs(jnp.diff(slopes, axis=1)).max(1) / 2, jnp.abs(slopes).max((0, 1))
        visible = jnp.maximum(10 * problem.rtol, 1e-3) * sizes + problem.atol / span
        return ((gaps > visible[None]).sum(0) > len(_SAMPLES) // 2).any()

    far = (jnp.abs(problem.origin) > _FAR * span) & (span > 0)
    return where_needed(far, measure, far & False)
