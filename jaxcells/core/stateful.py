"""What cells and fields share: a state that is written for one sample, then checked and placed."""

import contextvars
import dataclasses
import functools
import inspect
from abc import abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells._jax.meshes import with_auto_axes
from jaxcells._jax.values import is_inexact
from jaxcells.core.calling import compiled, split_flags
from jaxcells.core.checks import leaf_shapes, name_of, same_structure
from jaxcells.core.description import Description
from jaxcells.core.inputs import SizeDict
from jaxcells.core.layer import Component
from jaxcells.core.mapping import over_samples, shared_and_own, with_times
from jaxcells.core.placement import (
    cast,
    common_dtype,
    is_complex,
    place,
    real_dtype,
    vary,
    varying_axes,
)
from jaxcells.core.types import DType, Params, PyTree, Shape, State

_DRAWING = contextvars.ContextVar("drawing", default=False)  # whether an `init` is running


class Stateful(Component):
    """A component that reads a batch of inputs and carries a state for each sample."""

    _checks_input = True

    if TYPE_CHECKING:  # A field of a dataclass, a class attribute or a property: all will do.
        input_size: Any

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if inspect.isfunction(inspect.getattr_static(cls, "init")):
            wrap_written(cls, "init", _drawing)
        wrap_written(cls, "init_state", _batched_and_placed)

    def __post_init__(self, *args: Any) -> None:
        if type(size := vars(self).get("input_size")) is dict:
            vars(self)["input_size"] = SizeDict(size)
        if inherited := getattr(super(), "__post_init__", None):
            inherited(*args)

    @abstractmethod
    def init_state(self, params: Params, x: Array | None = None) -> State:
        """The initial state: of one sample, or batched and placed like `x` if that is given.

        A subclass may return the state of one sample in either case. The base class broadcasts it.
        """

    def _checked_batch(self, x: PyTree) -> Shape:
        if not hasattr(self, "input_size"):
            raise TypeError(f"{name_of(self)}: expected the class to declare input_size.")
        return self._description.input.checked_axes(self, x)

    def _prepare(self, params: Params, state: State, x: PyTree) -> tuple[Params, State, PyTree]:
        """Check the arguments of a call, and bring them to one dtype, batch shape and place."""
        batch = self._checked_batch(x)
        self._check_params(params)
        sample = jax.eval_shape(self.init_state, params)
        if state is None:
            state = self.init_state(params, x)
        check_state(self, state, sample, batch, f"x of shape {jax.tree.map(jnp.shape, x)}")
        dtype, spec = _call_dtype(params, state, x, sample), self._description.input
        state = _conform(params, state, spec.samples(x), sample, dtype)
        return cast(params, dtype), state, spec.converted(x, dtype)

    def _described(self, inner: list[Description]) -> Description:
        usual = super()._described(inner)

        def start_without_input(params: Params) -> State:
            start = functools.partial(self.init_state, params)
            return usual.input.without_values(start, common_dtype(params))

        return dataclasses.replace(
            usual,
            start=lambda params, state, x, **_: self._prepare(params, state, x)[1],
            start_without_input=start_without_input,
            batch_from=(0, 0),
        )

    def _each_sample(
        self,
        function: Callable[..., PyTree],
        params: Params,
        state: State,
        x: Array,
        context: dict[str, Any],
    ) -> PyTree:
        """Map `function(params, state, x, **context)`, written for one sample, over the batch."""
        samples, context = self._description.input.samples(x), dict(context)
        if "dt" in self._description.keywords.named:
            context.setdefault("dt", 1.0)
        context = with_times(
            self, context, samples, lambda t: self._as_time(t, prepared_dtype(params, state, x))
        )
        shared, own = shared_and_own(self, context, samples)
        flags, shared = split_flags(shared)

        def each(params: Params, shared: Any, samples: Array, *batched: PyTree) -> PyTree:
            def one(state: State, x: PyTree, own: dict[str, PyTree]) -> PyTree:
                return function(params, state, x, **dict(flags), **shared, **own)

            return over_samples(one, samples, *batched)

        args = params, shared, samples, state, x, own
        if self._description.input.has_integers:  # An explicit mesh has no rule for `table[ids]`.
            return with_auto_axes(each, *args, leading=(samples, samples.ndim))
        return each(*args)

    def _as_time(self, time: Any, dtype: DType) -> Array:
        """A time as the equations want it, in a call of that dtype."""
        return jnp.asarray(time, real_dtype(dtype))

    def _like_state(self, method: str, result: State, state: State) -> State:
        """Require of a subclass's result the structure and shapes of the state, and cast it."""
        if not same_structure(result, state) or leaf_shapes(result) != leaf_shapes(state):
            raise ValueError(
                f"{name_of(self)}.{method}: expected a state shaped "
                f"{jax.tree.map(jnp.shape, state)}, got {jax.tree.map(jnp.shape, result)}."
            )

        def one(new: Array, old: Array) -> Array:
            if is_complex(new) > is_complex(old) or is_inexact(new) > is_inexact(old):
                raise TypeError(
                    f"{name_of(self)}.{method}: expected a state of dtype {old.dtype}, like "
                    f"that of init_state, got {jnp.result_type(new)}."
                )
            return jnp.asarray(new, old.dtype)

        return jax.tree.map(one, result, state)


def prepared_dtype(params: Params, state: State, x: PyTree) -> DType:
    """The dtype of a call whose arguments `_prepare` has made. Integers in `x` may be wider."""
    real_parts = [leaf for leaf in jax.tree.leaves(state) if not is_complex(leaf)]
    has_floats = any(map(is_inexact, jax.tree.leaves((params, real_parts))))
    return common_dtype((params, real_parts) if has_floats else x)


def input_for(component: Component, params: Params, state: State, x: PyTree) -> PyTree:
    """`x`, repeated for each sample if it is a single input and the state is batched."""
    if component._description.input.checked_axes(component, x):
        return x
    sample = jax.tree.leaves(jax.eval_shape(component.init_state, params))
    pairs = zip(jax.tree.leaves(state), sample, strict=False)
    batches = [jnp.shape(leaf)[: max(jnp.ndim(leaf) - model.ndim, 0)] for leaf, model in pairs]
    batch = max(batches, key=len, default=())
    return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, batch + leaf.shape), x)


def wrap_written(cls: type, name: str, wrap: Callable[..., Any]) -> None:
    """Wrap a method that the class wrote, or took from a mixin that has not wrapped it."""
    author = next(base for base in cls.__mro__ if name in vars(base))
    method = getattr(cls, name)
    abstract = getattr(method, "__isabstractmethod__", False)
    if (author is cls or not issubclass(author, Stateful)) and not abstract:
        setattr(cls, name, wrap(method))


def _drawing(written: Callable[..., Params]) -> Callable[..., Params]:
    """An `init` that may ask for the state before it has all the params."""

    @functools.wraps(written)
    def init(self: Stateful, *args: Any, **kwargs: Any) -> Params:
        token = _DRAWING.set(True)
        try:
            return written(self, *args, **kwargs)
        finally:
            _DRAWING.reset(token)

    return init


def _batched_and_placed(written: Callable[..., State]) -> Callable[..., State]:
    """Turn the `init_state` that a subclass wrote into the one that callers are promised."""
    reads_input = len(inspect.signature(written).parameters) > 2

    @compiled
    def initial_state(self: Stateful, params: Params, x: PyTree, drawing: bool) -> State:
        if not drawing:
            self._check_params(params)
        sample = written(self, params, None) if reads_input else written(self, params)
        sample = jax.tree.map(jnp.asarray, sample)
        if x is None:
            return cast(sample, common_dtype(params))
        self._checked_batch(x)
        state = written(self, params, x) if reads_input else sample
        samples = self._description.input.samples(x)
        return _conform(params, state, samples, sample, common_dtype(params, x))

    @functools.wraps(written)
    def init_state(self: Stateful, params: Params, x: Array | None = None) -> State:
        return initial_state(self, params, x, drawing=_DRAWING.get())

    return init_state


def _call_dtype(params: Params, state: State, x: Array, sample: State) -> DType:
    """Promote params, state and x. A state that is always complex lends only its precision."""
    parts = []
    for leaf, model in zip(jax.tree.leaves(state), jax.tree.leaves(sample), strict=True):
        if not is_complex(model):
            parts.append(leaf)
        elif jnp.result_type(leaf) != jnp.complex64:
            parts.append(jnp.real(leaf))
    return common_dtype(params, parts, x)


def _conform(params: Params, state: State, samples: Array, sample: State, dtype: DType) -> State:
    """Give each leaf the dtype of the call, and the axes and the place of `samples`."""

    def one(leaf: Array, model: Array) -> Array:
        target = cast(jnp.zeros((), model.dtype), dtype).dtype
        return place(jnp.asarray(leaf, target), model.shape, samples)

    return vary(jax.tree.map(one, state, sample), varying_axes((params, state, samples)))


def check_state(owner: object, state: State, sample: State, batch: Shape, source: str) -> None:
    """Require a state like `sample` that broadcasts over the `batch` axes, those of `source`."""
    if not same_structure(state, sample):
        raise TypeError(
            f"{name_of(owner)}: expected the state as {_outline(sample)}, got {_outline(state)}."
            + (
                " Name its parts: libraries order them differently (Flax carries (c, h), "
                "PyTorch (h, c))."
                if type(state) in (tuple, list) and hasattr(sample, "_fields")
                else ""
            )
        )
    given = leaf_shapes(state)
    for name, shape in leaf_shapes(sample).items():
        lead = len(given[name]) - len(shape)
        fits = 0 <= lead <= len(batch) and given[name][lead:] == shape
        if not fits or any(
            size not in (1, full)
            for size, full in zip(given[name][:lead], batch[len(batch) - lead :], strict=True)
        ):
            expected = " or ".join(map(str, dict.fromkeys([shape, batch + shape])))
            raise ValueError(
                f"{name_of(owner)}: expected state{'.' if name else ''}{name} of shape "
                f"{expected} for {source}, got {given[name]}."
            )


def _outline(state: State) -> str:
    if hasattr(state, "_fields"):
        return f"{type(state).__name__}({', '.join(state._fields)})"
    if isinstance(state, dict):
        return f"a dict with keys {sorted(state)}"
    if isinstance(state, tuple | list):
        return f"a plain {type(state).__name__} of {len(state)}"
    return "None" if state is None else "an array"
