"""Stacked nodes: graphs built by hand, and what both of PyTorch's exporters write."""

import jax
import numpy as np
import pytest

import jaxcells as jc
from jaxcells.interop.onnx import from_onnx
from jaxcells.interop.onnx.layers import ONNXBidirectional
from jaxcells.interop.torch import from_torch
from jaxcells.testing.trial import quick_jit
from tests.interop.onnx_helpers import (
    BATCH,
    FEATURES,
    HIDDEN,
    ReferenceEvaluator,
    T,
    assert_all_close,
    exported,
    onnx,
    parsed,
    random,
    runtime,
    weights,
)

SIGNATURE = (
    "(float[T, N, 2] x, float[4, N, 3] h, int32[N] n) => (float[T, N, 6] y, float[4, N, 3] e)"
)
LINES = {
    "h0": "h0 = Slice(h, zero, two)",
    "h1": "h1 = Slice(h, two, four)",
    "y0": 'y0, e0 = GRU<hidden_size = 3, direction = "bidirectional">(x, W0, R0, B0, n, h0)',
    "t0": "t0 = Transpose<perm = [0, 2, 1, 3]>(y0)",
    "x1": "x1 = Reshape(t0, join)",
    "y1": 'y1, e1 = GRU<hidden_size = 3, direction = "bidirectional">(x1, W1, R1, B1, n, h1)',
    "y": "t1 = Transpose<perm = [0, 2, 1, 3]>(y1) y = Reshape(t1, join)",
    "e": "e = Concat<axis = 0>(e0, e1)",
}


def stack(signature=SIGNATURE, **changes):
    """Two bidirectional GRUs, with some lines changed."""
    tensors = weights("GRU", 0, FEATURES, 2) | weights("GRU", 1, 2 * HIDDEN, 2)
    tensors |= {"yes": True, "rate": np.float32(0.5), "baked": [5, -1, 6]}
    return parsed(signature, "\n".join((LINES | changes).values()), **tensors)


def results(model, xs, states=(), **keywords):
    """The outputs, then each kind of last state as `(layers * directions, batch, H)`."""
    layer, params = from_onnx(model)
    state = None
    if states:
        rows = (
            jc.LSTMState(*row) if len(row) == 2 else row[0] for row in zip(*states, strict=True)
        )
        state = {
            name: {"forward": next(rows), "backward": next(rows)}
            if "forward" in own
            else next(rows)
            for name, own in params.items()
        }
    ys, state = quick_jit(lambda params: layer(params, state, xs, **keywords))(params)
    each = [
        jax.tree.leaves(one)
        for own in state.values()
        for one in ([own["forward"], own["backward"]] if isinstance(own, dict) else [own])
    ]
    return [np.asarray(ys), *map(np.stack, zip(*each, strict=True))]


def test_a_stack_with_states_and_lengths_matches_onnxruntime():
    feeds = {"x": random(6, 2, FEATURES), "h": random(4, 2, HIDDEN), "n": np.int32([6, 3])}
    expected = runtime(stack(), feeds)
    ys, last = results(stack(), feeds["x"].swapaxes(0, 1), [feeds["h"]], lengths=feeds["n"])
    assert_all_close([ys.swapaxes(0, 1), last], expected)


def test_unlike_nodes_match_the_reference_evaluator():
    model = parsed(
        "(float[N, T, 2] x) => (float[T, 1, N, 4] y, float[N, 1, 3] h, float[N, 1, 3] c)",
        """
        y0, h, c = LSTM<hidden_size = 3, layout = 1>(x, W0, R0, B0)
        s = Squeeze(y0, two)
        x1 = Transpose<perm = [1, 0, 2]>(s)
        y = RNN<hidden_size = 4, direction = "reverse">(x1, W1, R1, B1)
        """,
        **weights("LSTM", 0, FEATURES) | weights("RNN", 1, HIDDEN, hidden=4),
    )
    (layer, params), xs = from_onnx(model), random(BATCH, T, FEATURES)
    ys, state = quick_jit(lambda params: layer(params, None, xs))(params)
    y, h, c = ReferenceEvaluator(model).run(None, {"x": xs})
    assert_all_close([ys, *state["layer_0"]], [y[:, 0].swapaxes(0, 1), h[:, 0], c[:, 0]])


ACCEPTED = {
    "Split": {"h0": "h0, h1 = Split<num_outputs = 2>(h)", "h1": ""},
    "Dropout": {"x1": "r = Reshape(t0, join) x1 = Dropout(r, rate)"},
    "one state for both": {"signature": SIGNATURE.replace("4, N, 3] h", "2, N, 3] h")}
    | {"h0": "h0 = Identity(h)", "h1": "h1 = Identity(h)"},
    "a length that the output declares": {
        "signature": SIGNATURE.replace("[T, N, 6]", "[5, N, 6]"),
        "x1": "x1 = Reshape(t0, baked)",
    },
    "weights cut by the number of units": {
        "y0": "u = Shape<start = 2>(h) rows = Mul(u, four) W = Slice(W0, zero, rows, one) "
        + LINES["y0"].replace("W0", "W")
    },
    "one last state": {"e": "e = Identity(e0)"},
    "the shape of a part": {
        "x1": "s = Shape<start = 1, end = 2>(h0) l = Shape<end = 1>(x) "
        "m = Constant<value_ints = [6]>() z = Concat<axis = 0>(l, zero, m) x1 = Reshape(t0, z)"
    },
}


@pytest.mark.parametrize("changes", ACCEPTED.values(), ids=ACCEPTED)
def test_other_spellings_give_the_same_layer(changes):
    cells = (jc.GRUCell(size, HIDDEN, reset_after=False) for size in (FEATURES, 2 * HIDDEN))
    layer, params = from_onnx(stack(**changes))
    assert layer == jc.Chain(*map(ONNXBidirectional, cells))
    jax.tree.map(np.testing.assert_array_equal, params, from_onnx(stack())[1])


def between(line):
    return {"x1": f"r = Reshape(t0, join) {line}"}


NOT_Y = "X of node 1 .* to be Y of node 0"
SQUARE = SIGNATURE.replace("T", "3").replace("N", "3")
REFUSED = {
    "an activation": (between("x1 = Relu(r)"), "the Relu node"),
    "a residual": (between("x1 = Add(r, r)"), "the Add node"),
    "dropout in training": (between("x1 = Dropout(r, rate, yes)"), "the Dropout node"),
    "the first 99 steps": (between("x1 = Slice(r, zero, many)"), "the Slice node"),
    "the input's first 99": (
        {"y0": "z = Slice(x, zero, many) " + LINES["y0"].replace("(x,", "(z,")},
        "the Slice node",
    ),
    "a skip connection": (between("x1 = Concat<axis = 2>(r, x)"), NOT_Y),
    "time and batch swapped": (
        between("x1 = Transpose<perm = [1, 0, 2]>(r)") | {"signature": SQUARE},
        NOT_Y,
    ),
    "directions interleaved": ({"t0": "t0 = Transpose<perm = [0, 2, 3, 1]>(y0)"}, NOT_Y),
    "no transpose": ({"x1": "x1 = Reshape(y0, baked)"}, NOT_Y),
    "right at one size": ({"x1": "x1 = Reshape(t0, baked)"}, "could not evaluate the Reshape"),
    "no transpose at a declared length": (
        {"signature": SIGNATURE.replace("[T, N, 6]", "[5, N, 6]"), "x1": "x1 = Reshape(y0, baked)"},
        NOT_Y,
    ),
    "weights cut by the batch size": (
        {
            "y0": "u = Shape<start = 1, end = 2>(h) rows = Mul(u, four) "
            "W = Slice(W0, zero, rows, one) " + LINES["y0"].replace("W0", "W")
        },
        "the Slice node that gives 'W'",
    ),
    "side by side": ({"x1": "x1 = Identity(x)"}, NOT_Y),
    "states swapped": (
        {"h0": "h0 = Slice(h, two, four)", "h1": "h1 = Slice(h, zero, two)"},
        "take all of 'h'",
    ),
    "a part twice": ({"h1": "h1 = Identity(h0)"}, "take all of 'h'"),
    "a state handed on": (
        {"h1": "", "t0": LINES["t0"] + " h1 = Identity(e0)"},
        "initial_h .* input",
    ),
    "lengths for one": ({"y1": LINES["y1"].replace(" n,", ' "",')}, "same sequence_lens"),
    "last states swapped": ({"e": "e = Concat<axis = 0>(e1, e0)"}, "the output 'e'"),
    "an inner output": ({"y": "y = Identity(x1)"}, "the output 'y'"),
}


@pytest.mark.parametrize(("changes", "message"), REFUSED.values(), ids=REFUSED)
def test_anything_else_is_refused_with_a_list_of_the_nodes(changes, message):
    with pytest.raises(ValueError, match=message) as caught:
        from_onnx(stack(**changes))
    assert "0: '' (GRU), 1: '' (GRU). Pass an index or a name as node=" in str(caught.value)


def test_local_functions_are_opened():
    model = stack(x1="x1 = own.Joined(t0, join)")
    header = '<domain: "own", opset_import: ["" : 22]>'
    model.functions.append(
        onnx.parser.parse_function(header + "Joined (a, s) => (b) { b = Reshape(a, s) }")
    )
    model.opset_import.append(onnx.helper.make_opsetid("own", 1))
    assert from_onnx(model)[0] == from_onnx(stack())[0]


def check_export(kind, dynamo, given, free, **options):
    """The export gives `from_torch`'s layer, and the numbers of PyTorch and of ONNX Runtime."""
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    module = getattr(torch.nn, kind)(FEATURES, HIDDEN, **{"num_layers": 2} | options).eval()
    first, rows = int(module.batch_first), module.num_layers * (1 + module.bidirectional)
    names = ["x", *["h", "c"][: given * (1 + (kind == "LSTM"))]]

    def inputs(batch):
        arrays = [random(T, batch, FEATURES).swapaxes(0, first).copy()]
        arrays += [random(rows, batch, HIDDEN, seed=i) for i, _ in enumerate(names[1:])]
        x, *states = map(torch.tensor, arrays)
        return arrays, (x, tuple(states)) if len(states) == 2 else (x, *states)

    export = {"input_names": names}
    if free and dynamo:
        # It declares time free, and yet may write the example's length into a Reshape.
        auto = torch.export.Dim.AUTO
        states = ({1: auto},) * len(names[1:])
        export["dynamic_shapes"] = ({0: auto, 1: auto}, *([states] if len(states) == 2 else states))
    elif free:
        export["dynamic_axes"] = {name: [0, 1] if name == "x" else [1] for name in names}
    model = exported(module, *inputs(BATCH)[1], dynamo=dynamo, **export)

    (x, *states), args = inputs(BATCH + 2 * free)
    ys, *last = results(model, x.swapaxes(0, 1 - first), states)
    got = [ys.swapaxes(0, 1 - first), *last]
    assert_all_close(got, [part.detach().numpy() for part in jax.tree.leaves(module(*args))])
    assert_all_close(got, runtime(model, dict(zip(names, [x, *states], strict=True))))
    module.dropout = 0
    assert from_onnx(model)[0] == from_torch(module)[0]


BOTH = {"bidirectional": True}


@pytest.mark.parametrize(
    ("kind", "given", "free", "options"),
    [
        ("LSTM", True, True, BOTH | {"batch_first": True}),
        ("GRU", False, True, {"num_layers": 3, "dropout": 0.5}),
        ("RNN", True, False, BOTH | {"bias": False, "nonlinearity": "relu"}),
    ],
)
def test_stacks_exported_by_torchscript(kind, given, free, options):
    check_export(kind, False, given, free, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "given", "free", "options"),
    [
        ("LSTM", True, False, BOTH | {"dropout": 0.5, "batch_first": True}),
        ("GRU", False, True, {"bias": False}),
    ],
)
def test_stacks_exported_by_dynamo(kind, given, free, options):
    check_export(kind, True, given, free, **options)


def test_the_learnt_state_of_a_stack_becomes_params():
    torch = pytest.importorskip("torch")

    class Learnt(torch.nn.GRU):
        def forward(self, x):
            return super().forward(x, self.start.expand(-1, x.shape[1], -1))

    torch.manual_seed(0)
    module, x = Learnt(FEATURES, HIDDEN, num_layers=2), random(T, BATCH, FEATURES)
    module.start = torch.nn.Parameter(torch.randn(2, 1, HIDDEN))
    model = exported(module, torch.tensor(x), input_names=["x"], dynamic_axes={"x": [0, 1]})
    ys, last = results(model, x.swapaxes(0, 1))
    assert_all_close(
        [ys.swapaxes(0, 1), last], [y.detach().numpy() for y in module(torch.tensor(x))]
    )
    second = from_onnx(model, node=1)[1]["hidden_state"]
    np.testing.assert_array_equal(second, module.start[1, 0].detach())
