"""One node of a larger model."""

import importlib.metadata

import jax
import numpy as np
import pytest

import jaxcells as jc
from jaxcells.interop.onnx import from_onnx
from jaxcells.testing.trial import quick_jit
from tests.interop.onnx_helpers import (
    ReferenceEvaluator,
    assert_all_close,
    onnx,
    parsed,
    random,
    runtime,
    weights,
)

TENSORS = weights("GRU", 0, 2) | weights("RNN", 1, 2) | {"start": random(1, 1, 3), "three": [3]}
SIGNATURE = "(float[T, N, 2] raw, bool flag, float[1, N, 3] h, int32[N] n) => (float[T, 1, N, 3] y)"
BRANCHES = """
    x = Relu(raw)
    top = Slice(W0, zero, four, one)
    y = If(flag) <
        then_branch = a () => (float[T, 1, N, 3] p) {
            rest = Slice(W0, four, many, one)
            W = Concat<axis = 1>(rest, top)
            [gated] p = GRU<hidden_size = 3>(x, W, R0, B0)
        },
        else_branch = b () => (float[T, 1, N, 3] q) {
            W = Neg(W1)
            [plain] q = RNN<hidden_size = 3>(x, W, R1, B1)
        }
    >
"""


@pytest.mark.parametrize(("flag", "names"), [(True, ["gated", 0]), (False, ["plain", 1, -1])])
def test_nodes_in_branches_match_the_reference_evaluator(flag, names):
    model, raw = parsed(SIGNATURE, BRANCHES, **TENSORS), random(5, 4, 2)
    (layer, params), *others = (from_onnx(model, node=name) for name in names)
    for other in others:
        jax.tree.map(np.testing.assert_array_equal, other[1], params)
    ys, _ = quick_jit(lambda p: layer(p, None, np.maximum(raw, 0).swapaxes(0, 1)))(params)
    (y,) = ReferenceEvaluator(model).run(None, {"raw": raw, "flag": np.array(flag)})
    assert_all_close([ys], [y[:, 0].swapaxes(0, 1)])


def test_refusals_list_the_nodes():
    model = parsed(SIGNATURE, BRANCHES, **TENSORS)
    for node, message in [(None, "in a subgraph"), ("x", "named 'x', got 0"), (2, "0 to 1, got 2")]:
        with pytest.raises(ValueError, match=message) as caught:
            from_onnx(model, node=node)
        assert "0: 'gated' (GRU in If), 1: 'plain' (RNN in If)." in str(caught.value)
    with pytest.raises(ValueError, match="named 'plain', got 2"):
        from_onnx(parsed(SIGNATURE, BRANCHES.replace("gated", "plain"), **TENSORS), node="plain")
    for node in (True, 0.0):
        with pytest.raises(TypeError, match="a name or an index"):
            from_onnx(model, node=node)


def loop(carried="s", weight="W1"):
    body = f"""
        y = Loop(two, flag, h) <body = step (int64 i, bool go, float[1, N, 3] {carried})
            => (bool on, float[1, N, 3] next) {{
            on = Identity(go)
            out, next = RNN<hidden_size = 3>(raw, {weight}, R1, B1, "", {carried})
        }}>
    """
    return parsed(SIGNATURE, body, **TENSORS)


def test_a_node_in_a_loop_leaves_its_carry_to_the_caller():
    layer, params = from_onnx(loop(), node=0)
    assert layer == jc.Recurrence(jc.RNNCell(2, 3))
    np.testing.assert_array_equal(params["weight_ih"], TENSORS["W1"][0])
    with pytest.raises(ValueError, match="W .* stored in the model"):
        from_onnx(loop(carried="W1"), node=0)


def inner(before, state='""', lengths='""', weight="W1", signature=SIGNATURE, feed="Relu"):
    node = f"y = RNN<hidden_size = 3>(x, {weight}, R1, B1, {lengths}, {state})"
    shape = "N = Shape<start = 1, end = 2>(x) shape = Concat<axis = 0>(one, N, three)"
    model = parsed(signature, f"x = {feed}(raw) {shape} {before} {node}", **TENSORS)
    model.opset_import.append(onnx.helper.make_opsetid("own", 1))
    return model


@pytest.mark.parametrize(
    "options",
    [
        {"before": "s = Tanh(h)", "state": "s"},
        {"before": "s = ConstantOfShape(shape)", "state": "s", "feed": "own.Unknown"},
        {"before": "l = Abs(n)", "lengths": "l"},
        {
            "before": "l = Constant<value = int32[2] {5, 5}>()",
            "lengths": "l",
            "signature": SIGNATURE.replace("T", "5").replace("N", "2"),
        },
    ],
    ids=["a computed state", "zeros of unknown size", "computed lengths", "full lengths"],
)
def test_what_is_computed_or_changes_nothing_adds_no_params(options):
    assert from_onnx(inner(**options), node=0)[0] == jc.Recurrence(jc.RNNCell(2, 3))


def test_a_state_spread_over_the_batch_becomes_params():
    layer, params = from_onnx(inner("s = Expand(start, shape)", "s"), node=0)
    assert layer.cell.train_state
    np.testing.assert_array_equal(params["hidden_state"], TENSORS["start"][0, 0])


BY_LENGTH = """
    T = Shape<end = 1>(x) size = Concat<axis = 0>(T, one, three)
    first = Expand(start, size) other = Neg(start) nine = Constant<value_ints = [9, 1, 3]>()
    second = Expand(other, nine) both = Concat<axis = 0>(first, second)
    at = Constant<value_ints = [4]>() s = Gather(both, at)
"""
REFUSED = {
    "W .* stored in the model": {"before": "W = Mul(W1, raw)", "weight": "W"},
    "known only when the model runs": {"before": "W = RandomNormalLike(W1)", "weight": "W"},
    "sequence_lens fixed": {"before": "l = Constant<value = int32[1] {5}>()", "lengths": "l"},
    "the shape of 'x'": {"before": "s = Expand(start, shape)", "state": "s", "feed": "own.Unknown"},
    "depends on the size of the input": {"before": BY_LENGTH, "state": "s"},
}


@pytest.mark.parametrize(("message", "options"), REFUSED.items(), ids=REFUSED)
def test_what_a_layer_cannot_hold_is_refused(message, options):
    with pytest.raises(ValueError, match=message):
        from_onnx(inner(**options), node=0)


def test_a_weight_whose_name_is_used_twice_is_refused():
    body = BRANCHES.replace("W = Neg(W1)", "W = Neg(W1) R1 = Neg(W)")
    with pytest.raises(ValueError, match="one tensor named 'R1'"):
        from_onnx(parsed(SIGNATURE, body, **TENSORS), node="plain")


def silero(name):
    """A model of the package, which is not imported."""
    try:
        files = importlib.metadata.files("silero-vad")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("needs silero-vad")
    (file,) = (file for file in files if file.name == name)
    return file.locate()


def test_the_lstm_of_silero_vad_matches_onnxruntime():
    model = onnx.load(path := silero("silero_vad_16k_sequence.onnx"))
    with pytest.raises(ValueError, match=r"(?s)the Pad node.* 0: '/recurrent/LSTM' \(LSTM\)"):
        from_onnx(path)
    layer, params = from_onnx(path, node="/recurrent/LSTM")
    assert layer == jc.Recurrence(jc.LSTMCell(128, 128))

    (node,) = (node for node in model.graph.node if node.op_type == "LSTM")
    for name in (node.input[0], node.output[0]):
        model.graph.output.append(onnx.helper.make_empty_tensor_value_info(name))
    # A rising tone, in 40 frames of 576 samples.
    sound = 0.3 * np.sin(np.linspace(10, 70, 40 * 576) ** 2).astype("f4").reshape(40, 576)
    h, c = (0.3 * random(1, 1, 128, seed=seed) for seed in (0, 1))
    _, last_h, last_c, x, y = runtime(model, {"input": sound, "h": h, "c": c})
    ys, state = quick_jit(lambda p: layer(p, jc.LSTMState(h[0], c[0]), x.swapaxes(0, 1)))(params)
    assert_all_close([ys[0], *state], [y[:, 0, 0], last_h[0], last_c[0]])


def test_silero_vads_streaming_model_has_no_recurrent_node():
    with pytest.raises(ValueError, match=r"got 0.* Gemm, If.* gate by gate"):
        from_onnx(silero("silero_vad.onnx"), node=0)
