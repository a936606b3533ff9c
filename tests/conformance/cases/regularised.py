"""Cells with layer normalisation, recurrent dropout and zoneout. `gain` is the dropout's."""

import jax
import numpy as np
from scipy.special import expit

import jaxcells as jc
from tests.conformance.case import Case


def normalised(a, scale):
    return scale * (a - a.mean()) / np.sqrt(a.var() + 1e-5)


def drives(p, h, x, gates):
    from_x = normalised(p["weight_ih"] @ x + p["bias_ih"], p["scale_ih"])
    from_h = normalised(p["weight_hh"] @ h + p["bias_hh"], p["scale_hh"])
    return from_x.reshape(gates, -1), from_h.reshape(gates, -1)


def lstm(p, state, x, gain=1):
    h, c = state
    i, f, g, o = sum(drives(p, gain * h, x, 4))
    peep = p.get("weight_ph", np.zeros(3)).reshape(3, -1)
    c = expit(f + peep[1] * c) * c + expit(i + peep[0] * c) * np.tanh(g)
    h = expit(o + peep[2] * c) * np.tanh(normalised(c, p["scale_c"]))
    h = p.get("weight_hr", np.eye(len(c))) @ h
    return h, jc.LSTMState(h, c)


def gru(p, h, x):
    from_x, from_h = drives(p, h, x, 3)
    r, z = expit(from_x[:2] + from_h[:2])
    h = z * h + (1 - z) * np.tanh(from_x[2] + r * from_h[2])
    return h, h


def gru_before(p, h, x, gain):
    """With `reset_after=False`, and no normalisation."""
    from_x = (p["weight_ih"] @ x + p["bias_ih"] + p["bias_hh"]).reshape(3, -1)
    weights = p["weight_hh"].reshape(3, len(h), -1)
    r, z = expit(from_x[:2] + weights[:2] @ (gain * h))
    h = z * h + (1 - z) * np.tanh(from_x[2] + weights[2] @ (r * gain * h))
    return h, h


def zoned_lstm(p, state, x):
    state = jax.tree.map(lambda old, new: 0.25 * old + 0.75 * new, state, lstm(p, state, x)[1])
    return state.h, state


CASES = [
    Case(jc.Zoneout(jc.LSTMCell(2, 3, recurrent_dropout=0.5, layer_norm=True), 0.25), zoned_lstm),
]
