"""Pytrees as real vectors."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells.core.placement import is_complex
from jaxcells.core.types import DType, PyTree, Shape


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where each leaf of a pytree lies in one real vector.

    The order is that of `ravel_pytree`: the real parts of all leaves, then the imaginary parts of
    the complex ones. Differentiating over real vectors is right for any function, holomorphic or
    not.
    """

    structure: Any
    shapes: tuple[Shape, ...]
    complex: tuple[bool, ...]

    @classmethod
    def of(cls, tree: PyTree) -> "Layout":
        """The layout of `tree`."""
        leaves, structure = jax.tree.flatten(tree)
        return cls(structure, tuple(map(jnp.shape, leaves)), tuple(map(is_complex, leaves)))

    @property
    def size(self) -> int:
        """The length of the vector."""
        return sum(math.prod(s) * (1 + c) for s, c in zip(self.shapes, self.complex, strict=True))

    def ravel(self, tree: PyTree, dtype: DType) -> Array:
        """The vector of `tree`, in the real `dtype`."""
        leaves = jax.tree.leaves(tree)
        parts = [jnp.real(leaf) for leaf in leaves]
        parts += [jnp.imag(leaf) for leaf, c in zip(leaves, self.complex, strict=True) if c]
        return jnp.concatenate([jnp.ravel(part).astype(dtype) for part in parts])

    def unravel(self, vector: Array) -> PyTree:
        """The pytree of a vector. Leading axes of `vector` lead in every leaf."""
        shapes = [*self.shapes, *(s for s, c in zip(self.shapes, self.complex, strict=True) if c)]
        pieces = jax.lax.split(vector, [math.prod(shape) for shape in shapes], vector.ndim - 1)
        parts = [p.reshape(vector.shape[:-1] + s) for p, s in zip(pieces, shapes, strict=True)]
        imaginary = iter(parts[len(self.shapes) :])
        leaves = [
            jax.lax.complex(part, next(imaginary)) if c else part
            for part, c in zip(parts, self.complex, strict=False)
        ]
        return self.structure.unflatten(leaves)
