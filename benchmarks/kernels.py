"""For timing fused kernels: the most that the cores can do, and a cache with nothing in it."""

import contextlib
import ctypes
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import jaxcells as jc
from jaxcells.cells.gated import equations_of
from jaxcells.fused import build, cpu

ROUNDS = 5_000_000


@contextlib.contextmanager
def multiply_adds():
    """A call that keeps all cores busy with multiply-adds, and the operations that it makes."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    recipe = cpu.recipe(equations_of(jc.GRUCell(1, 1)), 1)._replace(
        sources=(str(Path(__file__).resolve().with_name("peak.cc")),),
        header=f'#include "{build.NATIVE / "simd.h"}"\n',
    )
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(cores) as pool:
        loop = ctypes.CDLL(str(build.compile_in(Path(folder), recipe))).multiply_adds
        yield lambda: list(pool.map(loop, [ROUNDS] * cores)), cores * ROUNDS * loop(0)


@contextlib.contextmanager
def empty_cache():
    """Kernels go to a new folder. The value forgets the loaded ones, as a new process would."""

    def unload():
        build._LOADED.clear()
        build._FAILED.clear()
        build.output_of.cache_clear()
        equations_of.cache_clear()

    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch("platformdirs.user_cache_path", return_value=Path(folder)),
    ):
        unload()
        yield unload
