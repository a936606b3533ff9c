"""Refusing, while it is traced, a solve that cannot fit in memory."""

import math

import jax
import psutil

from jaxcells.core.types import PyTree

# A loop holds what it carries, what it is about to carry, and the same again for a derivative.
_COPIES = 4


def check_fits(arrays: PyTree, what: str, advice: str) -> None:
    """Require that the device has room to work on arrays of these shapes and dtypes."""
    leaves = jax.tree.leaves(arrays)
    needed = _COPIES * sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in leaves)
    if jax.export.is_symbolic_dim(needed) or needed < 2**30:
        return
    stats = jax.local_devices()[0].memory_stats() or {}
    available = stats.get("bytes_limit") or psutil.virtual_memory().total
    if needed > available:
        raise ValueError(
            f"solve: {what} would take {needed / 2**30:.3g} GiB; expected at most the "
            f"{available / 2**30:.3g} GiB that the device has. {advice}"
        )
