"""The layer protocol and `setup`."""

import dataclasses
import functools
import inspect
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Iterator
from numbers import Number
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcells.core.checks import (
    check_params,
    check_representable,
    hint_for,
    leaf_shapes,
    name_of,
    same_structure,
)
from jaxcells.core.contents import cached_by_contents, cached_if_unchanging, contents
from jaxcells.core.description import Description, is_trained, without_trained
from jaxcells.core.inputs import InputSpec
from jaxcells.core.keywords import Keywords
from jaxcells.core.overrides import take_overrides
from jaxcells.core.pickling import finishing, packed, unpacked
from jaxcells.core.placement import filled_unless, place
from jaxcells.core.reach import is_ours
from jaxcells.core.types import DType, Params, PyTree, Shape, State

_LONG = 8  # A longer tuple that ends in a number is taken for an array, and is not searched.


class Component(ABC):
    """What layers and fields share: a hashable description that makes params and a state."""

    _entries: ClassVar[tuple[str, ...]] = ("__call__",)  # the methods that a call runs through
    _checks_input: ClassVar[bool] = False  # whether `input_size` is required of x

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "__setstate__" in vars(cls):
            cls.__setstate__ = finishing(cls.__setstate__)  # type: ignore[method-assign]
        # Layers that compare equal share a compilation. A dataclass comparison would overlook what
        # a plain subclass stores, and tell apart all whose option is a method.
        compares = next(base for base in cls.__mro__ if "__eq__" in vars(base))
        plain = is_ours(compares) and not (is_ours(cls) or inspect.get_annotations(cls))
        differs = take_overrides(cls) or plain or "__init__" in vars(cls)
        if dataclasses.is_dataclass(cls) and differs and "__eq__" not in vars(cls):
            for name in {"__eq__", "__hash__"} - vars(cls).keys():
                setattr(cls, name, getattr(Component, name))

    @abstractmethod
    def init(self, key: Array, dtype: DType = jnp.float32) -> Params:
        """Draw the params, a nested dict of arrays."""

    def init_state(self, params: Params, x: Array | None = None) -> State:
        """The initial state: of one sample, or batched and placed like `x` if that is given."""
        return None

    @property
    def _inner(self) -> list["Component"]:
        """The layers and fields that it calls: those among its attributes."""
        return list(_among(vars(self).values()))

    @property
    @cached_if_unchanging
    def _description(self) -> Description:
        return self._described([part._description for part in self._inner])

    def _described(self, inner: list[Description]) -> Description:
        """What holds whatever it does with those inside it. A subclass adds what it knows."""
        if online := [index for index, part in enumerate(inner) if part.online]:
            _check_no_params(self, self._inner[: online[-1]])
        # A layer that looks at the whole batch may count in its `input_size` what it adds to x.
        spec = InputSpec.of(self, getattr(self, "input_size", None))
        return Description(
            input=spec.of_any_sizes() if spec.is_vector and not self._checks_input else spec,
            keywords=Keywords.of(type(self), self._entries, [part.keywords for part in inner]),
            start=functools.partial(_start, self),
            start_without_input=functools.partial(_start_without_input, self),
            trained=getattr(self, "train_state", False)
            or any(is_trained(p.trained) for p in inner),
            needs_t0=any(part.needs_t0 for part in inner),
            refuses_negative_dt=any(part.refuses_negative_dt for part in inner),
            online=bool(online),
            filler=0,
            time_major=bool(getattr(self, "time_major", any(part.time_major for part in inner))),
        )

    def _check_params(self, params: Params) -> None:
        check_params(self, params, param_shapes(self))

    def __getstate__(self) -> dict[str, Any]:
        return {name: packed(value) for name, value in vars(self).items()}

    @finishing
    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({name: unpacked(value) for name, value in state.items()})

    # Dataclasses replace the three methods below. They serve subclasses that are plain classes.

    def _options(self) -> tuple[tuple[str, Hashable], ...]:
        options = dict(vars(self))
        kind: type = type(self)
        for field in dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ():
            if field.name not in options:
                make = field.default_factory
                options[field.name] = make() if callable(make) else getattr(kind, field.name, None)
        return tuple(
            (name, value if isinstance(value, Hashable) else (id(value), contents(value)))
            for name, value in sorted(options.items())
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
    Containers hand a layer the keywords that its `__call__` names. A `**context` also gets those
    that the layers among its fields take; with no such field, all of the call's.
    To write a recurrent cell, subclass `Cell`; for a layer around one other, `Wrapper`.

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
    return params, without_trained(layer.init_state(params), layer._description.trained)


def components(component: Component) -> Iterator[Component]:
    """A component, and every other that it is made of."""
    yield component
    for part in component._inner:
        yield from components(part)


def filled_in(state: State, initial: State) -> State:
    """A container's state, with the parts that were left as None taken from `initial`."""
    if isinstance(state, dict) and isinstance(initial, dict):
        held = {name: part for name, part in state.items() if jax.tree.leaves(part)}
        return held | {name: filled_in(state.get(name), part) for name, part in initial.items()}
    return initial if state is None else state


def _check_no_params(owner: Component, ahead_of_rtrl: list[Component]) -> None:
    """Their gradient would miss every earlier step, and give no sign of it."""
    for part in filter(param_shapes, ahead_of_rtrl):
        raise TypeError(
            f"{name_of(owner)}: expected no layer with params ahead of an RTRL, which carries the "
            f"derivative in its own only, got {part!r}. Put one RTRL around both."
        )


def _among(items: Iterable[object], within: tuple[int, ...] = ()) -> Iterator[Component]:
    for item in items:
        if isinstance(item, Component):
            yield item
        elif isinstance(item, tuple | list | dict) and item and id(item) not in within:
            parts = list(item.values()) if isinstance(item, dict) else item
            if not isinstance(parts[-1], Number) or len(parts) < _LONG:
                yield from _among(parts, (*within, id(item)))


def _start(layer: Any, params: Params, state: State, x: PyTree, **context: PyTree) -> State:
    """Only a call shows what type of state a user's layer returns. The compiler drops that call."""
    if state is None:
        state = layer.init_state(params, x)
    if not jax.tree.leaves(state):
        return state
    if "dt" in layer._description.keywords.named:
        context.setdefault("dt", 1.0)
    after = layer(params, state, x, **context)[1]
    if not same_structure(state, after):
        state = filled_in(state, layer.init_state(params, x))

    def like(old: Array, new: Array) -> Array:
        if jax.typeof(old) == jax.typeof(new):
            return old
        return place(jnp.asarray(old, jnp.result_type(new)), (), jnp.asarray(new))

    return jax.tree.map(like, state, after) if same_structure(state, after) else state


def _start_without_input(layer: Component, params: Params) -> State:
    """Nothing tells which part of a user's state is an inner layer's, so NaN in one spoils all."""
    known = jnp.array(True)
    for part in layer._inner:
        own = part.init(jax.random.key(0), jnp.float32)
        blank, usual = part._description.start_without_input(own), part.init_state(own)
        for a, b in zip(jax.tree.leaves(blank), jax.tree.leaves(usual), strict=True):
            known = known & (jnp.isnan(a) == jnp.isnan(b)).all()
    return filled_unless(known, layer.init_state(params), np.nan)


@cached_by_contents
def param_shapes(component: Component) -> dict[str, Shape]:
    """The shape of each param, by its path."""
    return leaf_shapes(jax.eval_shape(lambda: component.init(jax.random.key(0), jnp.float32)))


def describe(component: Any) -> str:
    """A `repr` that reads like the call that made the object, without the default options."""

    def show(value: Any) -> str:
        return getattr(value, "__name__", None) or repr(value)

    parts = []
    for name, parameter in inspect.signature(type(component)).parameters.items():
        value = getattr(component, name, parameter.default)
        if inspect.ismethod(value) and value.__self__ is component:
            continue
        if parameter.kind is parameter.VAR_POSITIONAL and value is not parameter.empty:
            parts += [show(item) for item in value]
        elif parameter.kind is parameter.VAR_KEYWORD and value is not parameter.empty:
            parts += [f"{key}={show(item)}" for key, item in dict(value).items()]
        elif value is not parameter.default and repr(value) != repr(parameter.default):
            positional = parameter.kind is not parameter.KEYWORD_ONLY
            parts.append(show(value) if positional else f"{name}={show(value)}")
    return f"{type(component).__name__}({', '.join(parts)})"
