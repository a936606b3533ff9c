"""`LayerNorm` and `RMSNorm` against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcells as jc
from tests.core.helpers import assert_close, normal, random_params

LAYER = jc.LayerNorm(4)


@pytest.mark.parametrize(
    ("x", "tolerance"),
    [
        (normal(2, 3, 4) / 100, 2e-6),
        (normal(4) + 1j * normal(4, seed=1), 2e-6),
        (1000 * normal(3, 4, dtype=np.float16), 1e-3),  # Its squares overflow in float16.
        (normal(3, 4, dtype=jnp.bfloat16), 4e-3),
    ],
    ids=["float32", "complex64", "float16", "bfloat16"],
)
def test_values(x, tolerance):
    params, wide = random_params(LAYER, x.dtype), x.astype(complex)
    unit = (wide - wide.mean(-1, keepdims=True)) / np.sqrt(wide.var(-1, keepdims=True) + 1e-5)
    y, _ = LAYER(params, None, x)
    assert y.dtype == x.dtype
    expected = unit * params["scale"].astype(complex) + params["bias"].astype(complex)
    assert_close(np.asarray(y).astype(complex), expected, tolerance)
    y, _ = jc.RMSNorm(4)({"scale": params["scale"]}, None, x)
    assert y.dtype == x.dtype
    unit = wide / np.sqrt(np.mean(np.abs(wide) ** 2, -1, keepdims=True) + 1e-5)
    assert_close(np.asarray(y).astype(complex), unit * params["scale"].astype(complex), tolerance)


def test_setup():
    assert_close(
        jc.setup(jax.random.key(0), LAYER), ({"scale": np.ones(4), "bias": np.zeros(4)}, None)
    )


def test_bad_input():
    with pytest.raises(ValueError, match=r"LayerNorm: expected x of shape \(\*batch, 4\)"):
        LAYER(random_params(LAYER), None, normal(4, 1))
    with pytest.raises(ValueError, match="size must be a positive integer"):
        jc.LayerNorm(0)
    with pytest.raises(ValueError, match="epsilon must be a finite positive number"):
        jc.LayerNorm(4, epsilon=0)
