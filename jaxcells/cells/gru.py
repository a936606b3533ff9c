"""The GRU."""

import dataclasses
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells.cells.activations import WithActivations, is_elementwise
from jaxcells.cells.base import affine
from jaxcells.cells.gated import GatedCell, dropped_affine
from jaxcells.core.checks import name_of
from jaxcells.core.types import Activation, Params

Product: TypeAlias = Callable[[Params, str, Array, slice], Array]  # `affine`, or a convolution


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class GRUCell(WithActivations, GatedCell):
    """The gated recurrent unit (Cho et al. 2014).

        r = σ(W_r x + b_ir + U_r h + b_hr)
        z = σ(W_z x + b_iz + U_z h + b_hz)
        n = tanh(W_n x + b_in + r (U_n h + b_hn))
        h′ = (1 − z) n + z h

    The state and the output are `h`. The params are `weight_ih (3H, I)`, `weight_hh (3H, H)`,
    `bias_ih (3H,)` and `bias_hh (3H,)`, in the gate order r, z, n. The shared options are as for
    `RNNCell` and `GatedCell`.

    Args:
        reset_after: True applies r after the product, as above and in PyTorch, Flax and Lux. False
            gives the paper's n = tanh(W_n x + b_in + U_n (r h) + b_hn), the default of ONNX.
        activation: The function in place of tanh.
        gate_activation: The function in place of σ, as for `LSTMCell`.

    Example:
        >>> high = jax.nn.initializers.constant(20.0)
        >>> cell = jc.GRUCell(2, 4, init_bias=(None, high, None))  # r, z, n
        >>> params, _ = jc.setup(jax.random.key(0), cell)
        >>> y, h = cell(params, jnp.arange(1.0, 5), jnp.ones(2))
        >>> print(h)  # With z = 1, the state is kept.
        [1. 2. 3. 4.]
    """

    reset_after: bool = True

    gates = 3

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.layer_norm and not self.reset_after:
            raise ValueError(
                f"{name_of(self)}: got layer_norm with reset_after=False, whose candidate has a "
                "product of its own, after the gates. Expected reset_after=True."
            )

    def update(self, params: Params, state: Array, from_x: Array, from_h: Array) -> Array:
        """The new state of one sample."""
        activations = self.activation, self.gate_activation
        return gru_update(
            params, state, from_x, from_h, activations, self.reset_after, dropped_affine
        )


def gru_update(
    params: Params,
    h: Array,
    from_x: Array,
    from_h: Array,
    activations: tuple[Activation, Activation],
    reset_after: bool,
    product: Product = affine,
) -> Array:
    """The new state, from the gates r, z, n along the last axis of `from_x` and `from_h`."""
    if reset_after:
        activation, gate = activations
        (r_x, z_x, n_x), (r_h, z_h, n_h) = jnp.split(from_x, 3, -1), jnp.split(from_h, 3, -1)
        z, n = gate(z_x + z_h), activation(n_x + gate(r_x + r_h) * n_h)
    else:
        z, n = gates_reset_before(params, h, from_x, from_h, activations, product)
    return (1 - z) * n + z * h


def gates_reset_before(
    params: Params,
    h: Array,
    from_x: Array,
    from_h: Array,
    activations: tuple[Activation, Activation] = (jnp.tanh, jax.nn.sigmoid),
    product: Product = affine,
) -> tuple[Array, Array]:
    """The update gate z and the candidate n of a GRU that resets `h` before the product."""
    (activation, gate), split = activations, 2 * h.shape[-1]
    both = from_x[..., :split] + from_h[..., :split]
    r, z = (
        jnp.split(gate(both), 2, -1) if is_elementwise(gate) else map(gate, jnp.split(both, 2, -1))
    )
    return z, activation(from_x[..., split:] + product(params, "hh", r * h, slice(split, None)))
