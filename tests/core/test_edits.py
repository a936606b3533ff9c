"""An eager call sees whatever the user has changed since the last one."""

import dataclasses
import functools
import sys
import types
from collections import UserDict

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxcells as jc
from jaxcells.core.contents import contents

XS = np.ones((2, 1), np.float32)
PROGRAM = """
import jax, numpy as np, types, functools
import jaxcells as jc
import settings

GAIN, TABLE, ARRAY, SPACE = 1.0, {"gain": 1.0}, np.ones(1, "f4"), types.SimpleNamespace(gain=1.0)

def helper():
    return GAIN

@jax.custom_jvp
def decorated(x):
    return GAIN * x

decorated.defjvps(lambda dx, y, x: dx)

def imported():
    from settings import GAIN
    return GAIN

class Scaled(jc.GatedCell):
    gain = 1.0

    @property
    def derived(self):
        return GAIN

    def update(self, params, h, from_x, from_h):
        return 0 * h + (READ)
"""


@pytest.mark.parametrize(
    ("read", "edit"),
    [
        ("GAIN", "GAIN = 2.0"),
        ("TABLE['gain']", "TABLE['gain'] = 2.0"),
        ("ARRAY", "ARRAY[0] = 2"),
        ("SPACE.gain", "SPACE.gain = 2.0"),
        ("helper()", "GAIN = 2.0"),
        ("helper()", "def helper(): return 2.0"),
        ("decorated(1.0)", "GAIN = 2.0"),
        ("sum(GAIN for _ in range(1))", "GAIN = 2.0"),
        ("self.gain", "Scaled.gain = 2.0"),
        ("self.derived", "GAIN = 2.0"),
        ("settings.GAIN", "settings.GAIN = 2.0"),
        ("imported()", "settings.GAIN = 2.0"),
        ("1.0", "Scaled.update = lambda self, params, h, from_x, from_h: 0 * h + 2"),
    ],
)
def test_what_a_cell_reads_is_read_anew(read, edit, monkeypatch):
    monkeypatch.setitem(sys.modules, "settings", types.ModuleType("settings"))
    sys.modules["settings"].GAIN = 1.0
    notebook = {"__name__": __name__}
    exec(PROGRAM.replace("READ", read), notebook)
    cell = notebook["Scaled"](1, 1, use_bias=False)
    params = {"weight_ih": XS[:1], "weight_hh": XS[:1]}
    assert cell(params, XS[0], XS[0])[0] == 1
    exec(edit, notebook)
    assert cell(params, XS[0], XS[0])[0] == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        lambda f: jc.Recurrence(jc.Chain(jc.GRUCell(1, 1), f)),
        lambda f: jc.Recurrence(jc.Chain(jc.GRUCell(1, 1), jax.tree_util.Partial(f))),
        lambda f: jc.Dense(1, 1, activation=functools.partial(f)),
        lambda f: jc.Recurrence(jc.Residual(jc.RNNCell(1, 1, activation=f))),
    ],
)
def test_a_function_among_the_options_is_read_anew_and_by_a_new_jit(model):
    gain = 1.0
    layer = model(lambda x: gain * jnp.sin(x))
    params, _ = jc.setup(jax.random.key(0), layer)
    before = layer(params, None, XS)[0]
    gain = 0.5
    expected = model(lambda x: 0.5 * jnp.sin(x))(params, None, XS)[0]
    assert not np.allclose(before, expected)
    assert_allclose(layer(params, None, XS)[0], expected, rtol=1e-6)
    assert_allclose(jax.jit(lambda p: layer(p, None, XS)[0])(params), expected, rtol=1e-6)


@pytest.mark.slow
def test_a_fused_cell_is_read_anew(compiler):
    gain = 1.0

    class Scaled(jc.GatedCell):
        def update(self, params, h, from_x, from_h):
            return gain * from_x

    rnn = jc.Recurrence(Scaled(1, 1), fused=True)
    params, _ = jc.setup(jax.random.key(0), rnn)
    before = rnn(params, None, XS)[0]
    gain = 2.0
    assert_allclose(rnn(params, None, XS)[0], 2 * before, rtol=1e-6)


def test_a_cell_that_logs_while_it_is_traced_is_traced_once():
    log, count = [], [0]

    @dataclasses.dataclass(frozen=True)
    class Logging(jc.RNNCell):
        def step(self, params, h, x):
            log.append(x.shape)
            count[0] += 1
            return super().step(params, h, x)

    params, _ = jc.setup(jax.random.key(0), Logging(1, 1))
    for _ in range(3):
        log.clear()
        Logging(1, 1)(params, None, XS)
    assert count == [1]


def test_nothing_is_searched_in_a_model_of_the_librarys_own():
    dense = jc.Dense(1, 1, activation=jax.nn.gelu, init_weight=jax.nn.initializers.normal())
    assert contents(jc.Chain(jc.Recurrence(jc.LSTMCell(1, 1)), jax.nn.relu, dense)) is None


def test_a_layer_may_reach_objects_that_change_or_raise_when_they_are_read():
    class Lazy(UserDict):
        def values(self):
            registry[len(registry)] = None
            return []

    class Closed(UserDict):
        def values(self):
            raise ValueError("closed")

    registry = {"lazy": Lazy(), "closed": Closed(), "masked": np.ma.masked, "gain": 2.0}
    layer = jc.Chain(jc.LayerNorm(2), lambda x: registry["gain"] * x)
    params, state = jc.setup(jax.random.key(0), layer)
    for registry["gain"] in (2.0, 3.0):
        y, _ = layer(params, state, jnp.array([-5.0, 5.0]))
        np.testing.assert_allclose(y, [-registry["gain"], registry["gain"]], rtol=1e-5)
