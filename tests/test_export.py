"""`jax.export`: one program for any batch and length, and states that serialise."""

import pickle
import subprocess
import sys

import jax
import numpy as np
import pytest
from jax import export

import jaxcells as jc
from tests.conformance.suite import CASES
from tests.core.helpers import assert_close, normal, random_params

GRU = jc.GRUCell(2, 3)


def arguments(batch, length):
    rng, shape = np.random.default_rng(length), (batch, length)
    return {
        "xs": normal(*shape, 2),
        "lengths": rng.integers(length // 2, length + 1, batch, np.int32),
        "resets": rng.random(shape) < 0.1,
        "times": rng.random(shape, np.float32).cumsum(1),
    }


def for_any_size(function, names):
    shapes = {name: "b" if name == "lengths" else "b, t, ..." for name in names}
    example = arguments(2, 3)
    specs = export.symbolic_args_specs({name: example[name] for name in names}, shapes)
    return export.export(jax.jit(function))(specs)


def models(parallel):
    mixers = jc.MambaCell(2, d_state=2), jc.DeltaNetCell(2), jc.MLSTMCell(2, 2)
    cell = jc.Chain(*mixers, jc.Dropout(0.2), jc.MinGRUCell(2, 2), GRU)
    return {
        "last": jc.Recurrence(GRU, return_sequence=False),
        "timed": jc.Chain(jc.Dense(2, 2), jc.Bidirectional(jc.GRUDCell(2, 3))),
        "parallel": jc.Recurrence(cell, parallel=parallel),
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "keywords"),
    [("last", []), ("timed", ["lengths", "resets", "times"]), ("parallel", ["lengths", "resets"])],
)
def test_one_program_takes_any_batch_and_length(name, keywords):
    model, by_scan, names = models(True)[name], models(False)[name], ["xs", *keywords]
    params, key = random_params(model), jax.random.key(0)

    def calling(layer):
        return lambda a: layer(params, None, a["xs"], key=key, **{k: a[k] for k in keywords})

    exported = for_any_size(calling(model), names)
    for size in ((1, 1), (3, 37)):
        given = {name: arguments(*size)[name] for name in names}
        assert_close(exported.call(given), jax.device_get(jax.jit(calling(by_scan))(given)), 1e-4)


def test_a_kernel_is_refused():
    model = jc.Recurrence(GRU, fused=True)
    with pytest.raises(ValueError, match=r"got \(t, b\).*fused=False"):
        for_any_size(lambda given: model(random_params(GRU), None, given["xs"]), ["xs"])


SERVER = """
import pickle, sys, jax, jaxcells
stored, args = pickle.load(sys.stdin.buffer)
served = jax.export.deserialize(stored)
args, _ = served.in_tree.unflatten(args)
pickle.dump(jax.device_get(jax.tree.leaves(served.call(*args))), sys.stdout.buffer)
"""


@pytest.mark.slow
def test_every_state_is_served_by_another_process():
    cell = jc.LSTMCell(2, 3)
    shapes = (jax.eval_shape(lambda c=c.cell: jc.setup(jax.random.key(0), c)[1]) for c in CASES)
    others = jax.tree.map(lambda a: np.ones(a.shape, a.dtype), [*shapes, jc.PerSample(normal(1))])

    @jax.jit
    def step(params, state, x, others):
        return cell(params, state, x), others

    args = random_params(cell), jc.LSTMState(normal(3), normal(3, seed=1)), normal(2), others
    stored = export.export(step)(*args).serialize()
    assert b"jaxcells.LSTMState" in stored
    message = pickle.dumps((stored, jax.tree.leaves(args)))
    reply = subprocess.check_output([sys.executable, "-c", SERVER], input=message)
    assert_close(pickle.loads(reply), jax.device_get(jax.tree.leaves(step(*args))))
