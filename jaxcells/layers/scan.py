"""Running the steps one after another."""

import jax
from jax import Array

from jaxcells.core.types import State
from jaxcells.layers.steps import Steps, Sweep


def scan(
    sweep: Sweep, state: State, steps: Steps, reverse: bool, checkpoint: bool
) -> tuple[State, Array]:
    """The last state and all outputs."""
    body = jax.checkpoint(sweep.step, prevent_cse=False) if checkpoint else sweep.step
    return jax.lax.scan(body, state, steps, reverse=reverse)
