"""`fused=True` on a GPU, against the scan in float64 on the CPU. Run them with `pytest -m gpu`."""

import dataclasses
import os

import jax
import numpy as np
import pytest

import jaxcells as jc
from jaxcells.cells.gated import equations_of
from jaxcells.fused.cuda import find_nvcc
from jaxcells.fused.cuda_layout import MAX_SIZE, layout_for
from tests.conftest import STAND_IN
from tests.fused.cells import CELLS, assert_close, compare, random_case
from tests.gpu.programs import PADDED, of_layer

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("compiler")]


@pytest.fixture(autouse=True)
def _full_precision():
    """The scan, which also gives the `jvp`, would round its products to TF32."""
    with jax.default_matmul_precision("highest"):
        yield


@pytest.fixture
def device(gpu):
    if gpu.platform != "cpu" and not find_nvcc():
        pytest.skip("needs nvcc, on PATH or from jax[cuda13]")
    return gpu


@pytest.fixture
def card(device):
    if os.environ.get(STAND_IN) == "1":
        pytest.skip("tests what only the CUDA back end has")
    return device


def check(device, layer, shape, context=None, forward_mode=False):
    """The values and derivatives are on the device, and are those of the scan."""

    def program(layer):
        found = of_layer(layer, shape, context)
        # Large recurrent weights would magnify rounding errors at every step.
        found.inputs["params"]["weight_hh"] *= 2.0 ** -(layer.cell.hidden_size.bit_length() // 2)
        return found.with_derivatives(forward_mode)

    cpu = jax.devices("cpu")[0]
    with jax.default_device(cpu):
        expected = jax.device_get(program(layer).run(cpu, np.float64))
    got = program(dataclasses.replace(layer, fused=True)).run(device, np.float32)
    assert all(leaf.devices() == {device} for leaf in jax.tree.leaves(got))
    assert_close(jax.device_get(got), expected, 1e-4)


def test_values_gradients_and_a_jvp(device):
    check(device, jc.Recurrence(jc.LSTMCell(2, 128)), (3, 5, 2), forward_mode=True)


def test_lengths_and_resets(device):
    check(device, jc.Recurrence(jc.LSTMCell(2, 128)), (3, 5, 2), PADDED)


def test_split_drives_and_own_params_with_every_option(card):
    layer = jc.Recurrence(CELLS["Awkward"](2, 37, train_state=True), reverse=True, checkpoint=True)
    check(card, layer, (3, 5, 2), PADDED | {"mask": np.arange(15).reshape(3, 5) % 7 != 1})


@pytest.mark.parametrize("size", [1, 32, 33, 64, 65, 96, 97, 129, 256, 257, MAX_SIZE])
def test_sizes_at_which_the_block_changes(card, size):
    check(card, jc.Recurrence(jc.LSTMCell(2, size)), (3, 5, 2), PADDED)


@pytest.mark.parametrize("place", ["quads_in_shared", "quads_in_global"])
@pytest.mark.parametrize("past", [0, 1])
def test_sizes_at_which_the_weights_overflow(card, place, past):
    equations, architecture = equations_of(jc.GRUCell(2, 3)), card.compute_capability
    layouts = (
        layout_for(equations, size, [int(architecture.replace(".", ""))])
        for size in range(1, MAX_SIZE)
    )
    first = next(layout.size for layout in layouts if getattr(layout, place))
    check(card, jc.Recurrence(jc.GRUCell(2, first - 1 + past)), (3, 5, 2), PADDED)


def test_too_many_units(card):
    layer = jc.Recurrence(jc.GRUCell(2, MAX_SIZE + 1), fused=True)
    with pytest.raises(ValueError, match=f"expected at most {MAX_SIZE}"):
        of_layer(layer, (3, 5, 2)).run(card, np.float32)


@pytest.mark.parametrize("shape", [(1, 1, 2), (2, 500, 2), (1000, 3, 2)])
def test_short_long_and_many_sequences(card, shape):
    check(card, jc.Recurrence(jc.LSTMCell(2, 128)), shape)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", CELLS)
def test_random_cases(card, name, seed):
    with jax.default_device(card):
        compare(*random_case(np.random.default_rng(seed), CELLS[name]))


def test_every_device_of_one_process(card):
    """Each has to opt in to the shared memory that this size needs."""
    for device in jax.local_devices(backend=card.platform):
        check(device, jc.Recurrence(jc.LSTMCell(2, 128)), (3, 5, 2))
