"""The example of a spiking network, against its closed form."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose


def first_spikes(drive, weights):
    """Between spikes, a voltage is a parabola in x = exp(−t)."""
    t, voltage, current, first = 0, 0 * drive, 0 * drive, np.inf + drive
    while np.isinf(first).any():
        b = voltage - drive + current
        roots = 2 * (drive - 1) / (np.sqrt(b**2 + 4 * current * (drive - 1)) - b)
        x, i = roots.max(), roots.argmax()
        t, voltage = t - np.log(x), drive + b * x - current * x**2
        voltage[i], current, first[i] = 0, current * x**2 + weights[:, i], min(first[i], t)
    return first


@pytest.mark.slow
def test_a_hundred_neurons_train_on_the_true_gradient(x64):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "spiking.py"))

    def exact(params):
        return np.mean((first_spikes(**params) - example["TARGETS"]) ** 2)

    params = {name: np.asarray(value) for name, value in example["first_params"]().items()}
    loss, gradient = example["loss_and_gradient"](example["first_params"]())
    assert_allclose(loss, exact(params), rtol=1e-5)
    for name, value in params.items():
        direction = np.random.default_rng(1).normal(size=value.shape)
        up, down = (exact(params | {name: value + h * direction}) for h in (1e-7, -1e-7))
        assert_allclose(np.vdot(gradient[name], direction), (up - down) / 2e-7, rtol=1e-4)
    assert example["train"](50)[-1] < loss / 50
