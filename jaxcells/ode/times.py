"""From the user's times to time elapsed since the start."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcells._jax.meshes import with_auto_axes
from jaxcells.core.placement import widened
from jaxcells.core.types import DType
from jaxcells.ode.problem import Stops


class Times(NamedTuple):
    """The fields of `Problem` that concern time."""

    origin: Array
    direction: Array
    saves: Array
    good_times: Array
    stops: Stops | None


def elapsed_times(ts: Any, stops: Any, dtype: DType) -> Times:
    """Take the differences in the precision that the times came in, and round only afterwards."""
    if stops is not None and not len(stops):
        stops = None
    xp: Any = jnp if isinstance(ts, jax.Array) or isinstance(stops, jax.Array) else np
    if xp is jnp:
        ts = jnp.asarray(ts)
        ts = ts.astype(widened(ts.dtype)) if jnp.issubdtype(ts.dtype, jnp.floating) else ts
    elif ts.dtype.kind != "i":
        ts = ts.astype(np.float64)
    with np.errstate(invalid="ignore"), jax.numpy_dtype_promotion("standard"):
        direction = xp.where(ts[-1] < ts[0], -1, 1).astype(np.int32)
        elapsed = (direction * (ts - ts[0])).astype(dtype)
        good = xp.isfinite(elapsed).all() & (direction * xp.diff(ts) >= 0).all()
        if stops is not None:
            good &= xp.isfinite(stops).all()
            stops = (_in_order if xp is np else _traced_in_order)(stops, direction)
            stops = Stops((direction * (stops - ts[0])).astype(dtype), xp.asarray(stops, dtype))
    saves = xp.where(good, elapsed[min(1, len(ts) - 1) :], 0)
    return Times(xp.asarray(ts[0], dtype), direction.astype(dtype), saves, good, stops)


def _in_order(stops: Any, direction: Any) -> Any:
    return stops[(direction * stops).argsort()]


@jax.jit
def _traced_in_order(stops: Array, direction: Array) -> Array:
    return with_auto_axes(_in_order, stops, direction)
