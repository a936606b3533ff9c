"""CTRNN, GRU-ODE and LTC: trajectories, invariants and options."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.nn import initializers
from scipy.integrate import solve_ivp
from scipy.special import expit, softmax

import jaxcells as jc
from tests.conformance.cases.fields import ctrnn, gru_ode, ltc
from tests.core.helpers import assert_close, normal, random_params

TAU = (0.01, 0.5, 2.0)
BARE = {"use_bias": False, "train_state": True}


@pytest.mark.slow
def test_a_stiff_ctrnn_with_a_moving_input_follows_scipy(x64):
    field, ts = jc.CTRNN(2, 3, tau=(1e-4, 0.1, 1), train_tau=False), np.linspace(0, 3, 5)
    params, h0, speeds = random_params(field, float), normal(3, dtype=float), np.array([1.0, 3.0])
    f = jc.ode_function(field, lambda t: jnp.sin(speeds * t))
    got = jc.solve(f, h0, ts, params, rtol=1e-8, atol=1e-8).ys

    def slope(t, h):
        return ctrnn(params, h, np.sin(speeds * t), tau=field.tau)

    expected = solve_ivp(slope, (0, 3), h0, "LSODA", ts, rtol=1e-11, atol=1e-11).y.T
    assert_close(got, expected, 1e-6)


@pytest.mark.parametrize(
    ("field", "slope"),
    [
        (
            jc.CTRNN(2, 3, activation=jax.nn.sigmoid, tau=0.5, train_tau=False, **BARE),
            functools.partial(ctrnn, activation=expit, tau=0.5),
        ),
        (jc.CTRNN(2, 3, activation=jax.nn.softmax), functools.partial(ctrnn, activation=softmax)),
        (jc.GRUODE(2, 3, **BARE), gru_ode),
        (jc.LTC(2, 3, **BARE), ltc),
    ],
    ids=["CTRNN", "CTRNN-softmax", "GRUODE", "LTC"],
)
def test_options_enter_the_equations(field, slope):
    params, x = random_params(field), normal(2)
    assert field.use_bias == any(name.startswith("bias") for name in params)
    start = params["hidden_state"] if field.train_state else np.zeros(3)
    assert_close(field.derivative(params, None, x), slope(params, start, x))


@pytest.mark.parametrize("train_tau", [False, True])
def test_the_closed_form_jacobian_of_a_ctrnn(train_tau):
    field = jc.CTRNN(2, 3, tau=TAU, train_tau=train_tau)

    @jax.jit
    def both(params, h, x):
        return field._jacobian(params, h, x).matrix(), jax.jacfwd(field.derivative, 1)(params, h, x)

    assert_close(*both(random_params(field), normal(3, seed=1), normal(2)))


def test_an_activation_that_mixes_units_has_no_closed_form_jacobian():
    field = jc.CTRNN(2, 3, activation=jax.nn.softmax)
    assert field._jacobian(random_params(field), normal(3), normal(2)) is None


def faces(low, high, count=200):
    """Random points of a box, each unit on a face with probability 2/3, and the outward normals."""
    outward = np.random.default_rng(0).integers(-1, 2, (count, 3))
    inside = np.random.default_rng(1).uniform(low, high, (count, 3))
    return np.where(outward == 0, inside, np.where(outward > 0, high, low)), outward


def test_gru_ode_never_points_out_of_its_cube():
    field, (h, outward) = jc.GRUODE(2, 3), faces(-1, 1)
    params = jax.tree.map(lambda leaf: 5 * leaf, random_params(field))
    rate = np.asarray(field.derivative(params, h.astype(np.float32), 3 * normal(len(h), 2)))
    assert (rate * outward <= 0).all()
    assert 1 < abs(rate).max() <= 2


def test_ltc_never_points_out_of_the_range_of_its_potentials_whatever_its_params():
    field = jc.LTC(2, 3)
    params = jax.tree.map(lambda leaf: 5 * leaf, random_params(field))
    potentials = np.column_stack([params[name] for name in ("bias", "reversal_ih", "reversal_hh")])
    h, outward = faces(potentials.min(1), potentials.max(1))
    rate = np.asarray(field.derivative(params, h.astype(np.float32), 100 * normal(len(h), 2)))
    assert (rate * outward <= 0).all()
    assert (rate * outward < 0).any()


@pytest.mark.slow
def test_initial_params():
    half = initializers.constant(0.5)
    fields = (
        jc.CTRNN(2, 3, tau=TAU, init_bias=half),
        jc.LTC(2, 3, init_weight=half, init_bias=half),
    )
    first, second = jax.jit(lambda key: [field.init(key) for field in fields])(jax.random.key(0))
    assert_close(np.exp(first["log_tau"]), np.array(TAU))
    for drawn in (first["bias"], second["bias"], second["log_weight_ih"]):
        assert_close(drawn, np.full(drawn.shape, 0.5))
    assert np.max(second["log_weight_hh"]) < 0
    assert set(np.unique(second["reversal_hh"])) == {-1, 1}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"tau": 0}, ValueError, "tau to be positive and finite, got 0"),
        ({"tau": [1, np.inf, 1]}, ValueError, "tau to be positive and finite"),
        ({"tau": [1, 2]}, ValueError, r"tau of shape \(\) or \(3,\), got \(2,\)"),
        ({"tau": None}, TypeError, "concrete numbers, got None"),
        ({"train_tau": 1}, TypeError, "train_tau must be True or False"),
        ({"activation": "tanh"}, TypeError, "activation must be a function"),
    ],
)
def test_bad_options_of_a_ctrnn(options, error, message):
    with pytest.raises(error, match=message):
        jc.CTRNN(2, 3, **options)
