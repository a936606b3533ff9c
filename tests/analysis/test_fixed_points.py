import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcells as jc
from tests.analysis.systems import DECAY, HENON, LORENZ, ZERO, Flow, Map, drawn, linear


def guesses(size, spread=2.0):
    return np.random.default_rng(0).uniform(-spread, spread, (40, size)).astype(np.float32)


def in_order(points):
    points = jax.device_get(points)
    return jax.tree.map(lambda part: part[np.argsort(points.states[:, 0])], points)


def test_henon_has_two_saddles():
    points = in_order(jc.fixed_points(HENON, {}, guesses(2), ZERO))
    x = np.sort(np.roots([1.4, 0.7, -1]))
    np.testing.assert_allclose(points.states, np.stack([x, 0.3 * x], 1), atol=1e-6)
    expected = [sorted(np.roots([1, 2.8 * v, -0.3]), key=abs, reverse=True) for v in x]
    np.testing.assert_allclose(points.eigenvalues, expected, atol=1e-5)
    assert not points.stable.any()
    assert points.residuals.max() < 1e-6


def test_lorenz(x64):
    points = in_order(jc.fixed_points(LORENZ, {}, guesses(3, 30).astype(float), ZERO))
    r = np.sqrt(72)
    np.testing.assert_allclose(points.states, [[-r, -r, 27], [0, 0, 0], [r, r, 27]], atol=1e-12)
    leading = points.eigenvalues[:, 0].real
    np.testing.assert_allclose(leading, [0.0940, (np.sqrt(1201) - 11) / 2, 0.0940], atol=1e-4)
    assert not points.stable.any()


@pytest.mark.slow
def test_a_cell_is_judged_by_modulus_and_a_field_by_real_part():
    matrix, x = np.array([[-2.0, 1.0], [0.0, -0.5]]), np.ones(1, np.float32)
    cell = jc.fixed_points(Map(linear(matrix), 2), {}, None, x)
    field = jc.fixed_points(Flow(linear(matrix), 2), {}, None, x)
    np.testing.assert_allclose(cell.states, [np.linalg.solve(np.eye(2) - matrix, [1, 1])], 1e-6)
    np.testing.assert_allclose(field.states, [np.linalg.solve(-matrix, [1, 1])], 1e-6)
    np.testing.assert_allclose(cell.eigenvalues, [[-2, -0.5]])
    np.testing.assert_allclose(field.eigenvalues, [[-0.5, -2]])
    assert (cell.stable.tolist(), field.stable.tolist()) == ([False], [True])


def test_slow_points_are_not_fixed_whatever_the_time_scale():
    field, starts = Flow(lambda s, x: 1e-8 * (s**2 + x), 1), guesses(1)
    starts[0] = np.nan
    none = jc.fixed_points(field, {}, starts, ZERO + 1e-4)
    assert [part.shape for part in none] == [(0, 1), (0,), (0, 1), (0,)]
    two = in_order(jc.fixed_points(field, {}, starts, ZERO - 1e-4))
    np.testing.assert_allclose(two.states, [[-0.01], [0.01]], rtol=1e-5)
    assert two.stable.tolist() == [True, False]


def test_a_pitchfork_has_one_point_until_it_splits():
    cell = Map(lambda s, gain: jnp.tanh(gain * s), 1)
    assert jc.fixed_points(cell, {}, guesses(1), ZERO + 1).stable.tolist() == [False]
    split = in_order(jc.fixed_points(cell, {}, guesses(1), ZERO + 2))
    np.testing.assert_allclose(split.states[:, 0], [-0.957504, 0, 0.957504], atol=1e-6)
    assert split.stable.tolist() == [True, False, True]


@pytest.mark.slow
def test_a_stiff_relaxation_rests_where_its_cell_does():
    cell, x = jc.LSTMCell(1, 3), np.ones(1, np.float32)
    params = drawn(cell)
    field = jc.Relaxation(cell, tau=jc.LSTMState(h=1e-5, c=10.0))
    points = jc.fixed_points(field, {"cell": params}, jc.LSTMState(guesses(3), guesses(3)), x)
    settled = jc.Recurrence(cell)(params, None, np.ones((300, 1), np.float32))[1]
    np.testing.assert_allclose(points.states, np.array(settled)[:, None], atol=1e-5)


def test_bad_input():
    with pytest.raises(TypeError, match="outside jit"):
        jax.vmap(lambda x: jc.fixed_points(HENON, {}, None, x))(np.zeros((2, 1)))
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda: jc.fixed_points(HENON, {}, guesses(2), ZERO))()
    with pytest.raises(ValueError, match="one x of shape"):
        jc.fixed_points(HENON, {}, guesses(2), np.zeros((40, 1)))
    with pytest.raises(TypeError, match="floating or complex state"):
        jc.fixed_points(DECAY, {}, None, ZERO)
