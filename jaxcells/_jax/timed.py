"""The switches of f that depend on the time alone, and whether any flips within an interval.

They are its comparisons and roundings, and also its kinks, since max(0, 1 − |t|) too is a pulse.
"""

import collections
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn

from jaxcells._jax.graph import Graph, Labels, Node, ancestors, evaluate
from jaxcells._jax.intervals import Interval, bounds, has_bounds
from jaxcells._jax.jaxprs import CUSTOM_RULES, Interpreter, bodies, name_of, opened, scan_counts
from jaxcells._jax.kinds import COMPARISONS, is_jaxs_own, is_jump
from jaxcells._jax.knots import has_known_knots, rounding_of

_KINKS = ("abs", "max", "min", "clamp")


class Survey(NamedTuple):
    """For each entry of each switch, end to end."""

    modes: Array  # at the end of an interval, as numbers
    steady: Array  # whether it is sure to have had that mode throughout, if all the others have


class Ranging(NamedTuple):
    """A value at the end of an interval of time, and its bounds within."""

    value: Array
    bounds: Interval

    @classmethod
    def still(cls, value: Array) -> "Ranging":
        """A value that does not change."""
        return cls(value, Interval(value, value))


def is_rough_rule(eqn: JaxprEqn) -> bool:
    """Whether a function with a custom derivative may not be smooth: the user's, or a ReLU."""
    return name_of(eqn) in CUSTOM_RULES and (
        not is_jaxs_own(eqn) or opened(bodies(eqn)[0]).debug_info.func_name.startswith("relu")
    )


class TimeSwitches:
    """Those of a graph, given which inputs change with t and which are not known ahead."""

    def __init__(self, graph: Graph, timed: Labels, unknown: Labels) -> None:
        live = ancestors(graph.results)
        self._timed = {node for node in live if node.reads & timed and not node.reads & unknown}
        self._varying, learnt = set[Node](), set[Node]()  # The first changes between flips.
        for node in filter(self._timed.__contains__, live):
            moves = not node.args or not self._varying.isdisjoint(node.args)
            if moves and not _is_staircase(node):
                self._varying.add(node)
            # A network of t has a kink for each unit, and none of them is a pulse.
            if node.name == "dot_general" or not learnt.isdisjoint(node.args):
                learnt.add(node)
        self.nodes = [
            node
            for node in live
            if node in self._timed and not self._varying.isdisjoint(node.args)
            if _is_step(node) or (node.name in _KINKS and node not in learnt)
        ]
        loops = (node for node in live if node.name in ("scan", "while") and node.reads & timed)
        self._loops = [each for node in loops if (each := _Loop(node, timed, unknown)).switches]
        self._read = [*self.nodes, *(arg for loop in self._loops for arg in loop.known.values())]
        self.inputs = {node.detail for node in ancestors(self._read) if node.name == "input"}

    def __bool__(self) -> bool:
        return bool(self._read)

    @property
    def in_a_while_loop(self) -> bool:
        """Whether any jumps inside a loop of unknown length, where `survey` leaves it out."""
        return any(
            loop.switches.in_a_while_loop
            or (loop.node.name == "while" and any(map(_is_step, loop.switches.nodes)))
            for loop in self._loops
        )

    @property
    def bounded(self) -> bool:
        """Whether all that leads to a switch has bounds. If not, it can only be sampled."""
        leading = (node for node in ancestors(self._read) if node.args and node in self._varying)
        inner = all(loop.bounded for loop in self._loops)
        return inner and all(map(has_bounds, leading)) and not any(map(_is_ranking, self.nodes))

    @property
    def samples(self) -> int:
        """The length of all the tables that t indexes."""
        lookups = (node for node in self._timed if node.name in ("gather", "dynamic_slice"))
        tables = {node.args[0] for node in lookups} - self._timed
        return sum(max(table.aval.shape, default=0) for table in tables)

    @property
    def most_flips(self) -> int | None:
        """A bound on the number of flips, if each switch compares lines."""
        if self._loops or not all(map(_compares_lines, self.nodes)):
            return None
        return sum(node.aval.size * (1 + (node.name in ("sign", "clamp"))) for node in self.nodes)

    def survey(self, interpreter: Interpreter, inputs: Sequence[Ranging | None]) -> Survey:
        """The switches over an interval of time. An input that they do not read may be None.

        Whole numbers and choices are held at their values at its end. They change only where a
        switch flips, and that switch then shows it.
        """

        def compute(node: Node, args: list[Ranging]) -> Ranging:
            operation = functools.partial(node.compute, interpreter=interpreter)
            value = operation([arg.value for arg in args])
            if node in self._varying and has_bounds(node):
                return Ranging(value, bounds(node, operation, [arg.bounds for arg in args]))
            return Ranging.still(value)

        values = evaluate(self._read, inputs, compute)
        surveys = [_survey(n, interpreter, [values[arg] for arg in n.args]) for n in self.nodes]
        surveys += [
            loop.survey(interpreter, values) for loop in self._loops if loop.node.name == "scan"
        ]
        nothing = Survey(jnp.zeros(0), jnp.zeros(0, bool))
        return jax.tree.map(lambda *each: jnp.concatenate(each, None), nothing, *surveys)


class _Loop:
    """The switches in the body of a loop that is too long to unroll."""

    def __init__(self, node: Node, timed: Labels, unknown: Labels) -> None:
        assert node.eqn is not None
        self.node, params, args = node, node.eqn.params, node.args
        if node.name == "while":
            body, args = params["body_jaxpr"], args[params["cond_nconsts"] :]
            self._carried = range(params["body_nconsts"], len(args))
        else:
            body, (shared, carried) = params["jaxpr"], scan_counts(node.eqn)
            self._carried = range(shared, shared + carried)
        self._body = Graph(body, range(len(args)), is_rough_rule)
        self._next = dict(zip(self._carried, self._body.results, strict=False))

        def reached(labels: Labels) -> Labels:
            found = {i for i, arg in enumerate(args) if arg.reads & labels}
            for _ in self._carried:
                found |= {i for i, result in self._next.items() if result.reads & found}
            return frozenset(found)

        timed, unknown = reached(timed), reached(unknown)
        self.switches = TimeSwitches(self._body, timed, unknown)
        # What the switches read, and all that the carried values among that are computed from.
        read = set(self.switches.inputs)
        for _ in self._carried:
            read.update(*(result.reads for i, result in self._next.items() if i in read))
        self.known: dict[int, Node] = {i: args[i] for i in sorted(read)}
        self.bounded = self.switches.bounded and not read & timed & set(self._carried)

    def survey(self, interpreter: Interpreter, values: dict[Node, Ranging]) -> Survey:
        """The switches of every step of a scan."""
        assert self.node.eqn is not None
        given = {i: values[arg] for i, arg in self.known.items()}
        compute = functools.partial(Node.compute, interpreter=interpreter)

        def step(
            carry: dict[int, Array], rows: dict[int, Ranging]
        ) -> tuple[dict[int, Array], Survey]:
            own = given | rows | {i: Ranging.still(value) for i, value in carry.items()}
            inputs = list(map(own.get, range(len(self.node.args))))
            points = [each and each.value for each in inputs]
            after = evaluate([self._next[i] for i in carry], points, compute)
            return {i: after[self._next[i]] for i in carry}, self.switches.survey(
                interpreter, inputs
            )

        first = {i: given[i].value for i in given if i in self._carried}
        rows = {i: given[i] for i in given if i >= self._carried.stop}
        options = {name: self.node.eqn.params[name] for name in ("length", "reverse")}
        return jax.lax.scan(step, first, rows, **options)[1]


def _survey(node: Node, interpreter: Interpreter, args: Sequence[Ranging]) -> Survey:
    # A mode rises or falls with one argument, and does the opposite with any other.
    own = node.name == "clamp"
    corners = ([arg.bounds[side ^ (i != own)] for i, arg in enumerate(args)] for side in (0, 1))
    mode, low, high = (
        _mode(node, interpreter, each).astype(float)
        for each in ([arg.value for arg in args], *corners)
    )
    return Survey(mode, (low == mode) & (high == mode))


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


def _is_staircase(node: Node) -> bool:
    several = node.eqn is not None and len(node.eqn.outvars) > 1
    whole = not several and not jnp.issubdtype(node.aval.dtype, jnp.inexact)
    return whole or node.name in ("floor", "ceil", "round", "sign", "lookup")


def _is_ranking(node: Node) -> bool:
    by_key = node.name == "sort" and len(node.args) > 1
    return by_key or node.name in ("argmax", "argmin", "top_k")


def _is_step(node: Node) -> bool:
    if node.name == "lookup":
        return "t" not in node.reads or not has_known_knots(node)  # The first is inside a loop.
    return node.name == "atan2" or _is_ranking(node) or bool(node.eqn and is_jump(node.eqn))


def _compares_lines(node: Node) -> bool:
    """Whether t reaches a switch by one affine path, along which rounding keeps its order."""
    timed = [arg for each in ancestors([node]) for arg in each.args if "t" in arg.reads]
    once = max(collections.Counter(timed).values()) == 1
    single = node.name in COMPARISONS or node.name in ("sign", *_KINKS)
    return single and once and all(rounding_of(arg) is not None for arg in node.args)
