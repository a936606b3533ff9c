"""minGRU and minLSTM against minGRU-pytorch, and at gates that underflow."""

import importlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit

import jaxcells as jc
from tests.core.helpers import assert_close, normal, random_params


@pytest.mark.parametrize(
    ("kind", "name", "order"),
    [(jc.MinGRUCell, "minGRU", [1, 0]), (jc.MinLSTMCell, "minLSTM", [2, 1, 0])],
)
def test_values_and_gradients_equal_mingru_pytorch(x64, kind, name, order):
    torch = pytest.importorskip("torch")
    pytest.importorskip("minGRU_pytorch")
    cell = kind(2, 4, positive=True, use_bias=False)
    params, xs = random_params(cell, float), normal(3, 5, 2, dtype=float)

    def loss(params):
        ys, _ = jc.Recurrence(cell)(params, None, xs)
        return jnp.sin(ys).sum(), ys

    def reordered(params):
        return np.reshape(params["weight_ih"], (-1, 4, 2))[np.array(order)].reshape(-1, 2)

    gradient, ys = jax.jit(jax.grad(loss, has_aux=True))(params)

    peer = getattr(importlib.import_module(f"minGRU_pytorch.{name}"), name)
    module = peer(2, expansion_factor=2, proj_out=False).double()
    (weight,) = module.parameters()
    weight.data = torch.tensor(reordered(params))
    expected = module(torch.tensor(xs))
    expected.sin().sum().backward()
    assert_close((ys, reordered(gradient)), (expected.detach().numpy(), weight.grad.numpy()), 1e-12)


def test_min_lstm_weighs_gates_that_both_underflow():
    cell = jc.MinLSTMCell(3, 1, use_bias=False)
    params, h = {"weight_ih": np.eye(3, dtype="f4")}, np.ones(1, "f4")
    xs = np.array([[-1000, -1000, 3], [-1000, -1001, 3], [-1000, 1000, 3], [1000, -1000, 3]], "f4")
    both = jax.jit(jax.vmap(jax.value_and_grad(lambda x: cell(params, h, x)[0][0])))
    share = expit(np.array([0, 1, -1000, 1000.0]))
    slope = 2 * share * (1 - share)
    assert_close(both(xs), (1 + 2 * share, np.stack([slope, -slope, share], 1)))


def test_closed_form_jacobian():
    cell = jc.MinLSTMCell(2, 3)
    params, h, x = random_params(cell), normal(3), normal(2, seed=1)

    @jax.jit
    def both(h):
        return cell._jacobian(params, h, x).matrix(), jax.jacfwd(lambda h: cell(params, h, x)[1])(h)

    assert_close(*both(h))


@pytest.mark.parametrize("kind", [jc.MinGRUCell, jc.MinLSTMCell, jc.LRUCell, jc.MLSTMCell])
def test_there_is_no_recurrent_weight_to_initialise(kind):
    with pytest.raises(ValueError, match="init_recurrent_weight, but has no such weight"):
        kind(2, 3, init_recurrent_weight=jax.nn.initializers.zeros)


class Squashed(jc.MinGRUCell):
    """Not linear in its state, though its `step` is."""

    def __call__(self, params, state, x, **context):
        y, state = super().__call__(params, state, x, **context)
        return y, jnp.tanh(3 * state)


@pytest.mark.slow
def test_a_subclass_that_overrides_the_call_loses_the_linear_shortcuts():
    cell = Squashed(1, 2)
    params, state, xs = random_params(cell), np.full(2, 0.3, np.float32), normal(5, 1)
    assert_close(
        jc.state_jacobian(cell, params, state, xs[0]),
        jax.jit(jax.jacfwd(lambda s: cell(params, s, xs[0])[1]))(state),
    )
    assert_close(
        jc.Recurrence(cell, parallel=True)(params, state, xs),
        jc.Recurrence(cell)(params, state, xs),
    )
