"""`SDECell`, against its steps in NumPy."""

import functools

import jax
import numpy as np

import jaxcells as jc
from tests.conformance.case import Case
from tests.conformance.cases.fields import gru_ode

STEPS = 3


class WithOneKey(jc.SDECell):
    """The suite gives no key. With this one every sample and step has the same normal numbers."""

    def step(self, params, state, x, *, dt=1.0):
        return super().step(params, state, x, dt=dt, key=jax.random.key(5))


@functools.cache
def normals():
    options = {"key": jax.random.fold_in(jax.random.key(5), 2), "steps": 1, "calculus": "ito"}
    sol = jc.solve_sde(*2 * [lambda t, y, _: y], np.zeros(3), np.arange(STEPS + 1), **options)
    return np.diff(sol.brownian, axis=0)


def ito_heun(p, h, x, *, dt):
    weight, bias, size = p["diffusion"]["weight"], p["diffusion"]["bias"], dt / STEPS

    def change(h, dw):
        g = np.tanh(weight @ h + bias)
        return size * (gru_ode(p["field"], h, x) - g * (1 - g**2) * np.diag(weight) / 2) + g * dw

    for dw in np.sqrt(size) * normals():
        h = h + (change(h, dw) + change(h + change(h, dw), dw)) / 2
    return h, h


DIFFUSION = jc.Dense(3, 3, activation=jax.numpy.tanh)
CASES = [Case(WithOneKey(jc.GRUODE(2, 3), DIFFUSION, calculus="ito", steps=STEPS), ito_heun)]
