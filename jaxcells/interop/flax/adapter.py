"""A Linen or an NNX module as pure functions: what the two kinds share."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
from jax import Array

from jaxcells.core.keywords import keywords_of
from jaxcells.core.types import DType, Params, PyTree, Shape, State

InputShape: TypeAlias = Callable[[Any], Shape]  # for a module, what `initialize_carry` is given

# The arguments and attributes that follow the key, each with its value while there is one.
SWITCHES = {"deterministic": False, "train": True, "training": True, "is_training": True}
# A `Chain` would hand these to the module, where they mean something else or nothing.
_OF_SEQUENCES = frozenset({"lengths", "resets", "times", "t0"})


class RefusalError(ValueError):
    """The module cannot be a layer, whatever the shape of its input."""


class Adapter(ABC):
    """A module, taken as Flax takes it: the caller decides whether the input has a batch axis."""

    may_draw = True  # whether any call could draw random numbers

    def __init__(self, kind: type) -> None:
        self.kind = kind

    @abstractmethod
    def init(
        self, key: Array, dtype: DType, x: PyTree, shape: InputShape, context: dict[str, Any]
    ) -> Params:
        """The params, for such an input."""

    @abstractmethod
    def first_carry(self, params: Params, key: Array, shape: InputShape) -> State:
        """What `initialize_carry` returns."""

    @abstractmethod
    def call(
        self, params: Params, key: Array | None, args: tuple[PyTree, ...], context: dict[str, Any]
    ) -> tuple[PyTree, list[str]]:
        """What the module returns, and the dropouts that its code held off in spite of `key`."""

    def param_shapes(self) -> Params | None:
        """The shapes of the params, if they are known without an input."""
        return None

    @property
    def name(self) -> str:
        """What an error calls the layer."""
        return f"as_layer({self.kind.__name__})"

    @property
    def is_cell(self) -> bool:
        """Whether the module maps `(carry, x)` to `(carry, y)`."""
        return hasattr(self.kind, "initialize_carry")

    @property
    def parameters(self) -> dict[str, inspect.Parameter]:
        """Those of the module's `__call__`."""
        return dict(inspect.signature(self.kind.__call__).parameters)

    @property
    def keywords(self) -> frozenset[str]:
        """The keyword-only parameters that are left to the caller."""
        call = self.kind.__call__
        taken = {*SWITCHES, *_OF_SEQUENCES, "key", "rngs"}
        if call.__module__.startswith("flax."):  # The mask of a LayerNorm is not that of padding.
            taken.add("mask")
        return keywords_of(call) - taken

    def with_key(self, key: Array | None, context: dict[str, Any]) -> dict[str, Any]:
        """The context, and a key of its own for a module that names `key`."""
        named = key is not None and "key" in keywords_of(self.kind.__call__)
        return context | {"key": jax.random.fold_in(key, 0)} if named else context  # type: ignore[arg-type]

    def needs_key(self) -> ValueError:
        """The error for a call that draws random numbers without a key."""
        return ValueError(
            f"{self.name}: the module draws random numbers even with its dropout off, but the call "
            "has no key. Expected key=."
        )


def switched(name: str, on: bool) -> bool:
    """The value of a switch, with or without a key."""
    return SWITCHES[name] == on


def drops(module: Any) -> bool:
    """Whether one of Flax's dropout or attention modules has a rate above 0."""
    rate = module.rate if hasattr(module, "rate") else module.dropout_rate
    return isinstance(rate, jax.Array) or rate > 0


def cannot_carry(name: str, what: str, advice: str = "") -> RefusalError:
    """The error for a module with a state of its own."""
    return RefusalError(
        f"{name}: the module {what}. Expected none that keeps a state of its own, such as batch "
        "statistics, a cache or sown values: a layer sees each sample alone, and carries nothing "
        f"from call to call but a recurrent cell's carry.{advice}"
    )
