"""The shape of one sample's input, and so which axes of an input are the batch's."""

import dataclasses
import functools
import operator
import warnings
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from jaxcells._jax.values import concrete_or_none, is_inexact
from jaxcells.core.checks import check_array, check_representable, name_of
from jaxcells.core.placement import cast, common_dtype, filled_unless, widened
from jaxcells.core.types import DType, PyTree, Shape


@dataclasses.dataclass(frozen=True)
class Part:
    """One array of one sample's input."""

    shape: tuple[int | None, ...]  # None stands for any size
    dtype: np.dtype | None = None  # of integers or booleans; None for the dtype of the call

    def fits(self, shape: Shape) -> bool:
        """Whether `shape` ends in this one."""
        last = shape[len(shape) - len(self.shape) :]
        return len(shape) >= len(self.shape) and all(
            size in (None, given) for size, given in zip(self.shape, last, strict=True)
        )


@dataclasses.dataclass(frozen=True)
class InputSpec:
    """What an `input_size` says: a pytree of parts, each behind the same leading axes."""

    structure: Any
    parts: tuple[Part, ...]

    @classmethod
    def of(cls, owner: object, size: Any) -> "InputSpec":
        """Read a number of features (None for any), a shape, or a pytree of `ShapeDtypeStruct`."""
        if size is None or (isinstance(size, int | np.integer) and size):
            return _vector(size)
        if isinstance(size, tuple | list) and all(isinstance(n, Integral | None) for n in size):
            size = Part(tuple(size))
        leaves, structure = jax.tree.flatten(dict(size) if isinstance(size, SizeDict) else size)
        parts = tuple(map(_part, leaves))
        if not parts or any(part is None or 0 in part.shape for part in parts):
            raise TypeError(
                f"{name_of(owner)}: expected input_size to be a positive integer, a shape or a "
                f"pytree of jax.ShapeDtypeStruct with no empty axis, got {size!r}."
            )
        return cls(structure, parts)  # type: ignore[arg-type]

    def of_any_sizes(self) -> "InputSpec":
        """The same parts and ranks, as before a function that may change sizes and dtypes."""
        parts = tuple(Part((None,) * len(part.shape)) for part in self.parts)
        return InputSpec(self.structure, parts)

    @property
    def is_one_array(self) -> bool:
        """Whether the input is a bare array."""
        return jax.tree_util.treedef_is_leaf(self.structure)

    @property
    def is_vector(self) -> bool:
        """Whether the input is a bare vector of floats."""
        return self.is_one_array and len(self.parts[0].shape) == 1 and not self.has_integers

    @property
    def has_integers(self) -> bool:
        """Whether any part is declared as integers or booleans."""
        return any(part.dtype is not None for part in self.parts)

    @property
    def is_exact(self) -> bool:
        """Whether every size is known."""
        return all(None not in part.shape for part in self.parts)

    def checked_axes(
        self, owner: object, x: PyTree, name: str = "x", axes: str = "*batch"
    ) -> Shape:
        """Require such an input behind `axes`, of which a starred one may be none; return those."""
        leaves, structure = jax.tree_util.tree_flatten_with_path(x)
        if structure != self.structure:
            if self.is_one_array:
                check_array(owner, name, x)
            raise TypeError(
                f"{name_of(owner)}: expected {name} as {self._outline(axes)}, "
                f"got {jax.tree.map(np.shape, x)}."
            )
        least, found = axes.count(","), []
        for part, (path, leaf) in zip(self.parts, leaves, strict=True):
            label = name + jax.tree_util.keystr(path) if path else name
            check_array(owner, label, leaf)
            if not part.fits(leaf.shape) or leaf.ndim < len(part.shape) + least:
                raise ValueError(
                    f"{name_of(owner)}: expected {label} of shape {_shown(part, axes)}, "
                    f"got {leaf.shape}."
                )
            if part.dtype is not None and _kind(leaf.dtype) != _kind(part.dtype):
                raise TypeError(
                    f"{name_of(owner)}: expected {label} to be {_kind(part.dtype)}, "
                    f"got {leaf.dtype}."
                )
            found.append(leaf.shape[: leaf.ndim - len(part.shape)])
        if len(set(found)) > 1:
            raise ValueError(
                f"{name_of(owner)}: expected {name} as {self._outline(axes)}, with the same "
                f"leading axes in every part, got {jax.tree.map(np.shape, x)}."
            )
        return found[0]

    def check_integers(self, owner: object, params: PyTree, x: PyTree) -> None:
        """Refuse concrete integers that 32 bits would wrap, and warn if a float rounds them."""
        for part, leaf in zip(self.parts, jax.tree.leaves(x), strict=True):
            held = jax.dtypes.canonicalize_dtype(leaf.dtype)
            feature = part.dtype is None and None not in part.shape
            if _kind(held) != "integers" or (held == leaf.dtype and not feature):
                continue
            if (given := concrete_or_none(leaf)) is None:
                continue
            if (lost := given[given.astype(held) != given]).size:
                advice = f", since it holds {lost[0]}"
                check_representable(owner, "an input of dtype", leaf.dtype, advice)
            dtype = _holding(leaf, common_dtype(params, x))
            if feature and (lost := given[given.astype(dtype) != given]).size:
                warnings.warn(
                    f"{name_of(owner)}: got the integer {lost[0]} as a feature, and {dtype} would "
                    "round it. Cast it yourself, or declare integers in the cell's input_size.",
                    stacklevel=4,
                )

    def axes(self, x: PyTree) -> Shape:
        """The leading axes of an input that has been checked."""
        shape = jnp.shape(jax.tree.leaves(x)[0])
        return shape[: len(shape) - len(self.parts[0].shape)]

    def samples(self, x: PyTree) -> Array:
        """An array with those axes alone, which lies where `x` does; see `place`."""
        pairs = zip(self.parts, jax.tree.leaves(x), strict=True)
        firsts = (leaf[(..., *[0] * len(part.shape))] != 0 for part, leaf in pairs)
        return functools.reduce(operator.or_, firsts)

    def converted(self, x: PyTree, dtype: DType) -> PyTree:
        """`x` for a call in `dtype`. Integers stay so where declared, and keep their digits."""

        def one(part: Part, leaf: Array) -> Array:
            if part.dtype is not None:
                return leaf
            return cast(leaf, dtype) if is_inexact(leaf) else leaf.astype(_holding(leaf, dtype))

        return self.map(one, x)

    def full(self, value: float, dtype: DType, axes: Shape = (), integer: int = 0) -> PyTree:
        """An input of `value` in `dtype`, and of `integer` where integers are declared."""
        return self.map(
            lambda part: (
                jnp.full(axes + part.shape, value, dtype)
                if part.dtype is None
                else jnp.full(axes + part.shape, integer, part.dtype)
            )
        )

    def without_values(self, function: Any, dtype: DType, axes: Shape = ()) -> PyTree:
        """`function(x)` for an unknown `x`, with NaN in whatever would depend on its values."""
        result = function(self.full(np.nan, dtype, axes))
        if not self.has_integers:
            return result
        other = function(self.full(np.nan, dtype, axes, 1))  # Integers have no NaN.
        return jax.tree.map(lambda a, b: filled_unless(a == b, a, np.nan), result, other)

    def map(self, function: Any, *inputs: PyTree) -> PyTree:
        """The tree of `function(part, *leaves)`."""
        leaves = map(function, self.parts, *map(jax.tree.leaves, inputs))
        return jax.tree.unflatten(self.structure, leaves)

    def _outline(self, axes: str) -> str:
        return repr(self.map(lambda part: _Text(_shown(part, axes))))


class SizeDict(dict[str, Any]):
    """A dict as a field of a frozen dataclass."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(InputSpec.of("input_size", self))


class _Text(str):
    __repr__ = str.__str__


@functools.cache
def _vector(size: int | None) -> InputSpec:
    return InputSpec(jax.tree.structure(0), (Part((size and int(size),)),))


def _part(leaf: Any) -> Part | None:
    if not isinstance(leaf, ShapeDtypeStruct):
        return leaf if isinstance(leaf, Part) else None
    inexact = jnp.issubdtype(leaf.dtype, jnp.inexact)
    # A `ShapeDtypeStruct` cannot hold None, so there a symbolic size stands for it.
    shape = tuple(None if jax.export.is_symbolic_dim(size) else size for size in leaf.shape)
    return Part(shape, None if inexact else jax.dtypes.canonicalize_dtype(leaf.dtype))


def _kind(dtype: DType) -> str:
    if jnp.issubdtype(dtype, jnp.integer):
        return "integers"
    return "booleans" if dtype == jnp.bool_ else "floats"


def _holding(integers: Array, dtype: DType) -> DType:
    """`dtype`, or float32 if that is narrower and would round them: bfloat16 has no 257."""
    return dtype if integers.dtype.itemsize == 1 else widened(dtype)


def _shown(part: Part, axes: str) -> str:
    free = "features" if len(part.shape) == 1 else "any"
    return f"({', '.join([axes, *(str(size or free) for size in part.shape)])})"
