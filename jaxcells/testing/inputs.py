"""The inputs of a solve, as a function of one real amount for each direction of change."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcells._jax.values import is_inexact
from jaxcells.core.types import PyTree
from jaxcells.linalg.ravel import Layout

_DIRECTIONS = 16  # for each array


class Inputs(NamedTuple):
    """The floating leaves of `(y0, args)`, and the directions in which they are changed."""

    tree: PyTree
    leaves: dict[int, np.ndarray]  # by their place among all leaves of `tree`
    directions: dict[int, np.ndarray]  # for each of these, `(len(names), *shape)`
    names: list[str]
    sizes: np.ndarray  # of the entries that each direction changes

    @classmethod
    def of(cls, y0: PyTree, args: PyTree) -> "Inputs":
        """A direction for each entry; in a large array, for each group of entries of like size."""
        rng, leaves = np.random.default_rng(0), {}
        found: list[tuple[int, np.ndarray, str, float]] = []
        for place, (path, leaf) in enumerate(jax.tree.leaves_with_path((y0, args))):
            number = isinstance(leaf, Array | np.ndarray | np.inexact | float | complex)
            if not (number and is_inexact(leaf)):
                continue
            leaves[place] = leaf = np.asarray(leaf)
            name = ("y0", "args")[path[0].idx] + jax.tree_util.keystr(path[1:])
            sizes = abs(leaf).astype(float).ravel()
            order = np.argsort(sizes)[: np.isfinite(sizes).sum()]
            for group in filter(len, np.array_split(order, _DIRECTIONS)):
                size, first = sizes[group].max(), np.unravel_index(group[-1], leaf.shape)
                direction = np.zeros(leaf.shape)
                signs = np.append(rng.choice([-1, 1], len(group) - 1), 1)
                direction.flat[group] = signs * (sizes[group] / size if size else 1)
                entry = f"{name}{list(map(int, first)) or ''}"
                entry += f" (with {len(group) - 1} more entries)" * (len(group) > 1)
                found.append((place, direction, entry, size))
                if np.iscomplexobj(leaf):
                    found.append((place, 1j * direction, f"the imaginary part of {entry}", size))
        directions = {
            place: np.array([d if p == place else np.zeros(leaf.shape) for p, d, *_ in found])
            for place, leaf in leaves.items()
        }
        names, scales = [entry[2] for entry in found], np.array([entry[3] for entry in found])
        return cls((y0, args), leaves, directions, names, scales)

    def at(self, amounts: Any, widen: bool = False) -> tuple[PyTree, PyTree]:
        """`y0` and `args`, changed by `amounts`; with `widen`, in its precision too."""
        leaves, structure = jax.tree.flatten(self.tree)
        for place, leaf in self.leaves.items():
            follows = widen or type(leaves[place]) in (float, complex)
            own = jnp.result_type(leaves[place], amounts if follows else leaf)
            change = jnp.tensordot(amounts, self.directions[place], 1, precision="highest")
            leaves[place] = leaf.astype(own) + change.astype(own)
        return jax.tree.unflatten(structure, leaves)


def consistent(f: Callable[..., PyTree], t: Any, y0: PyTree, args: PyTree, mass: Any) -> PyTree:
    """`y0` with its algebraic part solved for, by Newton's method, and `mass @ y0` as it was."""
    if mass is None:
        return y0
    mass = np.atleast_1d(mass.toarray() if hasattr(mass, "toarray") else mass).astype(float)
    mass = np.diag(mass) if mass.ndim == 1 else mass
    rows = abs(mass).max(1)
    rows[rows == 0] = 1
    left, values, right = np.linalg.svd(mass / rows[:, None])
    null = values <= len(mass) * np.finfo(float).eps * values[0]
    if not null.any():
        return y0
    layout, equations, unknowns = Layout.of(y0), left.T[null] / rows, right[null].T

    def residual(y: Array) -> Array:
        return equations @ layout.ravel(f(jnp.asarray(t), layout.unravel(y), args), y.dtype)

    def newton(_: Array, y: Array) -> Array:
        slope = jax.jacfwd(lambda z: residual(y + unknowns @ z))(jnp.zeros(null.sum()))
        return y - unknowns @ jnp.linalg.solve(slope, residual(y))

    return layout.unravel(jax.lax.fori_loop(0, 10, newton, layout.ravel(y0, jnp.float64)))
