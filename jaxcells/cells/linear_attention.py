"""Gated linear attention of one head, over a whole sequence in chunks.

    S′ = exp(g) S + k δᵀ        read = S′ᵀq

In Mamba-2 and the mLSTM δ is the value v. By the delta rule it is β (v − exp(g) Sᵀk), and those of
a chunk solve one triangular system. Either way a chunk is a few matrix products, and only the
memory between chunks is sequential (Dao and Gu, arXiv:2405.21060; Yang, Kautz and Hatamizadeh,
arXiv:2412.06464).
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular

from jaxcells._jax.failed import finite_part
from jaxcells.cells.chunks import chunk_size, from_chunks, in_chunks

# exp of it is 0 in every dtype, and unlike −∞ it may be multiplied by 0.
_FORGOTTEN = -1e3


class Drive(NamedTuple):
    """The query, key and value, the logarithm g of the decay, and the delta rule's rate β."""

    q: Array
    k: Array
    v: Array
    g: Array
    beta: Array | None = None


def attend(
    memory: Array, drives: Drive, reset: Array | None, initial: Array | None, *, chunk: int
) -> tuple[Array, Array]:
    """The last memory, `(keys, values)`, and all that is read, with `chunk` steps to a chunk.

    Where `reset` is true, a step starts from `initial`. A drive of zeros holds the memory.
    """
    drives = drives._replace(g=jnp.maximum(drives.g, _FORGOTTEN))
    length = drives.g.shape[0]
    # A product over a chunk would carry NaN to the wrong steps and across a reset, as 0 × NaN. So
    # it is kept out, be it in a value, a tangent or a cotangent, and goes round by a sum of zeros.
    zeros = sum(jax.vmap(_zero_or_nan)(part) for part in jax.tree.leaves(drives))
    if reset is not None and initial is not None:
        zeros += jnp.where(reset, _zero_or_nan(initial), 0)
    first = _zero_or_nan(memory)
    memory, drives, initial = jax.tree.map(finite_part, (memory, drives, initial))
    drives, reset, zeros = in_chunks((drives, reset, zeros), chunk_size(length, chunk))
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
    """A chunk as affine maps of the memory S before it, or of `initial` after a reset."""

    u: Array  # δ = u − w S
    w: Array | None
    queries: Array  # reads = queries S + attention δ
    attention: Array
    decay: Array  # S′ = decay S + keysᵀ δ
    keys: Array
    anew: Array  # whether there was a reset by each step
    lasting: Array  # whether there is none after it


def _chunked(
    memory: Array, drives: Drive, reset: Array | None, initial: Array | None
) -> tuple[Array, Array]:
    within, across = functools.partial(_within, initial), functools.partial(_across, initial)
    if drives.beta is not None:  # The triangular systems of all chunks are solved side by side.
        return jax.lax.scan(across, memory, jax.vmap(within)(drives, reset))

    # A gradient forms each chunk again, which is as fast as keeping it and takes less memory.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def both(memory: Array, given: tuple[Drive, Array | None]) -> tuple[Array, Array]:
        return across(memory, within(*given))

    return jax.lax.scan(both, memory, (drives, reset))


def _across(initial: Array | None, memory: Array, chunk: _Chunk) -> tuple[Array, Array]:
    """The memory after a chunk, and what its steps read."""
    q, k = chunk.queries, chunk.keys
    delta = chunk.u if chunk.w is None else chunk.u - chunk.w @ memory
    within = chunk.attention @ delta
    if initial is None:
        recalled = q @ memory
    else:  # Both factors of a product are masked, or an overflow would cross a reset as 0 × ∞.
        recalled = jnp.where(chunk.anew, q @ initial, jnp.where(chunk.anew, 0, q) @ memory)
        k, delta = (jnp.where(chunk.lasting, factor, 0) for factor in (k, delta))
        memory = jnp.where(chunk.anew[-1, 0], initial, memory)
    return chunk.decay * memory + k.T @ delta, recalled + within


def _within(initial: Array | None, drives: Drive, reset: Array | None) -> _Chunk:
    """All of a chunk that does not depend on the memory before it."""
    q, k, v, g, beta = drives
    sees, restarted = _episodes(reset, len(g))
    anew, g = restarted[:, None], g[:, None]

    def decay_over(terms: Array) -> Array:
        # Each is summed over its own steps. As a difference of two running sums, it would lose its
        # digits after a strong decay. A cotangent that overflows goes round, to its own step.
        return jnp.exp(finite_part(sees.astype(g.dtype) @ terms, of_cotangent=True) + 0 * g)

    between = jnp.where(sees, decay_over(g * jnp.tri(len(g), k=-1, dtype=g.dtype)), 0)
    decay = decay_over(g)  # of the memory that the step's episode began with
    attention = between * jnp.where(sees, q @ k.T, 0)
    keys, lasting = between[-1, :, None] * k, sees[-1, :, None]
    chunk = _Chunk(v, None, decay * q, attention, decay[-1, 0], keys, anew, lasting)
    if beta is None:
        return chunk
    if initial is not None:
        v, decay = v - jnp.where(anew, decay, 0) * (k @ initial), jnp.where(anew, 0, decay)
    system = beta[:, None] * between * (k @ k.T)
    inverse = solve_triangular(
        system, jnp.eye(len(g), dtype=g.dtype), lower=True, unit_diagonal=True
    )
    return chunk._replace(u=inverse @ (beta[:, None] * v), w=inverse @ (beta[:, None] * decay * k))
