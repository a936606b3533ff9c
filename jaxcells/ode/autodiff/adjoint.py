"""The continuous adjoint.

The forward solve carries the probe, so its steps are short wherever a derivative changes fast. The
backward solve lands on the end of each of them, and so passes over nothing that they saw.

Across a fast transition it does the transpose of `control.shift`. There λ is nearly orthogonal to
y′, and what matters most is lost in rounding: the product H = λ·y′. So H is integrated on its own,
by H′ = λ·∂f/∂t, and λ is corrected to agree with it.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from jaxcells._jax.arguments import replaced
from jaxcells.core.placement import common_dtype, select, vary, varying_axes
from jaxcells.core.types import PyTree
from jaxcells.linalg.factor import Solver
from jaxcells.linalg.ravel import Layout
from jaxcells.linalg.structured import ExplicitJacobian
from jaxcells.ode import dense
from jaxcells.ode.autodiff.perturbed import check_switches, solve_with_probe
from jaxcells.ode.control.shift import time_weights
from jaxcells.ode.driver import Driver, Result
from jaxcells.ode.equation import Equation, system_from
from jaxcells.ode.events.crossings import Switched
from jaxcells.ode.events.saltation import saltation
from jaxcells.ode.indexing import count_below, count_up_to, row
from jaxcells.ode.loop import run
from jaxcells.ode.problem import DEFAULT_ATOL, Problem
from jaxcells.ode.saving import Saver, Segments
from jaxcells.ode.status import Report
from jaxcells.ode.step import Values
from jaxcells.ode.system import System, and_dfdt


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def with_adjoint(driver: Driver, problem: Problem) -> Result:
    """The solution at the saves, whether each was reached, and the report."""
    values, report, _ = run(driver, driver.prepare(problem))
    return Result(*driver.saver.outputs(problem, values, report), report, Values(values.y, []))


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Perturbed:
    """The positions of the constants that the gradient is wanted for."""

    constants: tuple[int, ...]


class _Forward(NamedTuple):
    """The forward solution at any elapsed time."""

    problem: Problem
    segments: Array
    starts: Array

    def at(self, elapsed: Array) -> Array:
        return dense.at(self.segments, self.starts, elapsed, self.problem.y0)


@jax.default_matmul_precision("highest")  # JAX traces the rules after `solve` has returned.
def _forward(driver: Driver, marked: Any) -> tuple[Any, Any]:
    if marked.stops is not None and marked.stops.times.perturbed:
        raise TypeError(
            "solve: InterpolatingAdjoint cannot differentiate with respect to stops. "
            "Leave adjoint out."
        )
    perturbed = _Perturbed(tuple(i for i, value in enumerate(marked.constants) if value.perturbed))
    problem = custom_vjp_primal_tree_values(marked)
    # Its gradient would be summed across devices at each step, and their steps differ.
    axes = varying_axes(problem.y0)
    if any(axes - varying_axes(problem.constants[i]) for i in perturbed.constants):
        raise TypeError(
            "solve: inside shard_map, InterpolatingAdjoint cannot differentiate with respect to a "
            "value that f closes over and the devices share. Pass it in args, or leave adjoint out."
        )
    driver = dataclasses.replace(driver, saver=Segments(driver.method.dense_rows, every_step=True))
    prepared = driver.prepare(problem)
    flags = jax.tree.map(lambda _: False, prepared)._replace(
        y0=marked.y0.perturbed or not perturbed.constants,
        constants=tuple(value.perturbed for value in marked.constants),
    )
    values, report, _ = solve_with_probe(driver, prepared, [flags])
    check_switches(driver, [flags])
    forward = _Forward(problem, values.saved[0], dense.starts(values.saved[0], report.accepted))
    reached = report.reaches(problem.saves)
    ys = jax.vmap(forward.at)(jnp.where(reached, problem.saves, 0))
    result = Result(ys, reached, report, Values(values.y, []))
    return result, (forward, report, perturbed)


class _TriangularJacobian(NamedTuple):
    """The Jacobian of (λ, H, μ). Nothing depends on H or μ, so only λ's block is factored."""

    block: ExplicitJacobian
    rhs: Any

    def solver(self, scale: Array, zeros: Array) -> Solver:
        size = len(self.block.entries)
        solve = self.block.solver(scale, zeros[:size])

        def both(b: Array) -> Array:
            x = b.at[:size].set(solve(b[:size]))
            return x.at[size:].add(scale * self.rhs(x)[size:])

        return both


@dataclasses.dataclass(frozen=True)
class _AdjointEquation:
    """The equation of (λ, H, μ) along one segment, in the forward solve's elapsed time."""

    forward: Driver
    perturbed: tuple[int, ...]
    jacobian_in_doubt = has_switches = False
    has_events = has_poles = False

    def bind(self, constants: Sequence[Any]) -> System:
        problem, segment = constants
        size = len(problem.y0)

        def rhs(elapsed: Array, z: Array) -> Array:
            def slope(y: Array, time: Array, problem: Problem) -> Array:
                system = system_from(self.forward.equation, problem, segment[0])
                return system.rhs(problem.time(-time if self.forward.follows else elapsed), y)

            y = dense.evaluate(segment, elapsed, size)
            return self._pulled_back(slope, y, -elapsed, problem, -problem.direction * z[:size])

        def jacobian(elapsed: Array, z: Array) -> _TriangularJacobian:
            system, y = (
                system_from(self.forward.equation, problem, segment[0]),
                dense.evaluate(segment, elapsed, size),
            )
            matrix = system.jacobian(problem.time(elapsed), y).matrix()
            block = ExplicitJacobian(-problem.direction * matrix.T)
            return _TriangularJacobian(block, functools.partial(rhs, elapsed))

        return System(rhs, jacobian, functools.partial(and_dfdt, rhs))

    def across(self, problem: Problem, segment: Array, end: Array, costate: Array) -> Array:
        """What the switches that flip in a segment add to (λ, H, μ); see `events.saltation`."""
        y0, y1 = (dense.evaluate(segment, elapsed, len(costate)) for elapsed in (segment[0], end))

        def term(change: Array, _: Array, problem: Problem) -> Array:
            switched = Switched(self.forward.equation, problem)
            return saltation(
                switched, switched.place(segment[0], y0 + change), switched.place(end, y1 + change)
            )[0]

        return self._pulled_back(term, jnp.zeros_like(y0), end, problem, costate)

    def _pulled_back(
        self,
        function: Callable[..., Array],
        y: Array,
        time: Array,
        problem: Problem,
        costate: Array,
    ) -> Array:
        """The `vjp` of `function(y, time, problem)`, as one vector in the order of (λ, H, μ)."""

        def of_inputs(y: Array, time: Array, inputs: list[Array]) -> Array:
            filled = replaced(problem.constants, dict(zip(self.perturbed, inputs, strict=True)))
            return function(y, time, problem._replace(constants=filled))

        inputs = [problem.constants[i] for i in self.perturbed]
        parts = jax.vjp(of_inputs, y, time, inputs)[1](costate)
        return Layout.of(parts).ravel(parts, costate.dtype)


class _Place(NamedTuple):
    """How far the backward solve has come."""

    z: Array  # (λ, H, μ)
    elapsed: Array
    segment: Array
    saves: Array  # how many are still to be passed
    size: Array  # of the next step to try
    at_end: Array  # whether this is the end of the segment, for the first time


def _sweep(
    driver: Driver,
    equation: _AdjointEquation,
    forward: _Forward,
    report: Report,
    z: Array,
    jumps: Array,
) -> Array:
    """Solve backwards, from one save or end of a segment to the next. λ jumps at each save."""
    problem, size = forward.problem, len(forward.problem.y0)
    short = jax.lax.cummax(forward.segments[:, 1]) / equation.forward.equation.shift_onset

    switches = equation.forward.equation.has_switches

    def next_save(count: Array) -> Array:
        return jnp.where(count > 0, row(problem.saves, jnp.maximum(count - 1, 0)), -1)

    def restarted(place: _Place, segment: Array, jump: Array) -> Array:
        costate, product = place.z[:size], place.z[size]
        velocity, end = dense.velocity(segment, place.elapsed, size), segment[0] + segment[1]
        ys = (dense.evaluate(segment, elapsed, size) for elapsed in (segment[0], end))
        weights = time_weights(problem, row(short, place.segment), segment[1], *ys)
        smooth = ~problem.starts_piece(place.elapsed) & equation.forward.follows & (not switches)

        product = jnp.where(smooth, product, costate @ velocity) + jump @ velocity
        costate += jump
        costate += jnp.where(smooth, weights * (product - costate @ velocity), 0)
        z = jnp.concatenate([costate, product[None], place.z[size + 1 :]])
        return (
            z + equation.across(problem, segment, place.elapsed, costate * place.at_end)
            if switches
            else z
        )

    def piece(place: _Place) -> _Place:
        at_save = next_save(place.saves) >= place.elapsed
        saves = place.saves - at_save.astype(jnp.int32)
        segment = row(forward.segments, place.segment)
        z = restarted(place, segment, jnp.where(at_save, row(jumps, saves), 0))
        start = jnp.maximum(segment[0], next_save(saves))
        backward = problem._replace(
            y0=z,
            constants=(problem, segment),
            origin=place.elapsed,
            direction=-jnp.ones_like(start),
            saves=(place.elapsed - start)[None],
            stops=None,
            atol=problem.atol.min() if problem.peak is None else DEFAULT_ATOL + 0 * start,
            dt0=place.size,
            peak=None,
        )
        values, done, _ = run(driver, driver.prepare(backward))
        index = jnp.maximum(place.segment - (start == segment[0]).astype(jnp.int32), 0)
        return _Place(
            jnp.where(done.ok, values.y, jnp.nan),
            start,
            index,
            saves,
            done.size,
            index < place.segment,
        )

    # After a failure, the way back starts from the last save that was reached.
    count = count_up_to(problem.saves, report.elapsed) * (report.accepted > 0).astype(jnp.int32)
    end = jnp.maximum(next_save(count), 0)
    segment = jnp.maximum(count_below(forward.starts, end) - 1, 0)
    first = jnp.where(report.ok, report.size, row(forward.segments, segment)[1])
    last = _Place(z, end, segment, count, first, report.ok)
    return jax.lax.while_loop(
        lambda place: (place.elapsed > 0) | (place.saves > 0),
        piece,
        vary(last, varying_axes(problem)),
    ).z


@jax.default_matmul_precision("highest")
def _backward(driver: Driver, residuals: Any, cotangents: Any) -> tuple[PyTree]:
    forward, report, perturbed = residuals
    problem: Problem = forward.problem
    size, dtype = len(problem.y0), problem.y0.dtype
    given, of_end = (
        jnp.zeros(part.shape, dtype) if isinstance(part, SymbolicZero) else part
        for part in (cotangents.ys, cotangents.values.y)
    )
    given = given.at[-1].add(of_end)
    # The equation is linear, so the cotangent can be scaled to make the tolerances mean something.
    unit = jnp.maximum(jnp.abs(given).max(), jnp.finfo(dtype).tiny)
    inputs = [problem.constants[i] for i in perturbed.constants]
    driver = dataclasses.replace(
        driver, equation=driver.equation.differentiated(perturbed.constants, False)
    )
    equation, layout = _AdjointEquation(driver, perturbed.constants), Layout.of(inputs)
    z = jnp.zeros_like(problem.y0, shape=(size + 1 + layout.size,))
    backward = dataclasses.replace(
        driver, equation=cast(Equation, equation), saver=Saver(), progress=False
    )
    z = unit * _sweep(backward, equation, forward, report, z, given / unit)

    of_saves = jax.vjp(jax.vmap(forward.at), jnp.minimum(problem.saves, report.elapsed))[1](given)[
        0
    ]
    # Moving the origin with the saves held in place is the same as moving y0 against the flow.
    slope = system_from(driver.equation, problem, jnp.zeros_like(problem.origin)).rhs(
        problem.origin, problem.y0
    )
    of_origin = problem.direction * of_saves.sum() - z[:size] @ slope
    parts = layout.unravel(z[size + 1 :]) if inputs else ()
    of_inputs = dict(zip(perturbed.constants, parts, strict=True))
    gradient = jax.tree.map(lambda _: None, problem)._replace(
        y0=z[:size],
        origin=of_origin,
        saves=of_saves,
        constants=tuple(
            of_inputs[i].astype(common_dtype(value)) if i in of_inputs else None
            for i, value in enumerate(problem.constants)
        ),
    )
    any_reached = report.reaches(problem.saves[0])
    return (select(any_reached, gradient, jax.tree.map(jnp.zeros_like, gradient)),)


with_adjoint.defvjp(_forward, _backward, symbolic_zeros=True)
