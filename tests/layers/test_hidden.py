"""Which part of a nested state is `h`."""

import jax
import jax.numpy as jnp
import pytest
from numpy.testing import assert_allclose

import jaxcells as jc
from jaxcells.layers.hidden import hidden_of, with_hidden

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
        hidden_of(CHAIN, {"c": jnp.zeros(2), "layer_0": None})


def test_the_last_cell_of_a_named_chain_is_the_last_that_was_given():
    inner = jc.Chain(h=jc.GRUCell(3, 4), a=jc.GRUCell(4, 5), z=jnp.tanh)
    cell = jc.Residual(jc.Chain(z=jc.GRUCell(2, 3), h=inner, a=jnp.tanh))
    state = {"a": None, "h": {"a": jnp.zeros(5), "h": jnp.zeros(4), "z": None}, "z": jnp.zeros(3)}
    assert hidden_of(cell, state) is state["h"]["a"]
    h = jnp.ones(5)
    assert with_hidden(cell, state, h)["h"]["a"] is h
    with pytest.raises(TypeError, match="names in a Chain, Holder must hold that in a field"):
        hidden_of(Holder(), {"a": h, "z": h})
