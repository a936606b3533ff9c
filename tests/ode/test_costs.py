"""A solve takes no more compilations, work or memory than the job needs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxcells as jc
from jaxcells._jax.jaxprs import equations
from jaxcells.ode.autodiff import integrate
from jaxcells.ode.solve import _solve

pytestmark = pytest.mark.usefixtures("x64")


def decayed(k, end=1.0, **options):
    return jc.solve(lambda t, y, k: -k * y, 1.0, [0, end], k, method=jc.Tsit5(), **options).ys[-1]


def scaled_slope(factor):
    function = jax.custom_jvp(lambda x: x)
    function.defjvps(lambda dx, _, x: factor * dx)
    return function


def scaled_cotangent(factor):
    function = jax.custom_vjp(lambda x: x)
    function.defvjp(lambda x: (x, None), lambda _, g: (factor * g,))
    return function


@pytest.mark.parametrize(
    "function", [jax.nn.relu, jax.nn.softplus, scaled_slope(2.0), scaled_cotangent(2.0)]
)
def test_a_custom_derivative_is_compiled_once(function):
    def run():
        jc.solve(lambda t, y, _: -function(y), 1.0, [0, 1], method=jc.Tsit5())
        return _solve._cache_size()

    assert run() == run()


@pytest.mark.slow
@pytest.mark.parametrize("scaled", [scaled_slope, scaled_cotangent])
@pytest.mark.parametrize("kind", [float, np.array], ids=["literal", "array"])
def test_functions_that_differ_only_in_their_derivative_are_told_apart(scaled, kind):
    def slope(factor):
        def end(k):
            f = lambda t, y, k: scaled(kind(factor))(k)  # noqa: E731
            return jc.solve(f, 0.0, [0, 1], k, method=jc.Tsit5()).ys[-1]

        return jax.grad(end)(1.0)

    assert_allclose([slope(2.0), slope(3.0)], [2, 3])


def test_a_gradient_keeps_no_tape_for_steps_that_it_does_not_take():
    def kept(max_steps):
        pullback = jax.eval_shape(
            lambda k: jax.vjp(lambda k: decayed(k, max_steps=max_steps), k)[1], 1.0
        )
        return sum(leaf.size for leaf in jax.tree.leaves(pullback))

    assert kept(10**7) < 1.01 * kept(integrate.FIRST_TAPE)


@pytest.mark.slow
def test_a_solve_that_outgrows_the_first_tape(monkeypatch):
    monkeypatch.setattr(integrate, "FIRST_TAPE", 20)

    @jax.jit
    def both(k):
        def end(k):
            f = lambda t, y, k: 1j * k * y  # noqa: E731
            sol = jc.solve(f, 1 + 0j, [0, 1], k, method=jc.Tsit5(), rtol=1e-6, max_steps=3001)
            return sol.ys[-1].real, sol.stats.accepted

        return jax.grad(end, has_aux=True)(k)

    for k, long in ((1.0, False), (200.0, True)):
        slope, steps = both(k)
        assert (steps > 20) == long
        assert_allclose(slope, -np.sin(k), atol=1e-4)


def test_what_cannot_fit_in_memory_is_refused():
    with pytest.raises(ValueError, match=r"would take .* GiB.*Lower max_steps"):
        jax.grad(lambda k: decayed(k, max_steps=10**13))(1.0)
    with pytest.raises(ValueError, match=r"would take .* GiB.*Lower max_steps"):
        jax.grad(lambda k: decayed(k, max_steps=10**13, adjoint=jc.InterpolatingAdjoint()))(1.0)
    with pytest.raises(ValueError, match=r"Jacobian of 1000000 states would take .* GiB.*Tsit5"):
        jc.solve(lambda t, y, _: -y, np.ones(10**6), [0, 1], method=jc.Rodas5P())
    assert_allclose(decayed(1.0, max_steps=10**13), np.exp(-1), rtol=1e-3)


@pytest.mark.parametrize("transform", [lambda f: f, jax.grad], ids=["solve", "grad"])
def test_no_step_touches_every_save_or_stop(transform):
    """Inside the loops, arrays as long as ts are only ever read or written a row at a time."""
    count = 1009

    def total(ts):
        return jc.solve(lambda t, y, _: -y, 1.0, ts, stops=ts[1:] - 1e-4).ys.sum()

    traced = jax.make_jaxpr(transform(total))(jnp.linspace(0, 1, count))
    operations = [e.params["traced"].jaxpr for e in equations(traced) if "traced" in e.params]
    loops = [e for o in operations for e in equations(o) if e.primitive.name == "while"]
    # A loop around a whole phase runs at most twice.
    loops = [
        e for e in loops if "while" not in {i.primitive.name for i in e.params["body_jaxpr"].eqns}
    ]
    touching = {
        e.primitive.name
        for loop in loops
        for e in equations(loop.params["body_jaxpr"])
        if any(count - 1 <= size <= count + 1 for v in e.outvars for size in v.aval.shape)
    }
    assert loops and touching <= {"dynamic_update_slice", "stop_gradient", "while", "scan", "jit"}


@pytest.mark.slow
def test_export_with_a_symbolic_batch():
    (batch,) = jax.export.symbolic_shape("batch")
    function = jax.jit(jax.vmap(jax.value_and_grad(decayed)))
    exported = jax.export.export(function)(jax.ShapeDtypeStruct((batch,), float))
    rates = np.array([0.5, 1, 2])
    assert_allclose(exported.call(rates), [np.exp(-rates), -np.exp(-rates)], rtol=1e-3)


@pytest.mark.slow
def test_debug_nans_without_jit():
    def end(y0):
        return jc.solve(lambda t, y, _: -y, y0, [0, 0.5, 1]).ys[-1]

    with jax.disable_jit(), jax.debug_nans():
        assert_allclose([end(1.0), jax.grad(end)(1.0)], np.exp(-1), rtol=1e-3)
