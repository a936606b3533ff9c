"""The time that each solver needs to achieve a given error."""

import dataclasses
import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from benchmarks import timing
from benchmarks.stiff.programs import Bind, Call
from benchmarks.stiff.solvers import Result, Solver

TARGETS = (1e-3, 1e-6)
TOLERANCES = tuple(np.logspace(0, -12, 25).tolist())
HOPELESS = 2.5  # A setting this many times slower than its library's best is dropped.
PATIENCE = 1.0  # Seconds, in place of `max_steps` for a solver that does not count its steps.
CONTENDER = 1.5  # A method within this factor for one solve is tried on the other jobs.


class Point(NamedTuple):
    """One run of a sweep. `rough` is the time of that run, good only for screening."""

    rtol: float
    error: float
    steps: float
    rough: float
    call: Call
    by_method: str = ""


@dataclasses.dataclass(frozen=True, eq=False)
class Curve:
    """The successful runs of one setting, from the loosest tolerance to the tightest."""

    solver: Solver
    setting: dict[str, Any]
    points: tuple[Point, ...]

    def bracket(self, target: float) -> tuple[Point, ...]:
        """The first point to achieve `target`, after the one before it if there is one."""
        for index, point in enumerate(self.points):
            if point.error <= target:
                return self.points[max(index - 1, 0) : index + 1]
        return ()

    def at(self, target: float, value: Callable[[Point], float]) -> float:
        """Interpolate in log-log. A lone point is better than asked, and is charged in full."""
        if not (points := self.bracket(target)):
            return math.inf
        errors, values = np.maximum([[p.error for p in points], list(map(value, points))], 1e-300)
        return float(np.exp(np.interp(-np.log(target), -np.log(errors), np.log(values))))

    def rough(self, target: float) -> float:
        """The time to achieve `target`, as the sweep saw it."""
        return self.at(target, lambda point: point.rough)


class Race(NamedTuple):
    """Each library's fastest setting at each target, None if it failed, and the times measured."""

    winners: dict[tuple[str, float], Curve | None]
    seconds: Mapping[Point, float]

    def cost(self, library: str, target: float) -> float:
        """The seconds to achieve `target`, infinite on failure."""
        curve = self.winners[library, target]
        return curve.at(target, self.seconds.__getitem__) if curve else math.inf


def sweep(
    bind: Bind,
    solver: Solver,
    setting: dict[str, Any],
    error: Callable[[Any], float],
    max_steps: int,
    earlier: Sequence[Curve] = (),
    tolerances: Iterable[float] = TOLERANCES,
) -> Curve:
    """Tighten the tolerance until every target is met, steps run out or `earlier` is far ahead."""
    rivals = [curve for curve in earlier if curve.solver.library == solver.library]
    limit = HOPELESS * min((curve.rough(min(TARGETS)) for curve in rivals), default=math.inf)
    points: list[Point] = []
    strikes = 0
    # Processor time leaves out other jobs, but also the wait for a GPU.
    clock = time.process_time if jax.default_backend() == "cpu" else time.perf_counter
    for rtol in tolerances:
        call = bind(rtol, setting)
        start = clock()
        result = jax.block_until_ready(call())
        rough, steps = clock() - start, float(np.max(result.steps))
        if np.all(result.ok) and math.isfinite(found := error(result.value)):
            points.append(Point(rtol, found, steps, rough, call, by_method(result)))
            if found <= min(TARGETS):
                break
        # A loose tolerance may diverge, and one run may be disturbed: neither ends a sweep.
        lost = rough > limit or (rough > PATIENCE if math.isnan(steps) else steps >= max_steps)
        strikes = strikes + 1 if lost and rtol < 2e-3 else 0
        if strikes == 2:
            break
    return Curve(solver, setting, tuple(points))


def by_method(result: Result) -> str:
    """The accepted steps of each of our methods that ran."""
    counts = ((name, int(np.max(steps))) for name, steps in (result.by_method or {}).items())
    return ", ".join(f"{name} {steps}" for name, steps in counts if steps)


def contenders(curves: Sequence[Curve]) -> list[Solver]:
    """The methods that come near their library's fastest at some target."""
    fields = [(_leaders(curves, lib, t), t) for lib in _libraries(curves) for t in TARGETS]
    near = (c for field, t in fields for c in field if c.rough(t) <= CONTENDER * field[0].rough(t))
    return list(dict.fromkeys(curve.solver for curve in near))


def race(curves: Sequence[Curve], budget: float, *, whole: bool = False) -> Race:
    """Time each library's fastest setting around each target or, if `whole`, all along its curve.

    One round of timing picks the settings and another measures them, since the least of many noisy
    times is too low.
    """
    fields = {
        (library, target): _leaders(curves, library, target)[:3]
        for library in _libraries(curves)
        for target in TARGETS
    }
    contested = [(c, t) for (_, t), field in fields.items() if len(field) > 1 for c in field]
    heats = _time([point for c, t in contested for point in c.bracket(t)], budget / 3)
    winners = {
        key: min(field, key=lambda c: c.at(key[1], lambda p: heats.get(p, p.rough)), default=None)
        for key, field in fields.items()
    }
    finalists = [(curve, target) for (_, target), curve in winners.items() if curve]
    points = [point for curve, target in finalists for point in curve.bracket(target)]
    if whole:
        points += [p for c, t in finalists for p in c.points[::2] if t / 10 < p.error < 0.1]
    return Race(winners, _time(points, 2 * budget / 3))


def _libraries(curves: Sequence[Curve]) -> list[str]:
    return list(dict.fromkeys(curve.solver.library for curve in curves))


def _leaders(curves: Sequence[Curve], library: str, target: float) -> list[Curve]:
    able = [curve for curve in curves if curve.solver.library == library and curve.bracket(target)]
    able.sort(key=lambda curve: curve.rough(target))
    return [curve for curve in able if curve.rough(target) <= HOPELESS * able[0].rough(target)]


def _time(points: Sequence[Point], budget: float) -> dict[Point, float]:
    return timing.medians({point: point.call for point in points}, budget=budget)
