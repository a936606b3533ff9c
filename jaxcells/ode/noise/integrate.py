"""The scan over the steps, and its derivative, which takes each block's steps again.

A failed path's NaN times a cotangent of 0 would spoil the gradient of all that the paths share. So
the solve runs first, and the derivative then replaces every step that led to no save.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jaxcells._jax import loops
from jaxcells._jax.arguments import replaced
from jaxcells._jax.unvmap import borrowed, unvmap_max
from jaxcells._jax.values import is_inexact
from jaxcells.core.placement import vary, varying_axes
from jaxcells.ode.noise.equation import SDE
from jaxcells.ode.noise.grid import Blocks, starts_and_sizes
from jaxcells.ode.problem import Problem

# Drawing can cost more than stepping, so a gradient keeps the noise of up to so many steps, if that
# is no more than so many numbers. Past either it draws each block's again.
_KEPT_STEPS, _KEPT_NUMBERS = 4096, 2**20


class Scheme(NamedTuple):
    """All that the scan depends on, other than arrays."""

    sde: SDE
    blocks: Blocks
    keeps_noise: bool = False


class Draws(NamedTuple):
    """Which steps are taken, and with what noise."""

    key: Array
    ends: Array  # the number of steps up to each save
    wanted: Array  # the number up to the last save that is no padding


class Point(NamedTuple):
    """The state and the Brownian motion. With a leading axis, several."""

    y: Array
    w: Array


class Run(NamedTuple):
    """What the scan found. Only `saved` and `starts` have derivatives."""

    saved: Point  # meaningless where `Draws.ends` is above `taken`
    starts: Point  # of the blocks
    taken: Array  # how many of the wanted steps gave a finite state
    last: Array  # the state after those
    normals: Array | None


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def integrate(scheme: Scheme, problem: Problem, draws: Draws) -> Run:
    """Take all the steps."""
    sde, blocks, keeps_noise = scheme

    def block(carry: tuple[Point, Point, Array, Array], number: Array) -> tuple[tuple, tuple]:
        start, saved, taken, last = carry
        normals = blocks.normals(draws.key, number, sde.noises, last.dtype)
        end, points = _steps(scheme, problem, draws.ends, number, normals, start)
        # A state that is not finite stays so, since a step adds to it.
        sound = jnp.isfinite(points.y).all(1) & (blocks.steps(number) < draws.wanted)
        count = sound.sum(dtype=taken.dtype)
        last = jnp.where(count > 0, points.y[count - 1], last)
        saved = _with_saves(saved, blocks, draws.ends, number, points)
        return (end, saved, taken + count, last), (start, normals if keeps_noise else None)

    first = _first(scheme, draws, problem.y0)
    carry = vary((*first, jnp.int32(0), problem.y0), varying_axes(problem))
    numbers = jnp.arange(blocks.number, dtype=jnp.int32)
    (_, saved, taken, last), (starts, normals) = loops.scan(block, carry, numbers)
    return Run(saved, starts, taken, last, normals)


@functools.partial(integrate.defjvp, symbolic_zeros=True)
def _replay(scheme: Scheme, primals: tuple[Problem, Draws], tangents: tuple) -> tuple[Run, Run]:
    (problem, draws), (sde, blocks, _) = primals, scheme
    steps = blocks.number * blocks.length
    keeps = steps <= _KEPT_STEPS and steps * sde.noises <= _KEPT_NUMBERS
    run = integrate(scheme._replace(keeps_noise=keeps), problem, draws)
    live = jnp.where(draws.ends <= run.taken, draws.ends, 0).max()

    leaves, structure = jax.tree.flatten(problem)
    pairs = enumerate(jax.tree.leaves(tangents[0]))
    changes = {i: change for i, change in pairs if not isinstance(change, SymbolicZero)}
    moving = {i: leaves[i] for i in changes}

    def guarded(moving: dict[int, Array]) -> Problem:
        return _steppable(jax.tree.unflatten(structure, replaced(leaves, moving)), run.taken > 0)

    def block(carry: tuple[Point, Point], x: tuple[Array, Point, Array | None]) -> tuple:
        number, start, kept = x
        normals = blocks.normals(draws.key, number, sde.noises, start.y.dtype)
        normals = normals if kept is None else kept

        def again(start: Point, moving: dict[int, Array]) -> tuple[Point, Point]:
            return _steps(scheme, guarded(moving), draws.ends, number, normals, start, live)

        with jax.default_matmul_precision("highest"):
            end, points = jax.jvp(again, (start, moving), (carry[0], changes))[1]
        return (end, _with_saves(carry[1], blocks, draws.ends, number, points)), carry[0]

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
    ends: Array,
    block: Array,
    normals: Array,
    start: Point,
    live: Array | None = None,
) -> tuple[Point, Point]:
    """The end of a block, and of each of its steps. From step `live` on, they stand at y0."""
    steps = scheme.blocks.steps(block)
    elapsed, sizes = starts_and_sizes(problem.saves, ends, steps)
    roots = jnp.where(sizes > 0, jnp.sqrt(jnp.where(sizes > 0, sizes, 1)), 0)
    alive = None if live is None else steps < live

    def step(point: Point, x: tuple[Array, Array, Array, Array | None]) -> tuple[Point, Point]:
        given, alive = (x[0], x[1], point.y, x[2]), x[3]
        if alive is not None:
            idle = jax.lax.stop_gradient((problem.origin, 0, problem.y0, 0))
            given = jax.tree.map(functools.partial(jnp.where, alive), given, idle)
        t, h, y, dw = given
        end = Point(y + scheme.sde.increment(problem.constants, t, h, y, dw), point.w + dw)
        return end, end

    return loops.scan(step, start, (problem.time(elapsed), sizes, roots[:, None] * normals, alive))


def _with_saves(saved: Point, blocks: Blocks, ends: Array, block: Array, points: Point) -> Point:
    """`saved` with those of a block. Rows past them get anything, and later blocks mend that."""
    before = block * blocks.length
    row = jnp.searchsorted(ends, before, side="right")
    places = jax.lax.dynamic_slice(jnp.pad(ends, (0, blocks.saves)), (row,), (blocks.saves,))
    places = jnp.clip(places - before - 1, 0, blocks.length - 1)
    return jax.tree.map(
        lambda old, new: jax.lax.dynamic_update_slice_in_dim(old, new[places], row, 0),
        saved,
        points,
    )


def _steppable(problem: Problem, started: Array) -> Problem:
    """If even the first step failed: another path's problem, or else one without derivatives."""
    some = unvmap_max(started).astype(jnp.int32)

    def gated(leaf: Array) -> Array:
        others = tuple(sorted(varying_axes(some) - varying_axes(leaf)))
        gate = jax.lax.pmax(some, others) if others else some
        return jnp.where(gate, leaf, jax.lax.stop_gradient(leaf)) if is_inexact(leaf) else leaf

    y0, origin, constants = borrowed(started, (problem.y0, problem.origin, problem.constants))
    return problem._replace(y0=y0, origin=origin, constants=jax.tree.map(gated, constants))
