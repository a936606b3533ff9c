"""Cells as a user would write them, and random arrays that cost no compilation."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

import jaxcells as jc


@dataclasses.dataclass(frozen=True)
class Leaky(jc.Cell):
    """A timed cell: h decays towards tanh(gain W x) at rate 1."""

    input_size: int
    hidden_size: int

    def init(self, key, dtype=jnp.float32):
        return {"weight": jax.random.normal(key, (self.hidden_size, self.input_size), dtype)}

    def init_state(self, params):
        return jnp.ones(self.hidden_size)

    def step(self, params, state, x, *, dt, gain=1.0):
        target = jnp.tanh(gain * params["weight"] @ x)
        h = target + (state - target) * jnp.exp(-dt)
        return h, h


def leaky(params, h, x, dt, gain=1.0):
    """`Leaky` on a batch, in float64."""
    target = np.tanh(gain * x.astype(float) @ params["weight"].T)
    return target + (h - target) * np.exp(-np.asarray(dt, float))[..., None]


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def random_params(layer, dtype=np.float32):
    """NumPy params of the layer's shapes, none of them zero."""
    rng = np.random.default_rng(1)
    shapes = jax.eval_shape(lambda: layer.init(jax.random.key(0), jnp.float32))
    return jax.tree.map(lambda s: rng.uniform(-0.8, 0.8, s.shape).astype(dtype), shapes)


def from_random_state(cell, params, xs):
    """A random state's parts, the results of a sequence from it, and the gradients of Σ sin."""
    parts, structure = jax.tree.flatten(jax.eval_shape(cell.init_state, params, xs[:, 0]))
    parts = [normal(*part.shape, seed=i + 1, dtype=float) for i, part in enumerate(parts)]

    def loss(params, parts, xs):
        ys, state = jc.Recurrence(cell)(params, structure.unflatten(parts), xs)
        results = [ys, *jax.tree.leaves(state)]
        return sum(jnp.sin(result).sum() for result in results), results

    gradients, results = jax.jit(jax.grad(loss, (0, 1, 2), has_aux=True))(params, parts, xs)
    return parts, results, gradients


def assert_close(actual, expected, tolerance=2e-6):
    """The same structure, shapes and values, with no NaN."""

    def one(a, b):
        assert np.shape(a) == np.shape(b)
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance, equal_nan=False)

    jax.tree.map(one, actual, expected)
