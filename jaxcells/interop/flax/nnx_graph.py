"""Taking an NNX module apart into its graph, its weights and its other leaves."""

from types import FunctionType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.traverse_util import unflatten_dict
from jax import ShapeDtypeStruct

from jaxcells._jax.values import is_traced
from jaxcells.core.types import Params, PyTree
from jaxcells.interop.flax.adapter import (
    SWITCHES,
    switched,
)

Path = tuple[Any, ...]


class Leaf(NamedTuple):  # Pickles name this class and its module.
    """A variable or a bare array. Of a param or a random stream, only the shape is kept."""

    kind: Any  # the class of the variable, or None
    metadata: dict[str, Any]
    value: PyTree

    def is_a(self, kind: Any) -> bool:
        """Whether it is a variable of that class."""
        return self.kind is not None and issubclass(self.kind, kind)


class Sealed:
    """Keeps values out of a layer's `contents`, or new weights would mean a new compilation."""

    def __init__(self, *values: Any) -> None:
        self.open = lambda: values

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:  # Pickles name this class.
        return Sealed, self.open()


def split(module: nnx.Module) -> tuple[Any, dict[Path, Any]]:
    """The graph, and each variable or bare array by its path."""
    graph, state = nnx.split(module, graph=True)
    return graph, dict(nnx.to_flat_state(state))


def read(module: nnx.Module) -> tuple[Any, dict[Path, Leaf], Params]:
    """The graph, whether the module is in training or not; its leaves; and its weights."""
    module = nnx.merge(*nnx.split(module, graph=True), copy=True)
    set_switches(module, False)
    graph, state = split(module)
    leaves, weights = {}, {}
    for path, value in state.items():
        leaf = Leaf(None, {}, value)
        if isinstance(value, nnx.Variable):
            leaf = Leaf(type(value), value.get_metadata(), value.get_raw_value())
        if leaf.is_a(nnx.Param):
            weights[path] = leaf.value
        if not is_constant(leaf):
            leaf = leaf._replace(value=jax.tree.map(_shape_of, leaf.value))
        elif not is_traced(leaf.value):  # On the host, it follows any input's device.
            leaf = leaf._replace(value=jax.tree.map(_on_host, leaf.value))
        leaves[path] = leaf
    return graph, leaves, unflatten_dict(weights)


def shared_options(module: nnx.Module) -> tuple[Any, ...]:
    """The attributes, such as a list or a config, that the graph holds by reference."""
    fixed = str | float | int | type | FunctionType | None
    return tuple(
        value
        for _, part in nnx.iter_modules(module, graph=True)
        for name, value in vars(part).items()
        if not name.startswith("_pytree__")
        and not isinstance(value, fixed)
        and not any(map(nnx.is_data, jax.tree.leaves(value, is_leaf=nnx.is_data)))
    )


def set_switches(module: nnx.Module, on: bool) -> None:
    """Set `deterministic` and its kin throughout, for a call with or without a key."""
    for _, part in nnx.iter_modules(module, graph=True):
        for name in SWITCHES.keys() & vars(part).keys():
            if isinstance(vars(part)[name], bool | None):
                setattr(part, name, switched(name, on))


def is_constant(leaf: Leaf) -> bool:
    """Whether it is neither a param nor part of a random stream."""
    return not leaf.is_a(nnx.Param | nnx.RngState)


def is_abstract(tree: PyTree) -> bool:
    """Whether any leaf is only a shape."""
    return any(isinstance(leaf, ShapeDtypeStruct) for leaf in jax.tree.leaves(tree))


def _shape_of(value: Any) -> ShapeDtypeStruct:
    return ShapeDtypeStruct(np.shape(value), getattr(value, "dtype", jnp.float32))


def _on_host(value: Any) -> Any:
    return value.copy() if isinstance(value, np.ndarray) else jax.device_get(value)


def agree(now: Leaf, then: Leaf) -> bool:
    """Whether a constant has the same values, and anything else the same shapes."""

    def same(a: Any, b: Any) -> bool:
        if not isinstance(a, np.ndarray) or not isinstance(b, np.ndarray):
            return a is b or (np.shape(a) == np.shape(b) if hasattr(a, "shape") else a == b)
        return a.shape == b.shape and a.tobytes() == b.tobytes()

    parts = jax.tree.leaves(now.value), jax.tree.leaves(then.value)
    return len(parts[0]) == len(parts[1]) and all(map(same, *parts))
