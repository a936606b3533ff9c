"""The minimal gated unit."""

import dataclasses

import jax.numpy as jnp
from jax import Array
from jax.nn import sigmoid

from jaxcells.cells.base import RNNCellBase, affine
from jaxcells.core.cell import Cell
from jaxcells.core.types import Params


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class MGUCell(RNNCellBase, Cell):
    """The minimal gated unit (Zhou, Wu, Zhang and Zhou 2016): a GRU with one gate.

        f = σ(W_f x + b_if + U_f h + b_hf)
        n = tanh(W_n x + b_in + U_n (f h) + b_hn)
        h′ = (1 − f) h + f n

    The state and the output are `h`. The params are `weight_ih (2H, I)`, `weight_hh (2H, H)`,
    `bias_ih (2H,)` and `bias_hh (2H,)`, in the gate order f, n. The options are the shared ones of
    `RNNCell`. Flax's `MGUCell` is a different cell: it applies f after the product, and keeps f h.

    Example:
        >>> def count(cell):
        ...     params, _ = jc.setup(jax.random.key(0), cell)
        ...     return sum(param.size for param in params.values())
        >>> count(jc.MGUCell(2, 4)), count(jc.GRUCell(2, 4))
        (64, 96)
    """

    _gates = 2

    def step(self, params: Params, state: Array, x: Array) -> tuple[Array, Array]:
        """Return the output and the new state of one sample."""
        f_x, n_x = jnp.split(affine(params, "ih", x), 2)
        f = sigmoid(f_x + affine(params, "hh", state, slice(self.hidden_size)))
        n = jnp.tanh(n_x + affine(params, "hh", f * state, slice(self.hidden_size, None)))
        h = (1 - f) * state + f * n
        return h, h
