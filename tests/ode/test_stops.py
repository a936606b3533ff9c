"""Times where f jumps."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxcells as jc

pytestmark = pytest.mark.usefixtures("x64")

EDGES = np.array([0.7, 0.701])
TS = np.array([0, 0.3, 0.7005, 1.1, 2])
TIGHT = {"rtol": 1e-8, "atol": 1e-10}


def pulse(t, y, edges):
    """Decay, with a pulse so short that steps would pass over it. It is on at both edges."""
    return jnp.where((t >= edges[0]) & (t <= edges[1]), 1000, 0) - y


def exact(edges, ts=TS):
    on, off = (jnp.exp(jnp.minimum(edge, ts) - ts) for edge in edges)
    return jnp.exp(-ts) + 1000 * (off - on)


@pytest.mark.parametrize(
    "options",
    [TIGHT, TIGHT | {"method": jc.Tsit5()}, {"fixed_steps": 10}],
    ids=["Rodas5P", "Tsit5", "fixed"],
)
@pytest.mark.parametrize("ts", [TS, TS[::-1]], ids=["forwards", "backwards"])
@pytest.mark.slow(newest=True)
def test_values(options, ts):
    """Stops may come in any order, repeat, fall on a save and lie outside the span."""
    stops = [EDGES[1], 5, EDGES[0], -1, EDGES[0], 0.3, 0, 2]
    expected = exact(EDGES, ts)
    sol = jc.solve(pulse, expected[0], ts, EDGES, stops=stops, **options)
    assert_allclose(sol.ys, expected, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("transform", "options"),
    [(jax.jacrev, TIGHT), (jax.jacfwd, {"fixed_steps": 10})],
    ids=["adaptive", "fixed"],
)
def test_derivative_with_respect_to_a_stop(transform, options):
    @jax.jit
    @transform
    def derivative(edges, y0, ts):
        return jc.solve(pulse, y0, ts, edges, stops=edges, **options).ys

    assert_allclose(derivative(EDGES, 1.0, TS), jax.jacfwd(exact)(EDGES), rtol=1e-5, atol=1e-8)
    back = TS[::-1]
    expected = jax.jacfwd(lambda e: exact(e, back) - exact(e)[-1] * np.exp(2 - back))(EDGES)
    assert_allclose(derivative(EDGES, 1.0, back), expected, rtol=1e-5, atol=1e-8)


@pytest.mark.slow
def test_an_algebraic_variable_jumps_at_a_stop():
    ts = np.array([0, 0.5, 1.001, 1.1, 2])
    sol = jc.solve(
        lambda t, y, _: jnp.stack([y[1] - y[0], y[1] - jnp.where(t < 1, 0, 1)]),
        np.zeros(2),
        ts,
        stops=[1.0],
        mass_matrix=np.diag([1.0, 0]),
        **TIGHT,
    )
    assert_allclose(sol.ys, np.stack([(ts > 1) * (1 - np.exp(1 - ts)), ts > 1], 1), atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("method", [jc.Rosenbrock23(), jc.Rodas4(), jc.Rodas5P()], ids=repr)
def test_every_method_restarts_a_dae_at_a_stop(method):
    def solved(level):
        return jc.solve(
            lambda t, y, level: jnp.stack([y[1], jnp.where(t < 1, 1, level) - y[0] - 2 * y[1]]),
            np.array([0, 0.5]),
            [0, 1, 1.01, 2],
            level,
            stops=[1.0],
            mass_matrix=np.diag([1.0, 0]),
            method=method,
        ).ys[1:]

    def exact(level):
        charge = level + (1 - np.exp(-0.5) - level) * np.exp(-np.array([0, 0.01, 1]) / 2)
        return jnp.stack([charge, (jnp.array([1, level, level]) - charge) / 2], 1)

    assert_allclose(jax.jvp(solved, (3.0,), (1.0,)), jax.jvp(exact, (3.0,), (1.0,)), atol=3e-3)
