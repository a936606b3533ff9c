"""Work-precision diagrams."""

import re
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.stiff.compare import TARGETS, Race

COLOURS = {"jaxcells": "#0072b2", "diffrax": "#d55e00", "tinydiffeq": "#009e73", "scipy": "#666666"}
COLOURS |= {"casadi": "#cc79a7", "diffsol": "#000000"}


def draw(race: Race, title: str, folder: Path) -> None:
    """Plot time against achieved error for each winning setting, into a PNG named after `title`."""
    figure = Figure(figsize=(5.6, 3.8), layout="constrained")
    axes = figure.subplots()
    # A setting that won at both targets is drawn once, as the winner at the tighter.
    for curve, target in {c: t for (_, t), c in race.winners.items() if c}.items():
        points = [point for point in curve.points if point in race.seconds]
        solver = curve.solver
        axes.loglog(
            [point.error for point in points],
            [1e3 * race.seconds[point] for point in points],
            "o-" if target == min(TARGETS) else "o--",
            color=COLOURS[solver.library],
            markersize=3,
            label=f"{solver.library} {solver.name}",
        )
    for target in TARGETS:
        axes.axvline(target, color="0.85", zorder=0)
    axes.set(title=title, xlabel="achieved error", ylabel="time, ms")
    axes.invert_xaxis()
    figure.legend(loc="outside lower center", ncols=2, fontsize=8, frameon=False)
    folder.mkdir(parents=True, exist_ok=True)
    figure.savefig(folder / f"{re.sub('[^a-z0-9]+', '-', title.lower())}.png", dpi=90)
