"""The continuous adjoint: a solve whose gradient comes from a second solve, backwards.

The forward solve carries the probe, so its steps are short wherever a derivative changes fast. The
way back lands on the end of each of them, and so passes over nothing that they saw. It takes each
with the method that took it forwards. See `checkpoints` for y, and `costate` for a step.

As in `replay`, a step is mapped over the batch before it is differentiated, so that the gradient
of a shared weight is one matrix product.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells._jax.arguments import Leaves, replaced
from jaxcells._jax.operation import (
    Arrays,
    Axes,
    Linear,
    LinearMap,
    Operation,
    Tangents,
    only_traced,
)
from jaxcells._jax.unvmap import unvmap_max
from jaxcells.core.placement import select, vary, varying_axes, widened
from jaxcells.core.types import PyTree
from jaxcells.ode.autodiff import costate
from jaxcells.ode.autodiff.batching import Batch
from jaxcells.ode.autodiff.checkpoints import Checkpoints, Record, Retaken, recomputed
from jaxcells.ode.autodiff.costate import Place
from jaxcells.ode.autodiff.integrate import for_batch
from jaxcells.ode.autodiff.perturbed import check_switches, differentiated, solve_with_probe
from jaxcells.ode.control.adaptive import Controller
from jaxcells.ode.driver import Driver, Result
from jaxcells.ode.equation import system_from
from jaxcells.ode.indexing import count_below, row
from jaxcells.ode.loop import run
from jaxcells.ode.problem import Problem
from jaxcells.ode.step import Values

# λ may be stiff where y and its probe were not. After so many explicit steps within one forward
# step, a stiff method finishes it. Fewer would pay for Jacobians at mere kinks; more waste steps.
_MOST_EXPLICIT_STEPS = 100


def with_adjoint(driver: Driver, problem: Problem) -> Result:
    """The solution at the saves, whether each was reached, and the report."""
    leaves, structure = jax.tree.flatten(problem)
    ys, y, reached, report, _ = _Solve(driver, Batch(structure))(*leaves)
    return Result(ys, reached, report, Values(y, []))


def _refuse(*_: object, what: str = "forward-mode autodiff (jvp or jacfwd)") -> NoReturn:
    raise TypeError(
        f"solve: got {what} with InterpolatingAdjoint; expected a first derivative in reverse mode "
        "(grad, vjp or jacrev). Leave adjoint out."
    )


# Reverse mode also traces a tangent, but transposes it before it is run.
_unavailable = only_traced(_refuse)
_refuse_higher = functools.partial(_refuse, what="a second derivative")


class _Residuals(NamedTuple):
    """What the way back needs of the way forward."""

    record: Record
    velocities: Array  # at the saves
    reached: Array


@dataclasses.dataclass(frozen=True, repr=False)
class _Solve(Operation):
    driver: Driver
    batch: Batch
    probed: Problem | None = None  # flags the inputs of the probe, once a gradient is being taken

    def run(self, *leaves: Array) -> PyTree:
        return self.batch.map(self._one)(self.batch.structure.unflatten(leaves))

    def _one(self, problem: Problem) -> PyTree:
        if self.probed is None:
            values, report, _ = run(self.driver, self.driver.prepare(problem))
            ys, reached = self.driver.saver.outputs(problem, values, report)
            return ys, values.y, reached, report, None
        driver = dataclasses.replace(self.driver, saver=Checkpoints.of(self.driver))
        values, report, _ = solve_with_probe(driver, driver.prepare(problem), [self.probed])
        ys, velocities, reached = jax.jvp(
            lambda saves: driver.saver.outputs(problem._replace(saves=saves), values, report),
            (problem.saves,),
            (jnp.ones_like(problem.saves),),
            has_aux=True,
        )
        residuals = _Residuals(Record.of(values, report), velocities, reached)
        return ys, values.y, reached, report, residuals

    def jvp(self, primals: Arrays, tangents: Tangents) -> tuple[PyTree, Arrays]:
        if self.probed is not None:
            _refuse_higher()
        given = {i: tangent for i, tangent in enumerate(tangents) if tangent is not None}
        problem = self.batch.structure.unflatten(primals)
        marked = self.batch.structure.unflatten(i in given for i in range(len(primals)))
        _check(problem, marked)
        probed = jax.tree.map(lambda _: False, marked)._replace(
            y0=marked.y0 or not any(marked.constants), constants=marked.constants, breakpoints=False
        )
        check_switches(self.driver, [probed])
        *results, residuals = dataclasses.replace(self, probed=probed)(*primals)
        fixed, structure = jax.tree.flatten((results[:2], list(primals), residuals))

        def push(fixed: Arrays, _: Arrays) -> Arrays:
            return list(map(_unavailable, fixed[:2]))

        def pull(fixed: Arrays, cotangents: Arrays) -> Arrays:
            back = _BackwardSolve(
                self.driver, self.batch, probed, *jax.tree.unflatten(structure, fixed)[1:]
            )
            return back.gradient(tuple(given), *cotangents)

        linear = Linear(
            LinearMap(push, _refuse_higher), LinearMap(pull, _refuse_higher), len(fixed)
        )
        return (*results, None), linear(*fixed, *given.values())

    def vmap(self, args: Arrays, axes: Axes) -> PyTree:
        batch, args = self.batch.mapped(args, axes)
        return _Solve(for_batch(self.driver, batch, args), batch, self.probed)(*args)


def _check(problem: Problem, marked: Problem) -> None:
    """Refuse a gradient in the leaves that `marked` flags, if the adjoint cannot give it."""
    if marked.stops is not None and marked.stops.times:
        raise TypeError(
            "solve: InterpolatingAdjoint cannot differentiate with respect to stops. "
            "Leave adjoint out."
        )
    # Its gradient would be summed across devices at each step, and their steps differ.
    axes, pairs = varying_axes(problem.y0), zip(problem.constants, marked.constants, strict=True)
    if any(axes - varying_axes(value) for value, flag in pairs if flag):
        raise TypeError(
            "solve: inside shard_map, InterpolatingAdjoint cannot differentiate with respect to a "
            "value that f closes over and the devices share. Pass it in args, or leave adjoint out."
        )


class _BackwardSolve:
    """The backward solve. Its arrays have the axes of the batch, but for the sums that are μ."""

    def __init__(
        self, driver: Driver, batch: Batch, probed: Problem, leaves: Arrays, kept: _Residuals
    ) -> None:
        self.phases = differentiated(driver, [probed]).phases
        self.batch, self.kept, self.length = batch, kept, Checkpoints.of(driver).length
        self.problem = batch.healthy(batch.structure.unflatten(leaves), kept.reached[..., 0])
        self.leaves = jax.tree.leaves(self.problem)
        self.moving = [i for i, flag in enumerate(jax.tree.leaves(probed)) if flag and i > 0]

    def having(self, inputs: Leaves) -> Problem:
        return self.batch.structure.unflatten(replaced(self.leaves, inputs))

    def gradient(self, wanted: Sequence[int], of_ys: Array, of_end: Array) -> Arrays:
        """The gradient in the leaves at `wanted`, given the cotangents of the results."""
        given = select(self.kept.reached, of_ys.at[..., -1, :].add(of_end), 0)
        # The equation is linear, so scaling the cotangent makes the tolerances mean something.
        unit = jnp.maximum(jnp.abs(given).max((-2, -1)), jnp.finfo(given.dtype).tiny)
        place, sums = self._sweep(given / unit[..., None, None], unit)

        def ends(
            problem: Problem, kept: _Residuals, given: Array, place: Place, unit: Array
        ) -> Array:
            """A number with the rest of the gradient, and NaN throughout after a failure."""
            fixed, lost = jax.lax.stop_gradient(problem), jnp.where(place.failed, jnp.nan, 0 * unit)
            of_y0 = unit * place.z[: len(fixed.y0)] + lost
            of_saves = jnp.sum(given * kept.velocities, -1)
            # Moving the origin with the saves held in place is like moving y0 against the flow.
            system = system_from(self.phases[0].equation, fixed, jnp.zeros_like(fixed.origin))
            against = jnp.where(kept.reached[0], of_y0 @ system.rhs(fixed.origin, fixed.y0), 0)
            of_origin = fixed.direction * of_saves.sum() - against
            parts = (jax.tree.leaves(problem)[i] for i in self.moving)
            spoilt = lost * sum((c.real + c.imag).sum().astype(lost.dtype) for c in parts)
            return (
                of_y0 @ problem.y0 + of_saves @ problem.saves + of_origin * problem.origin + spoilt
            )

        def total(inputs: Leaves) -> Array:
            return self.batch.map(ends, 0, 0, 0, 0)(
                self.having(inputs), self.kept, given, place, unit
            )

        value, pullback = jax.vjp(total, {i: self.leaves[i] for i in wanted})
        (rest,) = pullback(jnp.ones_like(value))
        return [rest[i] + sums[i].astype(rest[i].dtype) if i in sums else rest[i] for i in wanted]

    def _last_place(self, problem: Problem, kept: _Residuals) -> Place:
        """The last save that was reached, where the way back starts."""
        count, size = kept.reached.sum(dtype=jnp.int32), len(problem.y0)
        end = jnp.maximum(costate.last_save(problem, count), 0)
        step = jnp.maximum(count_below(kept.record.times, end) - 1, 0)
        stack = costate.directions(self.phases[0].equation, problem).values()
        peak = jnp.zeros_like(end, shape=max(map(len, stack), default=0))
        z, zero = jnp.zeros_like(end, shape=size + 1 + len(peak)), jnp.zeros_like(end)
        controller = Controller.first(zero + jnp.inf)  # It first tries the forward steps whole.
        return Place(z, end, zero, step, count, count > 0, peak, controller, count < 0)

    def _sweep(self, jumps: Array, unit: Array) -> tuple[Place, Leaves]:
        """The first place, and μ for the cotangent `unit * jumps`. It goes a block at a time."""
        batch, record, last = self.batch, self.kept.record, len(self.phases) - 1
        inputs = {i: self.leaves[i] for i in self.moving}

        def is_due(phase: int, number: Array, place: Place) -> Array:
            stuck = (place.controller.accepted >= _MOST_EXPLICIT_STEPS) & self.phases[
                last
            ].method.implicit
            own = jnp.where(stuck, last, batch.each(Record.phase)(record, place.step))
            return place.running & (place.step // self.length == number) & (own == phase)

        def any_due(phase: int, number: Array, carry: tuple[Place, Leaves]) -> Array:
            return unvmap_max(is_due(phase, number, carry[0]).any())

        def turn(phase: int, number: Array, block: Retaken, carry: PyTree) -> PyTree:
            place, sums = carry
            due, forward = (
                is_due(phase, number, place),
                batch.each(row)(block, place.step % self.length),
            )
            step = batch.map(functools.partial(costate.attempt, self.phases[phase]), 0, 0, 0, 0)
            _, pullback, (after, accept, finite) = jax.vjp(
                lambda inputs: step(self.having(inputs), forward, jumps, place, due),
                inputs,
                has_aux=True,
            )
            # A rejected step counts 0 times, but 0 times NaN would spoil the sum over the batch.
            # So if one is not finite, the others are dropped too, and taken again in the next turn.
            clean = (finite | ~due).all()
            (more,) = pullback(jnp.where(due & accept, unit, 0))
            sums = {i: sums[i] + jnp.where(clean, more[i], 0).astype(sums[i].dtype) for i in sums}
            return select(due & (clean | ~finite), after, place), sums

        def through_block(carry: tuple[Place, Leaves]) -> tuple[Place, Leaves]:
            step = carry[0].step
            again = batch.map(functools.partial(recomputed, self.phases), 0, 0)
            block, number = again(self.problem, record, step), step // self.length
            for phase in reversed(range(len(self.phases))):
                carry = jax.lax.while_loop(
                    functools.partial(any_due, phase, number),
                    functools.partial(turn, phase, number, block),
                    carry,
                )
            return carry

        sums = {i: jnp.zeros_like(leaf, widened(leaf.dtype)) for i, leaf in inputs.items()}
        first = batch.map(self._last_place, 0)(self.problem, self.kept), sums
        return jax.lax.while_loop(
            lambda carry: unvmap_max(carry[0].running.any()),
            through_block,
            vary(first, varying_axes(self.leaves)),
        )
