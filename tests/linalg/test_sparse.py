"""Sparse matrices and their factorisation, against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose

from jaxcells.linalg.factor import factor
from jaxcells.linalg.jacobian import matrix_of
from jaxcells.linalg.sparse.colouring import colours_of, long_rows
from jaxcells.linalg.sparse.matrix import SparseMatrix
from jaxcells.linalg.sparse.nullspace import left_null_projector
from jaxcells.linalg.sparse.pattern import Pattern
from jaxcells.linalg.sparse.symbolic import plan_for
from jaxcells.testing.trial import quick_jit

pytestmark = pytest.mark.usefixtures("x64")


def chain(size, periodic=False):
    offsets = [-1, 0, 1] + [size - 1, 1 - size] * periodic
    return sp.diags_array([1.0] * len(offsets), offsets=offsets, shape=(size, size))


def arrow(size):
    matrix = chain(size).tolil()
    matrix[7], matrix[:, 7] = 1, 1
    return matrix


def stacked(grid):
    return sp.kron(sp.eye(2), grid) + sp.kron(np.ones((2, 2)), sp.eye(grid.shape[0]))


def tree(size):
    nodes = np.arange(size)
    edges = sp.coo_array((np.ones(size), (nodes, nodes // 2)), (size, size))
    return edges + edges.T + sp.eye(size)


GRAPHS = {
    "ring of two species": stacked(chain(101, periodic=True)),
    "periodic grid": sp.kronsum(chain(19, True), chain(17, True)),
    "arrow": arrow(150),
    "tree": tree(200),
    "unlike parts": sp.block_diag([np.ones((70, 70)), sp.eye(90), chain(120)]),
    "triangular": sp.triu(chain(130)),
}


def filled(graph, seed=0):
    """A dominant diagonal and random entries, with the unknowns in a random order."""
    rng = np.random.default_rng(seed)
    order, matrix = rng.permutation(graph.shape[0]), sp.csr_array(graph).toarray() != 0
    matrix = (matrix * rng.normal(size=matrix.shape))[order][:, order]
    return matrix + np.diag(1 + abs(matrix).sum(1))


@quick_jit
def both_ways(matrix, b, limit=None):
    x, pullback = jax.vjp(factor(matrix, limit=limit), b)
    return x, pullback(b)[0]


def check(dense, limit=False):
    matrix, b = SparseMatrix.of(dense), np.cos(np.arange(len(dense)))
    assert plan_for(matrix.pattern, matrix.pattern if limit else None) is not None
    expected = np.linalg.solve(dense, b), np.linalg.solve(dense.T, b)
    assert_allclose(both_ways(matrix, b, matrix if limit else None), expected, 1e-9, 1e-11)


@pytest.mark.slow
@pytest.mark.parametrize("name", GRAPHS)
def test_solves_and_transposed_solves(name):
    check(filled(GRAPHS[name]))


@pytest.mark.slow
def test_equations_in_another_order_than_their_unknowns():
    check(np.random.default_rng(1).permutation(filled(chain(200))), limit=True)


@pytest.mark.slow
def test_a_diagonal_that_is_in_the_pattern_but_zero():
    """Every part of odd length is singular, so no pivoting within a front would do."""
    dense = np.eye(200, k=1) - np.eye(200, k=-1)
    pattern = SparseMatrix.of(chain(200)).pattern
    matrix, b = SparseMatrix(pattern, jnp.array(dense[pattern.rows, pattern.columns])), np.ones(200)
    assert np.isnan(both_ways(matrix, b)).all()
    expected = np.linalg.solve(dense, b), np.linalg.solve(dense.T, b)
    assert_allclose(both_ways(matrix, b, matrix), expected, 1e-9)
    singular = SparseMatrix(pattern, matrix.values.at[:2].set(0))
    assert np.isnan(both_ways(singular, b, singular)).all()


def test_a_pattern_that_no_ordering_helps_is_factored_densely():
    dense = filled(sp.random(150, 150, 0.2, random_state=0))
    matrix, b = SparseMatrix.of(dense), np.ones(150)
    assert plan_for(matrix.pattern) is None
    assert_allclose(both_ways(matrix, b)[0], np.linalg.solve(dense, b))


@pytest.mark.parametrize("graph", [lambda n: stacked(chain(n, True)), arrow], ids=["ring", "arrow"])
def test_storage_grows_like_the_size(graph):
    small, large = (plan_for(SparseMatrix.of(graph(n)).pattern).storage for n in (300, 3000))
    assert large < 12 * small


@pytest.mark.slow
def test_factors_past_the_limit_are_refused():
    cube = sp.kronsum(sp.kronsum(chain(45), chain(45)), chain(45))
    with pytest.raises(ValueError, match="91125 states would hold.*expected at most"):
        plan_for(SparseMatrix.of(cube).pattern)


@pytest.mark.slow
def test_arithmetic():
    a, b = (sp.random(30, 30, 0.1, random_state=seed).toarray() for seed in (0, 1))
    left, right, x = SparseMatrix.of(a), SparseMatrix.of(b), np.arange(30.0)
    assert_allclose((left @ right.T - 3 * left + abs(right)).dense(), a @ b.T - 3 * a + b)
    assert_allclose(left @ x, a @ x)


def test_long_rows_take_reverse_mode_if_there_is_one():
    dense, x = filled(arrow(60)), np.linspace(0, 1, 60)
    pattern = Pattern.of("test", "pattern", dense, dense.shape)
    assert len(long_rows(pattern)) == 1 and colours_of(pattern).max() == 59

    def looped(x):
        return jax.lax.while_loop(lambda c: c[0] < 1, lambda c: (1, dense @ jnp.sin(c[1])), (0, x))

    for f in (lambda x: dense @ jnp.sin(x), lambda x: looped(x)[1]):
        found = jax.jit(lambda x, f=f: matrix_of(f, x, sparsity=pattern).dense())(x)
        assert_allclose(found, dense * np.cos(x), atol=1e-14)


@pytest.mark.parametrize("where", ["short row", "long row", "empty row"])
def test_a_missed_entry_is_nan(where):
    dense = arrow(60).toarray()
    dense[20] = np.eye(60)[20]
    row, column = {"short row": (30, 31), "long row": (7, 40), "empty row": (20, 20)}[where]
    mask = dense.copy()
    mask[row, column] = 0
    pattern = Pattern.of("test", "pattern", mask, mask.shape)
    found = jax.jit(lambda x: matrix_of(lambda x: dense @ x, x, sparsity=pattern).dense())(dense[0])
    assert np.flatnonzero(np.isnan(found).any(1)).tolist() == [row]


def test_the_projector_onto_dependent_rows():
    floating = chain(40).toarray() - np.diag(chain(40).sum(1))
    pair = np.array([[1e-9, -1e-9], [-1e3, 1e3]])
    mass = sp.csr_array(sp.block_diag([pair, [[0]], chain(50) + 3 * sp.eye(50), floating]))
    projector = left_null_projector(mass, 2e-16).toarray()
    assert_allclose(np.trace(projector), 3)
    assert_allclose(projector @ projector, projector)
    assert (abs(projector @ mass) <= 1e-12 * (abs(projector) @ abs(mass))).all()
