"""Running the steps one after another."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells._jax import loops
from jaxcells._jax.small import in_one_kernel
from jaxcells.cells.gated import GatedCell, project_inputs, step_projected
from jaxcells.core.cell import computes_as
from jaxcells.core.placement import cast, common_dtype
from jaxcells.core.types import Params, State
from jaxcells.layers.steps import Steps, Sweep

Loop: TypeAlias = Callable[[Sweep, State, Steps], tuple[State, Array]]


def scan(
    sweep: Sweep, state: State, steps: Steps, reverse: bool, checkpoint: bool
) -> tuple[State, Array]:
    """The last state and all outputs."""
    loop: Loop = functools.partial(_loop, reverse=reverse, checkpoint=checkpoint)
    single = math.prod(sweep.axes(steps)[1:]) == 1
    on_cpu: Loop = functools.partial(in_one_kernel, loop) if single else loop
    # Taking the input's product out of the loop saves a GPU a launch at each step. It makes a CPU
    # up to twice as slow, and it stores what `checkpoint` is there to spare.
    hoists = computes_as(sweep.cell, GatedCell) and not checkpoint
    elsewhere: Loop = functools.partial(_hoisted, loop) if hoists else loop
    if on_cpu is elsewhere:
        return loop(sweep, state, steps)
    return jax.lax.platform_dependent(sweep, state, steps, cpu=on_cpu, default=elsewhere)


def _loop(
    sweep: Sweep, state: State, steps: Steps, reverse: bool, checkpoint: bool
) -> tuple[State, Array]:
    # A cell multiplies by the transpose of a weight. Handed over transposed, the two cancel inside
    # the loop, and the weight and its gradient lie in the order that is faster.
    turned = _transposed(sweep.params)

    def step(state: State, step: Steps) -> tuple[State, Array]:
        return dataclasses.replace(sweep, params=_transposed(turned)).step(state, step)

    body = jax.checkpoint(step, prevent_cse=False) if checkpoint else step
    return loops.scan(body, state, steps, reverse=reverse)


def _transposed(params: Params) -> Params:
    return jax.tree.map(lambda leaf: leaf.T if jnp.ndim(leaf) == 2 else leaf, params)


def _hoisted(loop: Loop, sweep: Sweep, state: State, steps: Steps) -> tuple[State, Array]:
    dtype = common_dtype(state)
    params, rest = cast(sweep.params, dtype), functools.partial(step_projected, sweep.cell)
    steps = steps._replace(
        x=project_inputs(params, sweep.cell._description.input.converted(steps.x, dtype))
    )
    return loop(dataclasses.replace(sweep, cell=rest, params=params), state, steps)
