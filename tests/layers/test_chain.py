"""Layers in series."""

import pickle

import jax
import numpy as np
import pytest

import jaxcells as jc
from jaxcells.testing import is_fused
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


# Sorted, as JAX sorts the keys of a dict, these names are in the reverse of their order.
PARTS = {"rnn": jc.GRUCell(2, 3), "relu": jax.nn.relu, "last": jc.GRUCell(3, 2)}
NAMED = jc.Chain(**PARTS)


def numbered(tree):
    return {f"layer_{index}": tree[name] for index, name in enumerate(PARTS)}


def test_names_are_the_keys_and_the_order_is_the_one_given():
    params, state = jc.setup(jax.random.key(0), NAMED)
    assert list(params) == list(state) == list(PARTS)
    y, state = jax.jit(NAMED)(params, state, x := normal(3, 2))
    assert_close((y, numbered(state)), jc.Chain(*PARTS.values())(numbered(params), None, x))
    assert repr(NAMED) == "Chain(rnn=GRUCell(2, 3), relu=relu, last=GRUCell(3, 2))"
    assert pickle.loads(pickle.dumps(NAMED)) == NAMED != jc.Chain(*PARTS.values())
    assert list(jc.Chain(self=jax.nn.relu).init(jax.random.key(0))) == ["self"]
    with pytest.raises(TypeError, match=r"every layer or for none, got 1 without one .*'head'"):
        jc.Chain(jax.nn.relu, head=jc.Dense(2, 2))


@pytest.mark.slow
@pytest.mark.parametrize("way", ["fused", "parallel"])
def test_names_hold_when_the_layers_run_one_after_another(way):
    parts = PARTS | ({"last": jc.MinGRUCell(3, 2)} if way == "parallel" else {})
    around = jc.MixedPrecision if way == "parallel" else jc.Residual
    model = jc.Recurrence(around(jc.Chain(**parts)), **{way: True})
    params, xs, resets = random_params(model), normal(2, 4, 2), np.eye(2, 4, 1, bool)
    assert is_fused(model, params, None, xs) == (way == "fused")
    ys, state = model(params, None, xs, resets=resets)
    by_scan = jc.Recurrence(around(jc.Chain(*parts.values())), fused=False)
    assert_close((ys, numbered(state)), by_scan(numbered(params), None, xs, resets=resets), 1e-4)


def test_a_checkpoint_fits_after_a_dropout_is_inserted_or_removed():
    longer, x = jc.Chain(drop=jc.Dropout(0.5), **PARTS), normal(3, 2)
    for saved, loaded in ((NAMED, longer), (longer, NAMED)):
        params = random_params(saved)
        state = saved(params, None, x)[1]
        assert_close(loaded(params, state, x)[0], saved(params, state, x)[0])
        assert jc.reset_state(loaded, params, state, np.ones(3, bool)).keys() >= PARTS.keys()


def test_a_checkpoint_that_does_not_fit_says_which_keys_differ():
    params, x = random_params(NAMED), normal(2)
    state = NAMED.init_state(params)

    def renamed(tree):
        return {"gru" if name == "rnn" else name: part for name, part in tree.items()}

    for args, message in [
        ((renamed(params), state), r"params .* missing \['rnn'\], unexpected \['gru'\]"),
        ((params, renamed(state)), r"state .* missing \['rnn'\], unexpected \['gru'\]"),
        (({"rnn": params["rnn"]}, None), r"params .* missing \['last'\], unexpected \[\]"),
        ((params, {"rnn": state["rnn"]}), r"state .* missing \['last'\], unexpected \[\]"),
        ((params | {"rnn": params["rnn"] | {"w": x}}, None), r"missing \[\], unexpected \['w'\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            NAMED(*args, x)
