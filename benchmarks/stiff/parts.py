"""The parts of the comparison. Each measures one problem, prints its details and yields figures."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import timing
from benchmarks.stiff import compare, native, programs, reference, report
from benchmarks.stiff.compare import TARGETS, TOLERANCES, Curve, Race
from benchmarks.stiff.native import CASADI, KRYLOV, SCIPY
from benchmarks.stiff.problems import Problem
from benchmarks.stiff.report import Figure, Row
from benchmarks.stiff.solvers import KVAERNO5, NON_STIFF, OURS, RODAS5P, STIFF, Solver

SMALL, LARGE = 20, 100  # The most states in a batch, and the fewest for LSODA.


@dataclasses.dataclass
class Study:
    """The measurements of one problem, with `budget` seconds of timing for each.

    Diagrams go to the folder `figures`, if there is one. `solvers` replaces the usual choice, and
    must start with ours.
    """

    problem: Problem
    budget: float
    figures: Path | None
    solvers: Sequence[Solver] = ()

    @functools.cached_property
    def curves(self) -> list[Curve]:
        """The sweep of one solve, for every setting of every solver."""
        solvers = self.solvers or _usual(self.problem)
        choices = [(solver, setting) for solver in solvers for setting in solver.settings()]
        return self._sweeps(programs.single, reference.state_error, choices)

    def solve(self) -> Iterator[Figure]:
        """One solve."""
        race = self._race("solve", self.curves, draw=True)
        if grid := self.problem.grid:
            yield from self._ratios((Row.LINE, Row.SQUARE)[grid.ndim - 1], race, [CASADI, SCIPY])
            rows = {KRYLOV: Row.SQUARE_KRYLOV}
        elif self.problem.stiff:
            rows = {"diffrax": Row.DIFFRAX, "tinydiffeq": Row.TINYDIFFEQ}
            rows |= {SCIPY: Row.LSODA, CASADI: Row.CVODES}
        else:
            rows = {"diffrax": Row.MLP_SOLVE}
        yield from self._each(rows, race)

    def gradient(self) -> Iterator[Figure]:
        """A gradient, with the settings that were best for one solve."""
        grid = self.problem.grid
        if grid and grid.ndim > 1:
            return
        choices = [(self.curves[0].solver, {}), *self._diffrax_for_gradient()]
        for best in compare.shortlist([c for c in self.curves if c.solver.library == CASADI], 1):
            modes = native.gradient_modes(self.problem)
            choices += [(best.solver, best.setting | {"mode": mode}) for mode in modes]
        curves = self._sweeps(programs.gradient, reference.gradient_error, choices)
        rows = {
            "diffrax": Row.GRADIENT if self.problem.stiff else Row.MLP_GRADIENT,
            CASADI: Row.LINE_GRADIENT if grid else Row.CVODES_GRADIENT,
        }
        yield from self._each(rows, self._race("gradient", curves, draw=True))

    def vmap(self) -> Iterator[Figure]:
        """A batch of solves, with each library's best setting for one solve."""
        problem = self.problem
        if not problem.stiff or problem.y0.size > SMALL:
            return
        error, curves = functools.partial(reference.state_error, problem), []
        in_jax = [curve for curve in self.curves if not curve.solver.host]
        for seed in dict.fromkeys([self.curves[0], *compare.shortlist(in_jax, 1)]):
            # A batch is dear, so start just short of where one solve met the first target.
            first = min(seed.bracket(max(TARGETS)), key=lambda p: -p.rtol, default=None)
            tolerances = [rtol for rtol in TOLERANCES if not first or rtol <= first.rtol]
            bind = programs.bound(programs.batch, problem, seed.solver)
            choice = seed.solver, seed.setting
            curves.append(
                compare.sweep(bind, *choice, error, problem.max_steps, curves, tolerances)
            )
        race = self._race(f"vmap of {reference.BATCH}", curves, draw=False)
        yield from self._ratios(Row.VMAP, race, sorted({lib for lib, _ in race.winners} - {OURS}))

    def compile(self) -> Iterator[Figure]:
        """The time to trace, lower and compile, with both libraries at their defaults."""
        problem, rows = self.problem, []
        if not problem.stiff or problem.grid:
            return
        forms = {"": problem}
        if problem.inline:
            forms[", terms inline"] = dataclasses.replace(problem, f=problem.inline)
        kinds = {Row.COMPILE_SOLVE: programs.single, Row.COMPILE_GRADIENT: programs.gradient}
        for (label, form), (row, kind) in itertools.product(forms.items(), kinds.items()):
            pair = kind(form, RODAS5P), kind(form, KVAERNO5)
            ours, peer = (timing.compile_seconds(p.function, *p.arguments(1.0, {})) for p in pair)
            rows.append((kind.__name__ + label, f"{ours:.2f}", f"{peer:.2f}"))
            yield Figure(row, problem.name + label, peer / ours)
        self._show("compile time, s", timing.table(("program", OURS, "diffrax Kvaerno5"), rows))

    def scaling(self) -> Iterator[Figure]:
        """How a gradient's time and memory grow with the steps allowed and the steps taken."""
        problem, limits = self.problem, (256, 4096)
        if not problem.stiff or not 8 <= problem.y0.size <= 16:  # These fit in 256 steps.
            return
        binds, memory = [], []
        for limit in limits:
            program = programs.gradient(dataclasses.replace(problem, max_steps=limit), RODAS5P)
            compiled = program.compile(RODAS5P)
            binds.append(program.bind(compiled))
            memory.append(compiled.memory_analysis().temp_size_in_bytes)
        calls = {"tight": binds[0](1e-4, {}), "roomy": binds[1](1e-4, {})}
        if not all(call().ok for call in calls.values()):
            raise RuntimeError(f"{problem.name}: the gradient needs over {limits[0]} steps.")
        ladder = [binds[1](rtol, {}) for rtol in np.logspace(-3, -13, 31).tolist()]
        taken = {call: int(result.steps) for call in ladder if (result := call()).ok}
        calls["few"] = ladder[0]
        calls["many"] = min(taken, key=lambda call: abs(taken[call] - 10 * taken[ladder[0]]))
        steps = {name: int(call().steps) for name, call in calls.items()}
        seconds = timing.medians(calls, budget=self.budget / 2)
        rows = [
            (limits[index], steps[name], timing.milliseconds(seconds[name]), memory[index])
            for name, index in zip(calls, (0, 1, 1, 1), strict=True)
        ]
        self._show("gradient's growth", timing.table(("max_steps", "steps", "ms", "bytes"), rows))
        per_step = {name: seconds[name] / steps[name] for name in calls}
        # The difference leaves out one chunk's intermediates, unless chunks grow with `max_steps`.
        copies = (memory[1] - memory[0]) / (limits[1] - limits[0]) / problem.y0.nbytes
        yield Figure(Row.MAX_STEPS, problem.name, seconds["roomy"] / seconds["tight"])
        yield Figure(Row.TENFOLD, problem.name, 10 * per_step["many"] / per_step["few"])
        yield Figure(Row.MEMORY, problem.name, copies)

    def _diffrax_for_gradient(self) -> list[tuple[Solver, dict[str, Any]]]:
        rivals = [curve for curve in self.curves if curve.solver.library == "diffrax"]
        # What one solve can do with a loose root finder, its gradient may not: add a strict one.
        best = compare.shortlist(rivals, 2)
        methods = {curve.solver for curve in compare.shortlist(rivals, 1)}
        strict = [c for c in rivals if c.solver in methods and c.setting.get("slack", 1) <= 10]
        chosen = [c for c in dict.fromkeys([*best, *strict]) if c.solver in methods]
        return [(curve.solver, curve.setting) for curve in chosen or rivals[-1:]]

    def _sweeps(self, kind: Any, error: Callable[..., float], choices: Any) -> list[Curve]:
        problem, curves = self.problem, []
        measure = functools.partial(error, problem)
        for solver, setting in choices:
            bind = programs.bound(kind, problem, solver)
            bind(1e-3, setting)()  # The first run of a program is slow.
            curves.append(compare.sweep(bind, solver, setting, measure, problem.max_steps, curves))
        return curves

    def _race(self, part: str, curves: Sequence[Curve], *, draw: bool) -> Race:
        draw = draw and self.figures is not None
        race = compare.race(curves, self.budget, whole=draw)
        self._show(part, report.details(race))
        if draw and any(race.winners.values()):
            from benchmarks.stiff import diagram  # Only a diagram needs Matplotlib.

            diagram.draw(race, f"{self.problem.name}: {part}", self.figures)
        return race

    def _each(self, rows: dict[str, Row], race: Race) -> Iterator[Figure]:
        for library, row in rows.items():
            if (library, TARGETS[0]) in race.winners:
                yield from self._ratios(row, race, [library])

    def _ratios(self, row: Row, race: Race, peers: Sequence[str]) -> Iterator[Figure]:
        for target in TARGETS:
            ours = race.cost(OURS, target)
            peer = min((race.cost(library, target) for library in peers), default=math.inf)
            name = f"{self.problem.name} at {target:.0e}"
            if math.isinf(ours) and math.isinf(peer):
                yield Figure(row, f"{name} (so did {OURS})", math.inf)
            else:
                yield Figure(row, name, peer / ours)

    def _show(self, part: str, table: str) -> None:
        print(f"\n### {self.problem.name}: {part}\n\n{table}", flush=True)


def _usual(problem: Problem) -> Sequence[Solver]:
    if problem.grid:
        return RODAS5P, *native.SPARSE[problem.grid.ndim]
    solvers = list(STIFF if problem.stiff else NON_STIFF)
    if problem.y0.size >= LARGE:
        solvers.append(native.LSODA)
    if problem.symbolic:
        solvers.append(native.CVODES)
    return solvers


PARTS = {
    part.__name__: part
    for part in (Study.solve, Study.gradient, Study.vmap, Study.scaling, Study.compile)
}
