"""The AntisymmetricRNN, plain and gated."""

import dataclasses

import jax.numpy as jnp
from jax import Array
from jax.nn import sigmoid

from jaxcells.cells.base import RNNCellBase, affine
from jaxcells.core.cell import Cell
from jaxcells.core.checks import check_number
from jaxcells.core.types import DType, Params


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class AntisymmetricRNNCell(RNNCellBase, Cell):
    """An Euler step of an ODE with an antisymmetric matrix (Chang, Chen, Haber and Chi 2019).

        M = U − Uᵀ − γ I
        z = σ(W_z x + b_iz + M h) if gated, else 1
        h′ = h + ε z tanh(W_n x + b_in + M h + b_hh)

    The state and the output are `h`. The params are `weight_ih (H, I)`, `weight_hh (H, H)`, which
    is U, `bias_ih (H,)` and `bias_hh (H,)`. The shared options are as for `RNNCell`.

    Args:
        gated: Whether there is z. Then `weight_ih` and `bias_ih` have 2H rows, in the order z, n,
            and `init_weight` and `init_bias` have two gates.
        step_size: ε.
        gamma: γ, the diffusion. Euler's method amplifies a pure rotation, and γ > 0 offsets that.

    Example:
        >>> cell = jc.AntisymmetricRNNCell(2, 4, step_size=0.1)
        >>> params, h = jc.setup(jax.random.key(0), cell)
        >>> jacobian = jc.state_jacobian(cell, params, h, jnp.ones(2))
        >>> rates = np.linalg.eigvals((jacobian - np.eye(4)) / 0.1)
        >>> np.allclose(rates.real, 0, atol=1e-4)  # The ODE rotates, and does not decay.
        True
    """

    gated: bool = False
    step_size: float = 1.0
    gamma: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number(self, step_size=self.step_size)
        check_number(self, zero=True, gamma=self.gamma)

    def step(self, params: Params, state: Array, x: Array) -> tuple[Array, Array]:
        """Return the output and the new state of one sample."""
        weight, size = params["weight_hh"], self.hidden_size
        from_x = affine(params, "ih", x)
        from_h = state @ (weight.T - weight) - float(self.gamma) * state
        z = sigmoid(from_x[:size] + from_h) if self.gated else 1
        n = jnp.tanh(from_x[-size:] + from_h + params.get("bias_hh", 0))
        h = state + float(self.step_size) * z * n
        return h, h

    @property
    def _gates(self) -> int:
        return 2 if self.gated else 1

    def _gate_counts(self) -> dict[str, int]:
        return super()._gate_counts() | {"init_recurrent_weight": 1}

    def _draw(self, key: Array, dtype: DType) -> dict[str, Array]:
        params = super()._draw(key, dtype)
        if self.use_bias:
            params["bias_hh"] = params["bias_hh"][-self.hidden_size :]
        return params
