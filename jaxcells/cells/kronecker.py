"""The Kronecker recurrent unit."""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells.cells.base import RNNCellBase, affine
from jaxcells.cells.complex_params import as_pair, from_pair
from jaxcells.core.calling import compiled
from jaxcells.core.cell import Cell
from jaxcells.core.checks import check_count
from jaxcells.core.initializers import draw, draw_gates, with_default
from jaxcells.core.placement import real_dtype, widened
from jaxcells.core.types import DType, Params
from jaxcells.linalg.kron import kron_matvec


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class KroneckerCell(RNNCellBase, Cell):
    """The Kronecker recurrent unit (Jose, Cissé and Fleuret 2018).

        h′ = modReLU((U₀ ⊗ U₁ ⊗ …) h + W x; b)
        y  = V [Re h′; Im h′] + c
        modReLU(z; b) = max(0, |z| + b) z / |z|

    The state `h` is complex, and the output `y` real. JAX has no half-precision complex type, so
    with a 16-bit dtype the state is complex64, while params and output keep their 16 bits.

    The params are real, a complex matrix being a pair: `weight_ih_real` and `weight_ih_imag`, each
    `(H, I)`, for W; `weight_hh_<k>_real` and `weight_hh_<k>_imag`, each `(pₖ, pₖ)`, for Uₖ with
    k = 0, 1, …; `bias (H,)` for b; `weight_ho (O, 2H)` and `bias_ho (O,)` for V and c. The factors
    start unitary. To keep them nearly so, add a multiple of `penalty(params)` to the loss.

    modReLU has a kink at |z| = −b, and for b > 0 a jump at z = 0. There z / |z| counts as 0, so
    the value is 0 and the derivatives are finite.

    Args:
        input_size: I, the number of input features.
        hidden_size: H, the number of complex units.
        factor_sizes: The sizes pₖ, whose product is H. Default: the prime factors of H, ascending.
        output_size: O, the number of outputs. Default: H.
        use_bias: Whether there are b and c. Without b, modReLU is the identity and the cell linear.
        init_weight: An initialiser from `jax.nn.initializers` for each part of W, and for V.
            Default: uniform on ±1/√H.
        init_recurrent_weight: The same for the real part of each factor; the imaginary part then
            starts at zero. Default: random unitary matrices.
        init_bias: The same for b and c. Default: zeros.
        train_state: Whether the initial state is a param, `hidden_state_real` and
            `hidden_state_imag (H,)`.

    Example:
        >>> cell = jc.KroneckerCell(2, 4, factor_sizes=(2, 2))
        >>> params, h = jc.setup(jax.random.key(0), cell)
        >>> y, h = cell(params, h, jnp.ones(2))
        >>> print(y.dtype, h.dtype, params["weight_hh_0_real"].shape)
        float32 complex64 (2, 2)
        >>> print(cell.penalty(params) < 1e-6)  # The factors start unitary.
        True
    """

    factor_sizes: tuple[int, ...] | None = None
    output_size: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.output_size is not None:
            check_count(self, output_size=self.output_size)
        if (sizes := self.factor_sizes) is None:
            return
        if not isinstance(sizes, tuple | list):
            raise TypeError(
                f"KroneckerCell: factor_sizes must be a tuple of integers, got {sizes!r}."
            )
        check_count(self, **{f"factor_sizes[{k}]": size for k, size in enumerate(sizes)})
        if not sizes or math.prod(sizes) != self.hidden_size:
            raise ValueError(
                "KroneckerCell: expected one or more factor_sizes whose product is hidden_size, "
                f"{self.hidden_size}, got {sizes!r}."
            )
        object.__setattr__(self, "factor_sizes", tuple(map(int, sizes)))

    def init(self, key: Array, dtype: DType = jnp.float32) -> Params:
        """Draw the params. They are real even if `dtype` is complex."""
        dtype, units = real_dtype(dtype), self.hidden_size
        outputs = self.output_size or units
        keys = jax.random.split(key, 5 + len(self._sizes))
        params = {
            "weight_ih_real": self._block(keys[0], dtype, "init_weight", self.input_size),
            "weight_ih_imag": self._block(keys[1], dtype, "init_weight", self.input_size),
            "weight_ho": draw_gates(
                keys[2], self.init_weight, 1, (outputs, 2 * units), dtype, units
            ),
        }
        if self.use_bias:
            init_bias = with_default(self.init_bias, jax.nn.initializers.zeros)
            params["bias"] = draw_gates(keys[3], init_bias, 1, (units,), dtype, units)
            params["bias_ho"] = draw_gates(keys[4], init_bias, 1, (outputs,), dtype, units)
        for k, size in enumerate(self._sizes):
            factor = self._draw_factor(keys[5 + k], size, dtype)
            params |= as_pair(f"weight_hh_{k}", factor, dtype)
        if self.train_state:
            params |= as_pair("hidden_state", jnp.zeros(units, dtype), dtype)
        return params

    def init_state(self, params: Params, x: Array | None = None) -> Array:
        """The initial state: zeros, or with `train_state` the pair in `params`."""
        if self.train_state:
            return from_pair(params, "hidden_state")
        return jnp.zeros(self.hidden_size, jnp.complex64)

    def step(self, params: Params, state: Array, x: Array) -> tuple[Array, Array]:
        """Return the output and the new state of one sample."""
        from_x = from_pair(params, "weight_ih") @ x.astype(state.dtype)
        h = kron_matvec(self._factors(params), state) + from_x
        if self.use_bias:
            h = _mod_relu(h, params["bias"])
        return affine(params, "ho", jnp.concatenate([h.real, h.imag]).astype(x.dtype)), h

    @compiled
    def penalty(self, params: Params) -> Array:
        """Σₖ ‖Uₖᴴ Uₖ − I‖², in the Frobenius norm: a scalar that is 0 for unitary factors.

        It has the dtype of the params, and is computed in float32 or wider.
        """
        self._check_params(params)
        errors = [
            jnp.matmul(u.conj().T, u, precision="highest") - jnp.eye(len(u), dtype=u.dtype)
            for u in self._factors(params)
        ]
        total = jnp.stack([jnp.sum(error.real**2 + error.imag**2) for error in errors]).sum()
        return total.astype(params["weight_hh_0_real"].dtype)

    @property
    def _sizes(self) -> tuple[int, ...]:
        return self.factor_sizes or _prime_factors(self.hidden_size)

    def _factors(self, params: Params) -> list[Array]:
        return [from_pair(params, f"weight_hh_{k}") for k in range(len(self._sizes))]

    def _draw_factor(self, key: Array, size: int, dtype: DType) -> Array:
        if self.init_recurrent_weight in (None, (None,)):
            unitary = jax.nn.initializers.orthogonal()
            return draw(key, unitary, (size, size), widened(dtype, jnp.complex64), size)
        return draw_gates(key, self.init_recurrent_weight, 1, (size, size), dtype, size)


def _mod_relu(z: Array, bias: Array) -> Array:
    """max(0, |z| + b) z / |z|, written as z + b z / |z| where that is not cut off."""
    # Dividing by a constant near |z| changes no derivative of z / |z|, and keeps squares in range.
    scale = jax.lax.stop_gradient(jnp.maximum(abs(z.real), abs(z.imag)))
    # Second derivatives grow as 1 / |z|², so what is far below any signal counts as zero.
    zero = scale < float(jnp.finfo(scale.dtype).tiny) ** (1 / 3)
    re, im = (jnp.where(zero, 1, part / jnp.where(zero, 1, scale)) for part in (z.real, z.imag))
    norm = jnp.sqrt(re**2 + im**2)
    phase = jnp.where(zero, 0, jax.lax.complex(re / norm, im / norm))
    bias = bias.real.astype(scale.dtype)
    return jnp.where(scale * norm + bias < 0, 0, z + bias.astype(z.dtype) * phase)


def _prime_factors(number: int) -> tuple[int, ...]:
    """The prime factors, ascending and with repeats; (1,) for 1."""
    for divisor in range(2, math.isqrt(number) + 1):
        if number % divisor == 0:
            return (divisor, *_prime_factors(number // divisor))
    return (number,)
