"""Where each of Flax's cells keeps its weights."""

from typing import NamedTuple

from flax import linen, nnx

from jaxcells.cells.conv import ConvLSTMCell
from jaxcells.cells.gru import GRUCell
from jaxcells.cells.lstm import LSTMCell
from jaxcells.cells.rnn import RNNCell


class Layout(NamedTuple):
    """The dense maps or convolutions of a Flax cell, by name and in our gate order."""

    cell: type[RNNCell | GRUCell | LSTMCell | ConvLSTMCell]
    from_x: tuple[str, ...]
    from_h: tuple[str, ...]
    biased: tuple[str, ...]  # the maps that have a bias
    gates: int = 1  # how many gates each map holds


_LSTM_H = ("hi", "hf", "hg", "ho")
_LINEN_LSTM = Layout(LSTMCell, ("ii", "if", "ig", "io"), _LSTM_H, _LSTM_H)

LAYOUTS: dict[type, Layout] = {
    linen.SimpleCell: Layout(RNNCell, ("i",), ("h",), ("i",)),
    linen.LSTMCell: _LINEN_LSTM,
    linen.OptimizedLSTMCell: _LINEN_LSTM,
    linen.GRUCell: Layout(
        GRUCell, ("ir", "iz", "in"), ("hr", "hz", "hn"), ("ir", "iz", "in", "hn")
    ),
    linen.ConvLSTMCell: Layout(ConvLSTMCell, ("ih",), ("hh",), ("ih", "hh"), gates=4),
    nnx.SimpleCell: Layout(RNNCell, ("dense_i",), ("dense_h",), ("dense_i",)),
    nnx.LSTMCell: Layout(LSTMCell, ("ii", "if_", "ig", "io"), _LSTM_H, _LSTM_H),
    nnx.OptimizedLSTMCell: Layout(LSTMCell, ("dense_i",), ("dense_h",), ("dense_h",), gates=4),
    nnx.GRUCell: Layout(GRUCell, ("dense_i",), ("dense_h",), ("dense_i",), gates=3),
}
