"""Solving with a sparse matrix, and checking that its fixed order of pivots did no harm."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcells._jax.unvmap import unvmap_max, where_needed
from jaxcells.linalg.sparse.matrix import SparseMatrix
from jaxcells.linalg.sparse.numeric import Factors, factorise, substitute
from jaxcells.linalg.sparse.symbolic import Plan

_ROUNDS = 5


def sparse_solver(
    plan: Plan, matrix: SparseMatrix, limit: SparseMatrix | None
) -> Callable[[Array, bool], Array]:
    """Return `(b, transposed) ↦ x`, which is NaN if the factors have lost half of their digits.

    Pivots on the diagonal serve I − hJ: if they fail, a shorter step mends it. They also keep exact
    zeros. With a mass matrix, whose `limit` as h → 0 is not I, there is a second try: pivots are
    sought within each front, the diagonal is shifted a little in case a whole front is singular,
    and iterative refinement takes the shift out again.
    """
    eps, ones = float(jnp.finfo(matrix.dtype).eps), jnp.ones_like(matrix.values, shape=len(matrix))

    def refined(factors: list[Factors], rounds: Array, b: Array, transposed: bool) -> Array:
        product = matrix.T if transposed else matrix

        def improve(i: Array, x: Array) -> Array:
            better = x + substitute(plan, factors, b - product @ x, transposed)
            return jnp.where(i < rounds, better, x)

        zeros = jnp.zeros_like(b + product.values.sum())
        return lax.fori_loop(jnp.int32(0), unvmap_max(rounds), improve, zeros)

    def passes(solve: Callable[[Array], Array], tolerance: float) -> Array:
        b = ones * np.random.default_rng(0).uniform(1, 2, len(matrix)).astype(ones.dtype)
        x = solve(b)
        return (jnp.abs(b - matrix @ x) < tolerance * (abs(matrix) @ jnp.abs(x) + b)).all()

    factors = factorise(plan, matrix.values)
    good = passes(lambda b: substitute(plan, factors, b, False), eps**0.5)
    if limit is None:
        return lambda b, transposed: jnp.where(
            good, substitute(plan, factors, b, transposed), jnp.nan
        )

    def second_try() -> tuple[list[Factors], Array]:
        again = factorise(plan, matrix.values, eps**0.5 * (abs(limit) @ ones))
        # Far less than the shift, which alone would let a singular matrix pass.
        return again, passes(lambda b: refined(again, rounds, b, False), eps**0.75)

    rounds = jnp.where(good, 1, _ROUNDS).astype(jnp.int32)
    chosen, good = where_needed(~good, second_try, (factors, good))
    return lambda b, transposed: jnp.where(good, refined(chosen, rounds, b, transposed), jnp.nan)
