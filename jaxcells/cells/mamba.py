"""Mamba's selective state space."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells.cells.chunks import from_chunks, in_chunks
from jaxcells.cells.mixer import Mixer, check_whole, draw_dt_bias, linear
from jaxcells.core.checks import check_choice, check_count, check_flag, check_number, name_of
from jaxcells.core.initializers import draw_layer
from jaxcells.core.placement import real_dtype, select, widened
from jaxcells.core.serving import serialisable
from jaxcells.core.types import DType, Params

# The chunks of a program that is exported for any length are sized for this one.
_USUAL_LENGTH = 1024


@serialisable
class MambaState(NamedTuple):
    """The past inputs of Mamba's convolution, oldest first, and the state of its state space."""

    conv_state: Array
    ssm_state: Array


class _Drive(NamedTuple):
    dt: Array
    u: Array
    b: Array
    c: Array


@dataclasses.dataclass(frozen=True, repr=False)
class MambaCell(Mixer):
    """The mixer of Mamba (Gu and Dao 2023), without the block's normalisation and residual.

        p, z = in_proj(x)
        u = silu(conv1d(the last d_conv values of p))
        r, B, C = x_proj(u)
        Δ = softplus(dt_proj(r))          A = −exp(A_log)
        h′ = exp(Δ A) h + Δ u Bᵀ
        y = out_proj((h′ C + D u) silu(z))

    With E = expand · I and N = d_state, the state is `MambaState(conv_state, ssm_state)`: the past
    values of p, oldest first, `(d_conv − 1, E)`, and h, `(E, N)`. The output has I features. With
    `parallel=True` the chunks of a sequence run side by side, with no iteration.

    The options, the params and their initial values are those of `mamba_ssm.Mamba`. The params are
    `A_log (E, N)`, `D (E,)`, and a dict with a `weight` and perhaps a `bias` for each of
    `in_proj (2E, I)`, `conv1d (E, 1, d_conv)`, `x_proj (dt_rank + 2N, E)`, `dt_proj (E, dt_rank)`
    and `out_proj (I, E)`. So a checkpoint's `in_proj.weight` is `params["in_proj"]["weight"]`:

        def read(path, _):
            name = jax.tree_util.keystr(path, simple=True, separator=".")
            return jnp.asarray(checkpoint["backbone.layers.0.mixer." + name])

        params = jax.tree.map_with_path(read, params)

    Args:
        input_size: I, the authors' `d_model`.
        d_state: N, the size of each channel's state.
        d_conv: The number of steps that the convolution sees.
        expand: The number of channels for each input feature.
        dt_rank: The size of r; `"auto"` is ⌈I / 16⌉.
        dt_min: Δ starts log-uniform from this to `dt_max`.
        dt_max: See `dt_min`.
        dt_init: Whether `dt_proj`'s weight starts `"random"`, on ±dt_scale / √dt_rank, or
            `"constant"` at the upper bound.
        dt_scale: See `dt_init`.
        dt_init_floor: The least Δ to start from.
        conv_bias: Whether `conv1d` has a bias.
        bias: Whether `in_proj` and `out_proj` have one.

    Example:
        >>> cell = jc.MambaCell(2, d_state=4)
        >>> params, state = jc.setup(jax.random.key(0), cell)
        >>> ys, state = jc.Recurrence(cell)(params, state, jnp.ones((5, 2)))  # a prompt
        >>> y, state = cell(params, state, ys[-1])  # and one step more
        >>> y.shape, state.conv_state.shape, state.ssm_state.shape
        ((2,), (3, 4), (4, 4))
    """

    input_size: int
    _: dataclasses.KW_ONLY
    d_state: int = 16
    d_conv: int = 4
    expand: float = 2
    dt_rank: int | str = "auto"
    dt_min: float = 0.001
    dt_max: float = 0.1
    dt_init: str = "random"
    dt_scale: float = 1.0
    dt_init_floor: float = 1e-4
    conv_bias: bool = True
    bias: bool = False

    _state_type = MambaState

    def __post_init__(self) -> None:
        check_count(self, input_size=self.input_size, d_state=self.d_state, d_conv=self.d_conv)
        if self.dt_rank != "auto":
            check_count(self, dt_rank=self.dt_rank)
        check_number(self, expand=self.expand, dt_min=self.dt_min, dt_max=self.dt_max)
        check_number(self, zero=True, dt_scale=self.dt_scale, dt_init_floor=self.dt_init_floor)
        check_whole(self, "expand", self.expand, self.input_size)
        check_choice(self, "dt_init", self.dt_init, ("random", "constant"))
        check_flag(self, conv_bias=self.conv_bias, bias=self.bias)
        if self.dt_min > self.dt_max:
            raise ValueError(
                f"{name_of(self)}: expected dt_min ≤ dt_max, got {self.dt_min} and {self.dt_max}."
            )

    def init(self, key: Array, dtype: DType = jnp.float32) -> Params:
        """Draw the params."""
        size, channels, rank = self.input_size, self._channels, self._rank
        keys = jax.random.split(key, 6)
        dt_weight = draw_layer(keys[0], (channels, rank), dtype)["weight"]
        if self.dt_init == "constant":
            dt_weight = jnp.full_like(dt_weight, rank**-0.5)
        bounds = self.dt_min, self.dt_max, self.dt_init_floor
        rates = jnp.arange(1, self.d_state + 1, dtype=real_dtype(widened(dtype)))
        return {
            "in_proj": draw_layer(keys[1], (2 * channels, size), dtype, self.bias),
            "conv1d": draw_layer(keys[2], (channels, 1, self.d_conv), dtype, self.conv_bias),
            "x_proj": draw_layer(keys[3], (rank + 2 * self.d_state, channels), dtype),
            "dt_proj": {
                "weight": float(self.dt_scale) * dt_weight,
                "bias": draw_dt_bias(keys[4], channels, dtype, *bounds),
            },
            "A_log": jnp.tile(jnp.log(rates), (channels, 1)).astype(dtype),
            "D": jnp.ones(channels, dtype),
            "out_proj": draw_layer(keys[5], (size, channels), dtype, self.bias),
        }

    def init_state(self, params: Params, x: Array | None = None) -> MambaState:
        """The initial state: zeros."""
        shapes = (self.d_conv - 1, self._channels), (self._channels, self.d_state)
        return MambaState(*(jnp.zeros(shape, jnp.float32) for shape in shapes))

    @property
    def _channels(self) -> int:
        return round(self.expand * self.input_size)

    @property
    def _rank(self) -> int:
        return math.ceil(self.input_size / 16) if self.dt_rank == "auto" else int(self.dt_rank)

    def _project(self, params: Params, x: Array) -> tuple[Array, Array]:
        p, z = jnp.split(linear(params["in_proj"], x), 2)
        return p, z

    def _conv(self, params: Params) -> Params:
        return params["conv1d"]

    def _drive(self, params: Params, u: Array, bypass: Array) -> _Drive:
        r, b, c = jnp.split(linear(params["x_proj"], u), [self._rank, self._rank + self.d_state])
        return _Drive(jax.nn.softplus(linear(params["dt_proj"], r)), u, b, c)

    def _advance(self, params: Params, memory: Array, drive: _Drive) -> tuple[Array, Array]:
        return _selective_step(_rates(params, memory.dtype), memory, drive, channel_axis=0)

    def _advance_all(
        self, params: Params, memory: Array, drives: _Drive, reset: Array | None, initial: Any
    ) -> tuple[Array, Array]:
        first = None if reset is None else initial.T
        last, reads = _selective_scan(
            _rates(params, memory.dtype).T, memory.T, drives, reset, first
        )
        return last.T, reads

    def _output(self, params: Params, read: Array, u: Array, bypass: Array) -> Array:
        y = read + params["D"].astype(u.dtype) * u
        return linear(params["out_proj"], y * jax.nn.silu(bypass))


def _rates(params: Params, dtype: DType) -> Array:
    """A."""
    return -jnp.exp(params["A_log"].astype(dtype))


def _selective_step(a: Array, h: Array, drive: _Drive, channel_axis: int) -> tuple[Array, Array]:
    """h′ and h′ C, where A and h have their channels along that axis."""
    dt, u = (jnp.expand_dims(vector, 1 - channel_axis) for vector in (drive.dt, drive.u))
    h = jnp.exp(dt * a) * h + dt * u * jnp.expand_dims(drive.b, channel_axis)
    return h, jnp.tensordot(drive.c, h, (0, 1 - channel_axis), precision="highest")


def _selective_scan(
    a: Array, h: Array, drives: _Drive, reset: Array | None, initial: Any
) -> tuple[Array, Array]:
    """The last h and every h′ C, in about 3√T rounds. Channels come last, which is faster.

    All chunks run at once from zero, which shows what each adds to h. That gives h before each, and
    they run again from there. No decay is divided by, and the values need no (T, N, E) array.
    """

    def within(h: Array, step: tuple[_Drive, Array | None]) -> tuple[Array, Array]:
        drive, fresh = step
        h = h if fresh is None else select(fresh, initial, h)
        return _selective_step(a, h, drive, channel_axis=1)

    def across(h: Array, chunk: tuple[Array, Array, Array | None]) -> tuple[Array, Array]:
        dt, added, cut = chunk
        # Both are cleared, or NaN in either would cross the reset in the other's gradient.
        dt, kept = (dt, h) if cut is None else select(cut, (0, 0), (dt, h))
        return jnp.exp(dt[None] * a) * kept + added, h

    length = drives.dt.shape[0]
    size = math.isqrt(_USUAL_LENGTH if jax.export.is_symbolic_dim(length) else length)
    drives, reset = in_chunks((drives, reset), size)
    run = functools.partial(jax.lax.scan, jax.checkpoint(within, prevent_cse=False))
    added, _ = jax.vmap(run, (None, 0))(jnp.zeros_like(h), (drives, reset))
    cut = None if reset is None else reset.any(1)
    last, starts = jax.lax.scan(across, h, (drives.dt.sum(1), added, cut))
    _, reads = jax.vmap(run)(starts, (drives, reset))
    return last, from_chunks(reads, length)
