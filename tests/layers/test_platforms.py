"""The scan that a GPU gets, run on the CPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxcells as jc

RNG = np.random.default_rng(0)
XS, MASK, RESETS = RNG.normal(size=(2, 5, 2)), RNG.random((2, 5)) < 0.8, RNG.random((2, 5)) < 0.3


@pytest.mark.slow
@pytest.mark.parametrize(
    "cell", [jc.LSTMCell(2, 3, proj_size=2, train_state=True), jc.GRUCell(2, 3)], ids=repr
)
def test_hoisting_the_input_product_changes_nothing(cell, request, x64):
    params, _ = jc.setup(jax.random.key(0), cell)  # float32, beside a float64 input

    def results():
        def loss(params, xs):
            ys, _ = jc.Recurrence(cell)(params, None, xs, mask=MASK, resets=RESETS)
            return (ys**2).sum(), ys

        return jax.jit(jax.grad(loss, (0, 1), has_aux=True))(params, XS)

    expected = results()
    request.getfixturevalue("as_on_a_gpu")
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-6, strict=True), results(), expected)


@pytest.mark.parametrize(("platform", "hoisted"), [("cpu", False), ("cuda", True), ("rocm", True)])
def test_only_a_gpu_gets_the_product_of_the_whole_sequence(platform, hoisted):
    rnn = jc.Recurrence(jc.LSTMCell(2, 3))
    args = *jc.setup(jax.random.key(0), rnn), jnp.zeros((7, 5, 2))
    text = jax.export.export(jax.jit(rnn), platforms=[platform])(*args).mlir_module()
    assert ("tensor<5x7x12xf32>" in text) == hoisted
