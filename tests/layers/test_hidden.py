"""Which part of a nested state is `h`."""

import jax
import jax.numpy as jnp
import pytest
from numpy.testing import assert_allclose

import jaxcells as jc
from jaxcells.layers.hidden import hidden_of

# Eleven layers, so that the last cell's key does not sort last as a string.
CHAIN = jc.Chain(*[jnp.tanh] * 8, jc.GRUCell(2, 4), jnp.tanh, jc.LSTMCell(4, 3), jnp.tanh)


class Holder(jc.Cell):
    input_size = 2

    def init(self, key, dtype=jnp.float32):
        return CHAIN.init(key, dtype)

    def init_state(self, params):
        return CHAIN.init_state(params)

    def step(self, params, state, x):
        return CHAIN(params, state, x)


@pytest.mark.slow
@pytest.mark.parametrize("cell", [CHAIN, Holder()], ids=["a chain", "a cell that holds one"])
def test_the_h_of_the_last_cell_flows(cell):
    ode_rnn = jc.ODERNNCell(cell, jnp.ones_like, method=jc.Tsit5(), fixed_steps=1)
    params, state = jc.setup(jax.random.key(0), ode_rnn)
    flowed = state | {"layer_10": state["layer_10"]._replace(h=jnp.full(3, 0.5))}
    got = ode_rnn(params, state, jnp.ones(2), dt=0.5)
    expected = cell(params["cell"], flowed, jnp.ones(2))
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-6), got, expected)


def test_a_state_without_h_is_refused():
    with pytest.raises(TypeError, match=r"has a field h, got the keys \['c', 'layer_0'\]"):
        hidden_of({"c": jnp.zeros(2), "layer_0": None})
