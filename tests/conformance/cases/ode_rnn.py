import jax.numpy as jnp
import numpy as np
from scipy.integrate import solve_ivp

import jaxcells as jc
from tests.conformance.case import Case


def flowed(drift, h, dt):
    def f(t, h):
        return np.tanh(drift["weight"] @ h + drift["bias"])

    return solve_ivp(f, (0, float(dt)), h, "DOP853", rtol=1e-12, atol=1e-12).y[:, -1]


def ode_rnn(params, h, x, *, dt):
    cell, h = params["cell"], flowed(params["drift"], h, dt)
    h = np.tanh(cell["weight_ih"] @ x + cell["bias_ih"] + cell["weight_hh"] @ h + cell["bias_hh"])
    return h, h


CASES = [
    Case(
        jc.ODERNNCell(
            jc.RNNCell(2, 3), jc.Dense(3, 3, activation=jnp.tanh), method=jc.Tsit5(), fixed_steps=32
        ),
        ode_rnn,
        1e-7,
    )
]
