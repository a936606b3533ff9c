"""The convolutional LSTM and GRU."""

import functools

import jax
import numpy as np
from scipy.special import expit

import jaxcells as jc
from tests.conformance.case import Case


def convolved(p, suffix, x, strides=1, padding="same"):
    """One place and one tap at a time. What lies outside `x` counts as zero."""
    weight, sizes = p[f"weight_{suffix}"], np.array(x.shape[:-1])
    kernel = np.array(weight.shape[2:])
    grid = -(-(sizes if padding == "same" else sizes - kernel + 1) // strides)
    before = np.maximum((grid - 1) * strides + kernel - sizes, 0) // 2
    y = np.zeros((*grid, len(weight)), np.result_type(x, weight))
    for place in np.ndindex(*grid):
        for tap in np.ndindex(*kernel):
            at = np.multiply(place, strides) + tap - before
            if ((at >= 0) & (at < sizes)).all():
                y[place] += weight[(..., *tap)] @ x[tuple(at)]
    return y + p.get(f"bias_{suffix}", 0)


def lstm(p, state, x, activation=np.tanh, gate=expit, **window):
    i, f, g, o = np.split(convolved(p, "ih", x, **window) + convolved(p, "hh", state.h), 4, -1)
    c = gate(f) * state.c + gate(i) * activation(g)
    h = gate(o) * activation(c)
    return h, jc.LSTMState(h, c)


def gru(p, h, x, reset_after=True, activation=np.tanh, gate=expit, **window):
    r_x, z_x, n_x = np.split(convolved(p, "ih", x, **window), 3, -1)
    r_h, z_h, n_h = np.split(convolved(p, "hh", h), 3, -1)
    r, z = gate(r_x + r_h), gate(z_x + z_h)
    recurrent = r * n_h if reset_after else np.split(convolved(p, "hh", r * h), 3, -1)[2]
    h = z * h + (1 - z) * activation(n_x + recurrent)
    return h, h


BEFORE = {"reset_after": False, "padding": "valid", "strides": 2}

CASES = [
    Case(jc.ConvLSTMCell((3, 2, 1), 2, (2, 3), train_state=True), lstm),
    Case(
        jc.ConvGRUCell((5, 2), 2, 3, activation=jax.nn.soft_sign, **BEFORE),
        functools.partial(gru, activation=lambda a: a / (1 + abs(a)), **BEFORE),
    ),
]
