"""Array-like options, stored as tuples so that a layer stays hashable."""

import dataclasses
from typing import Any

import jax
import numpy as np
import scipy.sparse

from jaxcells.core.types import PyTree


class _FrozenDict(tuple[tuple[str, Any], ...]):
    """The sorted items of a dict."""

    def __repr__(self) -> str:
        return repr(dict(self))


@dataclasses.dataclass(frozen=True)
class _FrozenSparse:
    """A SciPy sparse matrix in compressed rows."""

    shape: tuple[int, int]
    parts: tuple[tuple[float, ...], ...] = dataclasses.field(repr=False)


def frozen_tree(tree: PyTree) -> PyTree:
    """Turn arrays and lists into tuples, and dicts into items. NamedTuples keep their type."""
    if isinstance(tree, dict | _FrozenDict):
        return _FrozenDict((key, frozen_tree(value)) for key, value in sorted(dict(tree).items()))
    if hasattr(tree, "_fields"):
        return type(tree)(*map(frozen_tree, tree))
    if scipy.sparse.issparse(tree):
        rows = scipy.sparse.csr_array(tree, dtype=float)
        return _FrozenSparse(rows.shape, frozen_tree((rows.data, rows.indices, rows.indptr)))
    if isinstance(tree, jax.Array | np.ndarray | np.generic):
        tree = tree.tolist()
    return tuple(map(frozen_tree, tree)) if isinstance(tree, tuple | list) else tree


def thawed_tree(tree: PyTree) -> PyTree:
    """The pytree of float64 arrays that `frozen_tree` was given."""
    if isinstance(tree, _FrozenDict):
        return {key: thawed_tree(value) for key, value in tree}
    if hasattr(tree, "_fields"):
        return type(tree)(*map(thawed_tree, tree))
    if isinstance(tree, _FrozenSparse):
        return scipy.sparse.csr_array(tree.parts, tree.shape)
    return tree if tree is None or isinstance(tree, str) else np.asarray(tree, np.float64)
