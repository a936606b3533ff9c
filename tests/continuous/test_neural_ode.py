import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxcells as jc

LINEAR = jc.NeuralODE(jc.Dense(2, 2, use_bias=False), ts=(0, 2), method=jc.Tsit5(), rtol=1e-5)
PARAMS = {"weight": np.array([[-0.5, 2], [-1, 0.1]], np.float32)}
X = np.random.default_rng(0).normal(size=(2, 3, 2)).astype(np.float32)


def exact(params, span):
    return X @ jax.scipy.linalg.expm(span * params["weight"]).T


@pytest.mark.parametrize(("ts", "span"), [(None, 2), ([1, 0], -1), ([1e9, 1e9 + 1], 1)])
def test_a_linear_flow(ts, span):
    y, state = LINEAR(PARAMS, None, X, ts=ts)
    assert state is None
    assert_allclose(y, exact(PARAMS, span), atol=1e-4)


@pytest.mark.slow
def test_gradients_in_the_params_and_the_end_time():
    def ours(params, end):
        return LINEAR(params, None, X, ts=(0.0, end))[0].sum()

    got = jax.jit(jax.grad(ours, (0, 1)))(PARAMS, 1.5)
    expected = jax.jit(jax.grad(lambda *args: exact(*args).sum(), (0, 1)))(PARAMS, 1.5)
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-3), got, expected)


@pytest.mark.slow
def test_a_layer_that_names_t_inside_a_chain():
    chain = jc.Chain(jnp.abs, jc.NeuralODE(lambda y, *, t: t * y, rtol=1e-5))
    y, _ = chain(*jc.setup(jax.random.key(0), chain), X[0], ts=(1.0, 2.0))
    assert_allclose(y, np.abs(X[0]) * np.exp(1.5), rtol=1e-4)


def test_a_failed_sample_raises_or_is_nan():
    layer, x = jc.NeuralODE(jnp.square, method=jc.Tsit5()), jnp.array([[0.5], [4.0]])
    with pytest.raises(jc.SolveError, match="blows up"):
        layer({}, None, x)
    assert_allclose(jax.jit(layer)({}, None, x)[0], [[1], [np.nan]], rtol=1e-3)


def test_it_is_a_description():
    assert pickle.loads(pickle.dumps(LINEAR)) == LINEAR
    assert repr(jc.NeuralODE(jc.Dense(2, 2), rtol=0.1)) == "NeuralODE(Dense(2, 2), rtol=0.1)"


@pytest.mark.parametrize("ts", [1.0, [0], [0, 2, 1], [0, np.nan]])
def test_bad_times(ts):
    with pytest.raises(ValueError, match="NeuralODE: expected"):
        jc.NeuralODE(jnp.tanh, ts=ts)


def test_each_shard_draws_its_own_noise():
    layer = jc.NeuralODE(
        lambda y, *, key: jax.random.normal(key, y.shape), method=jc.Tsit5(), fixed_steps=1
    )
    mesh = jax.make_mesh((2,), ("b",), axis_types=(jax.sharding.AxisType.Auto,))

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=jax.P("b"), out_specs=jax.P("b"))
    def run(x):
        return layer({}, None, x, key=jax.random.key(0))[0]

    assert len(np.unique(run(np.zeros((4, 1), np.float32)))) == 4


def test_a_subclass_may_change_the_default_of_an_option():
    class Longer(jc.NeuralODE):
        ts = (0, 2)

    class Straight(jc.CDECell):
        kind = "linear"

    assert Longer(jnp.sin).ts == (0, 2) and Longer(jnp.sin, ts=(0, 1)).ts == (0, 1)
    assert Straight(1, 1, jnp.sin).kind == "linear"
    assert Straight(1, 1, jnp.sin, kind="cubic").kind == "cubic"
