"""Checking the matrices over the state that a user gives."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import Array

from jaxcells._jax.values import concrete_or_none, is_traced
from jaxcells.core.checks import check_shape
from jaxcells.core.types import DType, Shape
from jaxcells.linalg.ravel import Layout
from jaxcells.linalg.sparse.matrix import SparseMatrix
from jaxcells.linalg.sparse.nullspace import left_null_projector
from jaxcells.linalg.sparse.pattern import Pattern
from jaxcells.ode.mass import Mass


def checked_sparsity(owner: str, given: Any, size: int) -> Pattern | str | None:
    """`jac_sparsity` as a pattern, "auto" or None."""
    if given is None or isinstance(given, str | Pattern):
        return given
    return Pattern.of(owner, "jac_sparsity", given, (size, size))


def checked_mass(owner: str, given: Any, layout: Layout, sparsity: Any) -> Array | Mass | None:
    """A user's `mass_matrix`: with its projector if it can be kept sparse, else as an array."""
    if given is None or isinstance(given, Mass):
        return given
    if not scipy.sparse.issparse(given):
        values = None if sparsity is None or is_traced(given) else concrete_or_none(given)
        given = jnp.asarray(given) if values is None else values
        if given.shape == (layout.size,):
            if values is None:
                _check_real(owner, "mass_matrix", given.dtype, given.shape * 2, layout)
                return Mass(*map(SparseMatrix.diagonal, (given, given == 0)))
            given = scipy.sparse.diags_array(values + 0.0)
        elif values is None or not values.ndim:
            return real_matrix(owner, "mass_matrix", given, layout)
    _check_real(owner, "mass_matrix", given.dtype, given.shape, layout)
    matrix = scipy.sparse.csr_array(given.astype(float))
    if not np.isfinite(matrix.data).all():
        raise ValueError(f"{owner}: expected mass_matrix to be finite, got NaN or infinity in it.")
    eps = jnp.finfo(given.dtype if jnp.issubdtype(given.dtype, jnp.floating) else float).eps
    projector = left_null_projector(matrix, float(eps))
    if projector is not None:
        return Mass(SparseMatrix.of(matrix), SparseMatrix.of(projector))
    if scipy.sparse.issparse(given):
        raise ValueError(
            f"{owner}: got a sparse mass_matrix with a large block that is singular; expected the "
            "algebraic equations of such a block to be rows of zeros. Add its dependent rows "
            "together, in M and in f, or pass M as a dense matrix."
        )
    return jnp.asarray(given)


def real_matrix(owner: str, name: str, value: Any, layout: Layout) -> Array:
    """A matrix over the state, as an array."""
    matrix = jnp.asarray(value)
    if layout.size == 1 and matrix.size == 1:
        matrix = matrix.reshape(1, 1)
    _check_real(owner, name, matrix.dtype, matrix.shape, layout)
    return matrix


def _check_real(owner: str, name: str, dtype: DType, shape: Shape, layout: Layout) -> None:
    """Require the dtype and the shape of a matrix over the state."""
    if jnp.issubdtype(dtype, jnp.complexfloating):
        raise TypeError(
            f"{owner}: expected {name} to be real, got {dtype}. A matrix over a complex state "
            "acts on the real parts, then the imaginary parts: A is [[Re A, -Im A], [Im A, Re A]]."
        )
    check_shape(owner, name, np.broadcast_to(0, shape), (layout.size, layout.size))
