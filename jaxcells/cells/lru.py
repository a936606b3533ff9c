"""The linear recurrent unit."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells.cells.base import affine
from jaxcells.cells.modal import ModalCell, drive, readout
from jaxcells.core.checks import check_count, check_number, name_of
from jaxcells.core.placement import cast, real_dtype, widened
from jaxcells.core.types import DType, Params


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class LRUCell(ModalCell):
    """The linear recurrent unit (Orvieto et al. 2023).

        λ = exp(−exp(ν) + i exp(θ))
        h′ = λ h + exp(γ) (B x)
        y = Re(C h′) + D x + b

    The state `h` is complex, and complex64 where the params have 16 bits, since JAX has no
    narrower complex type. The output `y` is real and has O features. The params are real:
    `nu_log`, `theta_log` and `gamma_log`, each `(H,)`; B as `weight_ih_real` and `weight_ih_imag`,
    each `(H, I)`; C as `weight_ho_real` and `weight_ho_imag`, each `(O, H)`; and D as
    `weight_io (O, I)`, a full matrix where the paper's is diagonal.

    At the start λ is uniform on a sector of a ring, and exp(γ) = √(1 − |λ|²). There is no
    recurrent weight, so `init_recurrent_weight` is refused.

    Args:
        output_size: O. Default: `hidden_size`.
        r_min: The least |λ| at the start, below 1.
        r_max: The greatest |λ| at the start, at most 1.
        max_phase: The greatest phase of λ at the start.
        use_bias: Whether there is b, as `bias_io (O,)`. The paper has none, nor has the default.
        init_weight: An initialiser for each of the five matrices. Default: normal, with variance
            1/(2I) for the parts of B, 1/H for those of C, and 1/I for D.
        init_bias: An initialiser for b. Default: uniform on ±1/√H.
        train_state: Whether the initial state is in the params, as `hidden_state_real` and
            `hidden_state_imag`, each `(H,)`.

    Example:
        >>> cell = jc.LRUCell(2, 4, r_min=0.9, r_max=0.9)
        >>> params, _ = jc.setup(jax.random.key(0), cell)
        >>> y, h = cell(params, jnp.ones(4, jnp.complex64), jnp.zeros(2))
        >>> print(abs(h))  # Without input, each unit turns and shrinks by |λ|.
        [0.9 0.9 0.9 0.9]
    """

    output_size: int | None = None
    r_min: float = 0.0
    r_max: float = 1.0
    max_phase: float = 2 * math.pi

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.output_size is not None:
            check_count(self, output_size=self.output_size)
        check_number(self, zero=True, r_min=self.r_min)
        check_number(self, r_max=self.r_max, max_phase=self.max_phase)
        if not self.r_min <= self.r_max <= 1 or self.r_min == 1:
            raise ValueError(
                f"{name_of(self)}: expected r_min <= r_max <= 1 and r_min < 1, "
                f"got r_min={self.r_min} and r_max={self.r_max}."
            )

    def coefficients(self, params: Params, x: Array) -> tuple[Array, Array]:
        """a and b of one sample."""
        # In 16 bits a modulus near 1 would round to 1, and the state would never decay.
        params, x = cast((params, x), widened(x.dtype))
        nu, theta, gamma = (jnp.exp(params[f"{name}_log"]) for name in ("nu", "theta", "gamma"))
        return jnp.exp(-nu + 1j * theta), gamma * drive(params, x)

    def output(self, params: Params, h: Array, x: Array) -> Array:
        """The output of one sample, given its new state."""
        params, x = cast((params, x), widened(x.dtype))
        return readout(params, h) + affine(params, "io", x)

    def _draw(self, key: Array, dtype: DType) -> dict[str, Array]:
        inputs, size = self.input_size, self.hidden_size
        outputs, keys = self.output_size or size, iter(jax.random.split(key, 7))
        params = cast(self._draw_modes(next(keys), real_dtype(widened(dtype))), dtype)
        params |= self._draw_maps(keys, dtype, outputs, 2 * inputs, size)
        params["weight_io"] = self._weight(next(keys), dtype, (outputs, inputs), inputs)
        return params | self._draw_bias(next(keys), dtype, outputs)

    def _draw_modes(self, key: Array, dtype: DType) -> dict[str, Array]:
        """ν, θ and γ. A modulus of 0 or 1, or a phase of 0, would make one of them infinite."""
        area, turn = jax.random.uniform(key, (2, self.hidden_size), dtype)
        squared = self.r_min**2 + area * (self.r_max**2 - self.r_min**2)
        squared = jnp.clip(squared, jnp.finfo(dtype).tiny, 1 - jnp.finfo(dtype).eps)
        return {
            "nu_log": jnp.log(-jnp.log(squared) / 2),
            "theta_log": jnp.log(self.max_phase * (1 - turn)),
            "gamma_log": jnp.log1p(-squared) / 2,
        }
