"""Lyapunov exponents, from the growth of an orthonormal frame that is carried along an orbit."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcells._jax import loops
from jaxcells._jax.failed import failed_unless
from jaxcells._jax.values import concrete_or_none
from jaxcells.analysis.dynamics import (
    System,
    at_least_float32,
    check_system,
    evaluate,
    rank_of,
    start,
)
from jaxcells.continuous.field import Field
from jaxcells.core.calling import checked_context, compiled, sequence_key_for
from jaxcells.core.checks import check_count, checked_array
from jaxcells.core.placement import place, select
from jaxcells.core.types import Params, State
from jaxcells.linalg.coordinates import Coordinates
from jaxcells.ode.methods.tsit5 import Tsit5
from jaxcells.ode.solve import solve

_NAME = "lyapunov_exponents"
_MAX_STEPS = 2**16  # for each input of a field


def lyapunov_exponents(
    cell: System, params: Params, state: State, xs: Array, *, k: int | None = None, **context: Any
) -> Array:
    """The leading Lyapunov exponents of the orbit that `xs` drives from `state`, by QR.

    They are means over the whole orbit, so their error falls with its length. Start from a state
    on the attractor to leave a transient out. The work is done in float32 or wider.

    Args:
        cell: A cell or a chain of cells, whose exponents are per step; or a field, whose exponents
            are per unit of time.
        params: Its params.
        state: Where the orbit starts; None for the initial state.
        xs: The inputs, `(*batch, T, input_size)`. A single sequence also serves a batch of states.
        k: How many exponents. Default: all N, where a complex unit counts twice.
        **context: Passed to the cell at every step; a `key` is split over the steps. A field holds
            each input for `dt` (default 1), and its time runs on from `t` (default 0).

    Returns:
        `(*batch, k)` natural logarithms of growth, descending. A direction that a singular Jacobian
        removes gives −inf, or a negative number set by rounding. An orbit that does not stay
        finite, or that the solver cannot follow, gives NaN.

    Example:
        >>> cell = jc.RNNCell(2, 2, use_bias=False)
        >>> params = {"weight_ih": jnp.eye(2), "weight_hh": jnp.diag(jnp.array([0.5, 0.9]))}
        >>> exponents = jc.lyapunov_exponents(cell, params, None, jnp.zeros((5000, 2)))
        >>> np.allclose(exponents, np.log([0.9, 0.5]), atol=0.01)  # The orbit rests at 0.
        True
    """
    check_system(_NAME, cell)
    if not cell._description.input.checked_axes(_NAME, xs, "xs", "*batch, T")[-1]:
        raise ValueError(
            f"{_NAME}: expected xs of shape (*batch, T, input_size) with T ≥ 1, "
            f"got {jax.tree.map(np.shape, xs)}."
        )
    dt = context.pop("dt", None) if isinstance(cell, Field) else None
    context = checked_context(cell, sequence_key_for(cell, context.get("key"), context))
    axis = rank_of(cell, xs) - 1
    xs = jax.tree.map(lambda x: jnp.moveaxis(x, axis, 0), at_least_float32(cell, params, xs))
    state, first = start(cell, params, state, jax.tree.map(lambda x: x[0], xs), **context)
    batch = cell._description.input.axes(first)
    if isinstance(cell, Field):
        context["dt"] = checked_array(_NAME, "dt", 1.0 if dt is None else dt, "iuf", (), batch)
        if (dt := concrete_or_none(context["dt"])) is not None and not (
            np.isfinite(dt) & (dt > 0)
        ).all():
            raise ValueError(f"{_NAME}: expected dt to be positive and finite, got {dt}.")

    coordinates = Coordinates(state, len(batch))
    k = coordinates.size if k is None else k
    check_count(_NAME, k=k)
    if k > coordinates.size:
        raise ValueError(
            f"{_NAME}: expected k of at most {coordinates.size}, the size of the state, got {k}."
        )
    # Coordinate axes may span an invariant subspace and so miss the fastest growth for ever.
    frame = np.linalg.qr(np.random.default_rng(0).normal(size=(coordinates.size, k)))[0]
    return _exponents(cell, params, state, first, xs, frame.astype(coordinates.dtype), **context)


@compiled
def _exponents(
    cell: System,
    params: Params,
    state: State,
    first: Array,
    xs: Array,
    frame: Array,
    **context: Any,
) -> Array:
    """`xs` has time as its first axis, and `first` is its first input, batched like the state."""
    rank, count = rank_of(cell, first), len(jax.tree.leaves(xs)[0])
    keys = {"key": jax.random.split(context.pop("key"), count)} if "key" in context else {}

    def step(carry: tuple[State, Array], inputs: Any) -> tuple[tuple[State, Array], Array]:
        index, x, key = inputs
        x = jax.tree.map(lambda part, like: jnp.broadcast_to(part, like.shape), x, first)
        if isinstance(cell, Field):
            flow = functools.partial(_flow, cell, index)
            state, frame, rates = cell._each_sample(flow, params, carry, x, context | key)
        else:
            state, frame, rates = _iterate(cell, params, carry, x, **context, **key)
        finite = jnp.isfinite(Coordinates(state, rank).vector(state)).all(-1)
        return (state, frame), failed_unless(finite, rates)

    frame = place(frame, frame.shape, Coordinates(state, rank).vector(state)[..., 0])
    _, rates = loops.scan(step, (state, frame), (jnp.arange(count), xs, keys))
    return -jnp.sort(-rates.mean(0), axis=-1)


def _iterate(
    cell: System, params: Params, carry: tuple[State, Array], x: Array, **context: Any
) -> tuple[State, Array, Array]:
    """One step of a cell: the new state and frame, and the logarithm of each column's growth."""
    state, frame = carry
    coordinates = Coordinates(state, rank_of(cell, x))
    state, moved = coordinates.push(lambda s: evaluate(cell, params, s, x, **context), frame)
    frame = jnp.linalg.qr(moved)[0]
    return state, frame, jnp.log(jnp.abs(jnp.sum(frame * moved, -2)))


def _flow(
    field: Field,
    index: Array,
    params: Params,
    carry: tuple[State, Array],
    x: Array,
    *,
    dt: Array,
    t: Any = 0.0,
    **context: Any,
) -> tuple[State, Array, Array]:
    """One sample of a field over one input: the new state and frame, and the mean rates of growth.

    The frame Q is kept orthonormal as it moves. Factoring only after `dt` would lose to rounding
    each direction that shrinks much faster than the first. With J Q = Q B + (a part normal to Q),

        Q′ = J Q − Q B + Q (L − Lᵀ),   rates = diag B,

    where L is the part of B below its diagonal.
    """
    state, frame = carry
    coordinates = Coordinates(state, 0)

    def motion(fraction: Array, y: tuple[Array, Array, Array], _: None) -> tuple[Array, ...]:
        vector, q, _growth = y
        time = {"t": t + (index + fraction) * dt} if "t" in field._description.keywords else {}
        slope, moved = Coordinates(coordinates.at(vector), 0).push(
            lambda s: field.derivative(params, s, x, **context, **time), q
        )
        # With B = QᵀJQ, the solver's errors in QᵀQ = I would grow as fast as the field contracts.
        b = jnp.linalg.solve(q.T @ q, q.T @ moved)
        lower = jnp.tril(b, -1)
        turn = moved + q @ (lower - lower.T - b)
        return dt * coordinates.vector(slope), dt * turn, dt * jnp.diagonal(b)

    tolerance = 1e-8 if coordinates.dtype == jnp.float64 else 1e-5
    ys = solve(
        motion,
        (coordinates.vector(state), frame, jnp.zeros_like(frame[0])),
        np.array([0.0, 1.0]),
        method=Tsit5(),
        rtol=tolerance,
        atol=tolerance / 10,
        max_steps=_MAX_STEPS,
        throw=False,
    ).ys
    vector, frame, growth = (part[-1] for part in ys)
    return (
        coordinates.at(vector),
        jnp.linalg.qr(frame)[0],
        failed_unless(dt > 0, growth / select(dt > 0, dt, 1), own=dt),
    )
