"""From the user's times to time elapsed since the start."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcells._jax.meshes import with_auto_axes
from jaxcells._jax.unvmap import where_needed
from jaxcells._jax.values import concrete_or_none
from jaxcells.core.placement import widened
from jaxcells.core.types import DType
from jaxcells.ode.problem import Problem, Schedule, Stops

# Nearer to 0 than this many spans, t is about as fine as the elapsed time.
_FAR = 16
_SAMPLES = (0.07, 0.23, 0.38, 0.52, 0.69, 0.81, 0.96)


class Times(NamedTuple):
    """The fields of `Problem` that concern time."""

    origin: Array
    direction: Array
    saves: Array
    good_times: Array
    stops: Stops | None
    jumps: Schedule | None


def elapsed_times(ts: Any, stops: Any, dtype: DType, jumps: Mapping[int, Any]) -> Times:
    """Take the differences in the precision that the times came in, and round only afterwards.

    `jumps` has the times of each `Jumps`, by its position among the events.
    """
    if stops is not None and not len(stops):
        stops = None
    xp: Any = jnp if any(isinstance(t, jax.Array) for t in (ts, stops, *jumps.values())) else np
    if xp is jnp:
        ts = jnp.asarray(ts)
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
            good &= ~xp.isnan(times).any()
            times, source, number = in_order(direction, times, *np.array(labels, np.int32).T)
            schedule = Schedule((direction * times).astype(dtype), source, number)
    saves = xp.where(good, elapsed[min(1, len(ts) - 1) :], 0)
    return Times(xp.asarray(ts[0], dtype), direction.astype(dtype), saves, good, stops, schedule)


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
