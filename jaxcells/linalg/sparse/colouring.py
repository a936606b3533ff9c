"""Grouping the columns of a sparse Jacobian, so that one `jvp` yields several."""

import functools

import numpy as np

from jaxcells.linalg.sparse.pattern import Pattern


@functools.lru_cache(32)
def colours_of(pattern: Pattern) -> np.ndarray:
    """A colour for each column; columns of one colour share no row.

    Greedy, in the better of two orders: as given (optimal for a band) and fullest first.
    """
    by_column = pattern.ones.tocsc()
    rows = np.split(by_column.indices, by_column.indptr[1:-1])
    orders = np.arange(pattern.shape[1]), np.argsort(-np.diff(by_column.indptr), kind="stable")
    return min((_greedy(rows, order, pattern.shape[0]) for order in orders), key=np.max)


def long_rows(pattern: Pattern) -> np.ndarray:
    """The few rows, if any, without which a quarter of the colours might do."""
    lengths = np.diff(pattern.ones.indptr)
    order = np.argsort(-lengths, kind="stable")
    products = 2 * np.arange(len(order)) + lengths[order]  # A `vjp` costs about two `jvp`s.
    count = products.argmin()
    return np.sort(order[: count if 4 * max(products[count], 8) < products[0] else 0])


def _greedy(rows: list[np.ndarray], order: np.ndarray, size: int) -> np.ndarray:
    colours = np.zeros(len(order), np.int32)
    taken = np.zeros(size, object)  # by row, with a bit for each colour
    for column in order.tolist():
        here = taken[rows[column]]
        used = np.bitwise_or.reduce(here, initial=0)
        free = ~used & (used + 1)
        colours[column] = free.bit_length() - 1
        taken[rows[column]] = here | np.array(free, object)
    return colours
