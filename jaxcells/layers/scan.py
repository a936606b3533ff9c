"""Running the steps one after another."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import TypeAlias

import jax
from jax import Array

from jaxcells._jax import loops
from jaxcells._jax.kernel import can_mark
from jaxcells._jax.small import in_one_kernel
from jaxcells.cells.gated import GatedCell, project_inputs, step_projected
from jaxcells.core.cell import computes_as
from jaxcells.core.placement import cast, common_dtype
from jaxcells.core.types import State
from jaxcells.layers.steps import Steps, Sweep

Loop: TypeAlias = Callable[[Sweep, State, Steps], tuple[State, Array]]

# Unrolled, one sequence's gradient adds to the weights' sums less often. 8 is slower than 4, and
# steps left over would make a copy of all that the gradient keeps.
_UNROLLS = (4, 5, 3, 2, 1)


def scan(
    sweep: Sweep, state: State, steps: Steps, reverse: bool, checkpoint: bool
) -> tuple[State, Array]:
    """The last state and all outputs."""
    loop: Loop = functools.partial(_loop, reverse=reverse, checkpoint=checkpoint)
    # Taking the input's product out of the loop saves a GPU a launch at each step. It makes a CPU
    # up to twice as slow, and it stores what `checkpoint` is there to spare.
    hoists = computes_as(sweep.cell, GatedCell) and not checkpoint
    elsewhere: Loop = functools.partial(_hoisted, loop) if hoists else loop
    length, *batch = sweep.axes(steps)
    on_cpu = loop
    if math.prod(batch) == 1 and can_mark():
        on_cpu = functools.partial(in_one_kernel, loop)
    elif math.prod(batch) == 1 and hoists and isinstance(length, int):
        unroll = next(count for count in _UNROLLS if length % count == 0)
        on_cpu = functools.partial(_loop, reverse=reverse, unroll=unroll)
    if on_cpu is elsewhere:
        return loop(sweep, state, steps)
    return jax.lax.platform_dependent(sweep, state, steps, cpu=on_cpu, default=elsewhere)


def _loop(sweep: Sweep, state: State, steps: Steps, **options: int) -> tuple[State, Array]:
    return loops.scan(sweep.step, state, steps, **options)


def _hoisted(loop: Loop, sweep: Sweep, state: State, steps: Steps) -> tuple[State, Array]:
    dtype = common_dtype(state)
    params, rest = cast(sweep.params, dtype), functools.partial(step_projected, sweep.cell)
    steps = steps._replace(
        x=project_inputs(params, sweep.cell._description.input.converted(steps.x, dtype))
    )
    return loop(dataclasses.replace(sweep, cell=rest, params=params), state, steps)
