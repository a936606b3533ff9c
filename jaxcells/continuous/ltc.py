"""The liquid time-constant network."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array
from jax.nn import sigmoid

from jaxcells.cells.base import RNNCellBase
from jaxcells.continuous.field import Field
from jaxcells.core.placement import real_dtype, widened
from jaxcells.core.types import DType, Params


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class LTC(RNNCellBase, Field):
    """The liquid time-constant network (Hasani et al. 2021), with every synapse present.

    Unit i has a synapse from each source u_j, which is a feature of x or a unit of h:

        s_ij = w_ij σ(κ_ij (u_j − μ_ij))
        C_i dh_i/dt = g_i (b_i − h_i) + Σ_j s_ij (E_ij − h_i)

    A unit therefore never leaves the range of its b and its E, whatever the input, and its time
    constant, C / (g + Σ s), depends on the input. That shrinks as synapses are added, so a wide
    network is stiff.

    The state is `h`. The params are `log_capacitance` (C), `log_leak` (g) and `bias` (b), each
    `(H,)`; and `log_weight_ih` (w), `slope_ih` (κ), `midpoint_ih` (μ) and `reversal_ih` (E), each
    `(H, I)`, with their like ending in `_hh`, each `(H, H)`. C, g and w are stored as logarithms,
    so they stay positive in training.

    They start uniform on the authors' ranges: C on 0.4 to 0.6, g and w on 0.001 to 1, b on ±0.2, κ
    on 3 to 8 and μ on 0.3 to 0.8; E is ±1. `init_weight` and `init_recurrent_weight` draw the
    *logarithms* of w. The other shared options are as for `RNNCell`.

    Example:
        >>> field = jc.LTC(2, 4)
        >>> params, _ = jc.setup(jax.random.key(0), field)
        >>> h = jnp.array([1.0, 1.0, -1.0, -1.0])  # at the edges of the range of E
        >>> rate = field.derivative(params, h, jnp.full(2, 1e6))
        >>> print(np.sign(rate))  # It points inwards, whatever the input.
        [-1. -1.  1.  1.]
    """

    def derivative(self, params: Params, state: Array, x: Array) -> Array:
        """The rate of change of the state."""
        current = jnp.exp(params["log_leak"]) * (params.get("bias", 0) - state)
        for side, sources in (("ih", x), ("hh", state)):
            opened = sigmoid(params[f"slope_{side}"] * (sources[None] - params[f"midpoint_{side}"]))
            conductance = jnp.exp(params[f"log_weight_{side}"]) * opened
            current += (conductance * (params[f"reversal_{side}"] - state[:, None])).sum(1)
        return current * jnp.exp(-params["log_capacitance"])

    def _draw(self, key: Array, dtype: DType) -> dict[str, Array]:
        keys, wide = iter(jax.random.split(key, 14)), real_dtype(widened(dtype))

        def between(low: float, high: float, *columns: int) -> Array:
            return jax.random.uniform(next(keys), (self.hidden_size, *columns), wide, low, high)

        def unless_given(option: str, default: Array) -> Array:
            if getattr(self, option) is None:
                return default
            return self._block(next(keys), dtype, option, *default.shape[1:])

        params = {
            "log_capacitance": jnp.log(between(0.4, 0.6)),
            "log_leak": jnp.log(between(0.001, 1)),
        }
        for side, option, sources in (
            ("ih", "init_weight", self.input_size),
            ("hh", "init_recurrent_weight", self.hidden_size),
        ):
            params[f"log_weight_{side}"] = unless_given(option, jnp.log(between(0.001, 1, sources)))
            params[f"slope_{side}"] = between(3, 8, sources)
            params[f"midpoint_{side}"] = between(0.3, 0.8, sources)
            params[f"reversal_{side}"] = jnp.where(between(-1, 1, sources) < 0, -1, 1)
        if self.use_bias:
            params["bias"] = unless_given("init_bias", between(-0.2, 0.2))
        return {name: value.astype(dtype) for name, value in params.items()}
