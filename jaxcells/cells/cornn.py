"""The coupled oscillatory RNN."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells.cells.base import RNNCellBase, affine
from jaxcells.core.cell import Cell
from jaxcells.core.checks import check_number
from jaxcells.core.serving import serialisable
from jaxcells.core.types import DType, Params


@serialisable
class CoRNNState(NamedTuple):
    """The positions `h` and the velocities `z` of the oscillators."""

    h: Array
    z: Array


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class CoRNNCell(RNNCellBase, Cell):
    """Coupled, damped and driven oscillators (Rusch and Mishra 2021), with explicit damping.

        z′ = z + Δt (tanh(W x + b_ih + U h + b_hh + V z + b_ch) − γ h − ε z)
        h′ = h + Δt z′

    The state has the fields `h` and `z`, and the output is `h`. The params are `weight_ih (H, I)`,
    `weight_hh (H, H)`, `weight_ch (H, H)`, which is V, and `bias_ih`, `bias_hh` and `bias_ch`, each
    `(H,)`. `init_recurrent_weight` draws two blocks, U and V. `train_state` adds `hidden_state` and
    `initial_z`. The other shared options are as for `RNNCell`.

    Args:
        step_size: Δt.
        gamma: γ, the square of an oscillator's natural frequency.
        epsilon: ε, the damping.

    Example:
        >>> cell = jc.CoRNNCell(2, 4, step_size=np.pi / 100, epsilon=0.0)
        >>> params, state = jc.setup(jax.random.key(0), cell)
        >>> undriven = jax.tree.map(jnp.zeros_like, params)
        >>> state = state._replace(h=jnp.ones(4))
        >>> _, state = jc.Recurrence(cell)(undriven, state, jnp.zeros((100, 2)))
        >>> print(state.h)  # half a period later
        [-1. -1. -1. -1.]
    """

    step_size: float = 0.1
    gamma: float = 1.0
    epsilon: float = 1.0

    _state_type = CoRNNState

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number(self, step_size=self.step_size)
        check_number(self, zero=True, gamma=self.gamma, epsilon=self.epsilon)

    def step(self, params: Params, state: CoRNNState, x: Array) -> tuple[Array, CoRNNState]:
        """Return the output and the new state of one sample."""
        h, z = state
        force = jnp.tanh(
            affine(params, "ih", x) + affine(params, "hh", h) + affine(params, "ch", z)
        )
        z = z + float(self.step_size) * (force - float(self.gamma) * h - float(self.epsilon) * z)
        h = h + float(self.step_size) * z
        return h, CoRNNState(h, z)

    def _gate_counts(self) -> dict[str, int]:
        return super()._gate_counts() | {"init_recurrent_weight": 2}

    def _draw(self, key: Array, dtype: DType) -> dict[str, Array]:
        keys = jax.random.split(key)
        params = super()._draw(keys[0], dtype)
        params["weight_hh"], params["weight_ch"] = jnp.split(params["weight_hh"], 2)
        if self.use_bias:
            params["bias_ch"] = self._block(keys[1], dtype, "init_bias")
        return params
