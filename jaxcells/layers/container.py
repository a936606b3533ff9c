"""What layers made of named layers share."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells.core.calling import context_for
from jaxcells.core.checks import name_of
from jaxcells.core.layer import Layer
from jaxcells.core.types import DType, Params, State


class Container(Layer):
    """Its params and its state are dicts with one entry for each child."""

    @property
    @abstractmethod
    def _children(self) -> dict[str, Layer]:
        """The children, by name."""

    def init(self, key: Array, dtype: DType = jnp.float32) -> Params:
        """Draw each child's params."""
        keys = jax.random.split(key, len(self._children))
        return {
            name: child.init(key, dtype)
            for (name, child), key in zip(self._children.items(), keys, strict=True)
        }

    def init_state(self, params: Params, x: Array | None = None) -> State:
        """Each child's initial state: of one sample, or batched and placed for the input `x`."""
        if x is not None:
            return self._start(params, None, x)
        return {name: child.init_state(own) for name, child, own, _ in self._parts(params, None)}

    def _setup_state(self, params: Params) -> State:
        return {name: child._setup_state(own) for name, child, own, _ in self._parts(params, None)}

    def _start_without_input(self, params: Params) -> State:
        parts = self._parts(params, None)
        return {name: child._start_without_input(own) for name, child, own, _ in parts}

    def _keywords(self) -> frozenset[str]:
        return frozenset().union(*(child._keywords() for child in self._children.values()))

    def _needs_t0(self) -> bool:
        return any(child._needs_t0() for child in self._children.values())

    def _check_dt(self, dt: Any) -> None:
        for child in self._children.values():
            child._check_dt(dt)

    def _parts(self, params: Params, state: State) -> list[tuple[str, Layer, Params, State]]:
        """Each child with its name, params and state. Savers may have dropped the empty ones."""
        state = {} if state is None else state
        for what, tree in (("params", params), ("state", state)):
            if not isinstance(tree, Mapping) or tree.keys() - self._children.keys():
                got = f"the keys {list(tree)}" if isinstance(tree, Mapping) else name_of(tree)
                raise (ValueError if isinstance(tree, Mapping) else TypeError)(
                    f"{name_of(self)}: expected {what} as a dict with the keys "
                    f"{list(self._children)}, got {got}."
                )
        return [
            (name, child, params.get(name, {}), state.get(name))
            for name, child in self._children.items()
        ]


def child_context(child: Layer, index: int, context: dict[str, Any]) -> dict[str, Any]:
    """The keywords that a child takes, with a key of its own."""
    context = context_for(child, context)
    if "key" in context:
        context["key"] = jax.random.fold_in(context["key"], index)
    return context


def filled_in(state: State, initial: State) -> State:
    """A container's state, with the parts that were left as None taken from `initial`."""
    if isinstance(state, dict) and isinstance(initial, dict):
        return state | {name: filled_in(state.get(name), part) for name, part in initial.items()}
    return initial if state is None else state
