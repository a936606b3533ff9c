"""Comparisons, and failures that say which check they belong to."""

import contextlib
from collections.abc import Iterator

import jax
import numpy as np

from jaxcells.core.checks import leaf_shapes, same_structure
from jaxcells.core.layer import Layer
from jaxcells.core.types import PyTree


class Mismatch(Exception):
    """What came and what was expected. `checking` adds the cell and the check."""


class CheckFailed(AssertionError):
    """A cell or a solve failed a check."""


@contextlib.contextmanager
def checking(cell: Layer, name: str) -> Iterator[None]:
    """Report any exception in the block as a failure of the check called `name`."""
    heading = f"{cell!r} failed the check '{name}'"
    try:
        yield
    except CheckFailed:
        raise
    except Mismatch as mismatch:
        raise CheckFailed(f"{heading}: {mismatch}") from None
    except Exception as error:
        raise CheckFailed(
            f"{heading}: expected it to run, got {type(error).__name__}: {error}"
        ) from error


def named_leaves(tree: PyTree) -> dict[str, PyTree]:
    """Each leaf, by its path with slashes."""
    return dict(zip(leaf_shapes(tree), jax.tree.leaves(tree), strict=True))


def close(got: PyTree, expected: PyTree, tolerance: float) -> np.ndarray:
    """Which entries agree, relative to 1 + their size. NaN agrees with nothing."""
    return np.asarray(np.isclose(got, expected, rtol=tolerance, atol=tolerance))


def require_close(got: PyTree, expected: PyTree, tolerance: float) -> None:
    """Require the same structure and shapes, and values that agree."""
    if not same_structure(got, expected) or leaf_shapes(got) != leaf_shapes(expected):
        raise Mismatch(
            f"expected the shapes {jax.tree.map(np.shape, expected)}, "
            f"got {jax.tree.map(np.shape, got)}."
        )
    for (name, a), b in zip(named_leaves(got).items(), jax.tree.leaves(expected), strict=True):
        a, b = np.asarray(a), np.asarray(b)
        if len(wrong := np.argwhere(~close(a, b, tolerance))):
            index = tuple(wrong[0].tolist())
            raise Mismatch(
                f"expected {name}{list(index) or ''} to be {b[index]} within {tolerance:g}, "
                f"got {a[index]}."
            )


def require_finite(tree: PyTree) -> None:
    """Require that nothing is NaN or infinite."""
    for name, leaf in named_leaves(tree).items():
        if not np.isfinite(np.asarray(leaf)).all():
            raise Mismatch(f"expected {name} to be finite, got {leaf}.")
