"""The Flax wrappers: equal to the bare layer, and trainable with Optax."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from flax.core import freeze

import jaxcells as jc
from jaxcells.interop.flax import LinenCell, LinenLayer, NNXCell, NNXLayer

KEY = jax.random.key(0)
RANDOM = np.random.default_rng(0)
XS = RANDOM.normal(size=(3, 4, 2)).astype(np.float32)
LENGTHS = np.array([4, 1, 3])
KEPT = (np.arange(4) < LENGTHS[:, None])[..., None]
LSTM = jc.LSTMCell(2, 3, train_state=True)
RNN = jc.RNNCell(2, 3)
SPLIT = {"params": False, "dropout": True}


@dataclasses.dataclass(frozen=True)
class Noise(jc.Cell):
    """Outputs a uniform draw when given a key, and zero otherwise."""

    input_size = 2

    def init(self, key, dtype):
        return {}

    def init_state(self, params):
        return jnp.zeros(1)

    def step(self, params, state, x, *, key=None):
        return (state if key is None else jax.random.uniform(key, (1,))), state


def random_params(layer):
    shapes = jax.eval_shape(layer.init, KEY)
    random = np.random.default_rng(1)
    return jax.tree.map(lambda s: random.uniform(-1, 1, s.shape).astype(s.dtype), shapes)


def assert_close(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-6, strict=True)


def nnx_with(wrapper, layer, params):
    graph, state = nnx.split(nnx.eval_shape(lambda: wrapper(layer, rngs=nnx.Rngs(0))))
    nnx.replace_by_pure_dict(state, {"layer": params})
    return nnx.merge(graph, state)


def linen_rnn(cell, params, **options):
    return linen.RNN(LinenCell(cell)).apply({"params": {"cell": {"layer": params}}}, XS, **options)


def nnx_rnn(cell, params, **options):
    return nnx.RNN(nnx_with(NNXCell, cell, params))(XS, **options)


def linen_layer(layer, params, *args, **context):
    return LinenLayer(layer).apply(freeze({"params": {"layer": params}}), *args, **context)


def nnx_layer(layer, params, *args, **context):
    return nnx_with(NNXLayer, layer, params)(*args, **context)


def values_and_gradient(run):
    def loss(params):
        ys, state = run(params)
        return (ys**2).sum() + state.c.sum(), (ys, state)

    return jax.jit(jax.grad(loss, has_aux=True))(random_params(LSTM))


@pytest.fixture(scope="module")
def reversed_lstm():
    layer = jc.Recurrence(LSTM, reverse=True)
    return values_and_gradient(lambda params: layer(params, None, XS, lengths=LENGTHS))


@pytest.mark.slow
@pytest.mark.parametrize("rnn", [linen_rnn, nnx_rnn])
def test_flax_rnn_starts_from_the_trained_state_and_equals_recurrence(rnn, reversed_lstm):
    def run(params):
        options = {"reverse": True, "keep_order": True, "return_carry": True}
        carry, ys = rnn(LSTM, params, seq_lengths=LENGTHS, **options)
        return jnp.where(KEPT, ys, 0), carry

    result = values_and_gradient(run)
    assert_close(result, reversed_lstm)
    assert np.all(result[0]["hidden_state"]) and np.all(result[0]["memory"])


@pytest.mark.parametrize("rnn", [linen_rnn, nnx_rnn])
def test_flax_rnn_continues_from_an_initial_carry(rnn):
    cell = jc.Chain(RNN, jax.nn.relu, jc.Dense(3, 1))
    params = random_params(cell)
    start = {"layer_0": XS[:, :3, 0], "layer_1": None, "layer_2": None}
    carry, ys = jax.jit(lambda p: rnn(cell, p, initial_carry=start, return_carry=True))(params)
    assert_close((ys, carry), jc.Recurrence(cell)(params, start, XS))


@pytest.mark.parametrize("call", [linen_layer, nnx_layer])
def test_layer_equals_the_bare_layer(call):
    layer, params, start = jc.Recurrence(RNN), random_params(RNN), XS[:, :3, 0]
    assert_close(
        call(layer, params, XS, start, lengths=LENGTHS), layer(params, start, XS, lengths=LENGTHS)
    )
    with pytest.raises(TypeError, match="keyword 'dt'"):
        call(layer, params, XS, dt=0.5)


def test_cells_pass_on_their_context():
    class Clock(Noise):
        def step(self, params, state, x, *, dt):
            return state, state + dt

    start = np.ones(1, np.float32)
    linen_cell = LinenCell(Clock()).bind({"params": {"layer": {}}})
    for cell in linen_cell, NNXCell(Clock(), rngs=nnx.Rngs(0)):
        assert_close(cell(start, XS[0, 0], dt=0.5), (start + 0.5, start))


def test_params_keep_their_names_and_shapes_and_take_param_dtype():
    cell, dtype, xs = jc.Chain(LSTM, jc.Dense(3, 1)), jnp.bfloat16, XS.astype(jnp.bfloat16)
    layer = jc.Recurrence(cell)

    def everything():
        rnn = nnx.RNN(NNXCell(cell, rngs=nnx.Rngs(0), param_dtype=dtype))
        module = NNXLayer(layer, rngs=nnx.Rngs(0), param_dtype=dtype)
        ys, of_rnn = linen.RNN(LinenCell(cell, param_dtype=dtype)).init_with_output(KEY, xs)
        assert ys.dtype == rnn(xs).dtype == module(xs)[0].dtype == dtype
        return {"layer": layer.init(KEY, dtype)}, [
            of_rnn["params"]["cell"],
            LinenLayer(layer, param_dtype=dtype).init(KEY, xs)["params"],
            nnx.to_pure_dict(nnx.state(rnn.cell, nnx.Param)),
            nnx.to_pure_dict(nnx.state(module)),
        ]

    expected, found = jax.eval_shape(everything)
    assert found == [expected] * 4


def error(ys):
    """How far the outputs are from the previous input, which only the state can supply."""
    return jnp.mean((ys[:, 1:, 0] - XS[:, :-1, 0]) ** 2)


@pytest.mark.slow
@pytest.mark.parametrize("as_cell", [True, False])
def test_a_linen_model_trains(as_cell):
    class Model(linen.Module):
        @linen.compact
        def __call__(self, xs):
            if as_cell:
                return linen.Dense(1)(linen.RNN(LinenCell(RNN, name="core"))(xs))
            return linen.Dense(1)(LinenLayer(jc.Recurrence(RNN), name="core")(xs)[0])

    model, optimizer = Model(), optax.adam(0.05)

    @jax.jit
    def step(variables, moments):
        loss, gradient = jax.value_and_grad(lambda v: error(model.apply(v, XS)))(variables)
        updates, moments = optimizer.update(gradient, moments)
        return optax.apply_updates(variables, updates), moments, loss

    variables = first = jax.jit(model.init)(KEY, XS)
    moments, losses = optimizer.init(variables), []
    for _ in range(100):
        variables, moments, loss = step(variables, moments)
        losses.append(float(loss))
    assert losses[-1] < 0.05 * losses[0]
    for name, value in variables["params"]["core"]["layer"].items():
        assert np.all(np.asarray(value) != np.asarray(first["params"]["core"]["layer"][name]))


@pytest.mark.slow
@pytest.mark.parametrize("as_cell", [True, False])
def test_an_nnx_model_trains(as_cell):
    class Model(nnx.Module):
        def __init__(self, rngs):
            if as_cell:
                self.core = nnx.RNN(NNXCell(RNN, rngs=rngs))
            else:
                self.core = NNXLayer(jc.Recurrence(RNN), rngs=rngs)
            self.head = nnx.Linear(3, 1, rngs=rngs)

        def __call__(self, xs):
            return self.head(self.core(xs) if as_cell else self.core(xs)[0])

    @nnx.jit
    def step(model, optimizer):
        loss, gradient = nnx.value_and_grad(lambda m: error(m(XS)))(model)
        optimizer.update(model, gradient)
        return loss

    model = Model(nnx.Rngs(0))
    params = (model.core.cell if as_cell else model.core).layer
    first = {name: np.asarray(value[...]) for name, value in params.items()}
    optimizer = nnx.Optimizer(model, optax.adam(0.05), wrt=nnx.Param)
    losses = [float(step(model, optimizer)) for _ in range(100)]
    assert losses[-1] < 0.05 * losses[0]
    for name, value in params.items():
        assert np.all(np.asarray(value[...]) != first[name])


def distinct(*draws):
    values = np.concatenate([np.ravel(draw) for draw in draws])
    return np.all(values > 0) and len(set(values)) == len(values)


def test_linen_draws_keys_from_the_dropout_stream():
    x, variables, rngs = XS[0, 0], {"params": {"layer": {}}}, {"dropout": KEY}
    module, given = LinenLayer(Noise()).bind(variables, rngs=rngs), Noise()({}, None, x, key=KEY)
    assert distinct(module(x)[0], module(x)[0], given[0])
    assert_close(module(x, key=KEY), given)
    assert not np.any(module(x, key=KEY, deterministic=True)[0])
    assert not np.any(LinenLayer(Noise()).apply(variables, x)[0])
    off = LinenLayer(Noise(), deterministic=True).bind(variables, rngs=rngs)
    assert not np.any(off(x)[0]) and distinct(off(x, deterministic=False)[0])


def test_linen_rnn_needs_the_dropout_stream_split():
    cell, rngs = LinenCell(Noise(), deterministic=False), {"dropout": KEY}
    variables = jax.jit(linen.RNN(cell).init)(KEY, XS[0])
    assert distinct(linen.RNN(cell, split_rngs=SPLIT).apply(variables, XS[0], rngs=rngs))
    with pytest.raises(ValueError, match="split_rngs"):
        linen.RNN(cell).apply(variables, XS[0], rngs=rngs)


def test_nnx_draws_keys_until_eval():
    x, module = XS[0, 0], NNXLayer(Noise(), rngs=nnx.Rngs(0))
    assert distinct(module(x)[0], module(x)[0])
    assert_close(module(x, key=KEY), Noise()({}, None, x, key=KEY))
    assert not np.any(nnx.view(module, deterministic=True)(x)[0])
    module.eval()
    assert not np.any(module(x)[0]) and not np.any(module(x, key=KEY)[0])
    module.train()
    assert distinct(module(x)[0])


def test_nnx_rnn_draws_a_key_for_each_step_and_call():
    rnn, run = nnx.RNN(NNXCell(Noise(), rngs=nnx.Rngs(0))), nnx.jit(lambda m: m(XS[0]))
    assert distinct(run(rnn), run(rnn))
    rnn.eval()
    assert not np.any(run(rnn))


def test_nnx_without_a_dropout_stream():
    module = NNXLayer(Noise(), rngs=nnx.Rngs(params=0))
    assert not np.any(module(XS[0, 0])[0])
    module.train()
    with pytest.raises(ValueError, match="deterministic=False but no key"):
        module(XS[0, 0])


def test_an_unbound_linen_cell_gives_only_an_untrained_carry():
    zeros = np.zeros((5, 3), np.float32)
    carry = LinenCell(jc.LSTMCell(2, 3)).initialize_carry(KEY, (5, 2))
    assert_close(carry, jc.LSTMState(zeros, zeros))
    for cell in LSTM, jc.Chain(RNN, jc.GRUCell(3, 3, train_state=True)):
        with pytest.raises(ValueError, match="unbound"):
            LinenCell(cell).initialize_carry(KEY, (5, 2))


def test_a_carry_that_reads_the_withheld_input_is_nan():
    class FromInput(Noise):
        def init_state(self, params, x=None):
            return jnp.zeros(1) if x is None else x[..., :1]

    assert np.isnan(NNXCell(FromInput(), rngs=nnx.Rngs(0)).initialize_carry((2,))).all()


def test_bad_input():
    rngs, x = nnx.Rngs(0), XS[:, 0]
    cell = NNXCell(Noise(), rngs=rngs)
    for call, message in [
        (lambda: LinenLayer(linen.Dense(2)), "LinenLayer: expected a jaxcells layer"),
        (lambda: NNXLayer(jc.Relaxation(RNN), rngs=rngs), "needs ODECell"),
        (lambda: LinenCell(jc.Recurrence(RNN)), "Wrap that in LinenLayer"),
        (lambda: NNXCell(jc.Recurrence(RNN), rngs=rngs), "Wrap that in NNXLayer"),
        (lambda: NNXCell(RNN, rngs=KEY), "must be an nnx.Rngs"),
        (lambda: NNXCell(RNN, rngs=rngs, param_dtype=jnp.int32), "must be floating"),
        (lambda: cell(None, x, deterministic="no"), "True or False"),
        (lambda: cell.initialize_carry((2,), carry_init=jax.nn.initializers.ones), "carry_init"),
        (lambda: linen_rnn(LSTM, random_params(LSTM), initial_carry=(x, x)), "plain tuple"),
    ]:
        with pytest.raises(TypeError, match=message):
            call()
    with pytest.raises(ValueError, match=r"\(\*batch, 2\), got \(3, 5\)"):
        cell.initialize_carry((3, 5))


def test_nnx_takes_imported_params():
    layer = jc.Chain(jc.Recurrence(RNN), jnp.tanh)
    params = random_params(layer)
    module = NNXLayer(layer, params=freeze({"layer_0": params["layer_0"]}))
    assert_close(module(XS), layer(params, None, XS))
    assert_close(nnx.to_pure_dict(nnx.state(module))["layer"]["layer_0"], params["layer_0"])

    params = params["layer_0"]
    narrow = jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16), params)
    for options in {"params": narrow}, {"params": params, "param_dtype": jnp.bfloat16}:
        assert NNXCell(RNN, **options).layer["weight_ih"].dtype == jnp.bfloat16
    with pytest.raises(ValueError, match=r"NNXCell: expected params .*got \['layer/"):
        NNXCell(RNN, params={"layer": params})
    with pytest.raises(ValueError, match=r"'weight_ih'\] of shape \(3, 2\), got \(2, 3\)"):
        NNXCell(RNN, params=params | {"weight_ih": params["weight_ih"].T})
    with pytest.raises(TypeError, match="left out if params are given"):
        NNXLayer(RNN)


@pytest.mark.parametrize("kind", ["linen", "nnx"])
def test_initial_state_is_a_first_carry_for_a_scan(kind):
    params = random_params(LSTM)
    narrow = jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16), params)
    if kind == "nnx":
        module = NNXLayer(LSTM, params=narrow)
        first = module.initial_state(XS[:, 0])
    else:
        module = LinenLayer(LSTM).bind(variables := {"params": {"layer": narrow}})
        first = LinenLayer(LSTM).apply(variables, XS[:, 0], method="initial_state")
    state, ys = jax.lax.scan(lambda state, x: module(x, state)[::-1], first, XS.swapaxes(0, 1))
    assert_close((ys.swapaxes(0, 1), state), jc.Recurrence(LSTM)(narrow, None, XS))


@dataclasses.dataclass(frozen=True)
class Total(jc.Cell):
    """Adds up all of its input, and a keyword."""

    input_size: object

    def init(self, key, dtype):
        return {}

    def init_state(self, params):
        return jnp.ones(1)

    def step(self, params, state, x, *, extra=0):
        state += sum(leaf.sum() for leaf in jax.tree.leaves(x)) + extra
        return state, state


ID = jax.ShapeDtypeStruct((), jnp.int32)
IDS = RANDOM.integers(9, size=(3, 4)).astype(np.int32)
IMAGES = RANDOM.normal(size=(3, 4, 2, 2)).astype(np.float32)


@pytest.mark.parametrize(("size", "xs"), [((2, 2), IMAGES), (ID, IDS)], ids=["images", "ids"])
def test_flax_rnn_takes_images_and_ids(size, xs):
    def both(xs):
        rnn = linen.RNN(LinenCell(Total(size))).bind({"params": {"cell": {"layer": {}}}})
        return rnn(xs), nnx.RNN(NNXCell(Total(size), params={}))(xs)

    expected = 1 + xs.reshape(3, 4, -1).sum(2, keepdims=True).cumsum(1).astype(np.float32)
    assert_close(jax.jit(both)(xs), (expected, expected))


def test_flax_rnn_reverses_time_major_ids_by_their_lengths():
    options = {"time_major": True, "reverse": True, "seq_lengths": np.array([3, 1, 2])}
    cell, ids = Total(ID), IDS[:, :3]

    def both(ids):
        rnn = linen.RNN(LinenCell(cell)).bind({"params": {"cell": {"layer": {}}}})
        return rnn(ids, **options), nnx.RNN(NNXCell(cell, params={}))(ids, **options)

    for ys in jax.jit(both)(ids):
        assert np.array_equal(np.asarray(ys)[0, :, 0], 1 + ids[[2, 0, 1], [0, 1, 2]])


def test_all_four_take_a_dict_and_per_sample_but_flax_rnn_does_not():
    cell = Total({"id": ID, "image": jax.ShapeDtypeStruct((2, 2), jnp.float32)})
    xs, extra = {"id": IDS, "image": IMAGES}, jc.PerSample(XS[:, 0, 0])
    x, variables = jax.tree.map(lambda leaf: leaf[:, 0], xs), {"params": {"layer": {}}}
    expected = 1 + (IDS + IMAGES.sum((2, 3)) + XS[:, 0, :1]).cumsum(1)[..., None].astype("f")
    layer = jc.Recurrence(cell)
    for module in LinenLayer(layer).bind(variables), NNXLayer(layer, params={}):
        assert_close(module(xs, module.initial_state(xs), extra=extra)[0], expected)
    for module in LinenCell(cell).bind(variables), NNXCell(cell, params={}):
        assert_close(module(None, x, extra=extra)[1], expected[:, 0])
    for call in [
        lambda: linen.RNN(LinenCell(cell)).init(KEY, xs),
        lambda: nnx.RNN(NNXCell(cell, params={}))(IMAGES),
        lambda: NNXCell(cell, params={}).initialize_carry((3,)),
    ]:
        with pytest.raises(TypeError, match=r"single array.*Layer\(jc.Recurrence"):
            call()


def test_a_carry_that_reads_withheld_ids_is_nan():
    class FromId(Total):
        def init_state(self, params, x=None):
            return jnp.zeros(1) if x is None else x[..., None].astype(float)

    assert np.isnan(NNXCell(FromId(ID), params={}).initialize_carry((2,))).all()
