"""The continuous adjoint."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose
from scipy.linalg import expm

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


def reactions(rates, xp=jnp):
    """A ⇌ B, and B and C turn about each other."""
    there, back, turn = rates
    return xp.array([[-there, back, 0], [there, -back, turn], [0, -turn, 0]])


@pytest.mark.slow
def test_a_batch_from_mild_to_stiff_over_many_blocks():
    """At a fast equilibrium, μ′ is a large rate times a difference of λ that is nearly 0."""
    ts, weights, y0 = np.array([0, 0.3, 0.3, 4]), np.array([1, -2, 0.5]), np.array([1.0, 0, 0])
    speeds, logs = np.array([1, 1e2, 1e6]), np.log([2, 1, 9])

    def rates(logs, speed, xp):
        return xp.exp(logs) * xp.array([speed, speed, 1])

    def loss(logs, speeds):
        def one(speed):
            options = {"rtol": 1e-7, "atol": 1e-10, "max_steps": 1000, "adjoint": ADJOINT}

            def f(t, y, logs):
                return reactions(rates(logs, jnp.where(t < 1, 1, speed), jnp)) @ y

            return jc.solve(f, y0, ts, logs, stops=[1.0], **options)

        sol = jax.vmap(one)(speeds)
        return (sol.ys @ weights).sum(), sol.stats

    def exact(logs):
        def flow(speed, span):
            return expm(span * reactions(rates(logs, speed, np), np))

        pairs = ((speed, t) for speed in speeds for t in ts)
        return sum(weights @ flow(s, max(t - 1, 0)) @ flow(1, min(t, 1)) @ y0 for s, t in pairs)

    got, stats = jax.jit(jax.grad(loss, has_aux=True))(logs, speeds)
    assert stats.accepted.min() > 3 * 16  # the length of a block
    explicit, stiff = (stats.by_method[name] > 0 for name in ("Tsit5", "Rodas5P"))
    assert (explicit & ~stiff).any() and (explicit & stiff).any()
    assert_allclose(got, [exact(logs + 1e-20j * d).imag * 1e20 for d in np.eye(3)], rtol=1e-5)


@pytest.mark.slow
def test_the_way_back_controls_its_own_error():
    """The state and its probe are far below `atol` in the entries that the loss reads."""

    def last(k):
        def f(t, y, k):
            return jnp.stack([1e-12 * k - 3 * y[1], 3 * y[0], -y[2] / 9])

        options = {"method": jc.ROCK4(), "rtol": 1e-6, "atol": 1e-8, "adjoint": ADJOINT}
        sol = jc.solve(f, np.array([0, 0, 1e-12]), [0, 5], k, **options)
        return 1e12 * sol.ys[-1, 0], sol.stats.accepted

    slope, steps = jax.jit(jax.grad(last, has_aux=True))(1.0)
    assert steps < 8
    assert_allclose(slope, np.sin(15) / 3, rtol=1e-4)


@pytest.mark.slow
def test_stiffness_that_only_the_way_back_meets():
    """y[0] stays at 0 whatever k is, so no forward step sees its rate."""

    def last(k):
        f = lambda t, y, k: -jnp.stack([1e7, k]) * y  # noqa: E731
        sol = jc.solve(f, np.array([0, 1.0]), [0, 1], k, rtol=1e-6, adjoint=ADJOINT)
        return sol.ys[-1].sum(), sol.stats.by_method

    slope, steps = jax.jit(jax.grad(last, has_aux=True))(1.0)
    assert steps["Rodas5P"] == 0
    assert_allclose(slope, -np.exp(-1), rtol=1e-5)


@pytest.mark.slow
def test_a_failure_on_the_way_back_spoils_only_its_member():
    """The reverse rule gives NaN for y < `edge`, which the forward solve never meets."""

    @jax.custom_vjp
    def same(y, edge):
        return y

    same.defvjp(
        lambda y, edge: (y, (y, edge)), lambda at, g: (jnp.where(at[0] < at[1], jnp.nan, g), None)
    )

    def last(k, y0, edge):
        f = lambda t, y, k: -k * same(y, edge)  # noqa: E731
        return jc.solve(f, y0, [0, 1], k, method=jc.Tsit5(), rtol=1e-7, adjoint=ADJOINT).ys[-1]

    def loss(ks, starts):
        return jax.vmap(last)(ks, starts, jnp.array([0, 0.5, 0])).sum()

    ks = np.array([1.0, 2, 3])
    of_ks, of_starts = jax.jit(jax.grad(loss, (0, 1)))(ks, np.ones(3))
    assert_allclose([-of_ks, of_starts], [np.exp(-ks) * [1, np.nan, 1]] * 2, rtol=1e-5)


@pytest.mark.slow
def test_no_array_holds_the_weights_of_each_sample_or_the_state_at_each_step():
    states, batch, steps = 100, 6, 400
    options = {"method": jc.Tsit5(), "max_steps": steps, "adjoint": ADJOINT}
    layer = jc.NeuralODE(jc.Dense(states, states), **options)
    gradient = jax.jit(jax.grad(lambda params, x: layer(params, None, x)[0].sum()))
    text = gradient.lower(layer.init(jax.random.key(0)), np.ones((batch, states), "f")).as_text()
    shapes = [map(int, found.split("x")) for found in re.findall(r"tensor<([\dx]+)xf", text)]
    assert states**2 <= max(map(math.prod, shapes)) < batch * states * min(states, steps)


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
    for forward in (jax.jacfwd(end), jax.jit(lambda y0: jax.jvp(end, (y0,), (y0,)))):
        with pytest.raises(TypeError, match="forward-mode.*InterpolatingAdjoint"):
            forward(1.0)
    for second in (jax.hessian(end), jax.grad(jax.grad(end))):
        with pytest.raises(TypeError, match="second derivative with InterpolatingAdjoint"):
            jax.eval_shape(second, 1.0)
