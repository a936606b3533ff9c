"""Second derivatives where f, or its slope, jumps."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose
from scipy.integrate import solve_ivp

import jaxcells as jc

pytestmark = [pytest.mark.usefixtures("x64"), pytest.mark.slow]

# Each is max(x, 0).
RAMPS = [
    jax.nn.relu,
    lambda x: jax.nn.relu6(x / 9) * 9,
    lambda x: (x + jnp.abs(x)) / 2,
    lambda x: x - jnp.minimum(x, 0),
    lambda x: lax.clamp(0.0, x, 99.0),
    lambda x: jnp.where(x > 0, x, 0),
    lambda x: jnp.where(x + 1 > 1, x, 0),
    lambda x: jnp.stack([x, 0 * x]).max(),
    lambda x: jnp.sort(jnp.stack([x, 0 * x]))[1],
    lambda x: (x + jnp.sqrt(x**2)) / 2,
]


def second(function):
    return jax.jacfwd(jax.jacfwd(function))


def test_one_kink_in_other_words_and_a_jump():
    """y′ = k + max(y − 1, 0) for each word, and last y′ = k below 1 and y above."""

    def f(t, y, k):
        ramps = [k + ramp(y[i] - 1) for i, ramp in enumerate(RAMPS)]
        return jnp.stack([*ramps, jnp.where(y[-1] < 1, k, y[-1])])

    y0, k = np.linspace(0, 0.3, len(RAMPS) + 1), 1.5
    got = second(lambda k: jc.solve(f, y0, [0, 2], k, method=jc.Tsit5(), rtol=1e-5).ys[-1])(k)
    gap = 1 - y0
    kinks = np.exp(2 - gap / k) * gap**2 / k**3
    assert_allclose(got, [*kinks[:-1], kinks[-1] * (1 / k - 2 / gap[-1])], rtol=1e-3)


def test_a_batch_of_relu_fields_backwards_in_time():
    rng = np.random.default_rng(0)
    inner, outer = rng.normal(size=(2, 8, 3)) / 2
    y0, scales = np.array([1.0, -1, 0.5]), np.array([0.7, 1.5])

    def field(xp, y, k):
        return xp.sin(xp.maximum(k * inner @ y + np.linspace(-1, 1, 8), 0) @ outer) + y

    def reference(k):
        options = {"rtol": 1e-12, "atol": 1e-12}
        return solve_ivp(lambda t, y: field(np, y, k), (2, 0), y0, **options).y[:, -1].sum()

    def loss(k):
        f = lambda t, y, k: field(jnp, y, k)  # noqa: E731
        return jc.solve(f, y0, [2, 0], k, method=jc.Tsit5(), rtol=1e-6).ys[-1].sum()

    expected = [
        (reference(k + 2e-3) - 2 * reference(k) + reference(k - 2e-3)) / 4e-6 for k in scales
    ]
    assert_allclose(jax.vmap(jax.hessian(loss))(scales), expected, rtol=2e-3)


def test_a_third_derivative_is_nan_only_across_a_kink():
    def end(k):
        f = lambda t, y, k: k**3 + jax.nn.relu(y - 1)  # noqa: E731
        return jc.solve(f, 0.0, [0, 2], k, method=jc.Tsit5()).ys[-1]

    third = jax.jit(jax.jacfwd(second(end)))
    assert_allclose([third(1.0), third(0.5)], [np.nan, 12])


def test_an_event_on_the_kink_gives_nan_and_one_beside_it_does_not():
    def end(k, level):
        event = jc.Event(lambda t, y, k: y - level)
        f = lambda t, y, k: k + jax.nn.relu(y - 1)  # noqa: E731
        return jc.solve(f, 0.0, [0, 2], k, method=jc.Tsit5(), rtol=1e-5, events=event).ys[-1]

    curvature = jax.jit(second(end))
    assert_allclose([curvature(1.0, x) for x in (1.0, 0.9, 1.1)], [np.nan, np.e, np.e], 1e-3)
