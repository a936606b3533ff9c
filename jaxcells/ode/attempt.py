"""One attempt at a step: take it, judge it, and say whether the solve goes on."""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells._jax.unvmap import unvmap_max
from jaxcells.core.placement import select
from jaxcells.ode.autodiff.probe import Probe, Tangents, Trial
from jaxcells.ode.autodiff.tape import Tape
from jaxcells.ode.control import adaptive, errors, handover
from jaxcells.ode.control.adaptive import Adaptive, Controller, Verdict
from jaxcells.ode.control.errors import Errors
from jaxcells.ode.control.handover import Standing
from jaxcells.ode.control.poles import poles
from jaxcells.ode.control.stiffness import Stiffness, slope_error
from jaxcells.ode.delay.past import Past
from jaxcells.ode.driver import Driver
from jaxcells.ode.equation import system_from
from jaxcells.ode.events import saltation
from jaxcells.ode.indexing import put, row
from jaxcells.ode.methods.base import Secant
from jaxcells.ode.problem import Problem, resolved_size
from jaxcells.ode.progress import show_progress
from jaxcells.ode.saving import Segments
from jaxcells.ode.status import Reason
from jaxcells.ode.step import Choices, Point, Taken


class Carry(NamedTuple):
    """What one attempt hands to the next."""

    point: Point  # where the last accepted step ended
    tangents: Tangents | None  # the probe's, at that point
    controller: Controller
    standing: Standing | None  # if there are several phases
    reason: Array
    attempts: Array  # the same for all members of a batch
    evaluations: Array
    peak: Array | None  # see `Problem.peak`
    # Every attempt writes to these, at a place that later attempts overwrite unless it was
    # accepted. That spares a select over whole buffers, also for idle members of a batch.
    saved: list[Array]
    probed: list[Array]  # the probe's of these, if it keeps them
    tape: Tape | None

    def runs_in(self, phase: int) -> Array:
        """Whether the next attempt is for this phase to make."""
        running = self.reason == Reason.RUNNING.value
        return running & (self.standing.phase == phase) if self.standing else running


class _Tried(NamedTuple):
    """A step before it is judged."""

    taken: Taken
    sizes: Errors  # in units of the tolerance, the probe's included
    stiffness: Stiffness | None  # of an explicit step
    of_jacobian: Array | None
    slides: Array | None
    tangents: Tangents | None
    changes: list[Array]  # the probe's, of what the step saves


def attempt(driver: Driver, problem: Problem, probe: Probe | None, carry: Carry) -> Carry:
    """Try one step by the driver's method. A member of a batch that is idle stays as it is."""
    point, controller, tape = carry.point, carry.controller, carry.tape
    problem, running = problem._replace(peak=carry.peak), carry.runs_in(driver.phase)
    problem = problem.having_seen(point.y)
    index = carry.attempts if driver.in_lockstep else controller.accepted
    start, which = point.elapsed, driver.next_breakpoint(problem, point, index)
    limit = row(problem.breakpoints, which)
    size = driver.method.bounded(point.state, controller.size)
    if driver.past and point.windows is not None:
        size = jnp.minimum(
            size, driver.past.reach(problem, start, point.windows) / adaptive.STRETCH
        )
    size = tape.rounded(size) if tape else size
    end = limit if driver.in_lockstep else adaptive.end(start, size, limit)
    choice = driver.method.choose(point.state, end - start)

    tried = _tried(driver, problem, probe, carry, index, end, which, choice)
    taken, sizes, lands = tried.taken, tried.sizes, end == limit
    adapts = isinstance(driver.control, Adaptive)
    finite = jnp.isfinite(taken.before.y + taken.step.increment).all()
    if not adapts:
        finite &= taken.step.unstable is None or ~taken.step.unstable
        sizes = Errors(jnp.where(finite, 0, jnp.inf), None, None)
    if taken.search is not None:
        finite &= taken.search.finite
        refused = taken.search.too_long | ~taken.search.finite
        error = jnp.maximum(sizes.end, taken.search.error * adapts)
        sizes = sizes._replace(end=jnp.where(refused, jnp.inf, error))
    near_pole = None
    if adapts and driver.equation.has_poles:
        met = poles(driver.equation.rhs, driver.reading(problem, point), taken)
        sizes, near_pole = sizes._replace(end=jnp.where(met.crossed, jnp.inf, sizes.end)), met.near
    verdict = Verdict(sizes, tried.of_jacobian, end - start, lands)
    accept, controller = driver.control.judge(driver.method, controller, verdict)
    accept &= running
    controller = controller.counted(accept, running).bounded(problem)
    standing = carry.standing
    if standing and tried.stiffness and (later := driver.later_phases):
        lengths = end - start, controller.size, limit - start
        outcome = handover.Outcome(point.y, taken.step, tried.stiffness, accept, *lengths)
        standing, next_size = handover.weighed(standing, later, driver.stiff_cost, problem, outcome)
        controller = controller._replace(size=next_size)
        standing, controller = select(
            running, (standing, controller), (carry.standing, carry.controller)
        )
    reached, tangents = select(accept, (taken.after, tried.tangents), (point, carry.tangents))
    seen = problem.having_seen(reached.y)
    if tangents and seen.peak is not None:  # Their peaks are in units of atol.
        ratio = problem.atol[0] / seen.atol[0]
        peaks = [jnp.minimum(peak * ratio, jnp.finfo(ratio.dtype).max) for peak in tangents.peaks]
        tangents = tangents._replace(peaks=peaks)

    if driver.in_lockstep:
        failure = jnp.where(accept, Reason.RUNNING.value, Reason.FIXED_STEP.value)
        done = index + 1 >= len(problem.breakpoints)
    else:
        failure = controller.failure(reached.elapsed, finite, driver.most_steps(problem))
        done = taken.after.elapsed >= problem.breakpoints[-1]
    failure = _cause(driver, problem, taken, failure, near_pole)
    ending = _ending(driver, problem, tried, done)
    reason = jnp.where(accept & (ending != Reason.RUNNING.value), ending, failure)
    reason = jnp.where(running, reason, carry.reason).astype(jnp.int32)
    if driver.progress:
        first, goes_on = unvmap_max(carry.attempts == 0), reason == Reason.RUNNING.value
        show_progress(problem, start, reached.elapsed, first, goes_on)
    entries = driver.entries(problem, index, taken)
    carry = Carry(
        reached,
        tangents,
        controller,
        standing,
        reason,
        carry.attempts + 1,
        carry.evaluations + running.astype(jnp.int32) * taken.step.evaluations,
        seen.peak,
        [put(buffer, e.slot, e.value) for buffer, e in zip(carry.saved, entries, strict=True)],
        list(map(put, carry.probed, itertools.cycle(e.slot for e in entries), tried.changes)),
        tape and tape.write(driver.phase, index, point, size, lands, Choices(choice, taken.firing)),
    )
    return _with_windows(driver.past, problem, carry) if driver.past else carry


def _with_windows(past: Past, problem: Problem, carry: Carry) -> Carry:
    """The carry with what the next step reads of the past.

    That is read here, after this step's write. If the next step read it before its own write, XLA
    would copy the whole buffer.
    """
    (segments,), point, tangents = carry.saved, carry.point, carry.tangents
    windows = past.windows(problem, segments, point.elapsed)
    if tangents:
        pairs = zip(tangents.points, carry.probed, strict=True)
        tangents = tangents._replace(points=[p._replace(windows=windows.of(b)) for p, b in pairs])
    return carry._replace(point=point._replace(windows=windows.of(segments)), tangents=tangents)


def _tried(
    driver: Driver,
    problem: Problem,
    probe: Probe | None,
    carry: Carry,
    index: Array,
    end: Array,
    which: Array,
    choice: Array | None,
) -> _Tried:
    """Step number `index`, to `end`, which is at most breakpoint number `which`."""

    def trial(
        problem: Problem, point: Point
    ) -> tuple[Trial, tuple[Taken, Array | None, Array | None]]:
        """What the probe differentiates, and what it does not."""
        problem = driver.reading(problem, point)
        taken = driver.advance(
            problem, point, end, row(problem.breakpoints, which), Choices(choice)
        )
        found, of_jacobian, slides = _errors(driver, problem, taken)
        entries = driver.entries(problem, index, taken) if carry.probed else []
        taken = taken._replace(step=taken.step._replace(solve=None))
        kept = [entry.value for entry in entries], taken.step.secant
        return (taken.after, found, kept), (taken, of_jacobian, slides)

    def stiffness_by(secant: Secant | None) -> Stiffness | None:
        return secant and Stiffness.of(problem, point.y, secant, end - point.elapsed)

    point = carry.point
    if probe is None or carry.tangents is None:
        (_, found, _), (taken, of_jacobian, slides) = trial(problem, point)
        sizes = adaptive.sizes(adaptive.with_step_atol(problem, taken), found, point.y)
        return _Tried(taken, sizes, stiffness_by(taken.step.secant), of_jacobian, slides, None, [])

    (_, found, _), (taken, of_jacobian, slides), tangents, probed, kept = probe.alongside(
        trial, problem, point, carry.tangents
    )
    changes, secant = [change for each, _ in kept for change in each], kept[0][1]
    # A stiff mode may be alive in the probe alone.
    if (stiffness := stiffness_by(taken.step.secant)) and (of_probe := stiffness_by(secant)):
        if "t" in driver.equation.moving:
            of_slope = slope_error(problem, taken, stiffness, len(probe.directions))
            probed = probed._replace(end=jnp.maximum(probed.end, of_slope))
        stiffness = stiffness.or_stiffer(of_probe)
    sizes = adaptive.sizes(adaptive.with_step_atol(problem, taken), found, point.y)
    # At a kink in f the probe's equation jumps. That may shorten steps, but not stall them.
    resolved = end - point.elapsed > resolved_size(point.elapsed)
    sizes = jax.tree.map(lambda a, b: jnp.maximum(a, jnp.where(resolved, b, 0)), sizes, probed)
    return _Tried(taken, sizes, stiffness, of_jacobian, slides, tangents, changes)


def _errors(
    driver: Driver, problem: Problem, taken: Taken
) -> tuple[Errors, Array | None, Array | None]:
    """A step's errors; that of its Jacobian; and whether it slides along a switch."""
    equation, method, saver = driver.equation, driver.method, driver.saver
    found = errors.of_method(taken)
    if not isinstance(driver.control, Adaptive):
        return found, None, None
    system, of_jacobian = system_from(equation, problem, taken.before.elapsed), None
    if method.implicit and isinstance(saver, Segments):
        always = saver.every_step or equation.has_events
        within = errors.of_dense_output(problem, system, taken, method.gamma, always)
        found = Errors(found.end, found.y, *within)
    if (
        isinstance(saver, Segments)
        and len(problem.saves) > 1 + saver.from_start
        and "t" in equation.rhs.traits.result
    ):
        missed = errors.of_forcing(problem, system, taken, method.gamma)
        off = adaptive.sizes(adaptive.with_step_atol(problem, taken), found, taken.before.y).within
        if off is not None:  # A step further off is rejected anyway, and must raise the alarm.
            missed &= off <= adaptive.DENSE_ALARM
        found = found._replace(end=jnp.where(missed, jnp.inf, found.end))
    if method.implicit and equation.jacobian_in_doubt:
        of_jacobian = errors.of_jacobian(problem, system, taken)
    slides = equation.has_switches and saltation.slides(equation, method, problem, taken)
    return found, of_jacobian, None if slides is False else slides


def _cause(
    driver: Driver, problem: Problem, taken: Taken, failure: Array, near_pole: Array | None
) -> Array:
    """The `Reason` of a failure, more exactly than the controller knows it."""
    if near_pole is not None:
        stalled = (failure == Reason.STEP_TOO_SMALL.value) | (failure == Reason.NOT_FINITE.value)
        failure = jnp.where(near_pole & stalled, Reason.POLE.value, failure)
    if problem.mass is not None:  # No shorter step mends a restart that has failed.
        failure = jnp.where(jnp.isfinite(taken.before.y).all(), failure, Reason.NO_RESTART.value)
    return driver.events.failure(taken, failure) if driver.events else failure


def _ending(driver: Driver, problem: Problem, tried: _Tried, done: Array) -> Array:
    """The `Reason` why the solve ends with this step if it is accepted, or `RUNNING`."""
    ending = jnp.where(done, Reason.DONE.value, Reason.RUNNING.value)
    if driver.events:
        ending = driver.events.ending(problem, tried.taken, done)
    if tried.slides is not None:
        ending = jnp.where(tried.slides, Reason.SLIDING.value, ending)
    if problem.stops and problem.stops.horizon is not None:
        beyond = tried.taken.after.elapsed >= problem.stops.horizon
        ending = jnp.where(beyond & (ending == Reason.RUNNING.value), Reason.FLIPS.value, ending)
    return ending
