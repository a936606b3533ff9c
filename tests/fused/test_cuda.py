"""The CUDA back end without a GPU: run on CPU threads, compiled by nvcc, and lowered."""

import dataclasses
import re
import subprocess
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import jaxcells as jc
from jaxcells.cells.gated import equations_of
from jaxcells.fused import build, cuda, kernels
from jaxcells.fused.cuda_layout import MAX_SIZE, layout_for
from jaxcells.testing.trial import quick_jit
from tests.fused.cells import (
    CELLS,
    assert_close,
    compare,
    drawn,
    random_case,
    value_and_gradient,
)
from tests.fused.emulation import Emulated

LSTM = jc.LSTMCell(2, 128)
SHARED_LIMITS = {80: 163 << 10, 90: 227 << 10}


@pytest.fixture
def emulated(compiler, monkeypatch):
    backend = Emulated(compiler, architecture=80)
    monkeypatch.setitem(kernels.BACKENDS, "cpu", backend)
    jax.clear_caches()
    yield backend
    jax.clear_caches()


@pytest.fixture
def cards(monkeypatch):
    """Make JAX report an A100 and an H100."""
    devices = [
        SimpleNamespace(device_kind="A100", compute_capability="8.0"),
        SimpleNamespace(device_kind="H100", compute_capability="9.0"),
    ]
    monkeypatch.setattr(jax, "local_devices", lambda backend: devices)


def places(layout):
    names = "registers", "shared", "global"
    return " ".join(name for name in names if getattr(layout, f"quads_in_{name}"))


def padded_case(cell, **options):
    """Two samples, with dropped steps and resets at both ends and in between."""
    rng, layer = np.random.default_rng(0), jc.Recurrence(cell, fused=True, **options)
    params = drawn(rng, jax.eval_shape(cell.init, jax.random.key(0)), cell.hidden_size**-0.5)
    xs = rng.normal(size=(2, 5, cell.input_size)).astype(np.float32)
    state = drawn(rng, jax.eval_shape(layer.init_state, params, xs))
    context = {
        "mask": np.array([[1, 1, 0, 1, 1], [0, 1, 1, 1, 0]], bool),
        "resets": np.array([[1, 0, 1, 0, 1], [0, 0, 1, 0, 0]], bool),
    }
    return layer, (params, state, xs), context


@pytest.mark.slow
class TestOnCpuThreads:
    @pytest.mark.parametrize(
        ("name", "size", "expected", "seed"),
        [
            ("Janet", 1, "registers", 0),
            ("LSTM", 128, "registers shared", 1),
            ("GRU", 200, "registers shared global", 2),
        ],
    )
    def test_random_cases(self, emulated, name, size, expected, seed):
        def kind(inputs, _, **options):
            return CELLS[name](inputs, size, **options)

        compare(*random_case(np.random.default_rng(seed), kind, sizes=(2, 3, 5)))
        assert [places(layout) for layout in emulated.layouts] == [expected]
        assert emulated.called == {"forward", "backward"}

    def test_split_drives_and_own_params_with_every_option(self, emulated):
        cell = CELLS["Awkward"](3, 37, train_state=True)
        compare(*padded_case(cell, reverse=True, checkpoint=True))
        assert emulated.called == {"forward", "backward"}

    def test_nan_and_infinity_spread_as_in_the_scan(self, emulated):
        layer, inputs, context = padded_case(jc.LSTMCell(2, 3))
        layers = layer, dataclasses.replace(layer, fused=False)
        both = quick_jit(
            lambda given: [value_and_gradient(each, context)(given) for each in layers]
        )
        for value in (np.nan, np.inf):
            for leaf, index in [
                (inputs[2], (0, 1, 0)),
                (inputs[1].c, (1, 0)),
                (inputs[1].h, (1, 2)),
            ]:
                before, leaf[index] = leaf[index], value
                assert_close(*both(inputs))
                leaf[index] = before

    def test_values_alone_and_a_gradient_in_the_params_alone(self, emulated):
        layer, (params, state, xs), _ = padded_case(jc.LSTMCell(2, 3))

        def results(layer, params):
            gradient = jax.grad(lambda params: layer(params, state, xs)[0].sum())
            return layer(params, state, xs), gradient(params)

        layers = layer, dataclasses.replace(layer, fused=False)
        assert_close(*quick_jit(lambda params: [results(each, params) for each in layers])(params))

    def test_a_batch_over_several_devices(self, emulated):
        layer, inputs, context = padded_case(jc.LSTMCell(2, 3))
        mesh, batch = jax.sharding.Mesh(jax.devices()[:2], "batch"), jax.P("batch")

        @jax.shard_map(mesh=mesh, in_specs=((jax.P(), batch, batch), batch), out_specs=batch)
        def sharded(inputs, context):
            return layer(*inputs, **context)

        expected = dataclasses.replace(layer, fused=False)(*inputs, **context)
        assert_close(quick_jit(sharded)(inputs, context), expected)

    def test_a_failed_launch_is_an_error(self, emulated, monkeypatch):
        layer, inputs, _ = padded_case(jc.LSTMCell(2, 3))
        run = quick_jit(layer.__call__).lower(*inputs).compile()
        jax.block_until_ready(run(*inputs))
        monkeypatch.setenv("EMULATED_SHARED_BYTES", "100")
        with pytest.raises(
            (jax.errors.JaxRuntimeError, ValueError), match="launch 128 threads.*invalid argument"
        ):
            jax.block_until_ready(run(*inputs))


class TestTheRecipe:
    @pytest.mark.skipif(not cuda.find_nvcc(), reason="needs nvcc, on PATH or from jax[cuda13]")
    @pytest.mark.slow
    def test_an_lstm_of_128_units_stays_on_the_chip(self, cards, tmp_path, monkeypatch):
        recipe = cuda.recipe(equations_of(LSTM), 128)
        layout = layout_for(equations_of(LSTM), 128, SHARED_LIMITS)
        assert set(layout.flags()) < set(recipe.command)
        assert re.search("(?s)release.*A100.*H100", recipe.machine)

        reports = []

        def run(command):
            done = subprocess.run([*command, "-Xptxas=-v"], capture_output=True, text=True)
            assert not done.returncode, done.stderr
            reports.extend(done.stderr.split("Compiling entry function")[1:])

        monkeypatch.setattr(build, "_run", run)
        library = build.Library(build.compile_in(tmp_path, recipe), recipe.platform)
        assert library._library.forward and library._library.backward

        kernels = {re.search(r"([a-z]+)_loop\w*' for 'sm_(\d+)", text).groups() for text in reports}
        assert kernels == {(way, sm) for way in ("forward", "backward") for sm in ("80", "90")}
        for report in reports:
            assert " 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" in report
            assert "smem" not in report  # All of it is dynamic, and so is counted in the layout.
            assert int(re.search(r"Used (\d+) registers", report)[1]) * layout.threads <= 1 << 16
        assert layout.shared_bytes <= min(SHARED_LIMITS.values())
        assert not layout.quads_in_global

    @pytest.mark.parametrize("name", CELLS)
    def test_every_size_has_a_layout_that_fits(self, name):
        equations = equations_of(CELLS[name](2, 3))
        for architecture, limit in (SHARED_LIMITS | {75: 64 << 10, 89: 99 << 10}).items():
            for size in range(1, MAX_SIZE + 1):
                layout = layout_for(equations, size, [architecture, 90])
                assert size <= layout.width <= layout.threads <= 1024
                assert layout.shared_bytes <= limit
                assert min(*layout, layout.quads_in_global) >= 0

    def test_too_many_units(self, cards):
        with pytest.raises(ValueError, match="got hidden_size=1025; expected at most 1024"):
            cuda.recipe(equations_of(jc.GRUCell(2, 1025)), 1025)

    def test_too_many_gates(self):
        class Wide(jc.GatedCell):
            gates = 17

            def update(self, params, state, from_x, from_h):
                return (from_x + from_h)[-self.hidden_size :]

        with pytest.raises(ValueError, match="got 17 gates of 1024 units.*at most the 65536"):
            layout_for(equations_of(Wide(2, 1024)), 1024, [75])

    def test_no_device(self):
        with pytest.raises(ValueError, match="expected a CUDA device"):
            cuda.recipe(equations_of(LSTM), 128)

    def test_no_nvcc_and_then_the_one_from_pip(self, cards, tmp_path, monkeypatch):
        equations, nvcc = equations_of(LSTM), tmp_path / "nvidia/cu13/bin/nvcc"
        monkeypatch.setenv("PATH", str(tmp_path))
        monkeypatch.setattr("sys.path", [str(tmp_path)])
        with pytest.raises(ValueError, match="expected nvcc on PATH"):
            cuda.recipe(equations, 128)
        nvcc.parent.mkdir(parents=True)
        nvcc.write_text("#!/bin/sh\necho from pip")
        nvcc.chmod(0o755)
        recipe = cuda.recipe(equations, 128)
        assert recipe.command[0] == str(nvcc) and "from pip" in recipe.machine


@pytest.mark.parametrize("checkpoint", [False, True])
def test_a_gradient_lowers_to_two_calls_and_no_loop(monkeypatch, checkpoint):
    monkeypatch.setattr(cuda, "recipe", lambda equations, size: None)
    monkeypatch.setattr(build, "load", lambda recipe, check: "cuda_{}".format)
    layer, inputs, context = padded_case(jc.GRUCell(2, 3), checkpoint=checkpoint)
    traced = jax.jit(value_and_gradient(layer, context)).trace(inputs)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert sorted(re.findall(r"custom_call @(\w+)", text)) == ["cuda_backward", "cuda_forward"]
    assert "stablehlo.while" not in text
    assert {line.count("HIGHEST") for line in re.findall(r"stablehlo\.dot.*", text)} == {2}
