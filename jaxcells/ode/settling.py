"""Following a flow until it settles, then differentiating one solve that goes as far.

The flow is solved over spans that double. A stiff method's steps damp any motion that is not far
above the tolerance, even one that oscillates or grows. So each span's tolerances are in proportion
to the last motion, and a quiet entry is solved for as a change since the start of the span.

Once nothing moves, implicit Euler steps of ever greater length look ahead for slower processes.
They also find the slowest mode that a perturbation could excite, which the derivatives wait for.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaxcells._jax.arguments import replaced
from jaxcells._jax.values import is_inexact
from jaxcells.core.placement import vary, varying_axes
from jaxcells.core.types import DType, PyTree
from jaxcells.ode import algebraic
from jaxcells.ode.equation import Equation
from jaxcells.ode.methods.base import Method
from jaxcells.ode.options import smallest_rtol
from jaxcells.ode.problem import Problem
from jaxcells.ode.solution import Solution
from jaxcells.ode.solve import solve
from jaxcells.ode.status import Status
from jaxcells.ode.system import StageSolver, System

_RUNNING = -1
# An entry's tolerance is at most this part of its motion, and a motion that has faded is this part
# of the user's tolerance.
_FINE = 1e-3
# The differentiated solve has this many stops while quiet entries wake, so that it follows them.
_GUIDES = 64
# A span with fewer steps than this has followed no long oscillation.
_FEW_STEPS = 64


class Plan(NamedTuple):
    """All that the compiled search depends on, other than arrays."""

    equation: Equation
    method: Method
    max_steps: int
    dtype: DType

    @property
    def last_time(self) -> float:
        """A flow that still moves at this time does not settle."""
        return min(float(jnp.finfo(self.dtype).max) ** 0.5, 1e40)


def _is_quiet(flow: Problem, y: Array, motion: Array) -> Array:
    """Whether the motion is within the tolerance, or too small for any `rtol` to resolve."""
    unresolved = smallest_rtol(y.dtype) / _FINE * jnp.abs(y)
    return motion < flow.tolerance(y) + 100 * flow.atol + unresolved


def _stops(flow: Problem) -> Array:
    return flow.stops.times if flow.stops else flow.y0[:0]


class Progress(NamedTuple):
    """What the advice on a failure depends on."""

    t: Array  # up to which the flow was followed
    drifts: Array
    settled: Array  # whether the flow settled, whatever became of its derivatives


class _Search(NamedTuple):
    """The flow at the end of a span."""

    t: Array
    y: Array
    steps: Array  # taken in that span
    motion: Array  # of each entry, over that span
    peak: Array  # the largest motion so far
    fine: Array  # the tolerance that would resolve what motion is left
    woke: Array  # the end of the last span in which a quiet entry began to move visibly
    ahead: "_Ahead"
    drifts: Array
    status: Array


class _Ahead(NamedTuple):
    """What long implicit Euler steps have shown."""

    size: Array  # of the next step
    moves: Array
    blind: Array  # the entries in which rounding now hides everything
    slowest: Array  # the longest step in which a perturbation was still decaying
    reach: Array  # the longest step that rounding leaves alone


def _report(found: _Search) -> Progress:
    return Progress(found.t, found.drifts, found.status == Status.SUCCESS.value)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def settle(plan: Plan, flow: Problem) -> tuple[Array, Array, Progress]:
    """The state that the flow settles in, the status, and how far the search got."""
    found = _search(plan, flow)
    return found.y, found.status, _report(found)


@functools.partial(settle.defjvp, symbolic_zeros=True)
def _settle_jvp(plan: Plan, primals: Any, tangents: Any) -> tuple[PyTree, PyTree]:
    leaves, structure = jax.tree.flatten(primals[0])
    pairs = enumerate(jax.tree.leaves(tangents))
    perturbed = {i: tangent for i, tangent in pairs if not isinstance(tangent, SymbolicZero)}

    def again(inputs: dict[int, Array]) -> tuple[Array, Array, Progress]:
        flow = jax.tree.unflatten(structure, replaced(leaves, inputs))
        return *_solve_again(plan, flow, found), _report(found)

    with jax.default_matmul_precision("highest"):
        found = _search(plan, lax.stop_gradient(primals[0]))
        return jax.jvp(again, ({i: leaves[i] for i in perturbed},), (perturbed,))


def _system(plan: Plan, flow: Problem) -> System:
    equation = dataclasses.replace(plan.equation, forward_mode=True)
    return equation.bind(flow.constants)._replace(mass=flow.mass)


def _solve_from(
    plan: Plan, flow: Problem, anchor: Array, y: Array, ts: Array, **given: Any
) -> Solution:
    """The solve from `y`, in the variable y − `anchor`."""
    equation = plan.equation

    def f(t: Array, change: Array, _: None) -> Array:
        return equation.rhs(flow.constants, t, anchor + change, rules={})

    def jac(t: Array, change: Array, _: None) -> Array:
        return equation.bind(flow.constants).jacobian(t, anchor + change).matrix()

    return solve(
        f,
        y - anchor,
        ts,
        method=plan.method,
        mass_matrix=flow.mass,
        jac=jac if equation.users_jacobian else None,
        jac_sparsity=equation.sparsity,
        throw=False,
        **given,
    )


def _search(plan: Plan, flow: Problem) -> _Search:
    """Follow the flow until it settles or fails."""
    system, zero, zeros = _system(plan, flow), jnp.zeros_like(flow.rtol), jnp.zeros_like(flow.y0)
    first = _first_span(system, flow) if flow.dt0 is None else flow.dt0
    last_stop = jnp.where(jnp.isfinite(_stops(flow)), _stops(flow), 0).max(initial=0)

    def advance(last: _Search) -> _Search:
        running = last.status == _RUNNING  # Other members of a batch take empty spans.
        span = jnp.maximum(last.t, first)
        quiet = _is_quiet(flow, last.y, last.motion) & ((last.peak > 0) | (last.y != 0))
        anchor = jnp.where(quiet, last.y, 0)
        ts = jnp.stack([last.t, last.t + jnp.where(running, span, 0)])
        # One step over very many periods removes an oscillation, and its error estimate with it.
        # But short steps stay short where the estimate is all rounding.
        dt0 = span / jnp.maximum(last.steps / 16, 4)
        given = {"dt0": dt0, "stops": _stops(flow), "max_steps": plan.max_steps}
        given |= _tolerances(flow, last, quiet)
        solution = _solve_from(plan, flow, anchor, last.y, ts, **given)
        t, y = ts[1], _consistent(system, flow, ts[1], anchor + solution.ys[-1])

        step, noise = _euler_step(system, flow, t, y, span, last.peak)
        motion = jnp.maximum(jnp.abs(y - last.y), jnp.abs(step))
        peak, tolerance = jnp.maximum(last.peak, motion), flow.tolerance(y)
        faded = jnp.minimum(_FINE * tolerance, peak / 100)
        # Rounding drifts further in a longer span, so a visible motion that shrinks is real.
        rounding = (motion <= noise) & ((motion <= tolerance) | (motion >= last.motion))
        calm = (rounding | (motion <= jnp.minimum(faded, last.motion))).all()
        calm &= running & solution.ok & (t > last_stop) & _balanced(plan, system, flow, y)
        ahead = _look_ahead(plan, system, flow, t, y, span, peak, faded, calm)

        # A steady drift must not pass for rest once rounding has grown as large as it is.
        steady = (motion >= last.motion) & (motion <= 4 * last.motion)
        lost = (
            steady & (motion <= noise) & (motion > tolerance + jnp.maximum(jnp.abs(y), peak) / 100)
        )
        drifts = lost.any() | (t >= plan.last_time)
        status = jnp.where(ahead.moves, _RUNNING, Status.SUCCESS.value)
        status = jnp.where(drifts, Status.MAX_STEPS.value, status).astype(jnp.int32)
        woke = jnp.where((quiet & ~_is_quiet(flow, y, motion)).any(), t, last.woke)
        y = jnp.where(ahead.moves, y, y + step)
        steps = solution.stats.accepted.astype(plan.dtype)
        fine = _share(steps) * jnp.maximum(jnp.abs(step), motion / 100)
        if not plan.method.implicit:  # It hovers about an equilibrium, some tolerances away.
            fine = jnp.where(motion < peak / 100, _FINE * fine, fine)
        reached = _Search(t, y, steps, motion, peak, fine + noise / 16, woke, ahead, drifts, status)
        failed = _after_failure(flow, last, solution.status)
        return jax.tree.map(lambda a, b: jnp.where(solution.ok, a, b), reached, failed)

    y0 = _consistent(system, flow, zero, flow.y0)
    step, noise = _euler_step(system, flow, zero, y0, first, zeros)
    ahead = _Ahead(zero, jnp.bool_(True), zeros != 0, zero, zero)
    motion, fine = jnp.abs(step), _FINE * jnp.abs(step) + noise / 16
    status = jnp.int32(_RUNNING)
    start = _Search(zero, y0, zero, motion, motion, fine, zero, ahead, zero != 0, status)
    return lax.while_loop(
        lambda search: search.status == _RUNNING, advance, vary(start, varying_axes(flow))
    )


def _share(steps: Array) -> Array:
    """The part of a motion that one step may lose, for it to outlast twice this many."""
    return _FINE / jnp.maximum(1, 4 * _FINE * steps)


def _tolerances(flow: Problem, last: _Search, quiet: Array) -> dict[str, Array]:
    """`rtol` and `atol` for the next span: the user's, or less if those would damp the motion."""
    share = _share(last.steps)
    allowed = jnp.where(last.motion > 0, share * last.motion, jnp.inf)
    rtol = jnp.where(quiet, share, allowed / jnp.abs(last.y)).min()
    fine = jnp.minimum(last.fine, flow.tolerance(last.y))
    return {
        "rtol": jnp.clip(rtol, smallest_rtol(last.y.dtype), flow.rtol),
        "atol": jnp.where(quiet, fine, jnp.minimum(allowed, flow.atol)),
    }


def _after_failure(flow: Problem, last: _Search, status: Array) -> _Search:
    """The search after a span that failed. If our tolerances may be why, it has one more try."""
    # No step meets a fine tolerance where f jumps, so the user's is tried.
    jumps = (status == Status.STEP_TOO_SMALL.value) & jnp.isfinite(last.motion).any()
    # Steps that run out with no oscillation to follow may be chasing rounding, so allow for it.
    resolution = _resolution(flow, last.y, last.peak)
    idle = (last.steps < _FEW_STEPS) | (last.motion.max() < 8 * resolution.max())
    stalls = (status == Status.MAX_STEPS.value) & idle & (last.fine < resolution).any()
    return last._replace(
        motion=jnp.where(jumps, jnp.inf, last.motion),
        fine=last.fine + resolution,
        status=jnp.where(jumps | stalls, _RUNNING, status),
    )


def _first_span(system: System, flow: Problem) -> Array:
    """About the fastest time scale at the start, and no round number that might be a stop."""
    scale = flow.tolerance(flow.y0)
    rates = jnp.abs(_effects(system, jnp.zeros_like(flow.rtol), flow.y0, scale)).max() / scale.max()
    return 0.3719 / jnp.where(jnp.isfinite(rates), jnp.maximum(rates, 1), 1)


def _consistent(system: System, flow: Problem, t: Array, y: Array) -> Array:
    """`y` on a DAE's constraints, to rounding. If far off, it is left for `solve` to refuse."""
    if system.mass is None:
        return y
    tolerance = flow.tolerance(y)
    near = jnp.mean(jnp.square(algebraic.correction(system, t, y) / tolerance)) <= 10**2
    exact = algebraic.consistent(system, t, y, _FINE * tolerance)
    return jnp.where(near & jnp.isfinite(exact).all(), exact, y)


def _patterns(like: Array) -> Array:
    """Three irregular vectors with entries near 1 in size. The first is positive."""
    rng = np.random.default_rng(0)
    signs = np.stack([np.ones(len(like)), (-1) ** np.arange(len(like)), rng.normal(size=len(like))])
    return jnp.asarray(np.sign(signs) * rng.uniform(0.5, 1.5, signs.shape), like.dtype)


def _effects(system: System, t: Array, y: Array, scale: Array) -> Array:
    """How f changes when y does, by each pattern times `scale`."""
    changes = vary(_patterns(y), varying_axes(y)) * scale[None]
    effects = jax.vmap(lambda v: jax.jvp(lambda y: system.rhs(t, y), (y,), (v,))[1])(changes)
    return jnp.where(jnp.isnan(effects), 0, effects)


def _rounding(solver: StageSolver, effects: Array) -> Array:
    """How far a step moves by the rounding errors of an f whose terms are as large as `effects`."""
    terms = jnp.where(jnp.isfinite(effects), jnp.abs(effects), 0).max(0)
    errors = 4 * jnp.finfo(terms.dtype).eps * terms[None] * _patterns(terms)
    return jnp.abs(jax.vmap(solver)(errors, jnp.zeros_like(errors))).max(0)


def _resolution(flow: Problem, y: Array, peak: Array) -> Array:
    """The rounding of the entries themselves. One that was large may be a small difference now."""
    unit = 16 * jnp.finfo(y.dtype).eps
    return unit * jnp.abs(y) + jnp.minimum(unit * peak, flow.tolerance(y))


def _euler_step(
    system: System, flow: Problem, t: Array, y: Array, size: Array, peak: Array
) -> tuple[Array, Array]:
    """A linearly implicit Euler step, and how much of it may be rounding."""
    solver = system.solver(t, y, size)
    found = (
        solver(system.rhs(t, y), jnp.zeros_like(y)),
        _rounding(solver, _effects(system, t, y, y)),
    )
    step, noise = (jnp.where(jnp.isfinite(each), each, 0) for each in found)
    return step, noise + _resolution(flow, y, peak)


def _balanced(plan: Plan, system: System, flow: Problem, y: Array) -> Array:
    """Whether, in the end, each entry of f is no more than a change within tolerance could undo."""
    t, tolerance = jnp.full_like(flow.rtol, plan.last_time), flow.tolerance(y)
    undone = 4 * jnp.abs(_effects(system, t, y, tolerance)).max(0) + tolerance / t
    return ~(jnp.abs(system.rhs(t, y)) > undone).any()


def _look_ahead(
    plan: Plan,
    system: System,
    flow: Problem,
    t: Array,
    y: Array,
    span: Array,
    peak: Array,
    faded: Array,
    calm: Array,
) -> _Ahead:
    """Take ever longer steps from a `calm` state, until one moves it or reaches the last time."""
    zeros, scale = jnp.zeros_like(y), flow.tolerance(y) / flow.rtol
    terms, effects = _effects(system, t, y, y), _effects(system, t, y, scale)
    allowed = jnp.maximum(faded, _resolution(flow, y, peak))

    def look(last: _Ahead) -> _Ahead:
        solver = system.solver(t, y, last.size)
        step, noise = solver(system.rhs(t + last.size, y), zeros), _rounding(solver, effects)
        blind = last.blind | ~(noise < scale / 4)
        moves = ~blind & (jnp.abs(step) > allowed + _rounding(solver, terms))
        # Of a mode of rate λ, this leaves hλ / (1 + hλ)⁵, which is visible up to hλ = 8.
        decay = lax.fori_loop(0, 4, lambda _, v: solver(zeros, v), solver(effects[-1], zeros))
        decays = ~blind & (jnp.abs(decay) > 1e-4 * scale + noise)
        exact = (~blind & (noise < _FINE * scale)).all()
        return _Ahead(
            4 * last.size,
            moves.any(),
            blind,
            jnp.where(decays.any(), last.size, last.slowest),
            jnp.where(exact, last.size, last.reach),
        )

    return lax.while_loop(
        lambda ahead: ~ahead.moves & ~ahead.blind.all() & (ahead.size < 4 * plan.last_time),
        look,
        _Ahead(span, ~calm, zeros != 0, 0 * t, 0 * t),
    )


def _solve_again(plan: Plan, flow: Problem, found: _Search) -> tuple[Array, Array]:
    """The state that was found, with the derivatives of one solve from `y0`; and the status."""
    settled = found.status == Status.SUCCESS.value
    end = jnp.where(settled, found.t + 12 * found.ahead.slowest, 0)
    guides = found.woke * jnp.arange(1, _GUIDES + 1, dtype=plan.dtype) / _GUIDES
    solution = _solve_from(
        plan,
        flow,
        jnp.zeros_like(found.y),
        flow.y0,
        jnp.stack([0 * end, end]),
        rtol=flow.rtol,
        atol=flow.atol,
        stops=jnp.concatenate([_stops(flow), guides]),
        max_steps=4 * plan.max_steps + _GUIDES,
        dt0=flow.dt0,
    )
    y = solution.ys[-1]
    same = (jnp.abs(y - found.y) <= 100 * flow.tolerance(found.y) + found.peak / 100).all()
    status = jnp.where(solution.ok & ~same, Status.MAX_STEPS.value, solution.status)
    status = jnp.where(settled, status, found.status)

    def masked(leaf: Array) -> Array:
        ok = status == Status.SUCCESS.value
        return jnp.where(ok, leaf, lax.stop_gradient(leaf)) if is_inexact(leaf) else leaf

    # Long implicit steps remove what still rings in the derivatives, and keep what is conserved.
    size = jnp.minimum(end, found.ahead.reach)
    solver = _system(plan, lax.stop_gradient(flow)).solver(end, found.y, size)
    rhs = plan.equation.bind(jax.tree.map(masked, flow.constants)).rhs

    def at_rest(y: Array) -> Array:
        return found.y + (y - lax.stop_gradient(y))

    def relax(_: Array, y: Array) -> Array:
        return at_rest(y + solver(rhs(end, y), jnp.zeros_like(y)))

    return lax.fori_loop(0, 6, relax, at_rest(masked(y))), status
