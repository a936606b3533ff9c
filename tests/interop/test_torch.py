"""The PyTorch converters, against PyTorch with random weights and non-zero biases."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcells as jc
from jaxcells.interop.torch import from_torch, to_torch

XS = np.random.default_rng(0).normal(size=(3, 5, 2)).astype(np.float32)
LENGTHS = np.array([2, 5, 3])
MODULES = [
    ("RNNCell", {}),
    ("RNNCell", {"nonlinearity": "relu", "bias": False}),
    ("GRUCell", {}),
    ("LSTMCell", {}),
    ("RNN", {"batch_first": True}),
    ("RNN", {"nonlinearity": "relu", "num_layers": 2}),
    ("GRU", {"bidirectional": True}),
    ("GRU", {"bias": False, "num_layers": 3, "dropout": 0.5}),
    ("LSTM", {}),
    ("LSTM", {"proj_size": 3, "num_layers": 2, "bidirectional": True, "dropout": 0.25}),
]
each_module = pytest.mark.parametrize(("name", "options"), MODULES, ids=str)


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    # oneDNN warns that it has no projections.
    enabled, torch.backends.mkldnn.enabled = torch.backends.mkldnn.enabled, False
    torch.manual_seed(0)
    yield torch
    torch.backends.mkldnn.enabled = enabled


def close(got, expected, atol=1e-5):
    np.testing.assert_allclose(got, expected.detach().numpy(), atol=atol, rtol=0, strict=True)


def random_params(layer, dtype=np.float32):
    rng, shapes = np.random.default_rng(1), jax.eval_shape(layer.init, jax.random.key(0))
    return jax.tree.map(lambda leaf: rng.uniform(-0.5, 0.5, leaf.shape).astype(dtype), shapes)


def gru_weights(**changes):
    params = random_params(jc.GRUCell(2, 4))
    weights = {f"{name}_l0": array for name, array in params.items()} | changes
    return {key: array for key, array in weights.items() if array is not None}


def nested(module, parts):
    """States in PyTorch's order, arranged as the manual says."""
    if module.bidirectional:
        pairs = zip(parts[::2], parts[1::2], strict=True)
        parts = [{"forward": forward, "backward": backward} for forward, backward in pairs]
    if module.num_layers == 1:
        return parts[0]
    return {f"layer_{i * (2 if module.dropout else 1)}": part for i, part in enumerate(parts)}


def our_state(module, hx):
    tensors = hx if isinstance(hx, tuple) else (hx,)
    make = jc.LSTMState if isinstance(hx, tuple) else lambda h: h
    arrays = [tensor.detach().numpy() for tensor in tensors]
    if not hasattr(module, "num_layers"):
        return make(*arrays)
    return nested(module, [make(*part) for part in zip(*arrays, strict=True)])


@each_module
def test_outputs_and_states_match_from_a_given_state_with_packing(torch, name, options):
    module = getattr(torch.nn, name)(2, 4, **options).eval()
    layer, params = from_torch(module)
    is_cell = name.endswith("Cell")
    lead = (3,) if is_cell else (module.num_layers * (1 + module.bidirectional), 3)
    hx = torch.randn(*lead, options.get("proj_size", 4))
    hx = (hx, torch.randn(*lead, 4)) if "LSTM" in name else hx
    if is_cell:
        last = module(torch.tensor(XS[:, 0]), hx)
        expected = last[0] if "LSTM" in name else last
        ys, state = layer(params, our_state(module, hx), XS[:, 0])
    else:
        rnn = torch.nn.utils.rnn
        packed, last = module(rnn.pack_padded_sequence(torch.tensor(XS), LENGTHS, True, False), hx)
        expected = rnn.pad_packed_sequence(packed, batch_first=True)[0]
        ys, state = layer(params, our_state(module, hx), XS, lengths=LENGTHS)
    close(ys, expected)
    leaves = jax.tree.leaves(state), jax.tree.leaves(our_state(module, last))
    for got, wanted in zip(*leaves, strict=True):
        close(got, torch.tensor(wanted))


@each_module
def test_round_trips_and_state_dicts_are_exact(torch, name, options):
    module = getattr(torch.nn, name)(2, 4, **options)
    layer, params = from_torch(module)
    random_state = torch.get_rng_state()
    back = to_torch(layer, params)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert type(back) is type(module)
    assert not back.training
    assert getattr(back, "batch_first", True)
    assert all(weight.requires_grad for weight in back.parameters())
    for option in options.keys() - {"batch_first"}:
        assert getattr(back, option) == options[option]
    torch.testing.assert_close(back.state_dict(), module.state_dict(), atol=0, rtol=0)

    module.dropout = 0.0
    read = from_torch(module.state_dict(), nonlinearity=getattr(module, "nonlinearity", None))
    layer, params = from_torch(module)
    assert read[0] == layer
    jax.tree.map(np.testing.assert_array_equal, read[1], params)


def test_the_layers_are_those_one_would_write(torch):
    first, second = jc.Recurrence(jc.GRUCell(2, 4)), jc.Recurrence(jc.GRUCell(4, 4))
    assert from_torch(torch.nn.GRUCell(2, 4))[0] == first.cell
    assert from_torch(torch.nn.GRU(2, 4))[0] == first
    assert from_torch(torch.nn.GRU(2, 4, bidirectional=True))[0] == jc.Bidirectional(first.cell)
    assert from_torch(torch.nn.GRU(2, 4, 2))[0] == jc.Chain(first, second)
    layer, params = from_torch(torch.nn.GRU(2, 4, 2, dropout=0.3))
    assert layer == jc.Chain(first, jc.Dropout(0.3), second)
    assert jax.tree.structure(params) == jax.tree.structure(random_params(layer))


def recurrence(input_size, hidden_size=4, **options):
    return jc.Recurrence(jc.GRUCell(input_size, hidden_size, **options))


@pytest.mark.parametrize(
    "layer",
    [
        jc.Chain(recurrence(2)),
        jc.Chain(low=recurrence(2), drop=jc.Dropout(0.5), high=recurrence(4)),
        jc.Chain(recurrence(2), jc.Dropout(0), recurrence(4)),
        jc.Chain(jc.Dropout(0), recurrence(2), jc.Dropout(0.5), recurrence(4)),
        jc.Bidirectional(jc.RNNCell(2, 4), jc.RNNCell(2, 4, activation=jax.nn.tanh)),
    ],
    ids=repr,
)
def test_exported_modules_compute_the_same_and_train(torch, layer):
    params = random_params(layer)
    module = to_torch(layer, params)
    ys = module(torch.tensor(XS))[0]
    close(layer(params, None, XS)[0], ys)
    ys.sum().backward()
    assert all(weight.grad.any() for weight in module.parameters())


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_weights_keep_their_dtype_and_share_no_memory(torch, x64, dtype):
    module = torch.nn.GRUCell(2, 4, dtype=getattr(torch, dtype))
    expected = module.weight_hh.detach().double().numpy().copy()
    layer, params = from_torch(module)
    on_host = jax.tree.map(np.array, params)
    back = to_torch(layer, on_host)
    torch.testing.assert_close(back.state_dict(), module.state_dict(), atol=0, rtol=0)
    module.weight_hh.data.zero_()
    back.weight_hh.data.zero_()
    for weight in params["weight_hh"], on_host["weight_hh"]:
        assert weight.dtype == jnp.dtype(dtype)
        np.testing.assert_array_equal(np.asarray(weight).astype(np.float64), expected)


def test_float64_is_not_rounded_silently():
    with pytest.raises(ValueError, match="float64, which needs x64"):
        from_torch(random_params(jc.GRUCell(2, 4), np.float64))


WITHOUT_TORCH = """
import sys
sys.modules["torch"] = None
import numpy as np
from safetensors.numpy import load_file
from jaxcells.interop.torch import from_torch, to_torch

layer, params = from_torch(load_file(sys.argv[1]))
data = np.load(sys.argv[2])
np.testing.assert_allclose(layer(params, None, data["xs"])[0], data["ys"], atol=1e-5, rtol=0)
try:
    to_torch(layer, params)
except ModuleNotFoundError as error:
    print(error)
"""


@pytest.mark.slow
def test_safetensors_load_where_torch_cannot_be_imported(torch, tmp_path, pytestconfig):
    module = torch.nn.LSTM(2, 4, batch_first=True)
    files = tmp_path / "lstm.safetensors", tmp_path / "data.npz"
    pytest.importorskip("safetensors.torch").save_file(module.state_dict(), files[0])
    np.savez(files[1], xs=XS, ys=module(torch.tensor(XS))[0].detach().numpy())
    command = [sys.executable, "-c", WITHOUT_TORCH, *files]
    run = subprocess.run(command, capture_output=True, text=True, cwd=pytestconfig.rootpath)
    assert run.returncode == 0, run.stderr
    assert "jaxcells[torch]" in run.stdout


def test_a_plain_rnn_needs_its_nonlinearity():
    weights = random_params(jc.RNNCell(2, 4))
    assert from_torch(weights, nonlinearity="relu")[0] == jc.RNNCell(2, 4, activation=jax.nn.relu)
    with pytest.raises(ValueError, match="does not record its activation"):
        from_torch(weights)
    with pytest.raises(ValueError, match="got 'gelu'"):
        from_torch(weights, nonlinearity="gelu")
    with pytest.raises(ValueError, match="GRU has no such option"):
        from_torch(gru_weights(), nonlinearity="tanh")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"bias_hh_l0": None}, r"missing keys \['bias_hh_l0'\]"),
        ({"weight_hh_l0": None}, "'weight_hh_l0' is missing"),
        ({"scale": XS}, r"unexpected keys \['scale'\]"),
        ({"weight_ih": XS}, r"unexpected keys \['weight_ih'\]"),
        ({"weight_ih_l2": XS}, r"missing keys \['weight_ih_l1'.*unexpected keys \['weight_ih_l2"),
        ({"bias_ih_l0_reverse": XS}, r"missing keys \['weight_ih_l0_reverse'"),
        ({"bias_ih_l0": XS[0, 0]}, r"bias_ih_l0 of shape \(12,\), got \(2,\)"),
        ({"weight_hh_l0": XS[0]}, r"weight_hh_l0 of shape .* got \(5, 2\)"),
        ({"weight_ih_l0": XS}, "weight_ih_l0 to be a matrix"),
        ({"bias_ih_l0": np.ones(12, np.int8)}, "bias_ih_l0 .* got int8"),
        ({"bias_ih_l0": np.ones(12, np.float16)}, "one dtype.*bias_ih_l0 in float16"),
        ({"bias_ih_l0": [0.0] * 12}, "bias_ih_l0 must be an array"),
    ],
)
def test_bad_state_dicts_are_refused(changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        from_torch(gru_weights(**changes))


def test_larger_models_are_refused(torch):
    model = torch.nn.Sequential(torch.nn.GRU(2, 4))
    with pytest.raises(TypeError, match="Sequential"):
        from_torch(model)
    with pytest.raises(ValueError, match="without their prefix"):
        from_torch(model.state_dict())


def test_subclasses_pass_only_if_they_compute_the_same(torch):
    class Renamed(torch.nn.GRU):
        pass

    class Doubled(torch.nn.GRU):
        def forward(self, xs):
            return super().forward(2 * xs)

    assert from_torch(Renamed(2, 4))[0] == recurrence(2)
    patched = Renamed(2, 4)
    patched.forward = lambda xs: xs
    for module in Doubled(2, 4), patched:
        with pytest.raises(TypeError, match="overrides forward"):
            from_torch(module)


def test_modified_modules_are_refused(torch):
    hooked, extended, parametrised = (torch.nn.GRU(2, 4) for _ in range(3))
    hooked.register_forward_hook(lambda *_: 0)
    extended.register_buffer("scale", torch.ones(1))
    torch.nn.utils.parametrize.register_parametrization(
        parametrised, "weight_hh_l0", torch.nn.Tanh()
    )
    for module, message in [
        (hooked, "forward hooks"),
        (extended, "scale"),
        (parametrised, r"parametrizations of \['weight_hh_l0'\]"),
        (torch.nn.GRU(2, 4, device="meta"), "meta tensor"),
        (torch.nn.RNNCell(2, 4, nonlinearity="gelu"), "got 'gelu'"),
    ]:
        with pytest.raises(ValueError, match=message):
            from_torch(module)
    with pytest.raises(ValueError, match="RNN has 'tanh'"):
        from_torch(torch.nn.RNN(2, 4), nonlinearity="relu")
    torch.nn.utils.parametrize.remove_parametrizations(parametrised, "weight_hh_l0")
    layer, params = from_torch(parametrised)
    close(
        layer(params, None, XS)[0].swapaxes(0, 1), parametrised(torch.tensor(XS).swapaxes(0, 1))[0]
    )


class OwnGRU(jc.GRUCell):
    pass


GRU = jc.GRUCell(2, 4)


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (jc.LSTMCell(2, 4, peephole=True), "got peephole=True"),
        (jc.LSTMCell(2, 4, layer_norm=True), "got layer_norm=True"),
        (recurrence(2, recurrent_dropout=0.5), "got recurrent_dropout=0.5"),
        (jc.LSTMCell(2, 4, proj_size=3), "nn.LSTMCell has no proj_size"),
        (jc.Recurrence(jc.LSTMCell(2, 4, proj_size=4)), "proj_size below hidden_size"),
        (recurrence(2, reset_after=False), "got reset_after=False"),
        (recurrence(2, train_state=True), "got train_state=True"),
        (jc.RNNCell(2, 4, activation=jax.nn.silu), "activation.*silu"),
        (jc.LSTMCell(2, 4, activation=jax.nn.relu), "expected activation=tanh.*relu"),
        (recurrence(2, gate_activation=jax.nn.hard_sigmoid), "gate_activation=sigmoid.*hard_sig"),
        (
            jc.Chain(recurrence(2), jc.Dropout(0.5, broadcast_dims=(1,)), recurrence(4)),
            r"got broadcast_dims=\(1,\)",
        ),
        (jc.MGUCell(2, 4), "got MGUCell"),
        (OwnGRU(2, 4), "got OwnGRU"),
        (jc.Recurrence(GRU, reverse=True), "got reverse=True"),
        (jc.Recurrence(GRU, time_major=True), "got time_major=True"),
        (jc.Bidirectional(GRU, return_sequence=False), "got return_sequence=False"),
        (jc.Bidirectional(GRU, merge="sum"), "got merge='sum'"),
        (jc.Bidirectional(GRU, jc.LSTMCell(2, 4)), "kind='GRU' in backward_cell"),
        (jc.Bidirectional(GRU, jc.GRUCell(2, 4, reset_after=False)), "got reset_after=False"),
        (jc.Recurrence(jc.Chain(GRU)), "got Chain"),
        (jc.Chain(GRU), "as layer_0"),
        (jc.Chain(recurrence(2), jax.nn.relu), "as layer_1"),
        (jc.Chain(recurrence(2), recurrence(4, 5)), "hidden_size=4 in layer_1, got 5"),
        (jc.Chain(recurrence(2), recurrence(3)), "input_size=4 in layer_1, got 3"),
        (jc.Chain(recurrence(2), recurrence(4, use_bias=False)), "bias=True in layer_1"),
        (jc.Chain(jc.Bidirectional(GRU), recurrence(8)), "bidirectional=True in layer_1"),
        (jc.Chain(jc.Dropout(0.5), recurrence(2)), "one Dropout"),
        (jc.Chain(recurrence(2), jc.Dropout(0.5)), "one Dropout"),
        (jc.Chain(recurrence(2), jc.Dropout(0.5), jc.Dropout(0.5), recurrence(4)), "one Dropout"),
        (jc.Chain(recurrence(2), jc.Dropout(0.5), recurrence(4), recurrence(4)), "one Dropout"),
    ],
)
def test_what_torch_cannot_express_is_refused(torch, layer, message):
    with pytest.raises((ValueError, TypeError), match=message):
        to_torch(layer, {})


def test_bad_params_are_refused(torch):
    params = random_params(GRU)
    with pytest.raises(ValueError, match="scale"):
        to_torch(GRU, params | {"scale": XS})
    with pytest.raises(ValueError, match=r"bias_ih.* of shape \(12,\)"):
        to_torch(GRU, params | {"bias_ih": XS})
    with pytest.raises(TypeError, match="one dtype"):
        to_torch(GRU, params | {"bias_ih": np.ones(12, np.float16)})
    with pytest.raises(TypeError, match="traced"):
        jax.jit(lambda params: to_torch(GRU, params))(params)
