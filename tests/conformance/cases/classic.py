"""The Elman RNN, the GRU, the LSTM and a chain of them."""

import functools

import jax
import numpy as np
from scipy.special import expit

import jaxcells as jc
from tests.conformance.case import Case


def drives(p, h, x):
    return p["weight_ih"] @ x + p.get("bias_ih", 0), p["weight_hh"] @ h + p.get("bias_hh", 0)


def rnn(p, h, x, activation=np.tanh):
    h = activation(sum(drives(p, h, x)))
    return h, h


def gru(p, h, x, reset_after=True, activation=np.tanh, gate=expit):
    from_x, from_h = (drive.reshape(3, -1) for drive in drives(p, h, x))
    r, z = gate(from_x[:2] + from_h[:2])
    recurrent = r * from_h[2] if reset_after else drives(p, r * h, x)[1].reshape(3, -1)[2]
    h = z * h + (1 - z) * activation(from_x[2] + recurrent)
    return h, h


def lstm(p, state, x):
    h, c = state
    i, f, g, o = sum(drives(p, h, x)).reshape(4, -1)
    peep = p.get("weight_ph", np.zeros(3)).reshape(3, -1)
    c = expit(f + peep[1] * c) * c + expit(i + peep[0] * c) * np.tanh(g)
    h = p.get("weight_hr", np.eye(len(c))) @ (expit(o + peep[2] * c) * np.tanh(c))
    return h, jc.LSTMState(h, c)


def chain(p, state, x):
    y, first = lstm(p["layer_0"], state["layer_0"], x)
    y, second = rnn(p["layer_2"], state["layer_2"], np.maximum(y, 0))
    y = p["layer_3"]["weight"] @ y + p["layer_3"]["bias"]
    return y, {"layer_0": first, "layer_1": None, "layer_2": second, "layer_3": None}


CASES = [
    Case(jc.RNNCell(2, 3), rnn),
    Case(
        jc.RNNCell(2, 3, activation=jax.nn.relu, use_bias=False),
        functools.partial(rnn, activation=lambda a: np.maximum(a, 0)),
    ),
    Case(jc.GRUCell(2, 3), gru),
    Case(jc.GRUCell(2, 3, reset_after=False), functools.partial(gru, reset_after=False)),
    Case(jc.LSTMCell(2, 3), lstm),
    Case(jc.LSTMCell(2, 3, peephole=True, train_state=True), lstm),
    Case(jc.LSTMCell(2, 4, proj_size=3), lstm),
    Case(jc.Chain(jc.LSTMCell(2, 3), jax.nn.relu, jc.RNNCell(3, 4), jc.Dense(4, 2)), chain),
]
