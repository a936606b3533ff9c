"""Interval arithmetic: bounds on a node of a graph, given bounds on its arguments.

The bounds are computed by the node's own operation, so its rounding moves them as it does the
value. They are too wide where an argument is used twice, but shrink in step with the interval.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
from jax import Array

from jaxcells._jax.graph import Node

Operation: TypeAlias = Callable[[Sequence[Array]], Array]

# These never fall as an argument rises, while their indices and choices stay the same.
_RISING = frozenset(
    """acosh add add_any asin asinh atan atanh branch broadcast_in_dim cbrt clamp concatenate
    convert_element_type copy cumsum dynamic_slice dynamic_update_slice erf erf_inv exp exp2 expm1
    gather log log1p log2 logistic max min name optimization_barrier pad part pvary reduce_max
    reduce_min reduce_sum reshape reshard rev row rows scatter scatter-add select_n
    sharding_constraint sinh slice split sqrt squeeze stack stop_gradient tanh tile transpose
    unstack""".split()  # noqa: SIM905
)
# These are extreme at a corner of the box of their arguments, or where the argument of this number
# is next to 0. For `rem` and `atan2` that holds between their jumps.
_AT_CORNERS = dict.fromkeys(("acos", "atan2", "erfc", "mul", "neg", "rem", "rsqrt", "sub"), -1)
_AT_CORNERS |= dict.fromkeys(("abs", "cosh", "integer_pow", "one_minus_square", "pow", "square"), 0)
_AT_CORNERS |= {"div": 1, "tan": -1}
_PEAKS = {"sin": math.pi / 2, "cos": 0.0}
_PRODUCTS = ("dot_general", "conv_general_dilated")


class Interval(NamedTuple):
    """The least and the greatest value of each entry. For a constant, the same array twice."""

    low: Array
    high: Array


def has_bounds(node: Node) -> bool:
    """Whether `bounds` knows the operation of a node."""
    known = any(node.name in names for names in (_RISING, _AT_CORNERS, _PEAKS, _PRODUCTS))
    real = not any(jnp.issubdtype(n.aval.dtype, jnp.complexfloating) for n in (node, *node.args))
    return known and real


def bounds(node: Node, operation: Operation, args: Sequence[Interval]) -> Interval:
    """The bounds on a node whose value is `operation` of its arguments."""
    if node.name in _RISING:
        return Interval(*map(operation, zip(*args, strict=True)))
    if node.name in _PRODUCTS:
        return _of_product(operation, *args)
    places = [[low] if low is high else [low, high] for low, high in args]
    squared = node.name == "mul" and node.args[0] is node.args[1]
    if (turning := 0 if squared else _AT_CORNERS.get(node.name, -1)) >= 0 and places[turning][1:]:
        tiny = float(jnp.finfo(node.aval.dtype).tiny)
        places[turning] += [jnp.clip(zero, *args[turning]) for zero in (-tiny, tiny)]
    corners = zip(places[0], places[0], strict=True) if squared else itertools.product(*places)
    values = list(map(operation, corners))
    low, high = (functools.reduce(pick, values) for pick in (jnp.minimum, jnp.maximum))
    if node.name in _PEAKS:
        peak = _PEAKS[node.name]
        low = jnp.where(_holds(args[0], peak + math.pi, 2 * math.pi), -1, low)
        high = jnp.where(_holds(args[0], peak, 2 * math.pi), 1, high)
    if node.name == "tan":
        pole = _holds(args[0], math.pi / 2, math.pi)
        low, high = jnp.where(pole, -jnp.inf, low), jnp.where(pole, jnp.inf, high)
    return Interval(low, high)


def _holds(angle: Interval, phase: float, period: float) -> Array:
    """Whether the interval holds `phase`, give or take whole periods."""
    return jnp.floor((angle.low - phase) / period) != jnp.floor((angle.high - phase) / period)


def _of_product(product: Operation, left: Interval, right: Interval) -> Interval:
    """By the middle and the radius of each factor."""
    (a, da), (b, db) = (((low + high) / 2, (high - low) / 2) for low, high in (left, right))
    middle, radius = product([a, b]), product([abs(a) + da, db]) + product([da, abs(b)])
    return Interval(middle - radius, middle + radius)
