"""Sequences as plain float64 loops over one sample at a time, and random cases for them."""

import dataclasses

import jax.numpy as jnp
import numpy as np

import jaxcells as jc

STEPS = 5


@dataclasses.dataclass(frozen=True)
class Probe(jc.Cell):
    """A timed cell whose output is not its state, and whose initial state is not zero."""

    input_size: int = 2
    needs_t0: bool = False

    def init(self, key, dtype=jnp.float32):
        return {"weight": jnp.ones((3, self.input_size), dtype), "start": jnp.ones(3, dtype)}

    def init_state(self, params):
        return params["start"]

    def step(self, params, state, x, *, dt):
        h = jnp.tanh(params["weight"] @ x + state * jnp.exp(-dt))
        return h + dt, h

    def _described(self, inner):
        return dataclasses.replace(super()._described(inner), needs_t0=self.needs_t0)


def travel(params, h, xs, times, steps, resets=(), t0=None):
    """`Probe` over `steps` of one sample, in that order: all outputs, the last, and the state."""
    ys, y = np.zeros((len(xs), 3)), np.zeros(3)
    for k in steps:
        if k in resets:
            h, t0 = params["start"], None
        dt = 1 if times is None else 0 if t0 is None else abs(times[k] - t0)
        h = np.tanh(params["weight"] @ xs[k].astype(float) + h * np.exp(-dt))
        y = ys[k] = h + dt
        t0 = None if times is None else times[k]
    return ys, y, h


def random_case(seed, batch, keywords):
    """`(xs, context, keep)`, batch first. Dropped steps hold NaN, and time restarts at resets."""
    rng, full = np.random.default_rng(seed), (*batch, STEPS)
    context = {
        "lengths": rng.integers(0, STEPS + 1, batch),
        "mask": rng.random(full) < rng.uniform(0.3, 1),
        "resets": rng.random(full) < 0.3,
        "times": rng.integers(0, 4, full).cumsum(-1) / 4,
    }
    context = {name: context[name] for name in keywords.split()}
    keep = np.arange(STEPS) < np.asarray(context.get("lengths", STEPS))[..., None]
    keep = np.broadcast_to(keep & context.get("mask", True), full)
    if "times" in context:
        restarts = (keep & context.get("resets", False)).cumsum(-1)
        context["times"] = np.where(keep, context["times"] - 2 * restarts, np.nan)
    xs = np.where(keep[..., None], rng.normal(size=(*full, 2)), np.nan).astype(np.float32)
    return xs, context, keep


def call_batch_first(function, layer, params, state, xs, context):
    """Call `function` in the layout of `layer`, on and for arrays that are batch first."""
    axis = xs.ndim - 2
    if layer.time_major:
        xs = np.moveaxis(xs, axis, 0)
        context = {
            name: np.moveaxis(value, axis, 0) if name in ("mask", "resets", "times") else value
            for name, value in context.items()
        }
    ys, state = function(params, state, xs, **context)
    moved = layer.time_major and layer.return_sequence
    return np.moveaxis(np.asarray(ys), 0, axis if moved else 0), state


class Gains(jc.GatedCell):
    """Its output shows its recurrent dropout: 1 for a dropped unit, and otherwise the gain."""

    def init(self, key, dtype=np.float32):
        size = self.hidden_size
        return {"weight_ih": jnp.zeros((size, self.input_size)), "weight_hh": jnp.eye(size)}

    def init_state(self, params):
        return jnp.ones(self.hidden_size)

    def update(self, params, h, from_x, from_h):
        return jnp.where(from_h == 0, 1, from_h / h)
