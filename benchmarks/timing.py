"""Timing and reporting, for every benchmark."""

import os
import platform
import statistics
import time
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any, TypeVar

import jax
from jax.experimental.compilation_cache import compilation_cache

Name = TypeVar("Name", bound=Hashable)


def compile_timed(function: Callable[..., Any], *args: Any) -> tuple[Callable[..., Any], float]:
    """`function` compiled for arguments like `args`, and the seconds to trace and compile it."""
    start = time.perf_counter()
    compiled = jax.jit(function).lower(*args).compile()
    return compiled, time.perf_counter() - start


def compile_seconds(function: Callable[..., Any], *args: Any) -> float:
    """The seconds to trace, lower and compile `function` with nothing cached, in memory or on disk.

    It empties JAX's caches, so other `jit` functions compile again. Lowered and compiled ones stay.
    """
    enabled = jax.config.jax_enable_compilation_cache
    jax.config.update("jax_enable_compilation_cache", False)
    compilation_cache.reset_cache()
    try:
        compile_timed(lambda x: x + 1, 0.0)  # Nobody is charged for starting the compiler.
        jax.clear_caches()
        return compile_timed(function, *args)[1]
    finally:
        jax.config.update("jax_enable_compilation_cache", enabled)
        compilation_cache.reset_cache()


def seconds(call: Callable[[], Any]) -> float:
    """The wall time of one call, up to when its result is ready."""
    start = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - start


def medians(
    calls: Mapping[Name, Callable[[], Any]], *, budget: float = 5.0, rounds: int = 51
) -> dict[Name, float]:
    """The median seconds of each call, after one call to warm up.

    The calls take turns, so that a drift in the machine's speed reaches them all alike. Each gets
    an equal share of `budget` seconds. One that cannot afford every round is spread evenly over
    them, and is timed at least once.
    """
    share = budget / max(len(calls), 1)
    counts = {name: min(max(int(share / seconds(call)), 1), rounds) for name, call in calls.items()}
    samples: dict[Name, list[float]] = {name: [] for name in calls}
    for turn in range(rounds):
        for name, call in calls.items():
            if len(samples[name]) < counts[name] * (turn + 0.5) / rounds:
                samples[name].append(seconds(call))
    return {name: statistics.median(times) for name, times in samples.items()}


def environment(*packages: str) -> str:
    """One line that names the hardware, and the versions of Python, JAX and `packages`."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("jax", *packages))
    return (
        f"{_processor()}, {cores} cores; device: {jax.devices()[0].device_kind}; "
        f"Python {platform.python_version()}, {versions}"
    )


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A Markdown table."""
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in (header, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(header), *lines[1:]])


def milliseconds(duration: float) -> str:
    """A duration in seconds as milliseconds, to three figures."""
    return f"{float(f'{1e3 * duration:.3g}'):g}"


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    for line in info.read_text().splitlines() if info.exists() else ():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
