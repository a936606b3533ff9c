"""Where the values of a graph vanish, which tells a kink from a jump.

`where(x > 0, x, x / 10)` compares, but only has a kink. `x / abs(x)` jumps.
"""

import functools
from collections.abc import Hashable, Iterable, Sequence

import jax.numpy as jnp
import numpy as np

from jaxcells._jax.graph import Node
from jaxcells._jax.kinds import COMPARISONS

_KEEPS_ZERO = frozenset(
    "neg abs sin tan tanh sinh asinh atan expm1 log1p erf square convert_element_type copy".split()  # noqa: SIM905
)
_SPREADS = ("broadcast_in_dim", "convert_element_type", "pvary")
# These do nothing to the numbers, if they leave as many.
_RESHAPES = (*_SPREADS, "reshape", "squeeze", "reduce_sum", "reduce_max", "real", "conj")


def constant(node: Node) -> np.ndarray | None:
    """Its value, if that is written in the function."""
    if node.name in _SPREADS:
        return constant(node.args[0])
    return np.asarray(node.detail) if node.name == "constant" else None


def is_zero(node: Node) -> bool:
    """Whether it is written as 0."""
    value = constant(node)
    return value is not None and not value.any()


def keeps_sign(node: Node) -> bool:
    """Whether it takes the size or the sign of a sum of exponentials, as `logsumexp` does."""
    if node.name not in ("abs", "sign", *COMPARISONS) or not all(map(is_zero, node.args[1:])):
        return False
    inner = node.args[0]
    while inner.name in _RESHAPES and jnp.issubdtype(inner.args[0].aval.dtype, jnp.floating):
        inner = inner.args[0]
    return inner.name == "exp"


def chooses_alike(switch: Node, nodes: Sequence[Node], results: Sequence[Node]) -> bool:
    """Whether a comparison only ever chooses between values that are equal where it flips.

    That is so for a leaky ReLU, an ELU or a maximum written with `where`.
    """
    a, b = switch.args

    @functools.cache
    def vanishes(node: Node) -> bool:
        if node in (a, b):
            return is_zero(a) or is_zero(b)
        if node.name in ("mul", "div"):
            return any(map(vanishes, node.args[: 1 + (node.name == "mul")]))
        if node.name in _KEEPS_ZERO or node.name in ("add", "sub", "select_n"):
            return all(map(vanishes, node.args[node.name == "select_n" :]))
        return is_zero(node)

    def harmless(mode: Node) -> bool:
        users = [user for user in nodes if mode in user.args]
        return (
            bool(users)
            and mode not in results
            and all(
                (user.name == "convert_element_type" and harmless(user))
                or (user.name in ("select_n", "mul") and alike(user, mode))
                for user in users
            )
        )

    def alike(user: Node, mode: Node) -> bool:
        others = [arg for arg in user.args if arg is not mode]
        same = user.name == "select_n" and set(others) <= {a, b}
        return user.aval.shape == switch.aval.shape and (same or all(map(vanishes, others)))

    return harmless(switch)


def root_of_square(node: Node) -> Node | None:
    """x, if the node is an odd power of |x| that is written as a root of x²."""
    exponent = constant(node.args[1]) if node.name == "pow" else None
    if node.name not in ("sqrt", "rsqrt") and (exponent is None or (exponent % 1 != 0.5).any()):
        return None
    inner = _bare(node.args[0])
    power = inner.eqn.params["y"] if inner.eqn and inner.name == "integer_pow" else 0
    if inner.name == "pow" and (given := constant(inner.args[1])) is not None:
        power = 2 * (given == 2).all()
    is_product = inner.name in ("mul", "dot_general") and len({*map(_bare, inner.args)}) == 1
    if inner.name == "square" or power == 2 or is_product:
        return inner.args[0] if inner.args[0].aval.size == node.aval.size else None
    return None


def _bare(node: Node) -> Node:
    same = node.name in _RESHAPES and node.args[0].aval.size == node.aval.size
    return _bare(node.args[0]) if same else node


def factors(*compared: Node) -> set[Hashable]:
    """What makes a node vanish, or the difference of two. A pair stands for a − b and b − a."""
    todo = [node for node in compared if not is_zero(node)]
    if len(todo) == 2:
        return {_pair(todo)}
    found = set[Hashable]()
    while todo:
        node = _bare(todo.pop())
        if node in found or not node.sources & {"t", "y"}:
            continue
        found.add(node)
        if node.name == "sub":
            found.add(_pair(node.args))
        if node.name in ("mul", "select_n", "dot_general") and (
            node.name != "dot_general" or node.args[0].aval.size == 1
        ):
            todo += node.args[node.name == "select_n" :]
        elif node.name in {*_KEEPS_ZERO, *_SPREADS, "div", "sqrt", "cbrt", "pow", "integer_pow"}:
            todo.append(node.args[0])
    return found


def _pair(nodes: Iterable[Node]) -> Hashable:
    return frozenset(
        _bare(node) if (value := constant(node)) is None else value.astype(complex).tobytes()
        for node in nodes
    )


def poles(nodes: Iterable[Node]) -> set[Hashable]:
    """The `factors` of all that is divided by."""
    found = set[Hashable]()
    for node in nodes:
        exponent = constant(node.args[1]) if node.name == "pow" else None
        if node.eqn and node.name == "integer_pow":
            exponent = np.asarray(node.eqn.params["y"])
        if node.name in ("div", "rsqrt") or (exponent is not None and (exponent.real < 0).any()):
            found |= factors(node.args[node.name == "div"])
    return found
