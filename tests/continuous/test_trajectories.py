"""`NeuralODE` along each sample's own times, and `ode_function` of a layer."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.linalg import expm

import jaxcells as jc

NAN = np.nan
OPTIONS = {"method": jc.Tsit5(), "rtol": 1e-5}
DENSE = jc.Dense(2, 2, use_bias=False)
WEIGHT = np.array([[-0.5, 2], [-1, 0.1]], np.float32)
X = np.array([[1, 2], [-1, 0.5], [0.3, 1], [NAN, NAN]], np.float32)
# Forwards; backwards; one time; and a sample that is all padding.
TS = np.array([[0.5, 1, 2], [0.75, 0.25, NAN], [1.5, NAN, NAN], [NAN, NAN, NAN]])
T0 = np.array([0, 1, 0.5, NAN])


def linear(ts, t0):
    """The trajectories of X, with zeros for padding."""
    ys = np.zeros((*ts.shape, 2))
    for sample, i in np.argwhere(~np.isnan(ts)):
        ys[sample, i] = expm((ts[sample, i] - t0[sample]) * WEIGHT) @ X[sample]
    return ys


@pytest.mark.slow
@pytest.mark.parametrize("t0", [None, T0], ids=["from the first", "from t0"])
def test_padded_trajectories_and_their_ends(t0):
    expected = linear(TS, TS[:, 0] if t0 is None else t0)
    ends = expected[range(4), [2, 1, 0, 0]]
    for whole, want in (True, expected), (False, ends):
        layer = jc.NeuralODE(DENSE, return_sequence=whole, **OPTIONS)
        # In float32 all of these times would be the same.
        far = {"ts": TS + 1.7e9, "t0": None if t0 is None else t0 + 1.7e9}
        got = layer({"weight": WEIGHT}, None, X, **far)[0]
        assert_allclose(got, want, atol=1e-4)
        assert_array_equal(got[want == 0], 0)


@pytest.mark.slow
def test_padding_and_a_failed_sample_spoil_no_gradient():
    layer = jc.NeuralODE(DENSE, return_sequence=True, **OPTIONS)
    ts = np.where(np.arange(4)[:, None] == 2, [1, NAN, 2], TS)  # NaN within is no padding.
    good = np.array([True, True, False, True])

    @jax.jit
    def run(params, x, ts, t0):
        ys, pull = jax.vjp(
            lambda p, x, ts, t0: layer(p, None, x, ts=ts, t0=t0)[0], params, x, ts, t0
        )
        weights = jnp.where(good[:, None], jnp.where(jnp.isnan(ts), NAN, 1), 0)
        return ys, pull(weights[..., None] * jnp.ones_like(ys))

    ys, (of_params, of_x, of_ts, of_t0) = run({"weight": WEIGHT}, X, ts, T0)
    expected = linear(TS, T0) * good[:, None, None]
    assert np.isnan(ys[2]).all()
    assert_allclose(ys[good], expected[good], atol=1e-4)
    slopes = (expected @ WEIGHT.T).sum(-1)
    assert_allclose(of_ts, slopes, atol=2e-3)
    assert_allclose(of_t0, -slopes.sum(-1), atol=2e-3)
    assert_array_equal(of_x[2:], 0)

    def total(weight):
        pairs = np.argwhere(~np.isnan(TS[:2]))
        return sum((expm((TS[s, i] - T0[s]) * weight) @ X[s]).sum() for s, i in pairs)

    steps = 1e-6 * np.eye(4).reshape(4, 2, 2)
    differences = [(total(WEIGHT + step) - total(WEIGHT - step)) / 2e-6 for step in steps]
    assert_allclose(of_params["weight"].ravel(), differences, rtol=1e-3, atol=1e-3)


@pytest.mark.slow
def test_own_times_that_a_layer_reads_keep_their_digits():
    layer = jc.NeuralODE(lambda y, *, t: t / 1e10 + 0 * y, method=jc.Euler(), fixed_steps=1)
    t0 = np.array([10**10, 2 * 10**10])
    y, _ = layer({}, None, np.zeros((2, 1), np.float32), ts=t0[:, None] + [[3], [-5]], t0=t0)
    assert_allclose(y, [[3], [-10]], rtol=1e-6)


@pytest.mark.slow
def test_marked_times_are_broadcast_over_an_axis_of_size_1():
    layer = jc.NeuralODE(jnp.ones_like, method=jc.Euler(), fixed_steps=1)
    ts, t0 = jc.PerSample(np.array([[[5.0]], [[7.0]]])), jc.PerSample(jnp.array([[1.0, 2.0]]))
    y, _ = layer({}, None, jnp.zeros((2, 2, 1)), ts=ts, t0=t0)
    assert_allclose(y[..., 0], [[4, 3], [6, 5]])


@pytest.mark.slow
def test_bad_times_of_one_sample_raise():
    layer = jc.NeuralODE(jnp.negative, method=jc.Euler(), fixed_steps=1)
    with pytest.raises(jc.SolveError, match="BAD_TIMES"):  # It must not pass for padding.
        layer({}, None, X[:2], ts=[1.0, 2.0], t0=[0, NAN])


@pytest.mark.slow
def test_the_t0_of_a_series_is_not_that_of_a_block():
    def with_times(x, *, times, t0):
        return x + t0

    def through(**options):
        flow = jc.NeuralODE(jnp.ones_like, method=jc.Euler(), fixed_steps=1, **options)
        model = jc.Chain(with_times, jc.Chain(flow))
        return model({}, None, jnp.zeros(1), times=np.arange(2), t0=-3.0)[0]

    assert_allclose(through(), [-2])
    assert_allclose(through(return_sequence=True), [[0], [1]])


@pytest.mark.parametrize(
    ("times", "error", "message"),
    [
        ({"ts": np.ones((3, 4))}, ValueError, r"\(T,\) or \(3, 3, T\).* got shape \(3, 4\)"),
        ({"ts": np.ones((3, 1, 4))}, ValueError, r"got shape \(3, 1, 4\)"),
        ({"ts": jc.PerSample(np.ones(3))}, ValueError, r"got shape \(3,\)"),
        ({"ts": [1.0]}, ValueError, "two times or more unless t0"),
        ({"ts": 1.0, "t0": 0.0}, ValueError, r"got shape \(\)"),
        ({"t0": np.ones(3)}, ValueError, r"t0 of shape \(\) or \(3, 3\)"),
        ({"ts": [1j, 2j]}, TypeError, "ts to be real numbers"),
    ],
)
def test_wrong_times(times, error, message):
    with pytest.raises(error, match=message):
        jc.NeuralODE(jnp.tanh)({}, None, np.ones((3, 3, 2), np.float32), **times)


def test_ode_function_of_a_layer():
    f = pickle.loads(pickle.dumps(jc.ode_function(DENSE)))
    sol = jc.solve(f, X[0], TS[0], {"weight": WEIGHT}, t0=0.0, **OPTIONS)
    assert_allclose(sol.ys, linear(TS, T0)[0], atol=1e-4)
    assert_allclose(jc.ode_function(jc.Chain(lambda y, *, t: t * y))(3.0, X[0], {}), 3 * X[0])
    with pytest.raises(TypeError, match=r"ode_function\(layer\) of a stateless layer"):
        jc.solve(DENSE, X[0], [0, 1])
    with pytest.raises(TypeError, match="expected x only with a Field"):
        jc.ode_function(DENSE, X[0])
    with pytest.raises(ValueError, match="to give an output"):
        jc.ode_function(lambda y: y[:1])(0.0, X[0], None)


@pytest.mark.slow
def test_a_hessian_in_padded_times_after_export():
    layer = jc.NeuralODE(jnp.negative, method=jc.RK4(), fixed_steps=20)
    x, ts = np.float32([[1], [2]]), np.float32([[0.5, 1], [0.25, NAN]])
    hessian = jax.hessian(lambda ts: layer({}, None, x, ts=ts, t0=0)[0].sum())
    got = jax.export.export(jax.jit(hessian))(ts).call(ts).reshape(4, 4)
    assert_allclose(got, np.diag([0, np.exp(-1), 2 * np.exp(-0.25), 0]), atol=1e-5)
