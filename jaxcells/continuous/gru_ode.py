"""The GRU in continuous time."""

import dataclasses

from jax import Array

from jaxcells.cells.base import RNNCellBase, affine
from jaxcells.cells.gru import gates_reset_before
from jaxcells.continuous.field import Field
from jaxcells.core.types import Params


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class GRUODE(RNNCellBase, Field):
    """GRU-ODE (De Brouwer, Simm, Arany and Moreau 2019).

        r = σ(W_r x + b_ir + U_r h + b_hr)
        z = σ(W_z x + b_iz + U_z h + b_hz)
        n = tanh(W_n x + b_in + U_n (r h) + b_hn)
        dh/dt = (1 − z) (n − h)

    The state is `h`. If it starts within ±1 it stays there, and no unit then moves faster than 2
    per unit of time. The params and the shared options are those of `GRUCell`, and one Euler step
    of size 1 is that cell with `reset_after=False`. The bounds rest on σ and tanh, so it takes no
    other activations.

    Example:
        >>> field, x = jc.GRUODE(2, 4), jnp.ones(2)
        >>> params, h = jc.setup(jax.random.key(0), field)
        >>> stepped, _ = jc.GRUCell(2, 4, reset_after=False)(params, h, x)
        >>> np.allclose(h + field.derivative(params, h, x), stepped, atol=1e-5)
        True
    """

    def derivative(self, params: Params, state: Array, x: Array) -> Array:
        """The rate of change of the state."""
        from_h = affine(params, "hh", state, slice(2 * self.hidden_size))
        z, n = gates_reset_before(params, state, affine(params, "ih", x), from_h)
        return (1 - z) * (n - state)

    @property
    def _gates(self) -> int:
        return 3
