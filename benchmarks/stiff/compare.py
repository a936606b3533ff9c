"""The time that each solver needs to achieve a given error."""

import dataclasses
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from benchmarks import timing
from benchmarks.stiff.problems import Problem
from benchmarks.stiff.solvers import Result, Solver

TOLERANCES = tuple(np.logspace(0, -10, 31).tolist())


class Point(NamedTuple):
    """One solve of a sweep."""

    rtol: float
    error: float
    steps: int
    call: Callable[[], Result]


@dataclasses.dataclass(frozen=True)
class Curve:
    """The successful solves of one setting, from the loosest tolerance to the tightest."""

    solver: Solver
    options: dict[str, Any]
    compile_seconds: float
    points: tuple[Point, ...]

    def bracket(self, target: float) -> tuple[Point, ...]:
        """The first point to achieve `target`, after the one before it if there is one."""
        for index, point in enumerate(self.points):
            if point.error <= target:
                return self.points[max(index - 1, 0) : index + 1]
        return ()


class Cost(NamedTuple):
    """What one setting takes to achieve a target error."""

    curve: Curve
    target: float
    seconds: float  # infinite if no tolerance achieves it
    steps: float


def sweep(problem: Problem, solver: Solver, target: float) -> list[Curve]:
    """For each setting, tighten the tolerance until the error is at most `target`."""
    bind, compile_seconds = solver.compile(problem)
    curves = []
    for options in solver.settings():
        points = []
        for rtol in TOLERANCES:
            call = bind(rtol, options)
            result = call()
            if result.ok and math.isfinite(error := problem.error(result.final)):
                points.append(Point(rtol, error, int(result.steps), call))
                if error <= target:
                    break
        curves.append(Curve(solver, options, compile_seconds, tuple(points)))
    return curves


def best_costs(curves: Sequence[Curve], targets: Sequence[float], budget: float) -> list[Cost]:
    """The cost of each solver's fastest setting at each target.

    One round of timing picks the settings and another measures them, since the least of many noisy
    times is too low, and a program that runs many times in a row finds the caches warm.
    """
    heats = _timed([(curve, target) for target in targets for curve in curves], budget / 2)
    winners = fastest(heats, lambda c: (c.target, c.curve.solver.library, c.curve.solver.name))
    return _timed([(cost.curve, cost.target) for cost in winners.values()], budget / 2)


def fastest(costs: Iterable[Cost], group: Callable[[Cost], Hashable]) -> dict[Hashable, Cost]:
    """The lowest cost in each group."""
    best: dict[Hashable, Cost] = {}
    for cost in costs:
        best[group(cost)] = min(best.get(group(cost), cost), cost, key=lambda c: c.seconds)
    return best


def _timed(entries: Sequence[tuple[Curve, float]], budget: float) -> list[Cost]:
    """Time the points on either side of each target, all interleaved, and interpolate."""
    brackets = [(curve, target, curve.bracket(target)) for curve, target in entries]
    calls = {point: point.call for *_, points in brackets for point in points}
    seconds = timing.medians(calls, budget=budget)
    return [
        Cost(
            curve,
            target,
            _at(target, points, [seconds[point] for point in points]),
            _at(target, points, [point.steps for point in points]),
        )
        for curve, target, points in brackets
    ]


def _at(target: float, points: Sequence[Point], values: Sequence[float]) -> float:
    """Interpolate in log-log. A lone point is more accurate than asked, and is charged in full."""
    if not points:
        return math.inf
    errors = np.maximum([point.error for point in points], np.finfo(float).tiny)
    return float(np.exp(np.interp(-np.log(target), -np.log(errors), np.log(values))))
