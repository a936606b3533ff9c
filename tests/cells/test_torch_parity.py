"""The classic cells equal `torch.nn` in values and gradients, with non-zero biases."""

import jax
import pytest

import jaxcells as jc
from tests.core.helpers import assert_close, from_random_state, normal, random_params

torch = pytest.importorskip("torch")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cell", "name", "options"),
    [
        (jc.RNNCell(2, 4), "RNN", {}),
        (jc.RNNCell(2, 4, activation=jax.nn.relu), "RNN", {"nonlinearity": "relu"}),
        (jc.GRUCell(2, 4), "GRU", {}),
        (jc.LSTMCell(2, 4), "LSTM", {}),
        (jc.LSTMCell(2, 4, proj_size=3, use_bias=False), "LSTM", {"proj_size": 3, "bias": False}),
    ],
    ids=["rnn", "relu", "gru", "lstm", "projected"],
)
def test_values_and_gradients(x64, cell, name, options):
    params, xs = random_params(cell, float), normal(3, 5, 2, dtype=float)
    parts, results, gradients = from_random_state(cell, params, xs)

    module = getattr(torch.nn, name)(2, 4, batch_first=True, **options).double()
    module.load_state_dict({f"{key}_l0": torch.tensor(value) for key, value in params.items()})
    inputs, *start = (torch.tensor(array, requires_grad=True) for array in (xs, *parts))
    ys, end = module(inputs, (start[0][None], start[1][None]) if name == "LSTM" else start[0][None])
    expected = [ys, *(part[0] for part in (end if name == "LSTM" else [end]))]
    sum(result.sin().sum() for result in expected).backward()

    assert_close(results, [result.detach().numpy() for result in expected], 1e-12)
    of_params = {key: getattr(module, f"{key}_l0").grad.numpy() for key in params}
    of_start = [part.grad.numpy() for part in start]
    assert_close(gradients, (of_params, of_start, inputs.grad.numpy()), 1e-12)
