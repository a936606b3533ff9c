"""Random cases with the kernels under AddressSanitizer and ThreadSanitizer.

XLA's own threads are not instrumented, and it packs its buffers side by side. So each native call
goes to a small program, `driver.cc`, that has its own threads and allocates each buffer apart.
"""

import functools
import itertools
import shlex
import subprocess
from pathlib import Path

import jax
import numpy as np
import pytest

from jaxcells.fused import build, cpu, kernels
from tests.fused.cells import CELLS, compare, random_case, regularised
from tests.fused.emulation import Emulated

pytestmark = [pytest.mark.sanitisers, pytest.mark.slow]

POOLS = [("4", "idle"), ("3", "busy"), ("1", "idle"), ("16", "idle"), ("0", "idle")]


def encoded(arguments, results, attributes):
    def buffer(like):
        return np.int64([len(like.shape), *like.shape, like.size * like.dtype.itemsize]).tobytes()

    def counted(parts):
        return np.int64(len(parts)).tobytes() + b"".join(parts)

    named = [
        np.int64(len(name)).tobytes() + name.encode() + np.int64(value).tobytes()
        for name, value in attributes.items()
    ]
    given = [buffer(array) + array.tobytes() for array in map(np.asarray, arguments)]
    return counted(given) + counted(list(map(buffer, results))) + counted(named)


@pytest.fixture(scope="module", params=["address", "thread"])
def sanitised(request, compiler, tmp_path_factory):
    """The compiler's command with the sanitiser, and the driver built by it."""
    flags = f"-fsanitize={request.param}", "-g1"
    command, driver = [*compiler, *flags], tmp_path_factory.mktemp("driver") / "driver"
    source, include = Path(__file__).with_name("driver.cc"), f"-I{jax.ffi.include_dir()}"
    subprocess.run(
        [*command, "-std=c++17", "-w", include, source, "-o", driver, "-pthread"], check=True
    )
    return command, driver


@pytest.fixture
def calls(sanitised, monkeypatch, tmp_path_factory):
    """Send every native call through the driver. The value lists the pool that each one had."""
    (command, driver), pools, made = sanitised, itertools.cycle(POOLS), []

    @functools.cache
    def load(recipe):
        library = build.compile_in(tmp_path_factory.mktemp("kernel"), recipe)
        return lambda symbol: (library, symbol)

    def run(target, like, attributes, *arguments):
        results, structure = jax.tree.flatten(like)
        made.append(next(pools))
        given = encoded(arguments, results, attributes)
        done = subprocess.run(
            [driver, *target, *made[-1]], input=given, capture_output=True, timeout=120
        )
        assert not done.returncode and not done.stderr, done.stderr.decode()
        ends = np.cumsum([each.size * each.dtype.itemsize for each in results])
        pieces = zip(np.split(np.frombuffer(done.stdout, np.uint8), ends), results, strict=False)
        return structure.unflatten(p.view(each.dtype).reshape(each.shape) for p, each in pieces)

    def ffi_call(target, like):
        return lambda *arguments, **attributes: jax.pure_callback(
            functools.partial(run, target, like, attributes), like, *arguments
        )

    monkeypatch.setenv("CXX", shlex.join(command))
    monkeypatch.setattr(build, "load", lambda recipe, check: load(recipe))
    monkeypatch.setattr(jax.ffi, "ffi_call", ffi_call)
    jax.clear_caches()
    yield made
    jax.clear_caches()


def test_the_cpu_kernels(calls):
    assert kernels.BACKENDS["cpu"] is cpu
    rng = np.random.default_rng(0)
    for sizes in [(1,), (1, 2, 3), (5, 7, 13, 17), (17, 37), (31, 67)]:
        compare(*random_case(rng, CELLS["Awkward"], sizes), directions=min(sizes[-1], 3))
    for directions, sizes in [(53, (2, 3)), (2, (17, 37))]:
        layer, inputs, context = random_case(
            rng, lambda inputs, _, **options: regularised(inputs, 21, **options), sizes
        )
        compare(layer, inputs, context | {"key": jax.random.key(0)}, directions)
    assert len(calls) >= 21 and set(calls) == set(POOLS)


def test_the_cuda_kernels_on_cpu_threads(calls, sanitised, monkeypatch):
    monkeypatch.setitem(kernels.BACKENDS, "cpu", Emulated(sanitised[0], architecture=80))
    rng = np.random.default_rng(0)
    for kind, size in [("Awkward", 37), ("GRU", 200)]:
        cell = functools.partial(
            lambda k, h, i, _, **options: CELLS[k](i, h, **options), kind, size
        )
        compare(*random_case(rng, cell, sizes=(2, 3, 5)))
    assert len(calls) == 4
