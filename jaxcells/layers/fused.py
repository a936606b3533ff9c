"""Running all the steps in one native call."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells._jax.meshes import on_each_shard
from jaxcells.cells.gated import equations_of
from jaxcells.core.checks import name_of
from jaxcells.core.placement import cast, common_dtype, vary, varying_axes
from jaxcells.core.types import Params, State
from jaxcells.fused import sequence
from jaxcells.fused.backend import Outputs, Samples
from jaxcells.layers.scan import scan
from jaxcells.layers.steps import Steps, Sweep


def check_fusable(owner: object, cell: object) -> None:
    """Require a cell whose equations a kernel can hold."""
    if isinstance(reason := equations_of(cell), str):
        raise ValueError(f"{name_of(owner)}: fused=True cannot take {cell!r}, because {reason}.")


def fused(
    sweep: Sweep, state: State, steps: Steps, reverse: bool, checkpoint: bool
) -> tuple[State, Array]:
    """What `scan` returns."""
    if (dtype := common_dtype(state)) != jnp.float32:
        raise ValueError(
            f"Recurrence: fused=True expected float32, but the params, state and xs give {dtype}."
        )
    if any(map(jax.export.is_symbolic_dim, sweep.axes(steps))):
        raise ValueError(
            f"Recurrence: fused=True expected a known length and batch, got {sweep.axes(steps)}. "
            "Its kernel cannot be exported; fused=False takes the same params."
        )
    if 0 in sweep.axes(steps):
        return scan(sweep, state, steps, reverse, checkpoint)
    cell, structure = sweep.cell, jax.tree.structure(state)
    equations, rank = equations_of(cell), len(sweep.axes(steps)) - 1
    assert not isinstance(equations, str)

    def by_scan(params: Params, samples: Samples) -> Outputs:
        first, initial = (None if s is None else _parts(structure, s) for s in samples[1:3])
        each = Steps(samples.xs, samples.keep, samples.reset, {})
        each = jax.tree.map(lambda a: a.swapaxes(0, 1), each)
        last, ys = scan(Sweep(cell, (), params, initial, {}), first, each, reverse, checkpoint)
        return Outputs(ys.swapaxes(0, 1), _stacked(last))

    def flat(params: Params, samples: Samples) -> Outputs:
        job = sequence.Job(cell, equations, by_scan, reverse, checkpoint)
        params, samples = vary((params, samples), varying_axes((params, samples)))
        batch = samples.xs.shape[:rank]
        samples = jax.tree.map(lambda a: a.reshape(math.prod(batch), *a.shape[rank:]), samples)
        found = sequence.run(job, params, samples)
        return jax.tree.map(lambda a: a.reshape(*batch, *a.shape[1:]), found)

    xs, keep, reset = jax.tree.map(
        functools.partial(jnp.moveaxis, source=0, destination=rank),
        (steps.x.astype(dtype), steps.keep, steps.reset),
    )
    initial = None if reset is None else _stacked(cast(sweep.initial, dtype))
    inputs = cast(sweep.params, dtype), Samples(xs, _stacked(state), initial, keep, reset)
    ys, last = on_each_shard(flat, *inputs, rank)
    return _parts(structure, last), jnp.moveaxis(ys, rank, 0)


def _stacked(state: State) -> Array:
    return jnp.stack(jax.tree.leaves(state), -2)


def _parts(structure: jax.tree_util.PyTreeDef, stacked: Array) -> State:
    return jax.tree.unflatten(structure, jnp.unstack(stacked, axis=-2))
