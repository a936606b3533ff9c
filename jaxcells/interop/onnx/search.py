"""Finding the recurrent nodes of a model, those in subgraphs included, and choosing one."""

import numbers
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

from jaxcells.interop.onnx.node import is_recurrent

# From the main graph inwards: each graph, and the position in it of the node or of what holds it.
Place: TypeAlias = tuple[tuple[Any, int], ...]


class Found(NamedTuple):
    """A recurrent node, with its number among those of the model."""

    number: int
    proto: Any
    place: Place

    def __str__(self) -> str:
        holders = [graph.node[position].op_type for graph, position in self.place[:-1]]
        kind = " in ".join([self.proto.op_type, *reversed(holders)])
        return f"{self.number}: {self.proto.name!r} ({kind})"


def operators(graph: Any, outer: Place = ()) -> Iterator[tuple[Any, Place]]:
    """Every operator in the order of the file, each followed by those of its subgraphs."""
    for position, proto in enumerate(graph.node):
        place = (*outer, (graph, position))
        yield proto, place
        for inner in subgraphs(proto):
            yield from operators(inner, place)


def subgraphs(proto: Any) -> list[Any]:
    """The branches of an If, or the body of a Loop or a Scan."""
    return [g for a in proto.attribute for g in ([a.g] if a.HasField("g") else a.graphs)]


def recurrent_nodes(model: Any) -> list[Found]:
    """The RNN, GRU and LSTM nodes. A model that has none is refused."""
    everything = list(operators(model.graph))
    found = [(proto, place) for proto, place in everything if is_recurrent(proto)]
    if not found:
        kinds = ", ".join(sorted({proto.op_type for proto, _ in everything})) or "none"
        raise ValueError(
            f"from_onnx: expected an RNN, GRU or LSTM node, got 0. The graph's operators are: "
            f"{kinds}. A recurrence that an exporter wrote out gate by gate is not recognised; "
            "PyTorch's does so for cells, and with dynamo=True for nn.RNN. from_torch takes those."
        )
    return [Found(number, *pair) for number, pair in enumerate(found)]


def chosen(found: list[Found], node: Any) -> Found:
    """The one that `node` names or numbers."""
    if isinstance(node, str):
        named = [one for one in found if one.proto.name == node]
        if len(named) != 1:
            raise ValueError(
                f"from_onnx: expected one recurrent node named {node!r}, got {len(named)}."
            )
        return named[0]
    if isinstance(node, bool) or not isinstance(node, numbers.Integral):
        raise TypeError(f"from_onnx: expected node to be a name or an index, got {node!r}.")
    if not -len(found) <= int(node) < len(found):
        raise ValueError(f"from_onnx: expected node from 0 to {len(found) - 1}, got {node}.")
    return found[int(node)]
