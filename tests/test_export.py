"""`jax.export`: one program for any batch and length, and states that serialise."""

import jax
import numpy as np
import pytest
from jax import export

import jaxcells as jc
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
    mixers = jc.MambaCell(2, d_state=2), jc.DeltaNetCell(2)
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
