"""Cells equal their PyTorch peers in values and gradients, with random, non-zero biases."""

import numpy as np
import pytest

import jaxcells as jc
from tests.core.helpers import assert_close, from_random_state, normal, random_params

torch = pytest.importorskip("torch")
peer = pytest.importorskip("torchrecurrent")


def call(module, x, parts):
    return [module(x, parts[0])] if len(parts) == 1 else list(module(x, tuple(parts)))


def call_lem(module, x, parts):
    """The peer drives h with the old z, where the paper has the new: so hand it the new one."""
    _, z = module(x, tuple(parts))
    return [module(x, (parts[0], z))[0], z]


def call_sequence_layer(module, x, parts):
    return [part[0] for part in module(x[None], tuple(part[None] for part in parts))[1]]


def compare(cell, module, step=call, rename=str):
    """Check the outputs, last state and every gradient of four steps from a random state."""
    params, xs = random_params(cell, float), normal(5, 4, 2, dtype=float)
    assert all(np.all(leaf != 0) for leaf in params.values())
    parts, results, gradients = from_random_state(cell, params, xs)

    module.double().load_state_dict({rename(key): torch.tensor(p) for key, p in params.items()})
    inputs, *start = (torch.tensor(array, requires_grad=True) for array in (xs, *parts))
    states = [start]
    for x in inputs.unbind(1):
        states.append(step(module, x, states[-1]))
    expected = [torch.stack([state[0] for state in states[1:]], 1), *states[-1]]
    sum(result.sin().sum() for result in expected).backward()

    assert_close(results, [result.detach().numpy() for result in expected], 1e-12)
    of_params = {key: getattr(module, rename(key)).grad.numpy() for key in params}
    of_start = [part.grad.numpy() for part in start]
    assert_close(gradients, (of_params, of_start, inputs.grad.numpy()), 1e-12)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cell", "name", "options"),
    [
        (jc.MGUCell(2, 3), "MGUCell", {}),
        (jc.AntisymmetricRNNCell(2, 3), "AntisymmetricRNNCell", {}),
        (
            jc.AntisymmetricRNNCell(2, 3, gated=True, step_size=0.3, gamma=0.2),
            "GatedAntisymmetricRNNCell",
            {"epsilon": 0.3, "gamma": 0.2},
        ),
        (
            jc.CoRNNCell(2, 3, gamma=1.5, epsilon=0.7),
            "coRNNCell",
            {"gamma": 1.5, "epsilon": 0.7},
        ),
        (jc.LSTMCell(2, 3, peephole=True), "PeepholeLSTMCell", {}),
    ],
    ids=["mgu", "antisymmetric", "gated-antisymmetric", "cornn", "peephole"],
)
def test_cells_whose_params_load_unchanged(x64, cell, name, options):
    compare(cell, getattr(peer, name)(2, 3, **options))


def test_indrnn(x64):
    module = peer.IndRNNCell(2, 3, nonlinearity="relu")
    compare(jc.IndRNNCell(2, 3), module, rename=lambda key: key.replace("weight_hh", "vector_u"))


@pytest.mark.slow
def test_lem(x64):
    compare(jc.LEMCell(2, 3, step_size=0.7), peer.LEMCell(2, 3, dt=0.7), call_lem)


@pytest.mark.slow
def test_projected_lstm(x64):
    module = torch.nn.LSTM(2, 4, proj_size=3)
    compare(jc.LSTMCell(2, 4, proj_size=3), module, call_sequence_layer, "{}_l0".format)
