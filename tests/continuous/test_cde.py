"""`CDECell`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxcells as jc

pytestmark = pytest.mark.usefixtures("x64")

LAYER = jc.Dense(3, 6, activation=jnp.tanh)
TIMES = np.array([0.5, 0.8, 1.6, 1.7, 2.5])
XS = np.random.default_rng(0).normal(size=(5, 2))


def model(layer=LAYER, **options):
    options = {"method": jc.Tsit5(), "rtol": 1e-9, "atol": 1e-11} | options
    rnn = jc.Recurrence(jc.CDECell(2, 3, layer, **options))
    return rnn, jc.setup(jax.random.key(0), rnn, float)[0]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["cubic", "linear"])
def test_values_and_gradients_against_diffrax(kind):
    diffrax = pytest.importorskip("diffrax")
    rnn, params = model(kind=kind)

    def ours(params, xs):
        return rnn(params, None, xs, times=TIMES)[0]

    def theirs(params, xs):
        ts, initial = jnp.asarray(TIMES), params["initial"]
        path = diffrax.LinearInterpolation(ts, xs)
        if kind == "cubic":
            path = diffrax.CubicInterpolation(ts, diffrax.backward_hermite_coefficients(ts, xs))
        term = diffrax.ControlTerm(lambda t, h, p: LAYER(p, None, h)[0].reshape(3, 2), path)
        return diffrax.diffeqsolve(
            term.to_ode(),
            diffrax.Tsit5(),
            ts[0],
            ts[-1],
            0.01,
            initial["weight"] @ xs[0] + initial["bias"],
            params["layer"],
            saveat=diffrax.SaveAt(ts=ts),
            stepsize_controller=diffrax.PIDController(1e-10, 1e-12, jump_ts=ts),
            adjoint=diffrax.ForwardMode(),
        ).ys

    rng = np.random.default_rng(1)
    point, weights = (params, XS), rng.normal(size=(5, 3))
    direction = jax.tree.map(lambda leaf: rng.normal(size=leaf.shape), point)
    expected, change = jax.jit(lambda *point: jax.jvp(theirs, point, direction))(*point)

    def loss(*point):
        return jnp.vdot(ys := ours(*point), weights), ys

    gradient, ys = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(*point)
    assert_allclose(ys, expected, atol=1e-8)
    along = sum(jax.tree.leaves(jax.tree.map(np.vdot, gradient, direction)))
    assert_allclose(along, np.vdot(change, weights), rtol=1e-7)


@pytest.mark.slow
def test_ragged_sequences_missing_values_and_empty_steps():
    rnn, params = model()
    xs, times = np.tile(XS, (9, 1, 1)), np.tile(TIMES, (9, 1))
    mask, resets = np.ones((9, 5), bool), np.zeros((9, 5), bool)
    # 1: a dropped step. 2: the same series with a repeated sample instead.
    mask[1, 2], xs[1, 2], times[1, 2] = False, np.inf, np.nan
    xs[2, 2], times[2, 2] = XS[1], TIMES[1]
    # 3: a reset. 4: a late start.
    resets[3, 2], mask[4, :2] = True, False
    # 5: missing values. 6: those filled in.
    xs[5, 0, 0], xs[5, 3], xs[6, 0, 0], xs[6, 3] = np.nan, np.nan, 0, XS[2]
    # 7: a new input at the same time, while the path is still a line. 8: a shorter series.
    times[7, 1], lengths = TIMES[0], np.array([5] * 8 + [2])

    def loss(params, xs, times):
        ys = rnn(params, None, xs, times=times, mask=mask, resets=resets, lengths=lengths)[0]
        return (ys**2).sum(), ys

    gradient, ys = jax.jit(jax.grad(loss, (0, 1, 2), has_aux=True))(params, xs, times)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradient))
    assert np.isfinite(ys).all() and not np.any(gradient[1][5, 3])
    assert_allclose(ys[1, 3:], ys[2, 3:], atol=1e-8)
    assert_allclose(ys[3, 2:], ys[4, 2:], atol=1e-8)
    assert_allclose(ys[3, 2], params["initial"]["weight"] @ XS[2] + params["initial"]["bias"])
    assert_allclose(ys[5], ys[6], atol=1e-8)
    assert_allclose(ys[7:, :2], ys[np.array([0, 0]), :2], atol=1e-8)


@pytest.mark.slow
def test_the_path_stands_still_at_a_dropped_step():
    given = []

    class Spy(jc.CDECell):
        def step(self, params, state, x, *, dt=1.0):
            jax.debug.callback(given.append, x, ordered=True)
            return state.h, state

    rnn = jc.Recurrence(jc.Chain(Spy(2, 3, LAYER), jnp.tanh))
    jax.block_until_ready(rnn(*jc.setup(jax.random.key(0), rnn), XS[:2], lengths=1))
    assert_allclose(given, [XS[0], [np.nan] * 2])


@pytest.mark.slow
def test_a_layer_that_names_t_and_a_failure():
    cell = jc.CDECell(1, 1, lambda h, *, t: h[None] ** 2 * t, kind="linear", method=jc.Tsit5())
    params = {"layer": {}, "initial": {"weight": np.zeros((1, 1)), "bias": np.ones(1)}}
    state = cell(params, None, np.zeros(1))[1]
    assert_allclose(cell(params, state, np.array([0.25]), dt=4.0)[0], [2], rtol=1e-3)
    with pytest.raises(jc.SolveError):
        cell(params, state, np.array([1.0]), dt=4.0)
    assert np.isnan(jax.jit(cell)(params, state, np.zeros(1), dt=-1.0)[0]).all()


def test_errors():
    with pytest.raises(ValueError, match="kind must be one of"):
        jc.CDECell(2, 3, LAYER, kind="hold")
    with pytest.raises(TypeError, match="expected a stateless layer"):
        jc.CDECell(2, 3, jc.GRUCell(3, 6))
    rnn, params = model(jc.Dense(3, 5))
    with pytest.raises(ValueError, match=r"of shape \(6,\) or \(3, 2\), got \(5,\)"):
        rnn(params, None, XS)
