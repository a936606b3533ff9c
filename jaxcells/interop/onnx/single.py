"""The constants of one recurrent node of a larger model. Only what leads to them is evaluated."""

import functools
from typing import Any

import numpy as np

from jaxcells.core.extras import require
from jaxcells.interop.onnx.cells import checked_sizes, checked_state
from jaxcells.interop.onnx.graph import check_full_lengths, check_same_states
from jaxcells.interop.onnx.node import STATES, WEIGHTS, Node, read_node
from jaxcells.interop.onnx.search import Found, recurrent_nodes
from jaxcells.interop.onnx.sizes import TRIALS, fixed_sizes
from jaxcells.interop.onnx.values import CUTTING, LAYOUT, Values, is_opaque, refuse_weight

# Given zeros as their first input, these give zeros whatever the others are.
_KEEP_ZEROS = (*LAYOUT, *CUTTING, "Expand", "Tile", "Cast", "CastLike")


def single_node(model: Any, found: Found) -> tuple[Node, dict[str, np.ndarray]]:
    """The node with its weights and constant initial states, `(directions, batch, hidden)`."""
    node, scope = read_node(found.proto), _Scope(model, found)
    weights = {role: name for role, name in node.inputs.items() if role in WEIGHTS}
    for role, name in weights.items():
        if name in scope.data or name in scope.sized:
            refuse_weight(node, role)
    constants = scope.evaluated(*weights.values()).weights(node)
    _, hidden = checked_sizes(node, constants)

    lengths = node.inputs.get("sequence_lens")
    if lengths and lengths not in scope.data | scope.sized:
        sizes = fixed_sizes(scope.inferred[x]) if (x := node.inputs["X"]) in scope.inferred else []
        steps = sizes[node.batch_first] if len(sizes) == 3 else 0
        check_full_lengths(scope.evaluated(lengths)[lengths].array, steps if steps > 0 else None)

    trials: list[dict[str, np.ndarray]] = [{} for _ in TRIALS]
    for role, name in node.inputs.items():
        if role not in STATES or name in scope.data:
            continue
        for states, trial in zip(trials, TRIALS, strict=True):
            if name in scope.sized and scope.is_zero(name):
                states[role] = np.zeros((node.directions, 1, hidden), constants["W"].dtype)
            else:
                array = scope.evaluated(name, trial=trial)[name].array
                states[role] = checked_state(node, role, array, hidden)
    check_same_states(*trials)
    return node, constants | trials[0]


class _Scope:
    """What a node can see: all that comes before it, in its own graph and in those around it."""

    def __init__(self, model: Any, found: Found) -> None:
        self._model, self._number = model, found.number
        self._tensors: dict[str, Any] = {}
        self._operators: list[Any] = []
        self._defined: set[str] = set()
        self._shadowed: set[str] = set()
        self.data: set[str] = set()  # what depends on the values of inputs, or on what is opaque
        self.sized: set[str] = set()  # what depends only on the shapes of those
        for depth, (graph, position) in enumerate(found.place):
            tensors = {tensor.name: tensor for tensor in graph.initializer}
            inputs = {info.name for info in graph.input}
            # An initialiser is a default for an input, which a Loop or a Scan always overrides.
            self.data |= inputs if depth else inputs - tensors.keys()
            self._tensors |= tensors
            operators = graph.node[:position]
            names = {*tensors, *inputs, *(name for proto in operators for name in proto.output)}
            self._shadowed |= names & self._defined
            self._defined |= names
            for proto in operators:
                self._add(proto)

    def _add(self, proto: Any) -> None:
        self._operators.append(proto)
        outputs = set(proto.output) - {""}
        # CastLike reads only the type of its second input.
        read = proto.input[:1] if proto.op_type == "CastLike" else proto.input
        has_data = not self.data.isdisjoint(read)
        if is_opaque(proto) or (has_data and proto.op_type not in ("Shape", "Size")):
            self.data |= outputs
        elif any(name in self.data or name in self.sized for name in proto.input):
            self.sized |= outputs

    def evaluated(self, *names: str, trial: tuple[int, int] = TRIALS[0]) -> Values:
        """Values that include `names`, none of which is data."""
        values, wanted, needed = Values(self._model, trial), set(names), []
        for proto in reversed(self._operators):
            if not wanted.isdisjoint(proto.output) and self.data.isdisjoint(proto.output):
                needed.append(proto)
                wanted |= set(proto.input) - {""}
        for name in sorted(wanted):
            if name in self._shadowed:
                raise ValueError(f"from_onnx: expected one tensor named {name!r}, got several.")
            if name in self.data:
                values.add_input(self._with_shape(name))
            elif name in self._tensors:
                values.add_initializer(self._tensors[name])
        for proto in reversed(needed):
            values.evaluate(proto)
        return values

    def is_zero(self, name: str) -> bool:
        """Whether a tensor is zero at any size. Its size need not be known."""
        for proto in reversed(self._operators):
            if name in self.sized and name in proto.output:
                if proto.op_type == "ConstantOfShape":
                    to_array = require("onnx", "onnx").numpy_helper.to_array
                    return not any(to_array(attribute.t).any() for attribute in proto.attribute)
                if proto.op_type not in _KEEP_ZEROS:
                    return False
                name = proto.input[0]
        return not self.evaluated(name)[name].array.any()

    @functools.cached_property
    def inferred(self) -> dict[str, Any]:
        """The types that ONNX's shape inference finds."""
        model = require("onnx", "onnx").shape_inference.infer_shapes(self._model, data_prop=True)
        graphs = [graph for graph, _ in recurrent_nodes(model)[self._number].place]
        return {info.name: info for g in graphs for info in (*g.value_info, *g.output, *g.input)}

    def _with_shape(self, name: str) -> Any:
        if name not in self.inferred or not self.inferred[name].type.tensor_type.HasField("shape"):
            raise ValueError(
                f"from_onnx: got an initial state that depends on the shape of {name!r}; expected "
                "the model to declare that shape, or ONNX to infer it."
            )
        return self.inferred[name]
