"""From the driver's arrays to what the user gets."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells.core.placement import select
from jaxcells.core.types import PyTree
from jaxcells.linalg.ravel import Layout
from jaxcells.ode import dense
from jaxcells.ode.driver import Driver, Result
from jaxcells.ode.events.declared import EventRecord
from jaxcells.ode.problem import Problem
from jaxcells.ode.saving import Segments
from jaxcells.ode.solution import DenseOutput, Solution, Stats, as_state
from jaxcells.ode.status import Cause, Report


def solution_of(
    driver: Driver, ts: Array, y0: PyTree, problem: Problem, result: Result, rest: Array
) -> Solution:
    """The solution. `rest` is what rounding took from the time of `y0`."""
    report, reached = result.report, result.reached
    types = Layout.of(y0), tuple(leaf.dtype for leaf in jax.tree.leaves(y0))
    ys, values, problem = _if_ok(report, (result.ys, result.values, problem))
    segments = driver.saver if isinstance(driver.saver, Segments) else None
    if not (segments and segments.from_start):
        ys = jnp.concatenate([problem.y0[None], ys])[: len(ts)]
        reached = jnp.concatenate([problem.good_times[None], reached])[: len(ts)]

    records = []
    for count, rows in driver.events.records(values, report) if driver.events else ():
        used = jnp.arange(len(rows)) < count
        times, states = select(used, (problem.time(rows[:, 0]), rows[:, 1:]), (jnp.nan, jnp.nan))
        records.append(EventRecord(count, times, as_state(*types, states)))

    output = None
    if segments and segments.every_step:
        rows, origin = values.saved[0], jnp.stack([problem.origin, rest])
        end = jnp.where(report.accepted > 0, report.elapsed, -1)
        starts = dense.starts(rows, report.accepted)
        output = DenseOutput(*types, origin, problem.direction, rows, starts, end, values.y)

    if values.elapsed is None:
        t_end = jnp.where(report.ok, ts[-1], problem.time(report.elapsed))
    else:
        t_end = problem.time(values.elapsed)
    return Solution(
        ts,
        as_state(*types, select(reached, ys, jnp.nan)),
        report.status,
        Stats(report.accepted, report.rejected, report.evaluations),
        tuple(records),
        t_end,
        as_state(*types, values.y),
        output,
        Cause(report.reason, report.growth, jnp.bool_(driver.method.implicit)),
    )


def _if_ok(report: Report, tree: PyTree) -> PyTree:
    """The same values, which have no derivatives if the solve failed."""
    return jax.tree.map(lambda leaf: jnp.where(report.ok, leaf, jax.lax.stop_gradient(leaf)), tree)
