"""`from_keras`, against Keras's own layers on random weights."""

import importlib.util
import os
import pickle
import subprocess
import sys
import tempfile
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxcells as jc
from jaxcells.interop.keras import from_keras
from jaxcells.interop.keras.functions import ACTIVATIONS
from jaxcells.testing.trial import quick_jit

if importlib.util.find_spec("keras") is None:
    pytest.skip("needs keras", allow_module_level=True)

SETTINGS = dict(jax.config.values)
# Keras reads its settings from a home folder, and writes them there.
with (
    tempfile.TemporaryDirectory() as home,
    mock.patch.dict(os.environ, KERAS_BACKEND="jax", KERAS_HOME=home),
):
    import keras
CHANGED = {name for name, value in SETTINGS.items() if jax.config.values[name] != value}

L = keras.layers
VECTORS, IMAGES = (2, 4, 3), (2, 3, 5, 4, 2)


def normal(shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def make(kind, *args, **options):
    """A layer that is quick to build."""
    names = ["kernel", "bias"] + ["recurrent"] * (kind != "Dense")
    fixed = {"unit_forget_bias": False} if "LSTM" in kind else {}
    initializers = {f"{name}_initializer": "zeros" for name in names}
    return getattr(L, kind)(*args, **initializers, **fixed, **options)


def built(layer, shape=VECTORS):
    if not layer.built:
        layer.build(shape)
    for seed, weight in enumerate(layer.trainable_weights):
        weight.assign(normal(weight.shape, seed) / 2)
    return layer


def by_keras(layer, xs, weights=None, **options):
    with jax.numpy_rank_promotion("allow"):
        if weights is None:
            return layer(xs, **options)
        others = [variable.value for variable in layer.non_trainable_variables]
        return layer.stateless_call(weights, others, xs)[0]


def assert_same(layer, shape=VECTORS, atol=2e-6):
    ours, params = from_keras(built(layer, shape))
    assert pickle.loads(pickle.dumps(ours)) == ours == from_keras(layer)[0]
    got, expected = quick_jit(lambda xs: (ours(params, None, xs)[0], by_keras(layer, xs)))(
        normal(shape)
    )
    jax.tree.map(
        lambda a, b: assert_allclose(a, b.astype(a.dtype), atol=atol, strict=True), got, expected
    )
    return ours, params


def sequences(kind, *args, **options):
    return make(kind, *args, return_sequences=True, **options)


def test_importing_keras_changed_no_setting():
    assert not CHANGED


@pytest.mark.slow
def test_a_converted_layer_loads_without_keras():
    layer, _ = from_keras(built(sequences("GRU", 2, activation="gelu", go_backwards=True)))
    code = "import pickle, sys; pickle.load(sys.stdin.buffer); assert 'keras' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], input=pickle.dumps(layer), check=True)


OTHERS = {"activation": "softsign", "recurrent_activation": "hard_sigmoid"}
LAYERS = {
    "rnn": lambda: sequences("SimpleRNN", 2, activation=None, unroll=True),
    "gru": lambda: sequences("GRU", 2, **OTHERS),
    "gru before": lambda: make("GRU", 2, reset_after=False, recurrent_activation="softmax"),
    "lstm": lambda: sequences("LSTM", 2, use_bias=False, **OTHERS),
    "backwards": lambda: sequences("LSTM", 2, go_backwards=True, dropout=0.5),
    "backwards, last": lambda: make("GRU", 2, go_backwards=True),
    "of a cell": lambda: L.RNN(make("LSTMCell", 2)),
    "both ways": lambda: L.Bidirectional(sequences("LSTM", 2)),
    "both ways, last": lambda: L.Bidirectional(make("GRU", 2), "ave"),
    "sum": lambda: L.Bidirectional(sequences("SimpleRNN", 2), "sum"),
    "mul": lambda: L.Bidirectional(sequences("SimpleRNN", 2), "mul"),
    "unmerged": lambda: L.Bidirectional(
        sequences("SimpleRNN", 2), None, backward_layer=sequences("GRU", 3, go_backwards=True)
    ),
    "model": lambda: keras.Sequential(
        [
            keras.Input((None, 3)),
            make("Dense", 4, activation="leaky_relu", use_bias=False),
            keras.Sequential([sequences("SimpleRNN", 3), L.Dropout(0.5)]),
            make("GRU", 2),
            make("Dense", 3, lora_rank=1),
        ]
    ),
}


@pytest.mark.parametrize("name", LAYERS)
def test_the_outputs_are_keras_s(name):
    assert_same(LAYERS[name]())


@pytest.mark.slow
def test_padding_follows_the_steps_of_a_backward_layer():
    backwards = sequences("SimpleRNN", 2, go_backwards=True)
    both = L.Bidirectional(sequences("SimpleRNN", 2))
    model = built(keras.Sequential([keras.Input((None, 3)), backwards, both]))
    layer, params = from_keras(model)
    keep, xs = np.array([[1, 1, 1, 0], [0, 1, 0, 1]], bool), normal(VECTORS)
    mask, padded = keep | np.array([[True], [False]]), np.where(keep[..., None], xs, np.nan)
    ys = np.asarray(layer(params, None, padded, lengths=np.array([3, 4]), mask=mask)[0])
    for x, y, kept in zip(xs, ys, keep, strict=True):
        assert_allclose(y[kept], by_keras(model, x[None, kept])[0], atol=2e-6)
    assert not ys[~keep].any()
    with pytest.raises(ValueError, match="resets for a layer with go_backwards"):
        layer(params, None, xs, resets=keep)


@pytest.mark.parametrize(
    ("kernel", "shape", "options"),
    [
        (4, (2, 3, 6, 2), {"padding": "same", "strides": 3, "go_backwards": True, **OTHERS}),
        ((1, 2, 3), (1, 2, 2, 3, 4, 1), {"padding": "valid", "use_bias": False}),
    ],
    ids=["1D", "3D"],
)
def test_convolutions(kernel, shape, options):
    assert_same(sequences(f"ConvLSTM{len(shape) - 3}D", 2, kernel, **options), shape)


@pytest.mark.slow
def test_the_gradients_of_a_convolutional_layer_are_keras_s():
    layer = sequences("ConvLSTM2D", 2, (2, 3), padding="same", strides=(2, 1))
    ours, params = assert_same(layer, IMAGES)

    def gradient(function, *args):
        return quick_jit(jax.grad(lambda *args: jnp.sin(function(*args)).sum(), (0, 1)))(*args)

    xs, weights = normal(IMAGES), [v.value for v in layer.trainable_variables]
    got, got_xs = gradient(lambda p, xs: ours(p, None, xs)[0], params, xs)
    expected, expected_xs = gradient(lambda w, xs: by_keras(layer, xs, w), weights, xs)
    assert_allclose(got_xs, expected_xs, atol=1e-5)
    for name, theirs in zip(("weight_ih", "weight_hh"), expected, strict=False):
        assert_allclose(np.transpose(got[name], (2, 3, 1, 0)), theirs, atol=1e-5)
    assert_allclose([got["bias_ih"], got["bias_hh"]], [expected[2]] * 2, atol=1e-5)


def test_every_activation_is_keras_s_or_refused():
    names = {name for name in dir(keras.activations) if not name.startswith("_")}
    aliases = {"swish", "hard_swish", "get", "serialize", "deserialize"}
    assert names - aliases - ACTIVATIONS.keys() >= {"sparsemax", "threshold"}
    layers = [built(make("Dense", 2, activation=name)) for name in ACTIVATIONS]
    converted = [from_keras(layer)[0] for layer in layers]
    assert pickle.loads(pickle.dumps(converted)) == converted

    @quick_jit
    def both(x):
        functions = (ours.activation or jnp.asarray for ours in converted)
        return [(f(x), layer.activation(x)) for f, layer in zip(functions, layers, strict=True)]

    for name, pair in zip(ACTIVATIONS, both(np.linspace(-7, 7, 58, dtype="f")), strict=True):
        assert_allclose(*pair, atol=1e-6, rtol=1e-6, err_msg=name)
    assert from_keras(built(make("Dense", 2, activation=jnp.sin)))[0].activation is jnp.sin


def test_plain_layers_become_plain_layers():
    model = keras.Sequential(
        [L.Bidirectional(sequences("LSTM", 2)), L.Dropout(0.25), make("GRU", 5)]
    )
    assert from_keras(built(model))[0] == jc.Chain(
        jc.Bidirectional(jc.LSTMCell(3, 2)),
        jc.Dropout(0.25),
        jc.Recurrence(jc.GRUCell(4, 5), return_sequence=False),
    )


@pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")
def test_states_and_masks():
    layer = built(sequences("LSTM", 2, return_state=True, zero_output_for_mask=True))
    ours, params = from_keras(layer)
    h, c = normal((2, 2, 2))
    mask = np.array([[True, False, True, True], [True, True, False, False]])

    @quick_jit
    def both(xs):
        ys, state = ours(params, jc.LSTMState(h, c), xs, mask=mask)
        return (ys, *state), by_keras(layer, xs, initial_state=[h, c], mask=jnp.asarray(mask))

    for got, expected in zip(*both(normal(VECTORS)), strict=True):
        assert_allclose(got, expected, atol=1e-6)


def test_a_stateful_layer_converts_while_its_state_is_zero():
    layer = make("SimpleRNN", 2, stateful=True)
    assert from_keras(built(layer))[0] == jc.Recurrence(jc.RNNCell(3, 2), return_sequence=False)
    layer.states[0].assign(normal((2, 2)))
    with pytest.raises(ValueError, match=r"stateful=True, expected its state to be zero"):
        from_keras(layer)


def test_dropout_keeps_its_axes():
    model = keras.Sequential([L.Dropout(0.25, (None, 1, 3)), make("LSTM", 2, dropout=0.5)])
    first, second = from_keras(built(model))[0].layers
    assert first == jc.Dropout(0.25, broadcast_dims=(-2,))
    assert second.layers[0] == jc.Dropout(0.5, broadcast_dims=(-2,))


def test_recurrent_dropout_is_carried_over():
    ours, _ = assert_same(sequences("LSTM", 2, dropout=0.5, recurrent_dropout=0.25))
    assert ours.layers[0].rate == 0.5
    assert ours.layers[1].cell == jc.LSTMCell(3, 2, recurrent_dropout=0.25)
    both, _ = from_keras(built(L.Bidirectional(make("SimpleRNN", 2, recurrent_dropout=0.5))))
    assert (both.cell.recurrent_dropout, both.backward_cell) == (0.5, None)


def test_dtype_policies():
    ours, params = assert_same(sequences("GRU", 2, dtype="mixed_bfloat16"), atol=0.02)
    assert ours == jc.MixedPrecision(jc.Recurrence(jc.GRUCell(3, 2)), jnp.bfloat16)
    assert params["weight_ih"].dtype == jnp.float32
    ours, params = from_keras(built(make("Dense", 2, dtype="float16")))
    assert (ours, params["weight"].dtype) == (jc.Dense(3, 2), jnp.float16)


class Own(L.LSTM):
    pass


def relu(x):
    return x


def quantised():
    layer = built(make("Dense", 2))
    layer.quantize("float8")
    return layer


def backwards(**options):
    return make("GRU", 2, go_backwards=True, **options)


REFUSED = {
    "recurrent_dropout=0.5": lambda: built(make("ConvLSTM2D", 2, 1, recurrent_dropout=0.5), IMAGES),
    "recurrent_dropout=1.0": lambda: built(make("LSTM", 2, recurrent_dropout=1.0)),
    "has dropout=0.1": lambda: built(make("GRU", 2, dropout=0.1, implementation=1)),
    "has dropout=0.2": lambda: built(make("ConvLSTM2D", 2, 1, dropout=0.2), IMAGES),
    "has dropout=0.3": lambda: built(L.Bidirectional(make("GRU", 2, dropout=0.3))),
    "data_format='channels_first'": lambda: built(
        make("ConvLSTM2D", 2, 1, data_format="channels_first"), IMAGES
    ),
    r"dilation_rate=\(2, 2\)": lambda: built(make("ConvLSTM2D", 2, 2, dilation_rate=2), IMAGES),
    "has activation=relu": lambda: built(make("SimpleRNN", 2, activation=relu)),
    "recurrent_activation=sparsemax": lambda: built(
        make("GRU", 2, recurrent_activation="sparsemax")
    ),
    "go_backwards=True": lambda: built(L.Bidirectional(backwards(), backward_layer=make("GRU", 2))),
    "dtype='float16'": lambda: built(
        L.Bidirectional(make("GRU", 2), backward_layer=backwards(dtype="float16"))
    ),
    "merge_mode='mul'": lambda: built(
        L.Bidirectional(make("GRU", 4), "mul", backward_layer=backwards())
    ),
    "quantization_mode='float8'": quantised,
    "noise_shape": lambda: built(keras.Sequential([L.Dropout(0.5, (3,))])),
    "twice": lambda: built(keras.Sequential([make("Dense", 3)] * 2)),
    "LSTM 'new' is not built": lambda: keras.Sequential([L.LSTM(2, name="new")]),
    "got none": keras.Sequential,
    "got Own": lambda: Own(2),
    "to hold exactly.*got Own": lambda: L.Bidirectional(
        make("LSTM", 2), backward_layer=Own(2, go_backwards=True)
    ),
    "got StackedRNNCells": lambda: L.RNN([L.GRUCell(2)]),
    "got Masking.*mask=": lambda: keras.Sequential([L.Masking(), L.LSTM(2)]),
    "got GRUCell.*keras.layers.RNN": lambda: L.GRUCell(2),
    "got the class LSTM": lambda: L.LSTM,
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals(message):
    layer = REFUSED[message]()
    with pytest.raises((TypeError, ValueError), match=f"from_keras: .*{message}"):
        from_keras(layer)
