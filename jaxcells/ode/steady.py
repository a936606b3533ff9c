"""`steady_state`: follow the flow until it settles, then differentiate one solve that goes as far.

The flow is solved over spans that double. A stiff method's long steps damp any motion that is below
the tolerance, even one that oscillates or grows. So an entry that has become that quiet is solved
for as a change since the start of the span, with a tolerance in proportion to its last motion.

Once nothing moves, implicit Euler steps of ever greater length look ahead for slower processes.
They also find the slowest mode that a perturbation could excite, which the derivatives wait for.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaxcells._jax.arguments import replaced
from jaxcells._jax.meshes import with_auto_axes
from jaxcells._jax.values import concrete_or_none, is_inexact
from jaxcells.core.placement import common_dtype, real_dtype, vary, varying_axes, widened
from jaxcells.core.types import DType, PyTree
from jaxcells.linalg.ravel import Layout
from jaxcells.ode import options
from jaxcells.ode.equation import Equation
from jaxcells.ode.mass import Mass
from jaxcells.ode.matrices import checked_mass, checked_sparsity
from jaxcells.ode.methods.base import Method
from jaxcells.ode.solve import solve
from jaxcells.ode.status import Solution, SolveError, Status
from jaxcells.ode.stepping import algebraic
from jaxcells.ode.system import StageSolver, System
from jaxcells.ode.tracing import trace_equation, with_sparsity

_OPTIONS = (
    "method",
    "rtol",
    "atol",
    "dt0",
    "max_steps",
    "stops",
    "mass_matrix",
    "jac",
    "jac_sparsity",
    "throw",
)
_REFUSED = {
    "ts": "the flow starts at t = 0, and is followed until it settles",
    "fixed_steps": "only error control can tell that a flow has settled",
    "adjoint": "the derivatives are those of the steps",
    "events": "solve past the last event, and start from there",
    "max_events": "there are no events",
    "dense": "only the last state is kept",
}

_RUNNING = -1
# A quiet entry's tolerance is this part of its motion, and a motion that has faded is this part of
# the tolerance.
_FINE = 1e-3
# The differentiated solve has this many stops while quiet entries wake, so that it follows them.
_GUIDES = 64


class SteadyState(NamedTuple):
    """The result of `steady_state`.

    Attributes:
        y: The state in which the flow settles, with the structure of `y0`. NaN on a failure.
        status: A value of `Status`, as an integer array.
    """

    y: PyTree
    status: Array

    @property
    def ok(self) -> Array:
        """Whether the flow settled."""
        return self.status == Status.SUCCESS.value


def steady_state(
    f: Callable[[Any, PyTree, Any], PyTree], y0: PyTree, args: PyTree = None, **solve_options: Any
) -> SteadyState:
    """The state in which the flow of M dy/dt = f(t, y, args) from y(0) = y0 settles.

    The flow itself is followed, so the result keeps every conserved quantity of `y0` and lies in
    its basin. `jvp`, `grad` and `hessian` work with respect to `y0`, `args` and whatever `f` closes
    over.

    Args:
        f: The right-hand side. It returns a pytree like `y0`.
        y0: A pytree of real or complex arrays. It fixes the dtype of the result.
        args: Passed to `f`.
        **solve_options: `method`, `rtol`, `atol`, `dt0`, `max_steps`, `stops`, `mass_matrix`,
            `jac`, `jac_sparsity` and `throw`, as for `solve`. `max_steps` applies to each doubling
            of the time.

    Returns:
        A result with `y`, `ok` and `status`. A flow that oscillates or drifts for ever has the
        status `MAX_STEPS`. On any failure `y` is NaN and its derivatives are zero, so under `jit`
        or `vmap` check `ok`.

    Raises:
        SolveError: If the flow does not settle, `throw` is true and the status is concrete.
    """
    method, rtol, atol, dt0, max_steps, stops, mass, jac, sparsity, throw = _filled(solve_options)
    options.check_function(f)
    options.check_options(method, dt0, None, max_steps, mass, jac, sparsity, None, throw)
    y0 = options.as_state(y0)
    layout, dtype = Layout.of(y0), widened(real_dtype(common_dtype(y0)))
    options.check_tolerances(rtol, atol, dtype, adaptive=True)
    sparsity = checked_sparsity("steady_state", sparsity, layout.size, dtype, needed=True)
    mass = checked_mass(mass, layout, sparsity)
    stops = jnp.asarray(options.as_times("stops", () if stops is None else stops), dtype)

    arrays = y0, mass, stops, rtol, atol, dt0
    with jax.default_matmul_precision("highest"):
        equation, constants = trace_equation(
            f, jac, args, layout, dtype, varying_axes(arrays), method.implicit
        )
        equation = with_sparsity(equation, constants, sparsity, layout.size, dtype)
        with jax.disable_jit(False):
            result, report = _steady(_Plan(equation, method, max_steps, dtype), constants, *arrays)
    if throw and concrete_or_none(result.status):
        raise _failure(*map(concrete_or_none, (result.status, *report)), method=method)
    return result


def _filled(given: dict[str, Any]) -> list[Any]:
    """The values of `_OPTIONS`, with the defaults of `solve`."""
    for name in given:
        if name in _REFUSED:
            raise TypeError(f"steady_state: got {name}, which does not apply: {_REFUSED[name]}.")
        if name not in _OPTIONS:
            raise TypeError(f"steady_state: got {name}; expected one of {', '.join(_OPTIONS)}.")
    parameters = inspect.signature(solve).parameters
    return [given.get(name, parameters[name].default) for name in _OPTIONS]


class _Plan(NamedTuple):
    """All that the compiled search depends on, other than arrays."""

    equation: Equation
    method: Method
    max_steps: int
    dtype: DType

    @property
    def last_time(self) -> float:
        """A flow that still moves at this time does not settle."""
        return min(float(jnp.finfo(self.dtype).max) ** 0.5, 1e40)


class _Flow(NamedTuple):
    """The arrays of the problem, with the state as a real vector."""

    y0: Array
    constants: tuple[Array, ...]
    mass: Mass | None
    stops: Array
    rtol: Array
    atol: Array
    dt0: Array | None

    def tolerance(self, y: Array) -> Array:
        return self.atol + self.rtol * jnp.abs(y)

    def is_quiet(self, y: Array, motion: Array) -> Array:
        return motion < self.tolerance(y) + 100 * self.atol


class _Report(NamedTuple):
    """What the advice on a failure depends on."""

    t: Array  # up to which the flow was followed
    drifts: Array
    settled: Array  # whether the flow settled, whatever became of its derivatives


class _Search(NamedTuple):
    """The flow at the end of a span."""

    t: Array
    y: Array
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


@functools.partial(jax.jit, static_argnums=0)
def _steady(plan: _Plan, *arrays: PyTree) -> tuple[SteadyState, _Report]:
    return with_auto_axes(functools.partial(_result, plan), *arrays)


def _result(
    plan: _Plan,
    constants: tuple[Array, ...],
    y0: PyTree,
    mass: Array | Mass | None,
    stops: Array,
    rtol: Array,
    atol: PyTree,
    dt0: Array | None,
) -> tuple[SteadyState, _Report]:
    layout, dtype = Layout.of(y0), plan.dtype
    rtol, atol, dt0 = lax.stop_gradient((rtol, atol, dt0))
    flow = _Flow(
        layout.ravel(y0, dtype),
        (),
        None if mass is None else Mass.of(mass, dtype, plan.equation.sparsity),
        stops,
        jnp.maximum(jnp.asarray(rtol, dtype), options.smallest_rtol(dtype)),
        options.atol_vector(atol, layout, dtype),
        None if dt0 is None else jnp.abs(jnp.asarray(dt0, dtype)),
    )
    flow = vary(flow, varying_axes((flow, constants)))._replace(constants=constants)
    y, status, report = _settle(plan, flow)
    y = layout.unravel(jnp.where(status == Status.SUCCESS.value, y, jnp.nan))
    y = jax.tree.map(lambda leaf, like: leaf.astype(like.dtype), y, y0)
    return SteadyState(y, status), report._replace(t=lax.stop_gradient(report.t))


def _report(found: _Search) -> _Report:
    return _Report(found.t, found.drifts, found.status == Status.SUCCESS.value)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _settle(plan: _Plan, flow: _Flow) -> tuple[Array, Array, _Report]:
    found = _search(plan, flow)
    return found.y, found.status, _report(found)


@functools.partial(_settle.defjvp, symbolic_zeros=True)
def _settle_jvp(plan: _Plan, primals: Any, tangents: Any) -> tuple[PyTree, PyTree]:
    leaves, structure = jax.tree.flatten(primals[0])
    pairs = enumerate(jax.tree.leaves(tangents))
    perturbed = {i: tangent for i, tangent in pairs if not isinstance(tangent, SymbolicZero)}

    def again(inputs: dict[int, Array]) -> tuple[Array, Array, _Report]:
        flow = jax.tree.unflatten(structure, replaced(leaves, inputs))
        return *_solve_again(plan, flow, found), _report(found)

    with jax.default_matmul_precision("highest"):
        found = _search(plan, lax.stop_gradient(primals[0]))
        return jax.jvp(again, ({i: leaves[i] for i in perturbed},), (perturbed,))


def _system(plan: _Plan, flow: _Flow) -> System:
    equation = dataclasses.replace(plan.equation, forward_mode=True)
    return equation.bind(flow.constants)._replace(mass=flow.mass)


def _solve_from(
    plan: _Plan, flow: _Flow, anchor: Array, y: Array, ts: Array, **given: Any
) -> Solution:
    """The solve from `y`, in the variable y − `anchor`."""
    equation = plan.equation

    def f(t: Array, change: Array, _: None) -> Array:
        return equation.rhs(flow.constants, t, anchor + change, rules={})

    def jac(t: Array, change: Array, _: None) -> Array:
        return equation.bind(flow.constants).jacobian(t, anchor + change).matrix()

    given = {"atol": flow.atol, "stops": flow.stops, "max_steps": plan.max_steps, **given}
    return solve(
        f,
        y - anchor,
        ts,
        method=plan.method,
        rtol=flow.rtol,
        mass_matrix=flow.mass,
        jac=jac if equation.users_jacobian else None,
        jac_sparsity=equation.sparsity,
        throw=False,
        **given,
    )


def _search(plan: _Plan, flow: _Flow) -> _Search:
    """Follow the flow until it settles or fails."""
    system, zero, zeros = _system(plan, flow), jnp.zeros_like(flow.rtol), jnp.zeros_like(flow.y0)
    first = _first_span(system, flow) if flow.dt0 is None else flow.dt0
    last_stop = jnp.where(jnp.isfinite(flow.stops), flow.stops, 0).max(initial=0)

    def advance(last: _Search) -> _Search:
        running = last.status == _RUNNING  # Other members of a batch take empty spans.
        span, tolerance = jnp.maximum(last.t, first), flow.tolerance(last.y)
        quiet = flow.is_quiet(last.y, last.motion) & ((last.peak > 0) | (last.y != 0))
        anchor = jnp.where(quiet, last.y, 0)
        ts = jnp.stack([last.t, last.t + jnp.where(running, span, 0)])
        atol = jnp.where(quiet, jnp.minimum(last.fine, tolerance), flow.atol)
        solution = _solve_from(plan, flow, anchor, last.y, ts, atol=atol, dt0=span / 4)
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
        woke = jnp.where((quiet & ~flow.is_quiet(y, motion)).any(), t, last.woke)
        y = jnp.where(ahead.moves, y, y + step)
        fine = _FINE * jnp.maximum(jnp.abs(step), motion / 100)
        if not plan.method.implicit:  # It hovers about an equilibrium, some tolerances away.
            fine = jnp.where(motion < peak / 100, _FINE * fine, fine)
        reached = _Search(t, y, motion, peak, fine + noise / 16, woke, ahead, drifts, status)
        # No step meets the fine tolerance where f jumps, so the user's gets a try.
        retry = quiet.any() & (solution.status == Status.STEP_TOO_SMALL.value)
        failed = last._replace(
            motion=zeros + jnp.inf, status=jnp.where(retry, _RUNNING, solution.status)
        )
        return jax.tree.map(lambda a, b: jnp.where(solution.ok, a, b), reached, failed)

    y0 = _consistent(system, flow, zero, flow.y0)
    step, noise = _euler_step(system, flow, zero, y0, first, zeros)
    ahead = _Ahead(zero, jnp.bool_(True), zeros != 0, zero, zero)
    motion, fine = jnp.abs(step), _FINE * jnp.abs(step) + noise / 16
    start = _Search(zero, y0, motion, motion, fine, zero, ahead, zero != 0, jnp.int32(_RUNNING))
    return lax.while_loop(
        lambda search: search.status == _RUNNING, advance, vary(start, varying_axes(flow))
    )


def _first_span(system: System, flow: _Flow) -> Array:
    """About the fastest time scale at the start, and no round number that might be a stop."""
    scale = flow.tolerance(flow.y0)
    rates = jnp.abs(_effects(system, jnp.zeros_like(flow.rtol), flow.y0, scale)).max() / scale.max()
    return 0.3719 / jnp.where(jnp.isfinite(rates), jnp.maximum(rates, 1), 1)


def _consistent(system: System, flow: _Flow, t: Array, y: Array) -> Array:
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


def _resolution(flow: _Flow, y: Array, peak: Array) -> Array:
    """The rounding of the entries themselves. One that was large may be a small difference now."""
    unit = 16 * jnp.finfo(y.dtype).eps
    return unit * jnp.abs(y) + jnp.minimum(unit * peak, flow.tolerance(y))


def _euler_step(
    system: System, flow: _Flow, t: Array, y: Array, size: Array, peak: Array
) -> tuple[Array, Array]:
    """A linearly implicit Euler step, and how much of it may be rounding."""
    solver = system.solver(t, y, size)
    found = (
        solver(system.rhs(t, y), jnp.zeros_like(y)),
        _rounding(solver, _effects(system, t, y, y)),
    )
    step, noise = (jnp.where(jnp.isfinite(each), each, 0) for each in found)
    return step, noise + _resolution(flow, y, peak)


def _balanced(plan: _Plan, system: System, flow: _Flow, y: Array) -> Array:
    """Whether, in the end, each entry of f is no more than a change within tolerance could undo."""
    t, tolerance = jnp.full_like(flow.rtol, plan.last_time), flow.tolerance(y)
    undone = 4 * jnp.abs(_effects(system, t, y, tolerance)).max(0) + tolerance / t
    return ~(jnp.abs(system.rhs(t, y)) > undone).any()


def _look_ahead(
    plan: _Plan,
    system: System,
    flow: _Flow,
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


def _solve_again(plan: _Plan, flow: _Flow, found: _Search) -> tuple[Array, Array]:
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
        stops=jnp.concatenate([flow.stops, guides]),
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


def _failure(status: Any, t: Any, drifts: Any, settled: Any, *, method: Method) -> SolveError:
    """The error for a concrete, failed search."""
    status = Status(int(status))
    if settled:
        advice = (
            "the flow settles, but the solve for its derivatives did not get there. Raise "
            "max_steps, or lower atol and rtol if the flow passes close to an unstable state."
        )
    elif drifts:
        advice = (
            "the flow does not settle: it drifts or grows for ever, or too slowly to tell from "
            "rounding. Check f and args; for a very slow process, use float64."
        )
    elif status is Status.MAX_STEPS:
        advice = (
            "the flow does not settle in max_steps further steps: it oscillates or grows. Look at "
            "it with solve, and raise max_steps if it is only weakly damped."
        )
        advice += "" if method.implicit else " If it is stiff, use method=Rodas5P()."
    elif status is Status.BAD_TIMES:
        advice = "check stops, and whether f depends on t too finely for the dtype of y0."
    elif status is Status.NOT_FINITE:
        advice = (
            "the flow blows up, or y0, f or its derivative is NaN or infinite. Check y0, args and "
            "the domain of f, and jac_sparsity if given."
        )
    else:
        advice = (
            "the flow blows up, f jumps at a time that is not in stops, or y0 does not satisfy the "
            "algebraic equations of mass_matrix. Look at it with solve."
        )
    return SolveError(f"steady_state failed with {status.name} after t = {float(t):.3g}: {advice}")
