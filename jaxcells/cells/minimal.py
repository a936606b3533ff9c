"""minGRU and minLSTM, whose gates read the input alone."""

import dataclasses

import jax.numpy as jnp
from jax import Array
from jax.nn import log_sigmoid, sigmoid

from jaxcells.cells.base import affine
from jaxcells.cells.linear import LinearCell
from jaxcells.core.types import Params


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class MinGRUCell(LinearCell):
    """The minimal GRU (Feng, Tung, Ahmed, Bengio and Hajimirsadeghi 2024).

        z, n = W x + b_ih
        h′ = (1 − σ(z)) h + σ(z) g(n)

    The state and the output are `h`. The params are `weight_ih (2H, I)` and `bias_ih (2H,)`, in
    the gate order z, n. There is no recurrent weight, so `init_recurrent_weight` is refused. The
    other shared options are as for `RNNCell`.

    The authors' code always applies the positive g, so `positive=True` gives their model. It also
    applies g to a trained initial state, which `train_state` takes as it is, and ends with a
    linear layer, which here is a `Dense` after the cell.

    Args:
        positive: False gives g(n) = n. True gives the positive candidate of the paper's log-space
            form: g(n) = n + ½ for n ≥ 0, and σ(n) below, whose slope jumps at 0.

    Example:
        >>> cell, xs = jc.MinGRUCell(2, 4), jnp.ones((5, 2))
        >>> params, h = jc.setup(jax.random.key(0), cell)
        >>> in_turn, _ = jc.Recurrence(cell)(params, h, xs)
        >>> at_once, _ = jc.Recurrence(cell, parallel=True)(params, h, xs)
        >>> np.allclose(at_once, in_turn, atol=1e-5)
        True
    """

    positive: bool = False

    gates = 2

    def coefficients(self, params: Params, x: Array) -> tuple[Array, Array]:
        """a and b of one sample."""
        z, n = jnp.split(affine(params, "ih", x), 2)
        return _blend(z, n, self.positive)


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class MinLSTMCell(LinearCell):
    """The minimal LSTM (Feng, Tung, Ahmed, Bengio and Hajimirsadeghi 2024).

        i, f, n = W x + b_ih
        h′ = (σ(f) h + σ(i) g(n)) / (σ(f) + σ(i))

    The ratio is taken through logarithms, so it holds where both gates underflow to 0.

    The state and the output are `h`. The params are `weight_ih (3H, I)` and `bias_ih (3H,)`, in
    the gate order i, f, n. The shared options are as for `MinGRUCell`.

    The authors' code differs as for `MinGRUCell`, so `positive=True` gives their model. It can
    also leave out the division, which no option does, and raise the first bias of f, which
    `init_bias` can do.

    Args:
        positive: Chooses g, as for `MinGRUCell`.

    Example:
        >>> cell, x = jc.MinLSTMCell(2, 4), jnp.ones(2)
        >>> params, h = jc.setup(jax.random.key(0), cell)
        >>> _, h = jc.Recurrence(cell)(params, h, jnp.tile(x, (100, 1)))
        >>> i, f, n = np.split(params["weight_ih"] @ x + params["bias_ih"], 3)
        >>> np.allclose(h, n, atol=1e-4)  # The gates sum to 1, so h settles at the candidate.
        True
    """

    positive: bool = False

    gates = 3

    def coefficients(self, params: Params, x: Array) -> tuple[Array, Array]:
        """a and b of one sample."""
        i, f, n = jnp.split(affine(params, "ih", x), 3)
        return _blend(log_sigmoid(i) - log_sigmoid(f), n, self.positive)


def _blend(z: Array, n: Array, positive: bool) -> tuple[Array, Array]:
    """The coefficients of h′ = (1 − σ(z)) h + σ(z) g(n)."""
    candidate = jnp.where(n >= 0, n + 0.5, sigmoid(n)) if positive else n
    return sigmoid(-z), sigmoid(z) * candidate
