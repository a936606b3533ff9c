"""All that is watched for events, as one real vector.

For each `Event` in turn, it has the entries of the condition, and then those of the switches inside
the condition. A switch fires nothing itself. But only there can the condition jump, so its zeros
are looked at too, and it gives the derivative of the time where the condition has no slope.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcells._jax.jaxprs import Rule
from jaxcells._jax.kinds import COMPARISONS
from jaxcells._jax.program import Program

_MOVING = frozenset("ty")
_STAIRS = frozenset({"floor", "ceil", "round", "rem", "convert_element_type"})


class Table(NamedTuple):
    """What is known of each entry while tracing."""

    event: np.ndarray  # the position of its `Event` among the effects
    direction: np.ndarray
    turn: np.ndarray  # of events at one time, the least fires first
    is_switch: np.ndarray
    fires_from_zero: np.ndarray  # whether it need not cross zero, but only leave it


def read(
    program: Program, constants: Sequence[Array], t: Array, y: Array, rules: Mapping[str, Rule]
) -> Array:
    """The entries of one condition."""
    values = program.signed(constants, t, y, rules).ravel()
    if not _has_inner_switches(program):
        return values
    switches = program.switches(_MOVING)
    _, levels, modes = program.read(_MOVING, constants, t, y, None, rules)
    signed, stairs = (
        switches.entries([node for node in switches.nodes if node.name in names])
        for names in (COMPARISONS | {"sign"}, _STAIRS)
    )
    # A staircase has an edge at every whole or half number. Its entry zigzags through them all.
    edge = jnp.round(2 * levels)
    zigzag = _alternating(edge) * (levels - edge / 2)
    # The level of a choice among several, such as `argmax`, only touches zero.
    gaps = jnp.where(stairs, zigzag, jnp.where(signed, 1, _alternating(modes)) * levels)
    return jnp.concatenate([values, jnp.where(jnp.isfinite(gaps), gaps, 1)])


def _alternating(whole: Array) -> Array:
    return 1 - 2 * (whole % 2)


def count(
    program: Program, constants: Sequence[Array], *inputs: Array | jax.ShapeDtypeStruct
) -> int:
    """How many entries `read` gives, for a t and a y like these."""
    if not _has_inner_switches(program):
        return program.graph.results[0].aval.size
    return jax.eval_shape(lambda t, y: read(program, constants, t, y, {}), *inputs).size


def _has_inner_switches(program: Program) -> bool:
    """A lone comparison, such as `y > 1`, is already watched by its level."""
    nodes, result = program.switches(_MOVING).nodes, program.graph.results[0]
    return bool(nodes) and not (nodes == [result] and result.name in COMPARISONS)
