"""Events, against closed forms and SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.integrate import solve_ivp

import jaxcells as jc

pytestmark = pytest.mark.usefixtures("x64")

METHODS = [jc.Rosenbrock23(), jc.Rodas4(), jc.Rodas5P(), jc.Tsit5()]
POINT = np.array([1.0, 9.81, 0.8])  # the height, gravity and the restitution
TS = np.linspace(0, 2.5, 6)


def falling(t, y, p):
    return jnp.stack([y[1], -p[1]])


def ball(p, ts=TS, floor=0.0, direction=-1, **options):
    bounce = jc.Event(
        lambda t, y, p: y[0] - floor, lambda t, y, p: y.at[1].mul(-p[2]), direction=direction
    )
    options = {"method": jc.Tsit5()} | options
    return jc.solve(falling, jnp.stack([p[0] + floor, 0]), ts, p, events=bounce, **options)


def exact_ball(p, ts=TS, bounces=4):
    """The heights at `ts`, and the times of the first bounces."""
    height, g, e = p
    speeds = jnp.sqrt(2 * g * height) * e ** jnp.arange(bounces + 1)
    times = 2 * jnp.cumsum(speeds) / g - speeds[0] / g
    passed = (times[None] <= ts[:, None]).sum(1)
    left = times[passed] - ts
    return speeds[passed] * left - g * left**2 / 2, times[:bounces]


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS, ids=repr)
def test_a_bouncing_ball(method):
    sol = ball(POINT, method=method, max_events=6)
    (record,), (heights, times) = sol.events, exact_ball(POINT)
    assert sol.ok and sol.status == jc.Status.SUCCESS and record.count == 4 and sol.t_end == 2.5
    assert_allclose(sol.ys[:, 0], heights, atol=1e-9)
    assert_allclose(record.ts, [*times, np.nan, np.nan], rtol=1e-9)
    assert_allclose(record.ys[:4, 1], -np.sqrt(2 * 9.81) * 0.8 ** np.arange(4), rtol=1e-9)
    assert_allclose(record.ys[:4, 0], 0, atol=1e-14)
    assert_array_equal(sol.y_end, sol.ys[-1])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("transform", "method"),
    [(jax.jacfwd, jc.Rodas5P()), (jax.jacrev, jc.Rodas4()), (jax.hessian, jc.Tsit5())],
    ids=["forward", "reverse", "hessian"],
)
def test_derivatives_of_a_ball(transform, method):
    def solved(p):
        sol = ball(p, method=method, max_steps=100)
        return jnp.concatenate([sol.ys[:, 0], sol.events[0].ts[:4]])

    expected = jax.jit(transform(lambda p: jnp.concatenate(exact_ball(p))))(POINT)
    assert_allclose(jax.jit(transform(solved))(POINT), expected, rtol=1e-6, atol=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("method", [jc.Rodas5P(), jc.Tsit5()], ids=repr)
@pytest.mark.parametrize("direction", [-1, 0])
def test_endless_bouncing_is_a_failure(method, direction):
    @jax.jit
    def run(e, floor):
        p = jnp.array([1, 9.81, e])
        return ball(p, np.linspace(0, 50, 501), floor, direction, method=method, max_events=300)

    for e in (0.0, 1e-3, 0.5, 0.9):
        for floor in (0.0, 1.0, -1e3):
            sol = run(e, floor)
            assert sol.status == jc.Status.MAX_EVENTS and not sol.ok, (e, floor)
            assert np.nanmin(sol.ys[:, 0]) > floor - 1e-9 and np.isnan(sol.ys[-1]).all()


@pytest.mark.slow
def test_max_events_is_the_most_that_may_fire():
    assert ball(POINT, max_events=4).ok
    with pytest.raises(jc.SolveError, match="MAX_EVENTS.*Raise max_events"):
        ball(POINT, max_events=3)


@pytest.mark.slow
def test_members_of_a_batch_fire_their_own_number_of_times():
    """Integrate and fire. The second neuron never does, and the last fails."""

    def loss(tau, currents):
        def one(current):
            spike = jc.Event(
                lambda t, v, _: v - 1, lambda t, v, _: 0 * jnp.log(v - 0.9), direction=1
            )
            f = lambda t, v, _: (current - v) / tau  # noqa: E731
            return jc.solve(f, 0.0, [0, 5], events=spike, max_events=20, rtol=1e-8, atol=1e-10)

        sol = jax.vmap(one)(currents)
        return jnp.where(sol.ok, sol.y_end, 0).sum(), (sol.events[0].count, sol.status)

    def exact(tau, currents):
        periods = tau * jnp.log(currents / (currents - 1))
        return (currents * -jnp.expm1(-(5 % periods) / tau)).sum() - 0.5 * jnp.expm1(-5 / tau)

    run = jax.jit(jax.value_and_grad(loss, has_aux=True))
    (value, (counts, status)), slope = run(1.0, jnp.array([1.5, 0.5, 3, 100]))
    assert counts.tolist() == [4, 0, 12, 20] and status.tolist() == [0, 0, 0, jc.Status.MAX_EVENTS]
    assert_allclose([value, slope], jax.value_and_grad(exact)(1.0, jnp.array([1.5, 3])), rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("end", [12, -12])
def test_against_scipys_events(end):
    def f(t, y, _=None):
        return jnp.stack([y[1], 2 * (1 - y[0] ** 2) * y[1] - y[0]]) * np.sign(end)

    conditions = [lambda t, y, _=None: y[0] - 0.5 for _ in range(3)]
    for condition, direction in zip(conditions, (-1, 0, 1), strict=True):
        condition.direction = direction
    theirs = solve_ivp(
        jax.jit(f), (0, end), [2.0, 0], "DOP853", events=conditions, rtol=1e-10, atol=1e-10
    )
    events = [jc.Event(condition, direction=condition.direction) for condition in conditions]
    ours = jc.solve(f, jnp.array([2.0, 0]), [0, end], events=events, rtol=1e-9, atol=1e-9)
    for record, ts, ys in zip(ours.events, theirs.t_events, theirs.y_events, strict=True):
        assert record.count == len(ts) > 0
        assert_allclose(record.ts[: len(ts)], ts, rtol=1e-7)
        assert_allclose(record.ys[: len(ts)], ys, rtol=1e-6)


@pytest.mark.slow
def test_a_terminal_event():
    def landed(level):
        low = jc.Event(lambda t, y, _: y - level, terminal=True)
        return jc.solve(lambda t, y, _: -y, 1.0, [0, 0.5, 2], events=[low], rtol=1e-8, atol=1e-10)

    sol = landed(0.5)
    assert sol.ok and sol.status == jc.Status.EVENT
    assert_allclose(sol.ys, [1, np.exp(-0.5), np.nan], rtol=1e-7)
    assert_allclose([sol.t_end, sol.y_end], [np.log(2), 0.5], rtol=1e-7)
    assert_allclose(
        jax.jacrev(lambda c: (landed(c).t_end, landed(c).y_end))(0.5), [-2, 1], rtol=1e-6
    )


@pytest.mark.slow
def test_an_event_fires_neither_at_the_start_nor_twice_in_a_place():
    events = [
        jc.Event(lambda t, y, _: y[0]),
        jc.Event(lambda t, y, _: t - 1),
        jc.Event(lambda t, y, _: t),
    ]
    f = lambda t, y, _: jnp.stack([y[1], -y[0]])  # noqa: E731
    sol = jc.solve(f, jnp.array([0.0, 1]), [0, 10], events=events, stops=[1.0], rtol=1e-8)
    assert [record.count for record in sol.events] == [3, 1, 0]
    assert_allclose(sol.events[0].ts[:3], np.pi * np.arange(1, 4), rtol=1e-6)


def test_crossings_an_eighth_of_a_step_apart_are_found():
    @jax.jit
    def times(first):
        event = jc.Event(lambda t, y, _: (y - first) * (y - first - 0.125))
        sol = jc.solve(lambda t, y, _: 1.0, 0.0, [0, 1], events=event, dt0=1.0, method=jc.Tsit5())
        return sol.events[0].ts[:3]

    for first in np.linspace(0.01, 0.87, 30):
        assert_allclose(times(first), [first, first + 0.125, np.nan], rtol=1e-13)


@pytest.mark.slow
def test_events_at_one_time_all_fire_and_keep_their_own_derivatives():
    def ends(heights):
        floors = [
            jc.Event(
                lambda t, y, _, i=i: y[i, 0],
                lambda t, y, _, i=i: y.at[i, 1].mul(-0.8),
                direction=-1,
            )
            for i in range(2)
        ]
        y0 = jnp.stack([heights, 0 * heights], 1)
        f = lambda t, y, _: jax.vmap(falling, (None, 0, None))(t, y, POINT)  # noqa: E731
        return jc.solve(f, y0, TS, events=floors, method=jc.Tsit5()).ys[-1, :, 0]

    slope = jax.grad(lambda p: exact_ball(p)[0][-1])(POINT)[0]
    assert_allclose(jax.jacfwd(ends)(jnp.ones(2)), slope * np.eye(2), atol=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS[::2], ids=repr)
def test_a_dae_is_consistent_again_after_an_effect(method):
    """u′ = −v and v = u². When v falls to the level, u is doubled."""

    def solved(level):
        return jc.solve(
            lambda t, y, _: jnp.stack([-y[1], y[0] ** 2 - y[1]]),
            jnp.ones(2),
            [0, 1.5],
            mass_matrix=np.diag([1.0, 0]),
            events=jc.Event(lambda t, y, _: y[1] - level, lambda t, y, _: y.at[0].mul(2)),
            method=method,
            rtol=1e-6,
        ).y_end

    def exact(level):
        u = 1 / (2.5 - level**-0.5 / 2)
        return jnp.stack([u, u**2])

    assert_allclose(*(jax.jvp(f, (0.25,), (1.0,)) for f in (solved, exact)), rtol=2e-4)


@pytest.mark.slow
def test_events_with_fixed_steps_in_float32():
    with jax.enable_x64(False):
        sol = ball(jnp.float32(POINT), fixed_steps=2, direction=0)
    assert sol.ys.dtype == np.float32 and sol.events[0].count == 4
    assert_allclose(sol.ys[:, 0], exact_ball(POINT)[0], atol=1e-4)


@pytest.mark.parametrize(
    ("events", "error", "message"),
    [
        (lambda: jc.Event(lambda t, y, _: y[None]), ValueError, r"a vector.*got shape \(1, 2\)"),
        (lambda: jc.Event(lambda t, y, _: y, lambda t, y, _: y), TypeError, r"args, fired\), got"),
        (lambda: jc.Event(lambda t, y, _: t, terminal=-1), ValueError, "positive integer, got -1"),
        (lambda: jc.Jumps([1.0], max, save="both"), ValueError, '"before", got .both'),
        (lambda: jc.Event(lambda t, y, _: 1j * t), TypeError, "or booleans, got complex"),
        (lambda: jc.Event(lambda t, y, _: None), TypeError, "a vector, got None"),
        (lambda: jc.Event(lambda t, y: y[0]), TypeError, r"condition\(t, y, args\), got"),
        (lambda: jc.Event(lambda t, y, _: t, direction=2), ValueError, "-1, 0 or 1, got 2"),
        (lambda: jc.Event(lambda t, y, _: t, lambda t, y, _: t), ValueError, r"an effect.*\(2,\)"),
        (lambda: jc.Jumps([1.0], lambda t, y, _: y), TypeError, r"effect\(t, y, args, i\)"),
        (lambda: jc.Jumps(1.0, lambda t, y, _, i: y), ValueError, "vector of times"),
        (lambda: lambda t, y, _: y[0], TypeError, "an Event, a Jumps or a list"),
        (lambda: jc.Jumps([1.0], lambda t, y, _, i: y / 0), jc.SolveError, "an effect gave NaN"),
        (lambda: jc.Event(lambda t, y, _: jnp.sqrt(0.5 - t) + 1), jc.SolveError, "NOT_FINITE"),
    ],
)
def test_bad_events_are_named(events, error, message):
    with pytest.raises(error, match=message):
        jc.solve(lambda t, y, _: -y, jnp.ones(2), [0, 1], events=events(), method=jc.Tsit5())


@pytest.mark.slow
def test_who_refuses_events():
    with pytest.raises(ValueError, match="both adjoint and events"):
        ball(POINT, adjoint=jc.InterpolatingAdjoint())
    for option in ({"events": []}, {"max_events": 3}, {"dense": True}):
        with pytest.raises(TypeError, match=f"got .'{next(iter(option))}'"):
            jc.NeuralODE(jnp.tanh, **option)
