"""A batch sharded over four devices: the same numbers, sharded results, and nothing gathered."""

import contextlib
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxcells as jc

WAYS = ("automatic", "explicit", "shard_map")
WEIGHT = np.float32([[-1, 0.5], [0.2, -2]])
X = np.random.default_rng(0).uniform(0.2, 1.5, (8, 2)).astype(np.float32)
XS = np.random.default_rng(1).uniform(0.2, 1.5, (8, 3, 2)).astype(np.float32)
CHEAP = {"method": jc.Tsit5(), "fixed_steps": 1}
ADJOINT = {"method": jc.Tsit5(), "adjoint": jc.InterpolatingAdjoint()}
EVENTS = [
    jc.Event(lambda t, y, _: y[0] - 0.6, lambda t, y, _: y + 0.2, direction=-1),
    jc.Jumps([0.5], lambda t, y, _, i: 2 * y),
]


def decay(weight, x, y):
    return jax.nn.softplus(y.reshape(-1, 2) @ weight).ravel() - x[0] * y


@jax.custom_jvp
def doubled_slope(y):
    return y


doubled_slope.defjvp(lambda primals, tangents: (doubled_slope(*primals), 2 * tangents[0]))


def control_flow(weight, x, y):
    y = jax.lax.scan(lambda y, _: (jnp.tanh(weight @ doubled_slope(y)), None), y, length=2)[0]
    y = jax.lax.cond(x[0] > 0.8, lambda: y * x, lambda: -y)
    return jax.checkpoint(lambda y: y.at[jnp.argmax(x)].add(1.0))(y)


def solves(slope=decay, copies=1, own_end=False, **options):
    """A solve for each sample, whose `f` closes over a shared weight and over the sample."""

    def one(weight, x):
        ts = jnp.float32([0, 0.3, 1]) * (1 + x[1] if own_end else 1)
        y0 = jnp.tile(x, copies)
        return jc.solve(lambda t, y, _: slope(weight, x, y), y0, ts, **options).ys

    return jax.vmap(one, (None, 0)), WEIGHT, X


def layer(model, x, **context):
    def function(params, x):
        return model(params, None, x, **{name: of(x) for name, of in context.items()})[0]

    return function, jax.device_get(jax.jit(model.init)(jax.random.key(0))), x


def timed(cell):
    return layer(jc.Recurrence(cell), XS, times=lambda xs: xs[..., 0].cumsum(1), t0=lambda xs: 0.0)


CASES = {
    "recurrence": lambda: layer(jc.Recurrence(jc.GRUCell(2, 3)), XS, mask=lambda x: x[..., 0] < 1),
    "adaptive": lambda: solves(method=jc.Tsit5()),
    "factored": lambda: solves(copies=13, fixed_steps=1),
    "control_flow": lambda: solves(control_flow, **CHEAP),
    "stiff": solves,
    "stops": lambda: solves(own_end=True, stops=[0.5, 0.2], **CHEAP),
    "mass": lambda: solves(mass_matrix=np.diag([1.0, 2]), method=jc.Rosenbrock23(), fixed_steps=1),
    "events": lambda: solves(method=jc.Tsit5(), events=EVENTS),
    "switch": lambda: solves(lambda w, x, y: jnp.where(y > 0.5, -x, w[0, 0] * y), **CHEAP),
    "adjoint": lambda: solves(**ADJOINT),
    "adjoint_of_args": lambda: layer(jc.NeuralODE(jc.Dense(2, 2), **ADJOINT), X),
    "ode_cell": lambda: timed(jc.ODECell(jc.Relaxation(jc.RNNCell(2, 3)), **CHEAP)),
    "ode_rnn": lambda: timed(jc.ODERNNCell(jc.RNNCell(2, 3), jc.Dense(3, 3), **CHEAP)),
    "neural_ode": lambda: layer(jc.NeuralODE(jc.Dense(2, 2), **CHEAP), X),
}


def value(function):
    return lambda params, x: (function(params, x), None)


def gradient(function):
    def both(params, x):
        y, pullback = jax.vjp(function, params, x)
        of_params, of_x = pullback(jnp.cos(y))
        return (y, of_x), of_params

    return both


def tangent(function):
    return lambda *args: (jax.jvp(function, args, args), None)


def second_derivative(function):
    return gradient(lambda params, x: gradient(function)(params, x)[0][1])


@contextlib.contextmanager
def sharded(way, name, transform):
    """A function that returns `(batched, shared)`, its sharded arguments, and their mesh."""
    function, params, x = CASES[name]()
    kind = AxisType.Auto if way == "automatic" else AxisType.Explicit
    mesh = jax.make_mesh((4,), ("batch",), (kind,), devices=jax.devices("cpu"))
    if way == "shard_map":
        function = jax.shard_map(function, in_specs=(P(), P("batch")), out_specs=P("batch"))
    args = jax.device_put((params, x), (NamedSharding(mesh, P()), NamedSharding(mesh, P("batch"))))
    with contextlib.nullcontext() if way == "not_current" else jax.set_mesh(mesh):
        yield jax.jit(transform(function)), args


@functools.cache
def on_one_device(name, transform):
    function, *args = CASES[name]()
    return jax.device_get(jax.jit(transform(function))(*args))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "transform", "way"),
    [
        *(("recurrence", gradient, way) for way in WAYS),
        *(("adaptive", gradient, way) for way in WAYS),
        ("factored", value, "explicit"),
        ("control_flow", tangent, "explicit"),
        ("ode_cell", value, "explicit"),
    ],
)
def test_same_numbers_with_nothing_gathered(name, transform, way):
    expected = on_one_device(name, transform)
    with sharded(way, name, transform) as (function, args):
        compiled = function.lower(*args).compile()
        got = compiled(*args)
    assert not re.findall("all-gather|all-to-all|collective-permute", compiled.as_text())
    for leaf in jax.tree.leaves(got[0]):
        assert leaf.sharding.shard_shape(leaf.shape) == (2, *leaf.shape[1:])
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        assert np.isfinite(b).all()
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "transform", "way"),
    [
        ("stiff", tangent, "explicit"),
        ("factored", gradient, "explicit"),
        ("stops", gradient, "explicit"),
        *((name, gradient, way) for name in ("events", "switch") for way in WAYS[1:]),
        ("mass", value, "explicit"),
        ("adjoint", gradient, "explicit"),
        ("adjoint_of_args", gradient, "shard_map"),
        ("ode_rnn", gradient, "explicit"),
        ("ode_rnn", value, "shard_map"),
        ("ode_rnn", value, "not_current"),
        ("neural_ode", second_derivative, "explicit"),
        ("neural_ode", tangent, "shard_map"),
    ],
)
def test_results_have_sharded_types(name, transform, way):
    with sharded(way, name, transform) as (function, args):
        batched, shared = function.eval_shape(*args)
    assert {leaf.sharding.spec[0] for leaf in jax.tree.leaves(batched)} == {"batch"}
    assert not any(any(leaf.sharding.spec) for leaf in jax.tree.leaves(shared))


def test_adjoint_refuses_a_shared_closure_inside_shard_map():
    with (
        sharded("shard_map", "adjoint", gradient) as (function, args),
        pytest.raises(TypeError, match="Pass it in args"),
    ):
        function.eval_shape(*args)
