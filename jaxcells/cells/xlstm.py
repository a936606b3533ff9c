"""The two cells of xLSTM, whose input gates are exponential."""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.nn import log_sigmoid, sigmoid

from jaxcells.cells.base import RNNCellBase, affine
from jaxcells.cells.chunks import chunk_size, from_chunks, in_chunks
from jaxcells.cells.linear_attention import Drive, attend
from jaxcells.core.cell import Breaks, Cell
from jaxcells.core.checks import check_count, name_of
from jaxcells.core.initializers import draw
from jaxcells.core.placement import at_least_float32, select
from jaxcells.core.serving import serialisable
from jaxcells.core.types import DType, GateInitializers, Params, Shape

# What the authors' code adds to the denominator of the mLSTM.
_EPSILON = 1e-6
# Steps to a chunk. More add to the work of each step; fewer make a gradient keep more memories.
_CHUNK = 64


@serialisable
class SLSTMState(NamedTuple):
    """The output `h`, memory `c`, normaliser `n` and stabiliser `m` of an sLSTM."""

    h: Array
    c: Array
    n: Array
    m: Array


@serialisable
class MLSTMState(NamedTuple):
    """The matrix memory `c`, normaliser `n` and stabiliser `m` of each head of an mLSTM."""

    c: Array
    n: Array
    m: Array


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class _HeadedCell(RNNCellBase, Cell):
    """A cell whose units are divided evenly, and in order, among `num_heads` heads."""

    num_heads: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count(self, num_heads=self.num_heads)
        if self.hidden_size % self.num_heads:
            raise ValueError(
                f"{name_of(self)}: expected num_heads to divide hidden_size={self.hidden_size}, "
                f"got {self.num_heads}."
            )

    @property
    def _head_size(self) -> int:
        return self.hidden_size // self.num_heads


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class SLSTMCell(_HeadedCell):
    """The xLSTM cell with a scalar memory (Beck et al. 2024).

        i, f, z, o = W x + b_ih + U h + b_hh
        m′ = max(log σ(f) + m, i)
        α = exp(log σ(f) + m − m′)        β = exp(i − m′)
        c′ = α c + β tanh(z)              n′ = α n + β
        h′ = σ(o) c′ / n′

    A unit with n = 0, as at the start, has an empty memory: there m′ = i and α = 0. From then on
    n ≥ 1. The step has a kink where the arguments of max cross.

    The authors' code starts the bias of f at 5 for the first unit of each head, falling to −7 for
    the last. Here it is drawn like the others; `init_bias` takes an initialiser for each gate.

    The state is `SLSTMState(h, c, n, m)`, each `(H,)`, and the output is `h`. The params are
    `weight_ih (4H, I)`, `weight_hh (4H, H/N)`, `bias_ih (4H,)` and `bias_hh (4H,)`, in the gate
    order i, f, z, o. The other shared options are as for `RNNCell`.

    Args:
        num_heads: N, which must divide H. U is block-diagonal: a row of `weight_hh` reads only
            the H/N units of its own head.
        train_state: Whether the initial `h` is a param, `hidden_state (H,)`. The memory always
            starts empty, since a trained n could turn negative and bring n′ to 0.

    Example:
        >>> cell = jc.SLSTMCell(2, 4, num_heads=2)
        >>> params, state = jc.setup(jax.random.key(0), cell)
        >>> params["weight_hh"].shape
        (16, 2)
        >>> y, state = cell(params, state, jnp.full(2, 1e4))
        >>> print(np.isfinite(y).all(), state.n)  # m keeps exp(i) from overflowing.
        True [1. 1. 1. 1.]
    """

    _gates = 4

    def step(self, params: Params, state: SLSTMState, x: Array) -> tuple[Array, SLSTMState]:
        """Return the output and the new state of one sample."""
        heads, size = self.num_heads, self._head_size
        blocks = params["weight_hh"].reshape(4, heads, size, size)
        from_h = jnp.einsum("gkuv,kv->gku", blocks, state.h.reshape(heads, size)).reshape(-1)
        i, f, z, o = jnp.split(affine(params, "ih", x) + from_h + params.get("bias_hh", 0), 4)
        keep, write, m = _stabilised_gates(i, f, jnp.where(state.n == 0, -jnp.inf, state.m))
        c, n = keep * state.c + write * jnp.tanh(z), keep * state.n + write
        h = sigmoid(o) * c / n
        return h, SLSTMState(h, c, n, m)

    def _state_from(self, parts: list[Array]) -> SLSTMState:
        (h,) = parts  # With no `_state_type`, `RNNCellBase` makes and trains `h` alone.
        return SLSTMState(h, *(jnp.zeros_like(h) for _ in range(3)))

    def _draw(self, key: Array, dtype: DType) -> dict[str, Array]:
        shared, own = jax.random.split(key)
        blocks = self._block(own, dtype, "init_recurrent_weight", self._head_size)
        return super()._draw(shared, dtype) | {"weight_hh": blocks}


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class MLSTMCell(_HeadedCell):
    """The xLSTM cell with a matrix memory (Beck et al. 2024).

    Each head has vectors q, k, v, o of size d = H/N, and scalars i, f:

        q, k, v, o, i, f = W x + b_ih
        m′ = max(log σ(f) + m, i)
        α = exp(log σ(f) + m − m′)        β = exp(i − m′)
        c′ = α c + β k vᵀ / √d            n′ = α n + β k / √d
        y = σ(o) c′ᵀq / (max(|n′·q|, exp(−m′)) + 10⁻⁶)

    This is the cell alone, without the convolution and normalisation of the paper's block. The
    step has kinks where the arguments of a max cross. With `parallel=True` it runs in chunks, with
    no iteration, and gives the step's m.

    In that block, the authors' code reads i and f from q, k and v, and starts both with zero
    weights, the bias of i near 0, and that of f from 3 to 6 across the heads, for a long memory.
    Here every gate reads x and is drawn alike, so σ(f) starts near ½. For their start:

        zeros, normal = jax.nn.initializers.zeros, jax.nn.initializers.normal(0.1)
        forget = lambda key, shape, dtype: jnp.linspace(3, 6, *shape, dtype=dtype)
        MLSTMCell(..., init_weight=(None,) * 4 + (zeros, zeros),
                  init_bias=(None,) * 4 + (normal, forget))

    The state is `MLSTMState(c, n, m)`, of shapes `(N, d, d)`, `(N, d)` and `(N,)`; it has no `h`.
    The output joins the heads' y, and has H features. The params are `weight_ih (4H + 2N, I)` and
    `bias_ih (4H + 2N,)`, in the gate order q, k, v, o (H rows each), i, f (N rows each).
    `train_state` adds `memory`, `initial_n` and `initial_m`. There is no recurrent weight, so
    `init_recurrent_weight` is refused. The other shared options are as for `RNNCell`.

    Args:
        num_heads: N, which must divide H.

    Example:
        >>> cell = jc.MLSTMCell(2, 4, num_heads=1)
        >>> params, state = jc.setup(jax.random.key(0), cell)
        >>> y, state = cell(params, state, jnp.ones(2))
        >>> print(state.c.shape, np.linalg.matrix_rank(state.c[0], tol=1e-5))  # one k vᵀ so far
        (1, 4, 4) 1
    """

    _state_type = MLSTMState

    def step(self, params: Params, state: MLSTMState, x: Array) -> tuple[Array, MLSTMState]:
        """Return the output and the new state of one sample."""
        q, k, v, o, i, f = self._gates_of(params, x)
        keep, write, m = _stabilised_gates(i, f, state.m)
        k = write[:, None] * k
        c = keep[:, None, None] * state.c + k[:, :, None] * v[:, None, :]
        n = keep[:, None] * state.n + k
        read = jnp.einsum("kuv,ku->kv", c, q, precision="highest")
        return _output(o, read, (n * q).sum(-1), m), MLSTMState(c, n, m)

    def _sequence_form(
        self, params: Params, state: MLSTMState, xs: Array, breaks: Breaks
    ) -> tuple[Array, MLSTMState]:
        """Once m is known at each step, c is linear attention, and n is that for a value of 1."""

        def joined(state: MLSTMState) -> Array:
            return jnp.concatenate([state.c, state.n[..., None]], -1)

        gates = jax.vmap(functools.partial(self._gates_of, params))(xs)
        (q, k, v, o, i, f), state, breaks = at_least_float32((gates, state, breaks))
        before = _stabilisers(i, f, state.m, breaks)
        g, log_write, m = _log_gates(i, f, before)
        ones = jnp.ones_like(v[..., :1])
        drives = Drive(q, jnp.exp(log_write)[..., None] * k, jnp.concatenate([v, ones], -1), g)
        last_m = m[-1]
        if breaks.keep is not None:
            drives = select(breaks.keep, drives, jax.tree.map(jnp.zeros_like, drives))
            last_m = select(breaks.keep[-1], last_m, before[-1])
        initial = None if breaks.reset is None else joined(breaks.initial)
        heads = jax.vmap(functools.partial(attend, chunk=_CHUNK), (0, 1, None, 0), (0, 1))
        last, reads = heads(joined(state), drives, breaks.reset, initial)
        ys = jax.vmap(_output)(o, reads[..., :-1], reads[..., -1], m)
        return ys, MLSTMState(last[..., :-1], last[..., -1], last_m)

    def _gates_of(self, params: Params, x: Array) -> tuple[Array, ...]:
        """q, k / √d, v, o, i and f, each by head."""
        heads, size = self.num_heads, self._head_size
        vectors, scalars = jnp.split(affine(params, "ih", x), [4 * self.hidden_size])
        q, k, v, o = vectors.reshape(4, heads, size)
        return q, k / math.sqrt(size), v, o, *scalars.reshape(2, heads)

    def _gate_counts(self) -> dict[str, int]:
        return {"init_weight": 6, "init_recurrent_weight": 0, "init_bias": 6}

    def _state_shapes(self) -> dict[str, Shape]:
        heads, size = self.num_heads, self._head_size
        return {"c": (heads, size, size), "n": (heads, size), "m": (heads,)}

    def _draw(self, key: Array, dtype: DType) -> dict[str, Array]:
        size, keys = self.hidden_size, jax.random.split(key)
        rows = (size,) * 4 + (self.num_heads,) * 2

        def gates(key: Array, init: GateInitializers, *columns: int) -> Array:
            each = init if isinstance(init, tuple) else (init,) * len(rows)
            blocks = zip(jax.random.split(key, len(rows)), each, rows, strict=True)
            return jnp.concatenate([draw(k, i, (n, *columns), dtype, size) for k, i, n in blocks])

        params = {"weight_ih": gates(keys[0], self.init_weight, self.input_size)}
        if self.use_bias:
            params["bias_ih"] = gates(keys[1], self.init_bias)
        return params


def _stabilised_gates(i: Array, f: Array, m: Array) -> tuple[Array, Array, Array]:
    """α, β and m′: the gates σ(f) exp(m) and exp(i), divided by the larger, which is exp(m′)."""
    log_keep, log_write, m = _log_gates(i, f, m)
    return jnp.exp(log_keep), jnp.exp(log_write), m


def _log_gates(i: Array, f: Array, m: Array) -> tuple[Array, Array, Array]:
    """log α, log β and m′."""
    kept = log_sigmoid(f) + m
    m = jnp.maximum(kept, i)
    return kept - m, i - m, m


def _stabilisers(i: Array, f: Array, m: Array, breaks: Breaks) -> Array:
    """The m that each step starts from.

    A chunk maps m to max(m + Σ log σ(f), b). All chunks run at once from −∞, which shows each one's
    b. That gives m before each, and they run again from there.
    """

    def within(m: Array, step: tuple[Array, Array, Array, Array | None]) -> tuple[Array, Array]:
        i, log_f, keep, reset = step
        m = m if reset is None else select(reset, breaks.initial.m, m)
        return select(keep, jnp.maximum(log_f + m, i), m), m

    def across(m: Array, chunk: tuple[Array, Array, Array | None]) -> tuple[Array, Array]:
        decay, b, cut = chunk
        kept = decay + m if cut is None else select(cut, -jnp.inf, decay + m)
        return jnp.maximum(kept, b), m

    length = i.shape[0]
    keep = jnp.ones(length, bool) if breaks.keep is None else breaks.keep
    steps = i, select(keep, log_sigmoid(f), 0), keep, breaks.reset
    _, log_f, _, reset = chunks = in_chunks(steps, chunk_size(length, _CHUNK))
    run = functools.partial(jax.lax.scan, within)
    b, _ = jax.vmap(run, (None, 0))(jnp.full_like(m, -jnp.inf), chunks)
    _, starts = jax.lax.scan(across, m, (log_f.sum(1), b, None if reset is None else reset.any(1)))
    return from_chunks(jax.vmap(run)(starts, chunks)[1], length)


def _output(o: Array, read: Array, overlap: Array, m: Array) -> Array:
    """The mLSTM's y, given c′ᵀq and n′·q of each head."""
    return (sigmoid(o) * read * _gain(overlap, m)[:, None]).reshape(-1)


def _gain(overlap: Array, m: Array) -> Array:
    """1 / (max(|overlap|, exp(−m)) + ε), also where exp(−m) would overflow.

    The fraction is expanded by exp(shift). That cancels, so it needs no derivative.
    """
    shift = jax.lax.stop_gradient(jnp.minimum(m, 0))
    scale = jnp.exp(shift)
    return scale / (jnp.maximum(scale * jnp.abs(overlap), jnp.exp(shift - m)) + scale * _EPSILON)
