"""A jaxpr as one flat list of operations, in which each comparison can be read and overruled.

Calls are opened, every branch of a `cond` is evaluated, short loops are unrolled, and what is
computed twice is merged. Functions with a custom derivative stay whole.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal, jaxprs_in_params

from jaxcells._jax.fingerprint import parameters
from jaxcells._jax.jaxprs import expanded, is_search, opened
from jaxcells._jax.knots import is_lookup
from jaxcells._jax.traits import jumps_within

LONGEST_UNROLLED = 64


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """One value. It is an input, a constant, or the result of `operation` on `args`."""

    name: str
    args: tuple["Node", ...] = ()
    operation: Any = None  # an equation or a function; for an input its position; else the constant
    sources: frozenset[Hashable] = frozenset()  # the inputs that a tangent can come from


class Graph:
    """The nodes of a jaxpr in the order of evaluation, and which of them are its results."""

    def __init__(self, jaxpr: Any, labels: Sequence[Hashable]) -> None:
        """`labels` name the jaxpr's constants and then its arguments, for `Node.sources`."""
        self._known: dict[Hashable, Node] = {}
        inputs = [Node("input", (), i, frozenset([label])) for i, label in enumerate(labels)]
        self.results = self._open(jaxpr, inputs)
        self.nodes = [*inputs, *self._known.values()]

    def _node(self, name: str, operation: Any, args: Sequence[Node], key: Hashable = None) -> Node:
        sources = frozenset().union(*(arg.sources for arg in args if name != "stop_gradient"))
        node = Node(name, tuple(args), operation, sources)
        return self._known.setdefault((name, node.args, key), node)

    def _constant(self, value: Any, key: Hashable) -> Node:
        return self._node("constant", value, (), key)

    def _call(self, closed: Any, args: Sequence[Node]) -> list[Node]:
        consts = [self._constant(value, id(value)) for value in getattr(closed, "consts", ())]
        return self._open(closed, [*consts, *args])

    def _open(self, jaxpr: Any, args: Sequence[Node]) -> list[Node]:
        jaxpr = opened(jaxpr)
        nodes = dict(zip((*jaxpr.constvars, *jaxpr.invars), args, strict=True))

        def read(var: Any) -> Node:
            if isinstance(var, Literal):
                return self._constant(var.val, (var.aval, np.asarray(var.val).tobytes()))
            return nodes[var]

        for eqn in jaxpr.eqns:
            results = self._equation(eqn, list(map(read, eqn.invars)))
            nodes.update(zip(eqn.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _equation(self, eqn: Any, args: list[Node]) -> list[Node]:
        name, inner = eqn.primitive.name, list(jaxprs_in_params(eqn.params))
        declared = is_lookup(eqn) and "y" not in args[0].sources  # Its knots become stops.
        if name in ("jit", "closed_call", "remat2") and not declared:
            return self._call(eqn.params.get("jaxpr") or eqn.params["call_jaxpr"], args)
        if is_search(eqn):
            return self._call(expanded(eqn), args)
        if name == "cond":
            branches = [self._call(branch, args[1:]) for branch in eqn.params["branches"]]
            each = zip(*branches, strict=True)
            return [self._node("branch", lax.select_n, [args[0], *cases]) for cases in each]
        if name == "scan" and 0 < eqn.params["length"] <= LONGEST_UNROLLED and jumps_within(*inner):
            return self._unrolled(eqn, args)
        whole = self._node(name, eqn, args, parameters(eqn))
        if not eqn.primitive.multiple_results:
            return [whole]
        return [self._node("part", _item(i), [whole], i) for i in range(len(eqn.outvars))]

    def _unrolled(self, eqn: Any, args: list[Node]) -> list[Node]:
        body, steps = eqn.params["jaxpr"], range(eqn.params["length"])

        def whole(outer: Sequence[Any], inner: Sequence[Any]) -> int:
            return sum(a.aval.ndim == b.aval.ndim for a, b in zip(outer, inner, strict=True))

        carried = whole(eqn.outvars, opened(body).outvars)
        fixed = whole(eqn.invars, opened(body).invars) - carried
        carry, outputs = args[fixed : fixed + carried], {}
        for i in reversed(steps) if eqn.params["reverse"] else steps:
            rows = [self._node("row", _item(i), [xs], i) for xs in args[fixed + carried :]]
            results = self._call(body, [*args[:fixed], *carry, *rows])
            carry, outputs[i] = results[:carried], results[carried:]
        columns = zip(*(outputs[i] for i in steps), strict=True)
        return [*carry, *(self._node("rows", lambda *r: jnp.stack(r), c) for c in columns)]


@functools.cache
def _item(index: int) -> Callable[[Any], Any]:
    return lambda values: values[index]
