"""`jac_sparsity="auto"`: reading the pattern of the Jacobian from the operations of f."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcells._jax.program import Program
from jaxcells._jax.values import concrete_or_none, is_inexact, is_traced
from jaxcells.core.extras import require
from jaxcells.core.types import DType
from jaxcells.linalg.sparse.pattern import Pattern

MOST_ENTRIES = 2**25
_INSTEAD = "Pass the pattern itself as jac_sparsity, a SciPy sparse or a boolean matrix."


def detected_pattern(
    owner: str, rhs: Program, constants: Sequence[Array], size: int, dtype: DType
) -> Pattern:
    """A pattern that holds for every t and y."""
    try:
        require("asdex", "sparse")
    except ImportError as error:
        raise type(error)(
            f"{owner}: expected asdex for jac_sparsity='auto', but beside jax {jax.__version__} "
            f"its import gave: {error}\n{_INSTEAD} Or install jaxcells[sparse], which chooses "
            "releases that work together."
        ) from error
    return _detected(owner, rhs, tuple(map(_known, constants)), size, dtype)


def _known(value: Array) -> tuple[jax.ShapeDtypeStruct, bytes | None]:
    """A constant's type, and its value if that can be part of the structure: indices, or zeros."""
    like = jax.typeof(value)
    plain = isinstance(like.dtype, np.dtype) and not is_traced(value)
    numbers = concrete_or_none(value) if plain else None
    structural = numbers is not None and (
        not is_inexact(value) or (numbers.size > 1 and not numbers.all())
    )
    data = np.asarray(numbers, like.dtype).tobytes() if structural else None
    return jax.ShapeDtypeStruct(like.shape, like.dtype), data


@functools.lru_cache(8)
def _detected(
    owner: str, rhs: Program, constants: tuple[Any, ...], size: int, dtype: DType
) -> Pattern:
    unknown = {i: like for i, (like, data) in enumerate(constants) if data is None}

    def f(y: Array, t: Array, given: dict[int, Array]) -> Array:
        values: list[Any] = [
            given[i] if data is None else np.frombuffer(data, like.dtype).reshape(like.shape)
            for i, (like, data) in enumerate(constants)
        ]
        return rhs(values, t, y, rules={})

    with jax.ensure_compile_time_eval():
        inputs = jnp.ones(size, dtype), jnp.ones((), dtype), jax.tree.map(_zeros, unknown)
        if size**2 > MOST_ENTRIES:
            _check_not_too_full(owner, f, *inputs)
    try:
        found = require("asdex", "sparse").jacobian_sparsity(f, *inputs, argnums=0)
    except Exception as error:  # f has been traced already, so the trouble is asdex's.
        reason = str(error).partition("\n")[0].partition(". ")[0]
        raise ValueError(
            f"{owner}: expected operations in f that jac_sparsity='auto' can follow, but asdex "
            f"gave {type(error).__name__}: {reason}. {_INSTEAD}"
        ) from error
    return Pattern((size, size), found.rows, found.cols)


def _zeros(like: jax.ShapeDtypeStruct) -> Array:
    return jnp.zeros(like.shape, like.dtype)


def _check_not_too_full(owner: str, f: Any, y: Array, t: Array, given: dict[int, Array]) -> None:
    """Estimate the entries from how far a NaN spreads, before they are all listed."""
    refusal = f"{owner}: expected jac_sparsity='auto' to find at most {MOST_ENTRIES} entries, but "
    if any(jnp.issubdtype(v.dtype, jnp.integer) and v.size > 1 for v in given.values()):
        raise ValueError(
            f"{refusal}f has a traced array of integers, and as indices those could join any of "
            f"the {len(y)} states. Make them NumPy arrays, or give the pattern."
        )

    @jax.jit
    def reached(column: Array) -> Array:
        seeds = jnp.zeros_like(y), jnp.zeros_like(y).at[column].set(jnp.nan)
        clean, spread = (jax.jvp(lambda y: f(y, t, given), (y,), (s,))[1] for s in seeds)
        return (jnp.isnan(spread) & ~jnp.isnan(clean)).sum()

    with jax.debug_nans(False):
        counts = [int(reached(i)) for i in np.random.default_rng(0).integers(len(y), size=9)]
    if (estimate := np.median(counts) * len(y)) > MOST_ENTRIES:
        raise ValueError(
            f"{refusal}f has about {estimate:.1e}. If all states act through a few sums, make "
            "each sum an algebraic variable with mass_matrix."
        )
