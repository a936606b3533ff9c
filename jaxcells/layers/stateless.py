"""Layers without a state."""

import dataclasses
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxcells.core.calling import checked_context, compiled, keywords_of
from jaxcells.core.checks import check_array, check_features, name_of
from jaxcells.core.layer import Component, Layer
from jaxcells.core.placement import cast, common_dtype
from jaxcells.core.types import DType, Params, State


class Stateless(Layer):
    """A subclass writes `_apply`, and this class checks and promotes its arguments."""

    def init(self, key: Array, dtype: DType = jnp.float32) -> Params:
        """There are no params."""
        return {}

    def __call__(
        self, params: Params, state: State, x: Array, **context: Any
    ) -> tuple[Array, None]:
        """Return `(y, None)`."""
        check_no_state(self, state)
        check_array(self, "x", x)
        return self._call(params, x, **checked_context(self, context)), None

    @compiled
    def _call(self, params: Params, x: Array, **context: Any) -> Array:
        return self._checked_apply(params, x, **context)

    def _checked_apply(self, params: Params, x: Array, **context: Any) -> Array:
        if self._features is not None:
            check_features(self, x, self._features)
        self._check_params(params)
        dtype = common_dtype(params, x)
        return self._apply(cast(params, dtype), x.astype(dtype), **context)

    @abstractmethod
    def _apply(self, params: Params, x: Array) -> Array:
        """The output. Keyword-only parameters are the layer's context."""

    @property
    def _features(self) -> int | None:
        """The size that the last axis of `x` must have."""
        return None

    def _keywords(self) -> frozenset[str]:
        return keywords_of(type(self)._apply)


@dataclasses.dataclass(frozen=True)
class Function(Layer):
    """A plain function of `x`, as a layer. It is given `t` or `key` if it names them."""

    function: Callable[..., Array]

    def init(self, key: Array, dtype: DType = jnp.float32) -> Params:
        return {}

    def __call__(
        self, params: Params, state: State, x: Array, **context: Any
    ) -> tuple[Array, None]:
        check_no_state(self, state)
        return self.function(x, **checked_context(self, context)), None

    def _keywords(self) -> frozenset[str]:
        try:
            return keywords_of(self.function) & {"t", "key"}
        except (TypeError, ValueError):  # Some built-in functions have no signature.
            return frozenset()


def as_layer(owner: object, layer: Any) -> Layer:
    """A layer as it is, and a plain function as a layer."""
    if isinstance(layer, Layer):
        return layer
    if not callable(layer) or isinstance(layer, type | Component):
        hint = " A field needs ODECell around it." if isinstance(layer, Component) else ""
        raise TypeError(f"{name_of(owner)}: expected a layer or a function, got {layer!r}.{hint}")
    return Function(layer)


def check_no_state(owner: object, state: State) -> None:
    """Require the state of a stateless layer."""
    if state is not None:
        raise TypeError(f"{name_of(owner)} has no state: expected None, got {name_of(state)}.")
