"""S5, a diagonal state space model in continuous time."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxcells.cells.modal import ModalCell, drive, readout
from jaxcells.core.checks import check_count, check_number, name_of
from jaxcells.core.description import Description
from jaxcells.core.placement import cast, real_dtype, widened
from jaxcells.core.types import DType, Params

_MOST_REAL_PART = -1e-4  # of a clipped eigenvalue, as in the authors' code

# Below this |z|, (eᶻ − 1) / z is a series. Any lower, and the quotient and its derivatives lose
# digits by cancellation; any higher, and the series needs more terms.
_SERIES_BELOW = 0.5


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class S5Cell(ModalCell):
    """The S5 state space layer (Smith, Warrington and Linderman 2023). It is timed.

        a = exp(λ Δ dt)
        h′ = a h + (a − 1) / λ · (B x)
        y = 2 Re(C h′) + D x + b

    This solves dh/dt = Δ (λ h + B x) exactly, with x held over the `dt` that ends at its stamp.
    A step with `dt = 0` would discard its input, so `times` needs `t0`.

    The state `h` holds one mode of each of H conjugate pairs, so the real system has 2H
    dimensions. It is complex64 where the params have 16 bits. The output `y` is real and has I
    features. The params are real: `lambda_real`, `lambda_imag` and log Δ as `log_step`, each
    `(H,)`; B as `weight_ih_real` and `weight_ih_imag`, each `(H, I)`; C as `weight_ho_real` and
    `weight_ho_imag`, each `(I, H)`; and the diagonal of D as `weight_io (I,)`.

    At the start λ holds the eigenvalues of HiPPO-N matrices, and D is standard normal. There is no
    recurrent weight, so `init_recurrent_weight` is refused.

    It is the authors' `S5SSM` with `P=hidden_size`, `conj_sym=True` and `discretization="zoh"`.
    Their `step_rescale` is `dt`. Their normalisation, activation and gate go around the cell.

    Args:
        blocks: How many HiPPO-N matrices, each of size 2H / blocks, lie along the diagonal at the
            start. It must divide H.
        dt_min: The least Δ at the start, where log Δ is uniform.
        dt_max: The greatest Δ at the start.
        clip_eigs: Whether Re λ is held at −10⁻⁴ or below, so that no mode grows after training.
        use_bias: Whether there is b, as `bias_io (I,)`. The paper has none, nor has the default.
        init_weight: An initialiser for each part of B and of C. Default: normal, with variance
            1/(4H) for B and 1/(2H) for C, which the authors' have in the basis of the modes.
        init_bias: An initialiser for b. Default: uniform on ±1/√H.
        train_state: Whether the initial state is in the params, as `hidden_state_real` and
            `hidden_state_imag`, each `(H,)`.

    Example:
        >>> model = jc.Recurrence(jc.S5Cell(2, 4), parallel=True)
        >>> params, h = jc.setup(jax.random.key(0), model)
        >>> ys, _ = model(params, h, jnp.ones((3, 2)), times=np.array([0.5, 2.0, 7.0]), t0=0.0)
        >>> y, _ = model.cell(params, h, jnp.ones(2), dt=7.0)
        >>> np.allclose(ys[-1], y, atol=1e-5)  # Under a constant input, the stamps do not matter.
        True
    """

    blocks: int = 1
    dt_min: float = 0.001
    dt_max: float = 0.1
    clip_eigs: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count(self, blocks=self.blocks)
        check_number(self, dt_min=self.dt_min, dt_max=self.dt_max)
        if self.hidden_size % self.blocks:
            raise ValueError(
                f"{name_of(self)}: expected blocks to divide hidden_size={self.hidden_size}, "
                f"got {self.blocks}."
            )
        if self.dt_min > self.dt_max:
            raise ValueError(
                f"{name_of(self)}: expected dt_min <= dt_max, got {self.dt_min} and {self.dt_max}."
            )

    def coefficients(self, params: Params, x: Array, *, dt: ArrayLike = 1.0) -> tuple[Array, Array]:
        """a and b of one sample."""
        # In 16 bits a modulus near 1 would round to 1, and the state would never decay.
        params, x = cast((params, x), widened(x.dtype))
        real, span = params["lambda_real"], jnp.exp(params["log_step"]) * dt
        if self.clip_eigs:
            real = jnp.minimum(real, _MOST_REAL_PART)
        a, mean = _exp_and_mean(span * real + 1j * (span * params["lambda_imag"]))
        return a, span * mean * drive(params, x)

    def output(self, params: Params, h: Array, x: Array) -> Array:
        """The output of one sample, given its new state."""
        params, x = cast((params, x), widened(x.dtype))
        return 2 * readout(params, h) + params["weight_io"] * x + params.get("bias_io", 0)

    def _as_time(self, time: ArrayLike, dtype: DType) -> Array:
        # In 16 bits the phase of a fast mode would be lost in the rounding of `dt`.
        return super()._as_time(time, widened(dtype))

    def _described(self, inner: list[Description]) -> Description:
        return dataclasses.replace(super()._described(inner), needs_t0=True)

    def _draw(self, key: Array, dtype: DType) -> dict[str, Array]:
        inputs, size, wide = self.input_size, self.hidden_size, real_dtype(widened(dtype))
        frequencies = np.tile(_hippo_frequencies(size // self.blocks), self.blocks)
        if (fastest := np.abs(frequencies).max()) > float(jnp.finfo(dtype).max):
            raise ValueError(
                f"{name_of(self)}: got blocks={self.blocks}, whose frequency {fastest:.0f} "
                f"overflows {jnp.dtype(dtype)}. Expected more blocks, or a wider dtype."
            )
        keys, bounds = iter(jax.random.split(key, 7)), map(math.log, (self.dt_min, self.dt_max))
        vectors = {
            "lambda_real": np.full(size, -0.5),
            "lambda_imag": frequencies,
            "log_step": jax.random.uniform(next(keys), (size,), wide, *bounds),
            "weight_io": jax.random.normal(next(keys), (inputs,), wide),
        }
        # The eigenvectors are unitary, so a normal B and C stay normal in their basis, and can be
        # drawn there.
        maps = self._draw_maps(keys, dtype, inputs, 4 * size, 2 * size)
        return cast(vectors, dtype) | maps | self._draw_bias(next(keys), dtype, inputs)


@functools.lru_cache(16)
def _hippo_frequencies(pairs: int) -> np.ndarray:
    """Im λ of one of each pair of eigenvalues of HiPPO-N, from the most negative up.

    HiPPO-N is −I/2 plus a skew matrix with the entries ±√(dⱼ dₖ), for dₖ = k + ½. The eigenvalues
    ±iω of that solve Σₖ arctan(dₖ / ω) = (j + ½) π, so the matrix need not be formed.
    """
    from scipy.optimize import brentq  # Here, since it is slow to import.

    d = np.arange(2 * pairs) + 0.5

    def residual(omega: float, j: int) -> float:
        return np.arctan2(d, omega).sum() - (j + 0.5) * np.pi

    return -np.array([brentq(residual, 0, d.sum(), (j,), xtol=1e-15) for j in range(pairs)])


def _exp_and_mean(z: Array) -> tuple[Array, Array]:
    """eᶻ, and its mean on the way from 0, (eᶻ − 1) / z, which is smooth through z = 0."""
    small, exp = z.real**2 + z.imag**2 < _SERIES_BELOW**2, jnp.exp(z)
    # Each branch gets a harmless z where it is not taken, or its NaN would reach the gradient.
    near, far = jnp.where(small, z, 0), jnp.where(small, 1, z)
    terms = 9 if z.dtype == jnp.complex64 else 16  # The next is below rounding.
    series = jnp.zeros_like(z)
    for order in range(terms, 0, -1):
        series = series * near + 1 / math.factorial(order)
    return exp, jnp.where(small, series, (exp - 1) / far)
