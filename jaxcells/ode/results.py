"""From a stepper's arrays to what the user gets."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcells.core.placement import select
from jaxcells.core.types import PyTree
from jaxcells.linalg.ravel import Layout
from jaxcells.ode.events import EventRecord
from jaxcells.ode.extended import DenseOutput, ExtendedSolution, as_state
from jaxcells.ode.problem import Problem
from jaxcells.ode.status import Report, Solution, Stats
from jaxcells.ode.stepping import dense
from jaxcells.ode.stepping.hybrid import Hybrid
from jaxcells.ode.stepping.stepper import Result


def plain_solution(ts: Array, y0: PyTree, problem: Problem, result: Result) -> Solution:
    """The solution, where the problem's saves are `ts[1:]`."""
    ys = jnp.concatenate([problem.y0[None], result.ys])[: len(ts)]
    reached = jnp.concatenate([problem.good_times[None], result.reached])[: len(ts)]
    ys = select(reached, _if_ok(result.report, ys), jnp.nan)
    return Solution(ts, as_state(*_types(y0), ys), *_outcome(result.report))


def extended_solution(
    ts: Array, y0: PyTree, problem: Problem, result: Result, stepper: Hybrid, rest: Any
) -> ExtendedSolution:
    """The solution, where the saves are all of `ts`. `rest` is what rounding took from `ts[0]`."""
    report, types = result.report, _types(y0)
    ys, values, problem = _if_ok(report, (result.ys, result.values, problem))
    records, firsts = [], np.cumsum([0, *stepper.record_rows])
    for k, size in enumerate(stepper.record_rows):
        count = jnp.minimum(report.effects[k].astype(jnp.int32), size)
        rows, used = values.saved[1][firsts[k] : firsts[k + 1]], jnp.arange(size) < count
        times, states = select(used, (problem.time(rows[:, 0]), rows[:, 1:]), (jnp.nan, jnp.nan))
        records.append(EventRecord(count, times, as_state(*types, states)))

    output = None
    if stepper.keep_all:
        segments = values.saved[0]
        origin = jnp.stack([problem.origin, rest])
        end = jnp.where(report.accepted > 0, report.elapsed, -1)
        starts = dense.starts(segments, report.accepted)
        output = DenseOutput(*types, origin, problem.direction, segments, starts, end, values.y)
    ys = as_state(*types, select(result.reached, ys, jnp.nan))
    end_point = problem.time(values.elapsed), as_state(*types, values.y)
    return ExtendedSolution(ts, ys, *_outcome(report), tuple(records), *end_point, output)


def _types(y0: PyTree) -> tuple[Layout, tuple[Any, ...]]:
    return Layout.of(y0), tuple(leaf.dtype for leaf in jax.tree.leaves(y0))


def _outcome(report: Report) -> tuple[Array, Stats]:
    return report.status, Stats(report.accepted, report.rejected)


def _if_ok(report: Report, tree: PyTree) -> PyTree:
    """The same values, which have no derivatives if the solve failed."""
    return jax.tree.map(lambda leaf: jnp.where(report.ok, leaf, jax.lax.stop_gradient(leaf)), tree)
