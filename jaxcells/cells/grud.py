"""GRU-D, for series with missing values."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.nn import relu

from jaxcells._jax.values import is_traced
from jaxcells.cells.base import RNNCellBase, affine
from jaxcells.cells.gru import gates_reset_before
from jaxcells.cells.timed import TimedCell
from jaxcells.core.checks import checked_array
from jaxcells.core.initializers import draw
from jaxcells.core.placement import select
from jaxcells.core.serving import serialisable
from jaxcells.core.static import frozen_tree
from jaxcells.core.types import DType, Params, Shape


@serialisable
class GRUDState(NamedTuple):
    """The output `h`, and for each feature its last observation, less the mean, and its age."""

    h: Array
    deviation: Array
    age: Array


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class GRUDCell(RNNCellBase, TimedCell):
    """A GRU with trained decays (Che et al. 2018). NaN in `x` marks a missing feature.

    With m = 1 where a feature is observed and 0 where it is NaN, x̄ its mean, x_last its latest
    observation (x̄ before the first), and δ the time since then:

        δ = age + dt
        γ_x = exp(−max(0, w_dx δ + b_dx))
        γ_h = exp(−max(0, W_dh δ + b_dh))
        x̂ = m x + (1 − m) (γ_x x_last + (1 − γ_x) x̄)
        ĥ = γ_h h
        r = σ(W_r x̂ + b_ir + V_r m + U_r ĥ + b_hr)
        z = σ(W_z x̂ + b_iz + V_z m + U_z ĥ + b_hz)
        n = tanh(W_n x̂ + b_in + V_n m + U_n (r ĥ) + b_hn)
        h′ = (1 − z) ĥ + z n
        age′ = (1 − m) δ

    As in the paper, z weighs the candidate; in `GRUCell` it weighs the old state. The decays start
    out suited to gaps of about 1, so choose the unit of time accordingly.

    The authors' Keras code differs from these equations:

    - It feeds 1 − m, lets z weigh the old state, and orders the gates z, r, n. Those are the same
      model with other params: reorder the gates, add each row's sum of V to `bias_ih`, negate V,
      and then negate the rows of z in every weight and bias.
    - Its last blend takes the undecayed h in place of ĥ, so that γ_h acts only through the gates
      and the candidate. Its default activations are Keras's hard sigmoid for σ, and the sigmoid
      for tanh. No option gives these.
    - Its δ is 0 at the first step. So is ours given `times` and no `t0`; with neither, `dt` is 1
      there too. `times=np.arange(T)` gives the authors' δ on a regular grid.
    - It has x̄ = 0, our default, and its decay params start at 0.

    The state has the fields `h (H,)`, `deviation (I,)`, which is x_last − x̄, and `age (I,)`. The
    output is `h`. The params are those of `GRUCell`; `weight_mh (3H, I)`, which is V and is drawn
    by `init_weight`; `weight_dx (I,)` and `bias_dx (I,)`; and `weight_dh (H, I)` and
    `bias_dh (H,)`. No initialiser option applies to the decays, and `train_state` trains only `h`.
    The other shared options are as for `RNNCell`.

    Args:
        mean: x̄, a scalar or one value for each feature, such as `np.nanmean` of the training set.
            The default suits standardised data.

    Example:
        >>> model = jc.Recurrence(jc.GRUDCell(2, 4))
        >>> params, state = jc.setup(jax.random.key(0), model)
        >>> xs = jnp.array([[1.0, 2.0], [3.0, np.nan], [np.nan, np.nan]])
        >>> ys, state = model(params, state, xs, times=jnp.array([0.0, 1.5, 4.0]))
        >>> print(state.deviation, state.age)  # each feature's last value, and the time since
        [3. 2.] [2.5 4. ]
    """

    mean: Any = 0.0

    _state_type = GRUDState
    _gates = 3

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.mean is None or is_traced(self.mean):
            raise TypeError(f"GRUDCell: expected mean to be concrete numbers, got {self.mean!r}.")
        mean = checked_array(self, "mean", self.mean, "iuf", (), (self.input_size,))
        if not np.isfinite(mean).all():
            raise ValueError(f"GRUDCell: expected a finite mean, got {mean}.")
        object.__setattr__(self, "mean", frozen_tree(np.asarray(mean, np.float64)))

    def init(self, key: Array, dtype: DType = jnp.float32) -> Params:
        """Draw the params."""
        params = self._draw(key, dtype)
        if self.train_state:
            params["hidden_state"] = jnp.zeros(self.hidden_size, dtype)
        return params

    def init_state(self, params: Params, x: Array | None = None) -> GRUDState:
        """The initial state, in which nothing has been observed."""
        zeros = GRUDState(*(jnp.zeros(size, jnp.float32) for size in self._state_shapes().values()))
        return zeros._replace(h=params["hidden_state"]) if self.train_state else zeros

    def step(
        self, params: Params, state: GRUDState, x: Array, *, dt: Any = 1.0
    ) -> tuple[Array, GRUDState]:
        """Return the output and the new state of one sample."""
        seen, mean = ~jnp.isnan(x), jnp.asarray(self.mean, x.dtype)
        delta = state.age + dt
        gamma_x = jnp.exp(-relu(params["weight_dx"] * delta + params.get("bias_dx", 0)))
        gamma_h = jnp.exp(-relu(affine(params, "dh", delta)))
        x = select(seen, x, mean + gamma_x * state.deviation)
        h = gamma_h * state.h
        from_x = affine(params, "ih", x) + affine(params, "mh", seen.astype(x.dtype))
        from_h = affine(params, "hh", h, slice(2 * self.hidden_size))
        z, n = gates_reset_before(params, h, from_x, from_h)
        h = (1 - z) * h + z * n
        return h, GRUDState(h, select(seen, x - mean, state.deviation), select(seen, 0, delta))

    def _state_shapes(self) -> dict[str, Shape]:
        features = (self.input_size,)
        return {"h": (self.hidden_size,), "deviation": features, "age": features}

    def _draw(self, key: Array, dtype: DType) -> dict[str, Array]:
        keys, units, features = jax.random.split(key, 6), self.hidden_size, self.input_size
        params = super()._draw(keys[0], dtype)
        params["weight_mh"] = self._block(keys[1], dtype, "init_weight", features)
        params["weight_dh"] = draw(keys[2], None, (units, features), dtype, units)
        # A feature whose decay started below zero would never get a gradient.
        params["weight_dx"] = abs(draw(keys[3], None, (features,), dtype, units))
        if self.use_bias:
            params["bias_dh"] = draw(keys[4], None, (units,), dtype, units)
            params["bias_dx"] = abs(draw(keys[5], None, (features,), dtype, units))
        return params
