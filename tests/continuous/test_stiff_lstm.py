"""An LSTM as the right-hand side of a stiff ODE, against SciPy on the equations in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose
from scipy.integrate import solve_ivp
from scipy.special import expit

import jaxcells as jc

H = 4
CELL = jc.LSTMCell(1, H)
TS = np.linspace(0, 2, 5)


def radau(params, rate, rtol=1e-8):
    """ds/dt = rate (LSTM(s, sin t) − s) from 0, in float64."""
    p = {name: np.asarray(value, np.float64) for name, value in params.items()}

    def f(t, s):
        drive = p["weight_ih"][:, 0] * np.sin(t) + p["weight_hh"] @ s[:H]
        i, f, g, o = np.split(drive + p["bias_ih"] + p["bias_hh"], 4)
        c = expit(f) * s[H:] + expit(i) * np.tanh(g)
        return rate * (np.concatenate([expit(o) * np.tanh(c), c]) - s)

    return solve_ivp(f, TS[[0, -1]], np.zeros(2 * H), "Radau", TS, rtol=rtol, atol=rtol / 100).y.T


def by_hand(params, rate, **options):
    """The cell in a plain function, so that the Jacobian comes from forward mode."""

    def f(t, state, params):
        new = CELL(params, state, jnp.sin(t)[None])[1]
        return jax.tree.map(lambda new, old: rate * (new - old), new, state)

    return jc.solve(f, CELL.init_state(params), TS, params, **options)


def as_field(params, rate, **options):
    field = jc.Relaxation(CELL, tau=1 / rate)
    f = jc.ode_function(field, lambda t: jnp.sin(t)[None])
    return jc.solve(f, CELL.init_state(params), TS, {"cell": params}, **options)


@pytest.mark.slow
@pytest.mark.parametrize("run", [by_hand, as_field])
def test_rosenbrock23_through_a_float32_lstm(run):
    params, _ = jc.setup(jax.random.key(0), CELL)

    def loss(params):
        ys = run(params, 100.0, method=jc.Rosenbrock23(), rtol=1e-5, atol=1e-7).ys
        return (ys.h**2).sum(), jnp.concatenate(ys, 1)

    gradient, ys = jax.jit(jax.grad(loss, has_aux=True))(params)
    assert ys.dtype == jnp.float32
    assert_allclose(ys, radau(params, 100), atol=2e-5)

    rng = np.random.default_rng(0)
    direction = {name: rng.normal(size=value.shape) for name, value in params.items()}

    def shifted(step):
        moved = {name: np.float64(params[name]) + step * direction[name] for name in params}
        return (radau(moved, 100, 1e-9)[:, :H] ** 2).sum()

    along = ravel_pytree(gradient)[0] @ ravel_pytree(direction)[0]
    assert_allclose(along, (shifted(1e-4) - shifted(-1e-4)) / 2e-4, rtol=1e-3)


@pytest.mark.slow
def test_any_stiffness_takes_tens_of_implicit_steps_at_the_default_tolerances():
    run = jax.jit(lambda params, rate: by_hand(params, rate, method=jc.Rodas5P()))
    for seed in range(3):
        params, _ = jc.setup(jax.random.key(seed), CELL)
        for rate in (1e2, 1e3, 1e4):
            sol = run(params, rate)
            assert sol.ok and sol.stats.accepted < 100
            assert_allclose(jnp.concatenate(sol.ys, 1), radau(params, rate, 1e-5), atol=1e-3)
