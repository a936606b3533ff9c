"""The search as one differentiable operation.

Its derivatives are those of a second solve, from `y0` until the slowest perturbation has decayed.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcells._jax.arguments import Leaves, nonzero_leaves, replaced
from jaxcells._jax.failed import failed_unless
from jaxcells._jax.slopes import times
from jaxcells._jax.values import is_inexact
from jaxcells.ode.problem import Problem
from jaxcells.ode.settling import stability
from jaxcells.ode.settling.flow import Flow, users_stops
from jaxcells.ode.settling.search import Search, search
from jaxcells.ode.status import Status

# Stops up to the last `Search.onset`. With fewer, long steps would damp a seed below the tolerance.
_SEED_STOPS = 64


class Outcome(NamedTuple):
    """How the search ended, and what the advice on a failure depends on."""

    status: Array
    t: Array  # up to which the flow was followed
    drifts: Array
    settled: Array  # whether the flow settled, whatever became of its derivatives

    @classmethod
    def of(cls, found: Search, status: Array) -> "Outcome":
        """That of a search, with the `status` of all that followed."""
        return cls(status, found.t, found.drifts, found.status == Status.SUCCESS.value)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def settle(flow: Flow, problem: Problem) -> tuple[Array, Outcome]:
    """The state that the flow settles in. On a failure its derivatives are 0."""
    found, _ = search(flow, problem)
    return found.y, Outcome.of(found, found.status)


@functools.partial(settle.defjvp, symbolic_zeros=True)
@jax.default_matmul_precision("highest")
def _settle_jvp(
    flow: Flow, primals: tuple[Problem], tangents: tuple[Problem]
) -> tuple[tuple[Array, Outcome], tuple[Array, Outcome]]:
    (leaves, structure), frozen = jax.tree.flatten(primals[0]), lax.stop_gradient(primals[0])
    found, forcing = search(flow, frozen)
    frozen = frozen.having_seen(found.largest)
    unstable, extinct = stability.instability(flow, frozen, found)
    hopeless = unstable & ~extinct.any()
    constants = {i: frozen.constants[i] for i in nonzero_leaves(tangents[0].constants)}
    flags = stability.without_derivative(flow, frozen, found, extinct, constants)

    def again(inputs: Leaves) -> tuple[Array, Outcome]:
        problem = jax.tree.unflatten(structure, replaced(leaves, inputs))
        y, status = _solve_again(flow, problem, found, forcing.samples, hopeless)
        flagged = [(problem.y0, extinct), *((problem.constants[i], flags[i]) for i in flags)]
        flagged += [(leaf, hopeless) for leaf in inputs.values()]
        ok = status == Status.SUCCESS.value
        for leaf, flag in flagged:
            y += (
                _undefined(leaf, jnp.broadcast_to(ok & flag, leaf.shape)).real.sum().astype(y.dtype)
            )
        return y, Outcome.of(found, status)

    perturbed = nonzero_leaves(tangents[0])
    return jax.jvp(again, ({i: leaves[i] for i in perturbed},), (perturbed,))


@jax.custom_jvp
def _undefined(x: Array, flags: Array) -> Array:
    """Zeros, whose derivatives of any order are NaN in the flagged entries of `x`."""
    return jnp.where(flags, jnp.zeros_like(x), 0 * jnp.isnan(x).astype(x.dtype))


_undefined.defjvps(lambda dx, zeros, x, flags: times(failed_unless(~flags, zeros, own=x), dx), None)


def _solve_again(
    flow: Flow, problem: Problem, found: Search, samples: Array, skipped: Array
) -> tuple[Array, Array]:
    """The state that was found, with the derivatives of one solve from `y0`; and the status."""
    needed = (found.status == Status.SUCCESS.value) & ~skipped
    end = jnp.where(needed, found.t + 12 * found.outlook.slowest, 0)
    seed_stops = found.onset * jnp.arange(1, _SEED_STOPS + 1, dtype=flow.dtype) / _SEED_STOPS
    solution = flow.solve(
        problem,
        jnp.zeros_like(found.y),
        problem.y0,
        jnp.stack([0 * end, end]),
        rtol=problem.rtol,
        atol=problem.atol if problem.peak is None else None,
        stops=jnp.concatenate([users_stops(problem), samples, seed_stops]),
        max_steps=4 * flow.max_steps + len(samples) + _SEED_STOPS,
        dt0=problem.dt0,
    )
    y, tolerance = solution.ys[-1], problem.having_seen(found.largest).tolerance(found.y)
    same = (jnp.abs(y - found.y) <= 100 * tolerance + found.peak / 100).all()
    status = jnp.where(solution.ok & ~same, Status.MAX_STEPS.value, solution.status)
    status = jnp.where(needed, status, found.status)

    def masked(leaf: Array) -> Array:
        ok = needed & (status == Status.SUCCESS.value)
        return jnp.where(ok, leaf, lax.stop_gradient(leaf)) if is_inexact(leaf) else leaf

    # Long implicit steps remove what still rings in the derivatives, and keep what is conserved.
    size = jnp.minimum(end, found.outlook.longest_exact)
    solver = flow.system(lax.stop_gradient(problem)).solver(end, found.y, size)
    rhs = flow.equation.bind(jax.tree.map(masked, problem.constants)).rhs

    def at_rest(y: Array) -> Array:
        return found.y + (y - lax.stop_gradient(y))

    def relax(_: Array, y: Array) -> Array:
        return at_rest(y + solver(rhs(end, y), jnp.zeros_like(y)))

    y = lax.fori_loop(0, 6, relax, at_rest(masked(y)))
    return jnp.where(needed, y, found.y), status
