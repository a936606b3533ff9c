"""Whether a model gives the same results one step at a time as over a whole sequence.

It is traced with each `Recurrence` replaced by a stand-in, and each other part checked on its own,
so that an error can name the part.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct

from jaxcells._jax.stepwise import LENGTH, recurrent, time_axis, why_not_stepwise
from jaxcells.core.calling import split_flags
from jaxcells.core.cell import Cell
from jaxcells.core.checks import name_of
from jaxcells.core.description import Description
from jaxcells.core.keywords import Context
from jaxcells.core.layer import Layer, components
from jaxcells.core.reach import is_ours
from jaxcells.core.types import Params, PyTree, State
from jaxcells.core.wrapper import Wrapper
from jaxcells.layers.bidirectional import Bidirectional
from jaxcells.layers.chain import Chain
from jaxcells.layers.checks import checked_sequence
from jaxcells.layers.dense import Dense
from jaxcells.layers.dropout import Dropout
from jaxcells.layers.recurrence import Recurrence
from jaxcells.layers.stateless import Stateless

OF_SEQUENCES = "lengths", "mask", "resets", "times", "t0"

_Layer = TypeVar("_Layer", bound=Layer)


class NotCausalError(ValueError):
    """A part of a model needs more than the present step and its state."""


class WrongAxisError(NotCausalError):
    """A `Recurrence` runs along another axis than the one that was taken for time."""


def checked_time_axes(
    model: Layer, params: Params, state: State, xs: PyTree, axis: int, context: Context
) -> list[tuple[int, ...]]:
    """Require that the model can be stepped, and return the time axis, or none, of each output.

    `xs` is a sequence of one step, whose time is `axis`.
    """
    flags, arrays = split_flags(context)

    def shapes(layer: Layer, xs: PyTree) -> list[ShapeDtypeStruct]:
        def call(params: Params, state: State, xs: PyTree, arrays: Context) -> PyTree:
            return layer(params, state, xs, **dict(flags), **arrays)[0]

        return jax.tree.leaves(jax.eval_shape(call, params, state, xs, arrays))

    state = model._description.start(params, state, xs, **context)
    params, state, xs, arrays = _sized(
        (params, state, xs, arrays), 2
    )  # An export may have any batch.
    short, long = shapes(model, xs), shapes(_checked(model), _lengthened(xs, axis))
    if [y.shape for y in short] != [y.shape for y in _sized(long, 1)]:
        raise _refusal(model, "its output has other axes for one step than for several")
    return [() if found is None else (found,) for found in map(time_axis, long)]


def with_parts(layer: Layer, change: Callable[[Layer], Layer]) -> Layer:
    """A copy, with `change` applied to the parts that may see the sequence."""
    if isinstance(layer, Bidirectional) or (isinstance(layer, Recurrence) and layer.reverse):
        raise _refusal(layer, "it looks ahead")
    if isinstance(layer, Recurrence):
        return layer
    if isinstance(layer, Cell):
        raise _refusal(layer, "it is a cell outside any Recurrence, in a model of sequences")
    if isinstance(layer, Chain):
        return changed(layer, layers=tuple(map(change, layer._children.values())))

    def one(value: PyTree) -> PyTree:
        if type(value) is tuple:
            return tuple(map(one, value))
        inside = components(value) if isinstance(value, Layer) else ()
        wrapped = isinstance(layer, Wrapper) and value is layer.layer
        return change(value) if wrapped or any(isinstance(c, Recurrence) for c in inside) else value

    if isinstance(layer, Stateless) or not layer._inner:
        return layer
    return changed(layer, **{name: one(value) for name, value in vars(layer).items()})


def changed(layer: _Layer, /, **fields: object) -> _Layer:
    """A copy with other fields. A subclass may have any constructor, so none is called."""
    copy = object.__new__(type(layer))
    vars(copy).update(vars(layer) | fields)
    return copy


def _checked(layer: Layer) -> Layer:
    """The layer as it is traced."""
    inner = with_parts(layer, _checked)
    if isinstance(inner, Recurrence):
        if type(inner) is Recurrence:
            return _StandIn(**vars(inner))
        # What a subclass does around the `__call__` of its base is checked like a wrapper.
        object.__setattr__(inner := changed(inner), "__class__", _standing_in(type(inner)))
    return _Checked(inner, layer)


@functools.cache
def _standing_in(kind: type) -> type:
    return type(kind.__name__, (kind, _StandIn), {})


class _StandIn(Recurrence):
    """A `Recurrence` that computes nothing, and shows in a trace what it was given."""

    def __call__(  # type: ignore[override]
        self, params: Params, state: State, xs: PyTree, **context: PyTree
    ) -> tuple[PyTree, State]:
        real = Recurrence(self.cell, time_major=self.time_major)
        axes = checked_sequence(self, xs)
        if not _has_steps(xs):
            raise _refusal(real, "its input is no sequence, as after return_sequence=False")
        if axes[axis := 0 if self.time_major else len(axes) - 1] != LENGTH:
            raise WrongAxisError(f"as_cell: expected {real!r} to run along T, got axes {axes}.")
        flags, arrays = split_flags({k: v for k, v in context.items() if v is not None})
        reads = params, arrays
        if arrays.keys() & OF_SEQUENCES or _has_steps(reads):
            raise _refusal(real, "a layer around it gives it keywords or params for a sequence")
        call = functools.partial(real, **dict(flags))
        y, after = jax.eval_shape(call, params, state, _sized(xs, 1), **arrays)
        if len(jax.tree.leaves(after)) != len(jax.tree.leaves(state)):
            raise _refusal(real, "a layer around it starts it anew at each call")
        y = _lengthened(y, axis)
        if not self.return_sequence:
            y = jax.eval_shape(functools.partial(jax.tree.map, lambda a: a.max(axis)), y)
        return recurrent(state, (xs, reads), y)


@dataclasses.dataclass(frozen=True, repr=False)
class _Checked(Wrapper):
    """Refuses a layer that cannot be stepped, and otherwise stands in for it."""

    original: Layer

    def __getattr__(self, name: str) -> object:  # A wrapper may read the options of its layer.
        return getattr(self.layer, name)

    def __call__(
        self, params: Params, state: State, x: PyTree, **context: PyTree
    ) -> tuple[PyTree, State]:
        flags, arrays = split_flags({k: v for k, v in context.items() if v is not None})
        key = {name: arrays.pop(name) for name in arrays.keys() & {"key"}}

        def call(state: State, key: Context, rest: PyTree) -> tuple[PyTree, State]:
            params, x, arrays = rest
            return self.layer(params, state, x, **dict(flags), **key, **arrays)

        rest = params, x, arrays
        if not _has_steps(rest) and not jax.tree.leaves(state):  # a head on the last output
            y = jax.eval_shape(call, state, key, rest)[0]
        elif (axis := self._among_samples(x)) is not None and not _has_steps((params, arrays)):
            y = _lengthened(jax.eval_shape(call, state, key, _sized(rest, 1))[0], axis)
        else:
            y = self._traced(call, state, key, rest)
        return recurrent(state, rest, y)

    def _among_samples(self, x: PyTree) -> int | None:
        """The time axis, if the layer is one of ours that maps over it as over a batch."""
        layer = self.layer
        # An activation and a mask are made for the whole array.
        if not isinstance(layer, Stateless) or isinstance(layer, Dense | Dropout):
            return None
        axes = layer._description.input.axes(x)
        return axes.index(LENGTH) if is_ours(type(layer)) and LENGTH in axes else None

    def _traced(self, call: Callable[..., PyTree], *args: PyTree) -> PyTree:
        try:
            reason, y = why_not_stepwise(call, *args)
        except NotCausalError:  # It names a part inside this one.
            raise
        except Exception as error:
            raise NotCausalError(
                f"as_cell: cannot tell whether {self.original!r} mixes steps. Expected it to take "
                f"a sequence of any length T, got {name_of(error)}: {error}"
            ) from error
        if reason:
            raise _refusal(self.original, reason)
        return y

    def _described(self, inner: list[Description]) -> Description:
        return self.original._description


def _refusal(layer: Layer, reason: str) -> NotCausalError:
    return NotCausalError(
        f"as_cell: {layer!r} cannot take one step at a time, since {reason}. Expected forward "
        "Recurrences, and between them only what treats all steps apart and alike."
    )


def _has_steps(tree: PyTree) -> bool:
    return any(LENGTH in jnp.shape(leaf) for leaf in jax.tree.leaves(tree))


def _sized(tree: PyTree, size: int) -> PyTree:
    """The shapes of a tree, with that size in place of each symbolic one."""

    def one(leaf: ShapeDtypeStruct) -> ShapeDtypeStruct:
        shape = [size if jax.export.is_symbolic_dim(n) else n for n in leaf.shape]
        return ShapeDtypeStruct(shape, leaf.dtype, weak_type=leaf.weak_type)

    return jax.tree.map(one, jax.eval_shape(lambda tree: tree, tree))


def _lengthened(tree: PyTree, axis: int) -> PyTree:
    """The shapes of sequences of one step, at any length."""

    def one(leaf: ShapeDtypeStruct) -> ShapeDtypeStruct:
        return ShapeDtypeStruct((*leaf.shape[:axis], LENGTH, *leaf.shape[axis + 1 :]), leaf.dtype)

    return jax.tree.map(one, tree)
