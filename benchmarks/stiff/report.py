"""The results as Markdown."""

import math
import statistics
from collections.abc import Mapping, Sequence

from benchmarks import timing
from benchmarks.stiff.compare import Cost, fastest
from benchmarks.stiff.solvers import OURS


def details(costs: Sequence[Cost]) -> str:
    """One row for each cost of one problem."""
    rows = []
    for cost in costs:
        solver, options = cost.curve.solver, cost.curve.options
        setting = ", ".join(f"{name}={value}" for name, value in options.items()) or "default"
        work = "failed", "–"
        if math.isfinite(cost.seconds):
            work = timing.milliseconds(cost.seconds), round(cost.steps)
        name, compiling = f"{solver.library} {solver.name}", f"{cost.curve.compile_seconds:.1f}"
        rows.append((f"{cost.target:.0e}", name, setting, *work, compiling))
    return timing.table(("error", "solver", "best setting", "ms", "steps", "compile, s"), rows)


def speedups(results: Mapping[str, Sequence[Cost]]) -> str:
    """Each peer's fastest time over ours. A peer's failure is left out of the mean."""
    rows, ratios = [], {}
    for problem, costs in results.items():
        best = fastest(costs, lambda c: (c.target, c.curve.solver.library))
        for (target, library), cost in best.items():
            if library == OURS:
                continue
            ours = best[target, OURS].seconds
            if math.isinf(ours):
                raise RuntimeError(f"{problem}: {OURS} never achieved an error of {target:.0e}.")
            shown = "peer failed"
            if math.isfinite(cost.seconds):
                ratios.setdefault(library, []).append(cost.seconds / ours)
                shown = f"{cost.seconds / ours:.1f}×"
            rows.append((problem, f"{target:.0e}", library, shown))
    for library, values in ratios.items():
        rows.append(("geometric mean", "all", library, f"{statistics.geometric_mean(values):.1f}×"))
    return timing.table(("problem", "error", "against the fastest of", "speed-up"), rows)
