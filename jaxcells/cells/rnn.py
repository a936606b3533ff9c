"""The Elman RNN."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from jaxcells.cells.gated import GatedCell
from jaxcells.core.checks import check_callable
from jaxcells.core.types import Activation, Params


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class RNNCell(GatedCell):
    """The plain recurrent cell (Elman 1990).

        h′ = activation(W x + b_ih + U h + b_hh)

    The state and the output are `h`. The params are `weight_ih (H, I)`, `weight_hh (H, H)`,
    `bias_ih (H,)` and `bias_hh (H,)`. `recurrent_dropout` and `layer_norm` are those of
    `GatedCell`, and no other kind of cell has them.

    Args:
        input_size: I, the number of input features.
        hidden_size: H, the number of units.
        activation: The nonlinearity.
        use_bias: Whether there are biases.
        init_weight: An initialiser from `jax.nn.initializers` for `weight_ih`, applied gate by
            gate, or a tuple with one for each gate. Default: uniform on ±1/√H.
        init_recurrent_weight: The same for `weight_hh`.
        init_bias: The same for each of the two biases.
        train_state: Whether the initial state is a param, `hidden_state (H,)`.

    Example:
        >>> cell = jc.RNNCell(2, 4, use_bias=False)
        >>> params, h = jc.setup(jax.random.key(0), cell)
        >>> x = jnp.ones(2)
        >>> y, h = cell(params, h, x)  # from h = 0
        >>> np.allclose(y, np.tanh(params["weight_ih"] @ x), atol=1e-5)
        True
    """

    activation: Activation = jnp.tanh

    def __post_init__(self) -> None:
        super().__post_init__()
        check_callable(self, activation=self.activation)

    def update(self, params: Params, state: Array, from_x: Array, from_h: Array) -> Array:
        """The new state of one sample."""
        return self.activation(from_x + from_h)
