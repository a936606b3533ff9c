"""Everything lowers for CUDA and ROCm, which takes neither a GPU nor a compilation."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.xla_metadata import set_xla_metadata

import jaxcells as jc
from tests.conformance.suite import CASES
from tests.gpu.programs import (
    LARGE,
    METHODS,
    SEQUENCES,
    STIFF,
    Program,
    of_layer,
    of_solve,
    of_sparse_solve,
)

# cuSOLVER, cuBLAS, their HIP twins, and marks that the compiler removes.
PORTABLE_CALL = re.compile(r"cu(solver|blas)?_\w+|hip(solver|blas)?_\w+|Sharding|shape_assertion")
MATRIX = np.eye(3, dtype=np.float32)


def exported(program, platforms=("cuda", "rocm")):
    """The program's text. `jax.export` itself refuses a host callback."""
    export = jax.export.export(jax.jit(program.function), platforms=platforms)
    return export(program.inputs).mlir_module()


def cpu_only(text):
    """The custom calls and the attributes that mean nothing to a GPU."""
    calls = re.findall(r'(?:custom_call @|call_target_name = )"?([\w.$]+)', text)
    foreign = {call for call in calls if not PORTABLE_CALL.fullmatch(call)}
    return foreign | set(re.findall(r"xla_cpu\w*", text))


def rounded_products(text):
    """The products that a GPU may take in TF32."""
    products = re.findall(r"stablehlo\.(?:dot|convolution).*", text)
    assert products, "The program has no product to check."
    return [line for line in products if line.count("HIGHEST") != 2]


def check_solve(program):
    text = exported(program)
    assert not cpu_only(text)
    assert not rounded_products(text)
    return text


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:solve.*is beyond float32")  # The cases are made for float64.
@pytest.mark.parametrize("cell", [case.cell for case in CASES], ids=repr)
def test_cells(cell):
    assert not cpu_only(
        exported(of_layer(cell, (3, *np.atleast_1d(cell.input_size))).with_derivatives())
    )


@pytest.mark.parametrize("name", SEQUENCES)
@pytest.mark.slow(newest=True)
def test_sequence_layers(name):
    assert not cpu_only(exported(of_layer(*SEQUENCES[name]).with_derivatives()))


def test_dropout():
    layer = jc.Recurrence(jc.Chain(jc.GRUCell(2, 3), jc.Dropout(0.5)))
    program = of_layer(layer, (3, 5, 2), {"key": jax.random.key(0)})
    assert not cpu_only(exported(program.with_derivatives()))


@pytest.mark.slow
def test_a_neural_ode():
    check_solve(
        of_layer(jc.NeuralODE(jc.Dense(2, 2), method=jc.Tsit5()), (3, 2)).with_derivatives()
    )


@pytest.mark.slow
@pytest.mark.parametrize("fixed_steps", [None, 2])
@pytest.mark.parametrize("method", METHODS, ids=repr)
def test_solves(method, fixed_steps):
    check_solve(of_solve(method, fixed_steps=fixed_steps).with_derivatives())


@pytest.mark.slow
@pytest.mark.parametrize("dae", [False, True])
def test_sparse_solves(dae):
    check_solve(of_sparse_solve(dae=dae).with_derivatives())


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS, ids=repr)
def test_batches_of_large_solves(method):
    check_solve(of_solve(method, LARGE, batch=2, mass=method in STIFF).with_derivatives())


@pytest.mark.slow
def test_a_batch_of_small_solves_is_factored_by_each_vendors_library():
    text = check_solve(of_solve(jc.Rosenbrock23(), batch=7, mass=True).with_derivatives())
    for vendor in ("cu", "hip"):
        assert re.search(rf"custom_call @{vendor}solver_getrf.*\(tensor<7x3x3xf32>\)", text)


@pytest.mark.parametrize("method", METHODS, ids=repr)
@pytest.mark.slow(newest=True)
def test_the_continuous_adjoint(method):
    program = of_solve(method, adjoint=jc.InterpolatingAdjoint())
    check_solve(Program(jax.grad(program.loss), program.inputs))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "fixed_steps"), [(jc.Rosenbrock23(), None), (jc.Tsit5(), 2)], ids=repr
)
def test_hessians(method, fixed_steps):
    program = of_solve(method, fixed_steps=fixed_steps)
    check_solve(Program(jax.hessian(program.loss), program.inputs))


@pytest.mark.slow
def test_events_jumps_dense_output_and_switches():
    def end(weight):
        events = [
            jc.Event(lambda t, y, _: y[0] - 0.5, lambda t, y, _: weight @ y),
            jc.Jumps([0.5], lambda t, y, _, i: 2 * y),
        ]

        def f(t, y, _):
            return jnp.where(y > 0.7, -1, -2) * (weight @ y)

        sol = jc.solve(f, MATRIX[0], (0, 1), events=events, dense=True, method=STIFF[0])
        return sol.evaluate(0.7)

    check_solve(Program(end, MATRIX).with_derivatives())


@pytest.mark.slow
def test_products_in_rules_that_are_traced_later():
    @jax.custom_jvp
    def product(weight, y):
        return weight @ y

    product.defjvps(lambda dw, _, w, y: dw @ y, lambda dy, _, w, y: w @ dy)
    jitted = jax.jit(product)
    jitted.trace(MATRIX, MATRIX[0])  # A trace at the default precision must not be reused.

    def end(weight):
        return jc.solve(lambda t, y, _: jitted(weight, y), MATRIX[0], (0, 1), method=STIFF[0]).ys

    check_solve(Program(end, MATRIX).with_derivatives())


class TestTheDetectors:
    def test_a_host_callback(self):
        program = Program(lambda x: jax.pure_callback(np.sin, jax.typeof(x), x), MATRIX)
        with pytest.raises((NotImplementedError, ValueError), match="(?i)callback|platform"):
            exported(program)
        (call,) = cpu_only(jax.jit(program.function).lower(MATRIX).as_text())
        assert "callback" in call

    def test_lapack(self):
        assert "lapack_sgetrf_ffi" in cpu_only(exported(Program(jnp.linalg.inv, MATRIX), ["cpu"]))

    def test_a_cpu_attribute(self):
        def marked(x):
            with set_xla_metadata(xla_cpu_small_call="true"):
                return jnp.sin(x)

        assert cpu_only(exported(Program(marked, MATRIX))) == {"xla_cpu_small_call"}

    @pytest.mark.parametrize("precision", [None, "high", ("highest", "default")])
    def test_a_rounded_product(self, precision):
        def products(x):
            return jnp.dot(jnp.dot(x, x, precision="highest"), x, precision=precision)

        assert len(rounded_products(exported(Program(products, MATRIX)))) == 1
