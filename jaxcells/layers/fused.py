"""Running all the steps of a gated cell in one native call."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells._jax.meshes import on_each_shard
from jaxcells.cells import gated
from jaxcells.cells.equations import UnitEquations
from jaxcells.core.checks import name_of
from jaxcells.core.contents import cached_by_contents
from jaxcells.core.layer import Layer
from jaxcells.core.placement import cast, common_dtype, vary, varying_axes
from jaxcells.core.types import Params, PyTree, State
from jaxcells.core.wrapper import Wrapper
from jaxcells.fused import sequence
from jaxcells.fused.backend import Outputs, Samples
from jaxcells.fused.job import Job
from jaxcells.layers.scan import scan
from jaxcells.layers.series import is_plain, layers_in
from jaxcells.layers.stateless import Function, Stateless
from jaxcells.layers.steps import Steps, Sweep
from jaxcells.layers.zoneout import Zoneout


def check_fusable(owner: object, cell: Layer) -> None:
    """Require cells whose equations a kernel can hold. Stateless layers may lie between them."""
    cells = [
        each for each, _ in layers_in(cell, None) if not isinstance(each, Function | Stateless)
    ]
    for each in cells or [cell]:
        if isinstance(reason := equations_for(each, keyed=False), str):
            raise ValueError(
                f"{name_of(owner)}: fused=True cannot take {each!r}, because {reason}."
            )


def core_of(cell: Layer) -> PyTree:
    """The cell itself, or the one inside a `Zoneout`."""
    return cell.cell if is_plain(cell, Zoneout) else cell  # type: ignore[attr-defined]


def equations_for(cell: Layer, keyed: bool) -> UnitEquations | str:
    """The equations of one of the cell's units, in a call with or without a key; or why not."""
    if core_of(cell) is cell:
        return gated.equations_of(cell)
    return (_with_draws if keyed else _in_expectation)(cell)


def fused(
    sweep: Sweep, state: State, steps: Steps, reverse: bool, checkpoint: bool, insists: bool = True
) -> tuple[State, Array]:
    """What `scan` returns. Unless it `insists`, the scan stands in for a kernel that fails."""
    if (dtype := common_dtype(state)) != jnp.float32:
        raise ValueError(
            f"Recurrence: fused=True expected float32, but the params, state and xs give {dtype}."
        )
    if any(map(jax.export.is_symbolic_dim, axes := sweep.axes(steps))):
        raise ValueError(
            f"Recurrence: fused=True expected a known length and batch, got {axes}. "
            "Its kernel cannot be exported; fused=False takes the same params."
        )
    structure, rank = jax.tree.structure(state), len(axes) - 1
    gain, noise = _draws(sweep, state, steps)
    equations = equations_for(sweep.cell, keyed=noise is not None)
    assert not isinstance(equations, str)
    by_scan = functools.partial(_by_scan, sweep.cell, structure, reverse, checkpoint)
    job = Job(core_of(sweep.cell), equations, by_scan, reverse, checkpoint, insists)

    def flat(params: Params, samples: Samples) -> Outputs:
        params, samples = vary((params, samples), varying_axes((params, samples)))
        batch = samples.xs.shape[:rank]
        samples = jax.tree.map(lambda a: a.reshape(math.prod(batch), *a.shape[rank:]), samples)
        found = sequence.run(job, params, samples)
        return jax.tree.map(lambda a: a.reshape(*batch, *a.shape[1:]), found)

    def each_sample(flags: Array) -> Array:
        """A layer ahead in a chain may have added batch axes."""
        if flags.shape == axes:
            return flags
        return jax.lax.broadcast_in_dim(flags, axes, range(flags.ndim))

    xs, keep, reset, noise = jax.tree.map(
        functools.partial(jnp.moveaxis, source=0, destination=rank),
        (steps.x.astype(dtype), *jax.tree.map(each_sample, (steps.keep, steps.reset)), noise),
    )
    initial = None if reset is None else _stacked(cast(sweep.initial, dtype))
    samples = Samples(xs, _stacked(state), initial, keep, reset, gain, noise)
    ys, last = on_each_shard(flat, cast(sweep.params, dtype), samples, rank)
    return _parts(structure, last), jnp.moveaxis(ys, rank, 0)


def _draws(sweep: Sweep, state: State, steps: Steps) -> tuple[Array | None, Array | None]:
    """The gains of recurrent dropout, and what zoneout holds at each step, as a scan draws them."""
    cell, gain, held = core_of(sweep.cell), None, None
    if cell.recurrent_dropout and "sequence_key" in sweep.context:
        x = steps.x[0].astype(jnp.float32)
        gain = gated.recurrent_gain(cell, sweep.context["sequence_key"], x)
    if cell is not sweep.cell and "key" in steps.context:
        held = jax.vmap(lambda key: _stacked(sweep.cell._held(key, state)))(steps.context["key"])
    return gain, held


def _zoned(cell: Zoneout, old: State, new: State, noise: Array | None) -> State:
    held = None if noise is None or not noise.size else _parts(jax.tree.structure(old), noise)
    return cell._mixed(old, new, held)


@cached_by_contents
def _with_draws(cell: Zoneout) -> UnitEquations | str:
    return gated.read_equations(cell.cell, functools.partial(_zoned, cell), noisy=True)


@cached_by_contents
def _in_expectation(cell: Zoneout) -> UnitEquations | str:
    return gated.read_equations(cell.cell, functools.partial(_zoned, cell))


@dataclasses.dataclass(frozen=True, repr=False)
class _Drawn(Wrapper):
    """A cell that is given its random draws, in place of the keys."""

    def __call__(  # type: ignore[override]
        self, params: Params, state: State, x: Array, *, gain: Array | None, noise: Array | None
    ) -> tuple[Array, State]:
        cell = core_of(self.layer)
        after = gated.step_with_gain(cell, params, state, gated.project_inputs(params, x), gain)[1]
        after = after if cell is self.layer else _zoned(self.layer, state, after, noise)  # type: ignore[arg-type]
        return jax.tree.leaves(after)[0], after


def _by_scan(
    cell: Layer,
    structure: jax.tree_util.PyTreeDef,
    reverse: bool,
    checkpoint: bool,
    params: Params,
    samples: Samples,
) -> Outputs:
    first, initial = (None if s is None else _parts(structure, s) for s in samples[1:3])
    sweep = Sweep(cell, (), params, initial, {})
    steps = Steps(samples.xs, samples.keep, samples.reset, {})
    if samples.gain is not None or samples.noise is not None:
        sweep = Sweep(_Drawn(cell), (), params, initial, {"gain": samples.gain})
        steps = steps._replace(context={"noise": samples.noise})  # type: ignore[dict-item]
    steps = jax.tree.map(lambda a: a.swapaxes(0, 1), steps)
    last, ys = scan(sweep, first, steps, reverse, checkpoint)
    return Outputs(ys.swapaxes(0, 1), _stacked(last))


def _stacked(state: State) -> Array:
    return jnp.stack(jax.tree.leaves(state), -2)


def _parts(structure: jax.tree_util.PyTreeDef, stacked: Array) -> State:
    return jax.tree.unflatten(structure, jnp.unstack(stacked, axis=-2))
