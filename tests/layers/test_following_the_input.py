"""A deep sequence model takes its dtype and its sharding from the input."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxcells as jc
from tests.core.helpers import assert_close, random_params
from tests.layers.reference import Probe, random_case

MODEL = jc.Chain(jc.LayerNorm(2), jc.Dropout(0.1), jc.Bidirectional(Probe(), merge="mean"))
XS, CONTEXT, _ = random_case(0, (4,), "lengths mask resets")


@pytest.mark.parametrize(
    ("of_params", "of_x"),
    [("float32", "float64"), ("float32", "complex64"), ("bfloat16", "bfloat16")],
)
def test_results_have_the_promoted_dtype(x64, of_params, of_x):
    params, xs = random_params(MODEL, of_params), np.ones(XS.shape, of_x)
    results = jax.eval_shape(MODEL, params, None, xs, key=jax.random.key(0), **CONTEXT)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(results)} == {of_x}


def test_orthogonal_bfloat16_params_stay_bfloat16():
    cell = jc.RNNCell(2, 3, init_recurrent_weight=jax.nn.initializers.orthogonal())

    def run(xs):
        params, state = jc.setup(jax.random.key(0), jc.Bidirectional(cell), jnp.bfloat16)
        return params, jc.Bidirectional(cell)(params, state, xs)

    results = jax.eval_shape(run, XS.astype(jnp.bfloat16))
    assert {leaf.dtype.name for leaf in jax.tree.leaves(results)} == {"bfloat16"}


@pytest.mark.slow
def test_results_are_sharded_like_the_input():
    def run(xs, context):
        return MODEL(random_params(MODEL), None, xs, **context)

    expected = jax.jit(run)(XS, CONTEXT)
    mesh = jax.make_mesh((4,), ("batch",), (AxisType.Explicit,), devices=jax.devices("cpu"))
    manual = jax.shard_map(run, mesh=mesh, in_specs=P("batch"), out_specs=P("batch"))
    with jax.set_mesh(mesh):
        xs, context = jax.device_put((XS, CONTEXT), P("batch"))
        assert_close(jax.jit(manual)(xs, context), expected)
        for given in (context, CONTEXT):
            results = jax.jit(run).trace(xs, given).out_info
            assert {leaf.sharding.spec[0] for leaf in jax.tree.leaves(results)} == {"batch"}


def test_a_length_beyond_the_end_is_refused_in_reverse():
    rnn = jc.Recurrence(Probe(), reverse=True)
    with pytest.raises(ValueError, match="lengths from 0 to T = 5, got 1 to 8"):
        rnn(random_params(rnn), None, XS, lengths=[1, 2, 8, 5])
