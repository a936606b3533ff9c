"""Large systems: how time and memory grow along a line, and what they are on a cube."""

import functools
import multiprocessing
import resource
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from benchmarks import timing
from benchmarks.stiff import compare, native, problems, programs, reference
from benchmarks.stiff.report import Figure, Row
from benchmarks.stiff.solvers import DEFAULT, Solver

STATES = (1_000, 10_000, 100_000)
RTOL = 1e-5
CUBE, CUBE_ERROR = 100_000, 1e-3


class Cost(NamedTuple):
    """One program in a fresh process. The resident bytes `before` it are those of the imports."""

    steps: int
    compiling: float
    seconds: float
    xla: int
    before: int
    peak: int


def measure(sizes: Sequence[int], budget: float) -> Iterator[Figure]:
    """Print a line for a solve and a gradient of each size, and yield how they grow."""
    header = "program", "states", "steps", "compile, s", "ms", "XLA, MB", "imports, MB", "peak, MB"
    print(f"\n### 1-D Brusselator: growth, at rtol {RTOL:.0e}\n\n{timing.table(header, [])}")
    for program in ("solve", "gradient"):
        costs = []
        for states in sizes:
            cost = _in_new_process(problems.brusselator_1d, states, program, RTOL, budget)
            times = f"{cost.compiling:.1f}", timing.milliseconds(cost.seconds)
            memory = (f"{size / 1e6:.1f}" for size in (cost.xla, cost.before, cost.peak))
            row = program, f"{states:,}", cost.steps, *times, *memory
            print(timing.table(header, [row]).splitlines()[-1], flush=True)
            costs.append(cost)
        for index in range(1, len(sizes)):
            (small, large), (old, new) = sizes[index - 1 : index + 1], costs[index - 1 : index + 1]
            case = f"{program}, {small:,} to {large:,}"
            yield Figure(Row.GROWTH_TIME, case, new.seconds / old.seconds * small / large)
            yield Figure(Row.GROWTH_MEMORY, case, new.xla / old.xla * small / large)


def cube(states: int, with_cvodes: bool) -> Iterator[Figure]:
    """A solve and a gradient on the 3-D Brusselator, at one error. Each call is timed once."""
    problem, rows = problems.brusselator_3d(states), []
    jobs = {
        "solve": (programs.single, reference.state_error, [native.KRYLOV]),
        "gradient": (
            programs.gradient,
            reference.gradient_error,
            native.gradient_ways(native.KRYLOV, problem),
        ),
    }
    for name, (kind, measure, peers) in jobs.items():
        error = functools.partial(measure, problem)
        ours = _climb(programs.bound(kind, problem, DEFAULT), DEFAULT, {}, error)
        seconds, last = ours.rough(CUBE_ERROR), ours.bracket(CUBE_ERROR)[-1]
        cost = _in_new_process(problems.brusselator_3d, states, name, last.rtol, 0)
        rows.append(
            (
                name,
                "jaxcells",
                last.by_method,
                f"{seconds:.2f}",
                f"{cost.compiling:.1f}",
                cost.peak // 10**6,
            )
        )
        theirs = []
        for peer, setting in ((p, s) for p in peers * with_cvodes for s in p.settings()):
            curve = _climb(programs.bound(kind, problem, peer), peer, setting, error)
            theirs.append(curve.rough(CUBE_ERROR))
            rows.append((name, "CVODES", ", ".join(setting.values()), f"{theirs[-1]:.2f}", "", ""))
        if theirs:
            yield Figure(Row.CUBE, name, min(theirs) / seconds)
    header = "program", "solver", "steps or setting", "s", "compile, s", "peak, MB"
    print(f"\n### {problem.name}: at error {CUBE_ERROR:.0e}\n\n{timing.table(header, rows)}")


def _climb(
    bind: programs.Bind, solver: Solver, setting: dict[str, Any], error: Callable[[Any], float]
) -> compare.Curve:
    """The runs around `CUBE_ERROR`. Each is dear, so this starts there and goes either way."""
    points, rtol = [], CUBE_ERROR
    while 1e-8 < rtol < 0.2 and len({point.error <= CUBE_ERROR for point in points}) < 2:
        call, start = bind(rtol, setting), time.perf_counter()
        result = jax.block_until_ready(call())
        spent, found = time.perf_counter() - start, error(result.value) if result.ok else np.inf
        points.append(
            compare.Point(rtol, found, result.steps, spent, call, compare.by_method(result))
        )
        if sum(point.error == np.inf for point in points) == 2:
            break
        rtol *= 10 ** (0.5 if found <= CUBE_ERROR else -0.5)
    points = sorted((p for p in points if p.error < np.inf), key=lambda point: -point.rtol)
    return compare.Curve(solver, setting, tuple(points))


def _in_new_process(*job: Any) -> Cost:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        return fresh.submit(_cost, *job).result()


def _cost(
    make: Callable[[int], problems.Problem], states: int, name: str, rtol: float, budget: float
) -> Cost:
    jax.config.update("jax_enable_x64", True)
    jax.devices()
    before, problem = _peak_resident(), make(states)
    if name == "solve":
        program = programs.single(problem, DEFAULT)
    else:
        program = programs.gradient(problem, DEFAULT, np.ones(problem.y0.size))
    compiled, compiling = timing.compile_timed(program.function, *program.arguments(rtol, {}))
    call = program.bind(compiled)(rtol, {})
    if not (result := call()).ok:
        raise RuntimeError(f"{problem.name}: the {name} failed.")
    seconds = timing.medians({name: call}, budget=budget)[name] if budget else np.nan
    memory = compiled.memory_analysis()
    xla = memory.temp_size_in_bytes + memory.argument_size_in_bytes + memory.output_size_in_bytes
    return Cost(int(result.steps), compiling, seconds, xla, before, _peak_resident())


def _peak_resident() -> int:
    status = Path("/proc/self/status")
    if status.exists():  # On Linux, `getrusage` starts from the parent's peak.
        return 1024 * int(status.read_text().partition("VmHWM:")[2].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
