"""A whole solve: a loop of attempts for each phase, in turn.

A member of a batch leaves a phase when it must, and waits for the others there. So its steps do not
depend on theirs, and a phase that no member enters costs nothing.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcells._jax.in_turn import in_turn
from jaxcells._jax.switches import KINKS
from jaxcells._jax.unvmap import unvmap_max
from jaxcells.core.placement import select, vary, varying_axes
from jaxcells.ode import algebraic
from jaxcells.ode.attempt import Carry, attempt
from jaxcells.ode.autodiff.probe import Probe
from jaxcells.ode.autodiff.tape import Tape
from jaxcells.ode.control.adaptive import Controller
from jaxcells.ode.control.handover import Standing
from jaxcells.ode.driver import Driver
from jaxcells.ode.equation import system_from
from jaxcells.ode.problem import Problem
from jaxcells.ode.status import Reason, Report, growth, is_failure
from jaxcells.ode.step import Point, Values

T = TypeVar("T")

# From this many states on, an unused Jacobian costs more than the branch, which copies the buffers.
_IN_BRANCH = 64


def run(
    driver: Driver, problem: Problem, probe: Probe | None = None, tape: Tape | None = None
) -> tuple[Values, Report, Tape | None]:
    """Solve a prepared problem. See `autodiff` for the probe to heed and the tape to fill."""
    first, *later = driver.phases
    start = _first(first, problem, probe, tape)
    carry = _until_left(first, problem, probe, start)
    handovers: tuple[Array, ...] = ()  # the number of the first step of each later phase
    for phase in later:
        carry, handovers = _stateless(carry), (*handovers, carry.controller.accepted)
        carry = carry._replace(tape=_with_handovers(carry.tape, handovers))
        if phase.method.implicit:
            carry, afresh = _last_resort(phase, problem, probe, carry, _stateless(start))
            handovers = tuple(jnp.where(afresh, 0, step) for step in handovers)
        else:
            carry = _if_entered(phase, problem, probe, carry)
    handovers += (carry.controller.accepted,) * driver.without_last

    point, counts, tape = carry.point, carry.controller, _with_handovers(carry.tape, handovers)
    edges = [jnp.int32(0), *handovers, counts.accepted]
    report = Report(
        carry.reason,
        counts.accepted,
        counts.rejected,
        carry.evaluations,
        tuple(end - begin for begin, end in itertools.pairwise(edges)),
        point.elapsed,
        growth(problem.y0, point.y),
        counts.size,
        point.tally and point.tally.effects,
    )
    if probe and probe.kept and tape and carry.tangents:
        found = probe.sensitivities(carry.tangents, carry.probed)
        tape = dataclasses.replace(tape, sensitivities=found)
    return driver.values(point, carry.saved), report, tape


def _with_handovers(tape: Tape | None, known: tuple[Array, ...]) -> Tape | None:
    return tape and dataclasses.replace(tape, handovers=known + tape.handovers[len(known) :])


def _first(driver: Driver, problem: Problem, probe: Probe | None, tape: Tape | None) -> Carry:
    def start(problem: Problem) -> tuple[Point, Array]:
        point = driver.first_point(problem, probe is not None or tape is not None)
        return _with_state(driver, problem, point)

    point, slope = start(problem)
    finite = jnp.isfinite(problem.y0 if driver.in_lockstep else problem.y0 + 0 * slope).all()
    reason = jnp.int32(Reason.RUNNING)
    if problem.mass is not None:
        reason = algebraic.check_start(
            system_from(driver.equation, problem, point.elapsed), problem
        )
    reason = jnp.where(finite, reason, Reason.BAD_START.value)
    reason = jnp.where(problem.refusal == Reason.RUNNING.value, reason, problem.refusal)
    controller = Controller.first(driver.control.first_size(problem, driver.method, slope))
    saved, later = driver.blank(problem), driver.later_phases
    tangents = probe.start(lambda problem: start(problem)[0], problem) if probe else None
    return Carry(
        point,
        tangents,
        controller.bounded(problem),
        Standing.first(len(driver.phases), slope.dtype) if later else None,
        reason,
        attempts=jnp.int32(0),
        evaluations=jnp.int32(not driver.in_lockstep or point.state is not None),
        peak=problem.peak,
        saved=saved,
        probed=tangents.blank(saved) if probe and tangents and (probe.kept or driver.past) else [],
        tape=tape,
    )


def _with_state(driver: Driver, problem: Problem, point: Point) -> tuple[Point, Array]:
    """The point as the method starts from it, and f there."""
    # The last stage of a step may serve as the first of the next, unless an effect or a stop
    # changes f between them. Nor across a switch, where its tangent would lack the saltation.
    unbroken = problem.stops is None and not driver.events and not driver.equation.has_switches
    problem = driver.reading(problem, point)
    system, t = system_from(driver.equation, problem, point.elapsed), problem.time(point.elapsed)
    slope = system.rhs(t, point.y)
    state = driver.method.first_state(system, t, point.y, slope, unbroken)
    return point._replace(state=state), slope


def _stateless(carry: Carry) -> Carry:
    """The carry without the state of the method that it comes from."""
    point, tangents = carry.point._replace(state=None), carry.tangents
    if tangents:
        tangents = tangents._replace(points=[p._replace(state=None) for p in tangents.points])
    return carry._replace(point=point, tangents=tangents)


def _until_left(driver: Driver, problem: Problem, probe: Probe | None, carry: Carry) -> Carry:
    """Make attempts until every member has ended or left this phase."""
    if probe:
        probe = dataclasses.replace(probe, in_time=probe.in_time or driver.shifts(problem))
        if len(probe.directions) > 1 and not driver.method.implicit:  # See `events.kinks`.
            equation = dataclasses.replace(driver.equation, moving=driver.equation.moving | {KINKS})
            driver = dataclasses.replace(driver, equation=equation)
    loop = functools.partial(
        lax.while_loop,
        lambda carry: unvmap_max(carry.runs_in(driver.phase)),
        functools.partial(attempt, driver, problem, probe),
    )
    carry = vary(carry, varying_axes(problem))
    return in_turn(loop, carry) if driver.in_turn and driver.method.implicit else loop(carry)


def _if_entered(driver: Driver, problem: Problem, probe: Probe | None, carry: Carry) -> Carry:
    """A later explicit phase. Its method's state, which may be dear, is found only on entry."""

    def start(problem: Problem, point: Point) -> Point:
        return _with_state(driver, problem, point)[0]

    def enter(carry: Carry) -> Carry:
        tangents = carry.tangents
        if probe and tangents:
            tangents = probe.carried(start, problem, carry.point, tangents)
        carry = carry._replace(
            point=start(problem, carry.point),
            tangents=tangents,
            evaluations=carry.evaluations + carry.runs_in(driver.phase).astype(jnp.int32),
        )
        return _stateless(_until_left(driver, problem, probe, carry))

    # This runs at most once. Unlike a `cond`, it copies no buffer.
    return lax.while_loop(lambda carry: unvmap_max(carry.runs_in(driver.phase)), enter, carry)


def _last_resort(
    driver: Driver, problem: Problem, probe: Probe | None, carry: Carry, start: Carry
) -> tuple[Carry, Array]:
    """The implicit phase, and whether the solve began afresh in it.

    One that has failed does so once, with all of `max_steps`. So whatever the implicit method can
    solve alone is solved, however the explicit ones have misjudged it.
    """
    assert start.standing is not None
    blank = jax.tree.map(jnp.zeros_like, (start.saved, start.probed))
    start = start._replace(standing=start.standing._replace(phase=jnp.int32(driver.phase)))
    start = start._replace(saved=blank[0], probed=blank[1])

    def wanted(state: tuple[Carry, Array]) -> Array:
        carry, afresh = state
        return unvmap_max(carry.runs_in(driver.phase) | (is_failure(carry.reason) & ~afresh))

    def go_on(state: tuple[Carry, Array]) -> tuple[Carry, Array]:
        carry, afresh = state
        now = is_failure(carry.reason) & ~afresh
        fresh = start._replace(evaluations=carry.evaluations, tape=None)
        # The tape needs no clearing: all of it that is read will have been written again.
        chosen = select(now, fresh, carry._replace(tape=None))
        handovers = tuple(jnp.where(now, 0, n) for n in carry.tape.handovers) if carry.tape else ()
        carry = chosen._replace(
            attempts=carry.attempts, tape=_with_handovers(carry.tape, handovers)
        )
        return _until_left(driver, problem, probe, carry), afresh | now

    state = vary((carry, jnp.bool_(False)), varying_axes(problem))
    loop = functools.partial(lax.while_loop, wanted, go_on)
    return unless_skipped(driver, problem, wanted(state), loop, state)


def unless_skipped(
    driver: Driver, problem: Problem, entered: Array, loop: Callable[[T], T], carry: T
) -> T:
    """`loop(carry)` of a phase, which takes no step unless it is `entered`.

    XLA moves the constant part of a Jacobian ahead of its loop, where it is computed even if the
    loop is never entered. It moves nothing out of a branch.
    """
    if driver.phase and driver.method.implicit and problem.y0.shape[-1] >= _IN_BRANCH:
        return lax.cond(entered, loop, lambda carry: carry, carry)
    return loop(carry)
