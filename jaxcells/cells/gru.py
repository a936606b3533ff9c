"""The GRU."""

import dataclasses

import jax.numpy as jnp
from jax import Array
from jax.nn import sigmoid

from jaxcells.cells.base import affine
from jaxcells.cells.gated import GatedCell
from jaxcells.core.types import Params


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class GRUCell(GatedCell):
    """The gated recurrent unit (Cho et al. 2014).

        r = σ(W_r x + b_ir + U_r h + b_hr)
        z = σ(W_z x + b_iz + U_z h + b_hz)
        n = tanh(W_n x + b_in + r (U_n h + b_hn))
        h′ = (1 − z) n + z h

    The state and the output are `h`. The params are `weight_ih (3H, I)`, `weight_hh (3H, H)`,
    `bias_ih (3H,)` and `bias_hh (3H,)`, in the gate order r, z, n. The shared options are as for
    `RNNCell`.

    Args:
        reset_after: True applies r after the product, as above and in PyTorch, Flax and Lux. False
            gives the paper's n = tanh(W_n x + b_in + U_n (r h) + b_hn), the default of ONNX.
    """

    reset_after: bool = True

    gates = 3

    def update(self, params: Params, state: Array, from_x: Array, from_h: Array) -> Array:
        """The new state of one sample."""
        if not self.reset_after:
            z, n = gates_reset_before(params, state, from_x, from_h)
        else:
            (r_x, z_x, n_x), (r_h, z_h, n_h) = jnp.split(from_x, 3), jnp.split(from_h, 3)
            z, n = sigmoid(z_x + z_h), jnp.tanh(n_x + sigmoid(r_x + r_h) * n_h)
        return (1 - z) * n + z * state


def gates_reset_before(
    params: Params, h: Array, from_x: Array, from_h: Array
) -> tuple[Array, Array]:
    """The update gate z and the candidate n of a GRU that resets `h` before the product."""
    split = 2 * len(h)
    r, z = jnp.split(sigmoid(from_x[:split] + from_h[:split]), 2)
    return z, jnp.tanh(from_x[split:] + affine(params, "hh", r * h, slice(split, None)))
