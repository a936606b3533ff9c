"""Systems whose dynamics are known, written as a user would write them."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import jaxcells as jc


@dataclasses.dataclass(frozen=True)
class Plain:
    function: Callable
    size: int
    input_size = 1

    def init(self, key, dtype=jnp.float32):
        return {}

    def init_state(self, params):
        return jnp.zeros(self.size)


class Map(Plain, jc.Cell):
    init_state = Plain.init_state

    def step(self, params, state, x):
        state = self.function(state, x[0])
        return state, state


class Flow(Plain, jc.Field):
    init_state = Plain.init_state

    def derivative(self, params, state, x):
        return self.function(state, x[0])


class Decay(Map):
    """A timed cell that also counts its steps."""

    def init_state(self, params):
        return {"count": jnp.zeros((), int), "h": jnp.zeros(self.size)}

    def step(self, params, state, x, *, dt):
        h = self.function(state["h"], dt)
        return h, {"count": state["count"] + 1, "h": h}


def linear(matrix):
    return lambda s, x: jnp.asarray(matrix, s.dtype) @ s + x


def drawn(layer):
    rng = np.random.default_rng(0)
    shapes = jax.eval_shape(lambda: jc.setup(jax.random.key(0), layer)[0])
    return jax.tree.map(lambda v: rng.uniform(-0.7, 0.7, v.shape).astype(v.dtype), shapes)


HENON = Map(lambda s, x: jnp.stack([1 - 1.4 * s[0] ** 2 + s[1], 0.3 * s[0]]), 2)
LORENZ = Flow(
    lambda s, x: jnp.stack(
        [10 * (s[1] - s[0]), s[0] * (28 - s[2]) - s[1], s[0] * s[1] - 8 / 3 * s[2]]
    ),
    3,
)
DECAY = Decay(lambda h, dt: h * jnp.exp(-dt * jnp.array([1.0, 2.0])), 2)
ZERO = np.zeros(1, np.float32)
