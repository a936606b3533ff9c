"""Switches whose entries act on a function one by one, so that their jumps simply add.

Entry i of `where(y < 1, k, 1)` passes through elementwise operations, its *lane*, and then only
through linear ones. One evaluation can then weigh the jumps of all lanes.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp

from jaxcells._jax.graph import Node
from jaxcells._jax.kinds import COMPARISONS

# Fewer entries are as quickly flipped in turn, which spares compiling both ways.
FEWEST = 16

_ELEMENTWISE = COMPARISONS | frozenset(
    """abs add add_any and ceil clamp convert_element_type copy cos div eq erf exp expm1 floor
    integer_pow log log1p logistic max min mul ne neg not or pow rem round rsqrt select_n sign sin
    sqrt square sub tanh xor""".split()  # noqa: SIM905
)
_LINEAR = frozenset(
    """add add_any broadcast_in_dim concatenate convert_element_type copy cumsum dynamic_slice
    dynamic_update_slice gather neg pad part reduce_sum reshape rev scatter scatter-add select_n
    slice split squeeze stack sub transpose unstack""".split()  # noqa: SIM905
)
_BILINEAR = ("mul", "dot_general", "conv_general_dilated")


class Lanes(NamedTuple):
    """Switches of one shape; the nodes of their lanes; and those of them that are read outside."""

    shape: tuple[int, ...]
    switches: tuple[Node, ...]
    within: frozenset[Node]
    ends: frozenset[Node]

    @classmethod
    def of(cls, switches: Sequence[Node], nodes: Sequence[Node], result: Node) -> "Lanes | None":
        """The lanes of the largest elementwise switches that the state moves, if there are any."""
        own = [n for n in switches if n.name in _ELEMENTWISE - {"div"} and "y" in n.sources]
        own = [n for n in own if n.aval.dtype.kind != "c" and n.aval.size >= FEWEST]
        if not own:
            return None
        shape = max(own, key=lambda node: node.aval.size).aval.shape
        own = [node for node in own if node.aval.shape == shape]
        within, beyond, ends = set[Node](), set[Node](), {result}
        for node in nodes:
            moved = [arg for arg in node.args if arg in within or arg in beyond]
            if not moved and node not in own:
                continue
            in_lane = node.name in _ELEMENTWISE and node.aval.shape == shape
            if in_lane and within.issuperset(moved):
                within.add(node)
            elif node not in switches and _is_linear(node, moved):
                beyond.add(node)
                ends.update(moved)
            else:
                return None
        return cls(shape, tuple(own), frozenset(within), frozenset(ends & within))


def _is_linear(node: Node, moved: Sequence[Node]) -> bool:
    """Whether a node is linear in these arguments together."""
    if not all(jnp.issubdtype(arg.aval.dtype, jnp.inexact) for arg in (node, *moved)):
        return False
    if node.name == "div":
        return node.args[1] not in moved
    return node.name in _LINEAR or (node.name in _BILINEAR and len(moved) == 1)
