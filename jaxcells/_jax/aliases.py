"""Which results of a function are one and the same value."""

from collections.abc import Callable

import jax

from jaxcells._jax.graph import Graph
from jaxcells._jax.jaxprs import inputs_of
from jaxcells._jax.values import PyTree


def aliases(function: Callable[[], tuple[PyTree, PyTree]]) -> list[int | None]:
    """For each leaf of the first result, the first leaf of the second that is computed as it is."""
    jaxpr, (first, _) = jax.make_jaxpr(function, return_shape=True)()
    results, count = Graph(jaxpr, range(len(inputs_of(jaxpr)))).results, len(jax.tree.leaves(first))
    others = results[count:]
    return [others.index(node) if node in others else None for node in results[:count]]
