"""The continuous adjoint."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose

import jaxcells as jc

pytestmark = pytest.mark.usefixtures("x64")

ADJOINT = jc.InterpolatingAdjoint()


@pytest.mark.slow
def test_agrees_with_the_default_gradient_on_a_stiff_lstm():
    cell = jc.LSTMCell(1, 3)
    params, state = jc.setup(jax.random.key(0), cell, dtype=jnp.float64)

    def f(t, state, params):
        new = cell(params, state, jnp.sin(t)[None])[1]
        return jc.LSTMState(1e3 * (new.h - state.h), new.c - state.c)

    def loss(inputs, adjoint):
        params, state, ts = inputs
        ys = jc.solve(f, state, ts, params, rtol=1e-7, atol=1e-9, adjoint=adjoint).ys
        return jnp.sin(ys.h + 2 * ys.c).sum()

    inputs = params, state, jnp.array([0.1, 0.5, 2])
    gradient = jax.jit(jax.grad(loss), static_argnums=1)
    got, expected = (ravel_pytree(gradient(inputs, adjoint))[0] for adjoint in (ADJOINT, None))
    assert np.abs(expected).max() > 0.1
    assert_allclose(got, expected, rtol=1e-4, atol=1e-6)


@pytest.mark.slow
def test_a_batch_with_stops_backward_time_and_a_failure():
    def loss(k, starts):
        def one(y0):
            return jc.solve(
                lambda t, y, _: jnp.where(t < 1, k, 2 * k) * y,
                y0,
                [2, 1.5, 1.5, 0],
                stops=[1.0],
                method=jc.Tsit5(),
                rtol=1e-8,
                atol=1e-10,
                adjoint=ADJOINT,
            )

        sol = jax.vmap(one)(starts)
        return jnp.where(sol.ok[:, None], sol.ys, 0).sum()

    of_k, of_starts = jax.jit(jax.grad(loss, (0, 1)))(0.5, np.array([1, np.nan, 2]))
    powers = np.array([0, -1, -1, -3])
    assert_allclose(of_k, 3 * (powers * np.exp(powers / 2)).sum(), rtol=1e-6)
    assert_allclose(of_starts, np.exp(powers / 2).sum() * np.array([1, 0, 1]), rtol=1e-6)


def end(y0=1.0, **options):
    return jc.solve(lambda t, y, _: -y, y0, [0, 1], **{"adjoint": ADJOINT} | options).ys[-1]


@pytest.mark.slow
def test_refusals():
    with pytest.raises(ValueError, match="adjoint and fixed_steps"):
        end(fixed_steps=3)
    with pytest.raises(ValueError, match="adjoint and mass_matrix"):
        end(mass_matrix=2.0)
    with pytest.raises(TypeError, match=r"InterpolatingAdjoint\(\)"):
        end(adjoint=jc.InterpolatingAdjoint)
    with pytest.raises(TypeError, match="with respect to stops"):
        jax.grad(lambda stop: end(stops=stop[None]))(0.5)
    with pytest.raises(TypeError, match="forward-mode"):
        jax.jacfwd(end)(1.0)
