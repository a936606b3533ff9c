"""The result of a solve."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcells._jax.values import concrete_or_none
from jaxcells.core.checks import checked_array
from jaxcells.core.mapping import over_axes
from jaxcells.core.placement import select
from jaxcells.core.types import DType, PyTree
from jaxcells.linalg.ravel import Layout
from jaxcells.ode import dense
from jaxcells.ode.events.declared import EventRecord
from jaxcells.ode.indexing import count_up_to
from jaxcells.ode.path import jaxcells_knots
from jaxcells.ode.status import Cause, Status, explanation
from jaxcells.ode.throwing import explanations


class Stats(NamedTuple):
    """The numbers of accepted and rejected steps, and of evaluations of f in their stages."""

    accepted: Array
    rejected: Array
    evaluations: Array | None = None  # None in a solution stored by 0.2.0 or earlier
    by_method: dict[str, Array] | None = None  # the accepted steps, by its name; None likewise


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class DenseOutput:
    """Every step's polynomial. Arrays may have the leading axes of a batch."""

    layout: Layout = dataclasses.field(metadata={"static": True})
    dtypes: tuple[DType, ...] = dataclasses.field(metadata={"static": True})
    origin: Array  # ts[0], as a sum of two terms, since the dtype may not hold it
    direction: Array
    segments: Array
    starts: Array  # of the segments; infinite for those that are unused
    end: Array  # elapsed; negative if nothing was reached
    y_end: Array
    # Whether the state may jump where a segment starts. Those starts then have tangents.
    jumps: bool = dataclasses.field(default=False, metadata={"static": True})

    def evaluate(self, t: Any) -> PyTree:
        """See `Solution.evaluate`."""
        t = checked_array("evaluate", "t", t, "iuf", np.shape(t))
        if isinstance(t, jax.Array):
            parts = t.astype(self.end.dtype), jnp.zeros(t.shape, self.end.dtype)
        else:
            parts = in_two_terms(t, self.end.dtype)
        return jaxcells_dense_output(self, *parts)


def in_two_terms(t: np.ndarray, dtype: DType) -> tuple[Any, Any]:
    """A time on the host as its rounded value and the rest."""
    with np.errstate(invalid="ignore"):
        return t.astype(dtype), (t - t.astype(dtype).astype(float)).astype(dtype)


@jax.jit
def jaxcells_dense_output(output: DenseOutput, t: Array, rest: Array) -> PyTree:
    """The state at `t + rest`. `autodiff.tables` knows this call by its name."""

    def one(own: DenseOutput, t: Array, rest: Array) -> Array:
        elapsed = own.direction * ((t - own.origin[0]) + (rest - own.origin[1]))
        slack = 2 * jnp.finfo(t.dtype).eps * jnp.maximum(jnp.abs(t), own.end)
        inside = (elapsed >= -slack) & (elapsed <= own.end + slack) & (own.end >= 0)
        inside &= jnp.isfinite(t)
        # Looked up as a path's knots are, the jumps become stops of any solve that reads this, and
        # so their tangents count there.
        if own.jumps:
            with jax.disable_jit(False):
                index = jaxcells_knots(elapsed, own.starts) - 1
            index -= jnp.isinf(own.starts[index]).astype(index.dtype)
        else:
            index = count_up_to(own.starts, elapsed) - 1
        y = dense.from_row(own.segments, index, jnp.where(inside, elapsed, 0), own.y_end)
        return select(inside, y, jnp.nan)

    def member(own: DenseOutput) -> Array:
        return over_axes(lambda *time: one(own, *time), t.ndim)(t, rest)

    return as_state(output.layout, output.dtypes, over_axes(member, output.end.ndim)(output))


def as_state(layout: Layout, dtypes: tuple[DType, ...], vectors: Array) -> PyTree:
    """Vectors as the user's pytree, with these dtypes."""
    leaves = jax.tree.leaves(layout.unravel(vectors))
    return layout.structure.unflatten([a.astype(d) for a, d in zip(leaves, dtypes, strict=True)])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Solution:
    """The result of `solve`.

    Attributes:
        ts: The save times.
        ys: The structure of `y0`, with a leading axis along `ts`. NaN where not reached, and at
            padded times.
        status: A value of `Status`, as an integer array.
        stats: `stats.accepted` and `stats.rejected` count the steps, and `stats.evaluations`
            the evaluations of `f` in their stages, which leaves out Jacobians. `stats.by_method`
            maps the name of each method that could run to its accepted steps.
        events: A record for each of `events`, with `count`, the times `ts`, and the states `ys`
            before the effect. Rows past `count` are NaN.
        t_end: Where the solve ended.
        y_end: The state there, after any effect. On a failure, the last that was accepted.
        brownian: From `solve_sde`, W at `ts`, which is 0 at the start. Otherwise None.

    Example:
        >>> sol = jc.solve(lambda t, y, k: -k * y, 1.0, [0, 2], 1.0, dense=True)
        >>> print(sol.t_end, sol.evaluate([1.0, 2.0, 3.0]))  # exp(−t), as far as it was solved
        2.0 [0.368 0.135   nan]
    """

    ts: Array
    ys: PyTree
    status: Array
    stats: Stats
    events: tuple[EventRecord, ...]
    t_end: Array
    y_end: PyTree
    _dense: DenseOutput | None = dataclasses.field(default=None, repr=False)
    _cause: Cause | None = dataclasses.field(default=None, repr=False)
    brownian: PyTree = None

    @property
    def ok(self) -> Array:
        """Whether the solve reached its end, or a terminal event."""
        return (self.status == Status.SUCCESS.value) | (self.status == Status.EVENT.value)

    def explain(self) -> str:
        """The text of the `SolveError`: in a batch, a line for each member that failed.

        It is empty if nothing failed. Call it outside `jit` and `vmap`.
        """
        if (ok := concrete_or_none(self.ok)) is None:
            raise TypeError("explain: expected a concrete solution, got a traced one. Return it.")
        return explanations(explanation, ok, jax.tree.map(concrete_or_none, facts_of(self)))

    def evaluate(self, t: Any) -> PyTree:
        """The state at a time, or at an array of times; NaN outside the part that was solved.

        It needs `dense=True`. At a jump or an event, it is the state after the effect.
        """
        if self._dense is None:
            raise ValueError("evaluate: expected a solve with dense=True, got one without.")
        return self._dense.evaluate(t)


def facts_of(solution: Solution) -> tuple[Cause, Array, Array, Array]:
    """The arguments of `explanation`."""
    status, stats = solution.status, solution.stats
    cause = solution._cause or Cause(status, 0 * status, status >= 0)
    return cause, solution.t_end, stats.accepted, stats.rejected
