"""Layers in series."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from jaxcells.core.batch_axes import batch_axes, known_batch, told_batch
from jaxcells.core.calling import checked_context, compiled, context_for
from jaxcells.core.description import Description
from jaxcells.core.layer import Layer
from jaxcells.core.types import Params, State
from jaxcells.layers.container import Container, child_context
from jaxcells.layers.padding import without_padding
from jaxcells.layers.stateless import as_layer, check_layer

PREFIX = "layer_"  # of the key of a layer that has no name


@dataclasses.dataclass(frozen=True, repr=False, init=False)
class Chain(Container):
    """Each layer's output is the next one's input.

    A chain of cells is a cell, and a chain of `Recurrence`s is a deep RNN. The params and the state
    are dicts whose keys are the layers' names, or else `layer_0`, `layer_1`, … Each keyword of a
    call goes to the layers that take it. Given `lengths` or `mask`, the padding is also cleared for
    the layers ahead of a sequence layer, so that NaN there reaches no gradient.

    Args:
        *layers: Layers, or plain functions such as `jax.nn.relu`.
        **named: The same by name, in the order given. A checkpoint then still fits when a layer
            without params or state, such as a `Dropout`, is added or removed.

    Example:
        >>> encoder = jc.Recurrence(jc.GRUCell(2, 4), return_sequence=False)
        >>> model = jc.Chain(encoder, jc.Dense(4, 2), jax.nn.softmax)
        >>> params, state = jc.setup(jax.random.key(0), model)
        >>> probabilities, state = model(params, state, jnp.ones((3, 5, 2)))
        >>> print(probabilities.shape, probabilities.sum(-1), list(params))
        (3, 2) [1. 1. 1.] ['layer_0', 'layer_1', 'layer_2']
        >>> list(jc.Chain(encoder=encoder, dense=jc.Dense(4, 2)).init(jax.random.key(0)))
        ['encoder', 'dense']
    """

    layers: tuple[Layer | Callable[..., Array], ...]
    _names: tuple[str, ...] = dataclasses.field(default=(), init=False)

    def __init__(
        self, /, *layers: Layer | Callable[..., Array], **named: Layer | Callable[..., Array]
    ) -> None:
        if layers and named:
            raise TypeError(
                f"Chain: expected a name for every layer or for none, got {len(layers)} without "
                f"one ahead of {list(named)}."
            )
        layers = layers or tuple(named.values())
        if not layers:
            raise ValueError("Chain: expected at least one layer, got none.")
        for layer in layers:
            check_layer(self, layer)
        object.__setattr__(self, "layers", layers)
        object.__setattr__(self, "_names", tuple(named))

    def __repr__(self) -> str:
        if not self._names:
            return super().__repr__()
        parts = (f"{name}={child!r}" for name, child in self._children.items())
        return f"{type(self).__name__}({', '.join(parts)})"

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
        parts, batch = self._parts(params, state), known_batch()
        described = [child._description for _, child, _, _ in parts]
        series = _in_series(described)
        for index, (name, child, own, start) in enumerate(parts):
            first, rest = described[index], series[index]
            if not (first.stepwise and "lengths" in first.keywords.named):  # That clears its own.
                x = without_padding(x, rest, context)
            before = batch_axes(rest, x, 0) if rest.batch_from else batch
            batch = batch_axes(first, x, 1) if first.batch_from else before
            with told_batch({} if first.batch_from else before):
                x, states[name] = child(own, start, x, **child_context(child, index, context))
        return x, states

    @property
    def _children(self) -> dict[str, Layer]:
        names = self._names or [f"{PREFIX}{i}" for i in range(len(self.layers))]
        return {name: as_layer(self, layer) for name, layer in zip(names, self.layers, strict=True)}

    def _described(self, inner: list[Description]) -> Description:
        usual, children = super()._described(inner), self._inner
        first = next((i for i, child in enumerate(children) if hasattr(child, "input_size")), 0)
        spec, series = inner[first].input, _in_series(inner)[0]
        # A function or a user's layer ahead may change the sizes.
        exact = all(part.stepwise for part in inner[:first])
        return dataclasses.replace(
            usual,
            input=spec if exact else spec.of_any_sizes(),
            filler=series.filler,
            time_major=series.time_major,
            stepwise=series.stepwise,
            batch_from=series.batch_from,
        )

    @compiled
    def _start(self, params: Params, state: State, x: Array, **context: Any) -> State:
        # Each state takes its shape, dtype and place from that layer's own input. The compiler
        # drops the calls that only show what this input is.
        parts, states = self._parts(params, state), {}
        stateful = [jax.tree.leaves(jax.eval_shape(c.init_state, own)) for _, c, own, _ in parts]
        for index, (name, child, own, start) in enumerate(parts):
            taken = context_for(child, context)
            states[name] = child._description.start(own, start, x, **taken)
            if any(stateful[index + 1 :]):
                x = child(own, states[name], x, **taken)[0]
        return states


def _in_series(layers: list[Description]) -> list[Description]:
    """For each of such layers, how it and all after it read the axes of their input."""
    series = [layers[-1]]
    end = layers[-1].batch_from  # that of the last layer that has one
    for layer in reversed(layers[:-1]):
        rest, end = series[-1], end or layer.batch_from
        reads = "lengths" in layer.keywords.named
        start = layer.batch_from or (rest.batch_from if layer.stepwise else None)
        series.append(
            dataclasses.replace(
                layer if reads else rest,
                input=layer.input if layer.batch_from else rest.input,
                filler=layer.filler,
                stepwise=layer.stepwise and (reads or rest.stepwise),
                batch_from=(start[0], end[1]) if start and end else None,
            )
        )
    return series[::-1]
