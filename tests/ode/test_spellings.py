"""One switch, written in many ways. Its derivative is right, or it is refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose

import jaxcells as jc


def end(f, k, y0=0.0, span=2, **options):
    return jc.solve(f, y0, [0, span], k, **{"method": jc.Tsit5()} | options).ys[-1]


def pair(y):
    return jnp.stack([jnp.ones_like(y), y])


# Each is 1 below y = 1, and 0 above.
BELOW_ONE = {
    "clip": lambda y: jnp.clip(y, -1, 1) < 1,
    "relu": lambda y: jax.nn.relu(y - 1) <= 0,
    "steep": lambda y: jax.nn.sigmoid(1e5 * (y - 1)) < 0.5,
    "cube": lambda y: (y - 1) ** 3 < 0,
    "staircase": lambda y: jnp.floor(y) + y / 100 < 0.5,
    "heaviside": lambda y: jnp.heaviside(1 - y, 0.5),
    "isclose": lambda y: jnp.isclose(y, 0, atol=1),
    "equal": lambda y: jnp.minimum(y, 1) == y,
    "argmax": lambda y: jnp.argmax(pair(y)) == 0,
    "argmin": lambda y: jnp.argmin(pair(y)),
    "top_k": lambda y: lax.top_k(pair(y), 1)[1][0] == 0,
    "argsort": lambda y: jnp.argsort(pair(y))[0],
    "slope of maximum": jax.grad(lambda y: y - jnp.maximum(y, 1)),
    "slope of max": jax.grad(lambda y: y - pair(y).max()),
    "slope of abs": jax.grad(lambda y: (y - jnp.abs(y - 1)) / 2),
    "slope of relu": jax.grad(lambda y: -jax.nn.relu(1 - y)),
    "over abs": lambda y: (1 - (y - 1) / jnp.abs(y - 1)) / 2,
    "abs over": lambda y: (1 + jnp.abs(y - 1) / (1 - y)) / 2,
    "over root": lambda y: (1 - (y - 1) / jnp.sqrt((y - 1) * (y - 1))) / 2,
    "over norm": lambda y: (1 - (y - 1) / jnp.linalg.norm(y[None] - 1)) / 2,
    "rsqrt": lambda y: (1 - (y - 1) * lax.rsqrt((y - 1) ** 2)) / 2,
    "signbit": lambda y: jnp.signbit(y - 1),
    "copysign": lambda y: 0.5 - jnp.copysign(0.5, y - 1),
    "atan2": lambda y: 0.5 + jnp.arctan2(1 - y, -1e9) / (2 * np.pi),
    "atan2 through 0": lambda y: jnp.arctan2(0.0, y - 1) / np.pi,
    "atan": lambda y: 0.5 + (jnp.arctan(1 / (1 - y)) + jnp.arctan(1 - y)) / np.pi,
    "log": lambda y: 0.5 + jnp.log(-1e9 + 1j * (1 - y)).imag / (2 * np.pi),
    "complex root": lambda y: 0.5 + jnp.sqrt(-1 + 1e-6j * (1 - y)).imag / 2,
}


@pytest.mark.slow
@pytest.mark.usefixtures("x64")
def test_one_switch_in_other_words():
    """y′ = k below 1, and then 1. So y(2) = 3 − 1/k + y(0)/k. Each word has a state of its own."""

    def f(t, y, k):
        below = [word(y[i]).astype(y.dtype) for i, word in enumerate(BELOW_ONE.values())]
        return 1 + (k - 1) * jnp.stack(below)

    y0 = np.linspace(0, 0.5, len(BELOW_ONE))
    slopes = jax.jacfwd(lambda k: end(f, k, y0, rtol=1e-6))(2.0)
    wrong = ~np.isclose(slopes, (1 - y0) / 4, rtol=1e-3)
    assert not wrong.any(), dict(zip(np.array([*BELOW_ONE])[wrong], slopes[wrong], strict=True))


@pytest.mark.slow
@pytest.mark.parametrize(
    "below_one",
    [lambda y: jnp.tanh(1e30 * (y - 1) - 1e3) < 0, lambda y: ~jnp.isnan(jnp.sqrt(1 - y))],
    ids=["saturated", "isnan"],
)
def test_a_level_with_no_slope_gives_nan_only_if_it_is_crossed(below_one):
    def solved(k):
        return end(lambda t, y, k: jnp.where(below_one(y), k, 1), k)

    assert_allclose(jax.vmap(jax.grad(solved))(jnp.array([2, 0.25])), [np.nan, 2], rtol=1e-5)


def counted(y):
    return lax.while_loop(lambda n: n < y, lambda n: n + 1, 0.0)


def scanned(layer, length):
    return lambda y: lax.fori_loop(0, length, lambda _, x: layer(x), y)


@pytest.mark.parametrize(
    ("transform", "word", "named"),
    [
        (jax.jacfwd, counted, "lt inside while"),
        (jax.grad, scanned(lambda x: x + (x < 1), 99), "lt inside scan"),
        (jax.grad, scanned(lambda x: x / jnp.abs(x), 2), "abs inside scan"),
        (jax.grad, lambda y: jnp.frexp(y)[0], "(?i)frexp"),
        (jax.grad, lambda y: lax.bitcast_convert_type(y, jnp.int32) >> 23, "bitcast"),
        (jax.hessian, scanned(jax.nn.relu, 2), "second derivative through relu inside scan"),
        (jax.hessian, lambda y: lax.cummax(pair(y))[1], "second derivative through cummax"),
    ],
)
def test_what_cannot_be_followed_is_refused(transform, word, named):
    with pytest.raises(TypeError, match=named):
        jax.eval_shape(transform(lambda k: end(lambda t, y, k: k + word(y), k)), 2.0)


@pytest.mark.parametrize(
    "word",
    [
        lambda y: jax.nn.softmax(pair(y))[0] + jax.nn.logsumexp(pair(y)),
        jax.grad(lambda y: jax.nn.logsumexp(pair(y)) + jax.nn.softplus(y)),
        lambda y: jax.nn.relu(y) / (1 + jnp.abs(y)) + jnp.sort(pair(y))[0] + pair(y).max(),
        scanned(jax.nn.leaky_relu, 99),
    ],
    ids=["softmax", "their slopes", "kinks", "a long loop of kinks"],
)
def test_what_does_not_jump_costs_a_first_derivative_nothing(word, monkeypatch):
    monkeypatch.delattr("jaxcells.ode.events.saltation.across_switches")
    assert jax.eval_shape(jax.grad(lambda k: end(lambda t, y, k: k + word(y), k)), 2.0).shape == ()


@pytest.mark.slow
@pytest.mark.parametrize("together", [True, False], ids=["in lanes", "in turn"])
def test_many_states_switch(together):
    """Half of them at one time. After a reshape, the square hides that their jumps simply add."""
    count = 10_000 if together else 200
    y0 = jnp.maximum(jnp.linspace(-0.9, 0.9, count), 0)

    def f(t, y, k):
        rates = jnp.where(y < 1, k, 1)
        return rates if together else jnp.sqrt(rates[::-1] ** 2)[::-1]

    slopes = jax.grad(lambda y0, k: end(f, k, y0, rtol=1e-4).sum(), (0, 1))(y0, 2.0)
    assert_allclose(slopes[0], 0.5, rtol=1e-3)
    assert_allclose(slopes[1], (1 - y0).sum() / 4, rtol=1e-2)
