"""Layers without a state."""

import dataclasses
import inspect
import warnings
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells.core.calling import checked_context, compiled
from jaxcells.core.checks import check_array, hint_for, is_flax_module, name_of
from jaxcells.core.description import Description
from jaxcells.core.keywords import Keywords, keywords_of
from jaxcells.core.layer import Component, Layer
from jaxcells.core.placement import cast, common_dtype
from jaxcells.core.types import DType, Params, State

_KEYWORDS = {"t", "key", "dt", "lengths", "mask", "resets", "times", "t0"}


class Stateless(Layer):
    """A subclass writes `_apply`, and this class checks and promotes its arguments."""

    _entries = "__call__", "_apply"
    _checks_input = True

    def init(self, key: Array, dtype: DType = jnp.float32) -> Params:
        """There are no params."""
        return {}

    def __call__(
        self, params: Params, state: State, x: Array, **context: Any
    ) -> tuple[Array, None]:
        """Return `(y, None)`."""
        check_no_state(self, state)
        if not isinstance(x, jax.Array) and self._description.input.is_one_array:
            check_array(self, "x", x)
        return self._call(params, x, **checked_context(self, context)), None

    @compiled
    def _call(self, params: Params, x: Array, **context: Any) -> Array:
        return self._checked_apply(params, x, **context)

    def _checked_apply(self, params: Params, x: Array, **context: Any) -> Array:
        spec = self._description.input
        if hasattr(self, "input_size"):
            spec.checked_axes(self, x)
        self._check_params(params)
        dtype = common_dtype(params, x)
        x = spec.converted(x, dtype)
        y = self._apply(cast(params, dtype), x, **context)
        return y if common_dtype(params, x) == dtype else cast(y, dtype)  # Integers may be wider.

    @abstractmethod
    def _apply(self, params: Params, x: Array) -> Array:
        """The output. Keyword-only parameters are the layer's context."""

    def _described(self, inner: list[Description]) -> Description:
        usual = super()._described(inner)
        # One axis at most cannot be that of time.
        stepwise = all(len(part.shape) <= 1 for part in usual.input.parts)
        return dataclasses.replace(usual, stepwise=stepwise)


@dataclasses.dataclass(frozen=True, repr=False)
class Function(Layer):
    """A plain function of `x`, as a layer. It gets the library's keywords that it names."""

    function: Callable[..., Array]

    def init(self, key: Array, dtype: DType = jnp.float32) -> Params:
        return {}

    def __call__(
        self, params: Params, state: State, x: Array, **context: Any
    ) -> tuple[Array, None]:
        check_no_state(self, state)
        return self.function(x, **checked_context(self, context)), None

    def _described(self, inner: list[Description]) -> Description:
        # Any other callable may be a library's, whose `mask` is not that of padding.
        known = _KEYWORDS if inspect.isfunction(self.function) else {"t", "key"}
        try:
            named = keywords_of(self.function) & known
        except (TypeError, ValueError):  # Some built-in functions have no signature.
            named = frozenset()
        return dataclasses.replace(super()._described(inner), keywords=Keywords(named))

    def __repr__(self) -> str:
        return getattr(self.function, "__name__", None) or repr(self.function)


def as_layer(owner: object, layer: Any) -> Layer:
    """A layer as it is, and a plain function as a layer."""
    if isinstance(layer, Layer):
        return layer
    if not callable(layer) or isinstance(layer, type | Component):
        hint = hint_for(layer)
        raise TypeError(f"{name_of(owner)}: expected a layer or a function, got {layer!r}.{hint}")
    return Function(layer)


def check_layer(owner: object, layer: Any) -> None:
    """Require a layer or a function, and warn of a module, whose weights are no params."""
    as_layer(owner, layer)
    if is_flax_module(layer):
        warnings.warn(
            f"{name_of(owner)}: got the Flax module {name_of(layer)}, which is called as a plain "
            "function, so its weights are not among the params and will not be trained. Expected "
            "jaxcells.interop.flax.as_layer(module, input_size).",
            stacklevel=3,
        )


def check_no_state(owner: object, state: State) -> None:
    """Require the state of a stateless layer."""
    if state is not None:
        raise TypeError(f"{name_of(owner)} has no state: expected None, got {name_of(state)}.")
