"""`Path`: sampled values as a function of time."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcells._jax.failed import without_derivatives_unless
from jaxcells._jax.meshes import with_auto_axes
from jaxcells._jax.values import concrete_or_none
from jaxcells.core.checks import check_choice
from jaxcells.core.placement import common_dtype, real_dtype, select, vary, varying_axes, widened
from jaxcells.core.types import DType

DEGREES = {"hold": 0, "linear": 1, "cubic": 3}
_LEAVES = ("times", "_intervals", "_coefficients")
_FEW = 32  # Up to here, comparing with every knot is faster than bisecting.
MOST_MOVED = 1e-2  # the share of the usual gap between knots by which rounding may move one


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, eq=False, init=False, repr=False)
class Path:
    """Sampled values as a function of time: `path(t)` and `path.derivative(t)`.

    It is a pytree, and differentiable in `t`, `values` and `times`. Building it takes time linear
    in T and evaluating it logarithmic, so build it outside `f`. If `f` evaluates it, `solve` ends
    a step at each of its times.

    At one of its times, the path is that of the interval that starts there; at the last, it has
    the slope that it arrives with. Outside its times it holds the end value.

    Args:
        times: `(T,)` times that never decrease. A repeated time is a jump. Trailing times that are
            not finite are padding, and their values are ignored. Wrong times raise if they are
            concrete, and otherwise make the path NaN.
        values: `(T, ...)`. NaN is a missing value: each channel is the path through the samples
            that it has, and is NaN if it has none.
        kind: `"hold"` keeps the last value, and `"linear"` joins the samples by lines. `"cubic"`
            is the Hermite cubic whose slope at each sample is the backward difference, so an
            interval depends on no sample after its end. Its first interval is a line.

    Attributes:
        times: The times as floats, with `inf` for padding.
        kind: As given.

    Example:
        >>> times, values = [0, 1, 2, 4], [0.0, np.nan, 4.0, 2.0]  # One value is missing.
        >>> path = jc.Path(times, values)
        >>> print(path(1.0), path(3.0), path.derivative(3.0), path(9.0))
        2.0 3.0 -1.0 2.0
        >>> print(jc.Path(times, values, kind="hold")(3.0))
        4.0
    """

    times: Array
    kind: str
    # T + 2 rows: before the first time, from each time to the next, and after the last.
    _intervals: Array  # start and width
    _coefficients: Array  # of the powers of (t − start) / width

    def __init__(self, times: Any, values: Any, *, kind: str = "linear") -> None:
        check_choice(self, "kind", kind, tuple(DEGREES))
        times, values = _numbers("times", times, "iuf"), _numbers("values", values, "biufc")
        if times.ndim != 1 or not times.size or values.shape[:1] != times.shape:
            raise ValueError(
                "Path: expected times of shape (T,) with T ≥ 1, and values of shape (T, ...), "
                f"got {times.shape} and {values.shape}. For a batch of paths, use jax.vmap."
            )
        dtype = widened(common_dtype(times))
        if (stamps := concrete_or_none(times)) is not None:
            _check_order(stamps)
            check_resolved("Path", stamps, dtype)
        if isinstance(times, np.ndarray):  # Large integers would overflow on their way.
            times = times.astype(dtype)
        if isinstance(values, np.ndarray):
            values = values.astype(common_dtype(values))
        vars(self).update(zip(_LEAVES, path_tables(times, values, kind), strict=True), kind=kind)

    def __call__(self, t: Any) -> Array:
        """The value at a time or an array of times, of shape `(*t.shape, ...)`."""
        return jaxcells_path(self, _as_time(t), False)

    def derivative(self, t: Any) -> Array:
        """The rate of change, shaped like `path(t)`. It leaves out jumps."""
        return jaxcells_path(self, _as_time(t), True)

    def __repr__(self) -> str:
        return f"Path(times={self.times!r}, kind={self.kind!r})"

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Array]], str]:
        """For JAX's pytree registry."""
        return [(jax.tree_util.GetAttrKey(n), getattr(self, n)) for n in _LEAVES], self.kind

    @classmethod
    def tree_unflatten(cls, kind: str, leaves: Any) -> "Path":
        """For JAX's pytree registry."""
        path = object.__new__(cls)
        vars(path).update(zip(_LEAVES, leaves, strict=True), kind=kind)
        return path


def _numbers(name: str, value: Any, kinds: str) -> Any:
    """An array. What is on the host stays there, with all its digits."""
    on_device = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value))
    value = jnp.asarray(value) if on_device else np.asarray(value)
    if ("f" if jnp.issubdtype(value.dtype, jnp.floating) else value.dtype.kind) not in kinds:
        expected = "numbers" if "c" in kinds else "real numbers"
        raise TypeError(f"Path: expected {name} to be {expected}, got dtype {value.dtype}.")
    return value


def _as_time(t: Any) -> Any:
    if isinstance(t, int | float) and not isinstance(t, bool | np.generic):
        return float(t)  # It stays weakly typed.
    t = _numbers("t", t, "iuf")
    return t.astype(float) if isinstance(t, np.ndarray) and t.dtype.kind in "iu" else t


def _check_order(times: np.ndarray) -> None:
    finite = np.isfinite(times)
    if not finite.any():
        raise ValueError(f"Path: expected at least one finite time, got {times}.")
    with np.errstate(invalid="ignore"):
        wrong = np.flatnonzero(finite[1:] & ~(finite[:-1] & (times[1:] >= times[:-1])))
    if len(wrong):
        raise ValueError(
            "Path: expected times that never decrease, with any padding at the end, "
            f"got {times[wrong[0]]} and then {times[wrong[0] + 1]} at index {wrong[0] + 1}."
        )


def check_resolved(owner: str, times: np.ndarray, dtype: DType) -> None:
    """Refuse times that `dtype` would blur, compared with the usual gap between them."""
    if times.dtype.kind not in "iu" and times.dtype.itemsize <= jnp.dtype(dtype).itemsize:
        return
    exact = np.unique(times[np.isfinite(times)]).astype(np.longdouble)
    if len(exact) < 2:
        return
    gap, size = np.median(np.diff(exact)), abs(exact).max()
    # Far from 0, a t between the knots is rounded even if they are not.
    far = size > 16 * (exact[-1] - exact[0]) and jnp.finfo(dtype).eps * size > 2e-3 * gap
    with np.errstate(over="ignore"):
        moved = abs(exact.astype(dtype) - exact).max() > MOST_MOVED * gap
    if far or moved:
        raise ValueError(
            f"{owner}: got a path's times up to {float(size):.10g}, about {float(gap):.3g} apart; "
            f"expected times that {jnp.dtype(dtype)} resolves. Subtract an origin from them and "
            "from t, or use float64."
        )


@functools.partial(jax.jit, static_argnums=2)
def path_tables(times: Array, values: Array, kind: str) -> tuple[Array, Array, Array]:
    """The leaves of a `Path`: its times, intervals and coefficients."""
    with jax.numpy_dtype_promotion("standard"):
        return with_auto_axes(functools.partial(_tables, kind), times, values)


def _tables(kind: str, given: Array, values: Array) -> tuple[Array, Array, Array]:
    times = given.astype(widened(common_dtype(given)))
    real = jnp.isfinite(times)
    good = (~real[1:] | (real[:-1] & (times[1:] >= times[:-1]))).all()
    if jnp.issubdtype(given.dtype, jnp.integer):
        good &= (times.astype(given.dtype) == given).all()
    real &= good
    knots = jnp.where(good, jnp.where(real, times, jnp.inf), jnp.nan)
    times = jnp.where(real, times, 0)

    last = real & ~jnp.append(real[1:], False)
    gaps = jnp.where(last, 0, jnp.diff(times, append=times[-1:]))
    widths = jnp.where(real & (gaps > 0), gaps, 1)
    intervals = jnp.stack([jnp.pad(times, 1), jnp.pad(widths, 1, constant_values=1)], 1)

    dtype = common_dtype(values)
    channels = values.reshape(len(times), math.prod(values.shape[1:])).astype(widened(dtype))
    channel = functools.partial(_channel, DEGREES[kind], times, widths, real, last)
    table = jax.vmap(channel, 1, 2)(channels).astype(dtype)
    (table,) = without_derivatives_unless([good], [table], (given, values))
    return knots, intervals, table.reshape(*table.shape[:2], *values.shape[1:])


def _channel(degree: int, t: Array, widths: Array, real: Array, last: Array, y: Array) -> Array:
    """The coefficients of one channel: in each row, a part of the piece between two samples."""
    size, seen = len(t), real & ~jnp.isnan(y)
    y, rows = jnp.where(seen, y, 0), jnp.arange(size)

    def latest(flags: Array) -> Array:
        return jax.lax.cummax(jnp.where(flags, rows, -1))

    def over(amount: Array, width: Array) -> Array:
        return amount / jnp.where(width > 0, width, 1)

    # The piece runs from sample `left` to sample `right`. They are the same where the path holds.
    left = latest(seen)
    right = jax.lax.cummin(jnp.where(seen, rows, size), reverse=True)
    first, previous = (
        jnp.minimum(right[0], size - 1),
        jnp.pad(left[:-1], (1, 0), constant_values=-1),
    )
    right = jnp.append(right[1:], size)
    left = jnp.where(left < 0, first, left)
    right = jnp.where(right == size, left, right)

    powers = [y[left]]
    if degree:
        gap = jnp.where(seen & (previous >= 0), t - t[previous], 0)
        slopes = jnp.where(gap > 0, over(y - y[previous], gap), 0)
        span, change = t[right] - t[left], y[right] - y[left]
        v, rate = (jnp.where(span > 0, over(part, span), 0) for part in (t - t[left], widths))
        powers = [y[left] + change * v, change * rate]
        if degree == 3:  # Add bend · v (1 − v)², for v from 0 to 1 along the piece.
            sloped = latest(gap > 0)[left]
            bend = jnp.where(sloped >= 0, slopes[sloped] * span - change, 0)
            powers[0] += bend * v * (1 - v) ** 2
            powers[1] += bend * rate * (1 - v) * (1 - 3 * v)
            powers += [bend * rate**2 * (3 * v - 2), bend * rate**3]
        powers[1] = jnp.where(last, slopes, powers[1])

    table = jnp.pad(jnp.stack(powers, 1), ((1, 1), (0, 0)))
    constants = jnp.concatenate([y[first][None], powers[0], powers[0][-1:]])
    return table.at[:, 0].set(jnp.where(seen.any(), constants, jnp.nan))


@jax.jit
def jaxcells_knots(t: Array, times: Array) -> Array:
    """The row for t: how many times are at most t, and one more past the last.

    `solve` knows this call by its name, `_jax.kinds.LOOKUP`. It holds every comparison with t.
    """
    size = len(times)

    def knot(index: Array) -> Array:
        return _rows(times, index).astype(t.dtype)

    def bisect(count: Array, bit: Array) -> tuple[Array, None]:
        more = count + bit
        return jnp.where((more <= size) & (knot(more - 1) <= t), more, count), None

    if size <= _FEW:
        each = jax.lax.broadcast_to_rank(times.astype(t.dtype), t.ndim + 1)
        count = (each <= t[..., None]).sum(-1, dtype=jnp.int32)
    else:
        none = vary(jnp.zeros_like(t, jnp.int32), varying_axes((t, times)))
        bits = jnp.left_shift(1, jnp.arange(size.bit_length(), dtype=jnp.int32))
        count = jax.lax.scan(bisect, none, bits, reverse=True)[0]
    ended = (count == size) | (knot(count) == jnp.inf)
    return count + (ended & (knot(count - 1) < t)).astype(jnp.int32)


def _rows(table: Array, index: Array) -> Array:
    # With a vector of indices, XLA adds each step's gradient to the table's in place. With a scalar
    # it goes over the whole table at every step.
    flat = index.ravel()
    sharding = jax.typeof(flat).sharding
    rows = table.at[flat].get(
        mode="clip",
        wrap_negative_indices=False,
        out_sharding=sharding if any(sharding.spec) else None,
    )
    return rows.reshape(index.shape + table.shape[1:])


@functools.partial(jax.jit, static_argnums=2)
def jaxcells_path(path: Path, t: Array, derivative: bool) -> Array:
    """The value or the derivative. `autodiff.tables` knows this call by its name."""
    if path.times.ndim != 1:
        raise ValueError(
            f"Path: expected one path, got a batch with times of shape {path.times.shape}. "
            "Evaluate it under jax.vmap."
        )
    dtype = common_dtype(path._coefficients, t)
    t = t.astype(widened(common_dtype(path.times, t)))
    with jax.disable_jit(False):  # Or `solve` would not see the call.
        index = jaxcells_knots(t, path.times)
    powers = list(jnp.unstack(_rows(path._coefficients, index).astype(dtype), axis=t.ndim))
    start, width = jnp.unstack(_rows(path._intervals, index).astype(t.dtype), axis=-1)

    def spread(time: Array) -> Array:
        return jnp.expand_dims(time.astype(real_dtype(dtype)), range(t.ndim, powers[0].ndim))

    u, void = spread(jnp.where(jnp.isfinite(t), t - start, 0) / width), jnp.isnan(t)
    if derivative:
        none = jnp.where(jnp.isnan(powers[0]), jnp.nan, jnp.zeros_like(powers[0]))
        slopes = [n * power / spread(width).astype(dtype) for n, power in enumerate(powers) if n]
        powers = [slopes[0] + none, *slopes[1:]] if slopes else [none]
    value = functools.reduce(lambda total, power: total * u.astype(dtype) + power, powers[::-1])
    return select(void, jnp.nan, value)
