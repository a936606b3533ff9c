"""The mode and the level of each operation that can switch, and its result in another mode.

The *mode* of an entry says which smooth piece of the operation applies. It changes only where the
*level* passes some threshold. For `a < b` these are the result and a − b; for `floor(x)` the
result and x; for `argmax` the index and the lead of the largest number.
"""

import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import jax.numpy as jnp
from jax import Array, lax

from jaxcells._jax.graph import Node

# Given the levels and the modes that they imply, it returns the modes that are to apply.
Choose: TypeAlias = Callable[[Array, Array], Array]


def stairs(node: Node, args: Sequence[Array], value: Array, choose: Choose) -> Array:
    """A comparison or a rounding, whose result is its mode."""
    a, *others = jnp.broadcast_arrays(*args)
    return choose(a - others[0] if others else a, value)


def remainder(node: Node, args: Sequence[Array], value: Array, choose: Choose) -> Array:
    """a − b·mode."""
    a, b = args
    return a - b * choose(a / b, jnp.round((a - value) / b))


def extreme(node: Node, args: Sequence[Array], value: Array, choose: Choose) -> Array:
    """`max` or `min` of two."""
    a, b = jnp.broadcast_arrays(*args)
    return jnp.where(choose(a - b, a > b if node.name == "max" else a < b), a, b)


def clamped(low: Array | float, x: Array, high: Array | float, choose: Choose) -> Array:
    """`clamp` or a ReLU, with the modes −1, 0 and 1."""
    level = jnp.where(x - low < high - x, x - low, x - high)
    mode = choose(level, (x >= high).astype(jnp.int32) - (x <= low).astype(jnp.int32))
    return jnp.where(mode < 0, low, jnp.where(mode > 0, high, x))


def folded(x: Array, value: Array, choose: Choose) -> Array:
    """|x| or an odd power of it, which goes on past 0 with the other sign."""
    negative = x.reshape(value.shape) < 0
    return jnp.where(choose(x.reshape(value.shape), negative) == negative, value, -value)


def mirrored(x: Array, choose: Choose) -> Array:
    """`x`, moved to the side of 0 that its mode says, for a function with a cut along an axis."""
    if jnp.iscomplexobj(x):
        return lax.complex(mirrored(x.real, choose), mirrored(x.imag, choose))
    fixed = lax.stop_gradient(x)
    negative, size = jnp.signbit(fixed), jnp.maximum(jnp.abs(fixed), jnp.finfo(x.dtype).tiny)
    image = jnp.where(negative, size, -size) + (x - fixed)
    return jnp.where(choose(x, negative) == negative, x, image)


def leader(node: Node, args: Sequence[Array], value: Array, choose: Choose) -> Array:
    """`argmax`, `argmin`, or the largest or least number itself."""
    assert node.eqn is not None
    axes, (x,) = node.eqn.params["axes"], args
    x = jnp.moveaxis(x, axes, range(-len(axes), 0)).reshape(*value.shape, -1)
    score = x if node.name.endswith("max") else -x

    def at(index: Array) -> Array:
        return lax.broadcasted_iota(index.dtype, x.shape, x.ndim - 1) == index[..., None]

    best = jnp.argmax(score, -1)
    lead = jnp.where(at(best), score, 0).sum(-1) - jnp.where(at(best), -jnp.inf, score).max(-1)
    index = choose(lead, best)
    if node.name.startswith("arg"):
        return index.astype(value.dtype)
    return jnp.where(at(index), x, 0).sum(-1)


def ranking(node: Node, args: Sequence[Array], value: list[Array], choose: Choose) -> list[Array]:
    """`sort` or `top_k`. A place's mode is who has it, and its level the gap to a neighbour."""
    assert node.eqn is not None
    params, is_sort = node.eqn.params, node.name == "sort"
    axis = params["dimension"] if is_sort else params.get("axis", args[0].ndim - 1)
    keys = args[: params["num_keys"]] if is_sort else [-args[0]]
    places = lax.broadcasted_iota(jnp.int32, keys[0].shape, axis)
    order = lax.sort((*lax.stop_gradient(keys), places), axis, num_keys=len(keys))[-1]
    # With several keys no one number is the level, and a constant makes the derivative NaN.
    ordered = jnp.take_along_axis(keys[0], order, axis) if len(keys) == 1 else 0.0 * places
    edge = jnp.full_like(lax.slice_in_dim(ordered, 0, 1, axis=axis), jnp.inf)
    gaps = jnp.concatenate([edge, jnp.diff(ordered, axis=axis), edge], axis)
    part = functools.partial(lax.slice_in_dim, axis=axis)
    count = value[0].shape[axis]
    below, above = part(gaps, 0, count), part(gaps, 1, count + 1)
    order = choose(jnp.where(below < above, below, above), part(order, 0, count))
    results = [jnp.take_along_axis(arg, order, axis) for arg in args]
    return results if is_sort else [*results, order]
