"""What the LRU and S5 share: complex modes, between a map from the input and one to the output."""

import dataclasses
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells.cells.base import affine
from jaxcells.cells.complex_params import as_pair, from_pair
from jaxcells.cells.linear import LinearCell
from jaxcells.core.checks import name_of
from jaxcells.core.initializers import draw_gates, with_default
from jaxcells.core.types import DType, Params, Shape


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class ModalCell(LinearCell):
    """A linear cell with a complex state `h (H,)`, which B x drives and Re(C h) reads."""

    use_bias: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.gates != 1:
            raise ValueError(f"{name_of(self)}: has no gates to override, got gates={self.gates}.")

    def init(self, key: Array, dtype: DType = jnp.float32) -> Params:
        """Draw the params."""
        params = super().init(key, dtype)
        if self.train_state:
            params |= as_pair("hidden_state", params.pop("hidden_state"), dtype)
        return params

    def init_state(self, params: Params, x: Array | None = None) -> Array:
        """The initial state: complex zeros, or with `train_state` the pair in `params`."""
        if self.train_state:
            return from_pair(params, "hidden_state")
        return jnp.zeros(self.hidden_size, jnp.complex64)

    def _weight(self, key: Array, dtype: DType, shape: Shape, fan: int) -> Array:
        """A matrix, by default normal with the variance 1 / `fan`."""
        init = with_default(self.init_weight, jax.nn.initializers.normal(fan**-0.5))
        return draw_gates(key, init, 1, shape, dtype, fan)

    def _draw_maps(
        self, keys: Iterator[Array], dtype: DType, outputs: int, fan_b: int, fan_c: int
    ) -> dict[str, Array]:
        """B and C, from four of the keys."""
        params, size = {}, self.hidden_size
        for part in ("real", "imag"):
            params[f"weight_ih_{part}"] = self._weight(
                next(keys), dtype, (size, self.input_size), fan_b
            )
            params[f"weight_ho_{part}"] = self._weight(next(keys), dtype, (outputs, size), fan_c)
        return params

    def _draw_bias(self, key: Array, dtype: DType, outputs: int) -> dict[str, Array]:
        if not self.use_bias:
            return {}
        return {"bias_io": draw_gates(key, self.init_bias, 1, (outputs,), dtype, self.hidden_size)}


def drive(params: Params, x: Array) -> Array:
    """B x."""
    return affine(params, "ih_real", x) + 1j * affine(params, "ih_imag", x)


def readout(params: Params, h: Array) -> Array:
    """Re(C h)."""
    return affine(params, "ho_real", h.real) - affine(params, "ho_imag", h.imag)
