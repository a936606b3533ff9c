"""sLSTM and mLSTM. The memories are updated at their true scale, then divided by exp(m′)."""

import numpy as np
from scipy.linalg import block_diag
from scipy.special import expit

import jaxcells as jc
from tests.conformance.case import Case


def slstm(params, state, x):
    heads = len(state.h) // params["weight_hh"].shape[1]
    u = np.vstack([block_diag(*np.split(gate, heads)) for gate in np.split(params["weight_hh"], 4)])
    bias = params.get("bias_ih", 0) + params.get("bias_hh", 0)
    i, f, z, o = np.split(params["weight_ih"] @ x + u @ state.h + bias, 4)
    keep, write = (state.n != 0) * expit(f) * np.exp(state.m), np.exp(i)
    c, n = keep * state.c + write * np.tanh(z), keep * state.n + write
    h, scale = expit(o) * c / n, np.maximum(keep, write)
    return h, type(state)(h, c / scale, n / scale, np.log(scale))


def mlstm(params, state, x):
    heads, size = state.n.shape
    drive = params["weight_ih"] @ x + params.get("bias_ih", 0)
    gates = np.split(drive[: -2 * heads], 4) + np.split(drive[-2 * heads :], 2)

    def head(index):
        q, k, v, o, (i,), (f,) = (np.split(gate, heads)[index] for gate in gates)
        keep, write, k = expit(f) * np.exp(state.m[index]), np.exp(i), k / np.sqrt(size)
        c, n = keep * state.c[index] + write * np.outer(k, v), keep * state.n[index] + write * k
        scale = max(keep, write)
        y = expit(o) * (q @ c) / (max(abs(n @ q), 1) + 1e-6 * scale)
        return y, c / scale, n / scale, np.log(scale)

    y, *parts = map(np.array, zip(*map(head, range(heads)), strict=True))
    return y.ravel(), type(state)(*parts)


CASES = [
    Case(jc.SLSTMCell(2, 3), slstm),
    Case(jc.SLSTMCell(2, 4, num_heads=2), slstm),
    Case(jc.MLSTMCell(2, 3), mlstm),
    Case(jc.MLSTMCell(2, 4, num_heads=2), mlstm),
]
