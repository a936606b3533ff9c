"""Cells that read tokens, dicts and a memory, as a user would write them."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct

import jaxcells as jc

OBSERVATION = {
    "image": ShapeDtypeStruct((2, 3), jnp.float32),
    "token": ShapeDtypeStruct((), jnp.int32),
}


@dataclasses.dataclass(frozen=True)
class Agent(jc.Cell):
    """It reads an image and a token, and attends to a memory of its sample's own."""

    input_size: Any = dataclasses.field(default_factory=lambda: OBSERVATION)

    def init(self, key, dtype=jnp.float32):
        shapes = {"see": (4, 6), "embed": (5, 4), "start": (4,)}
        return {name: jax.random.normal(key, shape, dtype) / 2 for name, shape in shapes.items()}

    def init_state(self, params):
        return params["start"]

    def step(self, params, h, x, *, memory, gain=1.0):
        read = jax.nn.softmax(memory @ h) @ memory
        h = jnp.tanh(params["see"] @ x["image"].ravel() + params["embed"][x["token"]] + read * gain)
        return h, h


def agent(params, h, image, token, memory, gain=1.0):
    """`Agent` on one sample, in float64."""
    weights = np.exp(memory.astype(float) @ h)
    read = weights @ memory / weights.sum()
    return np.tanh(params["see"] @ image.ravel() + params["embed"][token] + gain * read)


def observations(*axes, seed=0):
    rng = np.random.default_rng(seed)
    image = rng.normal(size=(*axes, 2, 3)).astype(np.float32)
    return {"image": image, "token": rng.integers(5, size=axes).astype(np.int32)}


class Echo(jc.Cell):
    """It outputs its input as integers."""

    def __init__(self, input_size):
        self.input_size = input_size

    def init(self, key, dtype=jnp.float32):
        return {"unused": jnp.ones(1, dtype)}

    def init_state(self, params):
        return jnp.zeros(1)

    def step(self, params, state, x):
        return x.astype(jnp.int32), state
