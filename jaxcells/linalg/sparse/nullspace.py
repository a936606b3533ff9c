"""The rows of a concrete sparse matrix that depend on others."""

import numpy as np
import scipy.linalg
from scipy.sparse import coo_array, csgraph, csr_array, diags_array
from scipy.sparse.linalg import splu

LARGEST_SINGULAR_BLOCK = 2000


def left_null_projector(matrix: csr_array, eps: float) -> csr_array | None:
    """A sparse P = P² with P M = 0, of the highest rank; None if a singular block is too large.

    Each dependent row of M has a row in P: the combination of rows that cancels it.
    """
    size, largest = matrix.shape[0], abs(matrix).max(1).toarray().ravel()
    units = np.where(largest > 0, largest, 1)
    scaled = diags_array(1 / units) @ matrix
    scaled.eliminate_zeros()
    largest_in_column = abs(scaled).max(0).toarray().ravel()
    scaled = scaled @ diags_array(1 / np.where(largest_in_column > 0, largest_in_column, 1))

    empty = np.flatnonzero(largest == 0)
    entries = [(np.ones(len(empty)), empty, empty)]
    starts = np.append(scaled.indptr, np.full(size, scaled.nnz))
    both = csr_array((scaled.data, scaled.indices + size, starts), (2 * size, 2 * size))
    part = csgraph.connected_components(both, directed=False)[1][:size]  # of each row
    order, counts = np.argsort(part, kind="stable"), np.bincount(part)
    ends = np.cumsum(counts)
    for end, count in zip(ends[counts > 1], counts[counts > 1], strict=True):
        rows = order[end - count : end]
        block = scaled[rows]
        columns, places = np.unique(block.indices, return_inverse=True)
        block = csr_array((block.data, places, block.indptr), (count, len(columns)))
        if count > 16 and _is_regular(block, eps):
            continue
        if max(block.shape) > LARGEST_SINGULAR_BLOCK:
            return None
        dependent, weights = _cancelling(block.toarray(), eps)
        i, j = np.nonzero(weights)
        i, j, weights = rows[dependent[i]], rows[j], weights[i, j]
        entries.append((weights * units[i] / units[j], i, j))
    values, i, j = map(np.concatenate, zip(*entries, strict=True))
    return coo_array((values, (i, j)), matrix.shape).tocsr()


def _is_regular(block: csr_array, eps: float) -> bool:
    """Whether the rows are independent, judged by how much a solve magnifies."""
    square = block if block.shape[0] == block.shape[1] else block @ block.T
    try:
        x = splu(square.tocsc()).solve(np.random.default_rng(0).normal(size=block.shape[0]))
    except RuntimeError:  # SuperLU met a pivot of exactly 0.
        return False
    return bool(np.abs(x).max() < 1e-3 / eps)


def _cancelling(block: np.ndarray, eps: float) -> tuple[np.ndarray, np.ndarray]:
    """Some rows that depend on the rest, and for each the weights, 1 on itself, that cancel it."""
    noise = 10 * max(block.shape) * eps
    null = scipy.linalg.null_space(block.T, noise).T
    if not len(null):
        return np.zeros(0, int), null
    dependent = scipy.linalg.qr(null, mode="r", pivoting=True)[1][: len(null)]
    weights = np.linalg.solve(null[:, dependent], null)
    return dependent, np.where(np.abs(weights) < noise, 0, weights)
