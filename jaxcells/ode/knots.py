"""The knots of the paths that f or a condition evaluates, as stops."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcells._jax.knots import Lookup
from jaxcells._jax.program import Program
from jaxcells._jax.values import concrete_or_none, is_traced
from jaxcells.core.placement import vary, varying_axes
from jaxcells.core.types import DType
from jaxcells.ode.control.shift import tangent_of
from jaxcells.ode.path import MOST_MOVED, check_resolved


def with_knots(
    owner: str,
    stops: Array | np.ndarray | None,
    rhs: Program,
    constants: Sequence[Array],
    dtype: DType,
    conditions: Sequence[Program] = (),
    finds_flips: bool = False,
) -> tuple[Array | np.ndarray | None, int]:
    """`stops` joined with the knots of `rhs` and of the conditions; and how many those are.

    If the caller `finds_flips`, it will meet the knots at any other function of t alone in `rhs`.
    """
    found = []
    for program in (rhs, *conditions):
        lookups, missed = program.knots(constants)
        found += lookups
        searched = finds_flips and program is rhs and not missed & {"y", "loop"}
        if missed and not searched and stops is None:
            raise ValueError(
                f"{owner}: got a Path whose knots cannot be worked out, so that steps could pass "
                "over them: it is read inside a long loop, or at a function of t that is not "
                "affine or that depends on y. Pass the times at which they are met in stops (for "
                "path(t), path.times), or stops=[] to take that risk. solve_dde has no stops: "
                "there, read the Path at an affine function of t, outside the loop."
            )
    if not found:
        return stops, 0
    # The knots come first, since of equal stops the first lends its tangent to the step.
    parts: list[Array | np.ndarray] = [_times(owner, lookup, dtype) for lookup in found]
    count = sum(map(len, parts))
    parts += [] if stops is None else [stops]
    on_host = [None if is_traced(part) else concrete_or_none(part) for part in parts]
    if all(part is not None for part in on_host):  # Then `ts` keeps all its digits.
        return np.concatenate([np.asarray(part, np.float64) for part in on_host]), count
    return jnp.concatenate([jnp.asarray(part, float) for part in parts]), count


def _times(owner: str, lookup: Lookup, dtype: DType) -> Array:
    """The times at which a path passes its knots."""
    if (position := lookup.position) is None:
        return _resolved(owner, lookup.knots, dtype)
    pool: list[Array] = []
    zero = vary(jnp.zeros((), dtype), lookup.axes)
    program = Program(lambda _, t, y: position(t).ravel(), [], (zero, zero), pool)
    return _crossings(program, lookup.rounding, zero, pool, lookup.knots)


@functools.partial(jax.jit, static_argnums=(0, 1))
@jax.numpy_dtype_promotion("standard")
def _crossings(
    position: Program, rounding: float, zero: Array, constants: list[Array], knots: Array
) -> Array:
    """The t at which each entry of an affine `position` is each knot.

    A step sees f from its own side only if the stop is where f, rounding and all, changes its
    interval. So the formula gives the derivatives, and bisection gives the last digits.
    """
    dtype = zero.dtype
    offsets, rates = jax.jvp(lambda t: position(constants, t, zero, rules={}), (zero,), (zero + 1,))

    def one(entry: Array, knot: Array) -> Array:
        real = ~jnp.isinf(knot) & (rates[entry] != 0)
        knot, rate = jnp.where(real, knot, 0), jnp.where(real, rates[entry], 1)
        time = ((knot - offsets[entry]) / rate).astype(dtype)
        blur = (8 * rounding * (abs(knot) + abs(offsets[entry])) / abs(rate)).astype(dtype)

        def halve(_: Array, ends: tuple[Array, Array]) -> tuple[Array, Array]:
            middle = (ends[0] + ends[1]) / 2
            passed = (position(constants, middle, zero, rules={})[entry] >= knot) == (rate > 0)
            return jnp.where(passed, ends[0], middle), jnp.where(passed, middle, ends[1])

        ends = vary(jax.lax.stop_gradient((time - blur, time + blur)), varying_axes(zero))
        found = jax.lax.fori_loop(0, jnp.finfo(dtype).bits, halve, ends)[1]
        return jnp.where(real, found + tangent_of(time), jnp.inf)

    return jax.vmap(jax.vmap(one, (None, 0)), (0, None))(jnp.arange(len(rates)), knots).ravel()


def _resolved(owner: str, knots: Array, dtype: DType) -> Array:
    """The knots, unless a t of `dtype` cannot tell them apart: then an error or, if traced, NaN."""
    if knots.dtype.itemsize <= jnp.dtype(dtype).itemsize:
        return knots
    if (values := concrete_or_none(knots)) is not None:
        check_resolved(owner, values, dtype)
        return knots
    real = jnp.isfinite(knots)
    span = knots.max(where=real, initial=-jnp.inf) - knots.min(where=real, initial=jnp.inf)
    moved = abs(knots.astype(dtype).astype(knots.dtype) - knots).max(where=real, initial=0)
    blurred = (span > 0) & (moved * real.sum(dtype=span.dtype) > MOST_MOVED * span)
    return jnp.where(blurred, jnp.nan, knots)
