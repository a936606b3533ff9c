"""`ODECell`, against SciPy."""

import numpy as np
from scipy.integrate import solve_ivp

import jaxcells as jc
from tests.conformance.case import Case
from tests.conformance.cases.classic import rnn

TAU = np.array([0.1, 0.5, 2.0])


def relaxed_rnn(p, h, x, *, dt):
    def slope(t, h):
        return (rnn(p["cell"], h, x)[1] - h) / TAU

    h = solve_ivp(slope, (0, dt), h, "DOP853", rtol=1e-12, atol=1e-12).y[:, -1]
    return h, h


FIELD = jc.Relaxation(jc.RNNCell(2, 3), tau=TAU)
CASES = [Case(jc.ODECell(FIELD, rtol=1e-9, atol=1e-9), relaxed_rnn, 1e-7)]
