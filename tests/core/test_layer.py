"""A layer is a frozen, hashable description, and importing has no side effects."""

import copy
import dataclasses
import pickle
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import jaxcells as jc
from tests.core.helpers import assert_close, normal, random_params

SOURCES = [
    "RNNCell(2, 3)",
    "GRUCell(2, 3, reset_after=False)",
    "LSTMCell(2, 3)",
    "LSTMCell(2, 3, use_bias=False, peephole=True, proj_size=2)",
    "Dense(2, 3)",
    "Chain(RNNCell(2, 3), Dense(3, 1))",
    "Recurrence(RNNCell(2, 3), return_sequence=False)",
]


@pytest.mark.parametrize("source", SOURCES)
def test_a_layer_is_a_value(source):
    layer = eval(source, vars(jc))
    assert repr(layer) == source
    for twin in (eval(source, vars(jc)), pickle.loads(pickle.dumps(layer)), copy.deepcopy(layer)):
        assert twin == layer
        assert hash(twin) == hash(layer)
        assert repr(twin) == source
    assert sum(layer == eval(other, vars(jc)) for other in SOURCES) == 1
    with pytest.raises(dataclasses.FrozenInstanceError):
        setattr(layer, dataclasses.fields(layer)[0].name, 1)


@pytest.mark.parametrize("function", [jax.nn.relu, jax.nn.sigmoid, jnp.tanh, jnp.sin])
def test_functions_of_jax_come_back_from_a_pickle_as_themselves(function):
    chain = jc.Chain(jc.RNNCell(2, 3, activation=function), function)
    assert pickle.loads(pickle.dumps(chain)) == chain
    assert copy.deepcopy(chain) == chain


def test_a_function_is_shown_by_name():
    chain = jc.Chain(jc.RNNCell(2, 3, activation=jax.nn.relu), jnp.tanh)
    assert repr(chain) == "Chain(RNNCell(2, 3, activation=relu), tanh)"


def test_a_layer_can_be_jitted_and_equal_layers_share_a_compilation():
    cell, traced = jc.RNNCell(2, 3), []
    params, x = random_params(cell), normal(2)

    def run(layer):
        traced.append(layer)
        return layer(params, None, x)

    run = jax.jit(run, static_argnums=0)
    assert_close(run(cell), jax.jit(cell)(params, None, x))
    run(jc.RNNCell(2, 3))
    assert len(traced) == 1
    run(jc.RNNCell(2, 3, activation=jnp.sin))
    assert len(traced) == 2


def test_a_plain_subclass_is_told_apart_by_its_own_attributes():
    class Scaled(jc.RNNCell):
        def __init__(self, scale):
            super().__init__(2, 3)
            self.scale = scale

        def step(self, params, state, x):
            y, state = super().step(params, state, x)
            return self.scale * y, state

    params, x = random_params(Scaled(1)), normal(2)
    assert_close(Scaled(2)(params, None, x)[0], 2 * Scaled(1)(params, None, x)[0])
    assert Scaled(2) == Scaled(2) != Scaled(1)


def test_setup_refuses_bad_arguments():
    key, cell = jax.random.key(0), jc.RNNCell(2, 3)
    with pytest.raises(TypeError, match=r"expected \(key, layer\)"):
        jc.setup(cell, key)
    with pytest.raises(TypeError, match="floating or complex, got int32"):
        jc.setup(key, cell, jnp.int32)
    with pytest.raises(ValueError, match="float64, which needs x64"):
        jc.setup(key, cell, jnp.float64)


IMPORT = """
import os, sys, jax
before = dict(jax.config.values), dict(os.environ)
import jaxcells
assert (dict(jax.config.values), dict(os.environ)) == before
extras = {"flax", "optax", "torch", "diffrax", "onnx", "matplotlib", "tqdm"}
assert not extras & set(sys.modules), extras & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 3)  # Raises once a backend has started.
"""


@pytest.mark.slow
def test_importing_changes_no_setting_and_loads_no_extra():
    root = Path(jc.__file__).parents[1]
    done = subprocess.run([sys.executable, "-c", IMPORT], cwd=root, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
