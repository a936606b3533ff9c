"""The options of the classic cells, and the variants that PyTorch lacks."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.nn import initializers

import jaxcells as jc
from tests.core.helpers import assert_close, normal, random_params


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def test_gru_that_resets_before_the_product():
    cell = jc.GRUCell(2, 3, reset_after=False)
    p, h, x = random_params(cell), normal(3, seed=1), normal(2)
    a_r, a_z, a_n = np.split(p["weight_ih"] @ x + p["bias_ih"] + p["bias_hh"], 3)
    u_r, u_z, u_n = np.split(p["weight_hh"], 3)
    r, z = sigmoid(a_r + u_r @ h), sigmoid(a_z + u_z @ h)
    expected = z * h + (1 - z) * np.tanh(a_n + u_n @ (r * h))
    assert_close(cell(p, h, x), (expected, expected))


def test_lstm_with_peepholes():
    cell = jc.LSTMCell(2, 3, peephole=True)
    p, (h, c), x = random_params(cell), normal(2, 3, seed=1), normal(2)
    i, f, g, o = np.split(p["weight_ih"] @ x + p["bias_ih"] + p["weight_hh"] @ h + p["bias_hh"], 4)
    p_i, p_f, p_o = np.split(p["weight_ph"], 3)
    memory = sigmoid(f + p_f * c) * c + sigmoid(i + p_i * c) * np.tanh(g)
    y = sigmoid(o + p_o * memory) * np.tanh(memory)
    assert_close(cell(p, jc.LSTMState(h, c), x), (y, jc.LSTMState(y, memory)))


@pytest.mark.slow
def test_default_params_are_independent_and_fill_their_range():
    params, state = jax.device_get(jc.setup(jax.random.key(0), jc.LSTMCell(16, 16)))
    assert_close(state, jc.LSTMState(np.zeros(16), np.zeros(16)))
    for leaf in params.values():
        assert -0.25 <= leaf.min() < -0.2 < 0.2 < leaf.max() <= 0.25
    firsts = [block.flat[0] for leaf in params.values() for block in np.split(leaf, 4)]
    assert len(set(firsts)) == 16


@pytest.mark.slow
def test_initialisers_apply_gate_by_gate_and_bfloat16_stays():
    cell = jc.GRUCell(
        64,
        4,
        init_weight=initializers.lecun_uniform(),
        init_recurrent_weight=initializers.orthogonal(),
        init_bias=[initializers.zeros, initializers.ones, initializers.constant(2)],
    )
    params, state = jc.setup(jax.random.key(0), cell, jnp.bfloat16)
    results = cell(params, state, np.ones(64, jnp.bfloat16))
    assert {leaf.dtype.name for leaf in jax.tree.leaves((params, state, results))} == {"bfloat16"}
    params = {name: np.asarray(leaf).astype(float) for name, leaf in params.items()}
    assert params["weight_ih"].std() == pytest.approx(1 / 8, rel=0.1)
    for block in np.split(params["weight_hh"], 3):
        assert_close(block @ block.T, np.eye(4), 2**-7)
    assert_close(params["bias_ih"], np.repeat([0, 1, 2], 4))


def test_a_trained_state_lives_in_the_params_and_has_a_gradient():
    cell, untrained = jc.LSTMCell(2, 3, train_state=True), jc.LSTMCell(2, 3)
    assert jax.eval_shape(lambda: jc.setup(jax.random.key(0), cell))[1] is None
    params, x = random_params(cell), normal(4, 2)
    rest = dict(params)
    start = jc.LSTMState(rest.pop("hidden_state"), rest.pop("memory"))
    gradient = jax.jit(jax.grad(lambda p: cell(p, None, x)[0].sum()))(params)
    expected = jax.jit(jax.grad(lambda s: untrained(rest, s, x)[0].sum()))(start)
    assert_close(jc.LSTMState(gradient["hidden_state"], gradient["memory"]), expected)
    assert_close(cell.init_state(params, x).c, np.tile(start.c, (4, 1)))


def test_forward_mode_gives_the_jacobian_of_an_rnn():
    cell = jc.RNNCell(2, 3)
    p, h, x = random_params(cell), normal(3, seed=1), normal(2)
    y = np.tanh(p["weight_ih"] @ x + p["bias_ih"] + p["weight_hh"] @ h + p["bias_hh"])
    jacobian = jax.jit(jax.jacfwd(lambda h: cell(p, h, x)[1]))(h)
    assert_close(jacobian, (1 - y**2)[:, None] * p["weight_hh"])


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: jc.RNNCell(0, 3), ValueError, "RNNCell: input_size .* got 0"),
        (lambda: jc.GRUCell(2, 3.0), TypeError, "GRUCell: hidden_size .* got 3.0"),
        (lambda: jc.RNNCell(2, 3, jnp.tanh), TypeError, "positional"),
        (lambda: jc.RNNCell(2, 3, activation="relu"), TypeError, "must be a function, got 'relu'"),
        (lambda: jc.LSTMCell(2, 3, peephole="no"), TypeError, "peephole must be True or False"),
        (lambda: jc.LSTMCell(2, 3, proj_size=0), ValueError, "proj_size .* got 0"),
        (lambda: jc.GRUCell(2, 3, init_bias=(None,) * 4), ValueError, "3 initialisers.*got 4"),
        (lambda: jc.GRUCell(2, 3, init_bias=0.0), TypeError, "init_bias must be a function"),
    ],
)
def test_bad_options(make, error, message):
    with pytest.raises(error, match=message):
        make()
