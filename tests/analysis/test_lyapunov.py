import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcells as jc
from tests.analysis.systems import DECAY, HENON, LORENZ, Flow, Map, linear


def silence(*shape):
    return np.zeros((*shape, 1), np.float32)


def test_henon_and_an_orbit_that_escapes():
    starts = np.array([[0.1, 0.1], [0.3, 0.0], [9.0, 9.0]], np.float32)
    got = np.asarray(jc.lyapunov_exponents(HENON, {}, starts, silence(20_000)))
    np.testing.assert_allclose(got[:2], [[0.419, -1.623]] * 2, atol=0.01)
    np.testing.assert_allclose(got[:2].sum(1), np.log(0.3), atol=1e-4)
    assert np.isnan(got[2]).all()


@pytest.mark.parametrize("k", [2, 4])
def test_singular_map_whose_first_axes_are_the_weakest(k):
    cell = Map(linear(np.diag([0, 0.2, -0.5, 1.5])), 4)
    got = np.asarray(jc.lyapunov_exponents(cell, {}, None, silence(2000), k=k))
    np.testing.assert_allclose(got[:3], np.log([1.5, 0.5, 0.2])[:k], atol=3e-3)
    assert got.shape == (k,)
    assert (got[3:] < -12).all()


def test_each_sequence_drives_its_own_orbit():
    xs = np.random.default_rng(0).uniform(0.5, 2, (3, 50, 1)).astype(np.float32)
    xs[2, 7] = 0
    got = jc.lyapunov_exponents(Map(lambda s, x: x * s, 1), {}, None, xs)
    np.testing.assert_allclose(got, [*np.log(xs[:2]).mean(1), [-np.inf]], atol=1e-6)


def test_timed_cell_is_per_step():
    got = jc.lyapunov_exponents(DECAY, {}, None, silence(2, 2000), dt=np.array([0.5, 2.0]))
    np.testing.assert_allclose(got, [[-0.5, -1], [-2, -4]], atol=3e-3)


@pytest.mark.slow
def test_stiff_linear_field_is_per_unit_of_time():
    field = Flow(linear([[-900, 0, 0], [1, -60, 0], [2, 3, 0.5]]), 3)
    got = jc.lyapunov_exponents(field, {}, None, silence(2, 300), k=2, dt=np.array([1.0, 2.0]))
    np.testing.assert_allclose(got, [[0.5, -60]] * 2, atol=0.02)


@pytest.mark.slow
def test_lorenz():
    got = jc.lyapunov_exponents(LORENZ, {}, np.array([-5.0, -7.0, 20.0]), silence(1000))
    np.testing.assert_allclose(got, [0.906, 0, -14.572], atol=0.03)
    np.testing.assert_allclose(np.sum(got), -(10 + 1 + 8 / 3), atol=1e-3)


@pytest.mark.slow
def test_time_runs_on_across_the_inputs_of_a_field():
    class Forced(Flow):
        def derivative(self, params, state, x, *, t):
            return self.function(state, t)

    field = Forced(lambda s, t: -t * s, 1)
    got = jax.jit(lambda dt: jc.lyapunov_exponents(field, {}, None, silence(4), dt=dt, t=3.0))
    np.testing.assert_allclose(got(0.5), [-4], rtol=1e-5)  # the mean of −t from 3 to 5
    assert jnp.isnan(got(-0.5)).all()


def test_bad_input():
    for k, message in ((3, "at most 2"), (0, "positive integer")):
        with pytest.raises(ValueError, match=message):
            jc.lyapunov_exponents(HENON, {}, None, silence(4), k=k)
    with pytest.raises(ValueError, match="T ≥ 1"):
        jc.lyapunov_exponents(HENON, {}, None, silence(0))
    with pytest.raises(TypeError, match="keyword 'dt'"):
        jc.lyapunov_exponents(HENON, {}, None, silence(4), dt=0.1)
    with pytest.raises(ValueError, match="dt to be positive"):
        jc.lyapunov_exponents(LORENZ, {}, None, silence(4), dt=0.0)
