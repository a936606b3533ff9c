"""`dense=True`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxcells as jc

pytestmark = pytest.mark.usefixtures("x64")


def rotating(rate, ts=(0.0, 3.0), **options):
    options = {"rtol": 1e-8, "atol": 1e-10, "max_steps": 500, "dense": True} | options
    return jc.solve(lambda t, y, k: {"z": 1j * k * y["z"]}, {"z": 1 + 0j}, ts, rate, **options)


@pytest.mark.parametrize("options", [{}, {"method": jc.Tsit5()}, {"fixed_steps": 100}], ids=str)
@pytest.mark.parametrize("end", [3.0, -3.0])
@pytest.mark.slow(newest=True)
def test_values_within_the_span_and_nan_outside(end, options):
    sol, ts = rotating(2.0, (0.0, end), **options), np.linspace(0, end, 12).reshape(3, 4)
    assert isinstance(sol, jc.Solution) and sol.events == () and sol.t_end == end
    assert_allclose(sol.evaluate(ts)["z"], np.exp(2j * ts), atol=1e-6)
    assert_allclose(sol.ys["z"], np.exp([0, 2j * end]), atol=1e-6)
    assert sol.evaluate(end / 2)["z"].shape == ()
    assert np.isnan(sol.evaluate([-0.01 * end, 1.01 * end, np.nan, np.inf])["z"]).all()


@pytest.mark.slow
@pytest.mark.parametrize("transform", [jax.grad, jax.hessian])
def test_derivatives_in_the_parameter_and_the_time(transform):
    got = jax.jit(transform(lambda p: rotating(p[0], method=jc.Tsit5()).evaluate(p[1])["z"].real))
    for point in np.array([[2.0, 1.3], [2, 3]]):
        assert_allclose(got(point), transform(lambda p: jnp.cos(p[0] * p[1]))(point), atol=1e-4)


@pytest.mark.slow
def test_a_batched_solution():
    rates, ts = np.array([1.0, 2, np.nan]), np.array([0.5, 2])
    sol = jax.jit(jax.vmap(rotating))(rates)
    assert_allclose(sol.evaluate(ts)["z"], np.exp(1j * np.outer(rates, ts)), atol=1e-6)


@pytest.mark.slow
def test_with_jumps_and_a_terminal_event():
    events = [
        jc.Jumps([0.0, 1], lambda t, y, _, i: y + 1),
        jc.Event(lambda t, y, _: t - 2, terminal=True),
    ]
    sol = jc.solve(lambda t, y, _: 1.0, 0.0, [0, 1, 3], events=events, dense=True)
    assert_allclose(sol.evaluate([0, 0.999, 1, 2, 2.001]), [1, 1.999, 3, 4, np.nan])
    assert_allclose(sol.ys, [1, 3, np.nan])


@pytest.mark.slow
def test_an_algebraic_variable_is_within_the_tolerance():
    f = lambda t, y, _: jnp.stack([-0.01 * y[0], y[1] - jnp.sin(3 * t)])  # noqa: E731
    sol = jc.solve(f, np.array([1.0, 0]), [0, 10], mass_matrix=np.diag([1.0, 0]), dense=True)
    ts = np.linspace(0, 10, 201)
    assert_allclose(sol.evaluate(ts)[:, 1], np.sin(3 * ts), atol=1e-2)


@pytest.mark.slow
def test_large_times_keep_their_digits_in_float32():
    with jax.enable_x64(False):
        sol = jc.solve(lambda t, y, _: -y, 1.0, 1.7e9 + np.array([5.0, 7]), dense=True)
        assert_allclose(sol.evaluate(1.7e9 + 6), np.exp(-1), rtol=1e-3)


@pytest.mark.slow
def test_without_it():
    plain = jc.solve(lambda t, y, _: -y, 1.0, [0, 1])
    assert isinstance(plain, jc.Solution) and plain.events == ()
    with pytest.raises(ValueError, match="dense=True"):
        jc.solve(lambda t, y, _: -y, 1.0, [0, 1], events=[]).evaluate(0.5)


@pytest.mark.slow
@pytest.mark.parametrize("method", [jc.Tsit5(), jc.Rodas5P()], ids=str)
def test_a_solve_that_reads_another_needs_few_more_steps_for_its_derivative(method):
    options = {"method": method, "rtol": 1e-8, "atol": 1e-8, "max_steps": 1000}

    def filtered(amplitude):
        y0 = jnp.stack([amplitude, 0])
        first = jc.solve(
            lambda t, y, _: y[::-1] * np.array([1, -1]), y0, [0, 20], dense=True, **options
        )
        second = jc.solve(lambda t, y, s: s.evaluate(t)[0] - y, 0.0, [0, 20], first, **options)
        return second.ys[-1], second.stats.accepted

    both = jax.jit(lambda a: jax.jvp(filtered, (a,), (1.0,), has_aux=True))
    plain = filtered(1.0)[1]
    for amplitude in (1.0, 0.0):  # At rest, only the derivative oscillates.
        _, slope, steps = both(amplitude)
        assert_allclose(slope, (np.cos(20) + np.sin(20) - np.exp(-20)) / 2, atol=3e-7)
        assert steps < 3 * plain


@pytest.mark.slow
def test_a_solve_that_reads_another_sees_its_event_move():
    """The first runs backwards, and is read with a lag."""
    options = {"method": jc.Tsit5(), "rtol": 1e-7, "max_steps": 200}
    refill = jc.Event(lambda t, y, _: y - 0.5, lambda t, y, _: y + 0.5)

    def area(k, lag):
        given = {"events": refill, "dense": True, **options}
        first = jc.solve(lambda t, y, _: k * y, 1.0, [0, -1.2], **given)
        second = jc.solve(lambda t, y, _: first.evaluate(-t - lag), 0.0, [0, 1], **options)
        return second.ys[-1]

    def exact(k, lag):
        return (jnp.exp(-k * lag) + 0.5 - 2 * jnp.exp(-k * (1 + lag))) / k

    found, expected = (jax.jit(jax.grad(f, (0, 1)))(1.0, 0.1) for f in (area, exact))
    assert_allclose(found, expected, atol=1e-5)


@pytest.mark.slow
def test_the_probes_of_a_path_do_not_jump_at_its_knots():
    """A stiff variable would have to resolve each jump."""
    times = np.linspace(0, 10, 21)

    def follower(values):
        path = jc.Path(times, values, kind="cubic")
        sol = jc.solve(lambda t, y, _: 1e6 * (path(t) - y), values[0], [0, 10], rtol=1e-6)
        return sol.ys[-1], sol.stats.accepted

    values = np.random.default_rng(0).normal(size=21)
    _, slope, steps = jax.jvp(follower, (values,), (values,), has_aux=True)
    assert_allclose(slope, values[-1], rtol=1e-4)
    assert steps < 2 * follower(values)[1]
