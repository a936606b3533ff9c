"""Steady states against closed forms and SciPy, and flows that must not pass for settled."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from scipy.integrate import solve_ivp

import jaxcells as jc
from benchmarks.testset import rober

TIGHT = {"rtol": 1e-8, "atol": 1e-10}
ROTATION = np.array([[0.0, 1], [-1, 0]])


def polynomial(t, y, c):
    """Many flows in one function, so that they share a compiled program."""
    growth = c["exp"] * jnp.exp(-jnp.abs(y))
    return c["b"] + c["a"] @ y + y * (c["q"] @ y) + c["cube"] * y * y * y + growth


def settle(y0, dtype=np.float64, method=jc.Rodas5P(), throw=False, **given):  # noqa: B008
    shapes = {"a": (2, 2), "q": (2, 2), "b": (2,), "cube": (2,), "exp": (2,)}
    c = {name: np.broadcast_to(given.get(name, 0), s).astype(dtype) for name, s in shapes.items()}
    return jc.steady_state(polynomial, np.array(y0, dtype), c, method=method, throw=throw)


SETTLING = {
    "decay to zero": ([1, 2], {"a": -np.eye(2)}, [0, 0]),
    "at rest": ([1, 2], {}, [1, 2]),
    "conserved": ([1, 2], {"a": [[-0.3, 0.1], [0.3, -0.1]]}, [0.75, 2.25]),
    "bistable": ([0.01, -3], {"a": np.eye(2), "cube": -1}, [1, -1]),
    "seeds": ([1e-20, -1e-12], {"a": np.eye(2), "cube": -1}, [1, -1]),
    "extinct": ([0, 0.1], {"a": np.eye(2), "cube": -1}, [0, 1]),
    "near unstable": (
        [1.00001, 0.99999],
        {"a": np.eye(2) * -2, "q": np.eye(2) * 3, "cube": -1},
        [2, 0],
    ),
    "ringing": ([1, 0], {"a": ROTATION - 0.02 * np.eye(2), "b": [0.02, 1]}, [1, 0]),
    "spiral": ([3, 1], {"a": ROTATION - 0.02 * np.eye(2), "b": [0.02, 1]}, [1, 0]),
    "algebraic": ([1, 1], {"q": np.diag([-1, 0]), "cube": [0, -1]}, [0, 0]),
    "all slow": ([0, 5], {"a": -1e-8 * np.eye(2), "b": 1e-8}, [1, 1]),
}
STIFF = {
    "one slow": ([0, 5], {"a": np.diag([-1, -1e-8]), "b": [1, 1e-8]}, [1, 1]),
    "slow seed": ([0, 1e-12], {"a": np.diag([-1, 1e-8]), "b": [1, 0], "cube": [0, -1e-8]}, [1, 1]),
    "fast seed": ([0, 1e-12], {"a": np.diag([-1e-3, 9]), "b": [1e-3, 0], "cube": [0, -9]}, [1, 1]),
}
RESTLESS = {
    "undamped": ([1, 0], {"a": ROTATION}),
    "undamped below the tolerance": ([1e-10, 0], {"a": ROTATION}),
    "undamped about 1": ([1.0001, 1], {"a": ROTATION, "b": [-1, 1]}),
    "limit cycle": ([1, 0], {"a": ROTATION + np.diag([0, 1]), "cube": [0, -1]}),
    "unstable spiral": ([1e-12, 0], {"a": ROTATION + np.diag([0, 0.1]), "cube": [0, -1]}),
    "drift": ([1, 1], {"b": 1}),
    "slow drift": ([1, 1], {"a": np.diag([-1, 0]), "b": [0, 1e-14]}),
    "logarithm": ([0, 0], {"exp": 1}),
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", SETTLING | STIFF)
def test_closed_forms(x64, name, dtype):
    y0, given, expected = (SETTLING | STIFF)[name]
    result = settle(y0, dtype, **given)
    assert result.ok and result.y.dtype == dtype
    assert_allclose(result.y, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", SETTLING)
def test_closed_forms_with_an_explicit_method(x64, name):
    y0, given, expected = SETTLING[name]
    assert_allclose(settle(y0, method=jc.Tsit5(), **given).y, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("dtype", "method"),
    [(np.float32, jc.Rodas5P()), (np.float64, jc.Rodas5P()), (np.float64, jc.Tsit5())],
    ids=["float32", "float64", "Tsit5"],
)
@pytest.mark.parametrize("name", RESTLESS)
def test_a_flow_that_does_not_settle_fails(x64, name, dtype, method):
    y0, given = RESTLESS[name]
    result = settle(y0, dtype, method, **given)
    assert result.status == jc.Status.MAX_STEPS and not result.ok
    assert np.isnan(result.y).all()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("centre", [0, 1])
def test_the_steps_do_not_damp_an_oscillation_of_any_size(x64, centre, dtype):
    for phase, amplitude in enumerate(np.geomspace(2e-4, 1, 25)):
        y0 = centre + amplitude * np.array([np.cos(phase), np.sin(phase)])
        result = settle(y0, dtype, a=ROTATION, b=[-centre, centre])
        assert result.status == jc.Status.MAX_STEPS, amplitude


@pytest.mark.slow
def test_rounding_does_not_stall_stiff_networks_in_float32():
    tau, rng = np.logspace(-4, 1, 16, dtype=np.float32), np.random.default_rng(0)

    def f(t, y, args):
        return (jnp.tanh(args[0] @ y + args[1]) - y) / tau

    for _ in range(200):
        weight, bias = np.float32(rng.normal(size=(16, 16)) / 5), np.float32(rng.normal(size=16))
        y = np.float64(jc.steady_state(f, np.zeros(16, np.float32), (weight, bias)).y)
        assert_allclose(y, np.tanh(weight @ y + bias), atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("amplitude", [1e-4, 1e-2, 1])
def test_many_steps_at_a_loose_tolerance_do_not_damp_an_oscillation(x64, amplitude):
    def f(t, y, args):
        return ROTATION @ (y - 1)

    y0 = np.array([1 + amplitude, 1.0])
    assert not jc.steady_state(f, y0, rtol=0.03, max_steps=40_000, throw=False).ok


@pytest.mark.parametrize(
    ("y0", "given", "advice"),
    [
        ([1, 0], {"a": ROTATION}, "MAX_STEPS.*oscillates"),
        ([1, 0], {"a": [[-1, 1], [0, -1e-8]], "b": 1, "method": jc.Tsit5()}, "Rodas5P"),
        ([1, 1], {"b": 1e-20}, "MAX_STEPS.*drifts"),
        ([1, 1], {"cube": 1}, "blows up"),
        ([1, 1], {"a": np.eye(2)}, "grows|blows up"),
        ([np.nan, 1], {}, "NOT_FINITE.*Check y0"),
    ],
)
def test_a_concrete_failure_raises(x64, y0, given, advice):
    with pytest.raises(jc.SolveError, match=advice):
        settle(y0, throw=True, **given)


def test_drift_and_a_slow_process_behind_a_fast_exchange(x64):
    exchange = np.array([[-1.0, 1], [1, -1]])
    assert settle([1, 0], a=exchange, b=[1e-12, 0]).status == jc.Status.MAX_STEPS
    leaky = settle([1, 0], a=exchange - np.diag([0, 1e-8]), b=[3e-8, 0])
    assert_allclose(leaky.y, [3, 3], rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_robertson(x64, dtype):
    k = np.array([0.04, 3e7, 1e4], dtype)
    result = jc.steady_state(lambda *a: jnp.stack(rober(*a)), np.array([1, 0, 0], dtype), k)
    # In float32, the rounding errors of the fast reactions add up to more than the default atol.
    assert_allclose(result.y, [0, 0, 1], rtol=1e-3, atol=max(1e-6, 100 * np.finfo(dtype).eps))


def binding(t, y, k):
    flux = k[0] * y["a"] * y["b"] - k[1] * y["ab"]
    return {"a": -flux, "b": -flux, "ab": flux}


def bound(p, **options):
    result = jc.steady_state(binding, {"a": p[0], "b": p[1], "ab": 0 * p[0]}, p[2:], **options)
    return result.y["ab"]


def bound_exactly(p):
    half = (p[0] + p[1] + p[3] / p[2]) / 2
    return half - jnp.sqrt(half**2 - p[0] * p[1])


@pytest.mark.slow
def test_first_and_second_derivatives_keep_the_conservation_laws(x64):
    # The last two start at rest, where only the derivatives have to settle.
    ps = jnp.array([[1, 2, 3, 0.5], [2, 1, 1e-8, 3e-8], [0, 2, 3, 0.5], [0, 1, 1e-8, 1e-8]])

    def derivatives(function):
        def along(s, p):
            return function(p + s * jnp.array([1, -0.7, 0.4, 1.3]) * jnp.where(p == 0, 1, p))

        both = jax.jit(lambda p: jax.jvp(lambda s: jax.grad(along)(s, p), (0.0,), (1.0,)))
        return [both(p) for p in ps]

    found = derivatives(functools.partial(bound, method=jc.Tsit5(), **TIGHT))
    assert_allclose(found, derivatives(bound_exactly), rtol=0, atol=1e-7)


@pytest.mark.slow
def test_a_derivative_in_float32():
    p = jnp.array([1, 2, 3, 0.5])
    found = jax.jvp(bound, (p,), (p**2,))
    for mine, exact in zip(found, jax.jvp(bound_exactly, (p,), (p**2,)), strict=True):
        assert mine.dtype == jnp.float32
        assert_allclose(mine, exact, rtol=1e-4)


@pytest.mark.slow
def test_gradients_in_a_batch_with_failures(x64):
    def position(force, y0, damping, cube):
        def f(t, y, _):
            return jnp.stack([y[1], force - 2 * y[0] - damping * y[1] + cube * y[0] ** 3])

        result = jc.steady_state(f, y0)
        return jnp.where(result.ok, result.y[0], 0), result.ok

    # At rest and weakly damped; moving; undamped; blowing up; not finite.
    y0 = jnp.array([[0.5, 0], [3, 1], [3, 1], [3, 1], [np.nan, 0]])
    damping, cube = jnp.array([0.01, 1, 0, 1, 1]), jnp.array([0.0, 0, 0, 1, 0])

    def total(force, y0):
        positions, ok = jax.vmap(position, (None, 0, 0, 0))(force, y0, damping, cube)
        return positions.sum(), ok

    (by_force, by_start), ok = jax.jit(jax.grad(total, (0, 1), has_aux=True))(1.0, y0)
    assert_array_equal(ok, [True, True, False, False, False])
    assert_allclose(by_force, 2 * 0.5, rtol=1e-6)
    assert_allclose(by_start[:2], 0, atol=1e-6)
    assert_array_equal(by_start[2:], 0)


@pytest.mark.slow
def test_a_derivative_that_does_not_exist_is_nan(x64):
    def f(t, y, p):
        rate, capacity, arrivals, spin, leak = p
        x, z = y
        return jnp.stack([rate * x * (1 - x) + arrivals + spin * z, capacity - spin * x - leak * z])

    def total(y0, p):
        return jc.steady_state(f, y0, p, method=jc.Tsit5()).y.sum()

    both = jax.jit(jax.value_and_grad(total, (0, 1)))

    def check(y0, p, value, by_start, by_p):
        found, slopes = both(np.array(y0, float), np.array(p, float))
        assert_allclose(np.hstack([found, *slopes]), [value, *by_start, *by_p], atol=1e-5)

    nan = np.nan
    check([0.1, 0], [1, 2, 0, 0, 1], 3, [0, 0], [0, 1, 1, 1, -2])
    # x is extinct. What would bring it back has no derivative, and the rest does.
    check([0, 0], [1, 2, 0, 0, 1], 2, [nan, 0], [0, 1, nan, nan, -2])
    check([1, 2], [-1, 2, 0, 0, 1], 3, [nan] * 2, [nan] * 5)  # unstable at x = 1
    check([1, 2], [0, 1, -2, 1, 0], 3, [nan] * 2, [nan] * 5)  # a spring with no damping
    check([0.1, 2], [1, 0, 0, 0, 0], 3, [0, 1], [0, nan, 1, nan, nan])  # z is conserved
    check([0.1, 2], [1, 1, 0, 0, 0], nan, [nan] * 2, [nan] * 5)  # z drifts: a failure


@pytest.mark.slow
def test_an_unstable_equilibrium_of_a_large_system_has_no_derivative():
    def total(rate):
        def f(t, y, _):
            return 1 - y + jnp.where(jnp.arange(1100) == 7, rate * (y - 1), 0)

        pattern = scipy.sparse.eye(1100)
        return jc.steady_state(f, jnp.ones(1100), jac_sparsity=pattern, method=jc.Tsit5()).y.sum()

    slope = jax.jit(lambda rate: jax.jvp(total, (rate,), (1.0,)))
    assert_allclose([slope(0.5), slope(1.1)], [[1100, 0], [1100, np.nan]])


@pytest.mark.parametrize("scale", [1e-9, 1e-20])
def test_a_tiny_state_has_its_digits(scale):
    result = settle([0, 3 * scale], np.float32, a=[[-1, 1], [0, -0.01]], b=[scale, scale / 50])
    assert_allclose(result.y, [3 * scale, 2 * scale], rtol=1e-5)


@pytest.mark.slow
def test_the_derivative_follows_a_seed_below_the_tolerance(x64):
    def capacity(k):
        return jc.steady_state(lambda t, y, k: y * (1 - y / k), 1e-15, k).y

    assert_allclose(jax.jvp(capacity, (3.0,), (1.0,)), (3, 1), rtol=1e-6)


@pytest.mark.slow
def test_an_epidemic_against_scipy(x64):
    """Its invariant is not linear, so the end depends on the whole path."""

    def sir(t, y, beta):
        return [-beta * y[0] * y[1], beta * y[0] * y[1] - y[1]]

    def by_scipy(beta):
        return solve_ivp(
            sir, (0, 200), [1, 1e-3], "DOP853", args=(beta,), rtol=1e-12, atol=1e-14
        ).y[0, -1]

    def spared(beta):
        return jc.steady_state(sir, [1.0, 1e-3], beta, **TIGHT).y[0]

    slope = (by_scipy(2 + 1e-4) - by_scipy(2 - 1e-4)) / 2e-4
    assert_allclose(jax.jvp(spared, (2.0,), (1.0,)), (by_scipy(2), slope), rtol=1e-6)


@pytest.mark.slow
def test_a_dae(x64):
    def f(t, y, k):
        flux = k * y[2] - y[1]
        return jnp.stack([-flux, flux, y[2] - y[0] ** 2])

    def free(p, offset=0.0):
        y0 = jnp.stack([p[0], 0, p[0] ** 2 + offset])
        return jc.steady_state(f, y0, p[1], mass_matrix=np.diag([1.0, 1, 0])).y[0]

    def exact(p):
        return (jnp.sqrt(1 + 4 * p[0] * p[1]) - 1) / (2 * p[1])

    p = jnp.array([2.0, 3.0])
    assert_allclose(jax.jvp(free, (p,), (p,)), jax.jvp(exact, (p,), (p,)), rtol=1e-6)
    with pytest.raises(jc.SolveError, match="algebraic equations"):
        jax.jvp(functools.partial(free, offset=1.0), (p,), (p,))


@pytest.mark.slow
def test_inputs_that_depend_on_time(x64):
    def f(t, y, c):
        pulse = jnp.where((t > 1000) & (t < 1001), c[0], 0)
        return pulse + c[1] * (t > 5000) * (2 - y) + c[2] / (1 + t) + c[3] / (1 + t) ** 2

    run = functools.partial(jc.steady_state, f, 1.0, stops=[1000, 1001], rtol=1e-5, throw=False)
    assert_allclose([run(c).y for c in jnp.eye(4)], [2, 2, np.nan, 2], rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_late_input_is_waited_for(x64, dtype):
    """Each input, if it is met, tips the state from one well into the other."""
    path = jc.Path(np.array([0, 500, 503], dtype), np.array([0, 2, 0], dtype), kind="hold")

    def f(t, y, args):
        on, at = args
        inputs = [
            path(t),
            jnp.where((t > at) & (t < at + 3), 2, 0),
            jnp.where(jnp.abs(t - 2 * at) < 1.5, 2, 0),
            4 * jnp.exp(-((t - 3 * at) ** 2)),
            jnp.where((t % 24 > 20) & (t < at), 2, 0),
            jnp.where(t // 1 == at, 4, 0),
            jnp.where(t % 240 > 239.99, 2, 0),
            jnp.sin(t) * jnp.tanh(t / 1e3) ** 8 / 4,
        ]
        return y - y**3 + on @ jnp.stack(inputs, dtype=dtype)

    def run(on, at):
        return jc.steady_state(f, dtype(-1), (on, dtype(at)), throw=False).y

    assert_allclose(run(np.zeros(8, dtype), 300), -1)
    for on, expected in zip(np.eye(8, dtype=dtype), [1] * 6 + [np.nan] * 2, strict=True):
        assert_allclose(run(on, 300), expected, rtol=1e-5, err_msg=str(on))


@pytest.mark.slow
def test_the_derivative_in_the_time_of_a_switch(x64):
    def filled(until):
        def f(t, y, _):
            return jnp.where((t > 40) & (t < until), 2.0, 0)

        return jc.steady_state(f, 1.0, method=jc.Tsit5()).y

    assert_allclose(jax.jvp(filled, (50.0,), (1.0,)), (21, 2), rtol=1e-3)


@pytest.mark.slow
def test_throw_and_dt_max_under_jit():
    @jax.jit
    def rest(dt_max):
        options = {"method": jc.Tsit5(), "max_steps": 100, "dt_max": dt_max, "throw": True}
        return jc.steady_state(lambda t, y, _: 2 - y, 0.0, **options).y

    assert_allclose(rest(1.0), 2, rtol=1e-6)
    with pytest.raises(Exception, match="steady_state failed with MAX_STEPS"):
        rest(1e-3).block_until_ready()


@pytest.mark.slow
@pytest.mark.parametrize(
    "option",
    [{"jac": lambda t, y, _: -jnp.eye(2)}, {"jac_sparsity": np.eye(2, dtype=bool)}],
    ids=["jac", "jac_sparsity"],
)
def test_a_complex_state_with_a_known_jacobian(option):
    assert_allclose(jc.steady_state(lambda t, y, _: 1 + 2j - y, 0j, **option).y, 1 + 2j, rtol=1e-6)


@pytest.mark.parametrize("name", ["ts", "fixed_steps", "adjoint", "events", "dense", "tol"])
def test_options_that_do_not_apply_are_refused_by_name(name):
    with pytest.raises(TypeError, match=f"steady_state: got {name}"):
        jc.steady_state(lambda t, y, _: -y, 1.0, **{name: 1})
