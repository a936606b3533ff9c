"""What was saved with a release opens whole, and gives the same results."""

import inspect

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxcells as jc
from tests.compatibility.saved import FOLDER, LAYERS, build, named, path_of, run


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.npz")), ids=lambda path: path.stem)
def test_a_checkpoint_loads_and_reproduces(path):
    with np.load(path) as archive:
        stored = dict(archive)
    layer, x = build(str(stored.pop("source"))), stored["x"]

    def fresh():
        params = jc.setup(jax.random.key(0), layer)[0]
        return {"params": params, "state": layer.init_state(params, x), "x": x}

    template = jax.eval_shape(fresh)
    expected = {name: stored.pop(name) for name in list(stored) if name.startswith("result")}
    assert {k: v.shape for k, v in named(template).items()} == {
        k: v.shape for k, v in stored.items()
    }

    inputs = jax.tree.unflatten(jax.tree.structure(template), map(stored.get, named(template)))
    got = named({"result": run(layer, **inputs)})
    assert got.keys() == expected.keys()
    for name, value in expected.items():
        assert_allclose(got[name], value, rtol=1e-5, atol=1e-5, err_msg=name)


def test_every_layer_has_a_checkpoint():
    for name in jc.__all__:
        value = getattr(jc, name)
        layer = isinstance(value, type) and issubclass(value, jc.Layer | jc.Field)
        if layer and not inspect.isabstract(value):
            assert any(f"{name}(" in source.replace("(", "( ").split() for source in LAYERS), name
    missing = [source for source in LAYERS if not path_of(source).exists()]
    assert not missing, "To add these, run: python -m tests.compatibility.record"
