"""A derivative's error falls with the tolerance as the solution's does.

That holds for any order, mode and save, whatever else is differentiated at the same time. So all
inputs are differentiated together, and each entry is judged against its own size.
"""

import functools

import jax
import numpy as np
import pytest

import jaxcells as jc
from jaxcells.testing.trial import quick_jit
from tests.ode import generated

pytestmark = [pytest.mark.usefixtures("x64"), pytest.mark.slow]

RTOLS = 1e-4, 1e-7
ATOL_SHARE = 1e-3  # atol / rtol in natural units, as for the defaults
# The errors of the steps add up, so the manual says to ask for two more digits than are needed.
TOLERANCES = 100
SEEDS = range(2)

MODES = {  # the order, and the transformation
    "value": (0, lambda f: f),
    "forward": (1, jax.jacfwd),
    "reverse": (1, jax.jacrev),
    "adjoint": (1, jax.jacrev),
    "hessian": (2, jax.hessian),
    "forward twice": (2, lambda f: jax.jacfwd(jax.jacfwd(f))),
}
USUAL = ["value", "forward", "reverse", "hessian"]
CALM = ["moving", "moving scaled", "rest", "rest scaled", "rest large", "rest quadratic"]
STIFF = ["stiff", "stiff scaled", "stiff rest"]
PLAN = [
    ("FORCED", "Rodas5P", USUAL, CALM + STIFF),
    ("FORCED", "Tsit5", ["value", "reverse", "forward twice"], CALM),
    ("LOGISTIC", "Rodas4", ["value", "forward", "forward twice"], ["moving", "rest", *STIFF]),
    ("DAE", "Rodas5P", USUAL, ["moving", "moving scaled", "rest", "rest scaled"]),
    ("PULSE", "Tsit5", ["value", "adjoint"], ["moving", "moving scaled"]),
    ("OSCILLATOR", "Rodas5P", USUAL, ["mild", "sharp"]),
]


@functools.cache
def program(name, method, mode):
    """The solve in the draw's units, differentiated in the inputs as the solver sees them."""
    family = getattr(generated, name)
    options = {"method": getattr(jc, method)(), "mass_matrix": family.mass, "max_steps": 20_000}
    if mode == "adjoint":
        options["adjoint"] = jc.InterpolatingAdjoint()

    def run(draw, rtol):
        units = draw.state_units

        def f(t, y, inputs):
            return units * family.f(t, y / units, inputs / draw.input_units, draw.c)

        def ys(inputs):
            y0 = units * family.start(inputs / draw.input_units, draw.c)
            atol = ATOL_SHARE * rtol * units
            return jc.solve(f, y0, draw.ts, inputs, rtol=rtol, atol=atol, **options).ys

        return MODES[mode][1](ys)(draw.x * draw.input_units)

    return quick_jit(run)


@functools.cache
def problem(name, regime, seed):
    family = getattr(generated, name)
    draw = generated.draw(family, regime, seed)
    return draw, jax.device_get(family.reference(draw.ts, draw.x, draw.c))


def worst_error(name, method, mode, regime, seed, rtol):
    """The largest error in units of the tolerance, and its index: save, state, inputs."""
    draw, references = problem(name, regime, seed)
    order = MODES[mode][0]
    units = functools.reduce(np.multiply.outer, [1 / draw.input_units] * order, draw.state_units)
    got, expected = np.asarray(program(name, method, mode)(draw, rtol)) / units, references[order]
    # An entry that vanishes has no size of its own: it is a sum of terms of order 1 that cancel.
    # Nor is a small entry asked to be within less than one tolerance of such a term.
    sizes = abs(expected).max(0)
    sizes = np.where(sizes < 1e-12, 1, np.maximum(sizes, 1 / TOLERANCES))
    # An input that is 0 shows no unit, so atol applies to a change of 1 in it.
    unit = np.where(draw.x == 0, np.maximum(draw.input_units, 1), 1)
    sizes = np.maximum(sizes, functools.reduce(np.multiply.outer, [unit] * order, ATOL_SHARE))
    errors = abs(got - expected) / (rtol * sizes)
    return errors.max(), list(map(int, np.unravel_index(errors.argmax(), errors.shape)))


@pytest.mark.parametrize(
    ("name", "method", "mode", "regime"),
    [
        (name, method, mode, regime)
        for name, method, modes, regimes in PLAN
        for mode in modes
        for regime in regimes
    ],
)
def test_every_entry_is_within_the_tolerance(name, method, mode, regime):
    errors = {
        (seed, rtol): worst_error(name, method, mode, regime, seed, rtol)
        for seed in SEEDS
        for rtol in RTOLS
    }
    wrong = [
        f"seed {seed}, rtol {rtol:g}: {error:.2g} tolerances at {index}"
        for (seed, rtol), (error, index) in errors.items()
        if not error <= TOLERANCES
    ]
    assert not wrong, "; ".join(wrong)
