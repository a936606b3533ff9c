"""The switches of f that depend on the time alone, and whether any flips within an interval.

They are its comparisons and roundings, and also its kinks, since max(0, 1 − |t|) too is a pulse.
"""

import collections
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn

from jaxcells._jax.graph import Graph, Node, ancestors, evaluate
from jaxcells._jax.intervals import Interval, bounds, has_bounds
from jaxcells._jax.jaxprs import CUSTOM_RULES, Interpreter, bodies, name_of, opened
from jaxcells._jax.kinds import COMPARISONS, is_jaxs_own, is_jump
from jaxcells._jax.knots import has_known_knots, rounding_of

_KINKS = ("abs", "max", "min", "clamp")


class Survey(NamedTuple):
    """For each entry of each switch, end to end."""

    modes: Array  # at the end of an interval, as numbers
    steady: Array  # whether it is sure to have had that mode throughout, if all the others have


def is_rough_rule(eqn: JaxprEqn) -> bool:
    """Whether a function with a custom derivative may not be smooth: the user's, or a ReLU."""
    return name_of(eqn) in CUSTOM_RULES and (
        not is_jaxs_own(eqn) or opened(bodies(eqn)[0]).debug_info.func_name.startswith("relu")
    )


class TimeSwitches:
    """Those of a graph whose last inputs are t and y."""

    def __init__(self, graph: Graph) -> None:
        timed = [node for node in ancestors(graph.results) if _is_timed(node)]
        self._varying, learnt = {graph.inputs[-2]}, set[Node]()  # The first changes between flips.
        for node in timed:
            if not self._varying.isdisjoint(node.args) and not _is_staircase(node):
                self._varying.add(node)
            # A network of t has a kink for each unit, and none of them is a pulse.
            if node.name == "dot_general" or not learnt.isdisjoint(node.args):
                learnt.add(node)
        moving = (node for node in timed if not self._varying.isdisjoint(node.args))
        self.nodes = [n for n in moving if _is_step(n) or (n.name in _KINKS and n not in learnt)]
        needed = ancestors(self.nodes)
        self.inputs = {node.detail for node in needed if node.name == "input"}
        # Whether bounds are known for all that leads to a switch. If not, it can only be sampled.
        self.bounded = not any(_is_ranking(node) for node in self.nodes) and all(
            has_bounds(node) for node in needed if node.args and node in self._varying
        )
        lookups = (n for n in timed if n.name in ("gather", "dynamic_slice"))
        tables = {node.args[0] for node in lookups if not _is_timed(node.args[0])}
        self.samples = sum(max(table.aval.shape, default=0) for table in tables)

    @property
    def most_flips(self) -> int | None:
        """A bound on the number of flips, if each switch compares lines."""
        if all(_compares_lines(node) for node in self.nodes):
            return sum(
                node.aval.size * (1 + (node.name in ("sign", "clamp"))) for node in self.nodes
            )
        return None

    def survey(
        self, interpreter: Interpreter, constants: Sequence[Array | None], start: Array, end: Array
    ) -> Survey:
        """The switches between two times.

        Whole numbers and choices are held at their values at `end`. They change only where a switch
        flips, and that switch then shows it.
        """
        compute = functools.partial(Node.compute, interpreter=interpreter)
        values = evaluate(self.nodes, [*constants, end], compute)
        ranges: dict[Node, Interval] = {}
        for node, value in values.items():
            if node.name == "input" and node in self._varying:
                ranges[node] = Interval(jnp.minimum(start, end), jnp.maximum(start, end))
            elif node in self._varying and has_bounds(node):
                args = [ranges[arg] for arg in node.args]
                ranges[node] = bounds(node, functools.partial(compute, node), args)
            else:
                ranges[node] = Interval(value, value)

        modes, steady = [], []
        for node in self.nodes:
            points, sides = [values[arg] for arg in node.args], [ranges[arg] for arg in node.args]
            # A mode rises or falls with its first argument, and does the opposite with any other.
            corners = ([sides[0][i], *(other[1 - i] for other in sides[1:])] for i in (0, 1))
            if node.name == "clamp":
                corners = ([sides[0][i], sides[1][1 - i], sides[2][i]] for i in (0, 1))
            mode, low, high = (
                _mode(node, interpreter, args).astype(end.dtype).ravel()
                for args in (points, *corners)
            )
            modes.append(mode)
            steady.append((low == mode) & (high == mode))
        return Survey(jnp.concatenate(modes), jnp.concatenate(steady))


def _mode(node: Node, interpreter: Interpreter, args: Sequence[Array]) -> Array:
    """Which smooth piece a switch is on. Where an argument is NaN, that is a piece of its own."""
    if node.eqn and node.name == "sort":
        return jnp.argsort(args[0], node.eqn.params["dimension"])
    if node.name in ("argmax", "argmin"):
        return node.compute(args, interpreter)
    if node.name in ("lookup", "top_k"):
        return node.compute(args, interpreter)[node.name == "top_k"]
    a, *others = args = jnp.broadcast_arrays(*args)
    if node.name == "rem":
        mode = jnp.round((a - node.compute(args, interpreter)) / others[0])
    elif node.name == "clamp":
        mode = (others[0] > a).astype(a.dtype) + (others[0] > others[1]).astype(a.dtype)
    elif node.name in ("abs", "atan2", "max", "min"):
        mode = a > (others[0] if node.name in ("max", "min") else 0)
    else:
        mode = node.compute(args, interpreter)
    void = functools.reduce(jnp.logical_or, map(jnp.isnan, [*args, mode]))
    return jnp.where(void, jnp.inf, mode.astype(float))


def _is_timed(node: Node) -> bool:
    return "t" in node.reads and "y" not in node.reads


def _is_staircase(node: Node) -> bool:
    several = node.eqn is not None and len(node.eqn.outvars) > 1
    whole = not several and not jnp.issubdtype(node.aval.dtype, jnp.inexact)
    return whole or node.name in ("floor", "ceil", "round", "sign", "lookup")


def _is_ranking(node: Node) -> bool:
    by_key = node.name == "sort" and len(node.args) > 1
    return by_key or node.name in ("argmax", "argmin", "top_k")


def _is_step(node: Node) -> bool:
    if node.name == "lookup":
        return not has_known_knots(node)
    return node.name == "atan2" or _is_ranking(node) or bool(node.eqn and is_jump(node.eqn))


def _compares_lines(node: Node) -> bool:
    """Whether t reaches a switch by one affine path, along which rounding keeps its order."""
    timed = [arg for each in ancestors([node]) for arg in each.args if _is_timed(arg)]
    once = max(collections.Counter(timed).values()) == 1
    single = node.name in COMPARISONS or node.name in ("sign", *_KINKS)
    return single and once and all(rounding_of(arg) is not None for arg in node.args)
