"""The affine layer."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcells as jc
from tests.core.helpers import assert_close, normal, random_params


@pytest.mark.parametrize("batch", [(), (4, 3)])
def test_values(batch):
    dense = jc.Dense(2, 3, activation=jnp.tanh)
    params, x = random_params(dense), normal(*batch, 2)
    assert_close(dense(params, None, x), (np.tanh(x @ params["weight"].T + params["bias"]), None))


def test_setup_without_a_bias():
    dense = jc.Dense(2, 3, use_bias=False, init_weight=jax.nn.initializers.ones)
    params, state = jc.setup(jax.random.key(0), dense)
    assert_close((params, state), ({"weight": np.ones((3, 2))}, None))
    assert_close(dense(params, state, np.array([1, 2]))[0], np.full(3, 3))


def test_bad_input():
    dense = jc.Dense(2, 3)
    params = random_params(dense)
    with pytest.raises(ValueError, match=r"Dense: expected x of shape \(\*batch, 2\), got \(3,\)"):
        dense(params, None, normal(3))
    with pytest.raises(TypeError, match="Dense has no state"):
        dense(params, normal(3), normal(2))
    with pytest.raises(ValueError, match=r"'weight'\] of shape \(3, 2\), got \(2, 3\)"):
        dense({**params, "weight": params["weight"].T}, None, normal(2))
    with pytest.raises(ValueError, match="Dense: output_size must be a positive integer, got -1"):
        jc.Dense(2, -1)
