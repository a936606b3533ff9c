"""Two cells over a sequence, one in each direction."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells._jax.values import eagerly_if, is_traced
from jaxcells.core.calling import checked_context, compiled, context_for
from jaxcells.core.checks import check_choice, name_of
from jaxcells.core.description import Description
from jaxcells.core.layer import Layer
from jaxcells.core.types import Params, State
from jaxcells.layers.checks import check_cell, check_offline, check_options, checked_sequence
from jaxcells.layers.container import Container, child_context
from jaxcells.layers.recurrence import Recurrence
from jaxcells.layers.schedule import make_schedule, t0_for


@dataclasses.dataclass(frozen=True, repr=False)
class Bidirectional(Container):
    """Run one cell forwards and another backwards, and merge their outputs.

    The params and the state are dicts with the keys `forward` and `backward`. The two directions
    have independent params, also where they use the same cell.

    Args:
        cell: The cell of the forward direction.
        backward_cell: The cell of the backward direction. Default: `cell`.
        merge: `"concat"` (along the last axis, forward first), `"sum"` or `"mean"`.
        return_sequence: Whether to return every output, or only each direction's last: the forward
            one of the last kept step, merged with the backward one of the first.
        time_major: As for `Recurrence`.
        checkpoint: As for `Recurrence`.
        parallel: As for `Recurrence`.
        fused: As for `Recurrence`.

    Example:
        >>> model = jc.Bidirectional(jc.GRUCell(2, 4))
        >>> ys, state = model(*jc.setup(jax.random.key(0), model), jnp.ones((5, 2)))
        >>> ys.shape
        (5, 8)
        >>> np.allclose(state["backward"], ys[0, 4:])  # That direction ends at the first step.
        True
    """

    cell: Layer
    backward_cell: Layer | None = None
    _: dataclasses.KW_ONLY
    merge: str = "concat"
    return_sequence: bool = True
    time_major: bool = False
    checkpoint: bool = False
    parallel: bool = False
    fused: bool | None = None

    def __post_init__(self) -> None:
        check_cell(self, self.cell)
        if self.backward_cell is not None:
            check_cell(self, self.backward_cell)
        check_choice(self, "merge", self.merge, ("concat", "sum", "mean"))
        check_options(self, self._flags)
        for cell in self._cells:
            check_offline(self, cell, "Reading both ways cannot be online: give the cell inside.")
            Recurrence(cell, **self._flags)  # It refuses what cannot be fused.
        specs = [cell._description.input for cell in self._cells]
        if all(spec.is_exact for spec in specs) and specs[0] != specs[1]:
            sizes = " and ".join(str(cell.input_size) for cell in self._cells)  # type: ignore[attr-defined]
            raise ValueError(f"Bidirectional: expected cells of one input_size, got {sizes}.")

    @property
    def input_size(self) -> Any:
        """That of the cells."""
        return self.cell.input_size  # type: ignore[attr-defined]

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
        """Return the merged outputs, and each direction's last state.

        The arguments are those of `Recurrence`, but for these two.

        Args:
            resets: True at the first step of an episode, in the order of the input. The backward
                direction restarts at the kept step before it, so no state crosses episodes.
            t0: A scalar or `(*batch,)` for the forward direction, or a dict with the keys
                `forward` and `backward`. The backward one is at or after the last kept stamp.
        """
        given = {"lengths": lengths, "mask": mask, "resets": resets, "times": times, "t0": t0}
        context = checked_context(self, given | context)
        rank = len(checked_sequence(self, xs))
        ends = self._episode_ends(xs, lengths, mask, resets)
        starts = t0 if isinstance(t0, Mapping) else {"forward": t0}
        outputs, states = [], {}
        for index, (name, child, own, start) in enumerate(self._parts(params, state)):
            changed = {"t0": t0_for(self, starts, name), "resets": ends if index else resets}
            if times is not None and changed["t0"] is None and child._description.needs_t0:
                raise ValueError(
                    f"Bidirectional: got times without a {name} t0 for "
                    f"{name_of(self._cells[index])}, which would discard its first input. Expected "
                    "t0={'forward': ..., 'backward': ...}: a time at or before the first kept "
                    "stamp, and one at or after the last."
                )
            y, states[name] = child(
                own, start, xs, **child_context(child, index, context | changed)
            )
            outputs.append(y)
        return jax.tree.map(functools.partial(self._merged, rank), *outputs), states

    def _described(self, inner: list[Description]) -> Description:
        usual, forward = super()._described(inner), inner[0]
        timed = "dt" in usual.keywords
        return dataclasses.replace(
            usual,
            input=forward.input,
            keywords=usual.keywords.changed(remove=() if timed else ("times", "t0")),
            stepwise=True,
            batch_from=forward.batch_from,
        )

    def _episode_ends(self, xs: Array, lengths: Any, mask: Any, resets: Any) -> Array | None:
        """The `resets` of the backward direction."""
        traversal = Recurrence(self.cell, **self._flags)._traversal(xs)
        # What is concrete stays so inside `jit`, so that bad stamps can still raise.
        concrete = not is_traced((lengths, mask, resets))
        with eagerly_if(concrete):
            keep, reset, _, valid = make_schedule(
                self, traversal, lengths, mask, resets, None, None
            )
            if reset is None:
                return None
            ends = _next_kept_is_reset(keep, reset, traversal.time_axis)
            if valid is None or jnp.asarray(resets).dtype == bool:
                return ends
            # A sample whose resets are not all 0 or 1 must fail in this direction too.
            return ends.astype(int) + 2 * jnp.expand_dims(~valid, traversal.time_axis).astype(int)

    def _merged(self, rank: int, forward: Array, backward: Array) -> Array:
        leading = rank if self.return_sequence else rank - 1
        shapes = forward.shape[leading:], backward.shape[leading:]
        if self.merge == "concat":
            if all(shapes) and shapes[0][:-1] == shapes[1][:-1]:
                return jnp.concatenate([forward, backward], -1)
            expected = "that have a last axis and differ in no other"
        elif shapes[0] == shapes[1]:
            return forward + backward if self.merge == "sum" else (forward + backward) / 2
        else:
            expected = "of one shape"
        raise ValueError(
            f"Bidirectional: merge={self.merge!r} expected outputs {expected}, "
            f"got {shapes[0]} and {shapes[1]} for one step of one sample."
        )

    @property
    def _flags(self) -> dict[str, Any]:
        names = "return_sequence", "time_major", "checkpoint", "parallel", "fused"
        return {name: getattr(self, name) for name in names}

    @property
    def _cells(self) -> tuple[Layer, Layer]:
        return self.cell, self.cell if self.backward_cell is None else self.backward_cell

    @property
    def _children(self) -> dict[str, Layer]:
        forward, backward = self._cells
        return {
            "forward": Recurrence(forward, **self._flags),
            "backward": Recurrence(backward, reverse=True, **self._flags),
        }

    @compiled
    def _start(self, params: Params, state: State, x: Array, **context: Any) -> State:
        return {
            name: child._description.start(own, start, x, **context_for(child, context))
            for name, child, own, start in self._parts(params, state)
        }


@functools.partial(jax.jit, static_argnums=2)
def _next_kept_is_reset(keep: Array | None, reset: Array, axis: int) -> Array:
    """For each step, whether the next kept one is a reset. Time moves from axis 0 to `axis`."""
    if steps := reset.shape[0]:
        # Earlier steps get larger codes, and a code's lowest bit is the reset.
        nearness = (steps - jnp.arange(steps)).reshape(steps, *[1] * (reset.ndim - 1))
        codes = 2 * nearness + reset.astype(int)
        if keep is not None:
            codes *= keep.astype(int)
        reset = jax.lax.cummax(codes, 0, reverse=True) % 2 == 1
    return jnp.moveaxis(jnp.concatenate([reset[1:], jnp.zeros_like(reset[:1])]), 0, axis)
