"""How our time and memory grow with the number of states, on the 1-D Brusselator."""

import multiprocessing
import resource
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from benchmarks import timing
from benchmarks.stiff import problems, programs
from benchmarks.stiff.report import Figure, Row
from benchmarks.stiff.solvers import RODAS5P

STATES = (1_000, 10_000, 100_000)
RTOL = 1e-5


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
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                cost = fresh.submit(_cost, program, states, budget).result()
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


def _cost(name: str, states: int, budget: float) -> Cost:
    jax.config.update("jax_enable_x64", True)
    jax.devices()
    before, problem = _peak_resident(), problems.brusselator_1d(states)
    if name == "solve":
        program = programs.single(problem, RODAS5P)
    else:
        program = programs.gradient(problem, RODAS5P, np.ones(states))
    compiled, compiling = timing.compile_timed(program.function, *program.arguments(RTOL, {}))
    call = program.bind(compiled)(RTOL, {})
    if not (result := call()).ok:
        raise RuntimeError(f"{problem.name}: the {name} failed.")
    seconds = timing.medians({name: call}, budget=budget)[name]
    memory = compiled.memory_analysis()
    xla = memory.temp_size_in_bytes + memory.argument_size_in_bytes + memory.output_size_in_bytes
    return Cost(int(result.steps), compiling, seconds, xla, before, _peak_resident())


def _peak_resident() -> int:
    status = Path("/proc/self/status")
    if status.exists():  # On Linux, `getrusage` starts from the parent's peak.
        return 1024 * int(status.read_text().partition("VmHWM:")[2].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
