"""Long expressive memory."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.nn import sigmoid

from jaxcells.cells.base import RNNCellBase, affine
from jaxcells.core.cell import Cell
from jaxcells.core.checks import check_number
from jaxcells.core.serving import serialisable
from jaxcells.core.types import DType, Params


@serialisable
class LEMState(NamedTuple):
    """The output `h` and the auxiliary state `z` that drives it."""

    h: Array
    z: Array


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class LEMCell(RNNCellBase, Cell):
    """Long expressive memory (Rusch, Mishra, Erichson and Mahoney 2022), with learnt time steps.

        a = Δt σ(W_a x + b_ia + U_a h + b_ha)
        d = Δt σ(W_d x + b_id + U_d h + b_hd)
        z′ = (1 − d) z + d tanh(W_z x + b_iz + U_z h + b_hz)
        h′ = (1 − a) h + a tanh(W_n x + b_in + V z′ + b_ch)

    The state has the fields `h` and `z`, and the output is `h`. The params are `weight_ih (4H, I)`
    and `bias_ih (4H,)` in the gate order a, d, z, n; `weight_hh (3H, H)` and `bias_hh (3H,)` for
    the first three; and `weight_ch (H, H)`, which is V, and `bias_ch (H,)` for the last. Every
    initialiser therefore has four gates. `train_state` adds `hidden_state` and `initial_z`. The
    other shared options are as for `RNNCell`.

    Args:
        step_size: Δt, the longest step that a unit can take. Up to 1, a state that starts within
            ±1 stays there.

    Example:
        >>> cell = jc.LEMCell(2, 4, step_size=0.01)
        >>> params, state = jc.setup(jax.random.key(0), cell)
        >>> y, state = cell(params, state, jnp.full(2, 100.0))
        >>> print(abs(state.h) < 0.011)  # However large x is, h moves from 0 by at most Δt.
        [ True  True  True  True]
    """

    step_size: float = 1.0

    _state_type = LEMState
    _gates = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number(self, step_size=self.step_size)

    def step(self, params: Params, state: LEMState, x: Array) -> tuple[Array, LEMState]:
        """Return the output and the new state of one sample."""
        a_x, d_x, z_x, n_x = jnp.split(affine(params, "ih", x), 4)
        a_h, d_h, z_h = jnp.split(affine(params, "hh", state.h), 3)
        a = float(self.step_size) * sigmoid(a_x + a_h)
        d = float(self.step_size) * sigmoid(d_x + d_h)
        z = (1 - d) * state.z + d * jnp.tanh(z_x + z_h)
        h = (1 - a) * state.h + a * jnp.tanh(n_x + affine(params, "ch", z))
        return h, LEMState(h, z)

    def _draw(self, key: Array, dtype: DType) -> dict[str, Array]:
        params = super()._draw(key, dtype)
        for kind in ("weight", "bias") if self.use_bias else ("weight",):
            blocks = jnp.split(params[f"{kind}_hh"], [3 * self.hidden_size])
            params[f"{kind}_hh"], params[f"{kind}_ch"] = blocks
        return params
