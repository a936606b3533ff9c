"""The layers and solves that the GPU tests share, each as a function of one pytree."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxcells as jc
from jaxcells.linalg.factor import INVERT_UP_TO
from jaxcells.testing.trial import quick_jit

SMALL, LARGE = 3, INVERT_UP_TO + 1
# XLA multiplies small matrices without cuBLAS, and so never in TF32. These sizes are beyond that.
WIDE, BATCH = 64, 32
STIFF = jc.Rosenbrock23(), jc.Rodas4(), jc.Rodas5P()
METHODS = *STIFF, jc.Tsit5()

# In 32 bits, because the same arrays are closed over with x64 on and then off.
PADDED = {"lengths": np.int32([5, 0, 3]), "resets": np.arange(15).reshape(3, 5) % 4 == 2}
TIMED = {"times": np.float32([0.1, 0.3, 0.3, 0.8, 1.0]), "t0": 0.0}
GRU, LSTM = jc.GRUCell(2, 3), jc.LSTMCell(2, 3)
# A layer, the shape of its input, and its context.
SEQUENCES = {
    "plain": (jc.Recurrence(LSTM), (3, 5, 2), {}),
    "one sequence": (jc.Recurrence(LSTM), (5, 2), {}),
    "padded": (jc.Recurrence(GRU, reverse=True, return_sequence=False), (3, 5, 2), PADDED),
    "checkpoint": (jc.Recurrence(GRU, checkpoint=True, time_major=True), (5, 3, 2), {}),
    "timed": (jc.Recurrence(jc.CfCCell(2, 3)), (3, 5, 2), TIMED),
    "bidirectional": (jc.Bidirectional(GRU, LSTM), (3, 5, 2), {"lengths": PADDED["lengths"]}),
    "parallel, linear": (jc.Recurrence(jc.MinGRUCell(2, 3), parallel=True), (3, 5, 2), PADDED),
    "parallel, Newton": (jc.Recurrence(GRU, parallel=True), (3, 5, 2), PADDED),
    "parallel, wide": (jc.Recurrence(jc.GRUCell(2, 40), parallel=True), (5, 2), {}),
    "wide batch": (jc.Recurrence(jc.LSTMCell(WIDE, WIDE)), (BATCH, 3, WIDE), {}),
    "parallel, wide batch": (
        jc.Recurrence(jc.GRUCell(WIDE, WIDE), parallel=True),
        (BATCH, 3, WIDE),
        {},
    ),
    "deep": (
        jc.Chain(jc.Recurrence(GRU), jc.LayerNorm(3), jc.Dense(3, 2), jc.Recurrence(LSTM)),
        (3, 5, 2),
        {},
    ),
}


class Program(NamedTuple):
    """`function(inputs)`, with inputs in NumPy that float32 holds exactly."""

    function: Callable[[Any], Any]
    inputs: Any

    def with_derivatives(self, forward_mode=True):
        """The program that also gives a `jvp`, and the gradient of a loss."""

        def function(inputs):
            results = {"value": self.function(inputs), "grad": jax.grad(self.loss)(inputs)}
            if forward_mode:
                results["jvp"] = jax.jvp(self.function, (inputs,), (inputs,))[1]
            return results

        return Program(function, self.inputs)

    def loss(self, inputs):
        return sum(jnp.sin(leaf.real).sum() for leaf in jax.tree.leaves(self.function(inputs)))

    def run(self, device, dtype):
        """The results on `device`, from inputs of `dtype`."""
        inputs = jax.tree.map(lambda leaf: leaf.astype(dtype), self.inputs)
        jit = quick_jit if device.platform == "cpu" else jax.jit
        with jax.enable_x64(dtype == np.float64):
            return jit(self.function)(jax.device_put(inputs, device))


def of_layer(layer, shape, context=None):
    """A layer's output and last state, from random params and a random input."""
    rng = np.random.default_rng(0)
    shapes = jax.eval_shape(lambda: jc.setup(jax.random.key(0), layer)[0])
    params = jax.tree.map(lambda leaf: _uniform(rng, leaf.shape), shapes)

    def function(inputs):
        return layer(inputs["params"], None, inputs["x"], **(context or {}))

    return Program(function, {"params": params, "x": _uniform(rng, shape)})


def of_solve(method, size=SMALL, *, batch=None, mass=False, fastest=10.0, **options):
    """dy/dt = rates · (tanh(W y + V sin t) − y), with V in `args` and W closed over."""
    rng, rates = np.random.default_rng(0), np.geomspace(1, fastest, size)
    if mass:
        options["mass_matrix"] = np.eye(size) + 0.25 * np.eye(size, k=1)

    def function(inputs):
        def f(t, y, drive):
            target = jnp.tanh(inputs["weight"] @ y + drive @ jnp.sin(jnp.stack([t, 2 * t])))
            return rates.astype(y.dtype) * (target - y)

        def solve(y0):
            return jc.solve(f, y0, (0.0, 0.4, 1.0), inputs["drive"], method=method, **options).ys

        return (jax.vmap(solve) if batch else solve)(inputs["y0"])

    inputs = {
        "weight": _uniform(rng, (size, size), size**-0.5),
        "drive": _uniform(rng, (size, 2)),
        "y0": _uniform(rng, (batch, size) if batch else (size,)),
    }
    return Program(function, inputs)


def of_sparse_solve(size=70, dae=False, **tolerances):
    """Reaction and diffusion on a ring. As a DAE, every fourth state is at rest at all times."""
    ring = sum(np.roll(np.eye(size), shift, 0) for shift in (-1, 0, 1))
    moves = np.arange(size) % 4 > 0 if dae else np.ones(size, bool)

    def f(t, y, rate):
        return 5 * (jnp.roll(y, 1) + jnp.roll(y, -1) - 2 * y) - y * (1 + rate * y**2) + jnp.sin(t)

    def function(rate):
        options = {"jac_sparsity": ring, "mass_matrix": moves if dae else None, **tolerances}
        return jc.solve(f, jnp.zeros_like(rate), (0.0, 0.4, 1.0), rate, **options).ys

    return Program(function, _uniform(np.random.default_rng(0), size))


def _uniform(rng, shape, bound=0.5):
    return rng.uniform(-bound, bound, shape).astype(np.float32)
