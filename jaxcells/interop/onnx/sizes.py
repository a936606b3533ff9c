"""The sizes that a model declares, and those at which we try the axes that it leaves free."""

import copy
from typing import Any

from jaxcells.interop.onnx.node import is_recurrent

# For each trial, the size of an input's first free axis, and the step to that of its next.
TRIALS = ((5, 2), (3, 1))


def fixed_sizes(info: Any) -> list[int]:
    """The declared size of each axis, which is 0 or less where it is free."""
    return [axis.dim_value for axis in info.type.tensor_type.shape.dim]


def narrowed_input(graph: Any) -> Any:
    """The type of the input sequence, fixed where that of the output is; None if that adds nothing.

    With `dynamo=True`, PyTorch may declare the time axis of the input free, and yet write the
    example's length into a Reshape and into the type of the output. The model is then valid at
    that length alone, so that is where to check it.
    """
    origins: dict[str, str] = {}  # the input or the node's output that a tensor is made from
    nodes = [proto for proto in graph.node if is_recurrent(proto)]
    for proto in graph.node:
        if proto.input and not is_recurrent(proto):
            origins |= dict.fromkeys(proto.output, origins.get(proto.input[0], proto.input[0]))
    sequences = [origins.get(name, name) for name in nodes[0].input[:1]]
    xs = [info for info in graph.input if info.name in sequences]
    ys = [info for info in graph.output if origins.get(info.name) in nodes[-1].output[:1]]
    if not xs or not ys or not len(fixed_sizes(xs[0])) == len(fixed_sizes(ys[0])) == 3:
        return None
    narrowed = copy.deepcopy(xs[0])
    for axis, size in zip(
        narrowed.type.tensor_type.shape.dim, fixed_sizes(ys[0])[:2], strict=False
    ):
        if axis.dim_value <= 0 < size:
            axis.dim_value = size
    return None if narrowed == xs[0] else narrowed
