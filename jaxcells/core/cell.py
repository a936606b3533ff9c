"""The base class of recurrent cells."""

from abc import abstractmethod
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells._jax.meshes import with_auto_axes
from jaxcells.core.calling import check_given, checked_context, compiled
from jaxcells.core.checks import name_of
from jaxcells.core.keywords import KEYS
from jaxcells.core.layer import Layer
from jaxcells.core.mapping import key_for_shard, over_axes
from jaxcells.core.placement import cast, vary, varying_axes
from jaxcells.core.stateful import Stateful, prepared_dtype
from jaxcells.core.types import Params, PyTree, State


class Breaks(NamedTuple):
    """What interrupts a sequence. Each part is None if nothing of its kind does."""

    keep: Array | None  # false at a step that holds the state, and whose output is discarded
    reset: Array | None  # true at a kept step that starts from `initial`
    initial: State


class Cell(Stateful, Layer):
    """One step of a recurrence. Subclass it to write your own.

    A subclass declares `input_size` and writes `init`, `init_state` and `step`, all for one
    sample. The base class checks shapes, promotes dtypes, places the state and maps `step` over
    the batch axes.

    `input_size` is a number of features, a shape, or a pytree of `jax.ShapeDtypeStruct`, in which
    integers and booleans stay so. Each part of `x` has the batch axes before its own.

    The keywords of `step` are its context, as for a `Layer`. `dt` (default 1), `t`, `key` and a
    keyword marked `PerSample` arrive as the sample's own; any other arrives as the caller gave it.
    `sequence_key` is the sample's own too, and unlike `key` is the same at all steps of a sequence.

    Example:
        >>> class Total(jc.Cell):
        ...     input_size = 2
        ...     def init(self, key, dtype=jnp.float32): return {"gain": jnp.ones(2, dtype)}
        ...     def init_state(self, params): return jnp.zeros(2)
        ...     def step(self, params, h, x): return h, h + params["gain"] * x
        >>> model = jc.Recurrence(Total())
        >>> ys, h = model(*jc.setup(jax.random.key(0), model), jnp.ones((5, 2)))
        >>> print(ys[:, 0], h)
        [0. 1. 2. 3. 4.] [5. 5.]
    """

    _entries = "__call__", "step"

    @abstractmethod
    def step(self, params: Params, state: State, x: Array) -> tuple[Array, State]:
        """Return the output and the new state of one sample."""

    def __call__(
        self, params: Params, state: State, x: PyTree, **context: Any
    ) -> tuple[Array, State]:
        """Take one step on `x` of shape `(*batch, input_size)`; return `(y, state)`."""
        check_given(self, params, x)
        return self._call(params, state, x, **checked_context(self, context))

    @compiled
    def _call(self, params: Params, state: State, x: Array, **context: Any) -> tuple[Array, State]:
        for name in context.keys() & KEYS:
            context[name] = key_for_shard(context[name], x)
        return self._each_sample(self._checked_step, *self._prepare(params, state, x), context)

    def _checked_step(
        self, params: Params, state: State, x: Array, **context: Any
    ) -> tuple[Array, State]:
        result = self.step(params, state, x, **context)
        if type(result) is not tuple or len(result) != 2:
            raise TypeError(
                f"{name_of(self)}.step: expected it to return (y, state), got {name_of(result)}."
            )
        y = cast(result[0], prepared_dtype(params, state, x))
        return y, self._like_state("step", result[1], state)

    def _jacobian(self, params: Params, state: State, x: Array) -> Any:
        """∂(new state)/∂(state) of one sample as a `UnitJacobian`; None without a closed form."""
        return None

    def _jacobian_diagonal(self, params: Params, state: State, x: Array) -> Array | None:
        """The diagonal of that, in memory linear in the state; None without a closed form."""
        return None

    def _sequence_form(
        self, params: Params, state: State, xs: PyTree, breaks: Breaks
    ) -> tuple[Array, State]:
        """The outputs and the last state of one sample's T ≥ 1 steps, all at once.

        It stands in for the `step` of the class that writes it, and is given no context.
        """
        raise NotImplementedError


def computes_as(cell: Any, base: Any) -> bool:
    """Whether a call of `cell` is still the step of `base`, so that its shortcuts hold."""
    kind = type(cell)
    return issubclass(kind, base) and kind.step is base.step and kind.__call__ is Cell.__call__


def closed_form_diagonal(cell: Layer, params: Params, state: State, x: Array) -> Array | None:
    """The diagonal of ∂(new state)/∂(state) for each sample; None without a closed form."""
    # A closed form is given no context, so it cannot speak for a cell that takes one.
    if not isinstance(cell, Cell) or cell._description.keywords:
        return None
    return cell._each_sample(cell._jacobian_diagonal, *cell._prepare(params, state, x), {})


def has_sequence_form(cell: Layer) -> bool:
    """Whether the cell can take a whole sequence at once."""
    author = next((base for base in type(cell).__mro__ if "_sequence_form" in vars(base)), Cell)
    return author is not Cell and issubclass(author, Cell) and computes_as(cell, author)


def sequence_form(
    cell: Cell, params: Params, state: State, xs: PyTree, breaks: Breaks
) -> tuple[Array, State]:
    """All steps of such a cell. `xs`, the outputs and the masks begin with `(T, *batch)`."""
    spec, first = cell._description.input, jax.tree.map(lambda leaf: leaf[0], xs)
    params, state, first = cell._prepare(params, state, first)
    dtype, samples = prepared_dtype(params, state, first), spec.samples(first)
    rank = samples.ndim

    def one(params: Params, state: State, xs: PyTree, breaks: Breaks) -> tuple[Array, State]:
        ys, last = cell._sequence_form(params, state, xs, breaks)
        return cast(ys, dtype), cell._like_state("_sequence_form", last, state)

    def each(params: Params, *own: PyTree) -> tuple[Array, State]:
        return over_axes(lambda *own: one(params, *own), rank)(*own)

    by_sample = jax.tree.map(lambda a: jnp.moveaxis(a, 0, rank), (xs, breaks.keep, breaks.reset))
    xs, keep, reset = by_sample
    inputs = params, state, spec.converted(xs, dtype), Breaks(keep, reset, breaks.initial)
    inputs = vary(inputs, varying_axes(inputs))
    ys, last = with_auto_axes(each, *inputs, leading=(samples, rank))
    return jax.tree.map(lambda y: jnp.moveaxis(y, rank, 0), ys), last
