"""A function of which only the sign matters, in a form that passes through zero with a slope.

`y > 1`, `sign(y - 1)`, `where(y > 1, 1, -1)` and `(y - 1) ** 3` all become y − 1.
"""

import functools
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxcells._jax.graph import Graph, Node, evaluate
from jaxcells._jax.jaxprs import Interpreter
from jaxcells._jax.kinds import COMPARISONS

_MOVES = frozenset(
    "broadcast_in_dim concatenate copy pvary reshape rev slice squeeze stack transpose".split()  # noqa: SIM905
)


def least(dtype: DTypeLike) -> float:
    """The size of a level that is zero, but must still show which way its comparison went."""
    return float(jnp.finfo(dtype).tiny / jnp.finfo(dtype).eps)


def signed(graph: Graph, interpreter: Interpreter, inputs: Sequence[Array]) -> Array:
    """A real array with the signs of the graph's result. True is positive, and false negative."""
    dtype = inputs[-1].dtype
    values = evaluate(graph.results, inputs, lambda node, args: node.compute(args, interpreter))

    @functools.cache
    def of(node: Node) -> Array:
        name, args, value = node.name, node.args, jnp.asarray(values[node])
        boolean = value.dtype == bool
        plain = (jnp.where(value, 1, -1) if boolean else value).astype(dtype)
        if node.eqn is None or not node.reads & {"t", "y"}:
            return plain
        kind = args[0].aval.dtype
        if name in COMPARISONS and jnp.issubdtype(kind, jnp.floating):
            gap = jnp.asarray(values[args[0]] - values[args[1]], dtype)
            gap = gap if name.startswith("g") else -gap
            return jnp.where(jnp.isfinite(gap), gap + least(dtype) * plain, plain)
        if name in _MOVES:
            return node.compute([of(arg) for arg in args], interpreter)
        if boolean and name in ("and", "or"):
            return (jnp.minimum if name == "and" else jnp.maximum)(*map(of, args))
        if boolean and name in ("reduce_and", "reduce_or") and args[0].aval.size:
            return (jnp.min if name == "reduce_and" else jnp.max)(
                of(args[0]), node.eqn.params["axes"]
            )
        if name == "neg" or (boolean and name == "not"):
            return -of(args[0])
        if _keeps_sign(node):
            return of(args[0])
        constants = not any(arg.reads & {"t", "y"} for arg in args[1:])
        if name == "select_n" and constants and jnp.issubdtype(kind, jnp.bool_):
            if_false, if_true = (jnp.sign(of(arg)) for arg in args[1:])
            return jnp.where(if_false == -if_true, if_true * of(args[0]), plain)
        return plain

    return of(graph.results[0])


def _keeps_sign(node: Node) -> bool:
    assert node.eqn is not None
    if node.name == "convert_element_type":
        before, after = node.args[0].aval.dtype, node.aval.dtype
        real = any(jnp.issubdtype(before, kind) for kind in (jnp.floating, jnp.integer))
        return before == after or (real and jnp.issubdtype(after, jnp.floating))
    if node.name == "integer_pow":
        return node.eqn.params["y"] > 0 and node.eqn.params["y"] % 2 == 1
    return node.name in ("sign", "tanh", "atan", "cbrt", "erf")
