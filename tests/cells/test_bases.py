"""`GatedCell` and `LinearCell`, as the bases of a user's cells."""

import dataclasses
import pickle
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

import jaxcells as jc
from jaxcells.cells.gated import equations_of
from jaxcells.layers.parallel import newton
from jaxcells.testing import check_cell
from tests.fused.cells import Awkward, Janet

KEY = jax.random.key(0)
X, H = np.float32([0.3, -1]), np.float32([0.5, -0.2, 0.1, 0.9])


def cell_of(function):
    class Own(jc.GatedCell):
        def update(self, params, state, from_x, from_h):
            return function(from_x + from_h, state)

    return Own(2, 4)


class Leaky(jc.LinearCell):
    gates = 2

    def coefficients(self, params, x):
        z, n = jnp.split(params["weight_ih"] @ x + params["bias_ih"], 2)
        return jax.nn.sigmoid(z), n

    def output(self, params, h, x):
        return h * x[0]


@pytest.mark.slow
def test_a_gated_cell_follows_its_equations():
    p, _ = jc.setup(KEY, Janet(2, 4))
    s, c = np.split(p["weight_ih"] @ X + p["bias_ih"] + p["weight_hh"] @ H + p["bias_hh"], 2)
    expected = expit(s) * H + (1 - expit(s - 1)) * np.tanh(c)
    assert_allclose(Janet(2, 4)(p, H, X), [expected] * 2, rtol=1e-5)


@pytest.mark.slow
def test_a_cell_of_several_parts_passes_every_check():
    check_cell(Awkward(2, 3, train_state=True))


@jax.custom_jvp
def mixing_only_in_its_rule(z):
    return z


mixing_only_in_its_rule.defjvps(lambda change, *_: change[::-1])

UPDATES = {
    "tanh": (lambda z, h: jnp.tanh(z) + h, None),
    "moved and moved back": (lambda z, h: jnp.sin(z[::-1] * h[::-1])[::-1], None),
    "stacked": (lambda z, h: jnp.stack([z, h * z]).sum(0), None),
    "constants": (lambda z, h: z * jnp.arange(4) + h, None),
    "special": (lambda z, h: jax.nn.gelu(z, False) * jnp.sinc(h) + jnp.log2(1 + z * z), None),
    "softmax": (lambda z, h: jax.nn.softmax(z), "uses reduce_max"),
    "mean": (lambda z, h: z - z.mean(), "combines the values of different units"),
    "roll": (lambda z, h: jnp.roll(z, 1), "moves values from one unit to another"),
    "one unit": (lambda z, h: z * h[0], "combines the values of different units"),
    "halves": (lambda z, h: jnp.append(z[:2], jnp.sin(z[2:])), "different equations"),
    "matrix": (lambda z, h: np.ones((4, 4), np.float32) @ z, "uses dot_general"),
    "index": (lambda z, h: z[(h > 0).astype(int)], "index that depends"),
    "rule": (lambda z, h: mixing_only_in_its_rule(z), "from one unit to another"),
    "16 bits": (lambda z, h: z.astype(jnp.bfloat16) + h, "computes in bfloat16"),
}


@pytest.mark.parametrize("name", UPDATES)
def test_whether_units_mix_is_read_from_the_update(name):
    function, reason = UPDATES[name]
    cell = cell_of(function)
    params, _ = jc.setup(KEY, cell)
    found = equations_of(cell)
    assert reason in found if reason else not isinstance(found, str)
    assert (jax.eval_shape(cell._jacobian, params, H, X) is None) == bool(reason)
    expected = jax.jit(jax.jacfwd(lambda h: cell(params, h, X)[1]))(H)
    assert_allclose(jc.state_jacobian(cell, params, H, X), expected, atol=1e-6)


def test_a_linear_cell_runs_in_parallel_with_no_iteration(monkeypatch):
    monkeypatch.delattr(newton, "states_before")
    params, _ = jc.setup(KEY, Leaky(2, 4))
    xs, h, expected = np.sin(np.arange(14, dtype=np.float32)).reshape(7, 2), 0, []
    for x in xs:
        z, n = np.split(params["weight_ih"] @ x + params["bias_ih"], 2)
        h = expit(z) * h + n
        expected.append(h * x[0])
    ys, _ = jc.Recurrence(Leaky(2, 4), parallel=True)(params, None, xs)
    assert_allclose(ys, expected, atol=1e-6)


@dataclasses.dataclass(frozen=True)
class Decorated(Janet):
    gain: float = 1.0


class WithInit(Janet):
    def __init__(self, size, gain=1.0):
        super().__init__(size, size)
        self.gain = gain


@pytest.mark.parametrize("cell", [Janet(2, 4), Leaky(2, 4), Decorated(2, 4), WithInit(2)], ids=repr)
def test_instances_are_frozen(cell):
    for name in ("gain", "hidden_size", "gates"):
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(cell, name, 2)
    assert pickle.loads(pickle.dumps(cell)) == cell != WithInit(2, 3.0)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [jc.LSTMCell, jc.GRUCell, jc.MinGRUCell, jc.LRUCell])
def test_a_subclass_of_a_finished_cell_may_use_the_names_for_its_own_ends(kind):
    class Own(kind):
        gates, state_type = ("a", "b"), "tuple"

        def update(self, params, grads):
            raise AssertionError

        def output(self, params, h, x):
            raise AssertionError

        coefficients = output

    params, state = jc.setup(KEY, cell := Own(2, 4))
    cell.note = "mutable, as a plain subclass is"
    got, expected = (jax.tree.leaves(each(params, state, X)) for each in (cell, kind(2, 4)))
    assert_allclose(got, expected)


def test_a_finished_cell_can_be_given_another_update():
    class Damped(jc.GRUCell):
        def update(self, params, state, from_x, from_h):
            return super().update(params, state, from_x, from_h) / 2

    params, _ = jc.setup(KEY, Damped(2, 4))
    assert_allclose(Damped(2, 4)(params, H, X)[0], jc.GRUCell(2, 4)(params, H, X)[0] / 2)


class Backwards(NamedTuple):
    c: jax.Array
    h: jax.Array


def test_a_state_whose_first_part_is_not_h_has_no_closed_form():
    class Own(jc.GatedCell):
        def init_state(self, params):
            return Backwards(jnp.zeros(4), jnp.zeros(4))

        def update(self, params, state, from_x, from_h):
            return Backwards(state.h, jnp.tanh(from_x + from_h))

    assert "another state" in equations_of(Own(2, 4))


@pytest.mark.parametrize(
    ("attributes", "message"),
    [({"gates": 0}, "gates"), ({"state_type": Backwards}, r"first field is h, got \('c', 'h'\)")],
)
def test_refusals(attributes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        type("Own", (Janet,), attributes)(2, 4)
