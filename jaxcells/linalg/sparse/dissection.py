"""Nested dissection: cutting a graph in two by a small separator, then each part, and so on."""

import numpy as np
from scipy.sparse import csgraph, csr_array

# A node with this many times the usual number of neighbours would put all others close together.
_HUB = 6


def domain_sizes(graph: csr_array) -> np.ndarray:
    """For each node of a symmetric graph, the size of the part that it helps to cut.

    Eliminating nodes in this order, smallest first, fills in nothing outside a part and its border.
    All parts of one depth are cut together.
    """
    sizes, nodes = np.zeros(graph.shape[0], np.int64), np.arange(graph.shape[0])
    while nodes.size:
        part = csgraph.connected_components(graph, directed=False)[1]
        cut = _separators(graph, part)
        sizes[nodes[cut]] = np.bincount(part)[part[cut]]
        nodes, graph = nodes[~cut], graph[~cut][:, ~cut]
    return sizes


def _separators(graph: csr_array, part: np.ndarray) -> np.ndarray:
    """A part's hubs if it has any, else the middle level of a search from its rim, else all."""
    degree = np.diff(graph.indptr)
    hub = degree > _HUB * np.maximum(degree[_ranked(part, degree, 0.5)], 2)[part]

    distance = -degree
    for _ in range(2):
        starts = _ranked(part, distance * (degree.max() + 1) - degree, 1)
        distance = csgraph.dijkstra(graph, indices=starts, unweighted=True, min_only=True)
    radius, median = (distance[_ranked(part, distance, share)][part] for share in (1, 0.5))
    level = np.clip(median, 1, radius - 1)
    middle = (distance == level) & (graph @ (distance > level).astype(np.int32) > 0)

    has_hub = np.bincount(part, hub)[part] > 0
    return np.where(has_hub, hub, middle | (radius < 2))


def _ranked(part: np.ndarray, key: np.ndarray, share: float) -> np.ndarray:
    """In each part, the node that lies this share of the way up by `key`."""
    counts = np.bincount(part)
    places = np.cumsum(counts) - counts + (share * (counts - 1)).astype(int)
    return np.lexsort((key, part))[places]
