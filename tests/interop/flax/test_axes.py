"""`as_layer` and axes: what mixes along an added one is refused, and None has any length."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxcells as jc
from jaxcells.interop.flax import LinenCell, as_layer
from jaxcells.testing.trial import quick_jit
from tests.interop.flax.test_as_layer import KEY, assert_close, made, random_params

XS = np.random.default_rng(0).normal(size=(3, 5, 2)).astype(np.float32)
MASK = np.array([[1, 1, 1, 1, 1], [0, 1, 0, 1, 1], [0, 0, 0, 0, 0]], bool)
LENGTHS = np.array([4, 5, 2])
CAUSAL, SAME = linen.Conv(2, (3,), padding="CAUSAL"), linen.Conv(2, (3,))
GRU = jc.GRUCell(2, 2)


class Of(nnx.Module):
    def __init__(self, function):
        self.function = function

    def __call__(self, x):
        return self.function(x)


class Gated(linen.Module):
    @linen.compact
    def __call__(self, x):
        return x + self.param("gate", linen.initializers.zeros, ()) * SAME.copy()(x)


class Noisy(nnx.Module):
    def __call__(self, x, rngs):
        return jnp.sign(jnp.roll(x, 1, -2)) + jax.random.normal(rngs(), x.shape)


class Shuffling(linen.RNNCellBase):
    def __call__(self, carry, x):
        return jnp.flip(carry, -2), x

    def initialize_carry(self, rng, input_shape):
        return jnp.zeros(input_shape)


class Mean(nnx.Module):
    def __call__(self, x, *, mask):
        return x.mean(-2, where=mask[..., None])


MIXING = {
    "dilated": (linen.Conv(2, (2,), kernel_dilation=64, padding="CAUSAL"), 2),
    "attention": (made(lambda rngs: nnx.MultiHeadAttention(1, 2, decode=False, rngs=rngs)), 2),
    "behind a gate of zero": (Gated(), 2),
    "weakly": (Of(lambda x: x + 1e-12 * jnp.cumsum(x, -2)), 2),
    "without a derivative": (Of(lambda x: jax.lax.stop_gradient(jnp.flip(x, -2))), 2),
    "by position": (Of(lambda x: x + jnp.arange(x.shape[-2])[:, None]), 2),
    "integers": (Of(lambda x: jnp.cumsum(x, -1)), jax.ShapeDtypeStruct((), jnp.int32)),
    "with noise": (Noisy(), 2),
    "a carry": (Shuffling(), 2),
    "along axis 0": (Of(lambda x: jax.nn.softmax(x, 0)), (5, 2)),
    "along axis 0 of any length": (Of(lambda x: jnp.cumsum(x, 0)), (None, 2)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MIXING)
def test_a_module_that_mixes_along_an_added_axis_is_refused(name):
    with pytest.raises(ValueError, match=r"the module mixes along the.*\(None, n\).*batched="):
        as_layer(*MIXING[name])


def test_a_module_is_tried_inside_jit_too():
    @jax.jit
    def run(x):
        return as_layer(Of(lambda x: jnp.roll(x, 1, -2)), x.shape)({}, None, x)[0]

    assert_close(run(XS[0]), np.roll(XS[0], 1, 0))
    with pytest.raises(ValueError, match="the module mixes along the"):
        run(XS[0, 0])


@pytest.mark.slow
def test_none_is_any_length():
    model = jc.Chain(as_layer(CAUSAL, (None, 2)), jc.Recurrence(GRU))
    assert pickle.loads(pickle.dumps(model)) == model and model.input_size == (None, 2)
    params = random_params(model)

    def run(xs, **context):
        return model(params, None, xs, **context)[0]

    b, t = jax.export.symbolic_shape("b, t")
    shapes = jax.ShapeDtypeStruct((b, t, 2), "float32"), jax.ShapeDtypeStruct((b,), "int32")
    exported = jax.export.export(jax.jit(lambda xs, n: run(xs, lengths=n)))(*shapes)
    ys = CAUSAL.apply({"params": params["layer_0"]}, XS)
    expected = jc.Recurrence(GRU)(params["layer_1"], None, ys)[0]
    assert_close(run(XS[None])[0], expected)
    assert_close(run(XS[0, :2]), expected[0, :2])
    kept = (np.arange(5) < LENGTHS[:, None])[..., None]
    assert_close(exported.call(XS, LENGTHS), jnp.where(kept, expected, 0))


@pytest.mark.slow
@pytest.mark.parametrize(
    "module",
    [SAME, linen.MultiHeadAttention(1), made(lambda rngs: nnx.Conv(2, 2, 2, rngs=rngs)), Mean()],
    ids=["convolution", "attention", "nnx", "a mask of its own"],
)
def test_padding_reaches_no_output_and_no_gradient(module):
    layer, keep = as_layer(module, (None, 2)), MASK & (np.arange(5) < LENGTHS[:, None])
    xs = np.where(keep[..., None], XS, np.nan)

    def padded(params):
        return layer(params, None, xs, lengths=LENGTHS, mask=MASK)[0]

    def each(params):
        ys = jnp.zeros_like(padded(params))
        for row in 0, 1:
            where = (row, keep[row])[: ys.ndim - 1]
            ys = ys.at[where].set(layer(params, None, XS[row, keep[row]])[0])
        return ys

    @quick_jit
    def both(params):
        results = (jax.vjp(run, params) for run in (padded, each))
        return [(ys, pull(ys)) for ys, pull in results]

    assert_close(*both(random_params(layer)))


@pytest.mark.slow
def test_padded_ids_on_an_explicit_mesh():
    module = linen.Sequential([linen.Embed(9, 2), CAUSAL])
    layer = as_layer(module, jax.ShapeDtypeStruct(jax.export.symbolic_shape("t"), jnp.int32))
    params, ids = random_params(layer), np.arange(8).reshape(2, 4)
    expected = module.apply({"params": params}, ids).at[1, 2:].set(0)
    with jax.set_mesh(jax.make_mesh((2,), ("batch",), axis_types=(AxisType.Explicit,))):
        ys, _ = layer(params, None, jax.device_put(ids, P("batch")), lengths=np.array([4, 2]))
    assert ys.sharding.spec[0] == "batch"
    assert_close(ys, expected)


@pytest.mark.parametrize(
    ("module", "context", "message"),
    [
        (linen.Sequential([SAME, SAME.copy()]), {"lengths": LENGTHS}, "padding would change"),
        (Of(lambda x: x.max(-2)), {"mask": MASK}, "padding would change"),
        (Of(lambda x: x[..., ::2, :]), {"lengths": LENGTHS}, "other steps"),
        (CAUSAL, {"resets": MASK}, "no resets"),
    ],
    ids=["two convolutions", "a maximum", "strides", "resets"],
)
def test_what_padding_or_resets_would_change_is_refused(module, context, message):
    layer = as_layer(module, (None, 2))
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda p: layer(p, None, XS, **context), random_params(layer))


def test_a_batch_axis_is_never_the_free_one():
    layer = as_layer(CAUSAL, (None, 2))
    for owner in jc.Recurrence, LinenCell:
        with pytest.raises(TypeError, match="sequence layer"):
            owner(jc.Chain(GRU, layer))
    last, time_major = (
        jc.Recurrence(GRU, return_sequence=False),
        jc.Recurrence(GRU, time_major=True),
    )
    for layers in (last, layer), (layer, time_major), (time_major, layer), (GRU, layer):
        model = jc.Chain(*layers)
        with pytest.raises(ValueError, match="has its batch along"):
            jax.eval_shape(model, random_params(model), None, XS)


def test_none_is_refused_where_params_or_a_carry_depend_on_it():
    class Positions(linen.Module):
        @linen.compact
        def __call__(self, x):
            return x + self.param("table", linen.initializers.zeros, x.shape[-2:])[None]

    for module in Positions(), Of(lambda x: jnp.ones((1, 8)) @ x):
        with pytest.raises(ValueError, match="depend on that length"):
            as_layer(module, (None, 2))
    with pytest.raises(ValueError, match="of a cell"):
        as_layer(linen.GRUCell(2), (None, 2))


def test_kwargs_get_the_keywords_that_another_layer_takes_too():
    class Named(nnx.Module):
        def __call__(self, x, *, gain=1.0):
            return gain * x

    class Open(nnx.Module):
        def __call__(self, x, **options):
            assert options.keys() <= {"gain"}
            return options.get("gain", 1.0) * x

    modules = Named(), Open(), nnx.Sequential(Open()), nnx.Sequential(jnp.negative)
    model = jc.Chain(*(as_layer(module, 2) for module in modules))
    assert_close(model({}, None, XS, gain=2.0, key=KEY)[0], -8 * XS)
