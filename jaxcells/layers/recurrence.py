"""A cell over a whole sequence."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells._jax.failed import failed_unless
from jaxcells.core.batch_axes import told_batch
from jaxcells.core.calling import (
    check_given,
    checked_context,
    compiled,
    context_for,
    sequence_key_for,
)
from jaxcells.core.checks import name_of
from jaxcells.core.description import Description
from jaxcells.core.layer import Component, Layer
from jaxcells.core.placement import filled_unless, select, vary, varying_axes
from jaxcells.core.types import DType, Params, PyTree, State
from jaxcells.layers.checks import check_cell, check_options, checked_sequence
from jaxcells.layers.choice import by_fastest, by_kernel
from jaxcells.layers.fused import check_fusable
from jaxcells.layers.parallel.run import parallel
from jaxcells.layers.scan import scan
from jaxcells.layers.schedule import Schedule, Traversal, make_schedule, t0_for
from jaxcells.layers.steps import Steps, Sweep, filler_like


@dataclasses.dataclass(frozen=True, repr=False)
class Recurrence(Layer):
    """Run a cell along the time axis. It has its cell's params and state.

    Args:
        cell: A cell, or a chain of cells and stateless layers.
        return_sequence: Whether to return every output, or only that of the last kept step in the
            direction of travel.
        reverse: Whether to travel from the end to the start. Outputs stay in the input's order.
        time_major: Whether time is the first axis of `xs`, the outputs, `mask`, `resets` and
            `times`, instead of the one after the batch axes.
        checkpoint: Whether a gradient recomputes the steps, to save memory.
        parallel: Whether to evaluate all steps at once, with the same result. It trades more
            arithmetic and memory for fewer rounds, so it is meant for long sequences on a GPU.
        fused: Whether to run each `GatedCell` in one native call, with the same result. By default
            that is done on a CPU, in float32, where a C++ compiler works and the call is large
            enough to repay it. True insists, on a GPU too, and False forbids.

    Example:
        >>> model = jc.Recurrence(jc.GRUCell(2, 4))
        >>> params, h = jc.setup(jax.random.key(0), model)
        >>> ys, h = model(params, h, jnp.ones((3, 5, 2)), lengths=jnp.array([5, 2, 4]))
        >>> ys.shape
        (3, 5, 4)
        >>> np.allclose(h[1], ys[1, 1])  # The second sequence ends after 2 steps.
        True
    """

    cell: Layer
    _: dataclasses.KW_ONLY
    return_sequence: bool = True
    reverse: bool = False
    time_major: bool = False
    checkpoint: bool = False
    parallel: bool = False
    fused: bool | None = None

    def __post_init__(self) -> None:
        check_cell(self, self.cell)
        options = dataclasses.fields(Recurrence)[1:]
        check_options(self, {option.name: getattr(self, option.name) for option in options})
        if self.fused:
            if self.parallel:
                raise ValueError("Recurrence: got both fused and parallel; expected at most one.")
            check_fusable(self, self.cell)

    @property
    def input_size(self) -> Any:
        """That of the cell."""
        return self.cell.input_size  # type: ignore[attr-defined]

    def init(self, key: Array, dtype: DType = jnp.float32) -> Params:
        """Draw the cell's params."""
        return self.cell.init(key, dtype)

    def init_state(self, params: Params, x: Array | None = None) -> State:
        """The cell's initial state: of one sample, or batched and placed for the sequences `x`."""
        return self.cell.init_state(params) if x is None else self._start(params, None, x)

    def __call__(  # type: ignore[override]
        self,
        params: Params,
        state: State,
        xs: Array,
        *,
        lengths: Any = None,
        mask: Any = None,
        resets: Any = None,
        times: Any = None,
        t0: Any = None,
        **context: Any,
    ) -> tuple[Array, State]:
        """Return the outputs and the last state.

        Args:
            params: The cell's params.
            state: The state to start from; None for the initial state.
            xs: The inputs, `(*batch, T, input_size)`; for a cell that takes a shape or a pytree,
                `(*batch, T, *shape)` in each part.
            lengths: `(*batch,)` integers from 0 to T. Later steps are dropped.
            mask: `(*batch, T)` booleans, false where a step is dropped. A dropped step holds the
                state and outputs zeros, and what it holds in `xs`, `times` or `resets` is ignored.
            resets: `(*batch, T)` booleans, true where the state returns to the initial state
                before the step. Time may restart there. This and `mask` may be 0 and 1 in any
                dtype. Any other value raises, or if it is traced gives NaN for its sample.
            times: `(T,)` or `(*batch, T)` stamps for a timed cell, which gets the gap since the
                previous kept step as `dt`. NumPy stamps are differenced exactly. Through `jit`
                they arrive rounded, and give NaN if too coarse: subtract their origin first.
            t0: The time at which `state` holds, a scalar or `(*batch,)`. Default: the first kept
                stamp in the direction of travel. Of the dict that `Bidirectional` takes, it uses
                the entry for its own direction.
            **context: Passed to the cell at every step. A `key` is split over the steps, and
                also gives a cell that names it a `sequence_key`, unless one is given.
        """
        checked_context(self, {"times": times, "t0": t0, **context})
        context = sequence_key_for(self.cell, context.get("key"), context)
        context = context_for(self.cell, checked_context(self.cell, context))
        traversal = self._traversal(xs)
        check_given(self, params, xs)
        t0 = t0_for(self, t0, "backward" if self.reverse else "forward")
        if times is not None and "dt" in context:
            raise ValueError("Recurrence: got both dt and times; expected at most one of them.")
        if times is not None and t0 is None and self.cell._description.needs_t0:
            raise ValueError(
                f"Recurrence: got times without t0 for {name_of(self.cell)}, which holds each "
                "input over the interval that ends at its stamp, so the first would be "
                "discarded. Expected t0, the time at which the state holds."
            )
        schedule = make_schedule(self, traversal, lengths, mask, resets, times, t0)
        return self._run(params, state, xs, schedule, **context)

    @compiled
    def _run(
        self, params: Params, state: State, xs: Array, schedule: Schedule, **context: Any
    ) -> tuple[Array, State]:
        traversal, axes = self._traversal(xs), varying_axes((xs, schedule))
        state = vary(self._start(params, state, xs, **context), axes)
        initial = None if schedule.reset is None else self._start(params, None, xs, **context)

        def by_step(x: Array) -> Array:
            x = jnp.moveaxis(x, traversal.time_axis, 0)
            return (
                x if schedule.keep is None else select(schedule.keep, x, filler_like(self.cell, x))
            )

        valid = None if schedule.valid is None else schedule.valid[None]
        own = {} if schedule.dt is None else {"dt": filled_unless(valid, schedule.dt, 0)}
        if "key" in context:
            own["key"] = jax.random.split(context.pop("key"), traversal.steps)

        sweep = Sweep.of(self.cell, params, initial, context)
        steps = Steps(jax.tree.map(by_step, xs), schedule.keep, schedule.reset, own)
        ways = {None: by_fastest, True: by_kernel, False: scan}
        run = parallel if self.parallel else ways[self.fused]
        with told_batch(dict(enumerate(traversal.batch))):
            last, ys = run(sweep, state, steps, self.reverse, self.checkpoint)

        def moved(tree: PyTree, source: int, destination: int) -> PyTree:
            return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, source, destination), tree)

        rank = len(traversal.batch)
        if not self.return_sequence:
            ys = jax.tree.map(lambda y: _last_kept(y, schedule.keep, self.reverse), ys)
        # Only the batch comes first in all of these.
        inputs = state, moved(xs, traversal.time_axis, rank), moved(schedule.dt, 0, rank)
        results = moved(ys, 0, rank) if self.return_sequence else ys, last
        ys, last = failed_unless(schedule.valid, results, shared=(params, context), own=inputs)
        return moved(ys, rank, traversal.time_axis) if self.return_sequence else ys, last

    @compiled
    def _start(self, params: Params, state: State, x: Array, **context: Any) -> State:
        traversal = self._traversal(x)

        def first(part: Array) -> Array:
            if not traversal.steps:
                return part.sum(traversal.time_axis).astype(part.dtype)
            return jax.lax.index_in_dim(part, 0, traversal.time_axis, keepdims=False)

        taken = context_for(self.cell, context)
        state = self.cell._description.start(params, state, jax.tree.map(first, x), **taken)
        self._check_batch(params, state, traversal)
        return state

    def _check_batch(self, params: Params, state: State, traversal: Traversal) -> None:
        """A function ahead of a cell hides the rank of a step, and so which axis is time."""
        spec = self._description.input
        if spec.is_exact or spec.is_vector:
            return
        models = jax.tree.leaves(jax.eval_shape(self.cell.init_state, params))
        for leaf, model in zip(jax.tree.leaves(state), models, strict=True):
            if leaf.shape != (expected := traversal.batch + model.shape):
                raise ValueError(
                    f"Recurrence: expected the functions in {self.cell!r} to keep the number of "
                    f"axes, and so a state of shape {expected}, got {leaf.shape}. "
                    "Reshape xs before the Recurrence."
                )

    @property
    def _inner(self) -> list[Component]:
        return [self.cell]

    def _described(self, inner: list[Description]) -> Description:
        keywords = super()._described(inner).keywords
        if keywords.asks_for("sequence_key"):
            keywords = keywords.changed(add=["key"])
        return dataclasses.replace(
            inner[0],
            keywords=keywords if "dt" in keywords else keywords.changed(remove=("times", "t0")),
            start=self._start,
            time_major=self.time_major,
            stepwise=True,
            batch_from=(int(self.time_major), int(self.time_major and self.return_sequence)),
        )

    def _traversal(self, xs: PyTree) -> Traversal:
        batch = list(checked_sequence(self, xs))
        steps = batch.pop(0 if self.time_major else -1)
        return Traversal(
            tuple(batch), steps, self.time_major, self.reverse, self.cell._description.needs_t0
        )


def _last_kept(ys: Array, keep: Array | None, reverse: bool) -> Array:
    """The output of the last kept step in the direction of travel; zeros if there is none."""
    if keep is None:
        return ys[0 if reverse else -1] if ys.shape[0] else ys.sum(0)
    last = keep & (jax.lax.cumsum(keep.astype(jnp.int32), 0, reverse=not reverse) == 1)
    return select(last, ys, jnp.zeros_like(ys)).sum(0, dtype=ys.dtype)
