import importlib
import pickle
import sys

import jax
import numpy as np
import pytest

import jaxcells as jc
from jaxcells.interop.onnx import from_onnx
from tests.interop.onnx_helpers import (
    BATCH,
    FEATURES,
    GATES,
    HIDDEN,
    ReferenceEvaluator,
    T,
    assert_all_close,
    exported,
    onnx,
    random,
    runtime,
)

op = onnx.helper.make_node

ROLES = ("X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P")


def build(
    kind, *, feeds=(), before=(), after=(), outputs=None, rename=(), dtype=np.float32, **given
):
    """A model with random weights, and its inputs. `given` holds tensors and attributes."""
    d, rows = 1 + (given.get("direction") == "bidirectional"), GATES[kind] * HIDDEN
    x = (BATCH, T, FEATURES) if given.get("layout") else (T, BATCH, FEATURES)
    shapes = {"X": x, "W": (d, rows, FEATURES), "R": (d, rows, HIDDEN), "B": (d, 2 * rows)}
    tensors = {role: random(*shape, dtype=dtype) for role, shape in shapes.items()}
    tensors |= {role: given.pop(role) for role in ROLES if role in given}
    tensors = {role: value for role, value in tensors.items() if value is not None}
    fed = {role: tensors.pop(role) for role in ("X", *feeds)}
    roles = ROLES if kind == "LSTM" else ROLES[:6]
    names = [dict(rename).get(role, role if role in tensors | fed else "") for role in roles]
    results = ["Y", "Y_h", "Y_c"][: 2 + (kind == "LSTM")]
    element = onnx.helper.np_dtype_to_tensor_dtype
    info = onnx.helper.make_tensor_value_info
    graph = onnx.helper.make_graph(
        [*before, op(kind, names, results, **{"hidden_size": HIDDEN} | given), *after],
        "test",
        [info(name, element(value.dtype), value.shape) for name, value in fed.items()],
        [info(name, element(np.dtype(dtype)), None) for name in outputs or results],
        [onnx.numpy_helper.from_array(value, name) for name, value in tensors.items()],
    )
    opsets = [onnx.helper.make_opsetid("", 22)]
    return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10), fed


def constant(name, value):
    return op("Constant", [], [name], value=onnx.numpy_helper.from_array(np.asarray(value)))


def run(model, feeds, layout=0):
    """Y, Y_h and Y_c of the converted model, from and to ONNX's layout."""
    layer, params = from_onnx(model)
    both = isinstance(layer, jc.Bidirectional)

    def batch_first(array):
        return array if layout else array.swapaxes(0, 1)

    state = None
    if parts := [batch_first(feeds[role]) for role in ROLES[5:7] if role in feeds]:
        pack = jc.LSTMState if len(parts) == 2 else lambda h: h
        each = [pack(*(part[:, d] for part in parts)) for d in range(1 + both)]
        state = {"forward": each[0], "backward": each[1]} if both else each[0]
    ys, state = layer(params, state, batch_first(feeds["X"]), lengths=feeds.get("sequence_lens"))
    ys = np.asarray(ys).reshape(*ys.shape[:2], 1 + both, -1)
    each = [state["forward"], state["backward"]] if both else [state]
    last = [batch_first(np.stack(p, 1)) for p in zip(*map(jax.tree.leaves, each), strict=True)]
    return [ys if layout else ys.transpose(1, 2, 0, 3), *last]


def conformance_cases():
    # The public loader builds the cases of every operator, which takes many seconds.
    for kind in GATES:
        importlib.import_module(f"onnx.backend.test.case.node.{kind.lower()}")
    cases = importlib.import_module("onnx.backend.test.case.node")._NodeTestCases
    return [case for case in cases if case.model.graph.node[0].op_type in GATES]


CASES = conformance_cases()


def test_the_conformance_cases_were_found():
    assert len(CASES) >= 18
    assert {case.model.graph.node[0].op_type for case in CASES} == GATES.keys()


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_conformance(case):
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    (node,), (inputs, outputs) = model.graph.node, case.data_sets[0]
    given = {info.name: value for info, value in zip(model.graph.input, inputs, strict=True)}
    feeds = {role: given[name] for role, name in zip(ROLES, node.input, strict=False) if name}
    for role in feeds.keys() & {"W", "R", "B", "P"}:
        name = node.input[ROLES.index(role)]
        model.graph.initializer.append(onnx.numpy_helper.from_array(given[name], name))
    layout = next((a.i for a in node.attribute if a.name == "layout"), 0)
    results = dict(zip(node.output, run(model, feeds, layout), strict=False))
    for info, expected in zip(model.graph.output, outputs, strict=True):
        got = results[info.name]
        np.testing.assert_allclose(got, expected, rtol=case.rtol, atol=case.atol, strict=True)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("RNN", {"direction": "reverse"}),
        ("GRU", {"direction": "bidirectional"}),
        ("GRU", {"linear_before_reset": 1, "layout": 1}),
        ("GRU", {"B": None}),
        ("LSTM", {}),
        ("LSTM", {"direction": "bidirectional", "layout": 1, "P": random(2, 9, dtype=float)}),
    ],
)
@pytest.mark.usefixtures("x64")
def test_random_weights_and_states_match_the_reference_evaluator(kind, options):
    d, layout = 1 + (options.get("direction") == "bidirectional"), options.get("layout", 0)
    shape = (BATCH, d, HIDDEN) if layout else (d, BATCH, HIDDEN)
    roles = ROLES[5 : 6 + (kind == "LSTM")]
    states = {role: random(*shape, dtype=float, seed=i) for i, role in enumerate(roles)}
    model, feeds = build(kind, feeds=roles, dtype=float, **states, **options)
    assert_all_close(run(model, feeds, layout), ReferenceEvaluator(model).run(None, feeds), 1e-12)


# The reference evaluator ignores sequence_lens, and lacks these activations.
@pytest.mark.parametrize(
    ("kind", "direction", "states"),
    [("RNN", "bidirectional", ()), ("GRU", "reverse", ()), ("LSTM", "bidirectional", ROLES[5:7])],
)
def test_lengths_match_onnxruntime_down_to_zero(kind, direction, states):
    state = np.tile(random(1 + (direction == "bidirectional"), 1, HIDDEN), (1, BATCH, 1))
    options = {"direction": direction, "sequence_lens": np.array([5, 1, 0, 2], np.int32)}
    options |= dict.fromkeys(states or ["initial_h"], state)  # a constant, unless it is fed
    model, feeds = build(kind, feeds=["sequence_lens", *states], **options)
    assert_all_close(run(model, feeds), runtime(model, feeds))


@pytest.mark.parametrize("names", [["Relu", "Sigmoid"], ["Softsign", "Softplus"]])
def test_activations_of_each_direction_match_onnxruntime(names):
    model, feeds = build("RNN", direction="bidirectional", activations=names)
    assert_all_close(run(model, feeds), runtime(model, feeds))


@pytest.mark.parametrize(
    ("kind", "names", "options"),
    [
        ("LSTM", "HardSigmoid Relu Relu Sigmoid Softsign Softsign", {"P": random(2, 9)}),
        (
            "GRU",
            "HardSigmoid Softplus HardSigmoid Tanh",
            {"activation_alpha": [0.3, 0.1], "activation_beta": [0.4, 0.6]},
        ),
    ],
)
def test_activations_of_gated_cells_match_onnxruntime(kind, names, options):
    model, feeds = build(kind, direction="bidirectional", activations=names.split(), **options)
    layer, _ = from_onnx(model)
    assert pickle.loads(pickle.dumps(layer)) == layer == from_onnx(model)[0]
    assert_all_close(run(model, feeds), runtime(model, feeds))


@pytest.mark.parametrize(("role", "layout"), [("initial_h", 0), ("initial_c", 1)])
def test_a_constant_initial_state_becomes_params(role, layout):
    state = np.tile(random(2, 1, HIDDEN), (1, BATCH, 1)).swapaxes(0, layout)
    model, feeds = build("LSTM", direction="bidirectional", layout=layout, **{role: state})
    assert from_onnx(model)[0].cell.train_state
    assert_all_close(run(model, feeds, layout), ReferenceEvaluator(model).run(None, feeds))


def test_constants_that_change_nothing_are_accepted():
    zeros, full = np.zeros((1, BATCH, HIDDEN), np.float32), np.full(BATCH, T, np.int32)
    model, _ = build("GRU", initial_h=zeros, sequence_lens=full, activations=["sigmoid", "tanh"])
    assert from_onnx(model)[0] == jc.Recurrence(jc.GRUCell(FEATURES, HIDDEN, reset_after=False))


def test_weights_computed_from_constants_are_folded():
    model, feeds = build("RNN", before=[op("Neg", ["W"], ["V"])], rename={"W": "V"})
    assert_all_close(run(model, feeds), ReferenceEvaluator(model).run(None, feeds))


def test_lengths_may_be_cast():
    cast = op("Cast", ["sequence_lens"], ["short"], to=onnx.TensorProto.INT32)
    options = {"feeds": ["sequence_lens"], "before": [cast], "rename": {"sequence_lens": "short"}}
    model, _ = build("RNN", sequence_lens=np.arange(BATCH), **options)
    assert from_onnx(model)[0] == jc.Recurrence(jc.RNNCell(FEATURES, HIDDEN))


@pytest.mark.parametrize("dtype", [np.float16, jax.numpy.bfloat16])
def test_the_dtype_is_kept(dtype):
    _, params = from_onnx(build("LSTM", dtype=dtype)[0])
    assert {leaf.dtype for leaf in params.values()} == {np.dtype(dtype)}


def test_a_path_is_loaded_with_its_external_data(tmp_path):
    model, path = build("GRU")[0], tmp_path / "gru.onnx"
    layer, params = from_onnx(model)
    onnx.save(model, path, save_as_external_data=True, size_threshold=0)
    for given in (path, str(path)):
        assert from_onnx(given)[0] == layer
        jax.tree.map(np.testing.assert_array_equal, from_onnx(given)[1], params)
    with pytest.raises(ValueError, match="'W' as a reference to another file"):
        from_onnx(onnx.load(path, load_external_data=False))


FREE = {"input_names": ["x"], "dynamic_axes": {"x": {0: "a", 1: "b"}}}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "options", "export"),
    [
        ("LSTM", {"batch_first": True, "bidirectional": True}, FREE),
        ("LSTM", {"batch_first": True, "bidirectional": True}, {"dynamo": True}),
        ("GRU", {}, {"do_constant_folding": False}),
        ("GRU", {"batch_first": True}, {"opset_version": 11}),
        ("RNN", {"nonlinearity": "relu", "bias": False}, FREE),
    ],
)
def test_models_exported_by_torch(kind, options, export):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    module = getattr(torch.nn, kind)(FEATURES, HIDDEN, **options)
    x = random(BATCH, T, FEATURES).swapaxes(0, 1 - module.batch_first).copy()
    model = exported(module, torch.tensor(x), **export)
    assert not from_onnx(model)[0].cell.train_state
    ys, *last = run(model, {"X": x.swapaxes(0, int(module.batch_first))})
    ys = ys.swapaxes(1, 2).reshape(T, BATCH, -1).swapaxes(0, int(module.batch_first))
    expected = [part.detach().numpy() for part in jax.tree.leaves(module(torch.tensor(x)))]
    assert_all_close([ys, *last], expected)


def test_a_learnt_state_exported_by_torch_becomes_params():
    torch = pytest.importorskip("torch")

    class Learnt(torch.nn.GRU):
        def forward(self, x):
            return super().forward(x, self.start.expand(-1, x.shape[1], -1))

    torch.manual_seed(0)
    module, x = Learnt(FEATURES, HIDDEN), random(T, BATCH, FEATURES)
    module.start = torch.nn.Parameter(torch.randn(1, 1, HIDDEN))
    ys, last = run(exported(module, torch.tensor(x), **FREE), {"X": x})
    assert_all_close([ys[:, 0], last], [y.detach().numpy() for y in module(torch.tensor(x))])


def ahead(*nodes, role="X"):
    return {"before": nodes, "rename": {role: "new"}}


def behind(*nodes):
    return {"after": nodes, "outputs": ["new"]}


SAME = np.ones((1, BATCH, HIDDEN), np.float32)
SWAPPED = constant("shape", [BATCH, T, -1])
REFUSED = [
    ("LSTM", {"clip": 1.0}, "clip=1.0"),
    ("LSTM", {"input_forget": 1}, "input_forget=1"),
    ("LSTM", {"linear_before_reset": 1}, "no linear_before_reset"),
    ("LSTM", {"activations": ["Sigmoid", "Tanh", "Relu"]}, "second and third"),
    ("GRU", {"activations": ["Sigmoid", "Elu"]}, "Elu"),
    ("GRU", {"activations": ["HardSigmoid", "Tanh"], "activation_beta": [0.5, 0.0]}, "one beta"),
    ("RNN", {"activations": ["LeakyRelu"]}, "LeakyRelu"),
    ("RNN", {"activations": ["Relu"], "direction": "bidirectional"}, "for each direction"),
    ("RNN", {"direction": "sideways"}, "sideways"),
    ("RNN", {"layout": 2}, "layout=2"),
    ("RNN", {"R": None}, "inputs X, W, R"),
    ("RNN", {"feeds": ["W"]}, "W .* stored in the model"),
    ("RNN", {"rename": {"B": "missing"}}, "'missing'"),
    ("RNN", {"hidden_size": 4}, r"W of shape \(1, 4, 2\)"),
    ("GRU", {"B": random(1, 9)}, r"B of shape \(1, 18\)"),
    ("GRU", {"R": random(9, 3)}, "R to have 3 axes"),
    ("GRU", {"X": random(T, BATCH, 7)}, "2 features"),
    ("GRU", {"dtype": float}, "needs x64"),
    ("GRU", {"B": random(1, 18, dtype=np.float16)}, "B float16"),
    ("GRU", {"sequence_lens": np.array([5, 5, 4, 5], np.int32)}, "sequence_lens fixed"),
    ("GRU", {"initial_h": random(1, BATCH, HIDDEN)}, "initial_h that differs"),
    ("GRU", {"initial_h": random(2, BATCH, HIDDEN)}, "initial_h for 1 direction"),
    ("LSTM", {"initial_h": SAME, "initial_c": SAME, "feeds": ["initial_c"]}, "initial_c as an"),
    ("RNN", ahead(op("Identity", ["X"], ["new"]), role="initial_h"), "initial_h made from X"),
    ("RNN", ahead(op("RandomNormal", [], ["new"], shape=SAME.shape), role="initial_h"), "Random"),
    ("RNN", ahead(op("Relu", ["X"], ["new"])), "the Relu node"),
    ("RNN", ahead(op("Cast", ["X"], ["new"], to=onnx.TensorProto.INT32)), "the Cast node"),
    ("RNN", ahead(op("Identity", ["X"], ["new"], domain="custom")), "the Identity node"),
    ("RNN", ahead(op("Transpose", ["X"], ["new"], perm=[0, 2, 1])), "X .* input of the model"),
    ("RNN", ahead(SWAPPED, op("Reshape", ["X", "shape"], ["new"])), "X .* input of the model"),
    ("RNN", behind(op("Softmax", ["Y"], ["new"])), "the Softmax node"),
    ("RNN", behind(constant("i", -1), op("Gather", ["Y", "i"], ["new"])), "the Gather node"),
    ("RNN", behind(SWAPPED, op("Reshape", ["Y", "shape"], ["new"])), "the output 'new'"),
    ("RNN", behind(op("Identity", ["X"], ["new"])), "the output 'new'"),
]


@pytest.mark.parametrize(("kind", "options", "message"), REFUSED, ids=[r[2] for r in REFUSED])
def test_what_is_not_exact_is_refused_by_name(kind, options, message):
    model, _ = build(kind, **options)
    with pytest.raises(ValueError, match=message):
        from_onnx(model)


def test_what_is_not_a_recurrent_model_is_refused(tmp_path):
    with pytest.raises(TypeError, match="ModelProto or a path, got GraphProto"):
        from_onnx(build("RNN")[0].graph)
    with pytest.raises(ValueError, match="node, got 0"):
        from_onnx(onnx.ModelProto())
    (path := tmp_path / "text.onnx").write_text("no model")
    with pytest.raises(ValueError, match="expected an ONNX model in"):
        from_onnx(path)


def test_a_missing_package_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(ModuleNotFoundError, match=r"jaxcells\[onnx\]"):
        from_onnx("model.onnx")
