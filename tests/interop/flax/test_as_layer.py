"""`as_layer`: a module computes what it does in Flax, in every way that a layer can be run."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxcells as jc
from jaxcells.interop.flax import LinenLayer, NNXLayer, as_layer
from jaxcells.layers.parallel import trajectory
from jaxcells.testing import check_cell
from jaxcells.testing.trial import quick_jit

KEY = jax.random.key(0)
RANDOM = np.random.default_rng(0)
XS = RANDOM.normal(size=(4, 3, 2)).astype(np.float32)
IMAGES = RANDOM.normal(size=(4, 3, 3, 3, 1)).astype(np.float32)
IDS = RANDOM.integers(300, size=(4, 3)).astype(np.int32)
ID = jax.ShapeDtypeStruct((), jnp.int32)
LENGTHS = np.array([3, 1, 2, 3])
KEPT = (np.arange(3) < LENGTHS[:, None])[..., None]


def filled(shapes):
    random = np.random.default_rng(1)
    return jax.tree.map(lambda s: random.uniform(-1, 1, s.shape).astype(s.dtype), shapes)


def random_params(layer):
    return filled(jax.eval_shape(layer.init, KEY))


def made(make):
    """An NNX module with random weights, for which nothing is compiled."""
    graph, state = nnx.split(nnx.eval_shape(lambda: make(nnx.Rngs(0))))
    return nnx.merge(graph, filled(state))


def with_weights(module, params):
    graph, state = nnx.split(module)
    state = nnx.clone(state)
    nnx.replace_by_pure_dict(state, params)
    return nnx.merge(graph, state)


def assert_close(actual, expected, tolerance=1e-5):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(
            a, b, rtol=tolerance, atol=tolerance, equal_nan=False, strict=True
        )


def assert_same_with_gradients(ours, theirs, params):
    def both(params):
        def loss(params, run):
            result = run(params)
            return sum(jnp.sin(leaf).sum() for leaf in jax.tree.leaves(result)), result

        return [jax.grad(loss, has_aux=True)(params, run) for run in (ours, theirs)]

    actual, expected = quick_jit(both)(params)
    assert_close(actual, expected)
    assert all(np.any(leaf) for leaf in jax.tree.leaves(actual[0]))


class CNN(linen.Module):
    """Without a batch axis it would run too, and take the rows of an image for samples."""

    @linen.compact
    def __call__(self, x):
        return linen.Dense(2)(linen.Conv(2, (2, 2))(x).reshape(len(x), -1))


class OneImage(linen.Module):
    @linen.compact
    def __call__(self, x):
        return linen.Dense(7)(x.reshape(-1))


class Centred(linen.Module):
    """With a batch axis it would run too, and mix the samples."""

    @linen.compact
    def __call__(self, x):
        return linen.Dense(2)(x - x.mean(0))


class Record(linen.Module):
    @linen.compact
    def __call__(self, x):
        return {"y": linen.Embed(300, 2)(x["id"]) * linen.Dense(2)(x["value"])}


class Tied(nnx.Module):
    def __init__(self, rngs):
        self.first = nnx.Linear(2, 2, rngs=rngs)
        self.second = nnx.Linear(2, 2, rngs=rngs)
        self.second.kernel = self.first.kernel

    def __call__(self, x):
        return self.second(jnp.tanh(self.first(x)))


class Learned(linen.RNNCellBase):
    """It learns its first carry, and reads a keyword that decides the shape of a param."""

    def setup(self):
        self.start = self.param("start", linen.initializers.normal(), (2,))
        self.dense = linen.Dense(2)

    def __call__(self, carry, x, *, goal):
        carry = jnp.tanh(self.dense(jnp.concatenate([carry, x, goal], -1)))
        return carry, carry

    def initialize_carry(self, rng, input_shape):
        return jnp.broadcast_to(self.start, (*input_shape[:-1], 2))


class Tokens(linen.RNNCellBase):
    @linen.compact
    def __call__(self, carry, x):
        carry = jnp.tanh(linen.Embed(300, 2)(x["id"]) + linen.Dense(2)(carry * x["value"]))
        return carry, carry

    def initialize_carry(self, rng, input_shape):
        return jnp.ones((*input_shape[:-1], 2))


RECORD = {"id": ID, "value": jax.ShapeDtypeStruct((2,), jnp.float32)}
SHARED = linen.Dense(2)
SIMPLE = as_layer(linen.SimpleCell(2), 2)


@pytest.mark.parametrize(
    ("module", "size", "x", "takes_batch"),
    [
        (CNN(), (3, 3, 1), IMAGES, True),
        (OneImage(), (3, 3, 1), IMAGES, False),
        (Centred(), 2, XS, False),
        (Record(), RECORD, {"id": IDS, "value": XS}, True),
        (linen.Sequential([SHARED, jnp.tanh, SHARED]), 2, XS, True),
    ],
    ids=["images", "one image", "centred", "dict", "tied"],
)
def test_a_linen_module_equals_flax_with_two_batch_axes(module, size, x, takes_batch):
    layer = as_layer(module, size)
    params = random_params(layer)

    def flax(params):
        apply = functools.partial(module.apply, {"params": params})
        return jax.vmap(apply if takes_batch else jax.vmap(apply))(x)

    assert_same_with_gradients(lambda params: layer(params, None, x)[0], flax, params)


def test_batched_settles_what_shapes_cannot():
    class Softmax(nnx.Module):
        def __call__(self, x):
            return jax.nn.softmax(x, 0)

    y, _ = as_layer(Softmax(), (3, 2), batched=False)({}, None, XS)
    assert_close(y, np.exp(XS) / np.exp(XS).sum(1, keepdims=True))


@pytest.mark.parametrize(
    ("make", "size", "x", "names"),
    [
        (Tied, 2, XS, {"first": ["bias", "kernel"], "second": ["bias"]}),
        (lambda rngs: nnx.Sequential(nnx.Embed(300, 2, rngs=rngs)), ID, IDS, {"layers": [0]}),
    ],
    ids=["tied", "ids"],
)
def test_an_nnx_module_equals_flax(make, size, x, names):
    module = made(make)
    layer = as_layer(module, size)
    params, state = jc.setup(KEY, layer)
    assert state is None and {name: sorted(part) for name, part in params.items()} == names
    assert_close(params, nnx.to_pure_dict(nnx.state(module)))
    assert_same_with_gradients(
        lambda p: layer(p, None, x)[0], lambda p: with_weights(module, p)(x), params
    )


@pytest.mark.slow
def test_setup_draws_what_linen_does_without_the_boxes():
    init = linen.with_partitioning(linen.initializers.normal(), (None, "model"))
    module = linen.Dense(3, kernel_init=init)
    params, _ = jc.setup(KEY, as_layer(module, 2))
    assert_close(params, linen.unbox(jax.jit(module.init)(KEY, XS)["params"]))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["linen", "nnx", "convolution"])
def test_a_padded_cell_equals_flax_in_both_directions(kind):
    xs = IMAGES if kind == "convolution" else XS
    kept = KEPT.reshape(4, 3, *[1] * (xs.ndim - 2))
    if kind == "nnx":
        module = made(lambda rngs: nnx.GRUCell(2, 2, rngs=rngs))
    else:
        module = linen.SimpleCell(2) if kind == "linen" else linen.ConvLSTMCell(1, [2, 2])
    cell = as_layer(module, xs.shape[2:])
    assert isinstance(cell, jc.Cell)

    def ours(params):
        layer = jc.Bidirectional(cell, merge="sum", checkpoint=True)
        both = {"forward": params, "backward": params}
        ys, state = layer(both, None, np.where(kept, xs, np.nan), lengths=LENGTHS)
        return ys, state["forward"], state["backward"]

    def flax(params):
        if kind == "nnx":
            rnn = nnx.RNN(with_weights(module, params))
        else:
            rnn = linen.RNN(module).bind({"params": {"cell": params}})
        options = {"seq_lengths": LENGTHS, "return_carry": True, "keep_order": True}
        (first, ahead), (last, back) = (rnn(xs, reverse=way, **options) for way in (False, True))
        return jnp.where(kept, ahead + back, 0), first, last

    assert_same_with_gradients(ours, flax, random_params(cell))


def by_numpy(params, xs, resets=None):
    state, ys = np.zeros((len(xs), 2), np.float32), []
    for step in range(xs.shape[1]):
        state = state if resets is None else np.where(resets[:, step, None], 0, state)
        sums = xs[:, step] @ params["i"]["kernel"] + state @ params["h"]["kernel"]
        ys.append(state := np.tanh(sums + params["i"]["bias"]))
    return np.stack(ys, 1)


def test_resets_rollout_and_mixed_precision():
    params, resets = random_params(SIMPLE), XS[..., 0] > 0

    @quick_jit
    def run(params):
        ys, state = jc.Recurrence(SIMPLE)(params, None, XS, resets=resets)
        looped = jc.rollout(SIMPLE, params, None, XS[:, 0], steps=2)[0]
        mixed = jc.MixedPrecision(SIMPLE)(params, None, XS[:, 0])[0]
        return ys, jc.reset_state(SIMPLE, params, state, resets[:, 0]), looped, mixed

    ys, state, looped, mixed = run(params)
    assert_close(ys, by_numpy(params, XS, resets))
    assert_close(state, np.where(resets[:, :1], 0, np.asarray(ys)[:, -1]))
    assert_close(looped, by_numpy(params, np.stack([XS[:, 0], np.asarray(looped)[:, 0]], 1)))
    x, kernel = (a.astype(jnp.bfloat16).astype("f") for a in (XS[:, 0], params["i"]["kernel"]))
    assert_close(mixed, np.tanh(x @ kernel + params["i"]["bias"]))


@pytest.mark.slow
def test_parallel_needs_no_scan(monkeypatch):
    def spoilt(*args, scan=trajectory.scan, **options):
        return jax.tree.map(lambda leaf: leaf * np.nan, scan(*args, **options))

    monkeypatch.setattr(trajectory, "scan", spoilt)
    params, layer = random_params(SIMPLE), jc.Recurrence(SIMPLE, parallel=True)
    assert_close(quick_jit(layer)(params, None, XS)[0], by_numpy(params, XS), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["linen", "nnx"])
def test_check_cell(kind):
    if kind == "linen":
        check_cell(as_layer(Tokens(), RECORD))
    else:
        check_cell(as_layer(made(lambda rngs: nnx.SimpleCell(2, 2, dtype=None, rngs=rngs)), 2))


@pytest.mark.slow
def test_an_embedding_trains_on_an_explicit_mesh():
    layer = jc.Chain(as_layer(linen.Embed(300, 2), ID), jc.Recurrence(SIMPLE))
    params = random_params(layer)

    @quick_jit
    def gradient(params, ids):
        ys, pull = jax.vjp(lambda params: layer(params, None, ids)[0], params)
        return ys, pull(ys)

    expected = gradient(params, IDS)
    assert_close(expected[0], by_numpy(params["layer_1"], params["layer_0"]["embedding"][IDS]))
    with jax.set_mesh(jax.make_mesh((4,), ("batch",), axis_types=(AxisType.Explicit,))):
        actual = gradient(params, jax.device_put(IDS, P("batch")))
    assert actual[0].sharding.spec[0] == "batch"
    assert_close(actual, expected)


def test_a_learned_carry_and_a_keyword_of_each_sample():
    goal = IMAGES[:, 0, 0, :, 0]
    cell = as_layer(Learned(), 2, context={"goal": jc.PerSample(goal)})
    params = random_params(cell)
    assert jax.eval_shape(lambda: jc.setup(KEY, cell))[1] is None

    def flax(params):
        module = Learned().bind({"params": params})
        carry = module.initialize_carry(KEY, (4, 2))
        for step in range(3):
            carry, _ = module(carry, XS[:, step], goal=goal)
        return carry

    layer = jc.Recurrence(cell)
    assert_same_with_gradients(
        lambda p: layer(p, None, XS, goal=jc.PerSample(goal))[1], flax, params
    )
    with pytest.raises(ValueError, match="example of goal in context="):
        as_layer(Learned(), 2)


class Attend(nnx.Module):
    def __call__(self, x, *, memory, negate=False):
        return jnp.einsum("...i,...ji->...j", -x if negate else x, memory)


class Shift(nnx.Module):
    def __call__(self, x, *, by, t):
        return jnp.einsum("bij,bj->bij", x, by) + t


def test_keywords_need_no_example_in_nnx_and_get_the_batch_axis_of_the_input():
    layer, x = as_layer(Attend(), 2), XS[:, 0]
    assert_close(layer({}, None, x, memory=XS[0], negate=True)[0], -x @ XS[0].T)
    assert_close(layer({}, None, x, memory=jc.PerSample(XS))[0], np.einsum("bi,bji->bj", x, XS))
    layer, t = as_layer(Shift(), (3, 2), batched=True), XS[:, 1, 1]
    y, _ = layer({}, None, XS, by=jc.PerSample(x), t=t)
    assert_close(y, XS * x[:, None] + t[:, None, None])


def test_the_mask_of_padding_is_not_that_of_a_layer_norm():
    layer = jc.Chain(as_layer(linen.LayerNorm(), 2), jc.Recurrence(SIMPLE))
    assert_same_with_gradients(
        lambda p: layer(p, None, np.where(KEPT, XS, np.nan), mask=KEPT[..., 0]),
        lambda p: layer(p, None, XS, lengths=LENGTHS),
        random_params(layer),
    )


@pytest.mark.slow
def test_a_module_is_a_drift():
    drift, options = as_layer(linen.Dense(2), 2), {"method": jc.Tsit5(), "fixed_steps": 4}
    layer = jc.NeuralODE(drift, **options)
    params = {"kernel": np.diag(np.float32([-1, 0.5])), "bias": np.zeros(2, np.float32)}
    assert_close(quick_jit(layer)(params, None, XS)[0], XS * np.exp(np.float32([-1, 0.5])))
    wide = as_layer(made(lambda rngs: nnx.Linear(2, 4, rngs=rngs)), 2)
    for cell in jc.ODERNNCell(SIMPLE, drift, **options), jc.CDECell(2, 2, wide, **options):
        assert jax.eval_shape(cell, random_params(cell), None, XS)[0].shape == XS.shape


def test_inside_linen_and_nnx():
    class Model(linen.Module):
        @linen.compact
        def __call__(self, xs):
            cell = as_layer(linen.SimpleCell(2), 2)
            assert cell == SIMPLE
            return LinenLayer(jc.Recurrence(cell), name="rnn")(xs)[0]

    params = random_params(SIMPLE)
    variables = {"params": {"rnn": {"layer": params}}}
    assert_close(filled(jax.eval_shape(Model().init, KEY, XS)), variables)
    assert_close(quick_jit(Model().apply)(variables, XS), by_numpy(params, XS))

    linear = made(lambda rngs: nnx.Linear(2, 2, rngs=rngs))
    model = NNXLayer(as_layer(linear, 2), rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.sgd(1.0), wrt=nnx.Param)
    nnx.jit(lambda m, o: o.update(m, nnx.grad(lambda m: m(XS)[0].sum())(m)))(model, optimizer)
    assert_close(model.layer["bias"][...], linear.bias[...] - 12)


def test_a_module_that_was_made_in_a_transformation_runs_on_given_params():
    def make():
        layer = as_layer(nnx.Linear(2, 2, rngs=nnx.Rngs(0)), 2)
        return NNXLayer(jc.NeuralODE(layer, fixed_steps=1, method=jc.Tsit5()), rngs=nnx.Rngs(0))

    graph, state = nnx.split(model := nnx.eval_shape(make))
    assert jax.eval_shape(lambda s: nnx.merge(graph, s)(XS)[0], state).shape == XS.shape
    abstract = as_layer(nnx.eval_shape(lambda: nnx.Linear(2, 2, rngs=nnx.Rngs(0))), 2)
    for layer in model.wrapped, abstract:
        with pytest.raises(ValueError, match="only the shapes of its weights"):
            jc.setup(KEY, layer)


TRACES = []


class Counted(linen.Module):
    inner: linen.Module

    def __call__(self, x):
        TRACES.append(x)
        return self.inner(x)


def test_equal_linen_modules_share_a_compilation():
    def make(*layers):
        return as_layer(Counted(linen.Sequential(list(layers))), 2)

    first, second = (make(linen.Dense(2), linen.Dense(2)) for _ in range(2))
    params = random_params(first)
    first(params, None, XS)
    TRACES.clear()
    second(params, None, XS)
    assert first == second and hash(first) == hash(second) and not TRACES
    assert first != make(SHARED, SHARED) and first != make(linen.Dense(2), linen.Dense(3))


class Scale(nnx.Module):
    def __init__(self):
        self.weight, self.power = nnx.Param(np.full(2, 2, np.float32)), 1

    def __call__(self, x):
        TRACES.append(x)
        return (x * jnp.broadcast_to(self.weight[...], x.shape)) ** self.power


def test_setup_follows_the_weights_of_an_nnx_module_and_nothing_else_does():
    module = Scale()
    layer = as_layer(module, 2)
    params, _ = jc.setup(KEY, layer)
    assert_close(layer(params, None, XS)[0], 2 * XS)
    assert not jax.make_jaxpr(layer)(params, None, XS).consts
    TRACES.clear()
    nnx.update(module, {"weight": jnp.asarray(np.full(2, 3, np.float32))})
    assert_close(layer(params, None, XS)[0], 2 * XS)
    params, _ = jc.setup(KEY, layer)
    assert_close(layer(params, None, XS)[0], 3 * XS)
    assert not TRACES
    params["weight"].delete()
    assert_close(module.weight[...], np.full(2, 3, np.float32))
    module.power = 2
    with pytest.raises(ValueError, match="call as_layer again"):
        jc.setup(KEY, layer)


def test_a_list_that_an_nnx_module_holds_is_never_stale():
    class Powers(nnx.Module):
        def __init__(self):
            self.powers = [1]

        def __call__(self, x):
            return sum(x**power for power in self.powers)

    layer = as_layer(module := Powers(), 2)
    assert_close(layer({}, None, XS)[0], XS)
    module.powers.append(2)
    assert_close(layer({}, None, XS)[0], XS + XS**2)


def test_pickles_and_saved_params(tmp_path):
    checkpoint = pytest.importorskip("orbax.checkpoint")
    layer = as_layer(nnx.Sequential(Scale(), Scale()), 2)
    with checkpoint.StandardCheckpointer() as saver:
        saver.save(tmp_path / "params", jc.setup(KEY, pickle.loads(pickle.dumps(layer)))[0])
        saver.wait_until_finished()
        params = saver.restore(tmp_path / "params")
    assert_close(pickle.loads(pickle.dumps(layer))(params, None, XS)[0], 4 * XS)
    layer = as_layer(linen.Sequential([Record()]), RECORD)
    assert pickle.loads(pickle.dumps(layer)) == layer


def test_a_bare_module_in_a_chain_warns_and_is_never_stale():
    linear = made(lambda rngs: nnx.Linear(2, 2, rngs=rngs))
    with pytest.warns(UserWarning, match="as_layer"):
        chain = jc.Chain(linear)
    for _ in range(2):
        expected = XS @ np.asarray(linear.kernel[...]) + linear.bias[...]
        for layer in chain, jc.Recurrence(chain):
            assert_close(layer({}, None, XS)[0], expected)
        linear.kernel.set_value(jnp.asarray(linear.kernel[...] + 1))


@pytest.mark.parametrize("owner", [jc.Recurrence, LinenLayer])
def test_a_bare_cell_is_refused_with_both_ways_out(owner):
    with pytest.raises(TypeError, match=r"(?s)as_layer.*from_flax"):
        owner(linen.GRUCell(4))
