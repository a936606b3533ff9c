"""A continuous-time LSTM that names the speaker. Time is measured in frames."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxcells as jc
from jaxcells.core.types import Params
from jaxcells.demo.data import CHANNELS, SPEAKERS, Recordings

UNITS = 24
STEPS_PER_FRAME = 3
MAX_GAIN = 1.0

# Time constants that span four decades make the field stiff. The memory cells are the slow ones:
# a fast c would add up its input many times in a frame.
FIELD = jc.Relaxation(
    jc.LSTMCell(CHANNELS, UNITS),
    tau=jc.LSTMState(h=np.logspace(-3, 0, UNITS), c=np.logspace(0, 1, UNITS)),  # type: ignore[arg-type]
    train_tau=True,
)
CELL = jc.ODECell(FIELD, method=jc.Rosenbrock23(), fixed_steps=STEPS_PER_FRAME)
RNN = jc.Recurrence(CELL)
READOUT = jc.Dense(UNITS, SPEAKERS)


@jax.jit
def init(key: Array) -> Params:
    """Draw the params of the field and of the readout."""
    field_key, readout_key = jax.random.split(key)
    return {"field": jc.setup(field_key, RNN)[0], "readout": jc.setup(readout_key, READOUT)[0]}


def restrained(params: Params) -> Params:
    """Cap the singular values of the recurrent weights at `MAX_GAIN`.

    With stronger feedback the fast units become bistable. They then jump in far less than a step,
    which fixed steps cannot follow, and the loss and its gradient explode.
    """
    cell = params["field"]["cell"]
    u, gains, vt = jnp.linalg.svd(cell["weight_hh"], full_matrices=False)
    cell = cell | {"weight_hh": (u * jnp.minimum(gains, MAX_GAIN)[None]) @ vt}
    return params | {"field": params["field"] | {"cell": cell}}


def logits(params: Params, batch: Recordings) -> Array:
    """A score for each utterance and speaker."""
    hs, _ = RNN(params["field"], None, batch.frames, lengths=batch.lengths)
    return read_out(params, hs, batch.lengths)


@jax.jit
def read_out(params: Params, hs: Array, lengths: Array) -> Array:
    """The scores, from the mean of `h` over the frames; `hs` is zero on the padding."""
    return READOUT(params["readout"], None, hs.sum(1) / lengths[:, None])[0]


def time_constants(params: Params) -> dict[str, np.ndarray]:
    """τ of each unit, for `h` and for `c`."""
    return {name: np.exp(np.asarray(log)) for name, log in params["field"]["log_tau"].items()}
