"""A model of sequences, for one step at a time."""

import contextlib
import dataclasses
import functools

import jax
import jax.numpy as jnp

from jaxcells.core.batch_axes import told_batch
from jaxcells.core.calling import checked_context, compiled
from jaxcells.core.cell import Cell
from jaxcells.core.checks import hint_for
from jaxcells.core.description import Description
from jaxcells.core.layer import Layer
from jaxcells.core.types import Params, PyTree, State
from jaxcells.core.wrapper import Wrapper
from jaxcells.layers.causality import (
    OF_SEQUENCES,
    NotCausalError,
    WrongAxisError,
    changed,
    checked_time_axes,
    with_parts,
)
from jaxcells.layers.chain import Chain
from jaxcells.layers.recurrence import Recurrence


def as_cell(model: Layer) -> Layer:
    """The same model for one step at a time, with the same params and state.

    Stepping it through a sequence gives the outputs and the last state of one call of `model`. In
    place of `times` it takes `dt`, and `reset_state` does the work of `resets`.

    With `return_sequence=False`, each output is the model's for the steps so far.

    It refuses `Bidirectional` and `reverse=True`. A function, a `Wrapper` or a Flax module is
    traced, and refused unless it surely treats all steps apart and alike. If a function comes ahead
    of the first layer that has an `input_size`, that happens at the first call.

    Args:
        model: A `Recurrence`, or any model that holds some. A cell is returned as it is.

    Returns:
        A cell, whose `x` has no time axis.

    Example:
        >>> model = jc.Chain(rnn=jc.Recurrence(jc.GRUCell(2, 4)), head=jc.Dense(4, 1))
        >>> params, state = jc.setup(jax.random.key(0), model)
        >>> cell, xs = jc.as_cell(model), jnp.ones((3, 5, 2))
        >>> for t in range(5):
        ...     y, state = cell(params, state, xs[:, t])
        >>> np.allclose(y, model(params, None, xs)[0][:, -1], atol=1e-6)
        True
    """
    if not isinstance(model, Layer):
        raise TypeError(f"as_cell: expected a layer, got {model!r}.{hint_for(model)}")
    if _holds_cell(model) and not model._description.reads_sequences:
        return model
    cell, spec = AsCell(_by_scan(model)), model._description.input
    if spec.is_exact:
        # One that mixes steps only with a batch, or only without, may be trained so and served not.
        for batch in (), (2,):
            x = jax.eval_shape(functools.partial(spec.full, 0, jnp.float32, batch))
            try:
                params = jax.eval_shape(lambda: model.init(jax.random.key(0)))
                jax.eval_shape(cell._time_axes, params, None, x)
            except NotCausalError:
                raise
            except Exception:  # It may need a keyword or other batch axes. Each call is checked.
                continue
    return cell


@dataclasses.dataclass(frozen=True, repr=False)
class AsCell(Wrapper):
    """What `as_cell` returns. It calls its layer on sequences of one step."""

    def init_state(self, params: Params, x: PyTree = None) -> State:
        """The initial state: of one sample, or batched and placed for the one step `x`."""
        return self.layer.init_state(params) if x is None else self._start(params, None, x)

    def __call__(
        self, params: Params, state: State, x: PyTree, **context: PyTree
    ) -> tuple[PyTree, State]:
        """Take one step on `x` of shape `(*batch, input_size)`; return `(y, state)`."""
        if given := [name for name in OF_SEQUENCES if context.get(name) is not None]:
            raise TypeError(
                f"as_cell: got {given[0]}, which describes a sequence. Expected one step: give dt "
                "in place of times, and call reset_state in place of resets."
            )
        return self._step(params, state, x, **checked_context(self, context))

    def __repr__(self) -> str:
        return f"as_cell({self.layer!r})"

    @compiled
    def _step(
        self, params: Params, state: State, x: PyTree, **context: PyTree
    ) -> tuple[PyTree, State]:
        axis, outputs = self._time_axes(params, state, x, **context)
        with told_batch({}):
            ys, state = self.layer(params, state, _one_step(x, axis), **context)
        leaves, structure = jax.tree.flatten(ys)
        return jax.tree.unflatten(structure, map(jnp.squeeze, leaves, outputs)), state

    @compiled
    def _start(self, params: Params, state: State, x: PyTree, **context: PyTree) -> State:
        guesses = self._guesses(x)
        axis = guesses[0] if len(guesses) == 1 else self._time_axes(params, state, x, **context)[0]
        with told_batch({}):
            return self.layer._description.start(params, state, _one_step(x, axis), **context)

    def _time_axes(
        self, params: Params, state: State, x: PyTree, **context: PyTree
    ) -> tuple[int, list[tuple[int, ...]]]:
        """Where time is in the layer's input, and in each of its outputs, if anywhere."""
        errors = []
        for axis in self._guesses(x):
            try:
                with told_batch({}):
                    xs = _one_step(x, axis)
                    return axis, checked_time_axes(self.layer, params, state, xs, axis, context)
            except (ValueError, TypeError, IndexError) as error:
                errors.append(error)
        # A refusal says more than the failure of a wrong guess.
        raise min(errors, key=lambda e: (type(e) is not NotCausalError, type(e) is WrongAxisError))

    def _guesses(self, x: PyTree) -> list[int]:
        """Where time may be. A function ahead can change the rank; a `Recurrence` then tells."""
        described = self.layer._description
        spec, usual = described.input, 0
        if spec.is_exact or not described.reads_sequences:
            batch = spec.checked_axes("as_cell", x)
            return [0 if described.time_major else len(batch)]
        with contextlib.suppress(ValueError, TypeError):
            usual = 0 if described.time_major else len(spec.checked_axes("as_cell", x))
        rank = min(map(jnp.ndim, jax.tree.leaves(x)))
        return sorted(range(rank + 1), key=lambda axis: axis != usual)

    def _described(self, inner: list[Description]) -> Description:
        usual = super()._described(inner)
        return dataclasses.replace(
            usual,
            keywords=usual.keywords.changed(remove=OF_SEQUENCES),
            start=self._start,
            time_major=False,
            batch_from=usual.batch_from and (0, 0),
        )


def _one_step(x: PyTree, axis: int) -> PyTree:
    return jax.tree.map(lambda leaf: jnp.expand_dims(leaf, axis), x)


def _holds_cell(layer: Layer) -> bool:
    """Whether it is a cell, or has one that is in no sequence layer."""
    if isinstance(layer, Cell | AsCell):
        return True
    if isinstance(layer, Chain):
        return any(map(_holds_cell, layer._children.values()))
    return isinstance(layer, Wrapper) and _holds_cell(layer.layer)


def _by_scan(layer: Layer) -> Layer:
    """The same layer, without what only pays for long sequences."""
    layer = with_parts(layer, _by_scan)
    if isinstance(layer, Recurrence):  # By default, a single step is scanned.
        return changed(layer, fused=None, parallel=False, checkpoint=False)
    return layer
