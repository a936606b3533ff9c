"""The options of a PyTorch module, and the layer and the names of weights that they stand for."""

import dataclasses
from collections.abc import Iterator

import jax
import jax.numpy as jnp

from jaxcells.cells.gru import GRUCell
from jaxcells.cells.lstm import LSTMCell
from jaxcells.cells.rnn import RNNCell
from jaxcells.core.layer import Layer
from jaxcells.core.types import Activation, Shape
from jaxcells.layers.bidirectional import Bidirectional
from jaxcells.layers.chain import Chain
from jaxcells.layers.dropout import Dropout
from jaxcells.layers.recurrence import Recurrence

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
ACTIVATIONS: dict[str, Activation] = {"tanh": jnp.tanh, "relu": jax.nn.relu}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Layout:
    """The arguments of `nn.RNN`, `nn.GRU` or `nn.LSTM`, or of their cells if not `sequence`."""

    kind: str
    sequence: bool
    input_size: int
    hidden_size: int
    bias: bool
    nonlinearity: str | None = None
    proj_size: int = 0
    num_layers: int = 1
    bidirectional: bool = False
    dropout: float = 0.0

    @property
    def name(self) -> str:
        """That of the class in `torch.nn`."""
        return self.kind if self.sequence else f"{self.kind}Cell"

    def input_size_at(self, depth: int) -> int:
        """The number of features that layer number `depth` reads."""
        directions = 2 if self.bidirectional else 1
        return directions * (self.proj_size or self.hidden_size) if depth else self.input_size

    def layer(self) -> Layer:
        """The batch-first layer that computes the same."""
        if not self.sequence:
            return self._cell(0)
        layers: list[Layer] = []
        for depth in range(self.num_layers):
            if depth and self.dropout:
                layers.append(Dropout(self.dropout))
            layers.append((Bidirectional if self.bidirectional else Recurrence)(self._cell(depth)))
        return Chain(*layers) if len(layers) > 1 else layers[0]

    def weights(self) -> Iterator[tuple[str, tuple[str, ...], Shape]]:
        """Each weight's key in a `state_dict`, its path in the params of `layer`, and its shape."""
        sides = {"": ("forward",), "_reverse": ("backward",)} if self.bidirectional else {"": ()}
        for depth in range(self.num_layers):
            index = 2 * depth if self.dropout else depth
            outer = (f"layer_{index}",) if self.num_layers > 1 else ()
            for suffix, inner in sides.items():
                for name, shape in self._shapes(depth).items():
                    key = f"{name}_l{depth}{suffix}" if self.sequence else name
                    yield key, (*outer, *inner, name), shape

    def _shapes(self, depth: int) -> dict[str, Shape]:
        rows = GATES[self.kind] * self.hidden_size
        shapes: dict[str, Shape] = {
            "weight_ih": (rows, self.input_size_at(depth)),
            "weight_hh": (rows, self.proj_size or self.hidden_size),
        }
        if self.bias:
            shapes |= {"bias_ih": (rows,), "bias_hh": (rows,)}
        if self.proj_size:
            shapes["weight_hr"] = (self.proj_size, self.hidden_size)
        return shapes

    def _cell(self, depth: int) -> Layer:
        sizes = self.input_size_at(depth), self.hidden_size
        if self.nonlinearity:
            return RNNCell(*sizes, use_bias=self.bias, activation=ACTIVATIONS[self.nonlinearity])
        if self.kind == "GRU":
            return GRUCell(*sizes, use_bias=self.bias)
        return LSTMCell(*sizes, use_bias=self.bias, proj_size=self.proj_size or None)
