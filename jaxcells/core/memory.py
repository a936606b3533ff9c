"""Refusing, while it is traced, work that cannot fit in memory."""

import math

import jax
import psutil

from jaxcells.core.types import PyTree

# A loop holds what it carries, what it is about to carry, and the same again for a derivative.
_COPIES = 4


def fits(arrays: PyTree) -> bool:
    """Whether the device has room to work on arrays of these shapes and dtypes."""
    needed = _needed(arrays)
    return jax.export.is_symbolic_dim(needed) or needed < 2**30 or needed <= _available()


def check_fits(arrays: PyTree, what: str, advice: str, owner: str = "solve") -> None:
    """Require that it has."""
    if not fits(arrays):
        raise ValueError(
            f"{owner}: {what} would take {_needed(arrays) / 2**30:.3g} GiB; expected at most the "
            f"{_available() / 2**30:.3g} GiB that the device has. {advice}"
        )


def _needed(arrays: PyTree) -> int:
    return _COPIES * sum(math.prod(a.shape) * a.dtype.itemsize for a in jax.tree.leaves(arrays))


def _available() -> int:
    stats = jax.local_devices()[0].memory_stats() or {}
    return stats.get("bytes_limit") or psutil.virtual_memory().total
