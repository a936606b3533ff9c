"""Gated DeltaNet."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells.cells.linear_attention import Drive, attend
from jaxcells.cells.mixer import Mixer, check_whole, draw_dt_bias, linear
from jaxcells.cells.normalisation import rms_normalised
from jaxcells.core.checks import check_count, check_flag, check_number, name_of
from jaxcells.core.initializers import draw_layer
from jaxcells.core.placement import real_dtype, widened
from jaxcells.core.serving import serialisable
from jaxcells.core.types import DType, Params

# What the authors' code adds to the squared length of a query or a key.
_EPSILON = 1e-6
# Steps to a chunk. The work of a step grows with it. On a CPU, 8 and 32 were both slower.
_CHUNK = 16


@serialisable
class DeltaNetState(NamedTuple):
    """The past inputs of DeltaNet's convolutions, oldest first, and each head's memory."""

    conv_state: Array
    recurrent_state: Array


@dataclasses.dataclass(frozen=True, repr=False)
class DeltaNetCell(Mixer):
    """The Gated DeltaNet layer (Yang, Kautz and Hatamizadeh 2025), whose memory is a matrix.

    Each head has a query and a key of size K, a value of size V, and scalars α and β:

        q = silu(q_conv1d(the last conv_size values of q_proj(x))), and likewise k and v
        q = q / √(K (|q|² + 10⁻⁶))        k = k / √(|k|² + 10⁻⁶)
        α = exp(−exp(A_log) softplus(a_proj(x) + dt_bias))
        β = σ(b_proj(x))
        S′ = α S + β k (v − α Sᵀk)ᵀ
        o = S′ᵀq
        y = o_proj(o_norm.weight o / √(mean(o²) + norm_eps) silu(g_proj(x)))

    With H = num_heads and G = num_v_heads, the state is `DeltaNetState(conv_state,
    recurrent_state)`: the past projections for q, k and v side by side, oldest first,
    `(conv_size − 1, 2HK + GV)`, and S, `(G, K, V)`. The output has I features. With `parallel=True`
    it runs in the authors' chunked form, with no iteration.

    The options, the params and their initial values are those of the authors' `GatedDeltaNet` in
    flash-linear-attention. The params are `A_log (G,)`, `dt_bias (G,)`, and a dict with a `weight`
    for each of `q_proj` and `k_proj (HK, I)`, `v_proj` and `g_proj (GV, I)`, `a_proj` and
    `b_proj (G, I)`, `q_conv1d` and `k_conv1d (HK, 1, conv_size)`, `v_conv1d (GV, 1, conv_size)`,
    `o_norm (V,)` and `o_proj (I, GV)`. So a checkpoint's `q_proj.weight` is
    `params["q_proj"]["weight"]`, and loads as shown for `MambaCell`. Where a checkpoint has one
    `conv1d`, as OLMo Hybrid's in `transformers` does, split its rows among q, k and v.

    Args:
        input_size: I, the authors' `hidden_size`.
        expand_v: V / K.
        head_dim: K. Default: enough that H K is 0.75 I, as the authors advise.
        num_heads: H. Default: by the same rule if `head_dim` is given; else 6, or as many as leave
            16 numbers to a key.
        num_v_heads: G, a multiple of H, so that G / H neighbours share a query and a key.
            Default: H.
        use_gate: Whether there is the factor with `g_proj`.
        use_short_conv: Whether there are convolutions. If not, `conv_state` has no rows.
        allow_neg_eigval: Whether β is doubled, so that a step can reflect the memory.
        conv_size: The number of steps that the convolutions see.
        conv_bias: Whether each of them has a `bias`.
        norm_eps: Added to the mean square of o.

    Example:
        >>> cell = jc.DeltaNetCell(2, num_heads=1, head_dim=2, use_short_conv=False)
        >>> params, state = jc.setup(jax.random.key(0), cell)
        >>> y, state = cell(params, state, jnp.ones(2))
        >>> y.shape, state.conv_state.shape, state.recurrent_state.shape  # S is (G, K, V).
        ((2,), (0, 8), (1, 2, 4))
    """

    input_size: int
    _: dataclasses.KW_ONLY
    expand_v: float = 2
    head_dim: int | None = None
    num_heads: int | None = None
    num_v_heads: int | None = None
    use_gate: bool = True
    use_short_conv: bool = True
    allow_neg_eigval: bool = False
    conv_size: int = 4
    conv_bias: bool = False
    norm_eps: float = 1e-5

    _state_type = DeltaNetState

    def __post_init__(self) -> None:
        check_count(self, input_size=self.input_size, conv_size=self.conv_size)
        for name in ("head_dim", "num_heads", "num_v_heads"):
            if getattr(self, name) is not None:
                check_count(self, **{name: getattr(self, name)})
        for name in ("use_gate", "use_short_conv", "allow_neg_eigval", "conv_bias"):
            check_flag(self, **{name: getattr(self, name)})
        check_number(self, expand_v=self.expand_v, norm_eps=self.norm_eps)
        check_whole(self, "expand_v", self.expand_v, self._key_size)
        if self._v_heads % self._heads:
            raise ValueError(
                f"{name_of(self)}: expected num_v_heads to be a multiple of "
                f"num_heads={self._heads}, got {self.num_v_heads}."
            )

    def init(self, key: Array, dtype: DType = jnp.float32) -> Params:
        """Draw the params."""
        size, heads, widths = self.input_size, self._v_heads, self._widths
        keys = iter(jax.random.split(key, 12))
        rates = 16 * (1 - jax.random.uniform(next(keys), (heads,), real_dtype(widened(dtype))))
        params = {
            "A_log": jnp.log(rates).astype(dtype),
            "dt_bias": draw_dt_bias(next(keys), heads, dtype, low=0.001, high=0.1, floor=1e-4),
            "o_norm": {"weight": jnp.ones(self._value_size, dtype)},
            "o_proj": draw_layer(next(keys), (size, widths["v"]), dtype),
        }
        gate = {"g": widths["v"]} if self.use_gate else {}
        for name, rows in (widths | {"a": heads, "b": heads} | gate).items():
            params[f"{name}_proj"] = draw_layer(next(keys), (rows, size), dtype)
        for name, rows in widths.items() if self.use_short_conv else ():
            shape = rows, 1, self.conv_size
            params[f"{name}_conv1d"] = draw_layer(next(keys), shape, dtype, self.conv_bias)
        return params

    def init_state(self, params: Params, x: Array | None = None) -> DeltaNetState:
        """The initial state: zeros."""
        past = self.conv_size - 1 if self.use_short_conv else 0, sum(self._widths.values())
        memory = self._v_heads, self._key_size, self._value_size
        return DeltaNetState(jnp.zeros(past, jnp.float32), jnp.zeros(memory, jnp.float32))

    @property
    def _heads(self) -> int:
        keys = 0.75 * self.input_size
        default = math.ceil(keys / self.head_dim) if self.head_dim else min(int(keys / 16), 6)
        return self.num_heads or default or 1

    @property
    def _v_heads(self) -> int:
        return self.num_v_heads or self._heads

    @property
    def _key_size(self) -> int:
        return self.head_dim or math.ceil(0.75 * self.input_size / self._heads)

    @property
    def _value_size(self) -> int:
        return round(self.expand_v * self._key_size)

    @property
    def _widths(self) -> dict[str, int]:
        """The sizes of q, k and v, over all heads."""
        keys = self._heads * self._key_size
        return {"q": keys, "k": keys, "v": self._v_heads * self._value_size}

    def _project(self, params: Params, x: Array) -> tuple[Array, Array]:
        return jnp.concatenate([linear(params[f"{name}_proj"], x) for name in "qkv"]), x

    def _conv(self, params: Params) -> Params:
        if not self.use_short_conv:
            return {}
        convs = (params[f"{name}_conv1d"] for name in "qkv")
        return jax.tree.map(lambda *parts: jnp.concatenate(parts), *convs)

    def _drive(self, params: Params, u: Array, bypass: Array) -> Drive:
        def normalised(vectors: Array) -> Array:
            vectors = vectors.reshape(self._heads, -1)
            vectors *= jax.lax.rsqrt((vectors**2).sum(1, keepdims=True) + _EPSILON)
            return jnp.repeat(vectors, self._v_heads // self._heads, 0)

        q, k, v = jnp.split(u, [self._widths["q"], 2 * self._widths["q"]])
        beta = jax.nn.sigmoid(linear(params["b_proj"], bypass))
        dt = jax.nn.softplus(linear(params["a_proj"] | {"bias": params["dt_bias"]}, bypass))
        return Drive(
            normalised(q) / math.sqrt(self._key_size),
            normalised(k),
            v.reshape(self._v_heads, -1),
            -jnp.exp(params["A_log"].astype(dt.dtype)) * dt,
            2 * beta if self.allow_neg_eigval else beta,
        )

    def _advance(self, params: Params, memory: Array, drive: Drive) -> tuple[Array, Array]:
        return jax.vmap(_delta_step)(memory, drive)

    def _advance_all(
        self, params: Params, memory: Array, drives: Drive, reset: Array | None, initial: Any
    ) -> tuple[Array, Array]:
        head = functools.partial(attend, chunk=_CHUNK)
        return jax.vmap(head, (0, 1, None, 0), (0, 1))(memory, drives, reset, initial)

    def _output(self, params: Params, read: Array, u: Array, bypass: Array) -> Array:
        o = rms_normalised(read, params["o_norm"]["weight"], float(self.norm_eps)).reshape(-1)
        if self.use_gate:
            o *= jax.nn.silu(linear(params["g_proj"], bypass))
        return linear(params["o_proj"], o)


def _delta_step(memory: Array, drive: Drive) -> tuple[Array, Array]:
    """One head's new memory, and what the query reads from it."""
    q, k, v, g, beta = drive
    assert beta is not None
    with jax.default_matmul_precision("highest"):
        decay = jnp.exp(g)
        memory = decay * memory + jnp.outer(k, beta * (v - decay * (k @ memory)))
        return memory, q @ memory
