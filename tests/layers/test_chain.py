"""Layers in series."""

import jax
import numpy as np
import pytest

import jaxcells as jc
from tests.core.helpers import Leaky, assert_close, leaky, normal, random_params

CHAIN = jc.Chain(Leaky(2, 3), jax.nn.relu, jc.Dense(3, 2), Leaky(2, 3))


def test_each_layer_gets_the_last_output_and_the_keywords_that_it_takes():
    params, x, h = random_params(CHAIN), normal(3, 2), normal(3, 3, seed=1)
    state = {**CHAIN.init_state(params), "layer_3": h}
    first, dense = leaky(params["layer_0"], 1, x, 0.5), params["layer_2"]
    last = leaky(params["layer_3"], h, first.clip(0) @ dense["weight"].T + dense["bias"], 0.5)
    states = {"layer_0": first, "layer_1": None, "layer_2": None, "layer_3": last}
    assert_close(CHAIN(params, state, x, dt=0.5), (last, states))


def test_equal_layers_draw_different_params():
    params, state = jc.setup(jax.random.key(0), jc.Chain(Leaky(2, 3), jax.nn.relu, Leaky(2, 3)))
    assert list(params) == list(state) == ["layer_0", "layer_1", "layer_2"]
    assert not np.array_equal(params["layer_0"]["weight"], params["layer_2"]["weight"])


@pytest.mark.slow
def test_a_chain_of_recurrences_equals_the_recurrence_of_a_chain():
    cells = Leaky(2, 3), jc.GRUCell(3, 2)
    deep, stacked = jc.Chain(*map(jc.Recurrence, cells)), jc.Recurrence(jc.Chain(*cells))
    params, xs = random_params(deep), normal(2, 4, 2)
    context = {"lengths": np.array([4, 2]), "times": np.array([0, 1, 1.5, 4]), "t0": -1}
    assert_close(deep(params, None, xs, **context), stacked(params, None, xs, **context))
    assert_close(deep.init_state(params, xs), stacked.init_state(params, xs))


def test_a_keyword_without_a_default_reaches_a_cell_ahead_of_another():
    class Strict(Leaky):
        def step(self, params, state, x, *, dt, gain):
            return super().step(params, state, x, dt=dt, gain=gain)

    strict, usual = (jc.Recurrence(jc.Chain(cell(2, 3), Leaky(3, 2))) for cell in (Strict, Leaky))
    params, xs = random_params(usual), normal(2, 4, 2)
    assert_close(strict(params, None, xs, gain=2.0), usual(params, None, xs, gain=2.0))


def test_bad_input():
    params, x = random_params(CHAIN), normal(2)
    with pytest.raises(TypeError, match="keyword 'lengths', but takes only dt, gain"):
        CHAIN(params, None, x, lengths=1)
    with pytest.raises(TypeError, match="Chain: expected state as a dict.*got tuple"):
        CHAIN(params, (None,) * 4, x)
    with pytest.raises(ValueError, match="Chain: expected params as a dict.*'weight'"):
        CHAIN(params["layer_0"], None, x)
    with pytest.raises(ValueError, match="at least one layer"):
        jc.Chain()
    for bad in (jc.Dense, [jc.Dense(2, 3)], None):
        with pytest.raises(TypeError, match="Chain: expected a layer or a function"):
            jc.Chain(bad)
