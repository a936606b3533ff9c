"""`as_layer`: dropout follows the key, and any other state of a module is frozen or refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax.sharding import PartitionSpec as P

import jaxcells as jc
from jaxcells.interop.flax import NNXLayer, as_layer
from jaxcells.testing.trial import quick_jit

KEY = jax.random.key(0)
SIZE = 64
XS = np.ones((2, 2, SIZE), np.float32)


class Argument(linen.Module):
    @linen.compact
    def __call__(self, x, train=True):
        return linen.Dropout(0.5)(x, deterministic=not train)


class Attribute(linen.Module):
    training: bool = False

    def setup(self):
        self.dropout = linen.Dropout(0.5, deterministic=not self.training)

    def __call__(self, x):
        return self.dropout(x)


class AlwaysOn(linen.Module):
    @linen.compact
    def __call__(self, x):
        return linen.Dropout(0.5, rng_collection="other")(x, False)


class HeldOff(linen.Module):
    @linen.compact
    def __call__(self, x):
        return linen.Dropout(0.5, deterministic=True)(x)


class Noise(linen.Module):
    def __call__(self, x):
        return x + jax.random.normal(self.make_rng("noise"), x.shape)


class NNXArgument(nnx.Module):
    def __init__(self):
        self.dropout = nnx.Dropout(0.5)

    def __call__(self, x, *, train, rngs=None):
        return self.dropout(x, deterministic=not train, rngs=rngs)


class NNXFixed(NNXArgument):
    def __call__(self, x, *, off=False):
        return self.dropout(x, deterministic=off)


class NNXNoise(nnx.Module):
    def __init__(self):
        self.rngs = nnx.Rngs(0)

    def __call__(self, x):
        return x + self.rngs.normal(x.shape)


class NamesKey(nnx.Module):
    def __call__(self, x, *, key=None):
        return x if key is None else 2 * x * jax.random.bernoulli(key, 0.5, x.shape)


DROPOUTS = {
    "linen, unset": lambda: linen.Sequential([linen.Dropout(0.5)]),
    "linen, off": lambda: linen.Sequential([linen.Dropout(0.5, deterministic=True)]),
    "linen, argument": Argument,
    "linen, attribute": Attribute,
    "linen, on in its code": AlwaysOn,
    "nnx, stream": lambda: nnx.Dropout(0.5, rngs=nnx.Rngs(0)),
    "nnx, off": lambda: nnx.Sequential(nnx.Dropout(0.5, deterministic=True, rngs=nnx.Rngs(0))),
    "nnx, argument": NNXArgument,
    "nnx, on in its code": NNXFixed,
    "nnx, key": NamesKey,
}


def distinct_masks(ys):
    masks = np.asarray(ys).reshape(-1, SIZE)
    return set(masks.flat) == {0, 2} and len(np.unique(masks, axis=0)) == len(masks)


@pytest.mark.parametrize("name", DROPOUTS)
def test_dropout_is_on_only_with_a_key(name):
    layer = as_layer(DROPOUTS[name](), SIZE)
    off, on = quick_jit(lambda key: [layer({}, None, XS, key=k)[0] for k in (None, key)])(KEY)
    assert np.array_equal(off, XS) and distinct_masks(on)


class Dropping(nnx.RNNCellBase):
    def __init__(self):
        self.first, self.second = (nnx.Dropout(0.5, rngs=nnx.Rngs(0)) for _ in range(2))

    def __call__(self, carry, x):
        return carry, jnp.stack([self.first(x), self.first(x), self.second(x)], -2)

    def initialize_carry(self, input_shape):
        return jnp.zeros((*input_shape[:-1], 1))


def test_every_step_sample_shard_and_dropout_has_its_own_mask():
    module = Dropping()
    layer, mesh = jc.Recurrence(as_layer(module, SIZE)), jax.make_mesh((2,), ("b",))
    with jax.set_mesh(mesh):
        run = jax.shard_map(
            lambda xs, key: layer({}, None, xs, key=key)[0],
            in_specs=(P("b"), P()),
            out_specs=P("b"),
        )
        ys = quick_jit(run)(jax.device_put(np.tile(XS, (2, 1, 1)), P("b")), jax.random.PRNGKey(0))
    assert distinct_masks(ys)
    assert module.first.rngs.count[...] == 0 and module.first.deterministic is False


@pytest.mark.slow
def test_nnx_layer_switches_a_wrapped_dropout():
    model = NNXLayer(as_layer(linen.Dropout(0.5), SIZE), rngs=nnx.Rngs(0))
    assert distinct_masks([model(XS)[0], model(XS)[0]])
    model.eval()
    assert np.array_equal(model(XS)[0], XS)


@pytest.mark.parametrize("make", [Noise, NNXNoise])
def test_other_noise_needs_a_key(make):
    layer = as_layer(make(), SIZE)
    assert len(np.unique(quick_jit(layer)({}, None, XS, key=KEY)[0])) == XS.size
    with pytest.raises(ValueError, match="has no key"):
        layer({}, None, XS)


def test_a_stream_that_is_drawn_from_in_vain_needs_no_key():
    module = nnx.eval_shape(lambda: nnx.RNN(nnx.SimpleCell(SIZE, 1, rngs=nnx.Rngs(0))))
    layer = as_layer(module, (2, SIZE))
    assert jax.eval_shape(layer, jax.eval_shape(layer.init, KEY), None, XS)[0].shape == (2, 2, 1)


@pytest.mark.parametrize(("make", "context"), [(HeldOff, {}), (NNXFixed, {"off": True})])
def test_a_dropout_that_is_held_off_refuses_a_key(make, context):
    layer = as_layer(make(), SIZE)
    assert np.array_equal(layer({}, None, XS, **context)[0], XS)
    with pytest.raises(ValueError, match=r"holds its dropout '[Dd]ropout"):
        layer({}, None, XS, key=KEY, **context)


def test_frozen_statistics_are_used_and_are_no_params():
    norm = nnx.BatchNorm(SIZE, epsilon=0, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match=r"writes its BatchStat mean.*eval\(\)"):
        as_layer(norm, SIZE)
    norm.mean[...], norm.var[...] = 3 * XS[0, 0], 4 * XS[0, 0]
    norm.eval()
    layer = as_layer(norm, SIZE)
    params, _ = jc.setup(KEY, layer)
    assert params.keys() == {"scale", "bias"}
    np.testing.assert_allclose(layer(params, None, XS, key=KEY)[0], -XS, rtol=1e-6)
    norm.mean[...] = XS[0, 0]
    with pytest.raises(ValueError, match="call as_layer again"):
        jc.setup(KEY, layer)


class Sows(linen.Module):
    def __call__(self, x, *, sow=True):
        if sow:
            self.sow("intermediates", "seen", x)
        return x


class DropsInput(linen.SimpleCell):
    @linen.compact
    def __call__(self, carry, x):
        return carry, linen.Dropout(0.5)(x)


class FromData(linen.Module):
    @linen.compact
    def __call__(self, x):
        return x * self.param("scale", lambda key: 1 / x.std())


class Keeps(nnx.Module):
    def __init__(self, how):
        self.how, self.calls, self.last = how, 0, jnp.zeros(2)
        self.cache, self.weight = nnx.Cache(jnp.zeros(())), nnx.Param(jnp.zeros(()))

    def __call__(self, x):
        self.how(self, x)
        return x


class NoPair(Dropping):
    def __call__(self, carry, x):
        return carry


class PartlyPooled(nnx.Module):
    def __call__(self, x):
        return x, x.mean(0)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: linen.BatchNorm(False), "batch_stats/mean"),
        (lambda: linen.BatchNorm(True), "batch_stats/mean"),
        (lambda: linen.MultiHeadAttention(1, decode=True), "cache/cached_key"),
        (Sows, "intermediates/seen"),
        (lambda: linen.RNN(DropsInput(2)), "split_rngs"),
        (FromData, "first params from its input"),
        (lambda: linen.SimpleCell(2, carry_init=linen.initializers.normal()), "carry at random"),
        (lambda: linen.Dense(2).bind({"params": {"bias": XS}}), "bound to variables"),
        (lambda: Keeps(lambda m, x: m.cache.set_value(x.sum())), "writes its Cache cache"),
        (lambda: Keeps(lambda m, x: m.weight.set_value(x.sum())), "writes its Param weight"),
        (lambda: Keeps(lambda m, x: setattr(m, "last", x)), "sets last"),
        (lambda: Keeps(lambda m, x: setattr(m, "seen", nnx.Intermediate(x))), "sets seen"),
        (lambda: Keeps(lambda m, x: setattr(m, "calls", m.calls + 1)), "sets an attribute"),
        (NoPair, r"return \(carry, y\)"),
        (PartlyPooled, "batched=True or False"),
        (
            lambda: nnx.eval_shape(lambda: nnx.Linear(3, 1, rngs=nnx.Rngs(0))),
            "input_size that the module can take",
        ),
        (lambda: nnx.eval_shape(lambda: nnx.BatchNorm(2, rngs=nnx.Rngs(0))), "shape of mean"),
    ],
)
def test_what_cannot_be_a_layer_is_refused_with_the_reason(make, reason):
    with pytest.raises(ValueError, match=reason):
        as_layer(make(), (3, 2))


def test_state_that_only_a_keyword_brings_out_is_refused_at_the_call():
    layer = as_layer(Sows(), SIZE, context={"sow": False})
    with pytest.raises(ValueError, match="intermediates/seen"):
        layer({}, None, XS)


def test_bad_input():
    dense = linen.Dense(2)
    layer = as_layer(dense, SIZE)
    params = {"kernel": np.ones((SIZE, 2), np.float32), "bias": np.ones(2, np.float32)}
    for call, error, message in [
        (lambda: as_layer(linen.Dense, 2), TypeError, "an instance of"),
        (lambda: as_layer(jc.Dense(2, 2), 2), TypeError, "got Dense"),
        (lambda: as_layer(dense, None), ValueError, "known sizes"),
        (lambda: as_layer(dense, 0), TypeError, "positive integer"),
        (lambda: as_layer(dense, 2, batched="yes"), TypeError, "True or False"),
        (lambda: as_layer(dense, 2, context={"scale": 1}), TypeError, "'scale'"),
        (lambda: layer(params, None, XS[..., :3]), ValueError, r"\(\*batch, 64\)"),
        (lambda: layer({"params": params}, None, XS), ValueError, "expected params"),
        (lambda: layer(params, None, XS, train=True), TypeError, "keyword 'train'"),
    ]:
        with pytest.raises(error, match=message):
            call()
