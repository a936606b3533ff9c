"""Finding, in the graph of f, the times at which it passes a knot of a `Path`.

Only what leads to a lookup's position and knots is ever evaluated.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxcells._jax.graph import Graph, Labels, Node, ancestors, at_any_depth, evaluate

# Among the labels that move: some time that steps land on has a tangent; and there are `Jumps`.
BREAKPOINTS, JUMPS = "breakpoints", "jumps"

_COPIES = frozenset({"convert_element_type", "copy", "pvary", "reshard", "sharding_constraint"})
_AFFINE = _COPIES | {"add", "sub", "neg", "mul", "div", "broadcast_in_dim", "reshape", "squeeze"}


class Lookup(NamedTuple):
    """A path that is evaluated at `position(t)`."""

    knots: Array  # a vector, padded with inf
    position: Callable[[Array], Array] | None  # affine, but for its rounding; None for t itself
    rounding: float
    axes: frozenset[str]  # those of `shard_map` along which t varies


def knots_of(graph: Graph, constants: Sequence[Array]) -> tuple[list[Lookup], Labels]:
    """The paths whose knots are known in advance, and what the others of t read."""

    def value(node: Node, t: Array | None) -> Array:
        return evaluate([node], [*constants, t])[node]

    found, missed, axes = {}, Labels(), graph.inputs[-2].aval.manual_axis_type.varying
    for node in at_any_depth(graph.nodes):
        if node.name == "lookup" and "t" in node.args[0].reads:
            position, times = node.args[:2]  # Differentiating a lookup adds tangents after these.
            if has_known_knots(node):
                rounding = rounding_of(position) or 0.0
                at = functools.partial(value, position) if rounding else None
                lookup = Lookup(value(times, None).ravel(), at, rounding, axes)
                found[at and position, times] = lookup
            else:
                missed |= position.reads | times.reads
    return list(found.values()), missed


def needs_levels(graph: Graph, moving: Labels) -> bool:
    """Whether the derivative must follow the lookups as switches, as their stops do not suffice.

    A stop that was searched for has no tangent. And where two times tie, the step that ends there
    takes the tangent of only one of them.
    """
    lookups = [node for node in graph.nodes if node.name == "lookup" and "t" in node.args[0].reads]
    if not all(map(has_known_knots, lookups)):
        return True
    pairs = {
        (node.args[0] if rounding_of(node.args[0]) else None, node.args[1]) for node in lookups
    }
    paths = sum((at.aval.size if at else 1) * math.prod(k.aval.shape[:-1]) for at, k in pairs)
    move = any(node.sources & moving - {"t", "y"} for node in lookups)
    return BREAKPOINTS in moving and ((paths > 1 and move) or (paths > 0 and JUMPS in moving))


def has_known_knots(lookup: Node) -> bool:
    """Whether a formula gives the times at which a lookup passes its knots."""
    position, times = lookup.args[:2]
    paired = position.aval.ndim and times.aval.ndim > 1
    return not (rounding_of(position) is None or paired or times.reads & {"t", "y", "loop"})


def rounding_of(position: Node) -> float | None:
    """The relative error that a value has gained since it was t; None unless it is affine in t."""
    if position.reads & {"y", "loop"}:
        return None
    rounding = 0.0
    for node in ancestors([position]):
        if any(timed := ["t" in arg.reads for arg in node.args]):
            curved = (node.name == "mul" and all(timed)) or (node.name == "div" and timed[1])
            before, after = node.args[0].aval.dtype, node.aval.dtype
            if curved or node.name not in _AFFINE or not jnp.issubdtype(after, jnp.floating):
                return None
            if node.name not in _COPIES or after.itemsize < before.itemsize:
                rounding = max(rounding, float(jnp.finfo(after).eps))
    return rounding
