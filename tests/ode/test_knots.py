"""The knots of a `Path` become stops."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose

import jaxcells as jc
from jaxcells.ode import solve as solving

pytestmark = pytest.mark.usefixtures("x64")

TIMES, PULSE = np.array([0, 0.7, 0.701]), np.array([0.0, 1000, 0])
TSIT5 = {"method": jc.Tsit5()}


def driven(t, y, path):
    return path(t)


@pytest.fixture
def stops_of(monkeypatch):
    """The finite stops that a solve of `f` would use. Nothing is solved."""

    class Found(Exception):
        pass

    def spy(static, saves, inputs, times):
        raise Found([] if times.stops is None else times.stops.times)

    def stops_of(f, y0=0.0, **options):
        with pytest.raises(Found) as found:
            jc.solve(f, y0, [0, 2], jc.Path(TIMES, PULSE), **TSIT5, **options)
        stops = np.asarray(found.value.args[0])
        return stops[np.isfinite(stops)]

    monkeypatch.setattr(solving, "_solve", spy)
    return stops_of


@pytest.mark.slow
def test_the_ways_to_reach_a_path(stops_of):
    path = jc.Path(np.append(TIMES, np.nan), np.append(PULSE, 0))
    inner = jax.jit(lambda t, y: path(t) - y)
    for f in (
        driven,
        lambda t, y, _: path(t),
        lambda t, y, _: inner(t, y),
        lambda t, y, _: inner(t, y),  # The trace is cached by now.
        lambda t, y, path: path(t) + path.derivative(t),
        lambda t, y, path: jax.checkpoint(path)(t),
        lambda t, y, path: jax.lax.cond(y < 1, path, jnp.sin, t),
        lambda t, y, path: jax.lax.fori_loop(0, 2, lambda _, total: total + path(t), y),
        lambda t, y, path: jax.grad(path)(t),
        lambda t, y, path: jax.jvp(path, (t,), (y,))[1],
        lambda t, y, path: jc.Path(path.times, PULSE * y)(t),
    ):
        assert_allclose(stops_of(f), TIMES)
    field = jc.CTRNN(1, 1)
    params, h = jc.setup(jax.random.key(0), field, float)
    f = jc.ode_function(field, jc.Path(TIMES, PULSE[:, None]))
    assert_allclose(stops_of(lambda t, h, _: f(t, h, params), h), TIMES)
    assert_allclose(stops_of(driven, np.float32(0), stops=[0.5]), [0, 0.5, 0.7, 0.701])
    with jax.disable_jit():
        assert_allclose(stops_of(driven), TIMES)


@pytest.mark.slow
def test_many_paths_or_times_at_once(stops_of):
    paths = jax.vmap(jc.Path)(np.array([[0, 1.0], [0.5, np.inf]]), np.ones((2, 2)))
    assert_allclose(stops_of(lambda t, y, _: jax.vmap(lambda p: p(t))(paths).sum()), [0, 0.5, 1])
    stops = stops_of(lambda t, y, path: path((np.array([1, 2]) - t) / 2).sum())
    expected = np.sort([1 - 2 * TIMES, 2 - 2 * TIMES], None)
    assert_allclose(stops, expected, rtol=1e-13)


def test_a_lookup_table_needs_no_stops(stops_of):
    for f in (
        lambda t, y, path: path(y) + path(0.5) * t,
        lambda t, y, path: jax.lax.cond(t < 1, lambda: path(y), lambda: t),
    ):
        assert not len(stops_of(f))


@pytest.mark.parametrize(
    "f",
    [
        lambda t, y, path: path(t - y),
        lambda t, y, path: jc.Path(TIMES + y, PULSE)(t),
        lambda t, y, path: jax.lax.fori_loop(0, 99, lambda _, total: total + path(t), y),
    ],
    ids=["state", "moving knots", "loop"],
)
def test_knots_that_cannot_be_found(f, stops_of):
    with pytest.raises(ValueError, match="Pass the times at which they are met in stops"):
        stops_of(f)
    assert_allclose(stops_of(f, stops=[1.0]), [1])


def test_a_path_in_a_condition(stops_of):
    reached = jc.Event(lambda t, y, path: path(t) - y)
    assert_allclose(stops_of(lambda t, y, _: -y, events=reached), TIMES)
    with pytest.raises(ValueError, match="not affine"):
        stops_of(driven, events=jc.Event(lambda t, y, path: path(t * t)))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, TSIT5 | {"fixed_steps": 1}], ids=["Rodas5P", "fixed"])
def test_a_short_pulse_is_seen_in_both_directions(options):
    path = jc.Path(np.append(TIMES, np.nan), np.append(PULSE, 7), kind="hold")
    for ts, expected in (([0, 0.7005, 2], [0, 0.5, 1]), ([2, 0.7005, 0], [0, -0.5, -1])):
        assert_allclose(jc.solve(driven, 0.0, ts, path, **options).ys, expected, atol=1e-9)


@pytest.mark.slow
def test_derivatives_in_ragged_times_values_and_a_delay():
    times = np.array([[0.1, 0.7, 0.701], [0.2, 1.5, np.nan], [0.2, 0.1, 0.3]]) - 1000
    values = np.array([[1, 1000, 2], [3, 1, np.nan], [1, 1, 1]])

    def solved(times, values, delay):
        path = jc.Path(times, values, kind="hold")
        options = TSIT5 | {"rtol": 1e-8, "atol": 1e-10}
        return jc.solve(lambda t, y, _: path(t - delay) - y, 0.0, [0, 2], **options).ys[-1]

    def exact(times, values, delay):
        real = ~jnp.isnan(times[1:])
        ages = 2 - jnp.where(real, times[1:], -1000) - delay
        jumps = jnp.where(real, jnp.diff(values), 0)
        return values[0] * (1 - np.exp(-2)) + jumps @ (1 - jnp.exp(-ages))

    got, expected = (
        jax.jit(jax.vmap(jax.value_and_grad(f, (0, 1, 2)), (0, 0, None)))(times, values, 1000.0)
        for f in (solved, exact)
    )
    jax.tree.map(lambda a, b: assert_allclose(a[:2], b[:2], 1e-6, 1e-8), got, expected)
    assert np.isnan(got[0][2]) and all(np.isnan(leaf[2]).any() for leaf in got[1])


@pytest.mark.slow
def test_a_knot_that_ties_or_is_searched_for_keeps_its_own_derivative():
    def step(time, height):
        return jc.Path(jnp.stack([-1, time]), np.array([0, height]), kind="hold")

    def total(times):
        first, second, squared = step(times[0], 1.0), step(times[1], 5.0), step(times[2], 2.0)
        f = lambda t, y, _: first(t) + second(t) + squared(t * t)  # noqa: E731
        return jc.solve(f, 0.0, [0, 2], **TSIT5).ys[-1]

    def dosed(times):
        dose, path = jc.Jumps(times[:1], lambda t, y, _, i: y + 1), step(times[1], 5.0)
        return jc.solve(driven, 0.0, [0, 2], path, events=dose, **TSIT5).ys[-1]

    times = jnp.array([[1, 1, 1], [0.5, 1, 2.25]])
    assert_allclose(jax.vmap(jax.grad(total))(times), [[-1, -5, -1], [-1, -5, -2 / 3]], rtol=1e-6)
    assert_allclose(jax.grad(dosed)(jnp.ones(2)), [0, -5], atol=1e-6)


@pytest.mark.slow
def test_the_continuous_adjoint_differentiates_values_and_refuses_times():
    def solved(times, values):
        options = TSIT5 | {"adjoint": jc.InterpolatingAdjoint()}
        return jc.solve(driven, 0.0, [0, 2], jc.Path(times, values), **options).ys[-1]

    times = np.append(TIMES, np.inf)
    gradient = jax.jit(jax.grad(solved, 1))(times, np.append(PULSE, 0))
    assert_allclose(gradient, [0.35, 0.3505, 1.2995, 0], rtol=1e-6)
    with pytest.raises(TypeError, match="with respect to stops"):
        jax.eval_shape(jax.grad(solved), TIMES, PULSE)


@pytest.mark.slow
def test_on_a_mesh():
    def solved(times, delay):
        path = jc.Path(times, np.ones(40))
        return jc.solve(lambda t, y, _: path(t - delay), 0.0, [0, 1], **TSIT5).ys[-1]

    with jax.set_mesh(jax.make_mesh((4,), ("b",), axis_types=(jax.sharding.AxisType.Explicit,))):
        times, delays = jax.device_put((np.tile(np.arange(40.0), (4, 1)), np.zeros(4)), P("b"))
        for function in (
            jax.vmap(solved),
            jax.shard_map(jax.vmap(solved), out_specs=P("b")),
            lambda _, t: jc.Path(np.arange(40), np.ones(40))(t),
        ):
            assert jax.eval_shape(function, times, delays).sharding.spec == P("b")


@pytest.mark.slow
def test_knots_do_not_count_against_max_steps():
    times, values = np.linspace(0, 1, 10_000), np.random.default_rng(0).normal(size=10_000)
    sol = jc.solve(driven, 0.0, [0, 1], jc.Path(times, values), **TSIT5)
    assert_allclose(sol.ys[-1], np.trapezoid(values, times), atol=1e-12)
    assert sol.stats.accepted < 10_010


@pytest.mark.slow
def test_knots_that_the_state_is_too_coarse_for():
    def solved(times):
        path = jc.Path(times, [0, 1], kind="hold")
        return jc.solve(driven, np.float32(0), 1.7e9 + np.array([0, 9]), path, **TSIT5).status

    with pytest.raises(ValueError, match="float32 resolves"):
        solved(1.7e9 + np.array([1, 5]))
    assert jax.jit(solved)(1.7e9 + np.array([1, 5])) == jc.Status.BAD_TIMES
