"""Whether a function of a vector treats each entry on its own.

Each value is given an array of its shape, which says for each entry which entry of y it reads.
"""

import functools

import numpy as np
from jax.extend.core import JaxprEqn

from jaxcells._jax.graph import Graph, Node, ancestors
from jaxcells._jax.jaxprs import CUSTOM_RULES, name_of
from jaxcells._jax.smooth import ELEMENTWISE

_NONE, _UNKNOWN = -1, -2
_ELEMENTWISE = frozenset(
    f"""{ELEMENTWISE} abs and branch clamp convert_element_type copy div eq ge gt integer_pow le lt
    max min mul ne not or pow pvary select_n sign""".split()
)


def has_custom_rule(eqn: JaxprEqn) -> bool:
    """Whether it calls a function with a derivative of its own. The graph must open those."""
    return name_of(eqn) in CUSTOM_RULES


def is_elementwise(graph: Graph) -> bool:
    """Whether entry i of the result reads no entry of y but entry i. In doubt, it is false."""
    reads: dict[Node, np.ndarray] = {}
    for node in ancestors(graph.results):
        if "y" in node.reads:
            reads[node] = _entries_read(node, reads)
    result = reads.get(graph.results[0], np.array([_NONE]))
    return result.ndim == 1 and bool(np.all((result == _NONE) | (result == np.arange(len(result)))))


def _entries_read(node: Node, reads: dict[Node, np.ndarray]) -> np.ndarray:
    shape, params = node.aval.shape, node.eqn.params if node.eqn else {}
    args = [reads.get(arg, np.broadcast_to(_NONE, arg.aval.shape)) for arg in node.args]
    match node.name:
        case "input":
            return np.arange(shape[0])
        case name if name in _ELEMENTWISE:
            return np.broadcast_to(functools.reduce(_merged, args), shape)
        case "reshape" | "squeeze" if node.name == "squeeze" or params["dimensions"] is None:
            return args[0].reshape(shape)
        case "broadcast_in_dim":
            added = [i for i in range(len(shape)) if i not in params["broadcast_dimensions"]]
            return np.broadcast_to(np.expand_dims(args[0], added), shape)
        case "slice":
            bounds = params["start_indices"], params["limit_indices"]
            return args[0][tuple(map(slice, *bounds, params["strides"] or [1] * len(shape)))]
        case "concatenate":
            return np.concatenate(args, params["dimension"])
        case "stack":
            return np.stack(args, params["axis"])
        case "split" | "unstack":  # Each "part" takes its own piece of the whole.
            return args[0]
        case "part" if (whole := node.args[0]).eqn and whole.name in ("split", "unstack"):
            axis, sizes = whole.eqn.params["axis"], whole.eqn.params.get("sizes")
            cuts = args[0].shape[axis] if sizes is None else np.cumsum(sizes)[:-1]
            return np.split(args[0], cuts, axis)[node.detail].reshape(shape)
    return np.broadcast_to(_UNKNOWN, shape)


def _merged(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    agreed = np.where((second == _NONE) | (first == second), first, _UNKNOWN)
    return np.where(first == _NONE, second, agreed)
