"""The results as Markdown."""

import enum
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from benchmarks import timing
from benchmarks.stiff.compare import Race


class Row(enum.Enum):
    """What is compared, and the target: a least speed-up (≥) or a greatest cost (≤)."""

    FASTEST = "one stiff solve, against the fastest peer", "≥ 1×"
    FASTEST_GRADIENT = "its gradient, against the fastest peer", "≥ 1×"
    SAVES = "a solve with many saves, against the fastest peer", "≥ 1×"
    SAVES_GRADIENT = "a gradient through many saves, against the fastest peer", "≥ 1×"
    DIFFRAX = "one solve, against Diffrax's fastest setting", "≥ 5×, and ≥ 1× on each"
    TINYDIFFEQ = "one solve, against tinydiffeq's Rodas5P", "≥ 2×, and ≥ 1× on each"
    LSODA = "stiff LSTM, H=64, against SciPy's LSODA", "≥ 1.5×"
    CVODES = "one solve of a small system, against CasADi's CVODES", "≥ 1×"
    CVODES_GRADIENT = "gradient of a small system, against CasADi's CVODES", "≥ 1×"
    DIFFSOL = "one solve of a small system, against diffsol", "≥ 1×"
    DIFFSOL_GRADIENT = "gradient of a small system, against diffsol", "≥ 1×"
    LINE = "1-D Brusselator, solve, against the fastest native peer", "≥ 1×"
    LINE_GRADIENT = "1-D Brusselator, gradient, against CasADi's CVODES", "≥ 1×"
    SQUARE = "2-D Brusselator, solve, against the fastest native peer", "≥ 2×"
    SQUARE_GRADIENT = "2-D Brusselator, gradient, against CasADi's CVODES", "≥ 2×"
    CUBE = "3-D Brusselator, against CVODES with GMRES", "none"
    METHODS = "the default's time, over that of our best single method", "≤ 1.3×"
    GROWTH_TIME = "time for each state, over that of the size before", "≤ 1.2×"
    GROWTH_MEMORY = "XLA's memory for each state, over that of the size before", "≤ 1.2×"
    GRADIENT = "gradient, against Diffrax's fastest setting", "≥ 2×"
    TINYDIFFEQ_GRADIENT = "gradient, against tinydiffeq's Rodas5P", "≥ 1×"
    VMAP = "`vmap` of 256 solves, against the fastest peer", "≥ 2×"
    COMPILE_SOLVE = "compiling a solve, against Diffrax's Kvaerno5", "≥ 1×"
    COMPILE_GRADIENT = "compiling a gradient, against Diffrax's Kvaerno5", "≥ 1×"
    COMPILE_METHODS = "compiling a gradient, the default's time over Rodas5P's", "≤ 1.5×"
    MLP_SOLVE = "non-stiff solve, against the fastest peer", "≥ 1.3×"
    MLP_GRADIENT = "non-stiff gradient, against the fastest peer", "≥ 1.3×"
    MAX_STEPS = "gradient's time, `max_steps` 4096 over 256", "≤ 1.25×"
    TENFOLD = "gradient's time for ten times the steps", "≤ 12×"
    MEMORY = "gradient's memory for each further step allowed, over the state's", "≤ 2×"


class Figure(NamedTuple):
    """One ratio. It is infinite if the peer failed, and 0 if jaxcells did."""

    row: Row
    case: str
    ratio: float


def details(race: Race) -> str:
    """Each library's fastest setting at each target."""
    rows = []
    for (library, target), curve in sorted(race.winners.items(), key=lambda item: -item[0][1]):
        cells: tuple[object, ...] = library, "–", "failed", "–", ""
        if curve:
            setting = ", ".join(f"{name}={value}" for name, value in curve.setting.items())
            cells = (
                f"{library} {curve.solver.name}",
                setting or "default",
                timing.milliseconds(race.cost(library, target)),
                f"{curve.at(target, lambda point: point.steps):.0f}".replace("nan", "–"),
                curve.bracket(target)[-1].by_method,
            )
        rows.append((f"{target:.0e}", *cells))
    return timing.table(("error", "solver", "best setting", "ms", "steps", "by method"), rows)


def summary(figures: Sequence[Figure]) -> str:
    """The peers' failures, then one line for each row. A failure of jaxcells fails its row."""
    failures = [f"- {f.row.value[0]}: {f.case}" for f in figures if math.isinf(f.ratio)]
    lines = []
    for row in Row:
        if counted := [f for f in figures if f.row is row and math.isfinite(f.ratio)]:
            sign = -1 if row.value[1].startswith("≤") else 1
            worst = min(counted, key=lambda f: sign * f.ratio if f.ratio else -math.inf)
            ratios = [figure.ratio for figure in counted]
            mean = statistics.geometric_mean(ratios) if min(ratios) > 0 else 0.0
            lines.append((*row.value, _times(mean), f"{_times(worst.ratio)} ({worst.case})"))
    table = timing.table(("row", "target", "geometric mean", "worst problem"), lines)
    if failures:
        return "\n".join(["The peer failed, so these are left out:", "", *failures, "", table])
    return table


def _times(ratio: float) -> str:
    return f"{ratio:.2f}×" if ratio > 0 else "failed"
