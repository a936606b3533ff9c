"""The Jacobians of each sample's state in the params and in the state before."""

import functools
import math
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells._jax.dependence import shapes_and_sources
from jaxcells._jax.meshes import with_auto_axes
from jaxcells._jax.values import is_inexact
from jaxcells.core.calling import split_flags
from jaxcells.core.cell import Cell
from jaxcells.core.keywords import KEYS, Context
from jaxcells.core.layer import Layer
from jaxcells.core.mapping import PerSample, over_samples, shared_and_own, with_times
from jaxcells.core.memory import check_fits
from jaxcells.core.placement import common_dtype, filled_unless, place, vary, varying_axes
from jaxcells.core.types import Params, PyTree, State
from jaxcells.linalg.coordinates import Coordinates

# `advance(params, state, x, **context)` gives a state: the next, or the one to start from.
Advance: TypeAlias = Callable[..., State]


def reaching(cell: Layer, params: Params) -> Params:
    """`params`, with None for each array that is known not to reach the state, such as a readout's.

    The sensitivity has its structure before any call, so this traces calls that are made up.
    """
    spec, keywords = cell._description.input, cell._description.keywords
    leaves, structure = jax.tree.flatten(params)
    usual = {"dt": 1.0, "t": 0.0} | dict.fromkeys(KEYS, jax.random.key(0))

    def states(*leaves: Array) -> list[State]:
        params, x = jax.tree.unflatten(structure, leaves), spec.full(0, common_dtype(leaves))
        keyed = {name: usual[name] for name in keywords.named}
        plain = {name: keyed[name] for name in keyed if name not in KEYS}
        after = [cell(params, None, x, **context)[1] for context in (plain, keyed)]
        return [cell.init_state(params, x), *after]

    can_call = spec.is_exact and not keywords.any_other and keywords.named <= usual.keys()
    flags = shapes_and_sources(states, *leaves)[1] if can_call else [True] * len(leaves)
    pairs = zip(leaves, flags, strict=True)
    kept = [leaf if flag and is_inexact(leaf) else None for leaf, flag in pairs]
    return jax.tree.unflatten(structure, kept)


def jacobians(
    cell: Layer, advance: Advance, params: Params, state: State, x: PyTree, context: Context
) -> tuple[Array, Params]:
    """Those of `advance` in the state, `(*batch, N, N)`, and in each array of `reaching`.

    The rows are the state's `Coordinates`. A complex entry c stands for δ ↦ Re(c δ). They are
    constants to any derivative, and NaN for a sample whose result depends on the others.
    """
    flags, context = split_flags(context)
    each = functools.partial(_jacobians, cell, functools.partial(advance, **dict(flags)))
    args = jax.lax.stop_gradient((params, state, x, context))
    samples = cell._description.input.samples(x)
    return with_auto_axes(each, *args, leading=(samples, samples.ndim))


def _jacobians(
    cell: Layer, advance: Advance, params: Params, state: State, x: PyTree, context: Context
) -> tuple[Array, Params]:
    samples = cell._description.input.samples(x)
    # Or inside `shard_map` the derivative in the params would be summed over the shards.
    params = vary(params, varying_axes((params, state, x, context)))
    moving = reaching(cell, params)
    keyed = _checked_sources(cell, advance, params, moving, state, x, context)

    # Reverse mode sums over a batch, so each sample is run alone. A `Cell` gives it a key of its
    # own. Other layers draw for the whole batch, so there it runs in a batch of its copies.
    apart = isinstance(cell, Cell) and type(cell).__call__ is Cell.__call__
    keys = {} if apart else {name: context[name] for name in KEYS if name in context}
    copies = samples.shape if keyed and not apart else ()
    rest = {name: context[name] for name in context if name not in keys}
    shared, own = shared_and_own(cell, with_times(cell, rest, samples, jnp.asarray), samples)
    marked = {name for name in own if isinstance(context[name], PerSample)}

    def one(state: State, x: PyTree, own: Context, index: list[Array]) -> PyTree:
        before = Coordinates(state, 0)

        def flat(vector: Array, moving: Params) -> tuple[Array, Array]:
            alone = before.at(vector), x, own
            h, u, mine = jax.tree.map(lambda a: jnp.broadcast_to(a, copies + a.shape), alone)
            mine = {name: PerSample(v) if name in marked else v for name, v in mine.items()}
            new = advance(merged(moving, params), h, u, **shared, **keys, **mine)
            return (before.vector(jax.tree.map(lambda leaf: leaf[tuple(index)], new)),) * 2

        return jax.jacrev(flat, (0, 1), has_aux=True)(before.vector(state), moving)

    coordinates = Coordinates(state, samples.ndim)
    if copies:
        shape = (math.prod(copies),) * 2 + (coordinates.size,) * 2
        what = f"the Jacobians of a batch of {copies} with a key"
        advice = "Use jax.vmap over the samples, with a key for each."
        check_fits(jax.ShapeDtypeStruct(shape, coordinates.dtype), what, advice, owner="RTRL")
    index = [place(axis, (), samples) for axis in jnp.indices(copies, sparse=True)]
    results, alone = over_samples(one, samples, state, x, own, index)
    if apart or not samples.ndim:
        return results
    # Samples mix, as in batch normalisation, if one alone gives something else than in its batch.
    together = coordinates.vector(advance(params, state, x, **context))
    rounding = math.sqrt(jnp.finfo(common_dtype(state)).eps)
    agree = jnp.isclose(alone, together, rounding, rounding).all(-1)
    return filled_unless(agree, results, jnp.nan)


def merged(moving: Params, params: Params) -> Params:
    """`moving`, with the arrays of `params` where it has None."""
    return jax.tree.map(lambda old, new: old if new is None else new, params, moving)


def _checked_sources(
    cell: Layer,
    advance: Advance,
    params: Params,
    moving: Params,
    state: State,
    x: PyTree,
    context: Context,
) -> bool:
    """Require that no other params reach the state in this call, and tell whether a key does."""

    def new_state(others: Params, keys: Context) -> State:
        return advance(merged(others, params), state, x, **context | keys)

    others = jax.tree.map(
        lambda leaf, kept: leaf if kept is None and is_inexact(leaf) else None, params, moving
    )
    keys = {name: context[name] for name in KEYS if name in context}
    missed, keyed = shapes_and_sources(new_state, others, keys)[1]
    if missed:
        raise ValueError(
            f"RTRL: got a call of {cell!r}, with the keywords {sorted(context)}, in which params "
            "reach the state that otherwise do not. Expected the same params to do so in all calls."
        )
    return keyed
