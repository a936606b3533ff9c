"""Normal numbers that depend only on a key, the number of the step and that of the noise.

So a block's can be drawn again, and no way of cutting the steps into blocks changes the path.
Any change here changes every user's paths.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcells.core.types import DType

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)


def seed_of(key: Array) -> Array:
    """Two words, from a key of any kind. An "rbg" key's own draws would change under `vmap`."""
    words = jax.random.key_data(key)
    key = jax.random.wrap_key_data(jnp.resize(words, (2,)), impl="threefry2x32")
    for word in words[2:]:
        key = jax.random.fold_in(key, word)
    return jax.random.bits(key, (2,), jnp.uint32)


def normals(seed: Array, steps: Array, noises: int, dtype: DType) -> Array:
    """A row of standard normal numbers for each step; float64 refines those of float32."""
    counters = steps.astype(jnp.uint32)[:, None], jnp.arange(noises, dtype=jnp.uint32)[None]
    high, low = threefry(seed, *counters)
    bits = jnp.finfo(dtype).nmant
    if bits < 32:
        level = (high >> (32 - bits)).astype(dtype)
    else:
        level = high.astype(dtype) * 2.0 ** (bits - 32) + (low >> (64 - bits)).astype(dtype)
    # The middles of 2**bits equal parts of (−1, 1), which are exact and so never reach an end.
    return 2**0.5 * jax.lax.erf_inv((level + 0.5) * 2.0 ** (1 - bits) - 1)


def threefry(seed: Array, first: Array, second: Array) -> tuple[Array, Array]:
    """Threefry-2x32 with 20 rounds (Salmon et al. 2011), which is JAX's own generator.

    On a CPU, JAX's is a loop that passes through memory, and took most of the time of a solve.
    """
    keys = seed[0], seed[1], seed[0] ^ seed[1] ^ np.uint32(0x1BD11BDA)
    first, second = first + keys[0], second + keys[1]
    for i in range(1, 6):
        for places in _ROTATIONS[1 - i % 2]:
            first += second
            second = first ^ (second << places | second >> (32 - places))
        first, second = first + keys[i % 3], second + keys[(i + 1) % 3] + np.uint32(i)
    return first, second
