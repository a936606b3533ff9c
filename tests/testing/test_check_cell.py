"""`check_cell` passes unusual cells that are right, and names the fault of those that are not."""

import dataclasses
import itertools
import subprocess
import sys
from typing import NamedTuple

import jax
import jax.numpy as jnp
import pytest

import jaxcells as jc
from jaxcells.linalg.structured import ExplicitJacobian
from jaxcells.testing import check_cell


@dataclasses.dataclass(frozen=True)
class Plain(jc.Cell):
    input_size: int = 2

    def init(self, key, dtype=jnp.float32):
        return {"weight": jnp.array([0.7, -0.9], dtype), "bias": jnp.zeros(2, dtype)}

    def init_state(self, params):
        return jnp.zeros(2)

    def step(self, params, h, x):
        h = self.update(params, h, x)
        return h, h

    def update(self, params, h, x):
        return self.squash(params["weight"] * h + x + params["bias"])

    def squash(self, a):
        return jnp.tanh(a)


class Spiral(Plain):
    """Timed, complex and not holomorphic, with a dict state and a real output."""

    def init_state(self, params):
        return {"z": jnp.zeros(2, complex)}

    def step(self, params, state, x, *, dt):
        z = jnp.exp(1j * dt * params["weight"]) * jnp.conj(state["z"]) + x + params["bias"]
        return jnp.abs(z).sum(keepdims=True), {"z": z}


class Tally(NamedTuple):
    total: jax.Array
    peak: jax.Array
    count: jax.Array


class Restricted(Plain):
    """A part that must be positive, one that starts at −∞, and an integer."""

    def init_state(self, params):
        return Tally(jnp.ones(2), jnp.full(2, -jnp.inf), jnp.zeros((), jnp.int32))

    def step(self, params, state, x):
        total = jnp.sqrt(state.total) * jnp.exp(params["weight"] * x + params["bias"])
        peak = jnp.maximum(state.peak, x)
        return jnp.log(total) + peak, Tally(total, peak, state.count + 1)


@pytest.mark.slow
@pytest.mark.parametrize("cell", [Spiral(), Restricted()], ids=repr)
def test_right_cells_pass_and_settings_stay(cell):
    before = dict(jax.config.values)
    check_cell(cell)
    assert jax.config.values == before


def tanh_with_slope(slope):
    squash = jax.custom_jvp(lambda a: jnp.tanh(a))
    squash.defjvps(lambda tangent, _, a: tangent * slope(a))
    return staticmethod(squash)


class WrongJvp(Plain):
    squash = tanh_with_slope(lambda a: 1.0001 / jnp.cosh(a) ** 2)


class WrongCurvature(Plain):
    squash = tanh_with_slope(lambda a: jax.lax.stop_gradient(1 / jnp.cosh(a) ** 2))


class Detached(Plain):
    def update(self, params, h, x):
        return super().update(params, jax.lax.stop_gradient(h), x)


class DetachedTime(Plain):
    def step(self, params, h, x, *, dt):
        return super().step(params, h * jax.lax.stop_gradient(dt), x)


class WrongOnlyWithBias(Plain):
    def update(self, params, h, x):
        return super().update(params, h, x) + params["bias"] ** 2 * jax.lax.stop_gradient(x)


class ReverseOnly(Plain):
    def squash(self, a):
        squash = jax.custom_vjp(lambda a: jnp.tanh(a))
        squash.defvjp(lambda a: (jnp.tanh(a), a), lambda a, g: (g / jnp.cosh(a) ** 2,))
        return squash(a)


class ForwardOnly(Plain):
    def squash(self, a):
        return jax.lax.while_loop(lambda a: jnp.abs(a).max() > 1, jnp.tanh, a)


class WrongTranspose(Plain):
    def squash(self, a):
        def solve(_, b):
            return b / 2

        return jax.lax.custom_linear_solve(lambda v: 2 * v, jnp.tanh(a), solve, lambda _, b: b)


class WrongClosedForm(Plain):
    def _jacobian(self, params, h, x):
        return ExplicitJacobian(jnp.diag(params["weight"]))


class SingularAtZero(Plain):
    def update(self, params, h, x):
        return super().update(params, h, x) + jnp.sqrt(jnp.sum(h**2))


class NotFinite(Plain):
    def squash(self, a):
        return jnp.log(a)


class Impure(Plain):
    calls = itertools.count()

    def squash(self, a):
        return jnp.tanh(a + next(self.calls))


class IgnoresDtype(Plain):
    def init(self, key, dtype=jnp.float32):
        return super().init(key, float)


class MixesSamples(Plain):
    def __call__(self, params, state, x, **context):
        y, state = super().__call__(params, state, x, **context)
        return y, state - state.mean(0) if state.ndim > 1 else state


class SwallowsKeywords(Plain):
    def __call__(self, params, state, x, **context):
        return super().__call__(params, state, x)


class Unplaced(jc.Layer):
    """Without the base class `Cell`, nothing puts the state where the input is."""

    input_size = 2

    def init(self, key, dtype=jnp.float32):
        return {"gain": jnp.ones((), dtype)}

    def init_state(self, params, x=None):
        return jnp.zeros(2 if x is None else x.shape, params["gain"].dtype)

    def __call__(self, params, state, x):
        h = jnp.tanh(
            params["gain"] * x + (0 if state is None else jnp.broadcast_to(state, x.shape))
        )
        return h, h


@dataclasses.dataclass(frozen=True)
class Unhashable(Plain):
    sizes: list = dataclasses.field(default_factory=list)


BROKEN = {
    WrongJvp: "'jvp against finite differences': expected the derivative of .* to be .*, got ",
    WrongCurvature: "'second derivatives against finite differences'",
    Detached: "'jvp against finite differences'.* change of state to be .*, got -?0.0",
    DetachedTime: "'jvp against finite differences'.* change of context/dt ",
    WrongOnlyWithBias: "'jvp against finite differences'.* change of x ",
    ReverseOnly: "'jvp': expected it to run, got TypeError.*custom_vjp",
    ForwardOnly: "'jacrev and its jvp': expected it to run, got ValueError",
    WrongTranspose: "'jacrev against jacfwd'",
    WrongClosedForm: r"'closed-form Jacobian against jacfwd': expected _jacobian\[0, 0\] to be",
    SingularAtZero: "'finite gradient at the initial state'.* to be finite, got nan",
    NotFinite: "'step': expected y to be finite",
    Impure: "'(jit|vmap|batch.*)': expected .* to be",
    IgnoresDtype: "'dtypes, with float32 params': expected .* of float32, got float64",
    MixesSamples: r"'batch of shape \(3, 4\)'",
    SwallowsKeywords: "'shape errors': expected a ValueError or TypeError for an unknown keyword",
    Unplaced: "'placement ",
    Unhashable: "'hash'",
}


@pytest.mark.parametrize("kind", BROKEN, ids=lambda kind: kind.__name__)
@pytest.mark.slow(newest=True)
def test_broken_cells_are_caught(kind):
    with pytest.raises(AssertionError, match=f"^{kind.__name__}.* failed the check {BROKEN[kind]}"):
        check_cell(kind())
    assert not jax.config.jax_enable_x64


def test_bad_arguments():
    with pytest.raises(TypeError, match="expected a cell"):
        check_cell(jc.GRUCell)
    with pytest.raises(TypeError, match="expected a cell"):
        check_cell(jc.Recurrence(Plain()))
    with pytest.raises(ValueError, match="tolerance must be"):
        check_cell(Plain(), tolerance=0)


@pytest.mark.slow
def test_imported_on_request_and_needs_one_device_and_no_pytest():
    script = """
import sys, jax, jaxcells as jc
assert "jaxcells.testing" not in sys.modules
from jaxcells.testing import check_cell
jax.config.update("jax_num_cpu_devices", 1)
check_cell(jc.RNNCell(1, 1, use_bias=False))
assert not {"pytest", "flax", "orbax"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
