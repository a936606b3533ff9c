"""Type aliases."""

from collections.abc import Callable
from typing import Any, TypeAlias

from jax import Array

PyTree: TypeAlias = Any
Params: TypeAlias = Any
State: TypeAlias = Any
DType: TypeAlias = Any
Shape: TypeAlias = tuple[int, ...]
Activation: TypeAlias = Callable[[Array], Array]
Initializer: TypeAlias = Callable[..., Any]
GateInitializers: TypeAlias = Initializer | tuple[Initializer | None, ...] | None
