"""Results on a GPU, against float64 results from the CPU. Run them with `pytest -m gpu`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcells as jc
from jaxcells.continuous.solving import SolvingCell
from jaxcells.testing.compare import require_close
from tests.conformance.suite import CASES
from tests.gpu.programs import (
    BATCH,
    LARGE,
    METHODS,
    SEQUENCES,
    WIDE,
    Program,
    of_layer,
    of_solve,
    of_sparse_solve,
)

pytestmark = pytest.mark.gpu

# Outside a solve a GPU may round a product's operands to TF32, whose unit roundoff is 2⁻¹¹.
TF32 = 20 * 2.0**-11
# Inside one it may not, and this is too tight for TF32 to pass.
SOLVE = 1e-4
TIGHT = {"rtol": 2e-6, "atol": 2e-6}

CELLS = [case.cell for case in CASES if not isinstance(case.cell, SolvingCell)]
SOLVING_CELLS = [
    jc.ODECell(jc.Relaxation(jc.LSTMCell(2, 3), tau=0.1), **TIGHT),
    jc.ODERNNCell(jc.GRUCell(2, 3), jc.Dense(3, 3), method=jc.Tsit5(), fixed_steps=2),
]
SOLVES = {
    **{repr(method): of_solve(method, **TIGHT) for method in METHODS},
    "fixed steps": of_solve(jc.Rosenbrock23(), fixed_steps=8),
    "stiff batch": of_solve(jc.Rodas4(), batch=4, fastest=1e4, **TIGHT),
    "large, with a mass matrix": of_solve(jc.Rodas4(), LARGE, batch=2, mass=True, **TIGHT),
    "sparse": of_sparse_solve(**TIGHT),
    "sparse DAE": of_sparse_solve(dae=True, **TIGHT),
    "wide batch": of_solve(jc.Tsit5(), WIDE, batch=BATCH, **TIGHT),
    "wide, stiff batch": of_solve(jc.Rodas4(), WIDE, batch=BATCH, fastest=1e3, **TIGHT),
}


def check(program, gpu, dtype, tolerance):
    """The results are on the GPU, have the precision of the inputs, and are right."""
    cpu = jax.devices("cpu")[0]
    with jax.default_device(cpu):
        expected = jax.device_get(program.run(cpu, np.float64))
    got = program.run(gpu, dtype)
    for leaf in jax.tree.leaves(got):
        assert leaf.devices() == {gpu}
        assert jnp.finfo(leaf.dtype).dtype == dtype
    require_close(jax.tree.map(lambda leaf: np.asarray(leaf, complex), got), expected, tolerance)


@pytest.mark.parametrize("cell", [*CELLS, *SOLVING_CELLS], ids=repr)
def test_cells_and_their_derivatives(gpu, cell):
    # Two steps, since the first may multiply the recurrent weights by zero.
    program = of_layer(jc.Recurrence(cell), (3, 2, *np.atleast_1d(cell.input_size)))
    check(program.with_derivatives(), gpu, np.float32, TF32)


@pytest.mark.parametrize("name", SEQUENCES)
def test_sequence_layers_and_their_derivatives(gpu, name):
    check(of_layer(*SEQUENCES[name]).with_derivatives(), gpu, np.float32, TF32)


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(jnp.bfloat16, 3e-2), (np.float16, 4e-3), (np.float64, 1e-12)]
)
def test_other_dtypes(gpu, dtype, tolerance):
    check(of_layer(*SEQUENCES["plain"]), gpu, dtype, tolerance)


def test_a_wide_layer_has_full_float32_on_request(gpu):
    program = of_layer(jc.Recurrence(jc.GRUCell(WIDE, WIDE)), (BATCH, 2, WIDE))
    with jax.default_matmul_precision("highest"):
        check(program, gpu, np.float32, 2e-5)


@pytest.mark.parametrize("name", SOLVES)
def test_solves_and_their_derivatives(gpu, name):
    # A second-order method's error is many times its tolerance, and moves with the steps chosen.
    tolerance = 10 * SOLVE if name == "Rosenbrock23()" else SOLVE
    check(SOLVES[name].with_derivatives(), gpu, np.float32, tolerance)


def test_a_stiff_solve_in_float64(gpu):
    check(of_solve(jc.Rodas5P(), fastest=1e6, rtol=1e-10, atol=1e-10), gpu, np.float64, 1e-8)


def test_the_continuous_adjoint(gpu):
    program = of_solve(jc.Tsit5(), adjoint=jc.InterpolatingAdjoint(), **TIGHT)
    check(program.with_derivatives(forward_mode=False), gpu, np.float32, SOLVE)


def test_a_hessian(gpu):
    program = of_solve(jc.Tsit5(), **TIGHT)
    check(Program(jax.hessian(program.loss), program.inputs), gpu, np.float32, SOLVE)


def test_a_failed_member_leaves_the_others_alone(gpu):
    def solve(y0):
        return jc.solve(lambda t, y, _: y**2, y0, (0.0, 2.0), method=jc.Rodas4(), **TIGHT)

    sol = jax.jit(jax.vmap(solve))(jax.device_put(np.float32([-1, 1, np.nan]), gpu))
    assert all(leaf.devices() == {gpu} for leaf in jax.tree.leaves(sol))
    assert sol.ok.tolist() == [True, False, False]
    np.testing.assert_allclose(sol.ys[:, -1], [-1 / 3, np.nan, np.nan], rtol=SOLVE)
