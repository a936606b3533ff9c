"""A peer's time at a given error, from its calls at tighter and tighter tolerances."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from benchmarks import timing

Call = Callable[[], Any]


class Rung(NamedTuple):
    """A call, and the error of its result."""

    error: float
    call: Call


def climb(calls: Iterable[Call], error: Callable[[Call], float], target: float) -> list[Rung]:
    """The calls that succeed, up to the first whose error is within `target`."""
    ladder = []
    for call in calls:
        if math.isfinite(found := error(call)):
            ladder.append(Rung(found, call))
            if found <= target:
                break
    return ladder


def race(
    ours: Rung, ladders: Mapping[Hashable, list[Rung]], budget: float
) -> tuple[float, dict[Hashable, float]]:
    """Our seconds, and those of each setting at our error, by interpolation in its logarithm.

    A setting that comes within twice our error but no closer is timed where it is closest. One that
    stays further off takes infinite time.
    """
    brackets = {}
    for name, ladder in ladders.items():
        closest = min((rung.error for rung in ladder), default=math.inf)
        if closest <= 2 * ours.error:
            last = next(i for i, r in enumerate(ladder) if r.error <= max(ours.error, closest))
            brackets[name] = ladder[max(last - 1, 0) : last + 1]
    rungs = [ours, *(rung for pair in brackets.values() for rung in pair)]
    seconds = timing.medians({rung: rung.call for rung in rungs}, budget=budget)
    theirs = dict.fromkeys(ladders, math.inf)
    for name, pair in brackets.items():
        digits = [-math.log(rung.error) for rung in pair]
        theirs[name] = float(np.interp(-math.log(ours.error), digits, [seconds[r] for r in pair]))
    return seconds[ours], theirs


def compared(ours: float, theirs: float) -> tuple[str, str, str]:
    """The cells of a table: both times in milliseconds, and our speed over the peer's."""
    return timing.milliseconds(ours), timing.milliseconds(theirs), f"{theirs / ours:.1f}×"
