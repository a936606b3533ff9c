"""Mamba-2's state space, with one decay for each head."""

import dataclasses
import functools
import math
from numbers import Real

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells.cells.linear_attention import Drive, attend
from jaxcells.cells.mamba import MambaState
from jaxcells.cells.mixer import Mixer, check_whole, draw_dt_bias, linear
from jaxcells.cells.normalisation import rms_normalised
from jaxcells.core.checks import check_count, check_flag, check_number, name_of
from jaxcells.core.initializers import draw_layer
from jaxcells.core.placement import real_dtype, widened
from jaxcells.core.types import DType, Params

# Steps to a chunk. More add to the work of each step; fewer make a gradient keep more memories.
_CHUNK = 64
# That of the published models.
_HEAD_DIM = 64


@dataclasses.dataclass(frozen=True, repr=False)
class Mamba2Cell(Mixer):
    """The mixer of Mamba-2 (Dao and Gu 2024), without the block's first norm and its residual.

    Each of H heads has P channels u and a scalar Δ. Each of G groups of heads shares B and C:

        z, p, r = in_proj(x)
        u, B, C = silu(conv1d(the last conv_kernel values of p))
        Δ = clip(softplus(r + dt_bias), *time_step_limit)        A = −exp(A_log)
        h′ = exp(Δ A) h + Δ u Bᵀ
        o = (h′ C + D u) silu(z)
        y = out_proj(norm.weight o / √(mean(o²) + layer_norm_epsilon)), with a mean for each group

    With E = H P = expand · I, N = state_size and W = E + 2GN, the state is `MambaState(conv_state,
    ssm_state)`: the past values of p, oldest first, `(conv_kernel − 1, W)`, and h, `(H, P, N)`. The
    output has I features. With `parallel=True` it runs in the authors' chunked form.

    The options, the params and their initial values are those of `Mamba2Mixer` in `transformers`,
    but the defaults of the heads and groups suit a model of any size. The params are `A_log`, `D`
    and `dt_bias`, each `(H,)`, and a dict with a `weight` and perhaps a `bias` for each of
    `in_proj (E + W + H, I)`, `conv1d (W, 1, conv_kernel)`, `norm (E,)` and `out_proj (I, E)`. A
    checkpoint loads as shown for `MambaCell`.

    Args:
        input_size: I, which is `hidden_size` there.
        state_size: N, the size of each channel's state.
        conv_kernel: The number of steps that the convolution sees.
        expand: The number of channels for each input feature.
        head_dim: P. Default: E / H if `num_heads` is given; else the largest divisor of E / G up
            to 64.
        num_heads: H. Default: E / P.
        n_groups: G, which must divide H.
        time_step_min: Δ starts log-uniform from this to `time_step_max`.
        time_step_max: See `time_step_min`.
        time_step_floor: The least Δ to start from.
        time_step_limit: The least and the greatest Δ at any step. It has a kink at each.
        layer_norm_epsilon: Added to the mean square of o.
        use_conv_bias: Whether `conv1d` has a bias.
        use_bias: Whether `in_proj` and `out_proj` have one.

    Example:
        >>> cell = jc.Mamba2Cell(4, state_size=3, num_heads=2)
        >>> params, state = jc.setup(jax.random.key(0), cell)
        >>> ys, state = jc.Recurrence(cell, parallel=True)(params, state, jnp.ones((5, 4)))
        >>> y, state = cell(params, state, ys[-1])  # one step after the prompt
        >>> y.shape, state.conv_state.shape, state.ssm_state.shape
        ((4,), (3, 14), (2, 4, 3))
    """

    input_size: int
    _: dataclasses.KW_ONLY
    state_size: int = 128
    conv_kernel: int = 4
    expand: float = 2
    head_dim: int | None = None
    num_heads: int | None = None
    n_groups: int = 1
    time_step_min: float = 0.001
    time_step_max: float = 0.1
    time_step_floor: float = 1e-4
    time_step_limit: tuple[float, float] = (0.0, math.inf)
    layer_norm_epsilon: float = 1e-5
    use_conv_bias: bool = True
    use_bias: bool = False

    _state_type = MambaState

    def __post_init__(self) -> None:
        check_count(self, input_size=self.input_size, state_size=self.state_size)
        check_count(self, conv_kernel=self.conv_kernel, n_groups=self.n_groups)
        check_number(self, expand=self.expand, layer_norm_epsilon=self.layer_norm_epsilon)
        check_whole(self, "expand", self.expand, self.input_size)
        check_flag(self, use_conv_bias=self.use_conv_bias, use_bias=self.use_bias)
        self._check_heads()
        self._check_time_steps()

    def _check_heads(self) -> None:
        sizes = {"head_dim": self.head_dim, "num_heads": self.num_heads, "n_groups": self.n_groups}
        given = {name: size for name, size in sizes.items() if size is not None}
        check_count(self, **given)
        if (
            any(self._channels % size for size in given.values())
            or self._heads * self._head_size != self._channels
            or self._heads % self.n_groups
        ):
            got = ", ".join(f"{name}={size}" for name, size in given.items())
            raise ValueError(
                f"{name_of(self)}: expected num_heads times head_dim to be expand times "
                f"input_size, {self._channels}, and n_groups to divide num_heads, got {got}."
            )

    def _check_time_steps(self) -> None:
        low, high, limit = self.time_step_min, self.time_step_max, self.time_step_limit
        check_number(self, time_step_min=low, time_step_max=high)
        check_number(self, zero=True, time_step_floor=self.time_step_floor)
        if low > high:
            raise ValueError(
                f"{name_of(self)}: expected time_step_min ≤ time_step_max, got {low} and {high}."
            )
        is_pair = isinstance(limit, tuple | list) and len(limit) == 2
        are_numbers = is_pair and all(isinstance(bound, Real) for bound in limit)
        if not (are_numbers and 0 <= limit[0] <= limit[1] and math.isfinite(limit[0])):
            raise ValueError(
                f"{name_of(self)}: expected time_step_limit to be (low, high) with a finite low "
                f"and 0 ≤ low ≤ high, got {limit!r}."
            )
        object.__setattr__(self, "time_step_limit", tuple(map(float, limit)))

    def init(self, key: Array, dtype: DType = jnp.float32) -> Params:
        """Draw the params."""
        size, channels, heads, width = self.input_size, self._channels, self._heads, self._width
        keys = jax.random.split(key, 4)
        bounds = self.time_step_min, self.time_step_max, self.time_step_floor
        rates = jnp.arange(1, heads + 1, dtype=real_dtype(widened(dtype)))
        return {
            "in_proj": draw_layer(keys[0], (channels + width + heads, size), dtype, self.use_bias),
            "conv1d": draw_layer(keys[1], (width, 1, self.conv_kernel), dtype, self.use_conv_bias),
            "dt_bias": draw_dt_bias(keys[2], heads, dtype, *bounds),
            "A_log": jnp.log(rates).astype(dtype),
            "D": jnp.ones(heads, dtype),
            "norm": {"weight": jnp.ones(channels, dtype)},
            "out_proj": draw_layer(keys[3], (size, channels), dtype, self.use_bias),
        }

    def init_state(self, params: Params, x: Array | None = None) -> MambaState:
        """The initial state: zeros."""
        past = self.conv_kernel - 1, self._width
        memory = self._heads, self._head_size, self.state_size
        return MambaState(jnp.zeros(past, jnp.float32), jnp.zeros(memory, jnp.float32))

    @property
    def _channels(self) -> int:
        return round(self.expand * self.input_size)

    @property
    def _width(self) -> int:
        return self._channels + 2 * self.n_groups * self.state_size

    @property
    def _head_size(self) -> int:
        if self.num_heads:
            return self.head_dim or self._channels // self.num_heads
        group = self._channels // self.n_groups
        return self.head_dim or max(size for size in range(1, _HEAD_DIM + 1) if group % size == 0)

    @property
    def _heads(self) -> int:
        return self.num_heads or self._channels // self._head_size

    def _project(self, params: Params, x: Array) -> tuple[Array, tuple[Array, Array]]:
        ends = [self._channels, self._channels + self._width]
        z, p, r = jnp.split(linear(params["in_proj"], x), ends)
        return p, (z, r)

    def _conv(self, params: Params) -> Params:
        return params["conv1d"]

    def _drive(self, params: Params, u: Array, bypass: tuple[Array, Array]) -> Drive:
        """C and B by group; Δ u and Δ A by group and then by head."""
        (_, r), groups, (low, high) = bypass, self.n_groups, self.time_step_limit
        u, shared = jnp.split(u, [self._channels])
        b, c = shared.reshape(2, groups, self.state_size)
        dt = jax.nn.softplus(r + params["dt_bias"].astype(r.dtype))
        dt = jnp.clip(dt, low or None, high if math.isfinite(high) else None)
        g = -jnp.exp(params["A_log"].astype(dt.dtype)) * dt
        v = dt.reshape(groups, -1, 1) * u.reshape(groups, -1, self._head_size)
        return Drive(c, b, v, g.reshape(groups, -1))

    def _advance(self, params: Params, memory: Array, drive: Drive) -> tuple[Array, Array]:
        c, b, v, g, _ = drive
        h = jnp.exp(g)[..., None, None] * memory.reshape(*v.shape, -1)
        h += v[..., None] * b[:, None, None]
        return h.reshape(memory.shape), jnp.einsum("ghpn,gn->ghp", h, c, precision="highest")

    def _advance_all(
        self,
        params: Params,
        memory: Array,
        drives: Drive,
        reset: Array | None,
        initial: Array | None,
    ) -> tuple[Array, Array]:
        def by_group(h: Array) -> Array:
            return h.reshape(self.n_groups, -1, *h.shape[1:]).mT

        # B and C are not mapped over a group's heads, so their product is taken once for all.
        axes = Drive._make([None, None, 1, 1, None])
        group = jax.vmap(functools.partial(attend, chunk=_CHUNK), (0, axes, None, 0), (0, 1))
        start, initial = jax.tree.map(by_group, (memory, initial))
        last, reads = jax.vmap(group, (0, 1, None, 0), (0, 1))(start, drives, reset, initial)
        return last.mT.reshape(memory.shape), reads

    def _output(self, params: Params, read: Array, u: Array, bypass: tuple[Array, Array]) -> Array:
        (z, _), groups = bypass, self.n_groups
        skip = jnp.repeat(params["D"].astype(u.dtype), self._head_size) * u[: self._channels]
        o = ((read.reshape(-1) + skip) * jax.nn.silu(z)).reshape(groups, -1)
        scale = params["norm"]["weight"].reshape(groups, -1)
        o = rms_normalised(o, scale, float(self.layer_norm_epsilon))
        return linear(params["out_proj"], o.reshape(-1))
