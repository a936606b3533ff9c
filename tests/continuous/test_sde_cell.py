"""`SDECell`: what the conformance suite, which has one fixed key, does not see."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxcells as jc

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
def test_without_a_key_the_field_is_followed_as_it_is():
    cell = jc.SDECell(LEAK, jnp.sin, calculus="ito", steps=2)
    y, _ = cell(zeros_for(cell), jnp.ones(1), jnp.zeros(1))
    assert_allclose(y, (1 - 1 / 2 + 1 / 8) ** 2)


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
