"""Running the steps one after another."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells.core.small import in_one_kernel
from jaxcells.core.types import Params, State
from jaxcells.layers.steps import Steps, Sweep


def scan(
    sweep: Sweep, state: State, steps: Steps, reverse: bool, checkpoint: bool
) -> tuple[State, Array]:
    """The last state and all outputs."""
    flags = {name: value for name, value in sweep.context.items() if isinstance(value, bool | str)}

    def run(params: Params, initial: State, arrays: Any, state: State, steps: Steps) -> Any:
        # A cell multiplies by the transpose of a weight. Handed over transposed, the two cancel
        # inside the loop, and the weight and its gradient lie in the order that is faster.
        turned = _transposed(params)

        def step(state: State, step: Steps) -> tuple[State, Array]:
            return Sweep(sweep.cell, _transposed(turned), initial, flags | arrays).step(state, step)

        body = jax.checkpoint(step, prevent_cse=False) if checkpoint else step
        return jax.lax.scan(body, state, steps, reverse=reverse)

    arrays = {name: value for name, value in sweep.context.items() if name not in flags}
    args = sweep.params, sweep.initial, arrays, state, steps
    return in_one_kernel(run, *args) if math.prod(steps.x.shape[1:-1]) == 1 else run(*args)


def _transposed(params: Params) -> Params:
    return jax.tree.map(lambda leaf: leaf.T if jnp.ndim(leaf) == 2 else leaf, params)
