"""One mask for a whole sequence, whichever of Flax's modules runs it."""

import jax
import numpy as np
import pytest
from flax import linen, nnx

import jaxcells as jc
from jaxcells.interop.flax import LinenCell, LinenLayer, NNXCell, NNXLayer
from tests.layers.reference import Gains

pytestmark = pytest.mark.slow

CELL, XS = Gains(2, 40, recurrent_dropout=0.5), np.zeros((2, 4, 2), np.float32)
KEYS = jax.random.key(0), jax.random.key(1)


def assert_a_mask_each(*calls):
    """It lasts the sequence, and no other sample or call has it."""
    ys = np.concatenate(calls)
    assert set(np.unique(ys)) == {1, 2}
    assert (ys == ys[:, :1]).all()
    assert len(np.unique(ys[:, 0], axis=0)) == len(ys)


def test_linen_layer():
    module = LinenLayer(jc.Recurrence(CELL))
    variables = module.init(KEYS[0], XS)
    assert_a_mask_each(*(module.apply(variables, XS, rngs={"dropout": key})[0] for key in KEYS))
    assert (module.apply(variables, XS, deterministic=True, sequence_key=KEYS[0])[0] == 1).all()


def test_linen_rnn():
    split = {"params": False, "dropout": True, "recurrent_dropout": False}
    module = linen.RNN(LinenCell(CELL), split_rngs=split)
    variables = module.init({"params": KEYS[0], "dropout": KEYS[1]}, XS)
    streams = ({"dropout": KEYS[0], "recurrent_dropout": key} for key in KEYS)
    assert_a_mask_each(*(module.apply(variables, XS, rngs=rngs) for rngs in streams))
    with pytest.raises(ValueError, match="Expected a stream 'recurrent_dropout'"):
        module.apply(variables, XS, rngs={"dropout": KEYS[0]})


def test_nnx_layer():
    module = NNXLayer(jc.Recurrence(CELL), rngs=nnx.Rngs(0))
    assert_a_mask_each(module(XS)[0], module(XS)[0])


@pytest.mark.parametrize("carry", [None, np.ones((2, 40), np.float32)], ids=["first", "given"])
def test_nnx_rnn(carry):
    module = nnx.RNN(NNXCell(CELL, rngs=nnx.Rngs(0)))
    run = nnx.jit(lambda module: module(XS, initial_carry=carry))
    assert_a_mask_each(run(module), run(module))
    module.eval()
    assert (run(module) == 1).all()


def test_nnx_steps_outside_any_sequence_differ():
    module = NNXCell(CELL, rngs=nnx.Rngs(0))
    assert_a_mask_each(*(module(None, XS[:, 0])[1][:, None] for _ in range(2)))
