"""The timed cells that need no solver."""

import functools

import numpy as np
from scipy.special import expit

import jaxcells as jc
from tests.conformance.case import Case

MEAN = np.array([0.5, -2.0])


def grud(p, state, x, *, dt):
    h, deviation, age = state
    m, last, delta = np.isfinite(x), deviation + MEAN, age + dt
    gamma_x = np.exp(-np.maximum(0, p["weight_dx"] * delta + p.get("bias_dx", 0)))
    h = h * np.exp(-np.maximum(0, p["weight_dh"] @ delta + p.get("bias_dh", 0)))
    filled = np.where(m, x, gamma_x * last + (1 - gamma_x) * MEAN)
    drive = p["weight_ih"] @ filled + p["weight_mh"] @ m + p.get("bias_ih", 0) + p.get("bias_hh", 0)
    drive, u = drive.reshape(3, -1), np.split(p["weight_hh"], 3)
    r, z = expit(drive[0] + u[0] @ h), expit(drive[1] + u[1] @ h)
    h = h + z * (np.tanh(drive[2] + u[2] @ (r * h)) - h)
    return h, (h, np.where(m, x, last) - MEAN, ~m * delta)


def cfc(p, h, x, *, dt, mode="default", layers=1):
    u = np.hstack([p["weight_ih"], p["weight_hh"]]) @ np.hstack([x, h]) + p.get("bias_ih", 0)
    for k in range(1, layers + 1):
        u = p[f"weight_{k}"] @ (1.7159 * np.tanh(0.666 * u)) + p.get(f"bias_{k}", 0)
    if mode == "pure":
        h = p["level"] - p["level"] * np.exp(-dt * (np.abs(p["rate"]) + np.abs(u))) * u
    else:
        f, g, a, b = u.reshape(4, -1)
        h = np.tanh(f) + expit(a * dt + b) * (np.tanh(g) - (mode == "default") * np.tanh(f))
    return h, h


CASES = [
    Case(jc.GRUDCell(2, 3, mean=MEAN), grud),
    Case(jc.CfCCell(2, 3, backbone_units=5), cfc),
    Case(
        jc.CfCCell(2, 3, mode="no_gate", backbone_layers=0, use_bias=False, train_state=True),
        functools.partial(cfc, mode="no_gate", layers=0),
    ),
    Case(
        jc.CfCCell(2, 3, mode="pure", backbone_layers=2, backbone_units=4),
        functools.partial(cfc, mode="pure", layers=2),
    ),
]
