"""Counting the solver's steps.

A cell returns only its state, so the count comes from solving the same frames with `solve`.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxcells as jc
from jaxcells.core.types import Params
from jaxcells.demo import model
from jaxcells.demo.data import Recordings


class Work(NamedTuple):
    """What solving some utterances took, and what came out.

    Attributes:
        accepted: Accepted steps, over all real frames.
        rejected: Rejected steps, likewise.
        hs: `(count, T, UNITS)`: `h` after each frame; zero on the padding, NaN after a failure.
    """

    accepted: int
    rejected: int
    hs: np.ndarray


def count_steps(params: Params, recordings: Recordings, **solve_options: Any) -> Work:
    """Solve every frame with these keywords of `solve`, and add up its `stats`."""
    hs, stats = _solve(params["field"], recordings.frames, tuple(solve_options.items()))
    real = recordings.real
    accepted, rejected = (int(np.asarray(count)[real].sum()) for count in stats[:2])
    return Work(accepted, rejected, np.where(real[..., None], hs, 0))


@functools.partial(jax.jit, static_argnums=2)
def _solve(params: Params, frames: Array, options: tuple[tuple[str, Any], ...]) -> Any:
    def frame(state: jc.LSTMState, x: Array) -> tuple[jc.LSTMState, Any]:
        f = jc.ode_function(model.FIELD, x)
        solution = jc.solve(f, state, jnp.array([0.0, 1.0]), params, **dict(options))
        state = jax.tree.map(lambda ys: ys[-1], solution.ys)
        return state, (state.h, solution.stats)

    return jax.vmap(lambda xs: jax.lax.scan(frame, model.FIELD.init_state(params), xs)[1])(frames)
