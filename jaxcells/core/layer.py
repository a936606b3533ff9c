"""The layer protocol and `setup`."""

import dataclasses
import inspect
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcells.core.calling import keywords_of
from jaxcells.core.checks import check_params, check_representable, hint_for, leaf_shapes, name_of
from jaxcells.core.contents import cached_by_contents, contents
from jaxcells.core.inputs import InputSpec
from jaxcells.core.pickling import packed, unpacked, with_defaults
from jaxcells.core.types import DType, Params, PyTree, Shape, State


class Component(ABC):
    """What layers and fields share: a hashable description that makes params and a state."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # An inherited dataclass comparison would overlook what a new `__init__` stores, and layers
        # that compare equal share a compilation.
        if dataclasses.is_dataclass(cls) and "__init__" in vars(cls) and "__eq__" not in vars(cls):
            for name in {"__eq__", "__hash__"} - vars(cls).keys():
                setattr(cls, name, getattr(Component, name))

    @abstractmethod
    def init(self, key: Array, dtype: DType = jnp.float32) -> Params:
        """Draw the params, a nested dict of arrays."""

    def init_state(self, params: Params, x: Array | None = None) -> State:
        """The initial state: of one sample, or batched and placed like `x` if that is given."""
        return None

    def _input_spec(self) -> InputSpec:
        """One sample's input at one step: what `input_size` says, or else any vector."""
        return InputSpec.of(self, getattr(self, "input_size", None))

    def _check_given(self, params: Params, x: PyTree) -> None:
        """Check what `jit` would hide: that `x` is made of arrays, and that no integer is lost."""
        if not (isinstance(x, jax.Array | np.ndarray) and x.dtype.kind == "f"):
            self._input_spec().checked_axes(self, x)
            self._input_spec().check_integers(self, params, x)

    def _keywords(self) -> frozenset[str]:
        """The context keywords that a call takes."""
        return frozenset()

    def _start(self, params: Params, state: State, x: Array, **context: Any) -> State:
        """The state that a call on `x` starts from, of the very type that the call returns."""
        return self.init_state(params, x) if state is None else state

    def _start_without_input(self, params: Params) -> State:
        """One sample's initial state, with NaN in whatever would depend on the input."""
        return self.init_state(params)

    def _setup_state(self, params: Params) -> State:
        """The state that `setup` returns: None where a copy would go stale in training."""
        return None if getattr(self, "train_state", False) else self.init_state(params)

    def _check_params(self, params: Params) -> None:
        check_params(self, params, _param_shapes(self))

    def __getstate__(self) -> dict[str, Any]:
        return {name: packed(value) for name, value in vars(self).items()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        options = {name: unpacked(value) for name, value in state.items()}
        vars(self).update(with_defaults(type(self), options))

    # Dataclasses replace the three methods below. They serve subclasses that are plain classes.

    def _options(self) -> tuple[tuple[str, Hashable], ...]:
        return tuple(
            (name, value if isinstance(value, Hashable) else (id(value), contents(value)))
            for name, value in sorted(with_defaults(type(self), vars(self)).items())
        )

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self._options() == other._options()

    def __hash__(self) -> int:
        return hash((type(self), self._options()))

    def __repr__(self) -> str:
        return describe(self)


class Layer(Component):
    """A pure function of `(params, state, x)`, described by a frozen, hashable object.

    A layer holds no arrays, so it can be given to `jax.jit`, as the function or as a static
    argument. Subclasses write `init`, `__call__` and, if they have a state, `init_state`.
    The keyword-only parameters of `__call__` are the context that containers hand to the layer.
    To write a recurrent cell, subclass `Cell` instead.

    Example:
        >>> class Scale(jc.Layer):
        ...     def init(self, key, dtype=jnp.float32):
        ...         return {"gain": jnp.full((), 3, dtype)}
        ...     def __call__(self, params, state, x):
        ...         return params["gain"] * x, state
        >>> model = jc.Chain(Scale(), Scale())
        >>> print(jax.jit(model)(*jc.setup(jax.random.key(0), model), jnp.ones(2))[0])
        [9. 9.]
    """

    @abstractmethod
    def __call__(self, params: Params, state: State, x: Array, **context: Any) -> tuple[Any, State]:
        """Return the output and the new state. `state=None` starts from the initial state."""

    def _keywords(self) -> frozenset[str]:
        return keywords_of(type(self).__call__)

    def _needs_t0(self) -> bool:
        """Whether a step with `dt = 0` would discard its input."""
        return False

    def _dropped_input(self) -> float:
        """What a dropped step, whose results are discarded, is given in place of its input."""
        return 0

    def _check_dt(self, dt: Any) -> None:
        """Refuse a concrete `dt` that the layer cannot take."""


def setup(key: Array, layer: Component, dtype: DType = jnp.float32) -> tuple[Params, State]:
    """Draw the params of a layer or a field, and make its initial state.

    Args:
        key: A JAX random key.
        layer: A `Layer` or a `Field`.
        dtype: The floating dtype of the params.

    Returns:
        `(params, state)`. The state is that of one sample, and broadcasts over the batch axes of
        an input. It is None for a stateless layer, and where `train_state=True` keeps the initial
        state in `params`.

    Example:
        >>> params, state = jc.setup(jax.random.key(0), jc.GRUCell(2, 4))
        >>> sorted(params), state.shape
        (['bias_hh', 'bias_ih', 'weight_hh', 'weight_ih'], (4,))
        >>> params, state = jc.setup(jax.random.key(0), jc.GRUCell(2, 4, train_state=True))
        >>> params["hidden_state"].shape, state
        ((4,), None)
    """
    if not isinstance(layer, Component):
        raise TypeError(
            f"setup: expected (key, layer) with a Layer or a Field, got {name_of(layer)} "
            f"as the layer.{hint_for(layer)}"
        )
    if isinstance(key, int):
        raise TypeError(f"setup: expected a key such as jax.random.key({key}), got the int {key}.")
    if not jnp.issubdtype(dtype, jnp.inexact):
        raise TypeError(f"setup: dtype must be floating or complex, got {jnp.dtype(dtype)}.")
    if dtype not in (float, complex):
        check_representable("setup", "dtype", dtype)
    params = layer.init(key, jax.dtypes.canonicalize_dtype(dtype))
    return params, layer._setup_state(params)


def components(value: Any) -> Iterator[Component]:
    """A component, and every other that it is made of."""
    if isinstance(value, Component):
        yield value
        value = tuple(vars(value).values())
    for item in value if isinstance(value, tuple | list) else ():
        yield from components(item)


@cached_by_contents
def _param_shapes(component: Component) -> dict[str, Shape]:
    return leaf_shapes(jax.eval_shape(lambda: component.init(jax.random.key(0), jnp.float32)))


def describe(component: Any) -> str:
    """A `repr` that reads like the call that made the object, without the default options."""

    def show(value: Any) -> str:
        return getattr(value, "__name__", None) or repr(value)

    parts = []
    for name, parameter in inspect.signature(type(component)).parameters.items():
        value = getattr(component, name, parameter.default)
        if parameter.kind is parameter.VAR_POSITIONAL and value is not parameter.empty:
            parts += [show(item) for item in value]
        elif parameter.kind is parameter.VAR_KEYWORD and value is not parameter.empty:
            parts += [f"{key}={show(item)}" for key, item in dict(value).items()]
        elif value is not parameter.default and repr(value) != repr(parameter.default):
            positional = parameter.kind is not parameter.KEYWORD_ONLY
            parts.append(show(value) if positional else f"{name}={show(value)}")
    return f"{type(component).__name__}({', '.join(parts)})"
