import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

import jaxcells as jc
from jaxcells.testing.trial import quick_jit
from tests.conformance.cases.ode_rnn import flowed
from tests.core.helpers import random_params

DRIFT = jc.Chain(jc.Dense(3, 4, activation=jnp.tanh), jc.Dense(4, 3))
NAN = np.nan
TIMES = np.array([[0.1, 0.4, 0.4, 1.5], [0.0, NAN, 0.9, NAN], [NAN, NAN, NAN, NAN]])
MASK = np.isfinite(TIMES)
XS = np.where(MASK[..., None], np.random.default_rng(0).normal(size=(3, 4, 2)), NAN)


@pytest.mark.parametrize(
    ("reverse", "method", "update_first"),
    [
        (False, jc.Rodas5P(), False),
        (True, jc.Tsit5(), False),
        (False, jc.Tsit5(), True),
    ],
)
@pytest.mark.slow
def test_an_lstm_that_flows_matches_torchdiffeq(reverse, method, update_first, x64):
    torch, torchdiffeq = pytest.importorskip("torch"), pytest.importorskip("torchdiffeq")
    options = {"update_first": update_first, "method": method, "rtol": 1e-9, "atol": 1e-11}
    cell = jc.ODERNNCell(jc.LSTMCell(2, 3), DRIFT, **options)
    params, _ = jc.setup(jax.random.key(0), cell, jnp.float64)

    def loss(params):
        ys, _ = jc.Recurrence(cell, reverse=reverse)(params, None, XS, mask=MASK, times=TIMES)
        return (ys**2).sum(), ys

    gradient, ys = jax.jit(jax.grad(loss, has_aux=True))(params)

    theirs = jax.tree.map(lambda leaf: torch.tensor(np.array(leaf), requires_grad=True), params)
    lstm, (first, second) = torch.nn.LSTMCell(2, 3).double(), theirs["drift"].values()

    def f(t, h):
        return second["weight"] @ torch.tanh(first["weight"] @ h + first["bias"]) + second["bias"]

    expected = torch.zeros(ys.shape, dtype=torch.float64)
    for row in range(len(XS)):
        kept = np.flatnonzero(MASK[row])[:: -1 if reverse else 1]
        h = c = torch.zeros(3, dtype=torch.float64)
        for before, step in zip([*kept[:1], *kept], kept, strict=False):
            x = torch.tensor(XS[row, step])
            if update_first:
                h, c = torch.func.functional_call(lstm, theirs["cell"], (x, (h, c)))
            if dt := abs(TIMES[row, step] - TIMES[row, before]):
                h = torchdiffeq.odeint(f, h, torch.tensor([0, dt]), rtol=1e-10, atol=1e-12)[-1]
            if not update_first:
                h, c = torch.func.functional_call(lstm, theirs["cell"], (x, (h, c)))
            expected[row, step] = h
    (expected**2).sum().backward()
    assert_allclose(ys, expected.detach(), atol=1e-8)
    jax.tree.map(lambda a, b: assert_allclose(a, b.grad, atol=1e-7), gradient, theirs)


@pytest.mark.slow
def test_the_drift_gets_the_time_since_the_last_stamp():
    inner = jc.GRUCell(2, 3)
    cell = jc.ODERNNCell(inner, lambda h, *, t: jnp.full_like(h, t), method=jc.Tsit5())
    params, _ = jc.setup(jax.random.key(0), cell)
    dt, x = np.array([0.5, 1, 2], np.float32), np.ones((3, 2), np.float32)
    flowed = np.tile(dt[:, None] ** 2 / 2, 3)
    assert_allclose(cell(params, None, x, dt=dt)[0], inner(params["cell"], flowed, x)[0], rtol=1e-5)


@pytest.mark.slow
def test_a_failed_sample_raises_or_stays_out_of_the_gradient():
    cell = jc.ODERNNCell(jc.RNNCell(2, 1), jnp.square, method=jc.Tsit5())
    params, _ = jc.setup(jax.random.key(0), cell)
    h, x = np.array([[0.5], [4.0]], np.float32), np.ones((2, 2), np.float32)
    with pytest.raises(jc.SolveError, match="blows up"):
        cell(params, h, x)

    def loss(params):
        y, _ = cell(params, h, x)
        return y[0, 0], y

    gradient, y = jax.jit(jax.grad(loss, has_aux=True))(params)
    assert np.isnan(y[1, 0])
    # The sample that is left flows from 0.5 to 1.
    assert_allclose(gradient["cell"]["weight_hh"], 1 - y[:1] ** 2, rtol=1e-3)


@pytest.mark.slow
def test_the_ode_lstm_flows_after_each_input_for_the_gap_before_it(x64):
    drift = jc.Dense(3, 3, activation=jnp.tanh)
    options = {"update_first": True, "method": jc.Tsit5(), "fixed_steps": 32}
    # The head shows that the output is h, and not what the cell gives.
    cell = jc.ODERNNCell(jc.Chain(jc.LSTMCell(2, 3), jnp.negative), drift, **options)
    params = random_params(cell, float)
    ys, last = quick_jit(lambda p: jc.Recurrence(cell)(p, None, XS[0], times=TIMES[0], t0=-0.5))(
        params
    )
    p, h, c = params["cell"]["layer_0"], np.zeros(3), np.zeros(3)
    for y, x, dt in zip(ys, XS[0], [0.6, 0.3, 0, 1.1], strict=True):
        gates = p["weight_ih"] @ x + p["bias_ih"] + p["weight_hh"] @ h + p["bias_hh"]
        i, f, g, o = np.split(gates, 4)
        c = expit(f) * c + expit(i) * np.tanh(g)
        h = flowed(params["drift"], expit(o) * np.tanh(c), dt)
        assert_allclose(y, h, atol=1e-8)
    assert_allclose(last["layer_0"], (h, c), atol=1e-8)


@pytest.mark.slow
def test_a_failure_after_the_update_raises_or_stays_out_of_later_gradients():
    inner = jc.LSTMCell(1, 1, use_bias=False)
    cell = jc.ODERNNCell(inner, jnp.square, update_first=True, method=jc.Tsit5())
    params = {"cell": {"weight_ih": np.ones((4, 1), "f4"), "weight_hh": np.ones((4, 1), "f4")}}
    xs, times = np.ones((2, 3, 1), "f4"), np.array([[0, 0.1, 0.2], [0, 50, 51]], "f4")
    with pytest.raises(jc.SolveError, match="blows up"):
        cell(params, None, xs[0, 0], dt=50.0)

    def loss(params, times):
        ys, state = jc.Recurrence(cell)(params, None, xs, times=times)
        return ys[0].sum(), (ys, state)

    gradient = quick_jit(jax.grad(loss, has_aux=True))
    got, (ys, state) = gradient(params, times)
    assert np.isnan(ys[..., 0]).tolist() == [[False] * 3, [False, True, True]]
    assert np.isnan(state)[..., 0].tolist() == [[False, True]] * 2
    expected, _ = gradient(params, times[[0, 0]])
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-6, equal_nan=False), got, expected)


def test_the_order_is_part_of_a_cell():
    default = jc.ODERNNCell(jc.GRUCell(2, 3), jnp.tanh, rtol=0.1)
    cell = jc.ODERNNCell(jc.GRUCell(2, 3), jnp.tanh, update_first=True, rtol=0.1)
    assert repr(default) == "ODERNNCell(GRUCell(2, 3), tanh, rtol=0.1)"
    assert repr(cell) == "ODERNNCell(GRUCell(2, 3), tanh, update_first=True, rtol=0.1)"
    assert pickle.loads(pickle.dumps(cell)) == cell != default
    assert pickle.loads(pickle.dumps(default)) == default


def test_a_subclass_may_choose_the_order():
    @dataclasses.dataclass(frozen=True, repr=False)
    class WithField(jc.ODERNNCell):
        gain: float

    class WithOwn(jc.ODERNNCell):
        update_first = True

    inner = jc.GRUCell(2, 3)
    assert WithField(inner, DRIFT, (), 2.0).update_first is False
    cell = WithOwn(inner, jnp.tanh, method=jc.Tsit5())
    same = jc.ODERNNCell(inner, jnp.tanh, update_first=True, method=jc.Tsit5())
    assert not WithOwn(inner, jnp.tanh, update_first=False).update_first
    args = random_params(same), None, np.ones(2, "f4")
    assert_allclose(*quick_jit(lambda *args: (cell(*args)[0], same(*args)[0]))(*args))


def test_bad_arguments():
    with pytest.raises(TypeError, match="update_first"):
        jc.ODERNNCell(jc.GRUCell(2, 3), DRIFT, update_first="yes")
    with pytest.raises(TypeError, match="expected a stateless layer"):
        jc.ODERNNCell(jc.GRUCell(2, 3), jc.GRUCell(3, 3))
    with pytest.raises(TypeError, match="expected a cell"):
        jc.ODERNNCell(jc.Recurrence(jc.GRUCell(2, 3)), DRIFT)
    cell = jc.ODERNNCell(jc.GRUCell(2, 3), jc.Dense(3, 4))
    with pytest.raises(ValueError, match=r"Dense\(3, 4\).*\(3,\), got \(4,\)"):
        cell(jc.setup(jax.random.key(0), cell)[0], None, jnp.ones(2))
