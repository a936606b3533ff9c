"""The convolutional cells. `tests/interop` compares them with Keras and Flax."""

import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose

import jaxcells as jc
from jaxcells.cells.convolution import convolve
from jaxcells.testing.trial import quick_jit
from tests.conformance.cases import conv as equations

KEY = jax.random.key(0)
CELL = jc.ConvGRUCell((3, 2), 2, 2)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def params_of(layer):
    return jax.tree.map(
        lambda s: normal(*s.shape, seed=s.size) / 2, jax.eval_shape(layer.init, KEY)
    )


@pytest.mark.parametrize(
    ("size", "kernel", "strides", "padding"),
    [
        ((6, 2), (4,), (3,), "same"),
        ((2, 1), (5,), (1,), "same"),
        ((6, 5, 2), (3, 2), (2, 1), "valid"),
        ((3, 4, 2, 2), (2, 3, 1), (1, 2, 2), "same"),
    ],
    ids=str,
)
def test_the_convolution_and_its_derivatives(size, kernel, strides, padding):
    x, dx = normal(2, *size)
    weight, dweight = normal(2, 3, size[-1], *kernel, seed=1)

    def exact(x, weight):
        return equations.convolved({"weight_ih": weight}, "ih", x, np.array(strides), padding)

    @quick_jit
    def derivatives(*args):
        def along(t):
            return convolve(args[0] + t * args[2], args[1] + t * args[3], strides, padding)

        return along(0.0), jax.jacrev(along)(0.0), jax.hessian(along)(0.0)

    expected = exact(x, weight), exact(dx, weight) + exact(x, dweight), 2 * exact(dx, dweight)
    assert_allclose(derivatives(x, weight, dx, dweight), expected, atol=1e-5)
    cell = jc.ConvGRUCell(size, 3, kernel, strides=strides, padding=padding)
    assert jax.eval_shape(cell.init_state, params_of(cell)).shape == expected[0].shape


def test_only_a_gpu_has_convolutions_in_the_backward_pass():
    def loss(params):
        return jc.Recurrence(CELL)(params, None, normal(2, 3, 3, 2))[0].sum()

    traced = jax.jit(jax.grad(loss)).trace(params_of(CELL))
    texts = (traced.lower(lowering_platforms=(name,)).as_text() for name in ("cpu", "cuda"))
    assert [text.count("stablehlo.convolution") for text in texts] == [2, 5]


def test_both_directions_with_padding_resets_and_checkpoint():
    layer = jc.Bidirectional(CELL, checkpoint=True)
    params, xs, lengths = params_of(layer), normal(2, 4, 3, 2), np.array([4, 3])
    xs[1, 3], resets = np.nan, np.arange(8).reshape(2, 4) == 2
    expected = np.zeros((2, 4, 3, 2, 2))
    for sample, episode in (0, [0, 1]), (0, [2, 3]), (1, [0, 1, 2]):
        for side, (name, steps) in enumerate([("forward", episode), ("backward", episode[::-1])]):
            h = np.zeros((3, 2))
            for t in steps:
                expected[sample, t, :, side], h = equations.gru(params[name], h, xs[sample, t])
    ys, _ = quick_jit(lambda p: layer(p, None, xs, lengths=lengths, resets=resets))(params)
    assert_allclose(ys, expected.reshape(ys.shape), atol=1e-6)


def value_and_gradient(layer):
    def both(params, xs):
        ys, pullback = jax.vjp(lambda params: layer(params, None, xs)[0], params)
        return ys, pullback(jnp.cos(ys))

    return both


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=lambda kind: kind.name)
def test_a_sharded_batch_stays_so(kind):
    both = jax.jit(value_and_gradient(jc.Recurrence(CELL, checkpoint=True)))
    args = params_of(CELL), normal(4, 2, 3, 2)
    expected = both(*args)
    mesh = jax.make_mesh((4,), ("batch",), (kind,), devices=jax.devices("cpu"))
    args = jax.device_put(args, (NamedSharding(mesh, P()), NamedSharding(mesh, P("batch"))))
    with jax.set_mesh(mesh):
        compiled = both.lower(*args).compile()
        got = compiled(*args)
    assert not re.findall("all-gather|all-to-all|collective-permute", compiled.as_text())
    assert got[0].sharding.shard_shape(got[0].shape) == (1, 2, 3, 2)
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-5), got, expected)


def test_params_need_not_be_on_the_mesh():
    with jax.set_mesh(
        jax.make_mesh((4,), ("batch",), (AxisType.Explicit,), devices=jax.devices("cpu"))
    ):
        xs = jax.device_put(normal(4, 2, 3, 2), P("batch"))
        ys, _ = jax.eval_shape(value_and_gradient(jc.Recurrence(CELL)), params_of(CELL), xs)
    assert ys.sharding.spec[0] == "batch"


def test_mixed_precision_rounds_the_operands_also_under_a_gradient():
    params, x = params_of(CELL), normal(2, 3, 2)

    def rounded(array):
        return array.astype(jnp.bfloat16).astype(np.float32)

    weights = {name: rounded(p) if p.ndim > 1 else p for name, p in params.items()}
    ys, gradient = quick_jit(value_and_gradient(jc.MixedPrecision(CELL)))(params, x)
    assert_allclose(ys[0], equations.gru(weights, np.zeros((3, 2)), rounded(x[0]))[0], atol=1e-6)
    _, wide = quick_jit(value_and_gradient(CELL))(params, x)
    jax.tree.map(lambda a, b: assert_allclose(a, b, atol=0.05), gradient, wide)


def test_an_initialiser_is_given_the_kernel_then_the_channels():
    kernel = normal(2, 3, 5, 4)

    def init(key, shape, dtype):
        assert shape == kernel.shape
        return kernel

    cell = jc.ConvGRUCell((6, 6, 5), 4, (2, 3), init_weight=init, use_bias=False)
    params = quick_jit(cell.init)(KEY)
    assert params.keys() == {"weight_ih", "weight_hh"}
    assert_allclose(params["weight_ih"][4:8], kernel.transpose(3, 2, 0, 1))
    assert abs(params["weight_hh"]).max() == pytest.approx(24**-0.5, rel=0.03)


def test_equal_cells_are_equal_however_they_were_written():
    cell = jc.ConvLSTMCell([4, 4, 1], 2, 3, strides=[1, 1], activation=jax.nn.relu)
    assert repr(cell) == "ConvLSTMCell((4, 4, 1), 2, (3, 3), activation=relu)"
    same = jc.ConvLSTMCell((4, 4, 1), 2, (3, 3), activation=jax.nn.relu)
    assert pickle.loads(pickle.dumps(cell)) == same


@pytest.mark.parametrize(
    ("args", "options", "error", "message"),
    [
        ((4, 2, 3), {}, TypeError, r"input_size as \(\*spatial, channels\).*got 4"),
        (((4,), 2, 3), {}, ValueError, "1 to 3 spatial axes"),
        (((4,) * 5, 2, 3), {}, ValueError, "1 to 3 spatial axes"),
        (((None, 1), 2, 3), {}, TypeError, "each of input_size must be a positive integer"),
        (((4, 1), 0, 3), {}, ValueError, "hidden_size must be"),
        (((4, 1), 2, (3, 3)), {}, ValueError, r"kernel_size to be one integer, or 1.*\(3, 3\)"),
        (((4, 1), 2, 3), {"strides": 0}, ValueError, "each of strides must be"),
        (((4, 1), 2, 3), {"padding": "causal"}, ValueError, "padding must be one of"),
        (((4, 1), 2, 5), {"padding": "valid"}, ValueError, r"within the input's \(4,\)"),
        (((4, 1), 2, 3), {"use_bias": 1}, TypeError, "use_bias must be True or False"),
    ],
)
def test_bad_options(args, options, error, message):
    with pytest.raises(error, match=f"ConvLSTMCell: .*{message}"):
        jc.ConvLSTMCell(*args, **options)
