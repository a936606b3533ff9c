"""Named chains and `as_cell`, with Flax modules inside them and around them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import jaxcells as jc
from jaxcells.interop.flax import LinenLayer, NNXCell, as_layer
from tests.core.helpers import assert_close, normal, random_params

RNN = jc.Recurrence(jc.GRUCell(2, 2))


@pytest.mark.slow
def test_a_named_chain_runs_in_linen_and_steps_in_nnx():
    model = jc.Chain(rnn=RNN, act=jnp.tanh, head=jc.Dense(2, 1))
    params, xs = random_params(model), normal(3, 4, 2)
    expected = model(params, None, xs)
    assert_close(LinenLayer(model).apply({"params": {"layer": params}}, xs), expected)
    assert_close(nnx.RNN(NNXCell(jc.as_cell(model), params=params))(xs), expected[0])


@pytest.mark.slow
def test_modules_that_keep_steps_apart_are_stepped():
    model = jc.Chain(
        embed=as_layer(linen.Embed(3, 2), jax.ShapeDtypeStruct((), jnp.int32)),
        rnn=RNN,
        norm=as_layer(linen.LayerNorm(), (None, 2)),
        head=as_layer(linen.Dense(3), 2),
    )
    params, ids = random_params(model), np.array([[0, 2, 1], [1, 1, 0]], np.int32)
    assert_close(jc.Recurrence(jc.as_cell(model))(params, None, ids), model(params, None, ids))


@pytest.mark.slow
@pytest.mark.parametrize(
    "module", [linen.Conv(2, 3, padding="CAUSAL"), linen.MultiHeadAttention(1)]
)
def test_a_module_that_mixes_steps_is_refused(module):
    with pytest.raises(ValueError, match=rf"as_cell: as_layer\({type(module).__name__}.* cannot"):
        jc.as_cell(jc.Chain(RNN, as_layer(module, (None, 2))))
