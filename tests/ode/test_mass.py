"""Mass matrices and DAEs of index 1, against closed forms."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import brentq

import jaxcells as jc

pytestmark = pytest.mark.usefixtures("x64")

METHODS = [jc.Rosenbrock23(), jc.Rodas4(), jc.Rodas5P()]
TS = np.linspace(0, 2, 21)
EYE = np.eye(2)
LEFT, RIGHT = np.array([[1.0, 2], [-3, 0.5]]), np.array([[2.0, 1], [1, -1]])


def mixed(t, y, args):
    """u′ = −v and m v′ = k u² − v − 2 m k u v, with equations and variables mixed."""
    k, m, left, right = args
    u, v = right @ y
    return left @ jnp.stack([-v, k * u**2 - v - 2 * m * k * u * v])


def exact(k, ts=TS):
    """For every m, from u = 1 and v = k."""
    u = 1 / (1 + k * ts)
    return jnp.stack([u, k * u**2], -1)


def solved(k=1.5, m=0.0, left=EYE, right=EYE, offset=0.0, ts=TS, **options):
    y0 = jnp.linalg.solve(right, jnp.array([1, k + offset]))
    mass = left @ jnp.diag(jnp.array([1, m])) @ right
    options = {"rtol": 1e-7, "atol": 1e-9, "max_steps": 20_000} | options
    sol = jc.solve(mixed, y0, ts, (k, m, left, right), mass_matrix=mass, **options)
    return dataclasses.replace(sol, ys=sol.ys @ right.T)


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS, ids=str)
@pytest.mark.parametrize("m", [0.0, 0.7], ids=["singular", "regular"])
@pytest.mark.parametrize(
    ("left", "right"),
    [(EYE, EYE), (LEFT, RIGHT), (np.diag([1e-12, 1e3]) @ LEFT, RIGHT)],
    ids=["diagonal", "full", "badly scaled"],
)
def test_values(method, m, left, right):
    sol = solved(1.5, m, left, right, method=method)
    assert_allclose(sol.ys, exact(1.5), rtol=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS, ids=str)
def test_saves_between_steps_follow_an_algebraic_variable(method):
    """Nothing but the constraint moves fast here, and each step ends exactly on it."""
    ts = np.linspace(0, 10, 201)
    sol = jc.solve(
        lambda t, y, _: jnp.stack([-0.01 * y[0], y[1] - jnp.sin(3 * t)]),
        np.array([1.0, 0]),
        ts,
        method=method,
        mass_matrix=np.diag([1.0, 0]),
    )
    assert_allclose(sol.ys[:, 1], np.sin(3 * ts), atol=1e-2)


@pytest.mark.slow
def test_gradient_through_a_dae():
    got = jax.jit(jax.grad(lambda k: (solved(k, 0.0, LEFT, RIGHT).ys ** 2).sum()))(1.5)
    assert_allclose(got, jax.grad(lambda k: (exact(k) ** 2).sum())(1.5), rtol=1e-5)


@pytest.mark.slow
def test_derivative_with_respect_to_the_mass():
    def end(m):
        return jc.solve(lambda t, y, _: -y, 1.0, [0, 1], mass_matrix=m, rtol=1e-7).ys[-1]

    assert_allclose(jax.jit(jax.jacfwd(end))(2.0), np.exp(-0.5) / 4, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS, ids=str)
def test_an_inconsistent_start(method):
    sol = solved(1.5, 0.0, LEFT, RIGHT, offset=0.01, method=method, throw=False)
    assert sol.status == jc.Status.STEP_TOO_SMALL and sol.stats.accepted == 0
    assert np.isnan(sol.ys[1:]).all()
    with pytest.raises(jc.SolveError, match="y0 is inconsistent"):
        solved(offset=0.01, method=method)


def diodes(v, c, xp=jnp):
    """The current through a diode, and through one that faces the other way."""
    return c[0] * xp.expm1(v / c[2]) - c[1] * xp.expm1(-xp.where(c[1] > 0, v, 0) / c[2])


def circuit(t, y, args):
    """A source behind a resistor, which steps at t = 1. The state is the charge and the voltage."""
    before, after, resistance, *c = args
    current = (jnp.where(t < 1, before, after) - y[1]) / resistance
    return jnp.stack([current, current - diodes(y[1], c)])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_diode_circuits_restart_at_a_stop(dtype):
    def voltage(source, resistance, *c):
        def imbalance(v):
            return (source - v) / resistance - diodes(v, c, np)

        return brentq(imbalance, -2 if c[1] else min(source, 0) - 1, 2, xtol=1e-14)

    def restarted(v, args):
        y0, options = np.array([0, v], dtype), {"mass_matrix": [1, 0], "stops": [1.0]}
        return jc.solve(circuit, y0, [0, 2], np.array(args, dtype), **options).ys[-1, 1]

    steps = [(0, 1), (0, 5), (0, 325), (5, 0), (5, -5), (-5, 5), (-50, 50)]
    kinds = [(1e-14, 0, 0.026), (1e-9, 0, 0.05), (1e-14, 1e-12, 0.026)]
    for (before, after), r, c in itertools.product(steps, [1, 1e3, 1e6], kinds):
        found = restarted(voltage(before, r, *c), [before, after, r, *c])
        assert_allclose(found, voltage(after, r, *c), rtol=1e-4, atol=1e-6)

    with pytest.raises(jc.SolveError, match="at t = 1, .*no solution of the algebraic equations"):
        restarted(0, [0, -np.inf, 1, *kinds[0]])


@pytest.mark.slow
def test_index_two_is_named():
    with pytest.raises(jc.SolveError, match="index is above 1"):
        jc.solve(
            lambda t, y, _: jnp.stack([y[1], y[0] - jnp.sin(t)]),
            np.array([0.0, 1]),
            [0, 1],
            mass_matrix=np.diag([1.0, 0]),
        )


def test_refusals():
    with pytest.raises(ValueError, match="Tsit5.*cannot take a mass_matrix"):
        solved(method=jc.Tsit5())
    with pytest.raises(ValueError, match=r"mass_matrix.*\(3, 3\)"):
        jc.solve(lambda t, y, _: -y, np.ones(2), [0, 1], mass_matrix=np.eye(3))
