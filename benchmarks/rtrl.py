"""`jc.RTRL` against the same recursion written by hand, and on the Add task.

The Add task has lags of 6 and 10, and is scored over the last tenth of the steps. Plain gradient
descent, at a rate of 0.03, was chosen on seed 0, where Adam at a constant rate was unstable.
"""

import argparse
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

import jaxcells as jc
from benchmarks.timing import environment, medians, milliseconds, table

STEPS = 200
LAGS = 6, 10
ADD_RATE = 0.03


def descended(params, gradient, rate):
    """The params after a step of gradient descent."""
    return jax.tree.map(lambda p, g: p - rate * g, params, gradient)


def by_rtrl(cell, rate, params, xs, targets):
    """The params after a step of gradient descent at each input, and the last gradient."""
    model = jc.RTRL(cell)

    def loss(params, state, x, target):
        y, state = model(params, state, x)
        return ((y - target) ** 2).sum(), state

    def step(carry, example):
        params, state, _ = carry
        gradient, state = jax.grad(loss, has_aux=True)(params, state, *example)
        return (descended(params, gradient, rate), state, gradient), None

    start = params, model.init_state(params), params
    return jax.lax.scan(step, start, (xs, targets))[0][::2]


def by_hand(cell, rate, params, xs, targets):
    """The same with both Jacobians by `jacrev`, and then S ← J S + P on one matrix."""
    theta, unravel = ravel_pytree(params)

    def advance(theta, h, x):
        return cell(unravel(theta), h, x)

    def step(carry, example):
        (theta, h, sensitivity, _), (x, target) = carry, example
        (direct, jacobian), h = jax.jacrev(advance, (0, 1), has_aux=True)(theta, h, x)
        sensitivity = jacobian @ sensitivity + direct
        gradient = 2 * (h - target) @ sensitivity
        return (theta - rate * gradient, h, sensitivity, gradient), None

    h = cell.init_state(params)
    start = theta, h, jnp.zeros((len(h), len(theta))), theta
    theta, _, _, gradient = jax.lax.scan(step, start, (xs, targets))[0]
    return unravel(theta), unravel(gradient)


def speed(inputs, units):
    """A row of the table of times, after checking that both ways agree."""
    cell, keys = jc.GRUCell(inputs, units), jax.random.split(jax.random.key(0), 3)
    xs = jax.random.normal(keys[1], (STEPS, inputs))
    args = cell.init(keys[0]), xs, jax.random.uniform(keys[2], (STEPS, units))
    calls = {
        way: functools.partial(jax.jit(functools.partial(way, cell, 0.01)), *args)
        for way in (by_rtrl, by_hand)
    }
    np.testing.assert_allclose(*(ravel_pytree(call())[0] for call in calls.values()), atol=1e-4)
    ours, hand = medians(calls, budget=2).values()
    return f"`{cell}`", milliseconds(ours), milliseconds(hand), f"{ours / hand:.2f}×"


def add_task(seed, steps):
    """The mean cross-entropy over the last tenth of the steps, and that of a perfect answer.

    The task is from Marschall, Cho and Savin (2020). The inputs are random bits, and the label is
    the probability 0.5 + 0.5 x[t − 6] − 0.25 x[t − 10]. Each step is scored before it is learned.
    """
    data_key, key = jax.random.split(jax.random.key(seed))
    bits = jax.random.bernoulli(data_key, shape=(steps,)).astype(jnp.float32)
    chance = 0.5 + 0.5 * jnp.roll(bits, LAGS[0]) - 0.25 * jnp.roll(bits, LAGS[1])
    xs, labels = (jnp.stack([a, 1 - a], -1) for a in (bits, chance))

    model = jc.Chain(jc.RTRL(jc.RNNCell(2, 32)), jc.Dense(32, 2))
    params = model.init(key)

    def loss(params, state, x, label):
        logits, state = model(params, state, x)
        return optax.softmax_cross_entropy(logits, label), state

    def step(carry, example):
        (value, state), gradient = jax.value_and_grad(loss, has_aux=True)(*carry, *example)
        return (descended(carry[0], gradient, ADD_RATE), state), value

    losses = jax.lax.scan(step, (params, model.init_state(params)), (xs, labels))[1]
    entropies = jax.scipy.special.entr(labels).sum(-1)
    return [float(values[-steps // 10 :].mean()) for values in (losses, entropies)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3, help="runs of the Add task")
    parser.add_argument("--steps", type=int, default=150_000, help="steps of each run")
    options = parser.parse_args()

    print(environment(), end="\n\n")
    header = f"cell, {STEPS} steps", "`RTRL`, ms", "by hand, ms", "time over that by hand"
    print(table(header, [speed(4, units) for units in (8, 16, 32)]), end="\n\n", flush=True)
    rows = [
        (seed, *(f"{value:.4f}" for value in add_task(seed, options.steps)))
        for seed in range(options.seeds)
    ]
    print(table(("seed", "cross-entropy", "floor on the same steps"), rows))


if __name__ == "__main__":
    main()
