"""The derivative of a solve: that of taking the steps on its tape again.

First derivatives run loops of exactly the recorded length. JAX cannot differentiate those in
reverse, so higher derivatives go through a bounded loop that skips its unused part.

Each step is mapped over the batch *before* it is differentiated. The gradient of a shared weight
is then one matrix product, where mapping the finished gradient would make one for each member.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxcells._jax.arguments import Leaves, replaced
from jaxcells._jax.bounded import bounded_loop
from jaxcells._jax.operation import Arrays, Linear, LinearMap
from jaxcells._jax.unvmap import unvmap_max
from jaxcells.core.placement import select, vary, varying_axes
from jaxcells.core.types import PyTree
from jaxcells.ode.autodiff import sensitivity
from jaxcells.ode.autodiff.batching import Batch
from jaxcells.ode.autodiff.perturbed import to_higher_order
from jaxcells.ode.autodiff.tape import Tape
from jaxcells.ode.delay.past import Windows
from jaxcells.ode.driver import Driver
from jaxcells.ode.indexing import add, put, row, rows_of
from jaxcells.ode.loop import unless_skipped
from jaxcells.ode.problem import Problem
from jaxcells.ode.step import Point, Values


@dataclasses.dataclass(frozen=True)
class Replay:
    """The steps of a tape, as a function of the leaves of the problem at `perturbed`."""

    driver: Driver
    batch: Batch
    perturbed: tuple[int, ...]

    def tangent(self, leaves: Arrays, tape: Tape, tangents: Arrays) -> Arrays:
        """The tangents of the driver's values. Reverse mode transposes this."""
        fixed, structure = jax.tree.flatten((list(leaves), tape))

        def flat(method: Callable[..., PyTree], replay: Replay = self, **options: Any) -> Any:
            def function(fixed: Arrays, linear: Arrays) -> Arrays:
                run = _Run(replay, *jax.tree.unflatten(structure, fixed))
                return jax.tree.leaves(method(run, list(linear), **options))

            return function

        again = dataclasses.replace(self, driver=to_higher_order(self.driver))
        forward = LinearMap(flat(_Run.push, bounded=False), flat(_Run.push, again, bounded=True))
        backward = LinearMap(flat(_Run.pull), flat(_Run.pull_bounded, again))
        if tape.sensitivities is not None:
            forward = forward._replace(fast=flat(_Run.push_sensitivities))
            backward = backward._replace(fast=flat(_Run.pull_sensitivities))
        return Linear(forward, backward, len(fixed))(*fixed, *tangents)


class _Cotangents(NamedTuple):
    """What the way back carries: the cotangent of a point, and the sums for the inputs."""

    point: Point
    inputs: Leaves
    breakpoints: Array
    segments: Array | None  # if later steps read them


class _Phase(NamedTuple):
    """A driver, and the most steps that a member of the batch takes with its method."""

    driver: Driver
    steps: Array


class _Run:
    """A replay with its arrays. Everything here has the axes of the batch."""

    def __init__(self, replay: Replay, leaves: list[Array], tape: Tape) -> None:
        self.driver, self.batch = replay.driver, replay.batch
        self.fixed = self.batch.healthy(self.batch.structure.unflatten(leaves), tape.steps > 0)
        self.tape, self.leaves = tape, jax.tree.leaves(self.fixed)
        self.inputs = {i: self.leaves[i] for i in replay.perturbed}
        # The breakpoints reach a step only as its `limit`.
        breakpoints = self.batch.structure.unflatten(range(len(leaves))).breakpoints
        self.read = {i: leaf for i, leaf in self.inputs.items() if i != breakpoints}
        self.axes = varying_axes(leaves)
        self.phases = list(map(self._phase, self.driver.phases))

    def _phase(self, driver: Driver) -> _Phase:
        steps = unvmap_max(self.tape.steps_in(driver.phase).max(initial=0))
        # Inside shard_map, the gradient of a closed-over value is summed across devices at each
        # step, so they must all take the same number.
        if shared := {a for value in self.inputs.values() for a in self.axes - varying_axes(value)}:
            steps = lax.pmax(steps, tuple(sorted(shared)))
        return _Phase(driver, steps)

    def through(self, phase: _Phase, loop: Callable[[PyTree], PyTree], carry: PyTree) -> PyTree:
        return unless_skipped(phase.driver, self.fixed, phase.steps > 0, loop, carry)

    def problem(self, inputs: Leaves) -> Problem:
        return self.batch.structure.unflatten(replaced(self.leaves, inputs))

    def start(self, inputs: Leaves) -> tuple[Point, PyTree, Array]:
        """The first point, the blank buffers and the breakpoints."""

        def one(problem: Problem) -> PyTree:
            point = self.driver.first_point(problem, differentiated=True).bare()
            return point, self.driver.blank(problem), problem.breakpoints

        return vary(self.batch.map(one)(self.problem(inputs)), self.axes)

    def next_breakpoint(self, index: Array, point: Point) -> Array:
        return self.batch.map(self.driver.next_breakpoint, 0, None)(self.fixed, point, index)

    def windows(self, segments: Array, point: Point) -> Windows:
        """Where a step of a delay equation reads the past."""
        assert self.driver.past is not None
        return self.batch.map(self.driver.past.windows, 0, 0)(self.fixed, segments, point.elapsed)

    def recalling(self, point: Point, saved: list[Array]) -> Point:
        """The point with what the next step reads of the past, if it reads any."""
        if self.driver.past is None:
            return point
        found = self.batch.each(Windows.of)(self.windows(saved[0], point), saved[0])
        return point._replace(windows=found)

    def step(
        self, driver: Driver, inputs: Leaves, number: Array, point: Point, limit: Array
    ) -> PyTree:
        """The point after step `number` of a phase, what it adds to each buffer, and where."""

        def one(problem: Problem, tape: Tape, point: Point, limit: Array) -> PyTree:
            # An idle member takes an empty step from its start, which is sure to be finite.
            active = (number < tape.steps_in(driver.phase)) & (point.elapsed <= tape.until)
            index = tape.index(driver.phase, number)
            idle = driver.first_point(problem, True).bare()._replace(windows=point.windows)
            end = limit if driver.in_lockstep else tape.end(index, point.elapsed, limit)
            start, end, limit = select(
                active, (point, end, limit), (idle, idle.elapsed, idle.elapsed)
            )
            problem = driver.reading(problem, start)
            taken = driver.advance(problem, start, end, limit, tape.read(index, point, active))
            entries = driver.entries(problem, index, taken)
            values = [jnp.where(active & entry.wanted, entry.value, 0) for entry in entries]
            after = select(active, taken.after, point).bare()
            return (after, values), [e.slot for e in entries]

        if len(self.read) == len(self.inputs) and not driver.equation.has_events:
            point = point if driver.shifts(self.fixed) else point.pinned()
            limit = lax.stop_gradient(limit)
        return self.batch.map(one, 0, 0, 0)(self.problem(inputs), self.tape, point, limit)

    def values(self, inputs: Leaves, bounded: bool) -> Values:
        point, saved, breakpoints = self.start(inputs)

        def take(phase: _Phase, index: Array, carry: PyTree) -> PyTree:
            point, saved = carry
            limit = self.batch.each(row)(breakpoints, self.next_breakpoint(index, point))
            (point, values), slots = self.step(phase.driver, inputs, index, point, limit)
            saved = list(map(self.batch.each(add), saved, slots, values))
            return self.recalling(point, saved), saved

        carry = self.recalling(point, saved), saved
        for phase in self.phases:
            body, count = functools.partial(take, phase), phase.steps
            if bounded:
                carry = bounded_loop(body, count, self.tape.blocks.steps, carry)
            else:
                carry = self.through(
                    phase, functools.partial(lax.fori_loop, jnp.int32(0), count, body), carry
                )
        return self.driver.values(*carry)

    def push(self, tangents: list[Array], bounded: bool) -> Values:
        given = dict(zip(self.inputs, tangents, strict=True))
        return jax.jvp(lambda inputs: self.values(inputs, bounded), (self.inputs,), (given,))[1]

    def push_sensitivities(self, tangents: list[Array]) -> Values:
        given = dict(zip(self.inputs, tangents, strict=True))
        assert self.tape.sensitivities is not None
        return sensitivity.push(self.batch, self.leaves, self.tape.sensitivities, given)

    def pull_sensitivities(self, cotangents: list[Array]) -> list[Array]:
        values, pullback = jax.vjp(self.push_sensitivities, list(self.inputs.values()))
        return pullback(jax.tree.unflatten(jax.tree.structure(values), cotangents))[0]

    def pull_bounded(self, cotangents: list[Array]) -> Leaves:
        values, pullback = jax.vjp(lambda inputs: self.values(inputs, True), self.inputs)
        return pullback(jax.tree.unflatten(jax.tree.structure(values), cotangents))[0]

    def pull(self, cotangents: list[Array]) -> Leaves:
        """Go back through the blocks; in each, recompute the points and go back through them.

        A step reads one row of the breakpoints and of the buffer, and touches only that row of
        their cotangents, so that its cost does not grow with them.
        """
        blocks, each, zero = self.tape.blocks, self.batch.each, jnp.int32(0)
        segments = self.tape.segments
        (first, blank, breakpoints), from_start = jax.vjp(self.start, self.inputs)
        values, from_end = jax.vjp(self.driver.values, first, blank)
        of_end, of_saved = from_end(jax.tree.unflatten(jax.tree.structure(values), cotangents))

        def retake(
            driver: Driver, index: Array, point: Point, carry: _Cotangents, undo: Array | bool
        ) -> tuple[_Cotangents, Point]:
            """The cotangents, taken back through a step if `undo`; and the point after it."""
            which = self.next_breakpoint(index, point)
            limit = each(row)(breakpoints, which)
            windows = None
            if segments is not None:
                windows = self.windows(segments, point)
                point = point._replace(windows=each(Windows.of)(windows, segments))
            (after, _), pullback, slots = jax.vjp(
                lambda inputs, point, limit: self.step(driver, inputs, index, point, limit),
                *(self.read, point, limit),
                has_aux=True,
            )
            buffers = of_saved if carry.segments is None else [carry.segments]
            of_values = list(map(each(row), buffers, slots))

            def back(of_after: Point, totals: Leaves) -> tuple[Point, Leaves, Array]:
                of_inputs, of_point, of_limit = pullback((of_after, of_values))
                return of_point, jax.tree.map(jnp.add, totals, of_inputs), of_limit

            def stay(of_after: Point, totals: Leaves) -> tuple[Point, Leaves, Array]:
                unread, unmoved = jax.tree.map(jnp.zeros_like, (point.windows, limit))
                return of_after._replace(windows=unread), totals, unmoved

            of_point, totals, of_limit = (
                back(*carry[:2]) if undo is True else lax.cond(undo, back, stay, *carry[:2])
            )
            of_breakpoints = each(add)(carry.breakpoints, which, of_limit)
            of_segments = windows and each(Windows.added)(windows, carry.segments, of_point.windows)
            return _Cotangents(of_point.bare(), totals, of_breakpoints, of_segments), after

        def kept(phase: _Phase, block: Array) -> Point:
            return each(lambda tape: tape.point(phase.driver.phase, block))(self.tape)

        def undo_step(phase: _Phase, index: Array, carry: _Cotangents) -> _Cotangents:
            # The branch puts the read of a segment's cotangent ahead of the writes to the others.
            # Without it, XLA would copy them all at each step.
            undo = segments is None or index >= 0
            return retake(phase.driver, index, kept(phase, index), carry, undo)[0]

        def undo_block(
            phase: _Phase, block: Array, carry: tuple[_Cotangents, Point]
        ) -> tuple[_Cotangents, Point]:
            start = blocks.first(block)
            steps = jnp.minimum(blocks.first(block + 1), phase.steps) - start

            # Up through the block and down again in one loop, so that a step is compiled once.
            def turn(number: Array, state: PyTree) -> PyTree:
                cotangents, points, point = state
                i, following = (steps - 1 - jnp.abs(steps - n) for n in (number + 1, number + 2))
                undo = number >= steps - 1
                cotangents, after = retake(phase.driver, start + i, point, cotangents, undo)
                points = put(points, i + 1, after)  # Before it is read, or XLA would copy it.
                return cotangents, points, row(points, jnp.maximum(following, 0))

            point = kept(phase, block)
            return lax.fori_loop(
                zero, 2 * steps - 1, turn, (carry[0], put(carry[1], zero, point), point)
            )[:2]

        zeros = jax.tree.map(jnp.zeros_like, _Cotangents(first, self.read, breakpoints, None))
        carry = zeros._replace(point=of_end, segments=None if segments is None else of_saved[0])
        scratch = vary(rows_of(first, blocks.length + 1), self.axes)
        for phase in reversed(self.phases):
            if blocks.length == 1:
                undo = functools.partial(undo_step, phase)
                loop = functools.partial(_backwards, phase.steps, undo)
                carry = self.through(phase, loop, carry)
            else:
                body = functools.partial(undo_block, phase)
                loop = functools.partial(_backwards, blocks.before(phase.steps), body)
                carry, scratch = self.through(phase, loop, (carry, scratch))
        (at_start,) = from_start((carry.point, of_saved, carry.breakpoints))
        return at_start | {i: at_start[i] + total for i, total in carry.inputs.items()}


def _backwards(count: Array, body: Callable[[Array, PyTree], PyTree], carry: PyTree) -> PyTree:
    return lax.fori_loop(jnp.int32(0), count, lambda i, carry: body(count - 1 - i, carry), carry)
