"""The MGU and the IndRNN."""

import jax.numpy as jnp
import numpy as np

import jaxcells as jc
from tests.conformance.case import Case


def mgu(p, h, x):
    a_f, a_n = np.split(p["weight_ih"] @ x + p["bias_ih"] + p["bias_hh"], 2)
    u_f, u_n = np.split(p["weight_hh"], 2)
    f = 1 / (1 + np.exp(-a_f - u_f @ h))
    h = h + f * (np.tanh(a_n + u_n @ (f * h)) - h)
    return h, h


def indrnn(activation):
    def equations(p, h, x):
        bias = p.get("bias_ih", 0) + p.get("bias_hh", 0)
        h = activation(p["weight_ih"] @ x + np.diag(p["weight_hh"]) @ h + bias)
        return h, h

    return equations


CASES = [
    Case(jc.MGUCell(2, 3), mgu),
    Case(jc.IndRNNCell(2, 4), indrnn(lambda a: np.maximum(a, 0))),
    Case(jc.IndRNNCell(2, 3, activation=jnp.tanh, use_bias=False), indrnn(np.tanh)),
]
