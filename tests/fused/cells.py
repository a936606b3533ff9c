"""Cells of one's own, and a comparison of a fused layer with the scan."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import sigmoid

import jaxcells as jc
from jaxcells.testing.trial import quick_jit


class Janet(jc.GatedCell):
    gates = 2

    def update(self, params, state, from_x, from_h):
        s, c = jnp.split(from_x + from_h, 2)
        return sigmoid(s) * state + (1 - sigmoid(s - 1)) * jnp.tanh(c)


class Trio(NamedTuple):
    h: jax.Array
    fast: jax.Array
    slow: jax.Array


class Awkward(jc.GatedCell):
    """Five drives, three parts, params for each unit and for all, and a row of constants.

    It is NaN where everything is 0, as it is in the lanes that pad a vector.
    """

    gates, state_type = 3, Trio

    def init(self, key, dtype=jnp.float32):
        own = {"gain": jnp.ones((), dtype), "leak": jnp.ones((2, self.hidden_size), dtype)}
        return super().init(key, dtype) | own

    def update(self, params, state, from_x, from_h):
        (a, b, c), (d, e, f) = from_x.reshape(3, -1), from_h.reshape(3, -1)
        keep, size = (
            sigmoid(params["leak"]),
            jax.lax.stop_gradient(params["leak"][0] / params["leak"][0]),
        )
        fast = keep[0] * state.fast + jax.nn.softplus(a + d) * jnp.tanh(b * e) * size
        slow = keep[1] * state.slow + jnp.sin(c) * sigmoid(f * params["gain"])
        ramp = np.linspace(0.5, 1, self.hidden_size, dtype=np.float32)
        return Trio(jnp.tanh(fast * ramp - slow), fast, slow)


class Normalised(jc.GatedCell):
    """Sums over the units of every kind, with a scalar param on either side of one."""

    gates = 2

    def init(self, key, dtype=jnp.float32):
        return super().init(key, dtype) | dict.fromkeys(("gain", "floor"), jnp.ones((), dtype))

    def update(self, params, state, from_x, from_h):
        drive = (from_x + from_h).reshape(2, -1) * (1 + params["gain"])
        z, n = drive / jnp.sqrt((drive**2).mean(-1, keepdims=True) + 1 + params["floor"] ** 2)
        return sigmoid(z) * state + jnp.tanh(n - n.mean()) / (1 + state @ state + from_h.var())


def regularised(*sizes, **options):
    return jc.Zoneout(jc.LSTMCell(*sizes, layer_norm=True, recurrent_dropout=0.3, **options), 0.2)


CELLS = {"LSTM": jc.LSTMCell, "GRU": jc.GRUCell, "Janet": Janet, "Awkward": Awkward}


def drawn(rng, shapes, scale=1.0):
    return jax.tree.map(lambda s: scale * rng.uniform(-1, 1, s.shape).astype(np.float32), shapes)


def random_case(rng, kind, sizes=(1, 2, 3, 5, 7, 13, 17, 37)):
    """A fused layer, its `(params, state, xs)` and its context, with random sizes and options."""
    batch, steps, inputs, hidden = (int(rng.choice(sizes)) for _ in range(4))

    def flag():
        return bool(rng.integers(2))

    cell = kind(inputs, hidden, use_bias=flag(), train_state=flag())
    names = "reverse", "time_major", "checkpoint", "return_sequence"
    layer = jc.Recurrence(cell, fused=True, **{name: flag() for name in names})
    shape = (steps, batch) if layer.time_major else (batch, steps)
    xs = rng.normal(size=(*shape, inputs)).astype(np.float32)
    params = drawn(rng, jax.eval_shape(cell.init, jax.random.key(0)), (inputs + hidden) ** -0.5)
    state = drawn(rng, jax.eval_shape(layer.init_state, params, xs)) if flag() else None
    context = {
        "lengths": rng.integers(steps + 1, size=batch),
        "mask": rng.random(shape) < 0.8,
        "resets": rng.random(shape) < 0.2,
    }
    return layer, (params, state, xs), {name: value for name, value in context.items() if flag()}


def value_and_gradient(layer, context):
    """A function of `(params, state, xs)`: the results, and the gradient of a loss on them all."""

    def loss(inputs):
        results = layer(*inputs, **context)
        return sum(jnp.sin(leaf + 1).sum() for leaf in jax.tree.leaves(results)), results

    return lambda inputs: jax.grad(loss, has_aux=True)(inputs)[::-1]


def tangents(layer, context, directions):
    """A function of `(params, state, xs)`: the results' tangents in some random directions."""

    def function(inputs):
        shapes = jax.tree.map(lambda leaf: np.empty((directions, *leaf.shape)), inputs)
        push = functools.partial(jax.jvp, lambda inputs: layer(*inputs, **context), (inputs,))
        return jax.vmap(lambda t: push((t,))[1])(drawn(np.random.default_rng(0), shapes))

    return function


def assert_close(got, expected, tolerance=2e-5):
    assert jax.tree.structure(got) == jax.tree.structure(expected)
    for (path, a), b in zip(jax.tree.leaves_with_path(got), jax.tree.leaves(expected), strict=True):
        scale = np.abs(np.asarray(b)[np.isfinite(b)]).max(initial=1)
        np.testing.assert_allclose(a, b, 0, tolerance * scale, err_msg=jax.tree_util.keystr(path))


def compare(layer, inputs, context, directions=0):
    """Require the scan's results and gradients, and its tangents in so many directions."""

    def derivatives(layer, inputs):
        pushed = tangents(layer, context, directions)(inputs) if directions else None
        return value_and_gradient(layer, context)(inputs), pushed

    layers = layer, dataclasses.replace(layer, fused=False)
    both = quick_jit(lambda inputs: [derivatives(each, inputs) for each in layers])
    assert_close(*both(inputs))
