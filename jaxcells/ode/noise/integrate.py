"""The scan over the steps, and its derivative, which takes each block's steps again.

A failed path's NaN times a cotangent of 0 would spoil the gradient of all that the paths share. So
the solve runs first, and the derivative then replaces every step that led to no save.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jaxcells._jax import loops
from jaxcells._jax.arguments import nonzero_leaves, replaced
from jaxcells._jax.small import in_one_kernel
from jaxcells._jax.unvmap import borrowed, unvmap_max
from jaxcells._jax.values import is_inexact
from jaxcells.core.placement import select, vary, varying_axes
from jaxcells.ode.noise.equation import SDE
from jaxcells.ode.noise.grid import Blocks, starts_and_sizes
from jaxcells.ode.noise.normals import normals
from jaxcells.ode.problem import Problem

# Drawing can cost more than stepping, so a gradient keeps the noise of up to so many steps, if that
# is no more than so many numbers. Past either it draws each block's again.
_KEPT_STEPS, _KEPT_NUMBERS = 4096, 2**20
# Launching operations takes most of the time of a small equation, so its loop is one CPU kernel.
# With more constants than this, a gradient of them for each path would cost more than that saves.
_FEW_CONSTANTS = 64


class Scheme(NamedTuple):
    """All that the scan depends on, other than arrays."""

    sde: SDE
    blocks: Blocks
    keeps_noise: bool = False


class Draws(NamedTuple):
    """Which steps are taken, and with what noise."""

    seed: Array
    ends: Array  # the number of steps up to each save
    wanted: Array  # the number up to the last save that is no padding


class Point(NamedTuple):
    """The state and the Brownian motion. With a leading axis, several."""

    y: Array
    w: Array


class Progress(NamedTuple):
    """How many of the wanted steps gave a finite state, and the last such state."""

    taken: Array  # a float, as every result of a kernel is; `step_ends` sees that it is exact
    last: Array


class Run(NamedTuple):
    """What the scan found. Only `saved` and `starts` have derivatives."""

    saved: Point  # meaningless where `Draws.ends` is above `taken`
    starts: Point  # of the blocks
    taken: Array  # see `Progress`
    last: Array
    normals: Array | None


_Carry: TypeAlias = tuple[Array, Progress | None]
_Inputs: TypeAlias = tuple[Array, Array, Array, Array]  # a step's t, h, ΔW and whether it is wanted


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def integrate(scheme: Scheme, problem: Problem, draws: Draws) -> Run:
    """Take all the steps."""
    sde, blocks, keeps_noise = scheme

    def block(carry: tuple[Point, Point, Progress | None], number: Array) -> tuple[tuple, tuple]:
        start, saved, progress = carry
        drawn = normals(draws.seed, blocks.steps(number), sde.noises, start.y.dtype)
        end, points, progress = _steps(scheme, problem, draws, number, drawn, start, progress)
        saved = _with_saves(saved, blocks, draws, number, points)
        return (end, saved, progress), (start, drawn if keeps_noise else None)

    progress = Progress(jnp.zeros_like(problem.origin), problem.y0)
    carry = vary((*_first(scheme, draws, problem.y0), progress), varying_axes(problem))
    numbers = jnp.arange(blocks.number, dtype=jnp.int32)
    (_, saved, (taken, last)), (starts, drawn) = loops.scan(block, carry, numbers)
    return Run(saved, starts, taken.astype(jnp.int32), last, drawn)


@functools.partial(integrate.defjvp, symbolic_zeros=True)
def _replay(scheme: Scheme, primals: tuple[Problem, Draws], tangents: tuple) -> tuple[Run, Run]:
    (problem, draws), (sde, blocks, _) = primals, scheme
    steps = blocks.number * blocks.length
    keeps = steps <= _KEPT_STEPS and steps * sde.noises <= _KEPT_NUMBERS
    run = integrate(scheme._replace(keeps_noise=keeps), problem, draws)
    draws = draws._replace(wanted=jnp.where(draws.ends <= run.taken, draws.ends, 0).max())

    leaves, structure = jax.tree.flatten(problem)
    changes = nonzero_leaves(tangents[0])
    moving = {i: leaves[i] for i in changes}
    flags = jax.tree.unflatten(structure, [i in changes for i in range(len(leaves))])
    constants = [i for i, flag in enumerate(flags.constants) if flag]
    sde.check_continuous(constants, in_time=flags.origin or flags.saves)

    def guarded(moving: dict[int, Array]) -> Problem:
        return _steppable(jax.tree.unflatten(structure, replaced(leaves, moving)), run.taken > 0)

    def block(carry: tuple[Point, Point], x: tuple[Array, Point, Array | None]) -> tuple:
        number, start, kept = x
        drawn = normals(draws.seed, blocks.steps(number), sde.noises, start.y.dtype)
        drawn = drawn if kept is None else kept

        def again(start: Point, moving: dict[int, Array]) -> tuple[Point, Point]:
            return _steps(scheme, guarded(moving), draws, number, drawn, start)[:2]

        with jax.default_matmul_precision("highest"):
            end, points = jax.jvp(again, (start, moving), (carry[0], changes))[1]
        return (end, _with_saves(carry[1], blocks, draws, number, points)), carry[0]

    moved = tangents[0].y0
    moved = jnp.zeros_like(problem.y0) if isinstance(moved, SymbolicZero) else moved
    first = vary(_first(scheme, draws, moved), varying_axes(problem))
    xs = jnp.arange(blocks.number, dtype=jnp.int32), run.starts, jax.lax.stop_gradient(run.normals)
    (_, saved), starts = jax.lax.scan(jax.checkpoint(block, prevent_cse=False), first, xs)
    run = run if scheme.keeps_noise else run._replace(normals=None)
    still = jax.tree.map(lambda leaf: SymbolicZero(jax.typeof(leaf).to_tangent_aval()), run)
    return run, still._replace(saved=saved, starts=starts)


def _first(scheme: Scheme, draws: Draws, y0: Array) -> tuple[Point, Point]:
    """The start; and it again as every save, with room for the last block to write past them."""
    start, rows = Point(y0, jnp.zeros_like(y0, shape=scheme.sde.noises)), len(draws.ends)
    return start, Point(*(jnp.broadcast_to(a, (rows + scheme.blocks.saves, len(a))) for a in start))


def _steps(
    scheme: Scheme,
    problem: Problem,
    draws: Draws,
    block: Array,
    drawn: Array,
    start: Point,
    progress: Progress | None = None,
) -> tuple[Point, Point, Progress | None]:
    """The end of a block, its saves, and the progress. A replay has none."""
    sde, blocks, _ = scheme
    steps, most = blocks.steps(block), blocks.saves
    elapsed, sizes = starts_and_sizes(problem.saves, draws.ends, steps)
    dw = jnp.where(sizes > 0, jnp.sqrt(jnp.where(sizes > 0, sizes, 1)), 0)[:, None] * drawn
    row = _first_row(blocks, draws, block)
    ends = jax.lax.dynamic_slice(jnp.pad(draws.ends, (0, most)), (row,), (most,))
    places = jnp.clip(ends - steps[0] - 1, 0, blocks.length - 1)

    loop = functools.partial(_loop, sde)
    if sum(constant.size for constant in problem.constants) <= _FEW_CONSTANTS:
        loop = functools.partial(in_one_kernel, loop, mapped=True)
    idle = jax.lax.stop_gradient((problem.origin, problem.y0))
    xs = problem.time(elapsed), sizes, dw, steps < draws.wanted
    (y, progress), ys = loop(problem.constants, idle, (start.y, progress), xs)
    w = start.w[None] + dw.cumsum(0)
    return Point(y, w[-1]), Point(ys[places], w[places]), progress


def _loop(
    sde: SDE,
    constants: Sequence[Array],
    idle: tuple[Array, Array],
    first: _Carry,
    xs: _Inputs,
) -> tuple[_Carry, Array]:
    """In a replay, a step that is not wanted has size 0, at the time and the state in `idle`."""

    def step(carry: _Carry, x: _Inputs) -> tuple[_Carry, Array]:
        (y, progress), (t, h, dw, wanted) = carry, x
        if progress is None:
            t, y, h, dw = select(wanted, (t, y, h, dw), (*idle, 0, 0))
        y += sde.increment(constants, t, h, y, dw)
        if progress is not None:  # A state that is not finite stays so, since a step adds to it.
            sound = wanted & jnp.isfinite(y).all()
            progress = select(sound, Progress(progress.taken + 1, y), progress)
        return (y, progress), y

    return loops.scan(step, first, xs)


def _first_row(blocks: Blocks, draws: Draws, block: Array) -> Array:
    return jnp.searchsorted(draws.ends, block * blocks.length, side="right")


def _with_saves(saved: Point, blocks: Blocks, draws: Draws, block: Array, points: Point) -> Point:
    """`saved` with those of a block. Rows past them get anything, and later blocks mend that."""
    row = _first_row(blocks, draws, block)
    put = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=row, axis=0)
    return jax.tree.map(put, saved, points)


def _steppable(problem: Problem, started: Array) -> Problem:
    """If even the first step failed: another path's problem, or else one without derivatives."""
    some = unvmap_max(started).astype(jnp.int32)

    def gated(leaf: Array) -> Array:
        others = tuple(sorted(varying_axes(some) - varying_axes(leaf)))
        gate = jax.lax.pmax(some, others) if others else some
        return jnp.where(gate, leaf, jax.lax.stop_gradient(leaf)) if is_inexact(leaf) else leaf

    y0, origin, constants = borrowed(started, (problem.y0, problem.origin, problem.constants))
    return problem._replace(y0=y0, origin=origin, constants=jax.tree.map(gated, constants))
