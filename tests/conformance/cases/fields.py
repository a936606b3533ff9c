"""The published fields, each in an `ODECell`, against SciPy."""

import numpy as np
from scipy.integrate import solve_ivp
from scipy.special import expit

import jaxcells as jc
from tests.conformance.case import Case
from tests.conformance.cases.classic import gru


def ctrnn(p, h, x, activation=np.tanh, tau=None):
    drive = p["weight_hh"] @ activation(h + p.get("bias", 0)) + p["weight_ih"] @ x
    return (drive - h) / (np.exp(p["log_tau"]) if tau is None else tau)


def gru_ode(p, h, x):
    return gru(p, h, x, reset_after=False)[1] - h


def ltc(p, h, x):
    log_w, slope, midpoint, reversal = (
        np.hstack([p[f"{name}_ih"], p[f"{name}_hh"]])
        for name in ("log_weight", "slope", "midpoint", "reversal")
    )
    s, leak = np.exp(log_w) * expit(slope * (np.hstack([x, h]) - midpoint)), np.exp(p["log_leak"])
    inflow = leak * p.get("bias", 0) + (s * reversal).sum(1)
    return (inflow - (leak + s.sum(1)) * h) / np.exp(p["log_capacitance"])


def case(field, slope):
    def equations(p, h, x, *, dt):
        h = solve_ivp(lambda t, h: slope(p, h, x), (0, dt), h, "DOP853", rtol=1e-12, atol=1e-12)
        return h.y[:, -1], h.y[:, -1]

    return Case(jc.ODECell(field, method=jc.Tsit5(), rtol=1e-10, atol=1e-10), equations, 1e-7)


CASES = [
    case(jc.CTRNN(2, 3, tau=(0.3, 1.0, 2.0)), ctrnn),
    case(jc.GRUODE(2, 3), gru_ode),
    case(jc.LTC(2, 3), ltc),
]
