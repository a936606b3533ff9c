import jax.numpy as jnp
import numpy as np
from scipy.integrate import solve_ivp
from scipy.interpolate import CubicHermiteSpline

import jaxcells as jc
from tests.conformance.case import Case


def cde(params, state, x, *, dt):
    (h, last, slope, known), layer, dt = state, params["layer"], float(dt)
    if known == 0:
        h = params["initial"]["weight"] @ x + params["initial"]["bias"]
        return h, (h, x, slope, known + 1)
    secant = (x - last) / dt
    path = CubicHermiteSpline([0, dt], [last, x], [slope if known == 2 else secant, secant])

    def f(t, h):
        return np.tanh(layer["weight"] @ h + layer["bias"]).reshape(3, 2) @ path(t, 1)

    h = solve_ivp(f, (0, dt), h, "DOP853", rtol=1e-12, atol=1e-12).y[:, -1]
    return h, (h, x, secant, 0 * known + 2)


CASES = [
    Case(
        jc.CDECell(2, 3, jc.Dense(3, 6, activation=jnp.tanh), method=jc.Tsit5(), fixed_steps=64),
        cde,
        1e-7,
    )
]
