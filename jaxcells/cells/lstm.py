"""The LSTM."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells.cells.activations import WithActivations
from jaxcells.cells.gated import GatedCell
from jaxcells.cells.normalisation import normalised
from jaxcells.core.checks import check_count
from jaxcells.core.initializers import draw
from jaxcells.core.serving import serialisable
from jaxcells.core.types import DType, Params, Shape


@serialisable
class LSTMState(NamedTuple):
    """The output `h` and the memory `c` of an LSTM.

    Example:
        >>> cell = jc.LSTMCell(2, 4, use_bias=False)
        >>> params, _ = jc.setup(jax.random.key(0), cell)
        >>> state = jc.LSTMState(h=jnp.zeros(4), c=jnp.ones(4))
        >>> y, state = cell(params, state, jnp.zeros(2))
        >>> print(state.c)  # The forget gate is σ(0).
        [0.5 0.5 0.5 0.5]
    """

    h: Array
    c: Array


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class LSTMCell(WithActivations, GatedCell):
    """Long short-term memory (Hochreiter and Schmidhuber 1997).

        i, f, g, o = W x + b_ih + U h + b_hh
        c′ = σ(f + p_f c) c + σ(i + p_i c) tanh(g)
        h′ = R (σ(o + p_o c′) tanh(c′))

    By default there are no peepholes p and no projection R.

    The state is `LSTMState(h, c)` and the output is `h`. The params are `weight_ih (4H, I)`,
    `weight_hh (4H, H)`, `bias_ih (4H,)` and `bias_hh (4H,)`, in the gate order i, f, g, o.
    `train_state` adds `hidden_state` and `memory`. `layer_norm` also normalises c′ ahead of its
    tanh, with the gain `scale_c (H,)`. The other options are as for `RNNCell` and `GatedCell`.

    Args:
        peephole: Whether there is p, as `weight_ph (3H,)` in the order i, f, o (Gers and
            Schmidhuber 2000).
        proj_size: P, to have R, as `weight_hr (P, H)` (Sak, Senior and Beaufays 2014). Then `h`
            has P units and `weight_hh` P columns.
        activation: The function in place of tanh, in both places.
        gate_activation: The function in place of σ; Keras calls it `recurrent_activation`.

    Example:
        >>> cell = jc.LSTMCell(2, 4, proj_size=2)
        >>> params, state = jc.setup(jax.random.key(0), cell)
        >>> y, state = cell(params, state, jnp.ones((3, 2)))  # a batch of 3
        >>> y.shape, state.h.shape, state.c.shape
        ((3, 2), (3, 2), (3, 4))
    """

    peephole: bool = False
    proj_size: int | None = None

    gates = 4
    state_type = LSTMState

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.proj_size is not None:
            check_count(self, proj_size=self.proj_size)

    def update(self, params: Params, state: LSTMState, from_x: Array, from_h: Array) -> LSTMState:
        """The new state of one sample."""
        peepholes = params["weight_ph"] if self.peephole else None
        scale = params["scale_c"] if self.layer_norm else None
        h, c = lstm_update(self, state.c, from_x + from_h, peepholes, scale)
        return state._replace(h=h @ params["weight_hr"].T if self.proj_size else h, c=c)

    def _state_shapes(self) -> dict[str, Shape]:
        return super()._state_shapes() | {"h": (self.proj_size or self.hidden_size,)}

    def _draw(self, key: Array, dtype: DType) -> dict[str, Array]:
        keys, size = jax.random.split(key, 3), self.hidden_size
        params = super()._draw(keys[0], dtype)
        if self.peephole:
            params["weight_ph"] = draw(keys[1], None, (3 * size,), dtype, size)
        if self.proj_size:
            params["weight_hr"] = draw(keys[2], None, (self.proj_size, size), dtype, size)
        if self.layer_norm:
            params["scale_c"] = jnp.ones(size, dtype)
        return params


def lstm_update(
    cell: WithActivations,
    c: Array,
    drive: Array,
    peepholes: Array | None = None,
    scale: Array | None = None,
) -> LSTMState:
    """The new state, from the memory and the gates i, f, g, o along the last axis of `drive`."""
    activation, gate = cell.activation, cell.gate_activation
    i, f, g, o = jnp.split(drive, 4, -1)
    if peepholes is not None:
        p_i, p_f, p_o = jnp.split(peepholes, 3)
        i, f = i + p_i * c, f + p_f * c
    c = gate(f) * c + gate(i) * activation(g)
    shown = c if scale is None else normalised(c, scale)
    return LSTMState(gate(o if peepholes is None else o + p_o * c) * activation(shown), c)
