"""The switches of a right-hand side: the operations by which it, or its slope, can jump.

Each entry of a switch has a mode and a level; see `modes`.
"""

import functools
from collections.abc import Callable, Container, Iterator, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcells._jax import modes, zeros
from jaxcells._jax.graph import Graph, Labels, Node, ancestors, at_any_depth, evaluate
from jaxcells._jax.jaxprs import CUSTOM_RULES, Interpreter, bodies, opened
from jaxcells._jax.kinds import COMPARISONS, is_jaxs_own, is_jump
from jaxcells._jax.lanes import Lanes
from jaxcells._jax.smooth import KINKED, not_known_smooth

# Among the labels that move, this one makes kinks count as switches, as a second derivative needs.
KINKS = "kinks"

_WITH_CUTS = frozenset("log log1p sqrt rsqrt pow asin acos atan asinh acosh atanh".split())  # noqa: SIM905
_RELUS = {"relu": np.inf, "relu6": 6.0}
_RULES = {
    "rem": modes.remainder,
    **dict.fromkeys(("max", "min"), modes.extreme),
    **dict.fromkeys(("argmax", "argmin", "reduce_max", "reduce_min"), modes.leader),
    **dict.fromkeys(("sort", "top_k"), modes.ranking),
}
_BLIND = KINKED - {"abs", "clamp", *_RULES}  # kinks that have no level here
# What these hold is no part of their derivative, which comes from a rule.
_RULED = (*CUSTOM_RULES, "custom_linear_solve", "linear_call", "CustomRoot", "jaxcells_operation")


class Reading(NamedTuple):
    """The function's result, with the levels of all its switches and the modes that they imply."""

    value: Array
    levels: Array
    modes: Array


class Blend(NamedTuple):
    """Two sets of modes, and for each of the `Lanes` the weight of the second."""

    first: Array
    second: Array
    weights: Array


# An entry that is not NaN overrules that mode.
Forced: TypeAlias = Array | Blend | None


class Switches:
    """The switches of a graph that a perturbation of the inputs `moving` can move."""

    def __init__(self, graph: Graph, moving: Labels) -> None:
        self.graph, self.moving = graph, moving
        # What reaches the result only through `stop_gradient` is left out of derivatives.
        self._live = ancestors(graph.results, through_stop_gradient=False)
        self.nodes = self._switches(self._live, self._live, graph.results)

    def _switches(
        self, nodes: Sequence[Node], scope: Sequence[Node], results: Sequence[Node]
    ) -> list[Node]:
        poles, found = zeros.poles(scope), []
        for node in filter(self._moves, nodes):
            if zeros.keeps_sign(node):
                continue
            if _has_kink(node, scope, results):
                if KINKS in self.moving or (poles and poles & _zeros_at_kink(node)):
                    found += [node] * (node.name not in _BLIND)
            elif _jumps(node, scope):
                found.append(node)
        return found

    def _moves(self, node: Node) -> bool:
        return bool(node.eqn and node.sources & {"t", "y"} and node.sources & self.moving)

    @functools.cached_property
    def unfollowed(self) -> list[str]:
        """The names of what may switch where that cannot be seen."""

        def within(nodes: Sequence[Node], outer: str = "") -> Iterator[str]:
            for node in filter(self._moves, nodes):
                if (KINKS in self.moving and node.name in _BLIND) or _own_name(node) == "frexp":
                    yield _own_name(node) or node.name
                if node.inside and node.name not in _RULED:
                    inner = _live_inside(node)
                    for switch in self._switches(inner, node.inside, ()):
                        yield f"{_own_name(switch) or switch.name} inside {outer or node.name}"
                    yield from within(node.inside, outer or node.name)

        unknown = not_known_smooth(self.graph, self.moving)
        names = [n.name for n in unknown if n not in self.nodes and n.name not in _RULES]
        return sorted({*names, *within(self._live)})

    @functools.cached_property
    def lanes(self) -> Lanes | None:
        """The switches that can all be flipped at once, if there are many."""
        return Lanes.of(self.nodes, ancestors(self.graph.results), self.graph.results[0])

    def entries(self, nodes: Container[Node]) -> np.ndarray:
        """Which entries are of the switches among these nodes."""
        return np.concatenate([np.full(_entries(node), node in nodes) for node in self.nodes])

    @property
    def timed(self) -> np.ndarray:
        """The entries that the state has no part in."""
        return self.entries([node for node in self.nodes if "y" not in node.reads])

    @functools.cached_property
    def may_leap(self) -> np.ndarray:
        """The entries whose level may itself jump, though none of these switches flips."""
        leaping = set[Node]()
        for node in self.graph.nodes:
            steps = node.name == "lookup" or (
                node not in self.nodes
                and any(n.eqn and is_jump(n.eqn) for n in at_any_depth([node]))
            )
            if (steps and node.reads & {"t", "y"}) or leaping.intersection(node.args):
                leaping.add(node)
        return self.entries(leaping)

    def read(
        self, interpreter: Interpreter, inputs: Sequence[Array], forced: Forced = None
    ) -> Reading:
        """Evaluate the graph, perhaps with other modes than its levels imply."""
        if not isinstance(forced, Blend):
            return self._evaluate(interpreter, inputs, forced)[0]
        assert self.lanes is not None
        second = self._evaluate(interpreter, inputs, forced.second)[1]
        weights, ends = forced.weights.reshape(self.lanes.shape), self.lanes.ends

        def blended(node: Node, value: Array) -> Array:
            if node not in ends:
                return value
            return value + weights.astype(value.dtype) * (second[node] - value)

        return self._evaluate(interpreter, inputs, forced.first, blended)[0]

    def _evaluate(
        self,
        interpreter: Interpreter,
        inputs: Sequence[Array],
        forced: Array | None,
        leaving: Callable[[Node, Array], Array] | None = None,
    ) -> tuple[Reading, dict[Node, Array]]:
        """`leaving` changes a value as the nodes outside the lanes see it."""
        levels, implied, dtype = list[Array](), list[Array](), inputs[-1].dtype
        seen, switches = dict[Node, Array](), set(self.nodes)

        def choose(level: Array, mode: Array) -> Array:
            start = sum(map(len, implied))
            levels.append(level.astype(dtype).ravel())
            implied.append(jax.lax.stop_gradient(mode.astype(dtype).ravel()))
            if forced is None:
                return mode
            given = forced[start : start + mode.size].reshape(mode.shape)
            return jnp.where(jnp.isnan(given), mode.astype(dtype), given).astype(mode.dtype)

        def compute(node: Node, args: list[Array]) -> Array:
            seen.update(zip(node.args, args, strict=True))
            if leaving and self.lanes and node not in self.lanes.within:
                args = list(map(leaving, node.args, args))
            if node not in switches:
                return node.compute(args, interpreter)
            return _switched(node, list(map(jnp.asarray, args)), seen, interpreter, choose)

        result = self.graph.results[0]
        values = evaluate([result], inputs, compute)
        value = leaving(result, values[result]) if leaving else values[result]
        return Reading(value, jnp.concatenate(levels), jnp.concatenate(implied)), values


def _switched(
    node: Node,
    args: list[Array],
    seen: dict[Node, Array],
    interpreter: Interpreter,
    choose: modes.Choose,
) -> Array:
    """A switch's result in the modes that are chosen."""
    if cut := _cut_arguments(node):
        args = [modes.mirrored(arg, choose) if i in cut else arg for i, arg in enumerate(args)]
        return node.compute(args, interpreter)
    if node.name == "clamp":
        return modes.clamped(args[0], args[1], args[2], choose)
    if name := _own_name(node):
        return [modes.clamped(0.0, args[0], _RELUS[name], choose)]  # type: ignore[return-value]
    value = node.compute(args, interpreter)
    if root := node.args[0] if node.name == "abs" else zeros.root_of_square(node):
        return modes.folded(jnp.asarray(seen[root]), value, choose)
    return _RULES.get(node.name, modes.stairs)(node, args, value, choose)  # type: ignore[operator]


def _entries(node: Node) -> int:
    cut = [node.args[i].aval for i in _cut_arguments(node)]
    return sum(a.size * (1 + (a.dtype.kind == "c")) for a in cut) if cut else node.aval.size


def _cut_arguments(node: Node) -> tuple[int, ...]:
    """The arguments at whose change of sign this switch jumps, if it is of that kind."""
    is_complex = node.name in _WITH_CUTS and node.aval.dtype.kind == "c"
    if is_complex or node.name == "bitcast_convert_type":
        return (0,)
    return {"atan2": (0, 1), "div": (1,)}.get(node.name, ())


def _is_real(node: Node) -> bool:
    return jnp.issubdtype(getattr(node.aval, "dtype", int), jnp.floating)


def _own_name(node: Node) -> str:
    """The name of a function to which JAX itself gives a custom derivative, or else ""."""
    if node.eqn and node.name == "custom_jvp_call" and is_jaxs_own(node.eqn):
        return str(opened(bodies(node.eqn)[0]).debug_info.func_name).lstrip("_")
    return ""


def _users(node: Node, scope: Sequence[Node]) -> list[Node]:
    return [user for user in scope if node in user.args]


def _live_inside(node: Node) -> list[Node]:
    """A loop's body, less what only leads to `stop_gradient`, as a softmax's `max` does."""
    inside = set(node.inside)
    last = inside.difference(*(each.args for each in inside))
    return [n for n in ancestors(last, through_stop_gradient=False) if n in inside]


def _has_kink(node: Node, scope: Sequence[Node], results: Sequence[Node]) -> bool:
    """Whether it is continuous in effect, with a slope that jumps."""
    if not node.args or not _is_real(node.args[0]):
        return False
    if node.name in COMPARISONS:
        return zeros.chooses_alike(node, scope, results)
    if node.name in ("sort", "top_k"):  # Which number has a place jumps, but not its value.
        return all(part.detail == 0 for part in _users(node, scope))
    if node.name in ("reduce_max", "reduce_min"):
        return bool(node.args[0].aval.size > node.aval.size)
    return node.name in KINKED or _own_name(node) in _RELUS or bool(zeros.root_of_square(node))


def _zeros_at_kink(node: Node) -> set[object]:
    """What vanishes at a kink. To divide by that makes a jump of it."""
    if node.name in COMPARISONS or node.name in ("max", "min"):
        return {*zeros.factors(*node.args)}
    return {*zeros.factors(zeros.root_of_square(node) or node.args[node.name == "clamp"])}


def _jumps(node: Node, scope: Sequence[Node]) -> bool:
    assert node.eqn is not None
    name = node.name
    if name in _WITH_CUTS:
        return node.aval.dtype.kind == "c" and bool(node.args[0].sources & {"t", "y"})
    if name == "sort":
        return any(map(_is_real, node.args[: node.eqn.params["num_keys"]]))
    if not node.args or not _is_real(node.args[0]):
        return False
    if name == "div":  # arctan(a / b) jumps where b passes 0.
        moves = bool(node.args[1].sources & {"t", "y"})
        return moves and any(user.name == "atan" for user in _users(node, scope))
    if name == "bitcast_convert_type":  # `signbit` and `copysign` keep only the highest bit.
        highest = 8 * node.args[0].aval.dtype.itemsize - 1
        return all(
            user.name.startswith("shift_right") and np.all(zeros.constant(user.args[1]) == highest)
            for user in _users(node, scope)
        )
    if name == "is_finite" or (name in ("eq", "ne") and node.args[0] is node.args[1]):
        # A test for NaN flips where the state leaves the domain of a function.
        before = ancestors(node.args, through_stop_gradient=False)
        return any(n.name in _WITH_CUTS - {"atan"} and "y" in n.sources for n in before)
    if name in ("eq", "ne") or (name == "convert_element_type" and node.aval.dtype == bool):
        return _can_stay_equal(node)
    return name in ("atan2", "top_k") or is_jump(node.eqn)


def _can_stay_equal(node: Node) -> bool:
    """Whether an equality can hold for a while, as `maximum(y, 1) == y` does in a derivative."""
    given = [value for value in map(zeros.constant, node.args) if value is not None]
    if any(np.isinf(value).all() for value in given):
        return False
    return any(
        n.sources & {"t", "y"}
        and (n.name in (*KINKED, "top_k", *COMPARISONS) or _own_name(n) in _RELUS)
        for n in ancestors(node.args, through_stop_gradient=False)
    )
