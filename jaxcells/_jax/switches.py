"""The switches of a right-hand side: the comparisons and roundings by which it can jump.

Each entry of a switch has a *mode*, its result as a number, and a *level*, a smooth function of
which the mode is a staircase. For `a < b` the level is a − b, and for `floor(x)` it is x.
"""

import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcells._jax.graph import Graph, Node, ancestors, evaluate
from jaxcells._jax.jaxprs import Interpreter, bodies, opened
from jaxcells._jax.kinds import COMPARISONS, is_jaxs_own, is_jump, jumps_within

# Between modes m and m + 1 the level is m + ½ plus this. Truncation is `floor` or `ceil` by sign.
_STAIRS = {"floor": 0.5, "ceil": -0.5, "round": 0.0}
_KEEPS_ZERO = frozenset(
    "neg abs sin tan tanh sinh asinh atan expm1 log1p erf square convert_element_type copy".split()  # noqa: SIM905
)


class Reading(NamedTuple):
    """The function's result, with the levels and the modes of all its switches, end to end."""

    value: Array
    levels: Array
    modes: Array


class Switches:
    """The switches of a graph that a perturbation of the inputs `moving` can move."""

    def __init__(self, graph: Graph, moving: frozenset[Hashable]) -> None:
        self.graph = graph
        # What reaches the result only through `stop_gradient` is left out of derivatives.
        live = ancestors(graph.results, through_stop_gradient=False)
        moved = [node for node in live if node.sources & {"t", "y"} and node.sources & moving]
        steps = [node for node in moved if node.eqn and is_jump(node.eqn)]
        self.nodes = [n for n in steps if not _hides_jumps(n) and not _is_kink(n, graph)]
        self.smooth = not steps and not any(map(_has_kink, moved))
        self.hidden = sorted({node.name for node in moved if _hides_jumps(node)})

    def read(
        self, interpreter: Interpreter, inputs: Sequence[Array], forced: Any = None
    ) -> Reading:
        """Evaluate the graph. An entry of `forced` that is not NaN overrules that mode."""
        levels, modes, dtype = list[Array](), list[Array](), inputs[-1].dtype

        def compute(node: Node, args: list[Array]) -> Array:
            value = node.compute(args, interpreter)
            if node in self.nodes:
                level, mode = (jnp.asarray(part, dtype) for part in _parts(node, args, value))
                if forced is not None:
                    given = forced[sum(map(len, modes)) :][: mode.size].reshape(mode.shape)
                    mode = jnp.where(jnp.isnan(given), mode, given)
                    result = mode.astype(jnp.result_type(value))
                    value = args[0] - args[1] * result if node.name == "rem" else result
                levels.append(level.ravel())
                modes.append(jax.lax.stop_gradient(mode.ravel()))
            return value

        value = evaluate(self.graph.results, inputs, compute)[self.graph.results[0]]
        return Reading(value, jnp.concatenate(levels), jnp.concatenate(modes))

    def entries(self, nodes: Sequence[Node]) -> np.ndarray:
        """Which entries are of the switches among these nodes."""
        return np.concatenate([np.full(node.aval.size, node in nodes) for node in self.nodes])

    def threshold(self, before: Array, after: Array) -> Array:
        """The level at which each entry goes from one mode to the other."""
        stairs = np.concatenate(
            [
                np.full(node.aval.size, _STAIRS.get(node.name, np.inf))
                * (np.nan if node.name in COMPARISONS or node.name == "sign" else 1)
                for node in self.nodes
            ]
        )
        middle = (before + after) / 2
        finite = np.where(np.isfinite(stairs), stairs, 0).astype(middle.dtype)
        offsets = jnp.where(np.isinf(stairs), jnp.sign(middle) / 2, finite)
        return jnp.where(np.isnan(stairs), 0, middle + offsets)


def _parts(node: Node, args: list[Array], value: Array) -> tuple[Array, Array]:
    """A switch's level and mode."""
    a, *others = jnp.broadcast_arrays(*args)
    if node.name == "rem":
        return a / others[0], jnp.round((a - value) / others[0])
    return a - others[0] if others else a, value


def _is_kink(switch: Node, graph: Graph) -> bool:
    """Whether a comparison only ever chooses between values that are equal where it flips.

    That is so for a leaky ReLU, an ELU or a maximum written with `where`, which then cost nothing.
    """
    if switch.name not in COMPARISONS:
        return False
    a, b = switch.args
    shape = switch.aval.shape

    @functools.cache
    def vanishes(node: Node) -> bool:
        if node in (a, b):
            return _is_zero(a) or _is_zero(b)
        if node.name in ("mul", "div"):
            return any(map(vanishes, node.args[: 1 + (node.name == "mul")]))
        if node.name in _KEEPS_ZERO or node.name in ("add", "sub", "select_n"):
            return all(map(vanishes, node.args[node.name == "select_n" :]))
        return _is_zero(node)

    def harmless(mode: Node) -> bool:
        return mode not in graph.results and all(
            (user.name == "convert_element_type" and harmless(user))
            or (user.name in ("select_n", "mul") and chooses_alike(user, mode))
            for user in graph.nodes
            if mode in user.args
        )

    def chooses_alike(user: Node, mode: Node) -> bool:
        others = [arg for arg in user.args if arg is not mode]
        same = user.name == "select_n" and set(others) <= {a, b}
        return user.aval.shape == shape and (same or all(map(vanishes, others)))

    return harmless(switch)


def _is_zero(node: Node) -> bool:
    if node.name in ("broadcast_in_dim", "convert_element_type", "pvary"):
        return _is_zero(node.args[0])
    return node.name == "constant" and not np.any(node.detail)


def _has_kink(node: Node) -> bool:
    if node.eqn and node.name == "custom_jvp_call":
        name = opened(bodies(node.eqn)[0]).debug_info.func_name
        return is_jaxs_own(node.eqn) and name.startswith("relu")
    if node.name in ("max", "min", "abs", "clamp", "reduce_max", "reduce_min", "sort"):
        return jnp.issubdtype(node.args[0].aval.dtype, jnp.floating)
    return False


def _hides_jumps(node: Node) -> bool:
    if node.eqn and node.name in ("while", "scan"):
        return jumps_within(node.eqn)
    return node.name in ("argmax", "argmin")
