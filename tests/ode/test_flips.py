"""A switch that depends on the time alone ends a step, however short its pulse."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose

import jaxcells as jc
from jaxcells._jax.program import Program
from jaxcells.ode.events.flips import _search

TSIT5 = {"method": jc.Tsit5()}
EDGES = [29.99, 30.01]
PEAKS = np.add.outer(np.pi / 2 + 2 * np.pi * np.arange(16), np.arccos(0.99) * np.array([-1, 1]))
PEAKS = PEAKS.ravel()


@jax.custom_jvp
def surrogate(x):
    return (x > 0).astype(x.dtype)


surrogate.defjvp(lambda x, dx: (surrogate(*x), dx[0]))


def pulse(t):
    return (t - 20) ** 2 < 1e-4


LOOPED = [19.99, 20.01, 94.99, 95.01]
SPELLINGS = {
    "two comparisons": (lambda t: (t > 29.99) & (t <= 30.01), EDGES),
    "abs": (lambda t: abs(t - 30) < 0.01, [29.99, 30, 30.01]),
    "square": (lambda t: (t - 30) ** 2.0 < 1e-4, EDGES),
    "expanded": (lambda t: t * t - 60 * t + 899.99 < 0, [29.9, 30.1]),
    "touching": (lambda t: t * t - 2 * t + 1 < -1e-9, []),
    "identity": (lambda t: (t - t > 0) | ((t - 30) ** 2 < 1e-4), EDGES),
    "flat": (lambda t: jnp.exp(-1e4 * (t - 30) ** 2) > np.exp(-1), EDGES),
    "pole": (lambda t: 1 / (t - 30) < -100, [29.99, 30]),
    "sine": (lambda t: jnp.sin(t) > 0.99, PEAKS),
    "remainder": (lambda t: (t + 1) % 48 < 0.5, [47, 47.5, 95, 95.5]),
    "floor": (lambda t: t // 40, [40, 80]),
    "sign": (lambda t: jnp.sign(t - 30), [30]),
    "search": (lambda t: jnp.searchsorted(jnp.array(EDGES), t), EDGES),
    "cond": (lambda t: lax.cond(t < 29.99, lambda: False, lambda: t < 30.01), EDGES),
    "product": (lambda t: jnp.ones((1, 2)) @ jnp.stack([(t - 30) ** 2, 0]) < 1e-4, EDGES),
    "triangle": (lambda t: jax.nn.relu(0.01 - abs(t - 30)), [29.99, 30, 30.01]),
    "surrogate": (lambda t: surrogate(1e-4 - (t - 30) ** 2), EDGES),
    "loop": (lambda t: lax.fori_loop(0, 99, lambda i, n: n + pulse(t - 75.0 * i), 0.0), LOOPED),
    "scan": (lambda t: lax.map(pulse, t - 75.0 * jnp.arange(99)).sum(), LOOPED),
    "sampled": (lambda t: jnp.argmax(jnp.stack([(t - 30) ** 2, 0.01])), [29.9, 30.1]),
    "path": (lambda t: jc.Path(np.square(EDGES), np.ones(2), kind="hold")(t * t), EDGES),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SPELLINGS)
def test_the_search_finds_every_flip_in_both_directions(name, x64):
    function, expected = SPELLINGS[name]
    zero, pool = jnp.zeros(()), []
    rhs = Program(lambda _, t, y: y + function(t), [], (zero, zero), pool)
    search = jax.jit(lambda *args: _search(rhs, 40, pool, *args, jnp.array([jnp.inf])))
    for direction, span in ((1.0, (0.5, 100.0)), (-1.0, (-100.0, -0.5))):
        found = direction * np.asarray(search(direction, *span))
        found = np.unique(found[np.isfinite(found)].round(8))
        assert_allclose(found, expected, atol=1e-8)


def test_a_switch_in_a_while_loop_needs_stops():
    def f(t, y, doses):
        return lax.while_loop(
            lambda c: c[0] < doses, lambda c: (c[0] + 1, c[1] + pulse(t)), (0, y)
        )[1]

    with pytest.raises(ValueError, match="inside a while_loop"):
        jc.solve(f, 0.0, [0, 30], 3)
    jax.eval_shape(lambda: jc.solve(f, 0.0, [0, 30], 3, stops=[19.99, 20.01], **TSIT5))


def infused(period, span=160.0, **options):
    def f(t, y, period):
        return jnp.where(t % period < 1, 100.0, 0) - 0.1 * y

    return jc.solve(f, 0.0, [0, span], period, **options)


def infused_exactly(period):
    doses = period * np.arange(16)
    return jnp.sum((doses < 159) * 1000 * -np.expm1(-0.1) * jnp.exp(-0.1 * (159 - doses)))


@pytest.mark.slow
def test_a_daily_infusion_and_its_derivative_in_the_period():
    def both(amount):
        return jax.jit(jax.vmap(jax.value_and_grad(amount)))(jnp.array([24.0, 11.3]))

    solved = both(lambda period: infused(period, stops=[48.0, 70.0], **TSIT5).ys[-1])
    assert_allclose(solved, both(infused_exactly), rtol=3e-3)


@pytest.mark.slow
def test_a_late_step_restarts_a_dae_in_float32():
    def f(t, y, _):
        return jnp.stack([y[1] - y[0], y[1] - jnp.where(t > 50, 1.0, 0)])

    sol = jc.solve(f, jnp.zeros(2), [0, 49, 51, 100], mass_matrix=[1, 0])
    assert_allclose(sol.ys[1:], [[0, 0], [1 - np.exp(-1), 1], [1, 1]], atol=2e-3)


@pytest.mark.slow
def test_the_samples_of_an_input_do_not_count_against_max_steps(x64):
    samples = jnp.asarray(np.random.default_rng(0).normal(size=10_000))
    sol = jc.solve(lambda t, y, _: samples[(t / 1e-4).astype(int)], 0.0, [0, 1], **TSIT5)
    assert_allclose(sol.ys[-1], samples.mean(), atol=1e-12)


@pytest.mark.slow
def test_too_many_flips_fail_only_once_they_are_reached():
    def solved(end):
        done = jc.Event(lambda t, y, _: y - end, terminal=True)
        f = lambda t, y, _: jnp.floor(t) % 2  # noqa: E731
        return jc.solve(f, 0.0, [0, 1e4], events=done, max_steps=20, **TSIT5)

    assert_allclose(solved(np.float32(2.5)).t_end, 5.5, rtol=1e-5)
    with pytest.raises(jc.SolveError, match="MAX_STEPS at t = 21.*flipped more often"):
        solved(np.float32(100))
