"""The example of a spiking network."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

pytest.importorskip("optax")


@pytest.mark.slow
def test_a_hundred_neurons_train_on_the_true_gradient(x64):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "spiking.py"))
    run, params = example["loss_and_gradient"], example["first_params"]()
    gradient, rng = run(params)[1], np.random.default_rng(1)
    for name, value in params.items():
        direction = rng.normal(size=value.shape)
        up, down = (run(params | {name: value + h * direction})[0] for h in (1e-7, -1e-7))
        assert_allclose(np.vdot(gradient[name], direction), (up - down) / 2e-7, rtol=1e-4)
    losses = example["train"](60)
    assert losses[-1] < losses[0] / 50
