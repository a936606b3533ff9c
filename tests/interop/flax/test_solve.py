"""Flax modules as the `f` of `solve`, against the matrix exponential."""

import jax
import numpy as np
import pytest
from flax import linen, nnx

import jaxcells as jc

expm = pytest.importorskip("scipy.linalg").expm

Y0 = np.array([1.0, -0.5], np.float32)
PARAMS = {
    "kernel": np.array([[-0.7, 0.9], [-0.4, -0.2]], np.float32),
    "bias": np.array([0.3, -0.6], np.float32),
}


def exact(weights):
    """The loss for y' = y @ kernel + bias, where `weights` is the kernel above the bias."""
    y = np.append(Y0.astype(float), 1) @ expm(np.pad(weights, ((0, 0), (0, 1))))
    return np.sum(y[:2] ** 2)


def loss_of(f, args=None, **options):
    return (jc.solve(f, Y0, [0.0, 1.0], args, rtol=1e-5, **options).ys[-1] ** 2).sum()


def assert_exact(loss, gradient):
    weights = np.vstack([PARAMS["kernel"], PARAMS["bias"]]).astype(np.float64)
    steps = 1e-6 * np.eye(6).reshape(6, 3, 2)
    differences = [(exact(weights + step) - exact(weights - step)) / 2e-6 for step in steps]
    np.testing.assert_allclose(loss, exact(weights), rtol=1e-4)
    found = np.vstack([gradient["kernel"], gradient["bias"]]).ravel()
    np.testing.assert_allclose(found, differences, atol=1e-4)


@pytest.mark.slow
def test_a_linen_module():
    def loss(params):
        return loss_of(lambda t, y, p: linen.Dense(2).apply({"params": p}, y), params)

    assert_exact(*jax.jit(jax.value_and_grad(loss))(PARAMS))


@pytest.mark.slow
@pytest.mark.parametrize(
    "loss",
    [
        lambda model: loss_of(lambda t, y, _: model(y), method=jc.Tsit5()),
        lambda model: loss_of(lambda t, y, m: m(y), model),
    ],
    ids=["closed over", "as args"],
)
def test_an_nnx_module(loss):
    inits = {f"{name}_init": lambda *_, value=value: value for name, value in PARAMS.items()}
    model = nnx.Linear(2, 2, rngs=nnx.Rngs(0), **inits)
    value, gradient = nnx.jit(nnx.value_and_grad(loss))(model)
    assert_exact(value, nnx.to_pure_dict(gradient))
