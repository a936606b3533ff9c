"""The cells that are one step of an ODE: AntisymmetricRNN, coRNN and LEM."""

import numpy as np

import jaxcells as jc
from tests.conformance.case import Case


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def coupling(p):
    return p["weight_hh"] - p["weight_hh"].T - 0.2 * np.eye(3)


def antisymmetric(p, h, x):
    h = h + 0.3 * np.tanh(coupling(p) @ h + p["weight_ih"] @ x + p["bias_ih"] + p["bias_hh"])
    return h, h


def gated_antisymmetric(p, h, x):
    z, n = (p["weight_ih"] @ x + p["bias_ih"]).reshape(2, 3) + coupling(p) @ h
    h = h + 0.3 * sigmoid(z) * np.tanh(n + p["bias_hh"])
    return h, h


def cornn(p, state, x):
    weight = np.hstack([p["weight_ih"], p["weight_hh"], p["weight_ch"]])
    bias = p["bias_ih"] + p["bias_hh"] + p["bias_ch"]
    force = np.tanh(weight @ np.concatenate([x, state.h, state.z]) + bias)
    z = (1 - 0.3 * 0.7) * state.z + 0.3 * (force - 1.5 * state.h)
    h = state.h + 0.3 * z
    return h, type(state)(h=h, z=z)


def lem(p, state, x):
    from_x = (p["weight_ih"] @ x + p["bias_ih"]).reshape(4, 3)
    for_h, for_z, target = from_x[:3] + (p["weight_hh"] @ state.h + p["bias_hh"]).reshape(3, 3)
    z = state.z + 0.7 * sigmoid(for_z) * (np.tanh(target) - state.z)
    target = from_x[3] + p["weight_ch"] @ z + p["bias_ch"]
    h = state.h + 0.7 * sigmoid(for_h) * (np.tanh(target) - state.h)
    return h, type(state)(h=h, z=z)


CASES = [
    Case(jc.AntisymmetricRNNCell(2, 3, step_size=0.3, gamma=0.2), antisymmetric),
    Case(jc.AntisymmetricRNNCell(2, 3, gated=True, step_size=0.3, gamma=0.2), gated_antisymmetric),
    Case(jc.CoRNNCell(2, 3, step_size=0.3, gamma=1.5, epsilon=0.7), cornn),
    Case(jc.LEMCell(2, 3, step_size=0.7), lem),
]
