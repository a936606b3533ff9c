"""minGRU and minLSTM."""

from functools import partial

import numpy as np
from scipy.special import expit

import jaxcells as jc
from tests.conformance.case import Case


def plain(n):
    return n


def positive(n):
    return np.maximum(n, 0) + expit(np.minimum(n, 0))


def min_gru(g, params, h, x):
    z, n = np.split(params["weight_ih"] @ x + params.get("bias_ih", 0), 2)
    h = h + expit(z) * (g(n) - h)
    return h, h


def min_lstm(g, params, h, x):
    i, f, n = np.split(params["weight_ih"] @ x + params.get("bias_ih", 0), 3)
    h = (expit(f) * h + expit(i) * g(n)) / (expit(f) + expit(i))
    return h, h


CASES = [
    Case(jc.MinGRUCell(2, 3), partial(min_gru, plain)),
    Case(jc.MinGRUCell(2, 3, positive=True), partial(min_gru, positive)),
    Case(jc.MinLSTMCell(2, 3), partial(min_lstm, plain)),
    Case(jc.MinLSTMCell(2, 3, positive=True), partial(min_lstm, positive)),
]
