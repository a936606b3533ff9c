"""The symbolic factorisation: which unknowns to eliminate together, and where each number goes.

Unknowns are eliminated in a few levels. Those of one level fall into groups that do not touch, so
a level is one batch of small dense matrices, the fronts. A front couples its own unknowns to its
border: the later unknowns that they reach through earlier ones.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csgraph, csr_array

from jaxcells.linalg.sparse.dissection import domain_sizes
from jaxcells.linalg.sparse.pattern import Pattern

MOST_NUMBERS = 2**27  # in all fronts together
SMALL_FRONT = 20  # Up to this size, elementwise operations across the batch beat matrix products.


class Level(NamedTuple):
    """A batch of fronts, padded to one size. Positions that are out of range pad.

    The fronts are the first axis of each array or, if they are `interleaved`, the last.
    """

    fronts: int
    own: int  # how many unknowns each front eliminates
    side: int  # these and its border
    start: int  # where the own unknowns lie in the ordered vector
    offset: int  # where the fronts lie in the storage
    border: Any = None  # positions in what follows these in that vector
    updates: Any = None  # where the Schur complements go in what follows the fronts

    @property
    def interleaved(self) -> bool:
        """Whether the fronts are many and small, so that arithmetic is vectorised across them."""
        return self.side <= SMALL_FRONT and self.fronts >= 8

    def shape(self, *sides: int) -> tuple[int, ...]:
        """The shape of an array with a vector or a matrix for each front."""
        return (*sides, self.fronts) if self.interleaved else (self.fronts, *sides)

    def arranged(self, array: np.ndarray) -> np.ndarray:
        """An array whose first axis is the fronts, in the order of `shape`."""
        return np.moveaxis(array, 0, -1) if self.interleaved else array


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    """All that a factorisation needs besides the values."""

    levels: tuple[Level, ...]
    storage: int  # the numbers in all fronts
    entries: np.ndarray  # where each entry of the matrix goes in the storage
    pivots: np.ndarray  # and the pivot of each equation
    padding: np.ndarray  # and the pivots of the unknowns that pad
    rows: np.ndarray  # the position of each equation in the ordered vector
    columns: np.ndarray  # and of each unknown
    length: int  # of that vector


class _Cut(NamedTuple):
    """The graph, once every node up to some domain size is eliminated."""

    nodes: np.ndarray  # those nodes
    part: np.ndarray  # the connected part of each
    borders: csr_array  # by part and node


@functools.lru_cache(32)
def plan_for(pattern: Pattern, pivots: Pattern | None = None) -> Plan | None:
    """The cheapest plan that was found, or None if that is to factor the matrix as a dense one.

    The pivots are some of the entries in `pivots` or, by default, the diagonal.
    """
    size = pattern.shape[0]
    pivot = np.arange(size) if pivots is None else _matching(pivots)
    rows = pivot[pattern.rows]
    graph = Pattern(pattern.shape, rows, pattern.columns).ones
    graph = graph + graph.T
    graph.setdiag(0)
    graph.eliminate_zeros()

    sizes = domain_sizes(graph)
    steps = 2 ** np.arange(0, np.log2(size) + 1, 0.25)
    distinct = np.unique(sizes)
    limits = np.unique(distinct[np.maximum(np.searchsorted(distinct, steps, "right") - 1, 0)])
    cuts = {limit: _cut(graph, sizes <= limit) for limit in limits.tolist()}
    least, _ = _cheapest(sizes, cuts, 0)
    cost, chosen = _cheapest(sizes, cuts, _LEAST_GAIN * least)
    if cost > _dense_cost(size):
        return None
    return _laid_out(sizes, {limit: cuts[limit] for limit in chosen}, pivot, rows, pattern.columns)


def _matching(pattern: Pattern) -> np.ndarray:
    """For each equation, the unknown that it is the pivot for: its own wherever that can be."""
    size, on_diagonal = pattern.shape[0], pattern.rows == pattern.columns
    if on_diagonal.sum() == size or csgraph.structural_rank(pattern.ones) < size:
        return np.arange(size)
    costs = csr_array((2.0 - on_diagonal, (pattern.rows, pattern.columns)), pattern.shape)
    return csgraph.min_weight_full_bipartite_matching(costs)[1]


def _cut(graph: csr_array, gone: np.ndarray) -> _Cut:
    nodes = np.flatnonzero(gone)
    count, part = csgraph.connected_components(graph[nodes][:, nodes], directed=False)
    edges = graph[nodes].tocoo()
    out = ~gone[edges.col]
    entries = np.ones(out.sum()), (part[edges.row[out]], edges.col[out])
    return _Cut(nodes, part, csr_array(entries, (count, len(gone))))


# Costs are nanoseconds of one CPU core for a factorisation and ten solves, fitted roughly.
_LEVEL_COST = 12_000
_LEAST_GAIN = 0.04  # Each level takes time to compile, so it must save this share of the cost.


def factoring_cost(pattern: Pattern | None, size: int) -> float:
    """That of a matrix with this pattern, or of a dense one."""
    if pattern is None or (plan := plan_for(pattern)) is None:
        return _dense_cost(size)
    return sum(_level_cost(each.fronts, each.own, each.side - each.own) for each in plan.levels)


def _dense_cost(size: int) -> float:
    return size**3 / 40 + 12.0 * size**2


def _level_cost(fronts: int, own: int, border: int) -> float:
    side = own + border
    products = own * (own + 2 * border)
    factoring = 1.0 * own * side**2
    if side > SMALL_FRONT:
        factoring = 1500 + 0.4 * own**2 * min(own, 32) + 0.1 * own * side**2
    solving = 10 * (0.3 * products + 2.5 * border + 8)
    return _LEVEL_COST + fronts * (factoring + solving + side**2 + 1.5 * border**2)


def _cheapest(sizes: np.ndarray, cuts: dict[int, _Cut], toll: float) -> tuple[float, list[int]]:
    """The cuts at which levels should end, and their cost, with a `toll` for each."""
    best: dict[int, tuple[float, list[int]]] = {0: (0.0, [])}
    for limit, cut in cuts.items():
        borders, own_sizes, options = np.diff(cut.borders.indptr), sizes[cut.nodes], []
        for last, (cost, chosen) in best.items():
            own = np.bincount(cut.part[own_sizes > last], minlength=len(borders))
            shape = np.count_nonzero(own), own.max(), borders[own > 0].max()
            options.append((cost + toll + _level_cost(*map(int, shape)), [*chosen, limit]))
        best[limit] = min(options)
    return best[max(cuts)]


def _laid_out(
    sizes: np.ndarray,
    cuts: dict[int, _Cut],
    pivot: np.ndarray,
    rows: np.ndarray,
    columns: np.ndarray,
) -> Plan:
    size, members = len(sizes), []
    for last, (_, cut) in zip([0, *cuts], cuts.items(), strict=False):
        new = sizes[cut.nodes] > last
        parts, front = np.unique(cut.part[new], return_inverse=True)
        own = csr_array((np.ones(new.sum()), (front, cut.nodes[new])), (len(parts), size))
        members.append((_padded(own), _padded(cut.borders[parts])))
    levels, start, offset = [], 0, 0
    for own, border in members:
        level = Level(len(own), own.shape[1], own.shape[1] + border.shape[1], start, offset)
        levels.append(level)
        start, offset = start + own.size, offset + level.fronts * level.side**2
    if offset > MOST_NUMBERS:
        raise ValueError(
            f"solve: the factors of this sparse Jacobian of {size} states would hold "
            f"{offset:.3g} numbers; expected at most {MOST_NUMBERS:.3g}. Make y0 smaller or, "
            "if the problem is not stiff, use method=Tsit5()."
        )

    # Node `size` stands for all that pad. A member is a node in a front, with a row and a column.
    position, home = np.full(size + 1, start, np.int32), np.zeros(size + 1, int)
    keys, row_starts, column_steps, padding = (list[np.ndarray]() for _ in range(4))
    first = 0
    for level, (own, border) in zip(levels, members, strict=True):
        numbers, real = first + np.arange(level.fronts)[:, None], level.arranged(own) < size
        position[level.arranged(own)[real]] = level.start + np.flatnonzero(real)
        home[own] = numbers
        which, place = np.indices((level.fronts, level.side))
        apart, step = (1, level.fronts) if level.interleaved else (level.side**2, 1)
        keys.append(numbers * (size + 1) + np.hstack([own, border]))
        row_starts.append(level.offset + which * apart + place * step * level.side)
        column_steps.append(place * step)
        padding.append((row_starts[-1] + column_steps[-1])[:, : level.own][own == size])
        first += level.fronts
    key, row_start, column_step = (
        np.concatenate(a, None) for a in (keys, row_starts, column_steps)
    )
    order = np.argsort(key)

    def stored(i: np.ndarray, j: np.ndarray) -> np.ndarray:
        """An entry lies in the front of the earlier of its two unknowns."""
        front = np.where(position[i] < position[j], home[i], home[j]) * (size + 1)
        row, column = (order[np.searchsorted(key[order], front + n) % len(key)] for n in (i, j))
        found = np.where(np.maximum(i, j) < size, row_start[row] + column_step[column], offset)
        return found.astype(np.int32)

    placed = (
        level._replace(
            border=level.arranged(position[border] - level.start - own.size),
            updates=level.arranged(stored(border[..., None], border[:, None]))
            - (level.offset + level.fronts * level.side**2),
        )
        for level, (own, border) in zip(levels, members, strict=True)
    )
    return Plan(
        tuple(placed),
        offset,
        stored(rows, columns),
        stored(pivot, pivot),
        np.concatenate(padding).astype(np.int32),
        position[pivot],
        position[:size],
        start,
    )


def _padded(lists: csr_array) -> np.ndarray:
    """The columns of each row's entries, filled up with the number of columns."""
    counts = np.diff(lists.indptr)
    table = np.full((len(counts), counts.max()), lists.shape[1])
    table[np.arange(counts.max()) < counts[:, None]] = lists.indices
    return table
