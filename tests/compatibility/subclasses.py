"""A user's classes, as written for 0.1.0 and 0.2.0. Recorded pickles name them, so change none."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

import jaxcells as jc


class Plain(jc.LSTMCell):
    pass


@dataclasses.dataclass(frozen=True)
class Scaled(jc.GRUCell):
    gain: float = 1.0

    def step(self, params, state, x):
        return super().step(params, state, self.gain * x)


class Square(jc.LSTMCell):
    def __init__(self, size, **options):
        super().__init__(size, size, **options)
        self.note = "square"


class PicklesItself(Square):
    def __getstate__(self):
        return dict(vars(self))

    def __setstate__(self, state):
        vars(self).update(state)


class Damped(jc.GRUCell):
    def update(self, params, state, from_x, from_h):
        return super().update(params, state, from_x, from_h) / 2


@dataclasses.dataclass(frozen=True)
class Squashed(jc.GRUCell):
    """Its own step reads its own `activation`."""

    activation: Callable = jnp.sin
    gates: int = 3

    def step(self, params, state, x):
        h = self.activation(state + (params["weight_ih"] @ x).reshape(self.gates, -1).sum(0))
        return h, h


@dataclasses.dataclass(frozen=True)
class Shifted(jc.MinGRUCell):
    shift: float = 0.0

    def step(self, params, state, x):
        return super().step(params, state, x + self.shift)


class Pair(NamedTuple):
    h: jax.Array
    c: jax.Array


class Coupled(jc.GatedCell):
    gates, state_type = 2, Pair

    def update(self, params, state, from_x, from_h):
        f, g = jnp.split(from_x + from_h, 2)
        c = jax.nn.sigmoid(f) * state.c + jnp.tanh(g)
        return Pair(jnp.tanh(c), c)


@dataclasses.dataclass(frozen=True)
class Summed(jc.GatedCell):
    gates: int = 2
    activation: Callable = jnp.tanh

    def update(self, params, h, wx, wh):
        return self.activation((wx + wh).reshape(self.gates, -1).sum(0))


class Average(jc.LinearCell):
    def __init__(self, size, keep):
        super().__init__(size, size)
        self.keep = keep

    def coefficients(self, params, x):
        return self.keep, params["weight_ih"] @ x

    def output(self, params, h, x):
        return h * x


class Decaying(jc.ODERNNCell):
    def __init__(self, cell, **options):
        super().__init__(cell, jnp.negative, method=jc.Tsit5(), fixed_steps=2, **options)


@dataclasses.dataclass(frozen=True)
class Total(jc.Cell):
    input_size: object
    activation: Callable = jnp.tanh

    def init(self, key, dtype=jnp.float32):
        return {"gain": jnp.ones(2, dtype)}

    def init_state(self, params):
        return jnp.zeros(2)

    def step(self, params, h, x):
        return h, self.activation(h + params["gain"] * x)


class Gain(jc.Layer):
    input_size = 2

    def __init__(self, activation):
        self.activation = activation

    def init(self, key, dtype=jnp.float32):
        return {"gain": jnp.ones(2, dtype)}

    def __call__(self, params, state, x):
        return self.activation(params["gain"][None] * x), state


@dataclasses.dataclass(frozen=True)
class Leak(jc.Field):
    input_size: int
    gates: float = 0.5

    def init(self, key, dtype=jnp.float32):
        return {"gain": jnp.ones(2, dtype)}

    def init_state(self, params):
        return jnp.zeros(2)

    def derivative(self, params, state, x):
        return params["gain"] * x - self.gates * state


# The releases ignored the overrides below.


class ReluMethod(jc.LSTMCell):
    def activation(self, z):
        return jax.nn.relu(z)


class HardGates(jc.GRUCell):
    gate_activation = staticmethod(jax.nn.hard_sigmoid)


@dataclasses.dataclass(frozen=True)
class WithField(jc.LSTMCell):
    activation: Callable = jax.nn.relu


class Assigned(jc.GRUCell):
    def __init__(self, activation):
        super().__init__(2, 3)
        object.__setattr__(self, "activation", activation)


class Renamed(jc.GRUCell):
    def update(self, params, h, wx, wh):
        return super().update(params, h, wx, wh) / 2


class UpdatesFirst(Decaying):
    update_first = True
