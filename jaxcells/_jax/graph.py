"""The one reader of jaxprs: a flat graph, from which traits, knots, switches and terms are read.

Calls are opened, every branch of a `cond` is evaluated, short loops that jump are unrolled, and
what is computed twice is merged. Other loops, and functions with a custom derivative, stay whole.
"""

import dataclasses
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn

from jaxcells._jax import jaxprs
from jaxcells._jax.fingerprint import parameters
from jaxcells._jax.jaxprs import AnyJaxpr, Interpreter, bodies, name_of, opened, type_of
from jaxcells._jax.kinds import is_lookup, jumps_within
from jaxcells._jax.operation import plain_jaxpr

Labels: TypeAlias = frozenset[Hashable]

LONGEST_UNROLLED = 64
_PLAIN, _serial = Interpreter({}), itertools.count()


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Node:
    """One value: the result of `eqn` on `args`, which has its primitive's name, or one of these.

    "input" number `detail`; the "constant" `detail`; "part" `detail` of several results; "branch",
    the choice of a `cond`; "row" `detail` and "rows", of an unrolled loop; and "looped", which a
    loop that stays whole gives to its body. That has no value, and reads the label "loop".
    """

    name: str
    args: tuple["Node", ...]
    aval: ShapedArray  # of several results, the first
    eqn: JaxprEqn | None
    detail: Any
    reads: Labels  # the inputs that its value depends on
    sources: Labels  # those that a tangent can come from, as none passes `stop_gradient`
    inside: tuple["Node", ...]  # the body of what stays whole
    order: int = dataclasses.field(default_factory=_serial.__next__)

    def compute(self, args: Sequence[Array], interpreter: Interpreter = _PLAIN) -> Any:
        """Its value, or its several values, given those of its arguments."""
        if self.eqn is not None:
            results = interpreter.apply(self.eqn, *args)
            return results if self.eqn.primitive.multiple_results else results[0]
        if self.name in ("part", "row"):
            return args[0][self.detail]
        if self.name == "constant":
            return self.detail
        return lax.select_n(*args) if self.name == "branch" else jnp.stack(args)


class Graph:
    """The nodes of a jaxpr in the order of evaluation, and which of them are its results."""

    def __init__(
        self,
        jaxpr: AnyJaxpr,
        labels: Sequence[Hashable],
        opens: Callable[[JaxprEqn], bool] = lambda eqn: False,
    ) -> None:
        """`labels` name the jaxpr's constants and then its arguments; `opens`, further calls."""
        self._opens = opens
        self._known: dict[Hashable, Node] = {}
        # The arguments of the library's own functions, whose `jit` calls are named "jaxcells_…".
        self.named_calls: list[tuple[str, list[Node]]] = []
        variables = zip(jaxprs.inputs_of(jaxpr), labels, strict=True)
        self.inputs = [
            self._known.setdefault(label, Node("input", (), type_of(var), None, i, own, own, ()))
            for i, (var, label) in enumerate(variables)
            for own in [frozenset([label])]
        ]
        self.results = jaxprs.walk(jaxpr, self.inputs, self._equation, self._literal)
        self.nodes = list(self._known.values())

    def _node(
        self,
        name: str,
        args: Sequence[Node],
        aval: Any,
        detail: Hashable = None,
        eqn: JaxprEqn | None = None,
    ) -> Node:
        key = name, tuple(args), parameters(eqn) if eqn else detail
        if key not in self._known:
            reads = frozenset({"loop"} if name == "looped" else ()).union(*(a.reads for a in args))
            sources = frozenset().union(*(a.sources for a in args if name != "stop_gradient"))
            inside = self._inside(eqn, args) if eqn and name != "lookup" else ()
            self._known[key] = Node(name, tuple(args), aval, eqn, detail, reads, sources, inside)
        return self._known[key]

    def _constant(self, value: Array, aval: Any, key: Hashable) -> Node:
        node = Node("constant", (), aval, None, value, frozenset(), frozenset(), ())
        return self._known.setdefault(("constant", key), node)

    def _literal(self, literal: Any) -> Node:
        return self._constant(literal.val, literal.aval, jaxprs.atom(literal))

    def _call(self, closed: AnyJaxpr, args: Sequence[Node]) -> list[Node]:
        pairs = zip(getattr(closed, "consts", ()), jaxprs.inputs_of(closed), strict=False)
        consts = [self._constant(value, var.aval, id(value)) for value, var in pairs]
        return jaxprs.walk(closed, [*consts, *args], self._equation, self._literal)

    def _equation(self, eqn: JaxprEqn, args: list[Node]) -> list[Node]:
        name, types = name_of(eqn), [var.aval for var in eqn.outvars]
        if name == "jit" and eqn.params["name"].startswith("jaxcells_"):
            self.named_calls.append((eqn.params["name"], args))
        if is_lookup(eqn) and types:
            name = "lookup"
        if name in jaxprs.CALLS or self._opens(eqn):
            return self._call(bodies(eqn)[0], args)
        if (plain := plain_jaxpr(eqn)) is not None:
            return self._call(plain, args)
        if name == "cond":
            cases = zip(types, *(self._call(body, args[1:]) for body in bodies(eqn)), strict=True)
            return [self._node("branch", [args[0], *each], aval) for aval, *each in cases]
        length = eqn.params["length"] if name == "scan" else 0
        if isinstance(length, int) and 0 < length <= LONGEST_UNROLLED and jumps_within(eqn):
            return self._unrolled(eqn, args)
        whole = self._node(name, args, types[0] if types else None, eqn=eqn)
        if (
            name == "lookup" and "y" in args[0].sources | args[1].sources
        ):  # Its knots cannot become stops.
            return self._call(bodies(eqn)[0], args)
        if not eqn.primitive.multiple_results:
            return [whole]
        return [self._node("part", [whole], aval, i) for i, aval in enumerate(types)]

    def _inside(self, eqn: JaxprEqn, args: Sequence[Node]) -> tuple[Node, ...]:
        outer, self._known = self._known, {}
        for body in bodies(eqn):
            if name_of(eqn) in jaxprs.CUSTOM_RULES:
                self._call(body, args)
            else:  # In a loop, everything may depend on every input.
                variables = jaxprs.inputs_of(body)
                looped = [self._node("looped", args, var.aval, var) for var in variables]
                jaxprs.walk(body, looped, self._equation, self._literal)
        inner, self._known = self._known, outer
        return tuple(inner.values())

    def _unrolled(self, eqn: JaxprEqn, args: list[Node]) -> list[Node]:
        body, steps = eqn.params["jaxpr"], range(eqn.params["length"])
        fixed, carried = jaxprs.scan_counts(eqn)
        carry, outputs = args[fixed : fixed + carried], {}
        scanned = list(zip(args, opened(body).invars, strict=True))[fixed + carried :]
        for i in reversed(steps) if eqn.params["reverse"] else steps:
            rows = [self._node("row", [xs], var.aval, i) for xs, var in scanned]
            results = self._call(body, [*args[:fixed], *carry, *rows])
            carry, outputs[i] = results[:carried], results[carried:]
        columns = zip(eqn.outvars[carried:], *(outputs[i] for i in steps), strict=True)
        return [*carry, *(self._node("rows", rows, var.aval) for var, *rows in columns)]


def at_any_depth(nodes: Iterable[Node]) -> Iterator[Node]:
    """The nodes, and all that are inside them."""
    for node in nodes:
        yield node
        yield from at_any_depth(node.inside)


def ancestors(nodes: Iterable[Node], through_stop_gradient: bool = True) -> list[Node]:
    """The nodes and all that they are computed from, in the order of evaluation."""
    found, todo = set[Node](), list(nodes)
    while todo:
        if (node := todo.pop()) not in found:
            found.add(node)
            todo += node.args if through_stop_gradient or node.name != "stop_gradient" else ()
    return sorted(found, key=lambda node: node.order)


def evaluate(
    nodes: Iterable[Node],
    inputs: Sequence[Any],
    compute: Callable[[Node, list[Any]], Any] = Node.compute,
) -> dict[Node, Any]:
    """The values of the nodes and their ancestors. An input that none of them reads may be None."""
    values: dict[Node, Any] = {}
    for node in ancestors(nodes):
        args = [values[arg] for arg in node.args]
        values[node] = inputs[node.detail] if node.name == "input" else compute(node, args)
    return values
