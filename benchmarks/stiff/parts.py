"""The parts of the comparison. Each measures one problem, prints its details and yields figures."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import timing
from benchmarks.stiff import compare, native, programs, reference, report, solvers
from benchmarks.stiff.compare import TARGETS, TOLERANCES, Curve, Race
from benchmarks.stiff.native import CASADI, DIFFSOL, SCIPY
from benchmarks.stiff.problems import Problem
from benchmarks.stiff.report import Figure, Row
from benchmarks.stiff.solvers import DEFAULT, KVAERNO5, NON_STIFF, OURS, RODAS5P, STIFF, Solver

SMALL, LARGE = 20, 100  # The most states in a batch, and the fewest for LSODA.
PEERS = ("diffrax", "tinydiffeq", CASADI, DIFFSOL, SCIPY)
OUT_OF_REACH = (
    4  # A method that takes this many times the default's time at one `rtol` is left out.
)


@dataclasses.dataclass
class Study:
    """The measurements of one problem, with `budget` seconds of timing for each.

    Diagrams go to the folder `figures`, if there is one. `solvers` replaces the usual choice, and
    must start with ours. Only the libraries in `peers` take part.
    """

    problem: Problem
    budget: float
    figures: Path | None
    solvers: Sequence[Solver] = ()
    peers: Sequence[str] = PEERS

    @functools.cached_property
    def curves(self) -> list[Curve]:
        """The sweep of one solve, for every setting of every solver."""
        methods = self.solvers or _usual(self.problem)
        methods = [solver for solver in methods if solver.library in (OURS, *self.peers)]
        return self._sweeps(programs.single, reference.state_error, methods)

    def solve(self) -> Iterator[Figure]:
        """One solve."""
        race = self._race("solve", self.curves, draw=True)
        if grid := self.problem.grid:
            yield from self._ratios((Row.LINE, Row.SQUARE)[grid.ndim - 1], race)
        else:
            rows = {"diffrax": Row.DIFFRAX, "tinydiffeq": Row.TINYDIFFEQ}
            rows |= {SCIPY: Row.LSODA, CASADI: Row.CVODES, DIFFSOL: Row.DIFFSOL}
            yield from self._figures(race, Row.FASTEST, Row.SAVES, Row.MLP_SOLVE, rows)

    def gradient(self) -> Iterator[Figure]:
        """A gradient, by every way and setting of each method that was a contender for a solve."""
        problem = self.problem
        ours, *peers = compare.contenders(self.curves)
        ways = [ours, *(way for peer in peers for way in self._gradient_ways(peer))]
        curves = self._sweeps(programs.gradient, reference.gradient_error, ways)
        race = self._race("gradient", curves, draw=True)
        if problem.grid:
            yield from self._ratios(
                (Row.LINE_GRADIENT, Row.SQUARE_GRADIENT)[problem.grid.ndim - 1], race
            )
        else:
            rows = {"diffrax": Row.GRADIENT, "tinydiffeq": Row.TINYDIFFEQ_GRADIENT}
            rows |= {CASADI: Row.CVODES_GRADIENT, DIFFSOL: Row.DIFFSOL_GRADIENT}
            kinds = Row.FASTEST_GRADIENT, Row.SAVES_GRADIENT, Row.MLP_GRADIENT
            yield from self._figures(race, *kinds, rows)

    def vmap(self) -> Iterator[Figure]:
        """A batch of solves, by every setting of those methods. diffsol runs them in a loop."""
        problem = self.problem
        if not self._is_plain() or problem.y0.size > SMALL:
            return
        error, curves = functools.partial(reference.state_error, problem), []
        able = [s for s in compare.contenders(self.curves) if not s.host or s.library == DIFFSOL]
        seeds = [curve for curve in self.curves if curve.solver in able and curve.points]
        for seed in sorted(seeds, key=lambda curve: curve.rough(min(TARGETS))):
            # A batch is dear, so start just short of where one solve met the first target.
            first = min(seed.bracket(max(TARGETS)), key=lambda p: -p.rtol, default=None)
            tolerances = [rtol for rtol in TOLERANCES if not first or rtol <= first.rtol]
            bind = programs.bound(programs.batch, problem, seed.solver)
            choice = seed.solver, seed.setting
            curves.append(
                compare.sweep(bind, *choice, error, problem.max_steps, curves, tolerances)
            )
        yield from self._ratios(Row.VMAP, self._race(f"vmap of {reference.BATCH}", curves))

    def methods(self) -> Iterator[Figure]:
        """The default beside our methods: a solve, then a gradient by those that came near."""
        curves = self._sweeps(programs.single, reference.state_error, [DEFAULT])
        singles = [solver for solver in solvers.SINGLE if self._within_reach(solver)]
        curves += self._sweeps(programs.single, reference.state_error, singles)
        race = self._race("solve, by our methods", curves)
        yield from self._over_best("solve", race)
        least = {t: min(race.cost(s.library, t) for s in singles or [DEFAULT]) for t in TARGETS}
        near = [s for s in singles if any(race.cost(s.library, t) <= 2 * least[t] for t in TARGETS)]
        curves = self._sweeps(programs.gradient, reference.gradient_error, [DEFAULT, *near])
        yield from self._over_best("gradient", self._race("gradient, by our methods", curves))

    def compile(self) -> Iterator[Figure]:
        """The time to trace, lower and compile a gradient: our default, Rodas5P and Diffrax's."""
        seconds = self._compiling(programs.gradient)
        yield Figure(Row.COMPILE_METHODS, self.problem.name, seconds[DEFAULT] / seconds[RODAS5P])
        if KVAERNO5 in seconds:
            yield Figure(
                Row.COMPILE_GRADIENT, self.problem.name, seconds[KVAERNO5] / seconds[DEFAULT]
            )

    def compile_solve(self) -> Iterator[Figure]:
        """The same for a solve."""
        if KVAERNO5 in (seconds := self._compiling(programs.single)):
            yield Figure(Row.COMPILE_SOLVE, self.problem.name, seconds[KVAERNO5] / seconds[DEFAULT])

    def scaling(self) -> Iterator[Figure]:
        """How a gradient's time and memory grow with the steps allowed and the steps taken."""
        problem, limits = self.problem, (256, 4096)
        if not self._is_plain() or not 8 <= problem.y0.size <= 16:  # These fit in 256 steps.
            return
        binds, memory = [], []
        for limit in limits:
            program = programs.gradient(dataclasses.replace(problem, max_steps=limit), DEFAULT)
            compiled = program.compile(DEFAULT)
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

    def _is_plain(self) -> bool:
        """Whether the problem is stiff and dense, with one save."""
        return self.problem.stiff and not self.problem.grid and self.problem.saves == 1

    def _within_reach(self, single: Solver) -> bool:
        """Whether a method is worth a sweep, going by a solve with each target as `rtol`."""
        binds = [programs.bound(programs.single, self.problem, s) for s in (DEFAULT, single)]
        for rtol in TARGETS:
            ours, its = (bind(rtol, {}) for bind in binds)
            if not its().ok:
                break
            if timing.seconds(its) <= OUT_OF_REACH * timing.medians({0: ours}, budget=0.05)[0]:
                return True
        print(f"\n{self.problem.name}: {single.library} alone fails, or is {OUT_OF_REACH}× slower.")
        return False

    def _over_best(self, job: str, race: Race) -> Iterator[Figure]:
        for figure in self._ratios(Row.METHODS, race):
            ratio = 1 / figure.ratio if 0 < figure.ratio < math.inf else figure.ratio
            yield Figure(figure.row, f"{job}, {figure.case}", ratio)

    def _compiling(self, kind: Any) -> dict[Solver, float]:
        with_diffrax = "diffrax" in self.peers and not self.problem.grid
        each = {s: kind(self.problem, s) for s in (DEFAULT, RODAS5P, *[KVAERNO5] * with_diffrax)}
        seconds = {
            s: timing.compile_seconds(p.function, *p.arguments(1.0, {})) for s, p in each.items()
        }
        rows = [(f"{s.library} {s.name}", f"{spent:.2f}") for s, spent in seconds.items()]
        self._show(f"compile time, {kind.__name__}", timing.table(("solver", "s"), rows))
        return seconds

    def _gradient_ways(self, peer: Solver) -> list[Solver]:
        if peer.host:
            return native.gradient_ways(peer, self.problem)
        own = [curve for curve in self.curves if curve.solver is peer]
        steps = (min(c.at(target, lambda point: point.steps) for c in own) for target in TARGETS)
        return solvers.gradient_ways(peer, self.problem, list(filter(math.isfinite, steps)))

    def _sweeps(self, kind: Any, error: Any, methods: Sequence[Solver]) -> list[Curve]:
        problem, curves = self.problem, []
        measure = functools.partial(error, problem)
        for solver in methods:
            bind = programs.bound(kind, problem, solver)
            bind(1e-3, solver.settings()[0])()  # The first run of a program is slow.
            for setting in solver.settings():
                curve = compare.sweep(bind, solver, setting, measure, problem.max_steps, curves)
                curves.append(curve)
        return curves

    def _race(self, part: str, curves: Sequence[Curve], *, draw: bool = False) -> Race:
        draw = draw and self.figures is not None
        race = compare.race(curves, self.budget, whole=draw)
        self._show(part, report.details(race))
        if draw and any(race.winners.values()):
            from benchmarks.stiff import diagram  # Only a diagram needs Matplotlib.

            diagram.draw(race, f"{self.problem.name}: {part}", self.figures)
        return race

    def _figures(
        self, race: Race, plain: Row, saves: Row, non_stiff: Row, each: dict[str, Row]
    ) -> Iterator[Figure]:
        """The row for this kind of problem against the fastest peer, and a plain one's for each."""
        if not self._is_plain():
            yield from self._ratios(saves if self.problem.stiff else non_stiff, race)
            return
        yield from self._ratios(plain, race)
        for library, row in each.items():
            yield from self._ratios(row, race, [library])

    def _ratios(self, row: Row, race: Race, among: Sequence[str] = ()) -> Iterator[Figure]:
        """Our speed over that of the fastest peer, or of the fastest `among` some libraries."""
        peers = {lib for lib, _ in race.winners if lib != OURS and (not among or lib in among)}
        for target in TARGETS if peers else ():
            ours = race.cost(OURS, target)
            peer, library = min((race.cost(library, target), library) for library in peers)
            name = f"{self.problem.name} at {target:.0e}" + (f", {library}" * (len(peers) > 1))
            if math.isinf(ours) and math.isinf(peer):
                yield Figure(row, f"{name} (so did {OURS})", math.inf)
            else:
                yield Figure(row, name, peer / ours)

    def _show(self, part: str, table: str) -> None:
        print(f"\n### {self.problem.name}: {part}\n\n{table}", flush=True)


def _usual(problem: Problem) -> Sequence[Solver]:
    if problem.grid:
        return DEFAULT, *native.SPARSE[problem.grid.ndim]
    methods = list(STIFF if problem.stiff else NON_STIFF)
    if problem.y0.size >= LARGE:
        methods.append(native.LSODA)
    if problem.symbolic:
        methods.append(native.CVODES)
    if problem.scalar:
        methods.extend(native.DIFFSOLS)
    return methods


PARTS = {
    part.__name__: part
    for part in (
        Study.solve,
        Study.gradient,
        Study.methods,
        Study.vmap,
        Study.scaling,
        Study.compile,
        Study.compile_solve,
    )
}
