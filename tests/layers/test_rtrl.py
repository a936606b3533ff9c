"""`RTRL` against backpropagation through time, in float64."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxcells as jc
from jaxcells.testing import check_cell
from jaxcells.testing.trial import quick_jit

pytestmark = pytest.mark.usefixtures("x64")
slow = pytest.mark.slow

KEY = jax.random.key(0)
RNN = jc.RNNCell(2, 3, train_state=True)
XS = np.random.default_rng(0).normal(size=(3, 5, 2))


@dataclasses.dataclass(frozen=True)
class Total(jc.Cell):
    """It is linear in its state, which starts from the input, and it counts its steps."""

    input_size: int = 2

    def init(self, key, dtype=jnp.float32):
        return {"gain": jax.random.normal(key, (2,), dtype)}

    def init_state(self, params, x=None):
        total = params["gain"] ** 2 if x is None else jnp.einsum("i,...i->...i", params["gain"], x)
        return {"sum": total, "steps": jnp.int32(0)}

    def step(self, params, state, x, *, shift=0.0):
        total = state["sum"] + jnp.sin(params["gain"] * x + shift)
        return total, {"sum": total, "steps": state["steps"] + 1}


def params_of(cell):
    return jax.tree.map(lambda a: a + 0.1, cell.init(KEY, jnp.float64))


def loss(y):
    return jnp.sin(y).real.sum()


def assert_same(got, expected, tolerance=1e-10):
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    got, expected = ravel_pytree(got)[0], ravel_pytree(expected)[0]
    assert np.isfinite(expected).all() and expected.any()
    np.testing.assert_allclose(got, expected, rtol=tolerance, atol=tolerance)


def last_step(model, params, xs=XS, *, first=None, online=True, **context):
    """The last step's output and gradient; `online`, the state before it is a constant."""

    def at(params, before):
        keys = {"key": jax.random.fold_in(context["key"], 1)} if "key" in context else {}
        state = jc.Recurrence(model)(before, first, xs[..., :-1, :], **context)[1]
        y = model(params, state, xs[..., -1, :], **context | keys)[0]
        return loss(y), y

    def gradient(params):
        return jax.grad(lambda p: at(p, params if online else p), has_aux=True)(params)

    return quick_jit(gradient)(params)


def assert_exact(cell, model=None, tolerance=1e-10, **options):
    params = params_of(cell)
    got = last_step(model or jc.RTRL(cell), params, **options)
    assert_same(got, last_step(cell, params, online=False, **options), tolerance)


@slow
@pytest.mark.parametrize(
    ("cell", "options"),
    [
        (jc.LSTMCell(2, 3, train_state=True), {"xs": XS[0]}),
        (jc.KroneckerCell(2, 4), {}),
        (jc.CfCCell(2, 3), {"dt": np.array([0.2, 0.5, 0.9])}),
        (Total(), {"shift": jc.PerSample(np.arange(3.0))}),
        (jc.RNNCell(2, 3, recurrent_dropout=0.5), {"sequence_key": KEY}),
        (jc.Zoneout(RNN, 0.4), {"key": KEY}),
        (jc.Chain(jc.Dense(2, 2), jc.Dropout(0.3), RNN, jc.Dense(3, 2)), {"key": KEY}),
        (jc.Chain(jc.RNNCell(2, 2), RNN), {"first": {"layer_0": np.ones(2), "layer_1": None}}),
    ],
    ids=lambda value: repr(value) if isinstance(value, jc.Layer) else "-".join(value),
)
def test_one_step_has_the_gradient_through_all_before(cell, options):
    assert_exact(cell, **options)


@slow
def test_a_cell_that_solves():
    assert_exact(jc.ODECell(jc.CTRNN(2, 2), method=jc.RK4(), fixed_steps=1), xs=XS[0], dt=0.5)


@slow
def test_layers_around_it():
    def around(cell):
        return jc.Chain(jnp.tanh, jc.MixedPrecision(jc.Residual(cell)), jc.Dense(2, 1))

    cell = jc.RNNCell(2, 2)
    assert_exact(around(cell), around(jc.as_cell(jc.Recurrence(jc.RTRL(cell)))))


@slow
def test_flax_modules_inside_and_around():
    linen = pytest.importorskip("flax.linen")
    from jaxcells.interop.flax import LinenCell, as_layer

    assert_exact(jc.Chain(as_layer(linen.Dense(2), 2), RNN))
    module, x = LinenCell(jc.RTRL(jc.RNNCell(2, 3))), XS[:, 0]
    carry = module.initialize_carry(KEY, x.shape)
    variables = module.init(KEY, carry, x)

    def second(variables, before):
        return loss(module.apply(variables, module.apply(before, carry, x)[0], x)[1])

    whole = jax.grad(lambda v: second(v, v))(variables)
    assert_same(jax.grad(second)(variables, variables), whole, 1e-6)


@slow
@pytest.mark.parametrize("options", [{}, {"checkpoint": True, "reverse": True, "parallel": True}])
def test_a_sequence_with_padding_and_resets_counts_nothing_twice(options):
    params, first = params_of(RNN), np.full((3, 3), 0.3)
    lengths, resets = np.array([5, 3, 4]), np.arange(5) == np.array([[2], [9], [0]])
    xs = np.where((np.arange(5) < lengths[:, None])[..., None], XS, np.nan)

    def run(layer, params, first, xs):
        return layer(params, first, xs, lengths=lengths, resets=resets)

    def gradients(layer):
        return quick_jit(jax.grad(lambda *a: loss(run(layer, *a)[0]), (0, 1, 2)))(params, first, xs)

    model, plain = jc.Recurrence(jc.RTRL(RNN), **options), jc.Recurrence(RNN, **options)
    assert_same(gradients(model), gradients(plain))
    slopes = quick_jit(jax.jacfwd(lambda p: run(plain, p, first, xs)[1]))(params)
    assert_same(run(model, params, first, xs)[1].sensitivity, slopes)


@slow
def test_a_chunk_after_a_reset_in_forward_mode():
    params, ended = params_of(RNN), np.array([False, True, False])

    def chunk(cell, params, before):
        state = jc.Recurrence(cell)(before, None, XS[:, :2])[1]
        return jc.Recurrence(cell)(params, jc.reset_state(cell, before, state, ended), XS[:, 2:])[0]

    def slope(function):
        return quick_jit(lambda p: jax.jvp(function, (p,), (p,)))(params)

    assert_same(slope(lambda p: chunk(jc.RTRL(RNN), p, params)), slope(lambda p: chunk(RNN, p, p)))


@slow
def test_a_rollout_under_vmap():
    cell = jc.RNNCell(2, 2)

    def gradients(model):
        gradient = jax.grad(lambda p, x: loss(jc.rollout(model, p, None, x, steps=3)[0]))
        return quick_jit(jax.vmap(gradient, (None, 0)))(params_of(cell), XS[:, 0])

    assert_same(gradients(jc.RTRL(cell)), gradients(cell))


@slow
def test_the_gradient_inside_shard_map_is_summed_once():
    params, model = params_of(RNN), jc.RTRL(RNN)
    mesh = jax.sharding.Mesh(jax.devices()[:3], "batch")

    @functools.partial(jax.shard_map, mesh=mesh, in_specs=(P(), P("batch")), out_specs=P())
    def gradient(params, xs):
        state = jc.Recurrence(model)(params, None, xs[:, :-1])[1]
        return jax.grad(lambda p: loss(model(p, state, xs[:, -1])[0]))(params)

    assert_same(quick_jit(gradient)(params, XS), last_step(RNN, params, online=False)[0])


@slow
def test_a_batch_on_an_explicit_mesh():
    cell, mesh = jc.Zoneout(RNN, 0.4), jax.make_mesh((3,), ("batch",), (AxisType.Explicit,))
    params, model = params_of(cell), jc.RTRL(cell)

    def second(cell, params, before, xs):
        state = cell(before, None, xs[:, 0], key=KEY)[1]
        return loss(cell(params, state, xs[:, 1], key=KEY)[0])

    expected = quick_jit(jax.grad(lambda p: second(cell, p, p, XS)))(params)
    with jax.set_mesh(mesh):
        xs = jax.device_put(XS, P("batch"))
        got = quick_jit(jax.grad(functools.partial(second, model)))(params, params, xs)
    assert_same(jax.device_get(got), expected)


@slow
def test_learning_online_takes_the_same_memory_for_any_length():
    model, params = jc.RTRL(RNN), params_of(RNN)

    def step(carry, x):
        def at(params):
            y, state = model(params, carry[1], x)
            return loss(y), state

        gradient, state = jax.grad(at, has_aux=True)(carry[0])
        return (jax.tree.map(lambda p, g: p - 0.01 * g, carry[0], gradient), state), None

    learn = quick_jit(lambda p, xs: jax.lax.scan(step, (p, model.init_state(p)), xs)[0])
    short, long = (learn.lower(params, np.ones((n, 2))).compile() for n in (10, 10_000))
    assert short.memory_analysis().temp_size_in_bytes == long.memory_analysis().temp_size_in_bytes
    assert np.isfinite(ravel_pytree(short(params, np.ones((10, 2)))[0])[0]).all()


@pytest.mark.parametrize("outer", [jax.jacfwd, jax.jacrev])
@pytest.mark.parametrize("around", [jax.jit, jax.checkpoint])
def test_second_derivatives_in_the_params_are_refused(outer, around):
    model, params = jc.RTRL(Total()), params_of(Total())
    state = jax.eval_shape(model.init_state, params)

    def second(params, state):
        return outer(jax.grad(around(lambda p: model(p, state, XS[0, 0])[0].sum())))(params)

    with pytest.raises(TypeError, match="RTRL: got a derivative of a derivative in the params"):
        jax.eval_shape(second, params, state)


@slow
def test_other_second_derivatives_are_right():
    params = params_of(RNN)

    def last(cell, params, before, x):
        return loss(cell(params, jc.Recurrence(cell)(before, None, XS[0])[1], x)[0])

    def second(function):
        slope = jax.grad(function, 1)
        both = jax.jacfwd(slope, (0, 1)), jax.jacfwd(jax.grad(function), 1)
        return quick_jit(lambda *args: [each(*args) for each in both])(params, XS[1, 0])

    online = second(lambda p, x: last(jc.RTRL(RNN), p, params, x))
    assert_same(online, second(lambda p, x: last(RNN, p, p, x)))


@slow
def test_what_the_state_cannot_give_is_nan():
    model, params, x = jc.RTRL(RNN), params_of(RNN), XS[0, 0]

    def changing(params):
        return loss(model(jax.tree.map(jnp.sin, params), model(params, None, x)[1], x)[0])

    def of_sensitivity(params):
        return model(params, None, x)[1].sensitivity["weight_hh"].sum()

    for function in (changing, of_sensitivity):
        assert np.isnan(quick_jit(jax.grad(function))(params)["weight_hh"]).all()


@slow
def test_samples_that_mix_give_nan():
    cell = jc.Chain(lambda x: x - x.mean(0, keepdims=True), jc.RNNCell(2, 3))
    assert np.isnan(last_step(jc.RTRL(cell), params_of(cell))[0]["layer_1"]["weight_ih"]).all()


def test_a_readout_takes_no_room():
    model = jc.RTRL(jc.Chain(RNN, jc.Dense(3, 7)))
    sensitivity = jax.eval_shape(lambda: model.init_state(model.init(KEY))).sensitivity
    assert sensitivity["layer_0"]["weight_ih"].shape == (3, 3, 2)
    assert sensitivity["layer_1"] == {"weight": None, "bias": None}


@pytest.mark.parametrize(("units", "batch"), [(8192, ()), (64, (10**7,))])
def test_a_sensitivity_too_large_is_refused_with_its_size(units, batch):
    model, x = jc.RTRL(jc.RNNCell(2, units)), jax.ShapeDtypeStruct((*batch, 2), jnp.float32)
    count = units * (units + 4)
    held = math.prod(batch) * units * count * 4 // 2**20
    with pytest.raises(ValueError, match=f"RTRL: .* {units} states to {count} .* is {held} MiB"):
        jax.eval_shape(lambda x: model(model.init(KEY), None, x), x)


ONLINE = jc.RTRL(jc.RNNCell(2, 2))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: jc.RTRL(jc.Recurrence(RNN)), "RTRL: expected a cell, got the sequence layer"),
        (lambda: jc.setup(KEY, jc.RTRL(jc.Dense(2, 2))), "RTRL: expected a cell with a floating"),
        (lambda: jc.RTRL(jc.Residual(ONLINE)), "RTRL: expected a cell without RTRL"),
        (lambda: jc.Zoneout(ONLINE, 0.1), "Put the Zoneout inside the RTRL"),
        (lambda: jc.Bidirectional(ONLINE), "Bidirectional: expected a cell without RTRL"),
        (lambda: jc.Recurrence(ONLINE, fused=True), "fused=True cannot take RTRL"),
        (lambda: jc.setup(KEY, jc.Chain(jc.Dense(2, 2), ONLINE)), "ahead of an RTRL.* got Dense"),
        (lambda: jc.setup(KEY, jc.Chain(ONLINE, ONLINE)), "ahead of an RTRL"),
        (lambda: jc.ODERNNCell(ONLINE, jc.CTRNN(2, 2)), "Put the RTRL around the whole cell"),
        (lambda: jc.Relaxation(ONLINE), "Put the RTRL around the whole cell"),
        (lambda: jc.ode_function(ONLINE), "RTRL"),
        (lambda: jc.state_jacobian(ONLINE, {}, None, XS), "without RTRL"),
        (lambda: check_cell(ONLINE), "without RTRL"),
    ],
)
def test_refusals(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
