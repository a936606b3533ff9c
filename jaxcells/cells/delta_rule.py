"""The gated delta rule of one head: a step, and a whole sequence in chunks.

Within a chunk, the corrections δ that the steps write solve one triangular system, so only the
memory between chunks is sequential (Yang, Kautz and Hatamizadeh, arXiv:2412.06464).
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular

from jaxcells.cells.mixer import in_chunks
from jaxcells.core.placement import select

# The work of a step grows with the chunk. On a CPU, 8 and 32 steps were both slower.
_CHUNK = 16
# exp of it is 0 in every dtype, and unlike −∞ it may be multiplied by 0.
_FORGOTTEN = -1e3


class Drive(NamedTuple):
    """The query, key and value, the rate β of writing, and the logarithm g of the decay."""

    q: Array
    k: Array
    v: Array
    beta: Array
    g: Array


def delta_step(memory: Array, drive: Drive) -> tuple[Array, Array]:
    """The new memory, `(keys, values)`, and what the query reads from it."""
    q, k, v, beta, g = drive
    with jax.default_matmul_precision("highest"):
        decay = jnp.exp(g)
        memory = decay * memory + jnp.outer(k, beta * (v - decay * (k @ memory)))
        return memory, q @ memory


def delta_sequence(
    memory: Array, drives: Drive, reset: Array | None, initial: Any
) -> tuple[Array, Array]:
    """The last memory and all that is read. Where `reset` is true, a step starts from `initial`."""
    drives = drives._replace(g=jnp.maximum(drives.g, _FORGOTTEN))
    # A product over a chunk would carry NaN to earlier steps and across a reset, as 0 × NaN. So it
    # is taken out, and put back where the steps would have carried it.
    length = len(drives.g)
    broken = ~jnp.stack([jnp.isfinite(a).reshape(length, -1).all(1) for a in drives]).all(0)
    steps = jnp.arange(length)
    latest = jnp.where(broken, steps, jnp.where(jnp.isfinite(memory).all(), -2, -1))
    spoilt = jax.lax.cummax(latest) >= (
        -1 if reset is None else jax.lax.cummax(jnp.where(reset, steps, -1))
    )
    drives = select(broken, jax.tree.map(jnp.zeros_like, drives), drives)
    memory = jnp.where(jnp.isfinite(memory), memory, 0)
    with jax.default_matmul_precision("highest"):
        last, reads = _chunked(memory, drives, reset, initial)
    return select(spoilt[-1], jnp.nan, last), select(spoilt, jnp.nan, reads)


class _Chunk(NamedTuple):
    """A chunk as affine maps of the memory S before it."""

    u: Array  # δ = u − w S
    w: Array
    queries: Array  # reads = queries S + attention δ + read
    attention: Array
    read: Any
    decay: Array  # S′ = decay S + keysᵀ δ + restarted · initial
    keys: Array
    restarted: Any


def _chunked(
    memory: Array, drives: Drive, reset: Array | None, initial: Any
) -> tuple[Array, Array]:
    def across(memory: Array, chunk: _Chunk) -> tuple[Array, Array]:
        delta = chunk.u - chunk.w @ memory
        reads = chunk.queries @ memory + chunk.attention @ delta
        memory = chunk.decay * memory + chunk.keys.T @ delta
        if reset is None:
            return memory, reads
        return memory + chunk.restarted * initial, reads + chunk.read

    length = len(drives.g)
    size = min(length, _CHUNK)
    drives, reset = in_chunks((drives, reset), size)
    chunks = jax.vmap(_solved, (0, 0, None))(drives, reset, initial)
    last, reads = jax.lax.scan(across, memory, chunks)
    return last, reads.reshape(-1, reads.shape[-1])[:length]


def _solved(drives: Drive, reset: Array | None, initial: Any) -> _Chunk:
    q, k, v, beta, g = drives
    sees = jnp.tri(len(g), dtype=bool)  # Step i sees step j.
    if reset is not None:
        episode = jnp.cumsum(reset, dtype=jnp.int32)
        sees &= episode[:, None] == episode[None]
    # Each decay is summed over its own steps. As a difference of two running sums, it would lose
    # its digits after a strong decay.
    summing = sees.astype(g.dtype)
    between = summing * jnp.exp(summing @ (g[:, None] * jnp.tri(len(g), k=-1, dtype=g.dtype)))
    decay = jnp.exp(summing @ g)[:, None]  # of the memory that the step's episode began with
    read = restarted = None
    if reset is not None:
        fresh = jnp.where(episode[:, None] > 0, decay, 0)
        v, read, restarted = v - fresh * (k @ initial), fresh * (q @ initial), fresh[-1, 0]
        decay = jnp.where(episode[:, None] > 0, 0, decay)
    system = beta[:, None] * between * (k @ k.T)
    inverse = solve_triangular(
        system, jnp.eye(len(g), dtype=g.dtype), lower=True, unit_diagonal=True
    )
    u, w = inverse @ (beta[:, None] * v), inverse @ (beta[:, None] * decay * k)
    keys = between[-1, :, None] * k
    return _Chunk(u, w, decay * q, between * (q @ k.T), read, decay[-1, 0], keys, restarted)
