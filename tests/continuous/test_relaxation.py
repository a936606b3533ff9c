import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose

import jaxcells as jc

TAU = jc.LSTMState(h=np.array([0.01, 0.1, 1]), c=2.0)
X = np.array([0.3, -0.7], np.float32)


def random_state(state):
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda leaf: rng.normal(size=leaf.shape).astype(leaf.dtype), state)


@pytest.mark.slow
@pytest.mark.parametrize("train_tau", [False, True])
def test_the_equation(train_tau):
    field = jc.Relaxation(jc.LSTMCell(2, 3), tau=TAU, train_tau=train_tau)
    params, state = jc.setup(jax.random.key(0), field)
    assert sorted(params) == ["cell", "log_tau"][: 1 + train_tau]
    state = random_state(state)
    target = field.cell(params["cell"], state, X)[1]
    for got, new, old, tau in zip(
        field.derivative(params, state, X), target, state, TAU, strict=True
    ):
        assert_allclose(got, (new - old) / tau, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "field",
    [
        jc.Relaxation(jc.LSTMCell(2, 3), tau=TAU, train_tau=True),
        jc.Relaxation(jc.LSTMCell(2, 3, peephole=True), tau=TAU),
        jc.Relaxation(jc.GRUCell(2, 3), tau=0.1),
        jc.Relaxation(jc.RNNCell(2, 3)),
    ],
    ids=lambda field: repr(field.cell),
)
def test_the_closed_form_jacobian_equals_jacfwd(field, x64):
    params, state = jc.setup(jax.random.key(0), field, jnp.float64)
    vector, unravel = ravel_pytree(random_state(state))
    f = jc.ode_function(field, X)

    @jax.jit
    def both(vector):
        closed = f.jacobian(0.0, unravel(vector), params)
        forward = jax.jacfwd(lambda v: ravel_pytree(f(0.0, unravel(v), params))[0])(vector)
        return closed.matrix(), closed.solver(0.3)(vector), forward

    closed, solution, forward = both(vector)
    assert_allclose(closed, forward, atol=1e-12)
    assert_allclose(solution, np.linalg.solve(np.eye(len(vector)) - 0.3 * forward, vector))


@pytest.mark.parametrize(
    "cell",
    [
        jc.RNNCell(2, 3, activation=jax.nn.softmax),
        jc.GRUCell(2, 3, reset_after=False),
        jc.LSTMCell(2, 3, proj_size=2),
    ],
    ids=repr,
)
def test_units_that_mix_in_other_ways_are_left_to_forward_mode(cell):
    field = jc.Relaxation(cell)
    params, state = jc.setup(jax.random.key(0), field)
    assert jc.ode_function(field, X).jacobian(0.0, state, params) is None


def test_it_is_a_hashable_description():
    one, two = (jc.Relaxation(jc.LSTMCell(2, 3), tau=TAU) for _ in range(2))
    assert one == two == pickle.loads(pickle.dumps(one)) and hash(one) == hash(two)


@pytest.mark.parametrize(
    ("tau", "message"),
    [
        (0.0, "positive and finite"),
        (np.nan, "positive and finite"),
        (np.ones(3), "structure of the state"),
        (jc.LSTMState(np.ones(4), 1.0), r"\(\) or \(3,\), got \(4,\)"),
    ],
)
def test_bad_time_constants(tau, message):
    with pytest.raises(ValueError, match=message):
        jc.Relaxation(jc.LSTMCell(2, 3), tau=tau)


def test_a_sequence_layer_is_no_cell():
    with pytest.raises(TypeError, match="got the sequence layer"):
        jc.Relaxation(jc.Recurrence(jc.GRUCell(2, 3)))


def test_a_cell_is_no_field():
    with pytest.raises(TypeError, match=r"Relaxation\(cell\) makes one"):
        jc.ode_function(jc.LSTMCell(2, 3))
