"""The gated delta rule of one head: a step, and a whole sequence in chunks.

Within a chunk, the corrections δ that the steps write solve one triangular system, so only the
memory between chunks is sequential (Yang, Kautz and Hatamizadeh, arXiv:2412.06464).
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular

from jaxcells._jax.failed import finite_part
from jaxcells.cells.mixer import from_chunks, in_chunks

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
    length = drives.g.shape[0]
    size = _CHUNK if jax.export.is_symbolic_dim(length) else min(length, _CHUNK)
    # A product over a chunk would carry NaN to the wrong steps and across a reset, as 0 × NaN. So
    # it is kept out, be it in a value, a tangent or a cotangent, and goes round by a sum of zeros.
    zeros = sum(jax.vmap(_zero_or_nan)(part) for part in drives)
    if reset is not None:
        zeros += jnp.where(reset, _zero_or_nan(initial), 0)
    first = _zero_or_nan(memory)
    memory, drives, initial = jax.tree.map(finite_part, (memory, drives, initial))
    drives, reset, zeros = in_chunks((drives, reset, zeros), size)
    with jax.default_matmul_precision("highest"):
        last, reads = _chunked(memory, drives, reset, initial)
    # Squared, so that a NaN value has a NaN derivative.
    spoilt = _running_sums(first, zeros, reset) ** 2
    reads = finite_part(reads, of_cotangent=True) + spoilt[..., None]
    return finite_part(last, of_cotangent=True) + spoilt[-1, -1], from_chunks(reads, length)


def _zero_or_nan(array: Array) -> Array:
    return (0 * array).sum()


def _running_sums(first: Array, terms: Array, reset: Array | None) -> Array:
    """`first` plus the `terms` up to each step of each chunk. A reset starts the sum anew."""

    def across(total: Array, chunk: tuple[Array, Array | None]) -> tuple[Array, Array]:
        terms, reset = chunk
        sees, restarted = _episodes(reset, len(terms))
        sums = jnp.where(sees, terms[None], 0).sum(1) + jnp.where(restarted, 0, total)
        return sums[-1], sums

    return jax.lax.scan(across, first, (terms, reset))[1]


def _episodes(reset: Array | None, size: int) -> tuple[Array, Array]:
    """Within a chunk, whether step i sees step j, and whether there was a reset by step i."""
    episode = jnp.zeros(size, jnp.int32) if reset is None else jnp.cumsum(reset, dtype=jnp.int32)
    return jnp.tri(size, dtype=bool) & (episode[:, None] == episode[None]), episode > 0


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

    chunks = jax.vmap(_solved, (0, 0, None))(drives, reset, initial)
    return jax.lax.scan(across, memory, chunks)


def _solved(drives: Drive, reset: Array | None, initial: Any) -> _Chunk:
    q, k, v, beta, g = drives
    sees, anew = _episodes(reset, len(g))
    # Each decay is summed over its own steps. As a difference of two running sums, it would lose
    # its digits after a strong decay.
    summing = sees.astype(g.dtype)
    between = summing * jnp.exp(summing @ (g[:, None] * jnp.tri(len(g), k=-1, dtype=g.dtype)))
    decay = jnp.exp(summing @ g)[:, None]  # of the memory that the step's episode began with
    read = restarted = None
    if reset is not None:
        fresh = jnp.where(anew[:, None], decay, 0)
        v, read, restarted = v - fresh * (k @ initial), fresh * (q @ initial), fresh[-1, 0]
        decay = jnp.where(anew[:, None], 0, decay)
    system = beta[:, None] * between * (k @ k.T)
    inverse = solve_triangular(
        system, jnp.eye(len(g), dtype=g.dtype), lower=True, unit_diagonal=True
    )
    u, w = inverse @ (beta[:, None] * v), inverse @ (beta[:, None] * decay * k)
    keys = between[-1, :, None] * k
    return _Chunk(u, w, decay * q, between * (q @ k.T), read, decay[-1, 0], keys, restarted)
