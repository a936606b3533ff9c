"""Checking that a graph only stacks its recurrent nodes, and finding their constants."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from jaxcells.interop.onnx.cells import checked_sizes, checked_state
from jaxcells.interop.onnx.node import STATES, Node, is_recurrent, read_node
from jaxcells.interop.onnx.sizes import TRIALS, fixed_sizes, narrowed_input
from jaxcells.interop.onnx.values import Value, Values, refuse_operator


class Level(NamedTuple):
    """A node of the stack, with its constants and the stand-ins for Y, Y_h and Y_c."""

    node: Node
    constants: dict[str, np.ndarray]
    outputs: list[np.ndarray]  # each `([T,] directions, batch, hidden)`


def stacked_nodes(model: Any) -> list[tuple[Node, dict[str, np.ndarray]]]:
    """Each node with its weights and constant initial states, `(directions, batch, hidden)`."""
    try:
        levels = _levels(model, None)
    except ValueError:
        if (narrowed := narrowed_input(model.graph)) is None:
            raise
        levels = _levels(model, narrowed)
    return [(level.node, level.constants) for level in levels]


def _levels(model: Any, narrowed: Any) -> list[Level]:
    stack = _Stack(model, TRIALS[0], narrowed)
    has_cut = any(value.cut is not None for value in stack.values.known.values())
    if len(stack.levels) > 1 or has_cut or narrowed is not None:
        # A reshape or a slice can be right by chance at one size.
        again = _Stack(model, TRIALS[1], narrowed)
        for first, second in zip(stack.levels, again.levels, strict=True):
            check_same_states(first.constants, second.constants)
    return stack.levels


def check_same_states(first: dict[str, np.ndarray], second: dict[str, np.ndarray]) -> None:
    """Require the constant initial states of two trials to agree."""
    for role in filter(first.__contains__, STATES):
        if np.any(second[role] != first[role][:, :1]) and np.all(first[role] == first[role][:, :1]):
            raise ValueError(
                f"from_onnx: got a constant {role} that depends on the size of the input; expected "
                "one state for every size, or an input of the model."
            )


class _Stack:
    """One pass over the graph, which refuses whatever a chain of layers would not compute."""

    def __init__(self, model: Any, trial: tuple[int, int], narrowed: Any) -> None:
        self.values, graph = Values(model, trial), model.graph
        self.levels: list[Level] = []
        for tensor in graph.initializer:
            self.values.add_initializer(tensor)
        for info in graph.input:
            if info.name not in self.values.known:
                is_narrowed = narrowed is not None and narrowed.name == info.name
                self.values.add_input(narrowed if is_narrowed else info)
        for proto in graph.node:
            if is_recurrent(proto):
                self._add(read_node(proto))
            else:
                self.values.evaluate(proto)
        self._check_lengths()
        for role in STATES:
            self._check_given_states(role)
        self._check_outputs([output.name for output in graph.output])

    def _add(self, node: Node) -> None:
        constants = self.values.weights(node)
        input_size, hidden = checked_sizes(node, constants)
        x = self._from_below(node) if self.levels else self._model_input(node, "X", 3)
        steps, batch, features = node.batch_second(x.array).shape
        if features != input_size and (self.levels or self._has_fixed_size(x, slice(-1, None))):
            raise ValueError(
                f"from_onnx: expected X to have {input_size} features, like W, got {features}."
            )
        for role in filter(node.inputs.__contains__, STATES):
            if not (state := self.values[node.inputs[role]]).source:
                constants[role] = checked_state(node, role, state.array, hidden)
        last = (node.directions, batch, hidden)
        shapes = [(steps, *last), last, last][: 2 + (node.kind == "LSTM")]
        outputs = [self.values.fresh(shape) for shape in shapes]
        for name, array in zip(node.proto.output, outputs, strict=False):
            if name:
                own = np.moveaxis(array, -2, 0) if node.batch_first else array
                self.values.known[name] = Value(own, name)
        self.levels.append(Level(node, constants, outputs))

    def _whole(self, name: str) -> Value:
        """A value from which nothing was cut: a slice may keep all at one size and not another."""
        if (value := self.values[name]).cut is not None:
            refuse_operator(value.cut)
        return value

    def _from_below(self, node: Node) -> Value:
        """The X of a later node, which must be the Y of the one before, its directions joined."""
        x, depth = self._whole(node.inputs["X"]), len(self.levels)
        expected = _joined(self.levels[-1].outputs[0].swapaxes(1, 2))
        if not x.source or not np.array_equal(node.batch_second(x.array), expected):
            raise ValueError(
                f"from_onnx: expected X of node {depth} ({node.inputs['X']!r}) to be Y of node "
                f"{depth - 1}, with the steps and samples in place and the directions side by "
                f"side, got something else of shape {x.array.shape}."
            )
        return x

    def _model_input(self, node: Node, role: str, ndim: int) -> Value:
        """An input of the node, which must be one of the model's up to its layout."""
        value = self._whole(node.inputs[role])
        if value.array.ndim != ndim or not self._is_input(value.array, value.source):
            raise ValueError(
                f"from_onnx: expected {role} ({node.inputs[role]!r}) to be an input of the model, "
                f"time-first or batch-first with {ndim} axes, got something else of shape "
                f"{value.array.shape}."
            )
        return value

    def _is_input(self, array: np.ndarray, source: str | None) -> bool:
        if source is None or source not in self.values.inputs:
            return False
        layouts = [array, array.swapaxes(0, 1)] if array.ndim == 3 else [array]
        return _is_among(self.values[source].array, layouts)

    @property
    def _x(self) -> Value:
        return self.values[self.levels[0].node.inputs["X"]]

    def _check_lengths(self) -> None:
        """A call gives its `lengths` to every layer, so every node must have the same or none."""
        sources: list[str | None] = []
        for node, _, (y, *_) in self.levels:
            lengths = self.values[name] if (name := node.inputs.get("sequence_lens")) else None
            sources.append(None if lengths is None else lengths.source)
            if sources[-1]:
                self._model_input(node, "sequence_lens", 1)
            elif lengths is not None:
                check_full_lengths(lengths.array, len(y) if self._has_fixed_size(self._x) else None)
        if len(set(sources)) > 1:
            raise ValueError(
                f"from_onnx: expected every node to take the same sequence_lens, got {sources}."
            )

    def _check_given_states(self, role: str) -> None:
        """Each is an input of the model, or else the nodes share one out in order."""
        parts: dict[str, list[np.ndarray]] = {}
        for node, constants, (y, *_) in self.levels:
            if role in constants or role not in node.inputs:
                continue
            value = self.values[node.inputs[role]]
            if value.source == self._x.source:
                raise ValueError(
                    f"from_onnx: got {role} made from X; expected an input of its own."
                )
            if value.cut is None:
                self._model_input(node, role, 3)
            else:
                part = checked_state(node, role, value.array, y.shape[-1])
                parts.setdefault(str(value.source), []).append(part)
        for source, arrays in parts.items():
            if not any(self._is_input(whole, source) for whole in _end_to_end(arrays)):
                raise ValueError(
                    f"from_onnx: expected the nodes to take all of {source!r} as their {role}, "
                    "each the rows after those of the one before, got other parts of it."
                )

    def _check_outputs(self, names: list[str]) -> None:
        """Each is the last Y, a last state, or all nodes' last states of one kind in order."""
        results = [self.levels[-1].outputs[0]]
        for index in (1, 2):
            states = [level.outputs[index] for level in self.levels if index < len(level.outputs)]
            results += [*states, *_end_to_end(states)]
        layouts = [layout for result in results for layout in _layouts(result)]
        for name in names:
            value = self._whole(name)
            if not value.source or not _is_among(value.array, layouts):
                raise ValueError(
                    f"from_onnx: expected the output {name!r} to be the last node's Y or last "
                    "states, time-first or batch-first with the units last, got something else of "
                    f"shape {value.array.shape}."
                )

    def _has_fixed_size(self, value: Value, axes: slice = slice(None)) -> bool:
        """Whether the model declares the size of these axes of the input that `value` is from."""
        sizes = fixed_sizes(self.values.inputs[str(value.source)])[axes]
        return bool(sizes) and min(sizes) > 0


def check_full_lengths(lengths: np.ndarray, steps: int | None) -> None:
    """Require constant lengths to be the number of steps, which is None where it is free."""
    if steps is None or np.any(lengths != steps):
        raise ValueError(
            f"from_onnx: got sequence_lens fixed in the model, as {lengths}; a layer holds "
            "no lengths. Expected an input of the model, to be passed as lengths= in a call."
        )


def _layouts(time_first: np.ndarray) -> list[np.ndarray]:
    """The ways in which a model may return `([T,] directions, batch, hidden)`."""
    joinable = [time_first.swapaxes(-3, -2), np.moveaxis(time_first, -2, 0)]
    return [time_first, *joinable, *map(_joined, joinable)]


def _joined(array: np.ndarray) -> np.ndarray:
    return array.reshape(*array.shape[:-2], -1)


def _end_to_end(states: list[np.ndarray]) -> list[np.ndarray]:
    """The states as one array, as PyTorch holds those of its layers; nothing if they do not fit."""
    return [np.concatenate(states)] if len({state.shape[1:] for state in states}) == 1 else []


def _is_among(array: np.ndarray, layouts: Iterable[np.ndarray]) -> bool:
    return any(np.array_equal(array.squeeze(), layout.squeeze()) for layout in layouts)
