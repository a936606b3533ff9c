"""A Linen or an NNX module as pure functions: what the two kinds share."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import jax
from flax import linen, nnx
from jax import Array

from jaxcells.core.keywords import KEYS, keywords_of
from jaxcells.core.types import DType, Params, PyTree, Shape, State

InputShape: TypeAlias = Callable[[Any], Shape]  # for a module, what `initialize_carry` is given

# The arguments and attributes that follow the key, each with its value while there is one.
SWITCHES = {"deterministic": False, "train": True, "training": True, "is_training": True}
# A `Chain` would hand these to the module, where they mean something else or nothing.
_OF_SEQUENCES = frozenset({"lengths", "resets", "times", "t0"})
PADDING = "mask", "lengths", "seq_lengths"  # by which a module of sequences may be told of it
_HANDING_ON = linen.Sequential, nnx.Sequential, linen.WeightNorm
_ATTENTION = linen.MultiHeadDotProductAttention, nnx.MultiHeadAttention


class RefusalError(ValueError):
    """The module cannot be a layer, whatever the shape of its input."""


class Adapter(ABC):
    """A module, taken as Flax takes it: the caller decides whether the input has a batch axis."""

    may_draw = True  # whether any call could draw random numbers
    inner: type | None = None  # the class to which one of Flax's containers hands its keywords

    def __init__(self, module: linen.Module | nnx.Module) -> None:
        self.kind = type(module)
        part: Any = module
        while isinstance(part, _HANDING_ON) and self._is_stock:
            held = [part.layer_instance] if isinstance(part, linen.WeightNorm) else part.layers
            part = next(iter(held), None)
            self.inner = type(part)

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
    def keywords(self) -> dict[str, inspect.Parameter]:
        """The keyword-only parameters that are left to the caller."""
        taken = self._taken.items()
        return {n: p for n, p in taken if p.kind is p.KEYWORD_ONLY and n not in self.withheld}

    @property
    def takes_any(self) -> bool:
        """Whether the module has a `**kwargs`. Flax's own only hand theirs on."""
        return not self._is_stock and any(p.kind is p.VAR_KEYWORD for p in self._taken.values())

    @property
    def withheld(self) -> set[str]:
        """The keywords that a caller cannot hand on. A LayerNorm's mask is not that of padding."""
        return {*SWITCHES, *_OF_SEQUENCES, *KEYS, "rngs", *["mask"] * self._is_stock}

    def padding(self, keep: Array, optional: bool) -> dict[str, Array]:
        """The keywords that tell the module to keep these first steps, the optional ones or not."""
        values = dict.fromkeys(PADDING[1:], keep.sum(-1))
        if not self._is_stock:
            values["mask"] = keep
        elif issubclass(self.inner or self.kind, _ATTENTION):
            values["mask"] = keep[..., None, None, :]  # for every head and every query
        return {
            name: values[name]
            for name, parameter in self._taken.items()
            if name in values and (optional or parameter.default is parameter.empty)
        }

    @property
    def _taken(self) -> Mapping[str, inspect.Parameter]:
        kind = self.inner or self.kind
        is_module = issubclass(kind, linen.Module | nnx.Module)
        return inspect.signature(kind.__call__).parameters if is_module else {}

    @property
    def _is_stock(self) -> bool:
        return getattr((self.inner or self.kind).__call__, "__module__", "").startswith("flax.")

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
