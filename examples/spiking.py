"""Train 100 leaky integrate-and-fire neurons to spike first at given times, in a wave.

The gradient is exact: it passes through the time of every spike, with no surrogate.

    python examples/spiking.py
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxcells as jc

NEURONS, END = 100, 1.2
TARGETS = np.linspace(0.4, 1.0, NEURONS)


def leak(t, y, params):
    voltage, current = y
    return params["drive"] + current - voltage, -2 * current


def reset(t, y, params, fired):
    voltage, current = y
    return jnp.where(fired, 0, voltage), current + params["weights"] @ fired.astype(current.dtype)


SPIKES = jc.Event(lambda t, y, params: y[0] > 1, reset, direction=1)


def loss(params):
    rest = jnp.zeros(NEURONS), jnp.zeros(NEURONS)
    options = {"rtol": 1e-6, "events": SPIKES, "max_events": 400}
    sol = jc.solve(leak, rest, [0, END], params, **options)
    (spikes,) = sol.events
    first = jnp.where(spikes.fired, spikes.ts[:, None], END).min(0)
    return jnp.where(sol.ok, jnp.mean((first - TARGETS) ** 2), jnp.nan)


loss_and_gradient = jax.jit(jax.value_and_grad(loss))


def first_params():
    rng = np.random.default_rng(0)
    weights = 0.02 * rng.normal(size=(NEURONS, NEURONS))
    return {"drive": jnp.asarray(rng.uniform(1.8, 2.4, NEURONS)), "weights": jnp.asarray(weights)}


def train(steps):
    """The loss before each step."""
    params, losses = first_params(), []
    rates = {"drive": optax.adam(3e-2), "weights": optax.adam(3e-4)}
    optimiser = optax.multi_transform(rates, {name: name for name in rates})
    state, update = optimiser.init(params), jax.jit(optimiser.update)
    for _ in range(steps):
        value, gradient = loss_and_gradient(params)
        updates, state = update(gradient, state)
        params = optax.apply_updates(params, updates)
        losses.append(float(value))
    return losses


if __name__ == "__main__":
    for step, value in list(enumerate(train(81)))[::10]:
        print(f"step {step:2}: the spikes are off by {value**0.5:.4f}")
