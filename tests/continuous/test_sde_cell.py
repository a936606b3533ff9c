"""`SDECell`: what the conformance suite, which gives no key, does not see."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxcells as jc
from tests.conformance.cases.fields import gru_ode

KEY = jax.random.key(0)
LEAK = jc.CTRNN(1, 1, use_bias=False, train_tau=False)  # dh/dt = −h, with weights of 0


def zeros_for(cell):
    return jax.tree.map(jnp.zeros_like, cell.init(KEY))


@pytest.mark.slow
def test_each_sample_and_step_has_a_noise_of_its_own():
    cell = jc.SDECell(LEAK, jnp.ones_like, calculus="ito", steps=8)
    times = np.array([0.5, 0.5, 1.5])
    ys, _ = jc.Recurrence(cell)(
        zeros_for(cell), None, jnp.zeros((20_000, 3, 1)), times=times, t0=0.0, key=KEY
    )
    s, t = np.meshgrid(times, times)  # An Ornstein-Uhlenbeck process from 0
    assert_allclose(np.cov(ys[..., 0].T), (np.exp(-abs(s - t)) - np.exp(-s - t)) / 2, atol=0.015)


@pytest.mark.slow
def test_a_step_with_noise_against_numpy():
    cell = jc.SDECell(jc.GRUODE(2, 3), jc.Dense(3, 3, activation=jnp.tanh), calculus="ito", steps=2)
    params, h, x = jax.device_get(cell.init(KEY)), np.float32([0.3, -0.5, 0.8]), np.float32([1, 2])
    got, _ = cell(params, h, x, dt=0.5, key=KEY)
    options = {"key": jax.random.fold_in(KEY, 2), "steps": 1, "calculus": "ito"}
    w = jc.solve_sde(*2 * [lambda t, y, _: y], h, [0, 0.25, 0.5], **options).brownian
    weight, bias = params["diffusion"]["weight"], params["diffusion"]["bias"]

    def change(h, dw):
        g = np.tanh(weight @ h + bias)
        return (gru_ode(params["field"], h, x) - g * (1 - g**2) * np.diag(weight) / 2) / 4 + g * dw

    for dw in np.diff(w, axis=0):
        h = h + (change(h, dw) + change(h + change(h, dw), dw)) / 2
    assert_allclose(got, h, atol=1e-6)


@pytest.mark.slow
def test_general_noise_reaches_only_h():
    field = jc.Relaxation(jc.LSTMCell(1, 2))
    options = {"calculus": "ito", "steps": 1, "method": jc.Euler(), "noise": "general"}
    cell = jc.SDECell(field, lambda h, *, t: jnp.array([[1.0], [-2.0]]) + t, **options)
    y, state = cell(zeros_for(cell), None, jnp.zeros((3, 1)), key=KEY)
    assert y.all() and not state.c.any()
    assert_allclose(y[:, 1], -2 * y[:, 0])


@pytest.mark.slow
def test_a_sample_fails_alone():
    cell = jc.SDECell(LEAK, jnp.log, calculus="ito", steps=2, method=jc.Euler())
    params, h, x = cell.init(KEY), jnp.array([[-1.0], [2.0]]), jnp.ones((2, 1))

    def second(params, h):
        return cell(params, h, x, dt=0.01, key=KEY)[0][1, 0]

    with pytest.raises(jc.SolveError, match="NOT_FINITE"):
        second(params, h)
    both = jax.jit(jax.value_and_grad(second))
    jax.tree.map(assert_allclose, both(params, h), both(params, abs(h)))
    assert np.isfinite(both(params, h)[1]["field"]["weight_hh"]).all()


def test_errors():
    options = {"calculus": "ito", "steps": 2}
    with pytest.raises(TypeError, match="expected a Field"):
        jc.SDECell(jc.GRUCell(1, 1), jnp.sin, **options)
    with pytest.raises(TypeError, match="stateless layer"):
        jc.SDECell(LEAK, jc.GRUCell(1, 1), **options)
    with pytest.raises(ValueError, match="SDECell: calculus must be one of"):
        jc.SDECell(LEAK, jnp.sin, calculus="Ito", steps=2)
    cell = jc.SDECell(LEAK, jc.Dense(1, 2), **options)
    with pytest.raises(ValueError, match=r"output of shape \(1,\), got \(2,\)"):
        cell(cell.init(KEY), None, jnp.ones(1))
