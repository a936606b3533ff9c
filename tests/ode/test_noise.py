"""`solve_sde`, against exact solutions."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.stats
from jax.extend.random import threefry_2x32
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose, assert_array_equal

import jaxcells as jc
from jaxcells.ode.noise import integrate
from jaxcells.ode.noise.grid import step_ends
from jaxcells.ode.noise.normals import normals, seed_of, threefry

KEY = jax.random.key(0)
METHODS = jc.Euler(), jc.Heun(), jc.Trapezoid()
ALPHA, BETA = GBM = np.array([1.01, 0.87])
every_method = pytest.mark.parametrize("method", METHODS, ids=repr)
slow = pytest.mark.slow


def gbm(p=GBM, key=KEY, ts=(0.0, 1.0), y0=0.5, **options):
    """dX = αX dt + βX dW."""
    options = {"calculus": "ito"} | options
    return jc.solve_sde(
        lambda t, y, p: p[0] * y, lambda t, y, p: p[1] * y, y0, ts, p, key=key, **options
    )


def exact_gbm(t, w, p=GBM):
    return 0.5 * jnp.exp((p[0] - p[1] ** 2 / 2) * t + p[1] * w)


def paths(solve, count):
    return jax.device_get(
        jax.jit(jax.vmap(lambda key: solve(key=key)))(jax.random.split(KEY, count))
    )


def rms(error):
    return np.sqrt(np.mean(np.square(error)))


def order(solve, error, count=1000):
    """From the errors with 16 and with 256 steps."""
    coarse, fine = (error(paths(functools.partial(solve, steps=n), count)) for n in (16, 256))
    return np.log(coarse / fine) / np.log(16)


@slow
@pytest.mark.parametrize(
    ("method", "expected"), [*zip(METHODS, [0.5, 1, 0.5], strict=True)], ids=repr
)
def test_strong_order(method, expected):
    def error(sol):
        return np.abs(sol.y_end - exact_gbm(1, sol.brownian[:, -1])).mean()

    assert order(functools.partial(gbm, method=method), error) == pytest.approx(expected, abs=0.1)


@slow
@every_method
def test_weak_order(method, x64):
    """Of E X. The exact solution on the same path, whose mean is known, takes out most scatter."""

    def bias(steps):
        p = np.array([ALPHA, 0.3])
        sol = paths(functools.partial(gbm, p, steps=steps, method=method), 100_000)
        return abs(np.mean(sol.y_end - exact_gbm(1, sol.brownian[:, -1], p)))

    # The mean of a linear equation follows its drift, where the last two methods have order 2.
    assert np.log(bias(4) / bias(16)) / np.log(4) > 0.85


@slow
def test_noise_that_does_not_commute():
    """X₂ = ∫W₁ dW₂. With n steps E X₂² is (1 − 1/n)/2 by Euler, and (1 − 1/2n)/2 by Heun."""
    for method, expected in ((jc.Euler(), 3 / 8), (jc.Heun(), 7 / 16)):
        solve = functools.partial(
            jc.solve_sde,
            lambda t, y, _: 0 * y,
            lambda t, y, _: jnp.array([1, y[0]]),
            jnp.zeros(2),
            [0, 1],
            steps=4,
            calculus="ito",
            method=method,
        )
        assert np.mean(paths(solve, 100_000).y_end[:, 1] ** 2) == pytest.approx(expected, abs=0.01)


A = np.array([[-0.5, 0.3], [-0.2, 0.1]])
# dy = A y dt + Σₖ Bₖ y dWₖ, where the Bₖ do not commute. As a diagonal noise, Bₖ has only row k.
COUPLED = np.array([[0.4, 0.5], [-0.6, 0.3]])
B = {
    "diagonal": np.eye(2)[:, :, None] * COUPLED[None],
    "general": np.stack([COUPLED, [[0.0, 0.4], [0.3, 0.0]], [[0.2, 0.0], [0.0, -0.4]]]),
}


@slow
@every_method
@pytest.mark.parametrize("noise", B)
def test_every_method_solves_the_stated_equation(method, noise):
    """The same process in both calculi: the paths agree, and have the exact mean and moments."""
    y0, terms = np.array([1.0, -0.5]), B[noise]

    def solve(calculus, matrix, key):
        def diffusion(t, y, _):
            return COUPLED @ y if noise == "diagonal" else (terms @ y).T

        options = {"key": key, "dt": 0.01, "calculus": calculus, "noise": noise, "method": method}
        return jc.solve_sde(lambda t, y, _: matrix @ y, diffusion, y0, [0, 1], **options).y_end

    ito = paths(functools.partial(solve, "ito", A), 10_000)
    other = paths(functools.partial(solve, "stratonovich", A - (terms @ terms).sum(0) / 2), 10_000)
    # Trapezoid's matrix is the Jacobian of the drift as it was given.
    assert rms(ito - other) < (5e-3 if method == jc.Trapezoid() else 1e-5)
    second = np.kron(A, np.eye(2)) + np.kron(np.eye(2), A) + sum(np.kron(b, b) for b in terms)
    for samples, expected in (
        (ito, scipy.linalg.expm(A) @ y0),
        (np.einsum("ni,nj->nij", ito, ito), scipy.linalg.expm(second) @ np.kron(y0, y0)),
    ):
        samples = samples.reshape(len(ito), -1)
        assert (abs(samples.mean(0) - expected) < 4 * samples.std(0) / len(ito) ** 0.5).all()


@slow
def test_an_elementwise_diffusion_is_converted_in_linear_memory():
    def size(diffusion):
        def final(y):
            options = {"key": KEY, "steps": 1, "calculus": "ito"}
            return jc.solve_sde(lambda t, y, _: -y, diffusion, y, [0, 1], **options).y_end

        return jax.eval_shape(final, jax.ShapeDtypeStruct((10**6,), jnp.float32)).size

    assert size(lambda t, y, _: jax.nn.softplus(y)) == 10**6
    with pytest.raises(ValueError, match=r"not elementwise would take .* need no conversion"):
        size(lambda t, y, _: y * y.mean())


@slow
def test_trapezoid_keeps_the_variances_of_a_stiff_problem():
    def solve(key, method=METHODS[2]):
        def drift(t, y, k):
            return jnp.array([y[1] - y[0], -k * y[1]])

        options = {"key": key, "dt": 0.01, "calculus": "ito", "method": method}
        return jc.solve_sde(
            drift, lambda t, y, k: jnp.array([0, k]), jnp.ones(2), [0, 1], 1000.0, **options
        )

    final = paths(solve, 20_000).y_end  # Each tolerance is about four standard errors.
    assert final[:, 0].mean() == pytest.approx(0.3682476888603026, abs=0.02)
    assert_allclose(final.var(0), [0.4316973193250224, 500], rtol=0.04)
    assert np.cov(final.T)[0, 1] == pytest.approx(0.4995004995004995, abs=0.4)
    with pytest.raises(jc.SolveError, match=r"NOT_FINITE .* method=Trapezoid\(\)"):
        solve(KEY, jc.Euler())


@slow
@every_method
def test_time_reaches_both_functions(method, x64):
    """dy = t dt + t dW from t = 1."""
    ts = np.linspace(1, 2, 9)
    options = {"key": KEY, "steps": 1, "calculus": "ito", "method": method, "t0": 1}
    sol = jc.solve_sde(lambda t, y, _: t, lambda t, y, _: t, 0.0, ts[1:], **options)
    left, middle = ts[:-1], ts[:-1] + 1 / 16
    f, g = {"Euler": (left, left), "Heun": (middle, middle), "Trapezoid": (middle, left)}[
        type(method).__name__
    ]
    assert_allclose(sol.ys, np.cumsum(f / 8 + g * np.diff(sol.brownian, prepend=0)), 1e-12)


@slow
@pytest.mark.parametrize("noise", ["diagonal", "general"])
def test_a_complex_pytree(noise):
    """dz = i z ∘ dW stays on its circle, so its Itô drift is −z/2."""
    y0 = {"z": jnp.array([1 + 0j, 2j]), "w": jnp.float16(0)}

    def diffusion(t, y, _):
        g = {"z": 1j * y["z"], "w": 1.0}
        return g if noise == "diagonal" else jax.tree.map(lambda a: jnp.expand_dims(a, -1), g)

    options = {"key": KEY, "dt": 1e-3, "calculus": "ito", "noise": noise}
    sol = jc.solve_sde(lambda t, y, _: {"z": -y["z"] / 2, "w": 0}, diffusion, y0, [0, 1], **options)
    w = sol.brownian if noise == "diagonal" else {"z": sol.brownian, "w": sol.brownian[:, 0]}
    assert (sol.ys["z"].dtype, sol.ys["w"].dtype) == (jnp.complex64, jnp.float16)
    assert_allclose(sol.ys["z"], np.asarray(y0["z"]) * np.exp(1j * np.asarray(w["z"])), 5e-3)
    assert_allclose(sol.ys["w"], w["w"], 1e-3)


@slow
@pytest.mark.parametrize("method", METHODS[1:], ids=repr)
def test_derivatives_against_finite_differences(method, x64):
    """Over several blocks, in y0, the times, args and a closed-over value."""

    def outputs(p):
        sol = jc.solve_sde(
            lambda t, y, a: jnp.sin(a * y[::-1] + t),
            lambda t, y, _: p[1] * jnp.cos(y * y[0]),
            jnp.array([p[2], 0.3]),
            jnp.array([0.1, 0.4, 0.4, 1.0, 1.0]).at[-1].set(jnp.nan)
            + p[3] * jnp.array([1, 2, 2, 3, 0]),
            p[0],
            key=KEY,
            steps=100,
            calculus="ito" if method == jc.Heun() else "stratonovich",
            method=method,
        )
        return jnp.nansum(sol.ys) ** 2 + sol.y_end[0] * sol.t_end + sol.brownian[3, 0]

    p = np.array([0.7, 0.4, 1.0, 0.05])
    both = jax.jit(jax.value_and_grad(outputs))
    differences = [(both(p + e)[0] - both(p - e)[0]) / 2e-6 for e in 1e-6 * np.eye(4)]
    assert_allclose(both(p)[1], differences, 1e-6)


@slow
@pytest.mark.parametrize("kept", [0, 4096], ids=["drawn again", "kept"])
def test_one_key_gives_one_path(kept, x64, monkeypatch):
    """Euler's X is X₀ Π (1 + αh + β ΔW), whichever transformation takes the steps."""
    monkeypatch.setattr(integrate, "_KEPT_STEPS", kept)
    jax.clear_caches()
    increments = np.diff(gbm(ts=np.linspace(0, 1, 602), steps=1).brownian)

    def final(p, key=KEY):
        return gbm(p, key, steps=601, method=jc.Euler()).y_end

    slopes = np.stack([np.full(601, 1 / 601), increments])
    factors = 1 + GBM @ slopes
    value, shares = 0.5 * factors.prod(), slopes / factors
    first = shares.sum(1)
    if kept:
        assert_allclose(jax.jvp(final, (GBM,), (np.ones(2),)), [value, value * first.sum()], 1e-10)
        keys = jax.vmap(jax.random.PRNGKey)(jnp.arange(2))
        same, other = jax.vmap(final, (None, 0))(GBM, keys).tolist()
        assert same == pytest.approx(value, 1e-10) and other != pytest.approx(value)
    else:
        second = np.outer(first, first) - shares @ shares.T
        assert_allclose(jax.jit(jax.hessian(final))(GBM), value * second, 1e-10)
    assert_allclose(np.hstack(jax.value_and_grad(final)(GBM)), value * np.append(1, first), 1e-10)


@slow
def test_the_normal_numbers(x64):
    seed, steps = seed_of(KEY), jnp.arange(2**30 - 20_000, 2**30)
    counters = jnp.uint32(steps), jnp.uint32(steps[::-1])
    assert_array_equal(jax.jit(threefry)(seed, *counters), threefry_2x32(seed, jnp.stack(counters)))
    draw = jax.jit(normals, static_argnums=(2, 3))
    single, double = (np.asarray(draw(seed, steps, 3, each)) for each in ("float32", "float64"))
    assert_allclose(*map(scipy.stats.norm.cdf, (single, double)), rtol=0, atol=1e-6)
    assert scipy.stats.kstest(double.ravel(), "norm").pvalue > 0.01
    assert_allclose(np.cov(double.T), np.eye(3), atol=0.03)


@slow
def test_vmap_leaves_the_seed_of_any_kind_of_key():
    keys = jax.random.split(jax.random.key(0, impl="rbg"))
    first, second = jax.jit(jax.vmap(seed_of))(keys)
    assert_array_equal(second, jax.jit(seed_of)(keys[1]))
    assert (first != second).all()


def test_a_float32_dt_does_not_blur_float64_times():
    assert step_ends(None, np.array([1e6, 1e6 + 1.4]), np.float32(1), None, jnp.float32) == [2]


@slow
def test_the_noise_is_white_across_blocks():
    increments = np.diff(gbm(ts=np.arange(5001), steps=1, p=np.zeros(2)).brownian)
    correlations = np.correlate(increments, increments, "full")[len(increments) - 1 :] / 5000
    assert correlations[0] == pytest.approx(1, abs=0.06) and abs(correlations[1:]).max() < 0.07
    assert len(np.unique(increments)) > 4900


@slow
def test_a_long_gradient_keeps_few_states_and_little_noise():
    """Even if the saves crowd into one block."""
    y0, steps, ts = jnp.ones(100), 100_000, [*np.arange(400) * 1e-5, 1]
    gradient = jax.jit(jax.grad(lambda p: gbm(p, ts=ts, y0=y0, dt=1 / steps).ys.sum()))
    memory = gradient.lower(GBM).compile().memory_analysis().temp_size_in_bytes
    assert memory < steps / 10 * y0.nbytes


@slow
def test_padded_and_repeated_times():
    plain = gbm(ts=[0, 0.25, 1], dt=0.002)
    sol = gbm(ts=[0, 0, 0.25, 0.25, 1, np.nan], dt=0.002)
    assert sol.ok and sol.t_end == 1 and sol.y_end == plain.y_end and sol.stats.accepted == 500
    for got, expected in ((sol.ys, plain.ys), (sol.brownian, plain.brownian)):
        assert_array_equal(got, [*np.asarray(expected)[[0, 0, 1, 1, 2]], np.nan])
    ts = jnp.array([[0, 0.25, 1], [0, 0.25, np.nan], [0, np.nan, np.nan]])
    sol = jax.vmap(lambda ts: gbm(ts=ts, steps=200))(ts)
    assert sol.ok.all() and sol.stats.accepted.tolist() == [400, 200, 0]
    assert_allclose(sol.y_end, sol.ys[0, ::-1])
    assert_allclose(sol.y_end[1], gbm(ts=[0, 0.25], steps=200).y_end, 1e-6)
    assert gbm(ts=[3.0], dt=0.1).ys.tolist() == [0.5]


@slow
def test_dt_gives_the_fewest_steps():
    for ts, steps in ((jnp.linspace(0, 1, 101), 100), ([0, 0.001, 0.0111, 0.0311], 5)):
        stats = jax.jit(functools.partial(gbm, ts=ts, dt=0.01))().stats
        assert (stats.accepted, stats.evaluations, stats.by_method) == (
            steps,
            2 * steps,
            {"Heun": steps},
        )


@slow
def test_a_path_fails_alone():
    """y′ = k y² blows up at 1 / (k y₀). One path does so midway, and one at its first step."""
    y0s = jnp.array([0.1, 2.0, 1e30, np.nan])

    def solve(k, y0):
        options = {"key": KEY, "dt": 1 / 300, "calculus": "ito", "throw": False}
        return jc.solve_sde(
            lambda t, y, k: k * y**2, lambda t, y, k: k * y / 100, y0, [0, 0.2, 1], k, **options
        )

    def ys(k, y0s):
        return jax.vmap(solve, (None, 0))(k, y0s).ys

    sol = jax.vmap(solve, (None, 0))(1.0, y0s)
    assert sol.status.tolist() == [jc.Status.SUCCESS] + 3 * [jc.Status.NOT_FINITE]
    reached = np.array([[1, 1], [1, 0], [0, 0], [0, 0]], bool)
    assert_array_equal(np.isfinite(sol.ys[:, 1:]), reached)
    assert sol.t_end[1] == pytest.approx(0.5, abs=0.02) and 100 < sol.y_end[1] < np.inf
    assert sol.explain().startswith("member 1: solve failed with NOT_FINITE at t = 0.5")
    slopes = jax.jacfwd(ys)(1.0, y0s)[:, 1:]
    assert_array_equal(np.isfinite(slopes), reached)
    assert_allclose(slopes[1, 0], 0.2 * sol.ys[1, 1] ** 2, 0.03)

    def total(k, y0s, mask):
        return jnp.where(mask, ys(k, y0s)[:, 1:], 0).sum()

    gradient = jax.jit(jax.grad(total))
    assert_allclose(gradient(1.0, y0s, reached), np.nansum(slopes), 1e-4)
    assert np.isnan(gradient(1.0, y0s, np.roll(reached, 1, 0)))
    assert gradient(1.0, y0s * np.nan, reached & False) == 0
    assert np.isfinite(jax.jit(jax.grad(jax.grad(total)))(1.0, y0s, reached))


@slow
def test_a_square_root_at_zero_has_a_gradient():
    def final(p):
        drift, diffusion = lambda t, y, p: p[0] - y, lambda t, y, p: p[1] * jnp.maximum(y, 0) ** 0.5
        return jc.solve_sde(drift, diffusion, 0.0, [0, 1], p, key=KEY, dt=0.1, calculus="ito").y_end

    assert np.isfinite(jax.grad(final)(jnp.array([0.1, 1.0]))).all()


@slow
@pytest.mark.parametrize(
    ("ts", "advice"),
    [([0, 2, 1], "one direction"), ([0, np.inf, 1], "finite"), ([2, 1, 0], "direction in time")],
)
def test_bad_times(ts, advice):
    ts = np.float32(ts)
    with pytest.raises(jc.SolveError, match=f"BAD_TIMES .* {advice}"):
        gbm(ts=ts, dt=1.0)
    sol = jax.jit(lambda ts: gbm(ts=ts, steps=1))(ts)
    assert sol.status == jc.Status.BAD_TIMES and np.isnan(sol.ys).all()


@slow
def test_times_too_large_for_the_diffusion():
    options = {"key": KEY, "dt": 0.1, "calculus": "ito"}
    with pytest.raises(jc.SolveError, match="Shift the origin"):
        jc.solve_sde(lambda t, y, _: y, lambda t, y, _: jnp.sin(t), 1.0, [1e7, 1e7 + 9], **options)


@slow
def test_throw_raises_under_jit():
    with pytest.raises(Exception, match="NOT_FINITE"):
        jax.jit(lambda y0: gbm(y0=y0, steps=1, throw=True).ys)(np.nan).block_until_ready()


@slow
@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Manual])
def test_paths_on_a_mesh(kind):
    keys, mesh = jax.random.split(KEY, 4), jax.make_mesh((4,), ("x",), (AxisType.Explicit,))

    def finals(p, keys):
        return jax.vmap(lambda key: gbm(p, key, steps=2).y_end)(keys)

    def gradient(finals, keys):
        return jax.jit(jax.grad(lambda p, keys: finals(p, keys).sum()))(GBM, keys)

    expected = gradient(finals, keys)
    with jax.set_mesh(mesh):
        manual = jax.shard_map(finals, in_specs=(P(), P("x")), out_specs=P("x"))
        got = gradient(manual if kind == AxisType.Manual else finals, jax.device_put(keys, P("x")))
    assert_allclose(got, expected, 1e-5)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        *[
            ({"dt": dt}, ValueError, "dt must be a finite positive")
            for dt in (0, -1, np.nan, np.inf)
        ],
        ({"dt": [0.1, 0.2]}, TypeError, "dt must be a finite positive"),
        ({"dt": 1e-8}, ValueError, r"got 1e\+08 steps; expected at most 8.39e\+06 in float32"),
        ({"dt": 1e-320}, ValueError, "got inf steps"),
        ({"steps": 10**30}, ValueError, "Lower steps"),
        ({"steps": 0.5}, TypeError, "steps must be a positive integer"),
        ({}, TypeError, "expected one of dt and steps"),
        ({"dt": 0.1, "steps": 1}, TypeError, "expected one of dt and steps"),
        ({"steps": 1, "calculus": None}, ValueError, "calculus must be one of"),
        ({"steps": 1, "noise": "scalar"}, ValueError, "noise must be one of"),
        ({"steps": 1, "method": jc.Tsit5()}, TypeError, r"Trapezoid\(\), got Tsit5\(\)"),
        ({"steps": 1, "key": 0}, TypeError, "expected one key"),
        ({"steps": 1, "key": jax.random.split(KEY)}, TypeError, "vmap over their keys"),
        ({"steps": 1, "step": 1}, TypeError, "unexpected keyword argument 'step'"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        gbm(**options)


def test_the_other_options_of_solve_are_refused_by_name():
    own, others = (inspect.signature(f).parameters.keys() for f in (jc.solve_sde, jc.solve))
    assert {"rtol", "events", "adjoint", "dense"} < others - own
    for name in others - own - {"f"}:
        with pytest.raises(TypeError, match=f"got {name}, an option of solve"):
            gbm(steps=1, **{name: 1})
    with pytest.raises(TypeError, match=r"got Trapezoid\(\), which is for solve_sde"):
        jc.solve(lambda t, y, _: y, 1.0, [0, 1], method=jc.Trapezoid(), fixed_steps=1)


@pytest.mark.parametrize("name", ["dt", "ts", "t0"])
def test_dt_needs_concrete_times(name):
    given = {"dt": 0.1, "ts": np.ones(1), "t0": 0.0}
    with pytest.raises(TypeError, match="give steps=n"):
        jax.eval_shape(lambda value: gbm(**given | {name: value}), given[name])


@pytest.mark.parametrize(
    ("noise", "diffusion", "error", "message"),
    [
        ("diagonal", lambda y: 1.0, ValueError, r"shapes of y0, \[\(2,\), \(\)\]; got \(\)"),
        ("diagonal", lambda y: [jnp.eye(2), y[0]], ValueError, "needs noise='general'"),
        ("general", lambda y: y, ValueError, "a last axis over the same noises"),
        ("general", lambda y: [jnp.eye(2), jnp.ones(3)], ValueError, "the same noises"),
        ("diagonal", lambda y: [1j * y[0], y[1]], TypeError, "diffusion to return real values"),
        ("diagonal", jax.lax.stop_gradient, TypeError, "expected its true derivative"),
    ],
)
def test_bad_diffusions(noise, diffusion, error, message):
    y0, options = [jnp.ones(2), 1.0], {"key": KEY, "steps": 1, "calculus": "ito", "noise": noise}
    with pytest.raises(error, match=message):
        jc.solve_sde(lambda t, y, _: y, lambda t, y, _: diffusion(y), y0, [0, 1], **options)


def derivative_shape(drift, diffusion=lambda t, y, p: 1 + 0 * y):
    def final(p):
        return jc.solve_sde(drift, diffusion, 0.1, [0, 1], p, key=KEY, dt=0.1, calculus="ito").ys

    return jax.eval_shape(jax.jacfwd(final), 0.5).shape


def test_a_derivative_that_moves_a_jump_is_refused():
    """The steps' own would be 0 on every path, though the mean moves with the threshold."""
    with pytest.raises(TypeError, match="through lt, where the drift may jump"):
        derivative_shape(lambda t, y, p: jnp.where(y < p, 1.0, -1.0))
    with pytest.raises(TypeError, match="through gt, where the diffusion may jump"):
        derivative_shape(lambda t, y, p: y, lambda t, y, p: jnp.where(t > p, 1.0, 0 * y))


def test_kinks_and_jumps_that_stay_are_differentiated():
    path = jc.Path(np.arange(3.0), np.arange(3.0))
    kinked = jax.nn.relu, jax.nn.leaky_relu, jax.nn.elu, jax.nn.selu, jax.nn.softplus, jnp.abs

    def drift(t, y, p):
        return sum(each(p * y) for each in kinked) + p * (t > 0.5) + p * path(t)

    assert derivative_shape(drift, lambda t, y, p: jnp.sqrt(jnp.maximum(y, 0))) == (2,)
