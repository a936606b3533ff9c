"""The shared options, on cells whose params are laid out differently from an LSTM's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.nn import initializers

import jaxcells as jc
from tests.core.helpers import assert_close, normal, random_params

# For each param, the places in the tuple of initialisers that draw its blocks.
LAYOUTS = [
    (jc.MGUCell, {}, {"ih": [0, 1], "hh": [0, 1]}, {"ih": [0, 1], "hh": [0, 1]}),
    (jc.IndRNNCell, {}, {"ih": [0], "hh": [0]}, {"ih": [0], "hh": [0]}),
    (
        jc.AntisymmetricRNNCell,
        {"gated": True},
        {"ih": [0, 1], "hh": [0]},
        {"ih": [0, 1], "hh": [1]},
    ),
    (jc.CoRNNCell, {}, {"ih": [0], "hh": [0], "ch": [1]}, {"ih": [0], "hh": [0], "ch": [0]}),
    (jc.LEMCell, {}, *[{"ih": [0, 1, 2, 3], "hh": [0, 1, 2], "ch": [3]}] * 2),
]
each_layout = pytest.mark.parametrize(
    ("kind", "options", "weights", "biases"), LAYOUTS, ids=[row[0].__name__ for row in LAYOUTS]
)


def constants(first, *places):
    return tuple(initializers.constant(first + i) for i in range(max(map(max, places)) + 1))


@each_layout
def test_each_initialiser_of_a_tuple_draws_its_own_gate(kind, options, weights, biases):
    recurrent = [places for suffix, places in weights.items() if suffix != "ih"]
    cell = kind(
        2,
        3,
        init_weight=constants(10, weights["ih"]),
        init_recurrent_weight=constants(20, *recurrent),
        init_bias=constants(30, *biases.values()),
        **options,
    )
    expected = {f"bias_{suffix}": 30 + np.repeat(places, 3) for suffix, places in biases.items()}
    for suffix, places in weights.items():
        first, columns = (10, 2) if suffix == "ih" else (20, 3)
        expected[f"weight_{suffix}"] = np.outer(first + np.repeat(places, 3), np.ones(columns))
    if kind is jc.IndRNNCell:
        expected["weight_hh"] = np.full(3, 20)
    assert_close(jax.jit(cell.init)(jax.random.key(0)), expected)


@each_layout
def test_no_bias_is_a_zero_bias_and_a_trained_state_is_the_start(kind, options, weights, biases):
    bare, full = kind(2, 3, use_bias=False, train_state=True, **options), kind(2, 3, **options)
    params, x = random_params(bare), normal(2)
    rest = dict(params)
    parts = [rest.pop(name) for name in ("hidden_state", "initial_z") if name in rest]
    assert rest.keys() == {f"weight_{suffix}" for suffix in weights}
    rest |= {f"bias_{suffix}": np.zeros(3 * len(at), np.float32) for suffix, at in biases.items()}
    start = jax.tree.structure(jax.eval_shape(full.init_state, rest)).unflatten(parts)
    assert_close(*jax.jit(lambda: (bare(params, None, x), full(rest, start, x)))())


@pytest.mark.slow
def test_the_matrix_on_the_second_state_is_orthogonal_in_bfloat16():
    cell = jc.CoRNNCell(2, 4, init_recurrent_weight=initializers.orthogonal())
    params, _ = jc.setup(jax.random.key(0), cell, jnp.bfloat16)
    assert {leaf.dtype.name for leaf in params.values()} == {"bfloat16"}
    u, v = (np.asarray(params[name]).astype(float) for name in ("weight_hh", "weight_ch"))
    assert_close((u @ u.T, v @ v.T), (np.eye(4), np.eye(4)), 2**-7)
    assert not np.allclose(u, v)


@pytest.mark.parametrize(
    ("kind", "options", "error", "message"),
    [
        (jc.IndRNNCell, {"activation": "relu"}, TypeError, "must be a function, got 'relu'"),
        (jc.AntisymmetricRNNCell, {"gated": 1}, TypeError, "gated must be True or False, got 1"),
        (jc.AntisymmetricRNNCell, {"step_size": 0}, ValueError, "step_size .* positive .* got 0"),
        (jc.AntisymmetricRNNCell, {"gamma": -1}, ValueError, "gamma .* non-negative .* got -1"),
        (jc.CoRNNCell, {"step_size": "1"}, TypeError, "CoRNNCell: step_size .* got '1'"),
        (jc.CoRNNCell, {"epsilon": np.nan}, ValueError, "epsilon .* finite .* got nan"),
        (jc.LEMCell, {"step_size": -0.1}, ValueError, "LEMCell: step_size .* got -0.1"),
        (jc.LEMCell, {"init_recurrent_weight": (None,) * 3}, ValueError, "4 initialisers.*got 3"),
    ],
)
def test_bad_options(kind, options, error, message):
    with pytest.raises(error, match=message):
        kind(2, 3, **options)


@pytest.mark.parametrize(
    ("kind", "option"), [(jc.LRUCell, "init_weight"), (jc.KroneckerCell, "init_bias")]
)
def test_none_in_a_tuple_means_the_default_of_the_cell(kind, option):
    def traced(cell):
        return str(jax.make_jaxpr(cell.init)(jax.random.key(0)))

    assert traced(kind(1, 2, **{option: (None,)})) == traced(kind(1, 2))
