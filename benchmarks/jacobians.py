"""`state_jacobian` against `vmap(jacfwd)` on Flax's cells: python -m benchmarks.jacobians

For the LSTM, Flax has the faster of `LSTMCell` and `OptimizedLSTMCell`. Our closed form scales the
rows of `weight_hh`, which takes O(H²) operations where forward mode takes O(H³). Memory then limits
it.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen

import jaxcells as jc
from benchmarks import timing
from benchmarks.flax_weights import flax_variables

INPUTS = 16
SIZES = ((32, 64), (1, 512))  # batch, hidden size


def lstm_step(module, weights, vector, x):
    """Flax's step on one vector, h and then c."""
    h, c = jnp.split(vector, 2)
    (c, h), _ = module.apply(weights, (c, h), x)
    return jnp.concatenate([h, c])


def gru_step(module, weights, h, x):
    """Flax's step."""
    return module.apply(weights, h, x)[0]


CELLS = {
    "LSTM": (jc.LSTMCell, (linen.LSTMCell, linen.OptimizedLSTMCell), lstm_step),
    "GRU": (jc.GRUCell, (linen.GRUCell,), gru_step),
}


def row(name, batch, size):
    """One row of the table, against the faster of Flax's cells."""
    ours, modules, step = CELLS[name]
    cell, rng = ours(INPUTS, size), np.random.default_rng(0)
    params, sample = jc.setup(jax.random.key(0), cell)
    state = jax.tree.map(lambda _: jnp.float32(rng.uniform(-1, 1, (batch, size))), sample)
    x = jnp.float32(rng.normal(size=(batch, INPUTS)))
    vector, weights = jnp.concatenate(jax.tree.leaves(state), 1), flax_variables(name, params)

    closed = jax.jit(functools.partial(jc.state_jacobian, cell))
    calls = {"ours": functools.partial(closed, params, state, x)}
    for module in modules:
        forward = jax.vmap(jax.jacfwd(functools.partial(step, module(size)), 1), (None, 0, 0))
        calls[module] = functools.partial(jax.jit(forward), weights, vector, x)
        np.testing.assert_allclose(calls["ours"](), calls[module](), atol=1e-5)
    # No method can be faster than writing an array of the result's size.
    calls["fill"] = functools.partial(jax.jit(lambda v: v[:, :, None] + v[:, None, :]), vector)
    # In turns, each call empties the processor's caches for the next. Repeated, they stay warm.
    in_turns = timing.medians(calls, budget=0.6)
    repeated = {key: timing.medians({0: call}, budget=0.15)[0] for key, call in calls.items()}
    return name, batch, size, *compared(in_turns), *compared(repeated)


def compared(times):
    """Our time, our speed over Flax, and the time to fill an array."""
    own, fill = times.pop("ours"), times.pop("fill")
    peer = min(times.values())
    return timing.milliseconds(own), f"{peer / own:.1f}×", timing.milliseconds(fill)


def main():
    """Print the table."""
    rows = [row(name, *sizes) for name in CELLS for sizes in SIZES]
    print(timing.environment("flax"), end="\n\n")
    ways = [(f"{way}, ms", "speed", "fill, ms") for way in ("in turns", "repeated")]
    print(timing.table(("cell", "batch", "H", *ways[0], *ways[1]), rows))


if __name__ == "__main__":
    main()
