"""What an f that depends on t still has in store.

The parts of f that depend on the time alone are read at times that grow geometrically. Where one
changes its sign or its truth, something happens: `t > 50` turns true, or t − 30 passes through 0 in
exp(−(t − 30)²). The flow is not at rest before the last such time, and its steps stop at them, so
they meet a pulse however narrow it is.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcells._jax.graph import Node, ancestors, evaluate
from jaxcells._jax.unvmap import where_needed
from jaxcells.core.placement import vary, varying_axes
from jaxcells.ode.events.flips import room_for_flips, with_flips
from jaxcells.ode.knots import with_knots
from jaxcells.ode.problem import Problem
from jaxcells.ode.settling.flow import Flow, users_stops

# Samples in each doubling of the time. Each costs a step; fewer would merge pulses that are close.
PER_DOUBLING = 32
# What is computed from these, or changes more often than this, is taken to go on for ever. It may
# still be switched off by another part, so it is left to `rest.is_balanced`.
_PERIODIC = frozenset({"rem", "sin", "cos", "tan"})
_MOST_CHANGES = 64
# A stop lies so many roundings past a change. One on a switch would hide its derivative in time.
_MARGIN = 256


class Forcing(NamedTuple):
    """The times that matter to a flow."""

    samples: Array  # one in each small part of a doubling; none if f does not depend on t
    until: Array  # the last stop, knot or change of sign


def forcing_of(flow: Flow, problem: Problem, first: Array) -> Forcing:
    """The forcing of a flow whose first span has the length `first`."""
    stops = users_stops(problem)
    if not flow.is_driven:
        return Forcing(stops[:0], _latest(stops))
    given, rhs = stops if problem.stops else None, flow.equation.rhs
    joined, knots = with_knots(
        "steady_state", given, rhs, problem.constants, flow.dtype, finds_flips=True
    )
    stops = jnp.asarray(joined) if knots else stops
    count = PER_DOUBLING * math.ceil(math.log2(flow.last_time))
    # The half keeps the samples off the ends of the spans.
    grid = first * np.exp2((np.arange(count) + 0.5) / PER_DOUBLING).astype(flow.dtype)
    samples, changed = _changes_of_sign(flow, problem, grid)
    until = jnp.maximum(_latest(stops).astype(flow.dtype), jnp.where(changed, samples, 0).max())
    return Forcing(samples, until)


def next_flips(flow: Flow, problem: Problem, now: Array) -> Array:
    """The coming flips of the switches of t alone, as far as there is room; inf pads."""
    has_stops = problem.stops is not None
    if not (room := room_for_flips("steady_state", flow.equation.rhs, flow.max_steps, has_stops)):
        return problem.y0[:0]
    for_ever = problem._replace(
        origin=now, saves=jnp.full_like(problem.saves, flow.last_time), stops=None
    )
    return users_stops(with_flips(flow.equation.rhs, for_ever, room))


def _latest(times: Array) -> Array:
    return jnp.where(jnp.isfinite(times), times, 0).max(initial=0)


def _changes_of_sign(flow: Flow, problem: Problem, grid: Array) -> tuple[Array, Array]:
    """For each time of the grid, a change since the one before, or else itself; and which it is."""
    rhs, zero = flow.equation.rhs, jnp.zeros_like(grid[0])
    timed = [n for n in ancestors(rhs.graph.results) if "t" in n.reads and "y" not in n.reads]
    periodic = set[Node]()
    for node in timed:
        if node.name in _PERIODIC or not periodic.isdisjoint(node.args):
            periodic.add(node)
    nodes = [
        node
        for node in timed
        if node not in periodic
        if not (node.eqn and node.eqn.primitive.multiple_results)
        if node.aval.dtype == bool or jnp.issubdtype(node.aval.dtype, jnp.floating)
    ]

    def signs(t: Array) -> Array:
        values = evaluate(nodes, [*(problem.constants[i] for i in rhs.uses), t])
        parts = (values[node].ravel() for node in nodes)
        return jnp.concatenate(
            [jnp.where(v, 1, -1) if v.dtype == bool else jnp.sign(v) for v in parts], dtype=t.dtype
        )

    def count(last: tuple[Array, Array], t: Array) -> tuple[tuple[Array, Array], None]:
        now = signs(t)
        return (now, last[1] + (now * last[0] < 0).astype(jnp.int32)), None

    def locate(cell: tuple[Array, Array]) -> tuple[Array, Array]:
        before = jnp.where(changes <= _MOST_CHANGES, signs(cell[0]), 0)

        def differs(t: Array) -> Array:
            return (before * signs(t) < 0).any()

        def halve(_: Array, ends: tuple[Array, Array]) -> tuple[Array, Array]:
            middle = (ends[0] + ends[1]) / 2
            passed = differs(middle)
            return jnp.where(passed, ends[0], middle), jnp.where(passed, middle, ends[1])

        def bisect() -> Array:
            finfo = jnp.finfo(flow.dtype)
            return lax.fori_loop(0, finfo.nmant, halve, cell)[1] * (1 + _MARGIN * float(finfo.eps))

        return where_needed(changed := differs(cell[1]), bisect, cell[1]), changed

    start = signs(zero)
    blank = vary((start, jnp.zeros_like(start, jnp.int32)), varying_axes(problem))
    (_, changes), _ = lax.scan(count, blank, grid)
    return jax.lax.map(locate, (jnp.concatenate([zero[None], grid[:-1]]), grid))
