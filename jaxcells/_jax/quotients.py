"""The denominators of f that may change their sign, and the quotients that they are in.

A product is read as powers of its factors, so that in x / expm1(x) the zero cancels unseen.
"""

import collections
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcells._jax.graph import Graph, Node, ancestors, evaluate
from jaxcells._jax.jaxprs import Interpreter

Powers: TypeAlias = dict[Node, float]

_POWERS = {"neg": 1, "abs": 1, "copy": 1, "square": 2, "sqrt": 0.5, "rsqrt": -0.5, "cbrt": 1 / 3}
_PRODUCTS = {*_POWERS, "mul", "div", "integer_pow", "pow", "tan"}
_ZERO_AT_ZERO = ("expm1", "log1p", "tanh", "sinh", "asinh", "atan", "erf", "convert_element_type")
_NEVER_NEGATIVE = ("exp", "exp2", "logistic", "cosh", "abs", "square", "sqrt", "rsqrt")
_KEEP_THAT = frozenset(
    """add mul div min reduce_sum reduce_max cumsum broadcast_in_dim reshape squeeze slice transpose
    convert_element_type pvary stop_gradient""".split()  # noqa: SIM905
)


class Blowup(NamedTuple):
    """What grows without bound at a pole."""

    quotients: Array  # all of them, end to end
    value: Array  # of f


class Quotients:
    """Those of a graph whose last inputs are t and y."""

    def __init__(self, graph: Graph) -> None:
        self._result, live = graph.results[0], ancestors(graph.results)
        powers, signed = dict[Node, Powers](), set[Node]()
        for node in live:
            powers[node] = _powers(node, powers) if _moves(node) else {}
            signed |= {node} if _may_be_negative(node, signed) else set()
        ends = {arg for node in live if node.name not in _PRODUCTS for arg in node.args}
        ends.update(graph.results)
        below = {
            node: [factor for factor, n in powers[node].items() if n < 0 and factor in signed]
            for node in live
            if node in ends and node.name in _PRODUCTS
        }
        tangents = [node for node in live if node.name == "tan" and _moves(node)]
        self._quotients = [node for node, factors in below.items() if factors] + tangents
        self._factors = list(dict.fromkeys(factor for each in below.values() for factor in each))
        self._angles = [node.args[0] for node in tangents]

    def __bool__(self) -> bool:
        return bool(self._quotients)

    def denominators(self, interpreter: Interpreter, inputs: Sequence[Array]) -> Array:
        """Their factors, end to end. That of a tangent is the cosine."""
        values = _values([*self._factors, *self._angles], interpreter, inputs)
        count = len(self._factors)
        return jnp.concatenate([*values[:count], *map(jnp.cos, values[count:])])

    def blowup(self, interpreter: Interpreter, inputs: Sequence[Array]) -> Blowup:
        """The quotients, and f."""
        *quotients, value = _values([*self._quotients, self._result], interpreter, inputs)
        return Blowup(jnp.concatenate(quotients), value)


def _values(nodes: list[Node], interpreter: Interpreter, inputs: Sequence[Array]) -> list[Array]:
    values = evaluate(nodes, inputs, functools.partial(Node.compute, interpreter=interpreter))
    return [jnp.ravel(values[node]).astype(inputs[-1].dtype) for node in nodes]


def _moves(node: Node) -> bool:
    real = jnp.issubdtype(getattr(node.aval, "dtype", int), jnp.floating)
    return real and node.aval.size != 0 and bool(node.reads & {"t", "y"})


def _written(node: Node) -> np.ndarray | None:
    """Its value, if that is a number in the source."""
    if node.name in ("broadcast_in_dim", "convert_element_type", "pvary"):
        return _written(node.args[0])
    number = node.name == "constant" and not node.aval.shape
    return (
        np.asarray(node.detail) if number and jnp.issubdtype(node.aval.dtype, jnp.number) else None
    )


def _powers(node: Node, known: dict[Node, Powers]) -> Powers:
    """The factors at which a value vanishes or is infinite, and to what order."""
    args, exponents = node.args, [_POWERS.get(node.name)]
    if node.name in ("mul", "div"):
        exponents = [1, 1 if node.name == "mul" else -1]
    elif node.eqn and node.name == "integer_pow":
        exponents = [node.eqn.params["y"]]
    elif node.name == "pow":  # An exponent that is not known may be negative.
        exponents = [-math.inf if (n := _written(args[1])) is None else float(n)]
    if exponents[0] is not None:
        total = collections.defaultdict[Node, float](float)
        for arg, exponent in zip(args, exponents, strict=False):
            for factor, power in known[arg].items():
                total[factor] += power * (exponent or 0)
        return {factor: -math.inf if math.isnan(n) else n for factor, n in total.items() if n}

    inner = args[0] if node.name in (*_ZERO_AT_ZERO, "sin", "tan") else None
    if node.name == "sub" and any(_written(arg) == 1 for arg in args):  # 1 − exp(x)
        inner = next((arg.args[0] for arg in args if arg.name == "exp"), None)
    zeros = {factor: n for factor, n in known[inner].items() if n > 0} if inner else {}
    return zeros if zeros and node.name not in ("sin", "tan") else zeros | {node: 1}


def _may_be_negative(node: Node, signed: set[Node]) -> bool:
    if node.name == "constant":
        return (value := _written(node)) is None or bool(value < 0)
    even = node.eqn and node.name == "integer_pow" and node.eqn.params["y"] % 2 == 0
    if even or node.name in _NEVER_NEGATIVE or (node.name == "mul" and len({*node.args}) == 1):
        return False
    if node.name == "max":
        return signed.issuperset(node.args)
    return node.name not in _KEEP_THAT or not signed.isdisjoint(node.args)
