"""A step does not pass over a pole of f, but does cross a removable zero."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import quad
from scipy.special import exprel, wrightomega

import jaxcells as jc
from jaxcells._jax.program import Program

TSIT5 = {"method": jc.Tsit5()}


@pytest.mark.parametrize(
    ("f", "checked"),
    [
        (lambda y: 0.1 * (y + 40) / (1 - jnp.exp(-(y + 40) / 10)), False),
        (lambda y: y / jnp.expm1(y) + jnp.sin(y) / y + y / abs(y), False),
        (lambda y: jax.nn.softmax(y) + y / jnp.linalg.norm(y) + 1 / (1 + y**2), False),
        (lambda y: y / jnp.sin(y), True),
        (lambda y: y / jnp.expm1(y) ** 2, True),
        (lambda y: (y[None] / y[:, None]).sum(0), True),
        (lambda y: (1 + y) ** -2.0, True),
        (jnp.tan, True),
    ],
)
def test_only_a_denominator_that_may_be_a_pole_costs_anything(f, checked):
    program = Program(lambda _, t, y: f(y), [], (jnp.zeros(()), jnp.zeros(3)), [])
    assert bool(program.quotients) == checked


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, TSIT5], ids=["Rodas5P", "Tsit5"])
def test_michaelis_menten_stays_on_its_side(options):
    def solved(k):
        return jc.solve(lambda t, y, k: -y / (k + y), 10.0, [0, 9, 10.5], k, **options).ys[1:]

    ks = np.array([1, 0.03, 1e-3] + [1e-4] * (not options))[:, None]
    expected = ks * wrightomega((10 - np.array([9, 10.5])) / ks + np.log(10 / ks))
    assert_allclose(jax.vmap(solved)(ks[:, 0]), expected, rtol=2e-2, atol=1e-3)


@pytest.mark.slow
def test_zeros_that_are_removable_in_other_words_are_crossed():
    def f(t, y, speed):
        v = y[0]
        rates = [
            (0.1 * v + 4) / (1 - jnp.exp(-(v + 40) / 10)),
            (v + 40) / 10 * (1 - jnp.exp(-0.1 * v - 4)) ** -1,
            1 / (1 + 100 / (v + 40)),
        ]
        return speed * jnp.stack([1, *rates])

    def solved(speed):
        y0 = jnp.array([-65.0, 0, 0, 0])
        return jc.solve(f, y0, jnp.stack([0, 50 / speed]), speed, rtol=1e-5, **TSIT5).ys[-1]

    rate = quad(lambda x: 1 / exprel(-x / 10), -25, 25)[0]
    expected = [-15, rate, rate, 50 - 100 * np.log(125 / 75)]
    assert_allclose(jax.vmap(solved)(jnp.linspace(0.3, 7, 200)), [expected] * 200, rtol=1e-3)


@pytest.mark.slow
def test_a_solution_that_runs_into_a_pole_says_so():
    def f(t, y, weights):
        poles = jnp.stack([1 / y, 1e-4 / (y - 0.5) ** 2, 1e-4 * jnp.tan(2 * t), 1e-4 / (0.7 - t)])
        return -1 - jnp.where(weights > 0, poles, 0).sum()

    for weights in np.eye(4):
        with pytest.raises(jc.SolveError, match="STEP_TOO_SMALL.*f has a pole"):
            jc.solve(f, 1.0, [0, 0.9], weights, **TSIT5)
