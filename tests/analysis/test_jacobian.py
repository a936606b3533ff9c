import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import jaxcells as jc
from tests.analysis.systems import DECAY, HENON, ZERO, Map, drawn

LSTM = jc.LSTMCell(2, 3)


@pytest.mark.parametrize(
    "cell",
    [
        LSTM,
        jc.GRUCell(2, 3),
        jc.Relaxation(LSTM, tau=jc.LSTMState(h=0.1, c=2.0)),
        jc.Chain(jc.GRUCell(2, 3), jnp.tanh, jc.RNNCell(3, 2)),
    ],
    ids=lambda cell: type(cell).__name__,
)
def test_equals_jacfwd(cell):
    params, rng = drawn(cell), np.random.default_rng(1)
    sample = jax.eval_shape(cell.init_state, params)
    states = jax.tree.map(lambda v: rng.normal(size=(2, *v.shape)).astype(v.dtype), sample)
    xs = rng.normal(size=(2, 2)).astype(np.float32)

    def reference(state, x):
        vector, unravel = ravel_pytree(state)
        f = cell.derivative if isinstance(cell, jc.Field) else lambda *args: cell(*args)[1]
        return jax.jacfwd(lambda v: ravel_pytree(f(params, unravel(v), x))[0])(vector)

    expected = jax.jit(jax.vmap(reference))(states, xs)
    np.testing.assert_allclose(jc.state_jacobian(cell, params, states, xs), expected, atol=1e-5)


def test_closed_form_multiplies_no_matrices():
    cell = jc.LSTMCell(2, 64)
    lowered = jax.jit(jc.state_jacobian, static_argnums=0).lower(
        cell, drawn(cell), None, np.ones(2)
    )
    assert lowered.cost_analysis()["flops"] < 2 * 64**3


def test_one_input_serves_a_batch_of_states():
    states = np.arange(12, dtype=np.float32).reshape(2, 3, 2)
    expected = [[[[-2.8 * s[0], 1], [0.3, 0]] for s in row] for row in states]
    np.testing.assert_allclose(jc.state_jacobian(HENON, {}, states, ZERO), expected, rtol=1e-6)


def test_complex_state_is_real_parts_then_imaginary():
    class Conjugate(Map):
        def init_state(self, params):
            return jnp.zeros(self.size, jnp.complex64)

    cell = Conjugate(lambda z, x: jnp.array([1 + 2j, 3j]) * z.conj(), 2)
    expected = [[1, 0, 2, 0], [0, 0, 0, 3], [2, 0, -1, 0], [0, 3, 0, 0]]
    np.testing.assert_array_equal(jc.state_jacobian(cell, {}, None, ZERO), expected)


def test_each_sample_has_its_own_dt_and_counters_are_left_out():
    dt = np.array([0.5, 2.0])
    got = jc.state_jacobian(DECAY, {}, None, np.zeros((2, 1)), dt=dt)
    np.testing.assert_allclose(got, [np.diag(np.exp([-t, -2 * t])) for t in dt], rtol=1e-6)


@pytest.mark.parametrize("cell", [LSTM, jc.Chain(LSTM)], ids=["closed", "forward"])
def test_bfloat16_stays(cell):
    def jacobian():
        params, state = jc.setup(jax.random.key(0), cell, jnp.bfloat16)
        return jc.state_jacobian(cell, params, state, jnp.ones(2, jnp.bfloat16))

    assert jax.eval_shape(jacobian).dtype == jnp.bfloat16


@pytest.mark.parametrize("cell", [LSTM, jc.Chain(LSTM)], ids=["closed", "forward"])
def test_sharded_like_the_input(cell):
    params = drawn(cell)
    with jax.set_mesh(
        jax.make_mesh((2,), ("batch",), axis_types=(jax.sharding.AxisType.Explicit,))
    ):
        x = jax.device_put(np.ones((2, 2), np.float32), jax.P("batch"))
        result = jax.eval_shape(lambda x: jc.state_jacobian(cell, params, None, x), x)
    assert result.sharding.spec == jax.P("batch", None, None)


def test_bad_input():
    with pytest.raises(TypeError, match="expected a cell or a field"):
        jc.state_jacobian(jnp.tanh, {}, None, ZERO)
    with pytest.raises(TypeError, match="sequence layer"):
        jc.state_jacobian(jc.Recurrence(HENON), {}, None, ZERO)
    with pytest.raises(TypeError, match="floating state"):
        jc.state_jacobian(jc.Chain(jnp.tanh), {}, None, ZERO)
    with pytest.raises(TypeError, match="keyword 'dt'"):
        jc.state_jacobian(HENON, {}, None, ZERO, dt=1.0)
    with pytest.raises(ValueError, match="expected state of shape"):
        jc.state_jacobian(HENON, {}, np.zeros(3), ZERO)
