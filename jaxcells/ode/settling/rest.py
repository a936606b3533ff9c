"""Whether a state is at rest, as far as rounding lets implicit Euler steps tell."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcells._jax.unvmap import where_needed
from jaxcells.core.placement import vary, varying_axes
from jaxcells.ode.problem import Problem
from jaxcells.ode.settling.flow import Flow
from jaxcells.ode.settling.forcing import next_flips
from jaxcells.ode.system import StageSolver, System

# An entry's tolerance is at most this part of its motion, and a motion that has faded is this part
# of the user's tolerance. With more, steps damp an oscillation; with less, they chase rounding.
FINE = 1e-3


class Outlook(NamedTuple):
    """What ever longer implicit Euler steps from one state have shown."""

    size: Array  # of the next step
    moves: Array
    unresolved: Array  # the entries in which rounding errors now exceed any motion
    slowest: Array  # the longest step in which a perturbation was still decaying
    longest_exact: Array  # the longest step that rounding leaves alone

    @classmethod
    def first(cls, size: Array, moves: Array, y: Array) -> "Outlook":
        """The outlook before a first step of this size."""
        return cls(size, moves, jnp.zeros_like(y, bool), 0 * size, 0 * size)


def patterns(like: Array) -> Array:
    """Three irregular vectors with entries near 1 in size. The first is positive."""
    rng = np.random.default_rng(0)
    signs = np.stack([np.ones(len(like)), (-1) ** np.arange(len(like)), rng.normal(size=len(like))])
    found = jnp.asarray(np.sign(signs) * rng.uniform(0.5, 1.5, signs.shape), like.dtype)
    return vary(found, varying_axes(like))


def responses(system: System, t: Array, y: Array, scale: Array) -> Array:
    """J v, for each v that is one of the `patterns` times `scale`."""
    changes = patterns(y) * scale[None]
    found = jax.vmap(lambda v: jax.jvp(lambda y: system.rhs(t, y), (y,), (v,))[1])(changes)
    return jnp.where(jnp.isnan(found), 0, found)


def _rounding(solver: StageSolver, terms: Array) -> Array:
    """How far a step moves by the rounding errors of an f that sums terms of these sizes."""
    largest = jnp.where(jnp.isfinite(terms), jnp.abs(terms), 0).max(0)
    errors = 4 * jnp.finfo(largest.dtype).eps * largest[None] * patterns(largest)
    return jnp.abs(jax.vmap(solver)(errors, jnp.zeros_like(errors))).max(0)


def resolution(problem: Problem, y: Array, peak: Array) -> Array:
    """The rounding of the entries themselves. One that was large may be a small difference now."""
    unit = 16 * jnp.finfo(y.dtype).eps
    return unit * jnp.abs(y) + jnp.minimum(unit * peak, problem.tolerance(y))


def euler_step(
    system: System, problem: Problem, t: Array, y: Array, size: Array, peak: Array
) -> tuple[Array, Array]:
    """A linearly implicit Euler step, and how much of it may be rounding."""
    solver = system.solver(t, y, size)
    found = (
        solver(system.rhs(t, y), jnp.zeros_like(y)),
        _rounding(solver, responses(system, t, y, y)),
    )
    step, noise = (jnp.where(jnp.isfinite(each), each, 0) for each in found)
    return step, noise + resolution(problem, y, peak)


def is_balanced(
    flow: Flow, problem: Problem, now: Array, y: Array, samples: Array, calm: Array
) -> Array:
    """Whether `calm`, and each entry of f is no more than a change within tolerance could undo.

    That must hold at the last time, at the `samples` that are still to come, and after each flip.
    """
    system, tolerance = flow.system(problem), problem.tolerance(y)

    def at(t: Array) -> Array:
        undone = 4 * jnp.abs(responses(system, t, y, tolerance)).max(0) + tolerance / t
        return (t < now) | jnp.isinf(t) | ~(jnp.abs(system.rhs(t, y)) > undone).any()

    def later() -> Array:
        return lax.map(at, jnp.concatenate([samples, next_flips(flow, problem, now)])).all()

    calm &= at(jnp.full_like(now, flow.last_time))
    return where_needed(calm, later, calm) if flow.is_driven else calm


def look_ahead(
    flow: Flow, problem: Problem, t: Array, y: Array, allowed: Array, first: Outlook
) -> Outlook:
    """Take ever longer steps from `y`, until one moves it by more than `allowed`, or none is left.

    They find a process that is far slower than all that has happened so far.
    """
    system, zeros, scale = flow.system(problem), 0 * y, problem.tolerance(y) / problem.rtol
    terms, perturbed = responses(system, t, y, y), responses(system, t, y, scale)

    def look(last: Outlook) -> Outlook:
        solver = system.solver(t, y, last.size)
        step, noise = solver(system.rhs(t + last.size, y), zeros), _rounding(solver, perturbed)
        unresolved = last.unresolved | ~(noise < scale / 4)
        moves = ~unresolved & (jnp.abs(step) > allowed + _rounding(solver, terms))
        # Of a mode of rate λ, this leaves hλ / (1 + hλ)⁵, which is visible up to hλ = 8.
        decay = lax.fori_loop(0, 4, lambda _, v: solver(zeros, v), solver(perturbed[-1], zeros))
        decays = ~unresolved & (jnp.abs(decay) > 1e-4 * scale + noise)
        exact = (~unresolved & (noise < FINE * scale)).all()
        return Outlook(
            4 * last.size,
            moves.any(),
            unresolved,
            jnp.where(decays.any(), last.size, last.slowest),
            jnp.where(exact, last.size, last.longest_exact),
        )

    return lax.while_loop(
        lambda last: ~last.moves & ~last.unresolved.all() & (last.size < 4 * flow.last_time),
        look,
        first,
    )
