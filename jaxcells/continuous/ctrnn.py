"""The continuous-time RNN."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcells._jax.values import is_traced
from jaxcells.cells.activations import is_elementwise
from jaxcells.cells.base import RNNCellBase, affine
from jaxcells.continuous.field import Field
from jaxcells.core.checks import check_callable, checked_array
from jaxcells.core.placement import is_complex, real_dtype
from jaxcells.core.static import frozen_tree
from jaxcells.core.types import Activation, DType, Params
from jaxcells.linalg.structured import UnitJacobian


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class CTRNN(RNNCellBase, Field):
    """The continuous-time RNN (Funahashi and Nakamura 1993; Beer 1995).

        τ dh/dt = −h + U φ(h + θ) + W x

    The state is `h`. The params are `weight_ih (H, I)`, `weight_hh (H, H)`, `bias (H,)`, which is
    θ, and `log_tau (H,)`, so that τ stays positive. The shared options are as for `RNNCell`. For
    the form with the activation outside the sum, use `Relaxation(RNNCell(…))`.

    Args:
        activation: φ. Beer's is `jax.nn.sigmoid`.
        tau: The time constants: a scalar, or one for each unit.
        train_tau: Whether they are trained, from that start. If not, there is no `log_tau`.

    Example:
        >>> field = jc.CTRNN(2, 4, tau=(0.1, 0.5, 1.0, 2.0))
        >>> params, _ = jc.setup(jax.random.key(0), field)
        >>> params["weight_hh"] = jnp.zeros((4, 4))
        >>> print(field.derivative(params, jnp.ones(4), jnp.zeros(2)))  # Alone, a unit leaks.
        [-10.   -2.   -1.   -0.5]
    """

    activation: Activation = jnp.tanh
    tau: Any = 1.0
    train_tau: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_callable(self, activation=self.activation)
        if self.tau is None or is_traced(self.tau):
            raise TypeError(f"CTRNN: expected tau to be concrete numbers, got {self.tau!r}.")
        tau = checked_array(self, "tau", self.tau, "iuf", (), (self.hidden_size,))
        if not (np.isfinite(tau := np.asarray(tau, np.float64)) & (tau > 0)).all():
            raise ValueError(f"CTRNN: expected tau to be positive and finite, got {tau}.")
        object.__setattr__(self, "tau", frozen_tree(tau))

    def derivative(self, params: Params, state: Array, x: Array) -> Array:
        """The rate of change of the state."""
        drive = affine(params, "hh", self._firing(params, state)) + affine(params, "ih", x)
        return (drive - state) * self._rates(params, state)

    def _jacobian(self, params: Params, state: Array, x: Array) -> UnitJacobian | None:
        overridden = type(self).derivative is not CTRNN.derivative
        if overridden or is_complex(x) or not is_elementwise(self.activation):
            return None
        slope = jax.jvp(lambda h: self._firing(params, h), (state,), (jnp.ones_like(state),))[1]
        of_drive = UnitJacobian((params["weight_hh"] * slope[None],), ((jnp.zeros_like(state),),))
        return of_drive.relaxed([self._rates(params, state)])

    def _firing(self, params: Params, h: Array) -> Array:
        return self.activation(h + params.get("bias", 0))

    def _rates(self, params: Params, h: Array) -> Array:
        if self.train_tau:
            return jnp.exp(-params["log_tau"])
        return jnp.asarray(1 / np.broadcast_to(self.tau, h.shape), h.dtype)

    def _draw(self, key: Array, dtype: DType) -> dict[str, Array]:
        params = super()._draw(key, dtype)
        if self.use_bias:
            params["bias"] = params.pop("bias_hh")
            del params["bias_ih"]
        if self.train_tau:
            logs = np.log(np.broadcast_to(self.tau, self.hidden_size))
            params["log_tau"] = jnp.asarray(logs, real_dtype(dtype))
        return params
