"""From the driver's arrays to what the user gets."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxcells._jax.failed import without_derivatives_unless
from jaxcells.core.placement import select
from jaxcells.core.types import DType, PyTree
from jaxcells.linalg.ravel import Layout
from jaxcells.ode import dense
from jaxcells.ode.control.shift import tangent_of
from jaxcells.ode.driver import Driver, Result
from jaxcells.ode.events.declared import EventRecord
from jaxcells.ode.problem import Problem
from jaxcells.ode.saving import Segments
from jaxcells.ode.solution import DenseOutput, Solution, Stats, as_state, in_two_terms
from jaxcells.ode.status import Cause, Reason, Status


class Saves(NamedTuple):
    """The user's times, as far as the solution needs them."""

    ts: Array
    last: Array  # that is no padding
    padded: Array  # for the start and then the saves; without `t0`, the start is the first save
    rest: ArrayLike  # what rounding took from the start

    @classmethod
    def of(cls, ts: Array, stamps: Array | np.ndarray, padded: Array, dtype: DType) -> "Saves":
        """Those at `ts`, given the two results of `times.from_start`."""
        rest = np.zeros((), dtype)
        if isinstance(stamps, np.ndarray):  # Only on the host may they have more digits.
            rest = in_two_terms(stamps[0], dtype)[1]
        return cls(jnp.asarray(ts, dtype), jnp.asarray(stamps[-1], dtype), padded, rest)


def solution_of(
    driver: Driver, saves: Saves, y0: PyTree, problem: Problem, result: Result
) -> Solution:
    """The solution. What a failure cut off has NaN derivatives, and padding has none."""
    (ys, reached, report, values), ok = result, result.report.ok
    types = Layout.of(y0), tuple(leaf.dtype for leaf in jax.tree.leaves(y0))
    segments = driver.saver if isinstance(driver.saver, Segments) else None
    if not (segments and segments.from_start):
        started = problem.refusal == Reason.RUNNING.value
        ys = jnp.concatenate([problem.y0[None], ys])[: len(saves.padded)]
        reached = jnp.concatenate([started[None], reached])[: len(saves.padded)]
    ys, reached, padded = (part[-len(saves.ts) :] for part in (ys, reached, saves.padded))
    ys = select(reached & ~padded, ys, jnp.nan)

    records = []
    for count, elapsed, states, fired in (
        driver.events.records(values, report) if driver.events else ()
    ):
        used = jnp.arange(len(elapsed)) < count
        times, states = select(used, (problem.time(elapsed), states), (jnp.nan, jnp.nan))
        records.append(EventRecord(count, times, as_state(*types, states), fired))

    if values.elapsed is None:
        t_end = jnp.where(ok, saves.last, problem.time(report.elapsed))
    else:
        t_end = problem.time(values.elapsed)
    steps = values.saved[0] if segments and segments.every_step else None
    sound = [reached | ok | (padded & (report.status != Status.BAD_TIMES.value)), ok]
    ys, (t_end, y_end, steps) = without_derivatives_unless(
        sound, [ys, (t_end, values.y, steps)], problem
    )

    output = None
    if steps is not None:
        origin = jnp.stack([problem.origin, jnp.asarray(saves.rest)])
        end = jnp.where(report.accepted > 0, report.elapsed, -1)
        starts = dense.starts(steps, report.accepted)
        if jumps := driver.events is not None:
            starts += tangent_of(steps[:, 0])
        output = DenseOutput(*types, origin, problem.direction, steps, starts, end, y_end, jumps)
    names = (type(method).__name__ for method in driver.methods)
    by_method = dict(zip(names, report.by_method, strict=True))
    return Solution(
        saves.ts,
        as_state(*types, ys),
        report.status,
        Stats(report.accepted, report.rejected, report.evaluations, by_method),
        tuple(records),
        t_end,
        as_state(*types, y_end),
        output,
        Cause(report.reason, report.growth, (report.by_method[-1] > 0) & driver.method.implicit),
    )
