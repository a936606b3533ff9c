"""Jumps at given times, against a compartment model's closed form."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxcells as jc

pytestmark = pytest.mark.usefixtures("x64")

TS = np.array([0, 0.5, 1, 2.5, 4])
TIMES = np.array([2, np.inf, 0.7, 2, -1, 3.1, 9])
AMOUNTS = np.array([1.0, 50, 2, 3, 50, 0.5, 50])
RATES = np.array([1.5, 0.3])


def dosed(rates, times, amounts, ts=TS, t0=None, **options):
    """Doses enter the gut, pass to the blood and are cleared."""

    def f(t, y, k):
        return jnp.stack([-k[0] * y[0], k[0] * y[0] - k[1] * y[1]])

    doses = jc.Jumps(times, lambda t, y, k, i: y.at[0].add(jnp.asarray(amounts)[i]))
    options = options or {"rtol": 1e-8, "atol": 1e-10}
    return jc.solve(f, jnp.zeros(2), ts, rates, t0=t0, events=doses, **options)


def exact(rates, times, amounts, ts=TS):
    given = (times[None] >= ts[0]) & (times[None] <= ts[:, None])
    ages, doses = jnp.where(given, ts[:, None] - times[None], 0), given * amounts[None]
    gut, cleared = ((doses * jnp.exp(-k * ages)).sum(1) for k in rates)
    return jnp.stack([gut, rates[0] / (rates[0] - rates[1]) * (cleared - gut)], 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{}, {"method": jc.Tsit5(), "rtol": 1e-8, "atol": 1e-10}, {"fixed_steps": 20}],
    ids=["Rodas5P", "Tsit5", "fixed"],
)
def test_values_records_and_gradient(options):
    def both(function):
        ys, pullback = jax.vjp(function, RATES, TIMES, AMOUNTS, TS)
        return jnp.concatenate([ys.ravel(), *pullback(jnp.cos(np.arange(10.0)).reshape(5, 2))])

    got = jax.jit(lambda: both(lambda *inputs: dosed(*inputs, inputs[3][0], **options).ys))()
    assert_allclose(got, both(exact), rtol=1e-5, atol=1e-6)


@pytest.mark.slow
def test_a_save_at_a_jump_sees_the_state_after_it():
    times, amounts = np.array([4, 1, 0, 0, 1.0]), np.arange(1.0, 6)
    sol = dosed(RATES, times, amounts)
    assert_allclose(sol.ys, exact(RATES, times, amounts), rtol=1e-6)
    assert_allclose(sol.y_end, sol.ys[-1])
    assert sol.events[0].count == 5 and sol.events[0].ts.tolist() == [0, 0, 1, 1, 4]
    assert_allclose(sol.events[0].ys[:2], [[0, 0], [3, 0]])


@pytest.mark.slow
def test_second_derivatives():
    def total(function):
        return jax.jit(jax.hessian(lambda p: function(p[:2], p[2:], AMOUNTS[2:4])[-2:, 1].sum()))

    options = {"method": jc.Tsit5(), "rtol": 1e-8, "atol": 1e-10, "max_steps": 500}
    point = np.array([*RATES, 0.7, 2])
    got = total(lambda *inputs: dosed(*inputs, **options).ys)(point)
    assert_allclose(got, total(exact)(point), rtol=1e-4, atol=1e-6)


@pytest.mark.slow
def test_a_batch_with_ragged_doses():
    rng = np.random.default_rng(0)
    times = np.where(np.arange(6) < np.arange(7)[:, None], rng.uniform(0, 4, (7, 6)), np.inf)
    amounts = rng.uniform(1, 2, (7, 6))

    def gradient(function):
        each = jax.vmap(function, (None, 0, 0))
        return jax.jit(jax.grad(lambda *a: (each(*a) ** 2).sum(), (0, 1, 2)))(RATES, times, amounts)

    for got, expected in zip(gradient(lambda *a: dosed(*a).ys), gradient(exact), strict=True):
        assert_allclose(got, expected, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("ts", [[0, 3], [3, 0]], ids=["forwards", "backwards"])
def test_equal_times_apply_in_order(ts):
    def digits(times, first):
        return jc.Jumps(times, lambda t, y, _, i: 10 * y + first + i)

    events = [digits([1, 2, 1, np.inf], 1), digits([], 0), digits([1.0], 7)]
    sol = jc.solve(lambda t, y, _: 0 * y, 0.0, ts, events=events, stops=[np.inf, 1])
    assert sol.y_end == (1372 if ts[0] == 0 else 2137)
    assert [record.count for record in sol.events] == [3, 0, 1]


@pytest.mark.slow
def test_jumps_do_not_count_against_max_steps():
    times = np.linspace(0, 1, 5000)
    sol = jc.solve(
        lambda t, y, _: 0 * y, 0.0, [0, 1], events=jc.Jumps(times, lambda t, y, _, i: y + 1)
    )
    assert sol.y_end == 5000


@pytest.mark.slow
@pytest.mark.parametrize("dense", [False, True])
def test_a_save_may_see_the_state_before_a_jump(dense):
    def troughs(ts, times):
        events = [
            jc.Jumps(times, lambda t, y, _, i: y + 1, save="before"),
            jc.Jumps([1.5], lambda t, y, _, i: y + 10),
        ]
        options = {"events": events, "dense": dense, "method": jc.Tsit5(), "max_steps": 50}
        sol = jc.solve(lambda t, y, _: 2.0, 0.0, ts, **options)
        return jnp.append(sol.ys, sol.y_end)

    given = np.array([0, 1, 1, 1.5, 2]), np.array([0, 1, 1, 2.0])
    moves = np.array([0, 1, 0, 0, 0.0]), np.array([0, 5, 5, 0.0])
    ys, slopes = jax.jit(lambda: jax.jvp(troughs, given, moves))()
    assert_allclose(ys, [0, 3, 3, 16, 17, 18])
    assert_allclose(slopes, [0, 2, 0, 0, 0, 0], atol=1e-9)
