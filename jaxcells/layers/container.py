"""What layers made of named layers share."""

import dataclasses
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells.core.calling import context_for
from jaxcells.core.checks import name_of
from jaxcells.core.description import Description
from jaxcells.core.keywords import KEYS
from jaxcells.core.layer import Component, Layer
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
    """The keywords that a child takes, with keys of its own."""
    context = context_for(child, context)
    return context | {n: jax.random.fold_in(context[n], index) for n in KEYS if n in context}
