"""Each method shows its order, on a non-autonomous problem with a known solution."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcells as jc

pytestmark = pytest.mark.usefixtures("x64")


def exact(t):
    return jnp.stack([jnp.sin(2 * t) + 2, jnp.exp(-t) * jnp.cos(t), 1 / (1 + t**2)])


def coupling(t, y):
    return jnp.stack([-y[0] * y[1] + jnp.sin(t) * y[2], y[2] ** 2 - y[1], jnp.cos(y[0]) - 2 * y[2]])


def f(t, y, _):
    """Nonlinear in y and in t, and forced so that `exact` solves it."""
    return coupling(t, y) - coupling(t, exact(t)) + jax.jvp(exact, (t,), (jnp.ones_like(t),))[1]


def slope(sizes, errors):
    return np.polyfit(np.log(sizes), np.log(errors), 1)[0]


@pytest.mark.parametrize(
    ("method", "order"),
    [(jc.Rosenbrock23(), 2), (jc.Rodas4(), 4), (jc.Rodas5P(), 5), (jc.Tsit5(), 5)],
    ids=repr,
)
def test_order_of_convergence(method, order):
    @jax.jit
    def error(ts):
        end = jc.solve(f, exact(0.0), ts, method=method, fixed_steps=1).ys[-1]
        return jnp.linalg.norm(end - exact(1.0))

    counts = np.array([64, 96, 128])
    # Repeating the last time gives every run one shape, and so one compilation.
    errors = [error(np.minimum(np.arange(129) / count, 1)) for count in counts]
    assert slope(1 / counts, errors) == pytest.approx(order, abs=0.25)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "order"),
    [(jc.Rosenbrock23(), 2), (jc.Rodas4(), 3), (jc.Rodas5P(), 4), (jc.Tsit5(), 4)],
    ids=repr,
)
def test_order_of_dense_output(method, order):
    @jax.jit
    def error(h):
        ts = 0.3 + h * jnp.array([0, 0.2, 0.45, 0.8, 1])
        sol = jc.solve(f, exact(0.3), ts, method=method, dt0=h, rtol=1, atol=1)
        return jnp.linalg.norm(sol.ys[1:-1] - exact(ts[1:-1]).T), sol.stats.accepted

    sizes = np.array([0.02, 0.01, 0.005])
    errors, steps = np.array([error(h) for h in sizes]).T
    assert (steps == 1).all()
    assert slope(sizes, errors) == pytest.approx(order + 1, abs=0.25)
