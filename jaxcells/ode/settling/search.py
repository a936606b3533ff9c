"""Following a flow until it settles.

The flow is solved over spans that double. A stiff method's steps damp any motion that is not far
above the tolerance, even one that oscillates or grows. So each span's tolerances are in proportion
to the last motion, and a quiet entry is solved for as a change since the start of the span.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcells.core.placement import vary, varying_axes
from jaxcells.ode import algebraic
from jaxcells.ode.options import smallest_rtol
from jaxcells.ode.problem import Problem
from jaxcells.ode.settling import rest
from jaxcells.ode.settling.flow import Flow, users_stops
from jaxcells.ode.settling.forcing import PER_DOUBLING, Forcing, forcing_of
from jaxcells.ode.settling.rest import FINE, Outlook
from jaxcells.ode.status import Reason, Status
from jaxcells.ode.system import System

_RUNNING = Reason.RUNNING.value  # in place of a `Status`
# A span with fewer steps than this has followed no long oscillation.
_FEW_STEPS = 64


class Search(NamedTuple):
    """The flow at the end of a span."""

    t: Array
    y: Array
    largest: Array  # the largest |entry| so far, which scales the default `atol`
    steps: Array  # taken in that span
    motion: Array  # of each entry, over that span
    peak: Array  # the largest motion so far
    quiet_atol: Array  # the tolerance that would resolve what motion is left
    onset: Array  # the end of the last span in which an entry grew out of the tolerance, as a seed
    outlook: Outlook
    drifts: Array  # whether it moves on steadily, rather than oscillating
    status: Array


def search(flow: Flow, problem: Problem) -> tuple[Search, Forcing]:
    """Follow the flow until it settles or fails."""
    problem = problem.having_seen(problem.y0)
    system, zero = flow.system(problem), jnp.zeros_like(problem.rtol)
    first = _first_span(system, problem) if problem.dt0 is None else problem.dt0
    forcing = forcing_of(flow, problem, first)
    y0 = _consistent(system, problem, zero, problem.y0)
    step, noise = rest.euler_step(system, problem, zero, y0, first, jnp.zeros_like(y0))
    start = Search(
        t=zero,
        y=y0,
        largest=jnp.abs(y0).max(),
        steps=zero,
        motion=jnp.abs(step),
        peak=jnp.abs(step),
        quiet_atol=FINE * jnp.abs(step) + noise / 16,
        onset=zero,
        outlook=Outlook.first(zero, jnp.bool_(True), y0),
        drifts=zero != 0,
        status=jnp.int32(_RUNNING),
    )
    found = lax.while_loop(
        lambda last: last.status == _RUNNING,
        lambda last: _span(flow, problem.having_seen(last.largest), forcing, first, last),
        vary(start, varying_axes(problem)),
    )
    return found, forcing


def _span(flow: Flow, problem: Problem, forcing: Forcing, first: Array, last: Search) -> Search:
    """Double the time, and judge whether the flow has settled."""
    system, span = flow.system(problem), jnp.maximum(last.t, first)
    running = last.status == _RUNNING  # Other members of a batch take empty spans.
    quiet = _is_quiet(problem, last.y, last.motion) & ((last.peak > 0) | (last.y != 0))
    anchor, t = jnp.where(quiet, last.y, 0), last.t + jnp.where(running, span, 0)
    solution = flow.solve(
        problem,
        anchor,
        last.y,
        jnp.stack([last.t, t]),
        # One step over very many periods removes an oscillation, and its error estimate with it.
        # But short steps stay short where the estimate is all rounding.
        dt0=span / jnp.maximum(last.steps / 16, 4),
        stops=jnp.concatenate([users_stops(problem), forcing.samples]),
        max_steps=flow.max_steps + PER_DOUBLING * flow.is_driven,
        **_tolerances(problem, last, quiet),
    )
    failed = _after_failure(problem, last, solution.status)
    y = _consistent(system, problem, t, anchor + solution.ys[-1])
    largest = jnp.maximum(last.largest, jnp.abs(y).max())
    problem = problem.having_seen(largest)

    step, noise = rest.euler_step(system, problem, t, y, span, last.peak)
    motion = jnp.maximum(jnp.abs(y - last.y), jnp.abs(step))
    peak, tolerance = jnp.maximum(last.peak, motion), problem.tolerance(y)
    faded = jnp.minimum(FINE * tolerance, peak / 100)
    # Rounding drifts further in a longer span, so a visible motion that shrinks is real.
    rounding = (motion <= noise) & ((motion <= tolerance) | (motion >= last.motion))
    calm = (rounding | (motion <= jnp.minimum(faded, last.motion))).all()
    calm &= running & solution.ok & (t > forcing.until)
    calm = rest.is_balanced(flow, problem, t, y, forcing.samples, calm)
    allowed = jnp.maximum(faded, rest.resolution(problem, y, peak))
    outlook = rest.look_ahead(flow, problem, t, y, allowed, Outlook.first(span, ~calm, y))

    # A steady drift must not pass for rest once rounding has grown as large as it is.
    steady = (motion >= last.motion) & (motion <= 4 * last.motion)
    visible = motion > tolerance + jnp.maximum(jnp.abs(y), peak) / 100
    drifts = (steady & visible & (motion <= noise)).any() | (t >= flow.last_time)
    status = jnp.where(outlook.moves, _RUNNING, Status.SUCCESS.value)
    steps = solution.stats.accepted.astype(flow.dtype)
    atol = _share(steps) * jnp.maximum(jnp.abs(step), motion / 100)
    if not flow.method.implicit:  # It hovers about an equilibrium, some tolerances away.
        atol = jnp.where(motion < peak / 100, FINE * atol, atol)
    reached = Search(
        t=t,
        y=jnp.where(outlook.moves, y, y + step),
        largest=largest,
        steps=steps,
        motion=motion,
        peak=peak,
        quiet_atol=atol + noise / 16,
        onset=jnp.where((quiet & ~_is_quiet(problem, y, motion)).any(), t, last.onset),
        outlook=outlook,
        drifts=drifts,
        status=jnp.where(drifts, Status.MAX_STEPS.value, status).astype(jnp.int32),
    )
    return jax.tree.map(lambda a, b: jnp.where(solution.ok, a, b), reached, failed)


def _is_quiet(problem: Problem, y: Array, motion: Array) -> Array:
    """Whether the motion is within the tolerance, or too small for any `rtol` to resolve."""
    unresolved = smallest_rtol(y.dtype) / FINE * jnp.abs(y)
    return motion < problem.tolerance(y) + 100 * problem.atol + unresolved


def _share(steps: Array) -> Array:
    """The part of a motion that one step may lose, for it to outlast twice this many."""
    return FINE / jnp.maximum(1, 4 * FINE * steps)


def _tolerances(problem: Problem, last: Search, quiet: Array) -> dict[str, Array]:
    """`rtol` and `atol` for the next span: the user's, or less if those would damp the motion."""
    share = _share(last.steps)
    allowed = jnp.where(last.motion > 0, share * last.motion, jnp.inf)
    rtol = jnp.where(quiet, share, allowed / jnp.abs(last.y)).min()
    quiet_atol = jnp.minimum(last.quiet_atol, problem.tolerance(last.y))
    return {
        "rtol": jnp.clip(rtol, smallest_rtol(last.y.dtype), problem.rtol),
        "atol": jnp.where(quiet, quiet_atol, jnp.minimum(allowed, problem.atol)),
    }


def _after_failure(problem: Problem, last: Search, status: Array) -> Search:
    """The search after a span that failed. If our tolerances may be why, it has one more try."""
    # No step meets a fine tolerance where f jumps, so the user's is tried.
    jumps = (status == Status.STEP_TOO_SMALL.value) & jnp.isfinite(last.motion).any()
    # Steps that run out with no oscillation to follow may be chasing rounding, so allow for it.
    resolution = rest.resolution(problem, last.y, last.peak)
    idle = (last.steps < _FEW_STEPS) | (last.motion.max() < 8 * resolution.max())
    stalls = (status == Status.MAX_STEPS.value) & idle & (last.quiet_atol < resolution).any()
    return last._replace(
        motion=jnp.where(jumps, jnp.inf, last.motion),
        quiet_atol=last.quiet_atol + resolution,
        status=jnp.where(jumps | stalls, _RUNNING, status),
    )


def _first_span(system: System, problem: Problem) -> Array:
    """About the fastest time scale at the start, and no round number that might be a stop."""
    scale, zero = problem.tolerance(problem.y0), jnp.zeros_like(problem.rtol)
    rates = jnp.abs(rest.responses(system, zero, problem.y0, scale)).max() / scale.max()
    return 0.3719 / jnp.where(jnp.isfinite(rates), jnp.maximum(rates, 1), 1)


def _consistent(system: System, problem: Problem, t: Array, y: Array) -> Array:
    """`y` on a DAE's constraints, to rounding. If far off, it is left for `solve` to refuse."""
    if system.mass is None:
        return y
    near = algebraic.is_slight(algebraic.correction(system, t, y), y, problem)
    exact = algebraic.consistent(system, t, y, FINE * problem.tolerance(y))
    return jnp.where(near & jnp.isfinite(exact).all(), exact, y)
