"""A simplified jaxpr is shorter, and has the same values and derivatives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcells as jc
from jaxcells._jax import kernel
from jaxcells._jax.jaxprs import Interpreter, equations, opened, primitives
from jaxcells._jax.simplify import simplified

pytestmark = pytest.mark.usefixtures("x64")

SIZE = 12
K, Y = np.linspace(0.5, 2, SIZE), np.linspace(1, 0.2, SIZE)


def simplify(f, *args):
    """The simplified jaxpr of `f`, and the function that it is."""
    closed = jax.make_jaxpr(f)(*args)
    jaxpr = simplified(opened(closed))
    return jaxpr, lambda *args: Interpreter({}).evaluate(
        jaxpr, *closed.consts, *jax.tree.leaves(args)
    )[0]


def count(jaxpr, name=None):
    return sum(name in (None, eqn.primitive.name) for eqn in equations(jaxpr))


def ring(k, y):
    """Reactions around a ring, with each rate written wherever it is used."""

    def rate(i):
        return k[i % len(y)] * y[i % len(y)] * y[(i + 1) % len(y)]

    return [2 * rate(i - 2) - rate(i) - rate(i - 1) - 0.1 * y[i] + 0.01 for i in range(len(y))]


def assert_same(f, g, *args):
    def everything(f):
        def loss(*args):
            return jnp.sum(jnp.sin(f(*args)))

        both = tuple(range(len(args)))
        ways = f, jax.jacfwd(f, both), jax.grad(loss, both), jax.hessian(loss, both[-1])
        return jax.tree.leaves(jax.jit(lambda *args: [way(*args) for way in ways])(*args))

    for got, expected in zip(everything(g), everything(f), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-11, atol=1e-12)


STYLES = {
    "stack": lambda k, y: jnp.stack(ring(k, y)),
    "array": lambda k, y: jnp.array(ring(k, y)),
    "unpacked": lambda k, y: jnp.stack(ring([*k], [*y])),
    "split": lambda k, y: jnp.concatenate(ring(k, jnp.split(y, SIZE))),
    "jit": jax.jit(lambda k, y: jnp.stack(ring(k, y))),
}


@pytest.mark.parametrize("f", STYLES.values(), ids=STYLES)
def test_scalar_equations_become_a_few_on_vectors(f):
    jaxpr, g = simplify(f, K, Y)
    assert count(jaxpr) <= 10
    np.testing.assert_allclose(g(K, Y), f(K, Y), rtol=1e-13)


def random_expressions(seed):
    operations = [
        lambda a, b: a + b,
        lambda a, b: a - b,
        lambda a, b: a * b,
        lambda a, b: 1 - 0.5 * (3 * a),
        lambda a, b: -a / (2 + b**2),
        lambda a, b: jnp.tanh(a) - jnp.where(a > b, a, 0.3),
        lambda a, b: (1 + a * a) ** 0.3,
    ]

    def f(k, t, y):
        rng, total = np.random.default_rng(seed), sum(y)
        values = [*y, *y, k[0], k[3] * k[1], t, total]
        for _ in range(2):
            picks = rng.integers(len(values), size=(35, 2))
            values = [operations[i % 7](values[a], values[b]) for i, (a, b) in enumerate(picks)]
        return jnp.stack([*(v - total for v in values), 1.5, t, y[2]])

    return f


@pytest.mark.slow
def test_values_and_derivatives_are_unchanged(monkeypatch):
    monkeypatch.setattr("jaxcells._jax.vectorise._FEWEST_EACH", 0)
    f, args = random_expressions(0), (K, np.float64(0.3), Y[:5])
    jaxpr, g = simplify(f, *args)
    assert "jaxcells_sparse" in primitives(jaxpr)
    assert_same(f, g, *args)


def test_sums_keep_their_order():
    def f(k, y):
        big, less, small = y[0], y[1], y[2]
        sums = big + less + small, big + (less + small), (big + small) + (less - small)
        return jnp.stack([*sums, *ring(k, y)])

    y = np.r_[1e20, -1e20, Y[2:]]
    np.testing.assert_array_equal(simplify(f, K, y)[1](K, y)[:3], [y[2], 0, 0])


def test_an_infinite_entry_spoils_no_other():
    f, y = STYLES["stack"], jnp.r_[np.inf, Y[1:]]
    np.testing.assert_allclose(simplify(f, K, y)[1](K, y), f(K, y), rtol=1e-13)


@pytest.mark.slow
def test_a_derivative_that_is_known_to_be_zero_meets_no_infinite_slope():
    def f(k, y):
        compared = jnp.where(y[1] / y[0] > 1, y[2], y[3])
        stopped = jnp.exp(-1 / jax.lax.stop_gradient(y[0]))
        return jnp.stack([compared, stopped, jnp.exp(-1 / y[1]), y[2] / y[1], *ring(k, y)])

    y = np.r_[0, Y[1:]]
    jaxpr, g = simplify(f, K, y)
    assert "jaxcells_sparse" in primitives(jaxpr)
    for way in jax.jacfwd, jax.jacrev:
        found = jax.jit(way(g, 1))(K, y)
        assert np.isfinite(found).all()
        np.testing.assert_allclose(found, jax.jit(way(f, 1))(K, y), atol=1e-13)


def test_a_repeated_term_is_computed_once_and_an_unused_one_never():
    jaxpr, _ = simplify(lambda y: [jnp.cos(y), jnp.exp(2 * y) + jnp.exp(2 * y)][1], Y)
    assert [eqn.primitive.name for eqn in jaxpr.eqns] == ["mul", "exp", "add"]


def test_literals_are_told_apart_by_their_bits():
    _, g = simplify(lambda y: 1 / (y * 0.0) - 1 / (y * -0.0), Y)
    assert np.isposinf(g(Y)).all()


def test_effects_and_callbacks_are_kept():
    def f(y):
        for _ in range(2):
            jax.debug.callback(lambda y: None, y)
        return sum(jax.pure_callback(np.sin, jax.typeof(y), y) for _ in range(2))

    jaxpr, _ = simplify(f, Y)
    assert count(jaxpr, "debug_callback") == count(jaxpr, "pure_callback") == 2


def test_each_use_of_a_custom_rule_gets_its_own_cotangent():
    clipped = jax.custom_vjp(lambda y: y)
    clipped.defvjp(lambda y: (y, None), lambda _, cotangent: (jnp.clip(cotangent, -1, 1),))
    _, g = simplify(lambda y: clipped(y) + clipped(y), 1.0)
    assert jax.grad(g)(1.0) == 2


def test_a_function_that_is_called_twice_is_opened_twice():
    inner = STYLES["jit"]

    def f(k, y):
        return inner(k, y) * inner(k, inner(k, y))

    jaxpr, g = simplify(f, K, Y)
    assert count(jaxpr) <= 20
    np.testing.assert_allclose(g(K, Y), f(K, Y), rtol=1e-12)


@pytest.mark.slow
def test_a_solve_has_the_same_gradient_and_still_fits_a_kernel(monkeypatch):
    fitted, fits = [], kernel.fits
    monkeypatch.setattr(kernel, "fits", lambda jaxpr: fitted.append(fits(jaxpr)) or fitted[-1])

    def on_vectors(k, y):
        rates = k * y * jnp.roll(y, -1)
        return 2 * jnp.roll(rates, 2) - rates - jnp.roll(rates, 1) - 0.1 * y + 0.01

    def gradient(f):
        def loss(k, y0):
            solution = jc.solve(lambda t, y, k: f(k, y), y0, (0.0, 1.0), k, method=jc.Rodas5P())
            return jnp.sum(solution.ys[-1] ** 2)

        lowered = jax.jit(jax.grad(loss, (0, 1))).lower(K, Y)
        return lowered.compile()(K, Y), lowered.as_text().count("\n")

    (found, lines), (expected, fewest) = map(gradient, (STYLES["stack"], on_vectors))
    assert fitted or not kernel.can_mark()
    assert all(fitted)
    assert lines < 1.3 * fewest
    np.testing.assert_allclose(found, expected, rtol=1e-9)
