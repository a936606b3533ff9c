"""Both directions: against PyTorch, with start times, and with bad input."""

import jax
import numpy as np
import pytest

import jaxcells as jc
from tests.core.helpers import Leaky, assert_close, normal, random_params
from tests.layers.reference import Probe, travel

XS, TIMES = normal(2, 4, 2), np.array([1, 1.5, 3, 3.25])


@pytest.mark.slow
def test_lstm_equals_pytorch_on_packed_sequences():
    torch = pytest.importorskip("torch")
    layer = jc.Bidirectional(jc.LSTMCell(2, 3))
    params, xs, lengths = random_params(layer), normal(3, 4, 2), np.array([2, 4, 1])
    module, suffix = (
        torch.nn.LSTM(2, 3, bidirectional=True),
        {"forward": "", "backward": "_reverse"},
    )

    def named(tree):
        return {f"{k}_l0{suffix[way]}": v for way in suffix for k, v in tree[way].items()}

    module.load_state_dict({name: torch.tensor(value) for name, value in named(params).items()})
    utils = torch.nn.utils.rnn
    packed, (h, c) = module(utils.pack_padded_sequence(torch.tensor(xs), lengths, True, False))
    theirs = utils.pad_packed_sequence(packed, batch_first=True)[0]
    ((theirs**2).sum() + c.sum()).backward()

    def loss(params):
        ys, state = layer(params, None, padded, lengths=lengths)
        return (ys**2).sum() + sum(part.c.sum() for part in state.values()), (ys, state)

    padded = np.where((np.arange(4) < lengths[:, None])[..., None], xs, np.nan)
    gradient, (ys, state) = jax.jit(jax.grad(loss, has_aux=True))(params)
    assert_close(ys, theirs.detach().numpy())
    for index, way in enumerate(suffix):
        assert_close(tuple(state[way]), (h[index].detach().numpy(), c[index].detach().numpy()))
    assert_close(named(gradient), {k: v.grad.numpy() for k, v in module.named_parameters()}, 1e-5)


def test_the_directions_have_their_own_params_and_cells():
    layer = jc.Bidirectional(Leaky(2, 3))
    params, state = jc.setup(jax.random.key(0), layer)
    assert list(params) == list(state) == ["forward", "backward"]
    assert not np.array_equal(params["forward"]["weight"], params["backward"]["weight"])
    mixed = jc.Bidirectional(Leaky(2, 3), jc.GRUCell(2, 4))
    ys, state = jax.eval_shape(mixed, random_params(mixed), None, XS, times=TIMES)
    assert (ys.shape, state["backward"].shape) == ((2, 4, 7), (2, 4))
    assert jax.eval_shape(mixed.init_state, random_params(mixed), XS) == state


def test_an_empty_sequence_with_resets():
    layer = jc.Bidirectional(Probe())
    ys, _ = jax.eval_shape(layer, random_params(layer), None, XS[:, :0], resets=XS[:, :0, 0] > 0)
    assert ys.shape == (2, 0, 6)


@pytest.mark.parametrize("t0", [0.5, {"forward": 0.5, "backward": 5.0}, {"backward": 5.0}], ids=str)
def test_t0_is_for_the_forward_direction_unless_it_is_a_dict(t0):
    layer = jc.Bidirectional(Probe())
    params, starts = random_params(layer), t0 if isinstance(t0, dict) else {"forward": t0}
    expected = [
        travel(params[way], params[way]["start"], XS[0], TIMES, steps, t0=starts.get(way))[0]
        for way, steps in (("forward", range(4)), ("backward", range(4)[::-1]))
    ]
    ys, _ = layer(params, None, XS[0], times=TIMES, t0=t0)
    assert_close(ys, np.concatenate(expected, -1))
    one_way = jc.Recurrence(Probe())
    assert_close(one_way(params["forward"], None, XS[0], times=TIMES, t0=t0)[0], expected[0])


@pytest.mark.parametrize(
    ("layer", "context", "message"),
    [
        (jc.Bidirectional(Probe(needs_t0=True)), {"times": TIMES}, "without a forward t0"),
        (
            jc.Bidirectional(Probe(needs_t0=True)),
            {"times": TIMES, "t0": 0},
            "without a backward t0 for Probe.*t0={'forward': ..., 'backward': ...}",
        ),
        (jc.Bidirectional(Probe()), {"times": TIMES, "t0": {"back": 9}}, r"got \['back'\]"),
        (jc.Bidirectional(Probe()), {"lengths": [7, 1]}, "lengths from 0 to T = 4"),
        (jc.Bidirectional(Probe()), {"resets": TIMES > 0}, r"resets of shape \(2, 4\)"),
        (jc.Bidirectional(Probe(3)), {}, r"xs of shape \(\*batch, T, 3\)"),
        (jc.Bidirectional(Probe(), Leaky(2, 1), merge="sum"), {}, r"one shape, got \(3,\) and"),
        (jc.Bidirectional(jc.Chain(lambda x: x[..., 0])), {}, "that have a last axis"),
    ],
)
def test_bad_calls(layer, context, message):
    with pytest.raises(ValueError, match=f"Bidirectional.*{message}"):
        jax.eval_shape(lambda xs: layer(random_params(layer), None, xs, **context), XS)


def test_bad_options():
    with pytest.raises(ValueError, match="Bidirectional: merge must be one of"):
        jc.Bidirectional(Probe(), merge="max")
    with pytest.raises(ValueError, match="one input_size, got 2 and 3"):
        jc.Bidirectional(Probe(2), Probe(3))
    with pytest.raises(TypeError, match="Bidirectional: time_major must be True or False"):
        jc.Bidirectional(Probe(), time_major=1)
    with pytest.raises(TypeError, match="Bidirectional: expected a cell"):
        jc.Bidirectional(Probe(), jc.Recurrence(Probe()))
