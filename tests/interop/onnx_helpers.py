"""Building, exporting and running ONNX models."""

import io
import warnings

import numpy as np
import pytest

onnx = pytest.importorskip("onnx")
ReferenceEvaluator = pytest.importorskip("onnx.reference").ReferenceEvaluator

T, BATCH, FEATURES, HIDDEN = 5, 4, 2, 3
GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
INTEGERS = {"zero": [0], "one": [1], "two": [2], "four": [4], "many": [99], "join": [0, 0, -1]}


def random(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(dtype)


def assert_all_close(got, expected, tolerance=1e-5):
    for ours, theirs in zip(got, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance, strict=True)


def runtime(model, feeds):
    onnxruntime = pytest.importorskip("onnxruntime")
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), providers=["CPUExecutionProvider"]
    )
    return session.run(None, feeds)


def exported(module, *args, dynamo=False, **options):
    torch = pytest.importorskip("torch")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if dynamo:
            pytest.importorskip("onnxscript")
            options |= {"dynamo": True, "verbose": False}
            return torch.onnx.export(module.eval(), args, **options).model_proto
        torch.onnx.export(module, args, file := io.BytesIO(), dynamo=False, **options)
    return onnx.load_from_string(file.getvalue())


def parsed(signature, body, **tensors):
    """A model from ONNX's text form. It may use `tensors`, and the names of `INTEGERS`."""
    header = '<ir_version: 10, opset_import: ["" : 22]>'
    model = onnx.parser.parse_model(f"{header} test {signature} {{ {body} }}")
    for name, value in (INTEGERS | tensors).items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    return model


def weights(kind, suffix, features, directions=1, hidden=HIDDEN):
    rows = GATES[kind] * hidden
    shapes = {"W": (rows, features), "R": (rows, hidden), "B": (2 * rows,)}
    return {
        f"{role}{suffix}": random(directions, *shape, seed=suffix) for role, shape in shapes.items()
    }
