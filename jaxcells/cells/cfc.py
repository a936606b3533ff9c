"""The closed-form continuous-time cell."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.nn import sigmoid

from jaxcells.cells.base import RNNCellBase, affine
from jaxcells.cells.timed import TimedCell
from jaxcells.core.checks import check_callable, check_choice, check_count
from jaxcells.core.initializers import draw, draw_gates, with_default
from jaxcells.core.types import Activation, DType, Params


def lecun_tanh(x: Array) -> Array:
    """A tanh scaled to pass close to ±1 at ±1."""
    return 1.7159 * jnp.tanh(0.666 * x)


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class CfCCell(RNNCellBase, TimedCell):
    """The closed-form continuous-time cell (Hasani et al. 2022), a timed cell with no solver.

    A small network, the backbone, reads x and h. Its last, linear layer gives the heads f, g, a, b:

        s = σ(a dt + b)
        h′ = (1 − s) tanh f + s tanh g                     mode="default"
        h′ = tanh f + s tanh g                             mode="no_gate"
        h′ = level (1 − f exp(−dt (|rate| + |f|)))         mode="pure", with the one head f

    This is not the flow of an ODE: a step with `dt=0` still reads `x` and changes `h`.

    The state and the output are `h`. With B backbone units and G heads, the first layer has the
    params `weight_ih (B, I)`, `weight_hh (B, H)` and `bias_ih (B,)`. Layer k = 1, 2, … has
    `weight_k (B, B)` and `bias_k (B,)`, except that the last has G·H rows, in the order f, g, a, b.
    The pure mode adds `rate (H,)` and `level (H,)`.

    Weights are Glorot uniform by default. `init_weight` draws all but `weight_hh`, the heads one by
    one. Only without a backbone may an initialiser be a tuple, with one entry for each head. The
    other shared options are as for `RNNCell`.

    Args:
        mode: "default", "no_gate" or "pure".
        backbone_layers: How many hidden layers there are. With 0, the first layer gives the heads.
        backbone_units: B, the width of each.
        backbone_activation: The function that follows each; by default 1.7159 tanh(0.666 x).

    Example:
        >>> cell = jc.CfCCell(2, 4, mode="pure", backbone_units=4)
        >>> params, h = jc.setup(jax.random.key(0), cell)
        >>> y, _ = cell(params, h, jnp.ones((2, 2)), dt=jnp.array([0.1, 1e6]))
        >>> [np.allclose(row, params["level"]) for row in y]  # A long gap ends at the level.
        [False, True]
    """

    mode: str = "default"
    backbone_layers: int = 1
    backbone_units: int = 128
    backbone_activation: Activation = lecun_tanh

    def __post_init__(self) -> None:
        check_choice(self, "mode", self.mode, ("default", "no_gate", "pure"))
        layers = self.backbone_layers
        message = f"CfCCell: backbone_layers must be an integer from 0 on, got {layers!r}."
        if isinstance(layers, bool) or not hasattr(layers, "__index__"):
            raise TypeError(message)
        if layers < 0:
            raise ValueError(message)
        check_count(self, backbone_units=self.backbone_units)
        check_callable(self, backbone_activation=self.backbone_activation)
        super().__post_init__()

    def step(self, params: Params, state: Array, x: Array, *, dt: Any = 1.0) -> tuple[Array, Array]:
        """Return the output and the new state of one sample."""
        heads = affine(params, "ih", x) + affine(params, "hh", state)
        for layer in range(1, self.backbone_layers + 1):
            heads = affine(params, str(layer), self.backbone_activation(heads))
        if self.mode == "pure":
            h = params["level"] * (1 - heads * jnp.exp(-dt * (abs(params["rate"]) + abs(heads))))
        else:
            f, g, a, b = jnp.split(heads, 4)
            s = sigmoid(a * dt + b)
            h = (1 - s if self.mode == "default" else 1) * jnp.tanh(f) + s * jnp.tanh(g)
        return h, h

    @property
    def _heads(self) -> int:
        return 1 if self.mode == "pure" else 4

    @property
    def _gates(self) -> int:
        return 1 if self.backbone_layers else self._heads

    def _draw(self, key: Array, dtype: DType) -> dict[str, Array]:
        keys = iter(jax.random.split(key, 2 * self.backbone_layers + 4))
        params = {}

        def add(name: str, init: Any, layer: int, *columns: int) -> None:
            last = layer == self.backbone_layers
            blocks, rows = (self._heads, self.hidden_size) if last else (1, self.backbone_units)
            default = jax.nn.initializers.glorot_uniform() if columns else None
            single = isinstance(init, tuple) and len(init) == 1
            each = with_default(init[0] if single else init, default)
            params[name] = draw_gates(next(keys), each, blocks, (rows, *columns), dtype, rows)

        add("weight_hh", self.init_recurrent_weight, 0, self.hidden_size)
        for layer in range(self.backbone_layers + 1):
            suffix, columns = (layer, self.backbone_units) if layer else ("ih", self.input_size)
            add(f"weight_{suffix}", self.init_weight, layer, columns)
            if self.use_bias:
                add(f"bias_{suffix}", self.init_bias, layer)
        if self.mode == "pure":
            params["rate"] = draw(next(keys), None, (self.hidden_size,), dtype, self.hidden_size)
            params["level"] = jnp.ones(self.hidden_size, dtype)
        return params
