"""Layers in series."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from jaxcells.core.calling import checked_context, compiled, context_for
from jaxcells.core.inputs import InputSpec
from jaxcells.core.layer import Layer
from jaxcells.core.stateful import Stateful
from jaxcells.core.types import Params, State
from jaxcells.layers.container import Container, child_context
from jaxcells.layers.mixed_precision import MixedPrecision
from jaxcells.layers.padding import without_padding
from jaxcells.layers.stateless import Stateless, as_layer, check_layer

_PREFIX = "layer_"


@dataclasses.dataclass(frozen=True, repr=False, init=False)
class Chain(Container):
    """Each layer's output is the next one's input.

    A chain of cells is a cell, and a chain of `Recurrence`s is a deep RNN. The params and the state
    are dicts with the keys `layer_0`, `layer_1`, … Each keyword of a call goes to the layers that
    take it. Given `lengths` or `mask`, the padding is also cleared for the layers ahead of a
    sequence layer, so that NaN there reaches no gradient.

    Args:
        *layers: Layers, or plain functions such as `jax.nn.relu`.

    Example:
        >>> encoder = jc.Recurrence(jc.GRUCell(2, 4), return_sequence=False)
        >>> model = jc.Chain(encoder, jc.Dense(4, 2), jax.nn.softmax)
        >>> params, state = jc.setup(jax.random.key(0), model)
        >>> probabilities, state = model(params, state, jnp.ones((3, 5, 2)))
        >>> print(probabilities.shape, probabilities.sum(-1), list(params))
        (3, 2) [1. 1. 1.] ['layer_0', 'layer_1', 'layer_2']
    """

    layers: tuple[Layer | Callable[..., Array], ...]

    def __init__(self, *layers: Layer | Callable[..., Array]) -> None:
        if not layers:
            raise ValueError("Chain: expected at least one layer, got none.")
        for layer in layers:
            check_layer(self, layer)
        object.__setattr__(self, "layers", layers)

    @property
    def input_size(self) -> Any:
        """That of the first layer that declares one."""
        for layer in self.layers:
            if hasattr(layer, "input_size"):
                return layer.input_size
        raise AttributeError(f"No layer of {self!r} declares an input_size.")

    def __call__(
        self, params: Params, state: State, x: Array, **context: Any
    ) -> tuple[Array, State]:
        """Return the last layer's output, and every layer's new state."""
        context, states = checked_context(self, context), {}
        for index, (name, child, own, start) in enumerate(self._parts(params, state)):
            x = without_padding(x, self._flat(index), context.get("lengths"), context.get("mask"))
            x, states[name] = child(own, start, x, **child_context(child, index, context))
        return x, states

    @property
    def _children(self) -> dict[str, Layer]:
        return {f"{_PREFIX}{i}": as_layer(self, layer) for i, layer in enumerate(self.layers)}

    def _input_spec(self) -> InputSpec:
        layers = self._flat()
        first = next((i for i, layer in enumerate(layers) if hasattr(layer, "input_size")), 0)
        spec = layers[first]._input_spec()
        # Any other layer may change the sizes, or count in its input_size what it adds to x.
        exact = all(isinstance(layer, Stateless | Stateful) for layer in layers[:first]) and (
            isinstance(layers[first], Stateless | Stateful) or not spec.is_vector
        )
        return spec if exact else spec.of_any_sizes()

    def _dropped_input(self) -> float:
        return self._flat()[0]._dropped_input()

    def _flat(self, start: int = 0) -> list[Layer]:
        """The layers from `start` on, with inner chains and wrappers opened."""
        return [one for layer in self.layers[start:] for one in _opened(as_layer(self, layer))]

    @compiled
    def _start(self, params: Params, state: State, x: Array, **context: Any) -> State:
        # Each state takes its shape, dtype and place from that layer's own input. The compiler
        # drops the calls that only show what this input is.
        parts, states = self._parts(params, state), {}
        stateful = [jax.tree.leaves(jax.eval_shape(c.init_state, own)) for _, c, own, _ in parts]
        for index, (name, child, own, start) in enumerate(parts):
            taken = context_for(child, context)
            states[name] = child._start(own, start, x, **taken)
            if any(stateful[index + 1 :]):
                x = child(own, states[name], x, **taken)[0]
        return states


def _opened(layer: Layer) -> list[Layer]:
    if isinstance(layer, MixedPrecision):
        return _opened(layer.layer)
    return layer._flat() if isinstance(layer, Chain) else [layer]


def last_stateful_key(state: dict[str, State]) -> str | None:
    """In a chain's state, the key of the last layer that has one; None if there is no such key."""
    keys = [key for key in state if key.startswith(_PREFIX) and jax.tree.leaves(state[key])]
    return max(keys, key=lambda key: int(key.removeprefix(_PREFIX)), default=None)
