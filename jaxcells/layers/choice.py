"""Choosing between the kernel and the scan, for each layer of a cell."""

import functools
import math

import jax
import jax.numpy as jnp

from jaxcells._jax.deferred import until_mapped
from jaxcells._jax.values import explicit_mesh
from jaxcells.cells.gated import GatedCell
from jaxcells.core.layer import Layer
from jaxcells.core.memory import fits
from jaxcells.core.types import PyTree, State
from jaxcells.fused.kernels import can_build
from jaxcells.layers.dense import Dense
from jaxcells.layers.dropout import Dropout
from jaxcells.layers.fused import core_of, equations_for, fused
from jaxcells.layers.layer_norm import LayerNorm, RMSNorm
from jaxcells.layers.scan import scan
from jaxcells.layers.series import layer_by_layer, layers_in
from jaxcells.layers.stateless import Function, Stateless
from jaxcells.layers.steps import Steps, Sweep

# In multiply-adds. Here the kernel saves a gradient about a millisecond, so a few thousand calls
# repay its compilation.
LEAST_WORK = 8_000_000
# With fewer steps, or samples times steps, laying out the weights costs more than the kernel saves.
LEAST_STEPS, LEAST_ROWS = 4, 64
LEAST_UNITS = 8  # With fewer, most of each vector is padding.
LEAST_ENTRIES = 64  # samples times units. With fewer, XLA too runs the loop as one kernel, as fast.
# A single sequence may be one member of a `vmap`. If so many members would repay the kernel, the
# choice is put off until their number is known.
_LIKELY_MEMBERS = 256
_ACTIVATION_COST = 32  # of one gate of one unit, in multiply-adds


def by_kernel(
    sweep: Sweep, state: State, steps: Steps, reverse: bool, checkpoint: bool
) -> tuple[State, PyTree]:
    """What `scan` returns, with the kernel for every cell."""

    def run(sweep: Sweep, state: State, steps: Steps) -> tuple[State, PyTree]:
        way = _beside_kernel if isinstance(sweep.cell, Function | Stateless) else fused
        return way(sweep, state, steps, reverse, checkpoint)

    if 0 in sweep.axes(steps):
        return scan(sweep, state, steps, reverse, checkpoint)
    return layer_by_layer(run, sweep, state, steps)


def by_fastest(
    sweep: Sweep, state: State, steps: Steps, reverse: bool, checkpoint: bool
) -> tuple[State, PyTree]:
    """What `scan` returns, with the CPU kernel for each cell that it applies to and pays for."""
    plain = functools.partial(scan, reverse=reverse, checkpoint=checkpoint)
    length, *batch = axes = sweep.axes(steps)
    known = not any(map(jax.export.is_symbolic_dim, axes))
    if not (known and length >= LEAST_STEPS and _allowed(sweep, state, steps)):
        return plain(sweep, state, steps)

    among = functools.partial(_among, reverse=reverse, checkpoint=checkpoint)
    work = max(_work(cell, 1, length) for cell, _ in layers_in(sweep.cell, None))
    if batch or jax.default_backend() != "cpu" or not 1 / _LIKELY_MEMBERS <= work < 1:
        return among(1, sweep, state, steps)
    return until_mapped(plain, among, len(jax.tree.leaves(sweep.params)), sweep, state, steps)


def _among(
    members: int, sweep: Sweep, state: State, steps: Steps, reverse: bool, checkpoint: bool
) -> tuple[State, PyTree]:
    """The same for one of so many members of a `vmap`."""
    (length, *batch), keyed = sweep.axes(steps), "key" in steps.context
    pays = functools.partial(_pays, members * math.prod(batch), length, keyed)

    def run(sweep: Sweep, state: State, steps: Steps) -> tuple[State, PyTree]:
        if pays(sweep.cell, state):
            return fused(sweep, state, steps, reverse, checkpoint, insists=False)
        return _beside_kernel(sweep, state, steps, reverse, checkpoint)

    plain = functools.partial(scan, reverse=reverse, checkpoint=checkpoint)
    on_cpu = functools.partial(layer_by_layer, run)
    if not (any(pays(*each) for each in layers_in(sweep.cell, state)) and can_build()):
        return plain(sweep, state, steps)
    if jax.default_backend() == "cpu":
        return on_cpu(sweep, state, steps)
    return jax.lax.platform_dependent(sweep, state, steps, cpu=on_cpu, default=plain)


def _work(cell: Layer, samples: int, length: int) -> float:
    """The work of a gated cell, as a multiple of the least that repays a kernel; otherwise 0."""
    if not isinstance(core := core_of(cell), GatedCell) or core.hidden_size < LEAST_UNITS:
        return 0
    size, rows = core.hidden_size, samples * length
    work = rows * core.gates * size * (core.input_size + size + _ACTIVATION_COST)
    return min(work / LEAST_WORK, rows / LEAST_ROWS, samples * size / LEAST_ENTRIES)


def _pays(samples: int, length: int, keyed: bool, cell: Layer, state: State) -> bool:
    dtypes = {part.dtype for part in jax.tree.leaves(state)}
    if _work(cell, samples, length) < 1 or dtypes != {jnp.dtype(jnp.float32)}:
        return False
    # A scan of all layers together may need room for no outputs at all.
    outputs = jax.ShapeDtypeStruct((samples, length, core_of(cell).hidden_size), jnp.float32)
    return fits(outputs) and not isinstance(equations_for(cell, keyed), str)


def _allowed(sweep: Sweep, state: State, steps: Steps) -> bool:
    """Whether the kernel would leave all else about the program as the scan does."""
    if (mesh := explicit_mesh((sweep.params, state, steps.x))) is not None:
        # The kernel shares out samples, and would leave the devices of any other axis idle.
        spec = jax.typeof(jax.tree.leaves(steps.x)[0]).sharding.spec[1 : len(sweep.axes(steps))]
        if set(jax.tree.leaves(tuple(spec))) != set(mesh.explicit_axes):
            return False
    # If one process had a compiler and another had none, their collectives might not match.
    return not jax.config.values["jax_disable_jit"] and jax.process_count() == 1


def _beside_kernel(
    sweep: Sweep, state: State, steps: Steps, reverse: bool, checkpoint: bool
) -> tuple[State, PyTree]:
    """A layer of a chain in which another is fused. Only ours are known to work under `vmap`."""
    if type(sweep.cell) not in (Dense, Dropout, LayerNorm, RMSNorm):
        return scan(sweep, state, steps, reverse, checkpoint)
    return state, jax.vmap(lambda step: sweep.step(state, step)[1])(steps)
