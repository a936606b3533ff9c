"""The Rosenbrock methods under Diffrax's driver."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxcells as jc

dfx = pytest.importorskip("diffrax")
optx = pytest.importorskip("optimistix")

from jaxcells.interop.diffrax import as_diffrax  # noqa: E402

pytestmark = [
    pytest.mark.usefixtures("x64"),
    pytest.mark.filterwarnings("ignore:Complex dtype support in Diffrax"),
]
SOLVER = as_diffrax(jc.Rodas5P())


def pid(**options):
    return dfx.PIDController(rtol=1e-8, atol=1e-11, **options)


def solve(f, t0, t1, y0, args=None, *, dt0=None, solver=SOLVER, **options):
    term = f if isinstance(f, dfx.AbstractTerm) else dfx.ODETerm(f)
    options = {"stepsize_controller": pid(), "max_steps": 256, "throw": False, **options}
    return dfx.diffeqsolve(term, solver, t0, t1, dt0, y0, args, **options)


@pytest.mark.slow
def test_robertson_has_its_published_values():
    def robertson(t, y, _):
        a, b, c = 0.04 * y[0], 3e7 * y[1] ** 2, 1e4 * y[1] * y[2]
        return jnp.stack([c - a, a - b - c, b])

    sol = solve(robertson, 0, 40, jnp.array([1.0, 0, 0]))
    assert sol.result == dfx.RESULTS.successful
    assert_allclose(sol.ys[0], [0.7158271, 9.185535e-6, 0.2841637], rtol=3e-7)


@pytest.mark.slow
@pytest.mark.parametrize("method", [jc.Rosenbrock23(), jc.Rodas4(), jc.Rodas5P()], ids=repr)
def test_order_with_constant_steps_in_both_directions(method):
    @jax.jit
    def end(t1, steps):
        options = {"solver": as_diffrax(method), "stepsize_controller": dfx.ConstantStepSize()}
        sol = solve(lambda t, y, _: -2 * t * y**2, 1.0, t1, 0.5, dt0=(t1 - 1) / steps, **options)
        return sol.ys[0]

    for t1 in (3.0, 0.0):
        coarse, fine = (abs(end(t1, steps) - 1 / (1 + t1**2)) for steps in (32, 64))
        assert np.log2(coarse / fine) == pytest.approx(method.order, abs=0.4)


@pytest.mark.slow
def test_saves_and_dense_output_of_a_complex_pytree_in_both_directions():
    def exact(t):
        return {"z": np.exp(1j * t), "r": np.sin(t)}

    # The sum of two terms, one of which is not holomorphic.
    turn = dfx.ODETerm(lambda t, y, _: {"z": 1j * y["z"], "r": 0.0})
    follow = dfx.ODETerm(lambda t, y, _: {"z": 0.0, "r": y["z"].real + jnp.sin(t) - y["r"]})
    term = dfx.MultiTerm(turn, follow)

    @jax.jit
    def run(ts):
        saveat = dfx.SaveAt(ts=ts, dense=True)
        sol = solve(term, 0.0, ts[-1], {"z": 1 + 0j, "r": 0.0}, saveat=saveat)
        return sol.ys, sol.evaluate(ts[3]), sol.derivative(ts[3])

    for t1 in (2.0, -2.0):
        ts = np.linspace(0, t1, 8)
        ys, value, slope = run(ts)
        for name in "zr":
            assert_allclose(ys[name], exact(ts)[name], atol=1e-7)
            assert_allclose(value[name], exact(ts[3])[name], atol=1e-7)
            assert_allclose(slope[name], exact(ts[3] + np.pi / 2)[name], atol=1e-5)


@pytest.mark.slow
def test_saves_follow_a_stiff_variable_and_a_wrong_jacobian_freezes_nothing():
    def f(t, y, args):
        rate, excess = args  # The Jacobian is stiffer than f by `excess`.
        return -rate * (y - jnp.sin(10 * t)) - excess * (y - jax.lax.stop_gradient(y))

    ts = np.linspace(0, 3, 61)
    options = {"stepsize_controller": dfx.PIDController(1e-3, 1e-6), "max_steps": 1024}
    run = jax.jit(lambda *args: solve(f, 0, 3, 0.0, args, saveat=dfx.SaveAt(ts=ts), **options))
    for rate in (1.0, 1e3, 1e6):
        wave = rate * np.sin(10 * ts) - 10 * np.cos(10 * ts) + 10 * np.exp(-rate * ts)
        assert_allclose(run(rate, 0.0).ys, rate * wave / (rate**2 + 100), atol=3e-3)
    assert run(1.0, 1e12).result == dfx.RESULTS.max_steps_reached


@pytest.mark.slow
def test_an_event_is_located_and_differentiated():
    event = dfx.Event(lambda t, y, args, **_: y - 0.5, optx.Newton(1e-10, 1e-10))

    def half_life(k):
        sol = solve(lambda t, y, k: -k * y, 0, 9, 1.0, k, event=event, adjoint=dfx.ForwardMode())
        return sol.ts[0]

    found = jax.jit(lambda k: jax.jvp(half_life, (k,), (1.0,)))(2.0)
    assert_allclose(found, [np.log(2) / 2, -np.log(2) / 4], rtol=1e-6)


@pytest.mark.slow
def test_jumps_are_seen_from_one_side():
    def dosed(t, y, _):
        return jnp.where((t >= 0.7) & (t <= 0.701), 1000, 0) - y

    sol = solve(dosed, 0, 2, 0.0, stepsize_controller=pid(jump_ts=jnp.array([0.7, 0.701])))
    assert_allclose(sol.ys[0], 1000 * (np.exp(-1.299) - np.exp(-1.3)), rtol=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize(
    "adjoint", ["RecursiveCheckpointAdjoint", "DirectAdjoint", "ForwardMode", "BacksolveAdjoint"]
)
def test_derivatives_survive_a_trial_step_that_is_nan(adjoint):
    def f(t, y, k):
        return -k * y**1.5

    def end(inputs):
        options = {"dt0": 10.0, "adjoint": getattr(dfx, adjoint)(), "max_steps": 255}
        return solve(f, 0, 10, *inputs, **options).ys[0]

    if adjoint == "ForwardMode":
        trial = jax.jit(lambda y: SOLVER.step(dfx.ODETerm(f), 0.0, 10.0, y, 20.0, None, False))(1.0)
        assert np.isnan(trial[0]) and trial[1] == np.inf
    differentiate = jax.jacfwd if adjoint == "ForwardMode" else jax.grad
    # y(10) = (y0^(-1/2) + 5k)^(-2)
    assert_allclose(jax.jit(differentiate(end))((1.0, 20.0)), [101**-3, -10 * 101**-3], rtol=1e-4)


@pytest.mark.slow
def test_a_complex_trial_step_that_is_nan_is_rejected():
    sol = solve(lambda t, y, _: -20 * y * jnp.sqrt(y.real), 0, 10, 1 + 1j, dt0=10.0)
    assert sol.stats["num_rejected_steps"] > 0
    assert_allclose(sol.ys[0], (1 + 1j) / 101**2, rtol=1e-6)


@pytest.mark.slow
def test_an_infinite_jacobian_does_not_freeze_the_solution():
    end = jax.jit(lambda y0: solve(lambda t, y, _: 1 - jnp.sqrt(y), 0, 1, y0, dt0=0.1).ys[0])
    for y0 in (0.0, 1e-30, 1e-100):
        root = np.sqrt(end(y0))
        assert_allclose(-2 * (root + np.log(1 - root)), 1, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("controller", "result"), [(pid(), "max_steps_reached"), (dfx.ConstantStepSize(), "nonfinite")]
)
def test_a_field_that_is_not_finite_is_a_failure(controller, result):
    sol = solve(lambda t, y, _: jnp.sqrt(y - 1), 0, 1, 0.0, dt0=0.1, stepsize_controller=controller)
    assert sol.result == getattr(dfx.RESULTS, result)


@pytest.mark.slow
def test_a_field_in_float32_agrees_with_an_explicit_solver_in_both_directions():
    with jax.enable_x64(False):
        field = jc.Relaxation(jc.LSTMCell(1, 2))
        params, state = jc.setup(jax.random.key(0), field)
        f = jc.ode_function(field, lambda t: jnp.sin(t)[None])
        options = {"stepsize_controller": dfx.PIDController(1e-5, 1e-7), "max_steps": 64}
        for t1 in jnp.array([1.0, -1.0]):
            ours, theirs = (
                solve(f, 0, t1, state, params, solver=solver, **options).ys
                for solver in (SOLVER, dfx.Tsit5())
            )
            assert ours.h.dtype == jnp.float32
            assert_allclose(ours, theirs, atol=2e-5, equal_nan=False)


def test_products_have_the_highest_precision():
    def change(matrix):
        term = dfx.ODETerm(lambda t, y, a: a @ y)
        return SOLVER.step(term, 0.0, 1.0, jnp.ones(2), matrix, None, False)[0].sum()

    text = jax.jit(jax.value_and_grad(change)).lower(jnp.eye(2)).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert products and all("HIGHEST" in line for line in products)


@pytest.mark.parametrize("method", [jc.Tsit5(), jc.Rodas4, "Rodas4"], ids=repr)
def test_other_methods_are_refused(method):
    with pytest.raises(TypeError, match="expected a Rosenbrock method.*got .*(Tsit5|Rodas4)"):
        as_diffrax(method)


def test_other_terms_are_refused():
    control = dfx.ControlTerm(lambda t, y, _: y, lambda t0, t1: t1**2 - t0**2)
    for term in (control, dfx.MultiTerm(dfx.ODETerm(lambda t, y, _: y), control)):
        with pytest.raises(TypeError, match="expected an ODETerm.*got ControlTerm"):
            solve(term, 0, 1, 1.0)
