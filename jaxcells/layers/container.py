"""What layers made of named layers share."""

import dataclasses
from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells.core.calling import context_for
from jaxcells.core.checks import name_of
from jaxcells.core.description import Description
from jaxcells.core.keywords import KEYS
from jaxcells.core.layer import Component, Layer, param_shapes, setup
from jaxcells.core.types import DType, Params, PyTree, State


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

    @abstractmethod
    def _start(self, params: Params, state: State, x: Array, **context: Any) -> State:
        """See `Description.start`."""

    @property
    def _inner(self) -> list[Component]:
        return list(self._children.values())

    def _described(self, inner: list[Description]) -> Description:
        def start_without_input(params: Params) -> State:
            parts = self._parts(params, None)
            return {name: c._description.start_without_input(own) for name, c, own, _ in parts}

        return dataclasses.replace(
            super()._described(inner),
            start=self._start,
            start_without_input=start_without_input,
            trained={name: part.trained for name, part in zip(self._children, inner, strict=True)},
        )

    def _parts(self, params: Params, state: State) -> list[tuple[str, Layer, Params, State]]:
        """Each child with its name, params and state. Savers may have dropped the empty ones."""
        children = self._children
        self._check_keys("params", params, children, needs=param_shapes)
        if state is None or (isinstance(state, Mapping) and not state):
            state = dict.fromkeys(children)
        self._check_keys("state", state, children, needs=_carries_state)
        return [
            (name, child, params.get(name, {}), state.get(name)) for name, child in children.items()
        ]

    def _check_keys(
        self, what: str, tree: PyTree, children: dict[str, Layer], needs: Callable[[Layer], object]
    ) -> None:
        """Require an entry for each child that `needs` one, and no other that holds an array."""
        if isinstance(tree, Mapping) and tree.keys() == children.keys():
            return
        expected = f"{name_of(self)}: expected {what} as a dict with the keys {list(children)}"
        if not isinstance(tree, Mapping):
            raise TypeError(f"{expected}, got {name_of(tree)}.")
        absent = [name for name in children if name not in tree]
        missing = [name for name in absent if needs(children[name])]
        unexpected = [key for key in tree if key not in children and jax.tree.leaves(tree[key])]
        if missing or unexpected:
            raise ValueError(
                f"{expected}, got the keys {list(tree)}: missing {missing or absent}, "
                f"unexpected {unexpected}."
            )


def _carries_state(child: Layer) -> bool:
    """Whether the state that `setup` gives it holds any array."""
    return bool(jax.tree.leaves(jax.eval_shape(lambda: setup(jax.random.key(0), child)[1])))


def child_context(child: Component, index: int, context: dict[str, Any]) -> dict[str, Any]:
    """The keywords that a child takes, with keys of its own."""
    context = context_for(child, context)
    return context | {n: jax.random.fold_in(context[n], index) for n in KEYS if n in context}
