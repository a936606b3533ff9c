import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxcells as jc

DRIFT = jc.Chain(jc.Dense(3, 4, activation=jnp.tanh), jc.Dense(4, 3))
NAN = np.nan
TIMES = np.array([[0.1, 0.4, 0.4, 1.5], [0.0, NAN, 0.9, NAN], [NAN, NAN, NAN, NAN]])
MASK = np.isfinite(TIMES)
XS = np.where(MASK[..., None], np.random.default_rng(0).normal(size=(3, 4, 2)), NAN)


@pytest.mark.parametrize(("reverse", "method"), [(False, jc.Rodas5P()), (True, jc.Tsit5())])
def test_an_ode_lstm_matches_torchdiffeq(reverse, method, x64):
    torch, torchdiffeq = pytest.importorskip("torch"), pytest.importorskip("torchdiffeq")
    cell = jc.ODERNNCell(jc.LSTMCell(2, 3), DRIFT, method=method, rtol=1e-9, atol=1e-11)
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
            if dt := abs(TIMES[row, step] - TIMES[row, before]):
                h = torchdiffeq.odeint(f, h, torch.tensor([0, dt]), rtol=1e-10, atol=1e-12)[-1]
            x = torch.tensor(XS[row, step])
            h, c = torch.func.functional_call(lstm, theirs["cell"], (x, (h, c)))
            expected[row, step] = h
    (expected**2).sum().backward()
    assert_allclose(ys, expected.detach(), atol=1e-8)
    jax.tree.map(lambda a, b: assert_allclose(a, b.grad, atol=1e-7), gradient, theirs)


def test_the_drift_gets_the_time_since_the_last_stamp():
    inner = jc.GRUCell(2, 3)
    cell = jc.ODERNNCell(inner, lambda h, *, t: jnp.full_like(h, t), method=jc.Tsit5())
    params, _ = jc.setup(jax.random.key(0), cell)
    dt, x = np.array([0.5, 1, 2], np.float32), np.ones((3, 2), np.float32)
    flowed = np.tile(dt[:, None] ** 2 / 2, 3)
    assert_allclose(cell(params, None, x, dt=dt)[0], inner(params["cell"], flowed, x)[0], rtol=1e-5)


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


def test_bad_arguments():
    with pytest.raises(TypeError, match="expected a stateless layer"):
        jc.ODERNNCell(jc.GRUCell(2, 3), jc.GRUCell(3, 3))
    with pytest.raises(TypeError, match="expected a cell"):
        jc.ODERNNCell(jc.Recurrence(jc.GRUCell(2, 3)), DRIFT)
    cell = jc.ODERNNCell(jc.GRUCell(2, 3), jc.Dense(3, 4))
    with pytest.raises(ValueError, match=r"Dense\(3, 4\).*\(3,\), got \(4,\)"):
        cell(jc.setup(jax.random.key(0), cell)[0], None, jnp.ones(2))
