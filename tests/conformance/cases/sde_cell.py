"""`SDECell`, against its steps in NumPy. The suite gives no key, so the noise is off."""

import jax.numpy as jnp

import jaxcells as jc
from tests.conformance.case import Case
from tests.conformance.cases.fields import gru_ode


def two_euler_steps(p, h, x, *, dt):
    for _ in range(2):
        h = h + dt / 2 * gru_ode(p["field"], h, x)
    return h, h


CELL = jc.SDECell(jc.GRUODE(2, 3), jnp.sin, calculus="stratonovich", steps=2, method=jc.Euler())
CASES = [Case(CELL, two_euler_steps)]
