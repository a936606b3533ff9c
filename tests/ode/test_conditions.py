"""Conditions of events: however they are spelled, however they cross, and as vectors."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

import jaxcells as jc

pytestmark = [pytest.mark.usefixtures("x64"), pytest.mark.slow]

TIGHT = {"method": jc.Tsit5(), "rtol": 1e-8, "atol": 1e-10}


def in_a_loop(y, c):
    return lax.while_loop(lambda s: s[0] < 1, lambda s: (1, jnp.sign(y - c)), (0, 0 * y))[1]


# Each is positive or true while y > c.
SPELLINGS = {
    "plain": lambda y, c: y - c,
    "quotient": lambda y, c: jnp.log(y / c),
    "cube": lambda y, c: (y - c) ** 3,
    "product": lambda y, c: (y - c) * (y - c) * (y - c),
    "cube root": lambda y, c: jnp.cbrt(y - c),
    "clip": lambda y, c: jnp.clip(y - c, -1e-3, 1e-3),
    "one-sided": lambda y, c: jnp.maximum(y - c, 0),
    "kink": lambda y, c: jnp.where(y > c, y - c, 3 * (y - c)),
    "sigmoid": lambda y, c: jax.nn.sigmoid(1e6 * (y - c)) - 0.5,
    "boolean": lambda y, c: y > c,
    "logic": lambda y, c: ~((y <= c) | (y > 7)),
    "clipped boolean": lambda y, c: jnp.clip(y, c, 2) > c,
    "where": lambda y, c: jnp.where(y > c, 1, -1),
    "cond": lambda y, c: lax.cond(y > c, lambda: y, lambda: -y),
    "sign": lambda y, c: jnp.sign(y - c),
    "cast": lambda y, c: (y > c) - 0.5,
    "heaviside": lambda y, c: jnp.heaviside(y - c, 0.3) - 0.5,
    "floor": lambda y, c: jnp.floor(y / c) - 0.5,
    "jump with a slope": lambda y, c: y - jnp.where(y > c, 0, 2),
    "argmax": lambda y, c: jnp.argmax(jnp.stack([c, y])) - 0.5,
    "hidden": in_a_loop,
    "no tangent": lambda y, c: lax.stop_gradient(y - c),
}
REFUSED = "hidden", "no tangent"


def test_one_condition_in_many_words():
    """y = exp(−k t) falls to c at −log(c) / k. One solve has them all, and `chosen` arms one."""

    def when(p, chosen):
        def armed(i, condition):
            return jc.Event(lambda t, y, _: condition(y[i], p[1]), direction=-1, terminal=True)

        events = [armed(*pair) for pair in enumerate(SPELLINGS.values())]
        rates = jnp.where(jnp.arange(len(events)) == chosen, p[0], 0)
        y0 = jnp.ones(len(events))
        return jc.solve(lambda t, y, _: -rates * y, y0, [0, 3], events=events, **TIGHT).t_end

    run = jax.jit(lambda chosen: jax.jvp(lambda p: when(p, chosen), (p,), (np.array([1, 0.1]),)))
    k, c = p = np.array([1.3, 0.4])
    for i, name in enumerate(SPELLINGS):
        slope = np.nan if name in REFUSED else np.log(c) / k**2 - 0.1 / (c * k)
        assert_allclose(run(i), [-np.log(c) / k, slope], rtol=1e-6, err_msg=name)


def test_a_steep_condition_fires_once_in_float32():
    def count(c):
        event = jc.Event(
            lambda t, y, _: jax.nn.sigmoid(1000 * (y[0] - c)) - 0.5, lambda t, y, _: y.at[1].add(1)
        )
        y0 = np.float32([11, 0])
        return jc.solve(lambda t, y, _: 10 - y, y0, [0, 3], events=event, method=jc.Tsit5()).events

    assert_array_equal(jax.vmap(count)(np.linspace(10.1, 10.9, 99, dtype=np.float32))[0].count, 1)


def test_second_derivative_where_the_condition_has_no_slope():
    def when(c):
        event = jc.Event(lambda t, y, _: SPELLINGS["product"](y, c), terminal=True)
        return jc.solve(lambda t, y, _: -y, 1.0, [0, 3], events=event, **TIGHT).t_end

    assert_allclose(jax.jit(jax.jacfwd(jax.jacfwd(when)))(0.4), 1 / 0.4**2, rtol=1e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_two_crossings_are_found_however_close(dtype):
    @jax.jit
    def times(a, b):
        def parabola(t, y, _):
            return (y - a) * (y - b)

        events = [
            *(jc.Event(parabola, direction=direction) for direction in (0, -1, 1)),
            jc.Event(lambda t, y, _: (t > a) & (t < b)),
        ]
        sol = jc.solve(lambda t, y, _: 1.0, dtype(0), [0, 10], events=events, method=jc.Tsit5())
        return sol.ok, [record.ts[:3] for record in sol.events]

    for a in np.linspace(0.01, 8.7, 23, dtype=dtype):
        for gap in (1, 1e-2, 1e3 * np.finfo(dtype).eps * a):
            ok, found = times(a, b := dtype(a + gap))
            pair = [a, b, np.nan]
            right = [pair, [a, np.nan, np.nan], [b, np.nan, np.nan], pair]
            assert ok
            assert_allclose(found, right, rtol=200 * np.finfo(dtype).eps)


def test_steps_resolve_a_condition_that_is_faster_than_the_state():
    @jax.jit
    def counts(w):
        events = [
            jc.Event(lambda t, y, _: jnp.cos(w * t) - 0.99, direction=1),
            jc.Event(lambda t, y, _: (jnp.sin(w * t / 2) < 0) & (y > 0), direction=1),
        ]
        options = {"events": events, "max_events": 400, "method": jc.Tsit5(), "dt0": 30.0}
        sol = jc.solve(lambda t, y, _: -0.01 * y, 1e-3, [0, 30.1], **options)
        return [record.count for record in sol.events]

    for periods in (1, 3, 9, 30, 64, 90, 360):
        w = 2 * np.pi * periods / 30
        turns = 30.1 * periods / 30
        assert counts(w) == [int(turns + np.arccos(0.99) / (2 * np.pi)), int(turns / 2 + 0.5)]


def test_an_algebraic_variable_crosses_after_a_restart_and_at_a_stop():
    """u′ = −u and v = u, plus 2 from the stop on. u is refilled whenever v falls to a half."""

    def solved(stop):
        def f(t, y, _):
            return jnp.stack([-y[0], y[0] + jnp.where(t > stop, 2.0, 0) - y[1]])

        events = [
            jc.Event(lambda t, y, _: y[1] - 0.5, lambda t, y, _: y.at[0].set(1.0)),
            jc.Event(lambda t, y, _: y[1] - 0.7, direction=1),  # Only the effect carries it over.
            jc.Event(lambda t, y, _: y[1] - 1.5, terminal=True),
            jc.Jumps(stop[None], lambda t, y, _, i: y.at[0].mul(1.01)),
        ]
        options = {"mass_matrix": [1, 0], "stops": stop[None], "method": jc.Rodas4(), "rtol": 1e-6}
        sol = jc.solve(f, jnp.ones(2), [0, 9], events=events, **options)
        return sol.t_end, jnp.stack([record.count for record in sol.events])

    t_end, slope, counts = jax.jit(lambda s: jax.jvp(solved, (s,), (1.0,), has_aux=True))(5.0)
    assert counts.tolist() == [7, 0, 1, 1]
    assert_allclose([t_end, slope], [5, 1])


def test_crossings_that_rounding_parts_are_a_tie():
    def spike(i):
        def reset(t, y, _):
            return y.at[i].set(0).at[1 - i].add(0.2)

        return jc.Event(lambda t, y, _: y[i] - 1, reset, direction=1)

    @jax.jit
    def spikes(lead):
        y0, events = jnp.stack([0, lead]), [spike(0), spike(1)]
        sol = jc.solve(lambda t, y, _: 2 - y, y0, [0, 1], events=events, **TIGHT)
        return [record.ts[0] for record in sol.events]

    for lead in (0.0, 5e-15, -5e-15):
        assert_allclose(spikes(lead), np.log(2), rtol=1e-7)
    assert np.isnan(spikes(1e-9)[0])  # The other's effect has carried it across.


@pytest.mark.parametrize("boolean", [False, True])
def test_an_event_fires_where_it_leaves_its_zero(boolean):
    @jax.jit
    def bounces(height, speed, kick):
        condition = (lambda t, y, _: y[0] > 0) if boolean else (lambda t, y, _: y[0])
        events = [
            jc.Event(condition, lambda t, y, _: y.at[1].mul(-0.8), direction=-1),
            jc.Event(condition, direction=-1),
            jc.Jumps(kick[None], lambda t, y, _, i: jnp.array([0, -2.0])),
        ]
        y0, options = jnp.stack([height, speed]), {"method": jc.Tsit5(), "dt0": 9.0}
        sol = jc.solve(
            lambda t, y, _: jnp.stack([y[1], -10]), y0, [0, 0.25], events=events, **options
        )
        return sol.status, sol.events[0].ts[:2], sol.events[1].ts[0]

    for given, right in [
        ((0.0, -1.0, np.inf), ([0, 0.16], 0.16)),
        ((0.0, 1.0, np.inf), ([0.2, np.nan], 0.2)),
        ((5.0, 0.0, 0.1), ([0.1, np.nan], np.nan)),
    ]:
        status, *found = bounces(*given)
        assert status == jc.Status.SUCCESS
        assert_allclose(np.hstack(found), np.hstack(right), rtol=1e-12)
    assert bounces(0.0, 0.0, np.inf)[0] == jc.Status.MAX_EVENTS
    for speed in (1e-3, 1e-7):
        status, found, _ = bounces(0.0, speed, np.inf)
        assert status == jc.Status.MAX_EVENTS
        assert_allclose(found, [0.2 * speed, 0.36 * speed], rtol=1e-6)


def test_an_effect_makes_another_event_fire():
    """At the wall, y turns back. So it leaves the zero of the second event, which counts."""
    events = [
        jc.Event(lambda t, y, _: y[0] - 1, lambda t, y, _: y.at[1].mul(-1), direction=1),
        jc.Event(lambda t, y, _: y[0] - 1, lambda t, y, _: y.at[1].mul(2), direction=-1),
    ]
    f, y0 = lambda t, y, _: jnp.stack([y[1], 0]), jnp.array([0, 0.7])
    sol = jc.solve(f, y0, [0, 2], events=events, method=jc.Tsit5())
    assert [record.count for record in sol.events] == [1, 1]
    assert_allclose(sol.y_end, [1 - 1.4 * (2 - 1 / 0.7), -1.4])


@pytest.mark.parametrize(("transform", "boolean"), [(jax.jacfwd, False), (jax.jacrev, True)])
def test_a_vector_of_balls_of_which_two_tie(transform, boolean):
    def solved(heights):
        floors = jc.Event(
            lambda t, y, _: y[0] > 0 if boolean else y[0],
            lambda t, y, _, fired: (y[0], jnp.where(fired, -0.8 * y[1], y[1])),
            direction=-1,
            terminal=4,
        )
        f, y0 = lambda t, y, _: (y[1], jnp.full(3, -2.0)), (heights, 0 * heights)
        sol = jc.solve(f, y0, [0, 2, 9], events=floors, max_events=5, method=jc.Tsit5())
        return sol.ys[0][1], sol

    def exact(heights):
        age = 2 - jnp.sqrt(heights)
        return 1.6 * jnp.sqrt(heights) * age - age**2

    heights = jnp.array([0.81, 2.25, 0.81])
    run = jax.jit(transform(solved, has_aux=True))
    for given in (jnp.array([1, 2.25, 1]), heights):  # With the first, every zero is hit exactly.
        slopes, sol = run(given)
        assert_allclose(slopes, jax.jacfwd(exact)(given), atol=1e-9)
    assert sol.status == jc.Status.EVENT
    assert_allclose(sol.events[0].ts, [0.9, 1.5, 2.34, 3.492, np.nan])
    assert_array_equal(sol.events[0].fired, [[1, 0, 1], [0, 1, 0], [1, 0, 1], [1, 0, 1], [0, 0, 0]])


def test_too_many_rows_are_refused_at_once():
    with pytest.raises(ValueError, match="records of the events would take.*Lower max_events"):
        event = jc.Event(lambda t, y, _: y[0])
        jc.solve(lambda t, y, _: -y, jnp.ones(1000), [0, 1], events=event, max_events=10**9)
