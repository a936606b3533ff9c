"""The continuous adjoint."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from jaxcells._jax.arguments import replaced
from jaxcells.core.placement import common_dtype, select, varying_axes
from jaxcells.core.types import PyTree
from jaxcells.linalg.factor import Solver
from jaxcells.linalg.ravel import Layout
from jaxcells.linalg.structured import DenseJacobian
from jaxcells.ode.problem import Problem, Stops, count_up_to
from jaxcells.ode.status import Report
from jaxcells.ode.stepping import dense
from jaxcells.ode.stepping.adaptive import Adaptive
from jaxcells.ode.system import System


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def with_adjoint(stepper: Any, problem: Problem) -> tuple[Array, Array, Report]:
    """The solution at the saves, whether each was reached, and the report."""
    values, report, _ = stepper.solve(problem, None)
    return *stepper.outputs(problem, values, report), report


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Perturbed:
    """The positions of the constants that the gradient is wanted for."""

    constants: tuple[int, ...]


class _Path(NamedTuple):
    """The forward solution at any elapsed time."""

    problem: Problem
    segments: Array
    ends: Array  # of each segment but the last; infinite from there on

    def at(self, elapsed: Array) -> Array:
        segment = self.segments[count_up_to(self.ends, elapsed)]
        return dense.evaluate(segment, elapsed, len(self.problem.y0))


@jax.default_matmul_precision("highest")  # JAX traces the rules after `solve` has returned.
def _forward(stepper: Adaptive, marked: Any) -> tuple[Any, Any]:
    if marked.stops is not None and marked.stops.times.perturbed:
        raise TypeError(
            "solve: InterpolatingAdjoint cannot differentiate with respect to stops. "
            "Leave adjoint out."
        )
    perturbed = _Perturbed(tuple(i for i, value in enumerate(marked.constants) if value.perturbed))
    problem = custom_vjp_primal_tree_values(marked)
    # Its gradient would be summed across devices at each step, and their steps differ.
    if any(
        varying_axes(problem.y0) - varying_axes(problem.constants[i]) for i in perturbed.constants
    ):
        raise TypeError(
            "solve: inside shard_map, InterpolatingAdjoint cannot differentiate with respect to a "
            "value that f closes over and the devices share. Pass it in args, or leave adjoint out."
        )
    values, report, _ = dataclasses.replace(stepper, keep_all=True).solve(problem, None)
    inner = jnp.arange(1, len(values.saved)) < report.accepted
    path = _Path(problem, values.saved, jnp.where(inner, values.saved[1:, 0], jnp.inf))
    reached = (problem.saves <= report.elapsed) & (report.accepted > 0)
    return (jax.vmap(path.at)(problem.saves), reached, report), (path, report.ok, perturbed)


class _TriangularJacobian(NamedTuple):
    """The Jacobian of (λ, μ). Nothing depends on μ, so only λ's block is factored."""

    block: DenseJacobian
    rhs: Any

    def solver(self, scale: Array) -> Solver:
        solve, size = self.block.solver(scale), len(self.block.entries)

        def both(b: Array) -> Array:
            x = b.at[:size].set(solve(b[:size]))
            return x.at[size:].add(scale * self.rhs(x)[size:])

        return both


@dataclasses.dataclass(frozen=True)
class _AdjointEquation:
    """The equation of (λ, μ), in the forward solve's elapsed time."""

    forward: Adaptive
    perturbed: tuple[int, ...]

    def bind(self, constants: Sequence[Any]) -> System:
        (path,) = constants
        problem: Problem = path.problem
        size = len(problem.y0)

        def rhs(elapsed: Array, z: Array) -> Array:
            def slope(y: Array, perturbed: list[Array]) -> Array:
                values = dict(zip(self.perturbed, perturbed, strict=True))
                filled = replaced(problem.constants, values)
                system = self.forward.system(problem._replace(constants=filled), elapsed)
                return system.rhs(problem.time(elapsed), y)

            pullback = jax.vjp(
                slope, path.at(elapsed), [problem.constants[i] for i in self.perturbed]
            )[1]
            of_y, of_constants = pullback(-problem.direction * z[:size])
            if not self.perturbed:
                return of_y
            return jnp.concatenate([of_y, Layout.of(of_constants).ravel(of_constants, z.dtype)])

        def jacobian(elapsed: Array, z: Array) -> _TriangularJacobian:
            system = self.forward.system(problem, elapsed)
            matrix = system.jacobian(problem.time(elapsed), path.at(elapsed)).matrix()
            block = DenseJacobian(-problem.direction * matrix.T)
            return _TriangularJacobian(block, functools.partial(rhs, elapsed))

        return System(rhs, jacobian)


@jax.default_matmul_precision("highest")
def _backward(stepper: Adaptive, residuals: Any, cotangents: Any) -> tuple[PyTree]:
    path, ok, perturbed = residuals
    problem: Problem = path.problem
    size, dtype = len(problem.y0), problem.y0.dtype
    given = cotangents[0]
    given = jnp.zeros(given.shape, dtype) if isinstance(given, SymbolicZero) else given
    # The equation is linear, so the cotangent can be scaled to make the tolerances mean something.
    unit = jnp.maximum(jnp.abs(given).max(), jnp.finfo(dtype).tiny)
    inputs = [problem.constants[i] for i in perturbed.constants]
    backward = Adaptive(
        _AdjointEquation(stepper, perturbed.constants), stepper.method, stepper.max_steps
    )

    def interval(z: Array, piece: tuple[Array, Array, Array]) -> tuple[Array, None]:
        start, end, jump = piece
        stops = problem.stops and Stops(
            end - problem.stops.elapsed[::-1], problem.stops.elapsed[::-1]
        )
        values, report, _ = backward.solve(
            problem._replace(
                y0=z.at[:size].add(jump / unit),
                constants=(path,),
                origin=end,
                direction=-jnp.ones_like(end),
                saves=(end - start)[None],
                good_times=ok,
                stops=stops,
                atol=problem.atol.min(),
                dt0=None,
            ),
            None,
        )
        return jnp.where(report.ok, values.y, jnp.nan), None

    layout = Layout.of(inputs)
    pieces = jnp.pad(problem.saves[:-1], (1, 0)), problem.saves, given
    z = jnp.zeros_like(problem.y0, shape=(size + layout.size,))
    z = unit * jax.lax.scan(interval, z, pieces, reverse=True)[0]

    of_saves = jax.vjp(jax.vmap(path.at), problem.saves)[1](given)[0]
    # Moving the origin with the saves held in place is the same as moving y0 against the flow.
    slope = stepper.system(problem, jnp.zeros_like(problem.origin)).rhs(problem.origin, problem.y0)
    of_origin = problem.direction * of_saves.sum() - z[:size] @ slope
    of_inputs = dict(
        zip(perturbed.constants, layout.unravel(z[size:]) if inputs else (), strict=True)
    )
    gradient = jax.tree.map(lambda _: None, problem)._replace(
        y0=z[:size],
        origin=of_origin,
        saves=of_saves,
        constants=tuple(
            of_inputs[i].astype(common_dtype(value)) if i in of_inputs else None
            for i, value in enumerate(problem.constants)
        ),
    )
    return (select(ok, gradient, jax.tree.map(jnp.zeros_like, gradient)),)


with_adjoint.defvjp(_forward, _backward, symbolic_zeros=True)
