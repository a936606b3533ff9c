"""`GatedCell` and `LinearCell`, as the bases of a user's cells."""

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
    "mean": (lambda z, h: z - z.mean(), None),
    "half": (lambda z, h: z - z[:2].sum(), "sums over some of the units"),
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
    assert (jax.eval_shape(cell._jacobian, params, H, X) is None) == bool(reason or name == "mean")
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


@pytest.mark.parametrize("base", [Janet, Leaky, jc.GRUCell])
def test_an_instance_that_is_changed_in_place_is_never_stale(base):
    class Own(base):
        gain = 1.0

        def update(self, params, h, wx, wh):
            return self.gain * h

        def coefficients(self, params, x):
            return self.gain, 0.0

    params, _ = jc.setup(KEY, cell := Own(2, 4))
    for gain in (2.0, 3.0):
        cell.gain = gain
        assert cell != Own(2, 4)
        assert_allclose(cell(params, H, X)[1], gain * H)
        assert_allclose(jc.state_jacobian(cell, params, H, X), gain * np.eye(4))


class Rated(jc.GRUCell):
    gates = 2

    def update(self, p, h, wx, wh):
        rate, value = jnp.split(wx + wh, 2)
        return jax.nn.sigmoid(rate) * h + jnp.sin(value)


def rated(p, h, x):
    rate, value = np.split(p["weight_ih"] @ x + p["bias_ih"] + p["weight_hh"] @ h + p["bias_hh"], 2)
    return (expit(rate) * h + np.sin(value),) * 2


class Halving(jc.MinGRUCell):
    gates = 1

    def coefficients(self, p, x):
        return 0.5, p["weight_ih"] @ x

    def output(self, p, h, x):
        return -h


def halving(p, h, x):
    return -(h := 0.5 * h + p["weight_ih"] @ x), h


@pytest.mark.slow
@pytest.mark.parametrize(("cell", "step"), [(Rated(2, 4), rated), (Halving(2, 4), halving)])
def test_the_overrides_of_a_finished_cell_act_on_every_path(cell, step, request):
    params = jax.device_get(jc.setup(KEY, cell)[0])
    xs, h, expected = np.sin(np.arange(10, dtype=np.float32)).reshape(5, 2), H, []
    for x in xs:
        y, h = step(params, h, x)
        expected.append(y)
    paths = [{}, {"checkpoint": True}, {"parallel": True}]
    if step is rated:
        request.getfixturevalue("compiler")
        paths.append({"fused": True})
    for path in paths:
        assert_allclose(jc.Recurrence(cell, **path)(params, H, xs)[0], expected, atol=1e-5)

    def new(h):
        return step(params, h, X)[1]

    slopes = np.transpose([(new(H + d) - new(H - d)) / 2e-6 for d in 1e-6 * np.eye(4)])
    assert jax.eval_shape(cell._jacobian, params, H, X) is not None
    assert_allclose(jc.state_jacobian(cell, params, H, X), slopes, atol=1e-5)
    field = jc.Relaxation(cell)
    assert_allclose(field.derivative({"cell": params}, H, X), new(H) - H, atol=1e-5)
    assert_allclose(jc.state_jacobian(field, {"cell": params}, H, X), slopes - np.eye(4), atol=1e-5)


def test_an_lstm_can_be_given_a_larger_state():
    class Counting(jc.LSTMCell):
        state_type = NamedTuple("Counted", [(name, jax.Array) for name in "hcn"])

        def update(self, params, state, wx, wh):
            return super().update(params, state, wx, wh)._replace(n=state.n + 1)

    params, state = jc.setup(KEY, Counting(2, 4))
    _, state = Counting(2, 4)(params, state, X)
    assert_allclose(state, [*jc.LSTMCell(2, 4)(params, None, X)[1], np.ones(4)])


@pytest.mark.parametrize(
    ("base", "attributes", "message"),
    [
        (jc.LRUCell, {"gates": 2}, "no gates to override"),
        (jc.LSTMCell, {"gates": ("a", "b")}, "gates"),
        (jc.LSTMCell, {"update": True}, "update must be a function"),
        (jc.MinGRUCell, {"output": 3}, "output must be a function"),
        (jc.GRUCell, {"gate_activation": "relu"}, "gate_activation must be a function"),
    ],
)
def test_an_override_that_cannot_act_is_refused(base, attributes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        type("Own", (base,), attributes)(2, 4)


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
