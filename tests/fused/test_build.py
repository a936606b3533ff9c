"""The generated source, the cache, and the check of a new kernel."""

import os
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcells as jc
from jaxcells.cells.gated import equations_of
from jaxcells.fused import build, cpu
from jaxcells.fused.source import cell_header
from tests.fused.cells import assert_close

CELL, XS = jc.RNNCell(2, 3), np.ones((2, 4, 2), np.float32)


def outputs(fused=True):
    return jc.Recurrence(CELL, fused=fused)(*jc.setup(jax.random.key(0), CELL), XS)


@pytest.mark.slow
def test_an_entry_is_reused_and_a_damaged_one_is_rebuilt(new_process, tmp_path):
    expected = outputs(fused=False)
    assert new_process() == 0
    for _ in range(2):
        assert_close(outputs(), expected)
        assert new_process() == 1
    (entry,) = tmp_path.glob("jaxcells/*")
    half = entry.read_bytes()[: entry.stat().st_size // 2]
    entry.unlink()  # This process has the file mapped.
    entry.write_bytes(half)
    assert_close(outputs(), expected)
    assert new_process() == 2


@pytest.mark.slow
def test_a_kernel_that_disagrees_with_the_scan_is_not_kept(new_process, tmp_path, monkeypatch):
    recipe = cpu.recipe(equations_of(CELL), 3)
    wrong = recipe._replace(header=recipe.header.replace("jc::tanh", "jc::sin"))
    monkeypatch.setattr(cpu, "recipe", lambda *_: wrong)
    with pytest.raises(ValueError, match="disagrees with the scan"):
        outputs()
    assert not list(tmp_path.glob("jaxcells/*"))


@pytest.mark.slow
def test_no_compiler(new_process, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler; true")
    with pytest.raises(ValueError, match="expected a compiler, but 'no-such-compiler;'"):
        outputs()
    assert np.isfinite(outputs(fused=False)[0]).all()


@pytest.mark.slow
def test_processes_may_race_and_make_the_same_program(tmp_path, pytestconfig):
    script = "print(outputs()[0].sum(), jax.jit(outputs).lower().as_text())"
    command = [sys.executable, "-c", f"from {__name__} import jax, outputs; {script}"]
    options = {"env": os.environ | {"XDG_CACHE_HOME": str(tmp_path)}, "cwd": pytestconfig.rootpath}
    runs = [subprocess.Popen(command, stdout=subprocess.PIPE, **options) for _ in range(2)]
    first, second = (run.communicate()[0].decode() for run in runs)
    assert first == second and "custom_call @jaxcells_" in first
    assert float(first.split()[0]) == pytest.approx(float(outputs(fused=False)[0].sum()), rel=1e-5)


def test_a_cache_folder_that_cannot_be_made_is_named(new_process, tmp_path):
    (tmp_path / "jaxcells").touch()
    with pytest.raises(OSError, match=f"in {re.escape(str(tmp_path))}.*XDG_CACHE_HOME"):
        build.load(cpu.recipe(equations_of(CELL), 3), pytest.fail)


def test_no_name_or_value_reaches_the_source_as_text():
    name = '*/ #include "payload" $(payload)'

    def update(self, params, state, from_x, from_h):
        return jnp.where(from_x < jnp.inf, params[name] * from_h, jnp.nan)

    def init(self, key, dtype=jnp.float32):
        return jc.GatedCell.init(self, key, dtype) | {name: jnp.ones(3, dtype)}

    update.__name__ = name
    equations = equations_of(type(name, (jc.GatedCell,), {"update": update, "init": init})(2, 3))
    for header in (cell_header(equations), cpu.recipe(equations, 3).header):
        assert not re.search("payload|nan|inf", header) and "0x7f800000u" in header
