"""The independently recurrent network."""

import dataclasses

import jax
from jax import Array

from jaxcells.cells.base import RNNCellBase, affine
from jaxcells.core.cell import Cell
from jaxcells.core.checks import check_callable
from jaxcells.core.types import Activation, DType, Params


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class IndRNNCell(RNNCellBase, Cell):
    """The IndRNN (Li, Li, Cook, Zhu and Gao 2018), in which a unit feeds back to itself alone.

        h′ = activation(W x + b_ih + u h + b_hh)

    The state and the output are `h`. The params are `weight_ih (H, I)`, `weight_hh (H,)`, which is
    u, `bias_ih (H,)` and `bias_hh (H,)`. The shared options are as for `RNNCell`, except that
    `init_recurrent_weight` draws a vector. A long memory needs u near 1, which
    `jax.nn.initializers.uniform(1.0)` gives to some of the units.

    Args:
        activation: The nonlinearity. The default is the paper's ReLU, which has a kink and no
            bound: a unit with u > 1 can grow exponentially.

    Example:
        >>> cell = jc.IndRNNCell(2, 4, use_bias=False)
        >>> params, _ = jc.setup(jax.random.key(0), cell)
        >>> params["weight_hh"] = jnp.array([0.0, 0.5, 1.0, 2.0])
        >>> _, h = jc.Recurrence(cell)(params, jnp.ones(4), jnp.zeros((3, 2)))
        >>> print(h)  # u³, after 3 steps without input
        [0.    0.125 1.    8.   ]
    """

    activation: Activation = jax.nn.relu

    def __post_init__(self) -> None:
        super().__post_init__()
        check_callable(self, activation=self.activation)

    def step(self, params: Params, state: Array, x: Array) -> tuple[Array, Array]:
        """Return the output and the new state of one sample."""
        from_h = params["weight_hh"] * state + params.get("bias_hh", 0)
        h = self.activation(affine(params, "ih", x) + from_h)
        return h, h

    def _draw(self, key: Array, dtype: DType) -> dict[str, Array]:
        keys = jax.random.split(key, 4)
        params = {
            "weight_ih": self._block(keys[0], dtype, "init_weight", self.input_size),
            "weight_hh": self._block(keys[1], dtype, "init_recurrent_weight"),
        }
        if self.use_bias:
            params["bias_ih"] = self._block(keys[2], dtype, "init_bias")
            params["bias_hh"] = self._block(keys[3], dtype, "init_bias")
        return params
