"""The adjoint equation, and a step of it backwards within one step of the forward solve.

    λ′ = −(∂f/∂y)ᵀ λ        μ′ = −(∂f/∂θ)ᵀ λ        H′ = λ·∂f/∂t

μ is as large as θ, so no member of a batch carries it. It is the gradient in θ of −∫ λ·f, with λ
and y held. So each slope has the tangent of λ·f, and differentiating a step gives the very
increment that the method would have given μ. What is carried, so that μ's error is controlled, is
q = μ·v for each direction v of the probe.

Across a fast transition, λ is nearly orthogonal to y′, and what matters most is lost in rounding:
the product H = λ·y′. So H is integrated on its own, and λ is corrected to agree with it. That is
the transpose of `control.shift`.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import stop_gradient

from jaxcells._jax.arguments import Leaves, replaced
from jaxcells.core.placement import select, vary, varying_axes
from jaxcells.linalg.factor import Solver
from jaxcells.linalg.structured import ExplicitJacobian
from jaxcells.ode import dense
from jaxcells.ode.autodiff.checkpoints import Retaken
from jaxcells.ode.autodiff.probe import Probe
from jaxcells.ode.control import adaptive
from jaxcells.ode.control.adaptive import Controller, Verdict
from jaxcells.ode.control.errors import Errors
from jaxcells.ode.control.shift import tangent_of, time_weights
from jaxcells.ode.driver import Driver
from jaxcells.ode.equation import Equation, system_from
from jaxcells.ode.events.crossings import Switched
from jaxcells.ode.events.saltation import saltation
from jaxcells.ode.indexing import row
from jaxcells.ode.problem import DEFAULT_ATOL, Problem, resolved_size
from jaxcells.ode.status import Reason
from jaxcells.ode.system import System, and_dfdt


class Place(NamedTuple):
    """How far the way back has come. It goes in pieces, between saves and ends of forward steps."""

    z: Array  # (λ, H, q)
    elapsed: Array  # where the piece began
    done: Array  # how much of it; kept apart, to resolve a fast decay of λ from there
    step: Array  # of the forward solve
    saves: Array  # how many are still to be passed
    at_end: Array  # whether no part of that step has been passed
    peak: Array  # the largest that each |q| has been
    controller: Controller  # which counts the steps of this piece
    failed: Array

    @property
    def running(self) -> Array:
        """Whether there is further to go."""
        return ((self.elapsed > 0) | (self.saves > 0)) & ~self.failed


def last_save(problem: Problem, count: Array) -> Array:
    """The elapsed time of the last of so many saves; −1 if there are none."""
    return jnp.where(count > 0, row(problem.saves, jnp.maximum(count - 1, 0)), -1)


def directions(equation: Equation, problem: Problem) -> Leaves:
    """A stack of directions in the constants that move, as the forward solve's probe has them."""
    moving = tuple(i in equation.moving for i in range(len(problem.constants)))
    flags = jax.tree.map(lambda _: False, problem)._replace(constants=moving)
    if (probe := Probe.of(problem, flags, 1, equation)) is None:
        return {}
    stack = {i - 1: d if probe.separate else d[None] for i, d in probe.directions[0].items()}
    return {i: vary(d, varying_axes(problem.constants[i])) for i, d in stack.items()}


class _TriangularJacobian(NamedTuple):
    """The Jacobian of (λ, H, q). Nothing depends on H or q, so only λ's block is factored."""

    block: ExplicitJacobian
    rhs: Callable[[Array], Array]

    def solver(self, scale: Array, zeros: Array) -> Solver:
        size = len(self.block.entries)
        solve = self.block.solver(scale, zeros[:size])

        def both(b: Array) -> Array:
            costate = solve(stop_gradient(b[:size]))
            return jnp.concatenate([costate, b[size:] + scale * self.rhs(costate)[size:]])

        return both


@dataclasses.dataclass(frozen=True)
class _AdjointEquation:
    """The equation along one segment, in the forward solve's elapsed time."""

    driver: Driver
    problem: Problem  # with no tangents
    constants: tuple[Array, ...]  # with those that μ is taken in
    forward: Retaken

    def y(self, elapsed: Array) -> Array:
        return dense.evaluate(self.forward.segment, elapsed, len(self.problem.y0))

    def system(self) -> System:
        problem, equation, size = self.problem, self.driver.equation, len(self.problem.y0)
        stack = directions(equation, problem)

        def forward(constants: tuple[Array, ...], equation: Equation = equation) -> System:
            given = problem._replace(constants=constants)
            return system_from(equation, given, self.forward.segment[0])

        def weights(z: Array) -> Array:
            return -problem.direction * stop_gradient(z[:size])

        def product(elapsed: Array, z: Array) -> Array:
            return weights(z) @ forward(self.constants).rhs(problem.time(elapsed), self.y(elapsed))

        @jax.jit  # so that it is traced once, however many stages there are
        def value(elapsed: Array, weights: Array) -> Array:
            y, t = self.y(elapsed), problem.time(elapsed)

            def slope(y: Array, lag: Array) -> Array:
                lagged = problem.time(elapsed - lag) if self.driver.follows else t
                return forward(problem.constants).rhs(lagged, y)

            def probed(inputs: Leaves) -> Array:
                constants = replaced(problem.constants, inputs)
                return weights @ forward(constants, equation.for_probe()).rhs(t, y)

            def along(direction: Leaves) -> Array:
                return jax.jvp(probed, ({i: problem.constants[i] for i in stack},), (direction,))[1]

            of_y, of_lag = jax.vjp(slope, y, jnp.zeros_like(elapsed))[1](weights)
            return jnp.concatenate([of_y, of_lag[None], jax.vmap(along)(stack) if stack else y[:0]])

        def rhs(elapsed: Array, z: Array) -> Array:
            return value(elapsed, weights(z)) + tangent_of(product(elapsed, z))

        def with_dfdt(elapsed: Array, z: Array) -> tuple[Array, Array]:
            slope, change = and_dfdt(value, elapsed, weights(z))
            # In reverse mode, which is the only one that a `custom_vjp` in f has.
            of_slope, of_change = tangent_of(jnp.stack(jax.value_and_grad(product)(elapsed, z)))
            return slope + of_slope, change + of_change

        def jacobian(elapsed: Array, z: Array) -> _TriangularJacobian:
            found = forward(problem.constants).jacobian(problem.time(elapsed), self.y(elapsed))
            block = ExplicitJacobian(-problem.direction * found.matrix().T)
            return _TriangularJacobian(block, functools.partial(rhs, elapsed))

        return System(rhs, jacobian, with_dfdt)

    def restarted(self, place: Place, jump: Array) -> Array:
        """z once λ has jumped at a save, agrees with H, and has crossed any switch of the step."""
        problem, (segment, _, longest), size = self.problem, self.forward, len(jump)
        equation, costate, product = self.driver.equation, place.z[:size], place.z[size]
        if self.driver.follows and not equation.has_switches:
            velocity, short = (
                dense.velocity(segment, place.elapsed, size),
                longest / equation.shift_onset,
            )
            ys = self.y(segment[0]), self.y(segment[0] + segment[1])
            # H starts anew at a stop, and at the end, where λ is 0 before its jump.
            fresh = place.done == 0
            anew = fresh & problem.starts_piece(place.elapsed)
            lack = jnp.where(fresh, product - costate @ velocity, 0)
            product += jump @ velocity - jnp.where(anew, lack, 0)
            costate += jnp.where(anew, 0, time_weights(problem, short, segment[1], *ys) * lack)
        z = jnp.concatenate([costate + jump, product[None], place.z[size + 1 :]])
        if not equation.has_switches:
            return z
        end, weights = jnp.where(place.at_end, place.elapsed, segment[0]), z[:size]

        def term(change: Array, constants: tuple[Array, ...]) -> Array:
            switched = Switched(equation, problem._replace(constants=constants))
            ends = (switched.place(time, self.y(time) + change) for time in (segment[0], end))
            return weights @ saltation(switched, *ends)[0]

        of_y = jax.grad(term)(zeros := jnp.zeros_like(jump), problem.constants)
        return z + jnp.pad(of_y, (0, len(z) - size)) + tangent_of(term(zeros, self.constants))


def attempt(
    driver: Driver, problem: Problem, forward: Retaken, jumps: Array, place: Place, active: Array
) -> tuple[Array, tuple[Place, Array, Array]]:
    """Try a step within `forward`. λ jumps by a row of `jumps` at each save.

    Returns:
        A number whose gradient in the constants is μ's increment; and then the next place, whether
        the step was accepted, and whether it was finite.
    """
    constants, problem, size = problem.constants, stop_gradient(problem), len(problem.y0)
    # An idle member takes an empty step at its start, where f is sure to be finite.
    given = forward, place
    forward, place = jax.tree.map(lambda part: jnp.where(active, part, jnp.zeros_like(part)), given)
    at_start = jnp.pad(problem.y0, (2, len(forward.segment) - size - 2))
    forward = forward._replace(segment=jnp.where(active, forward.segment, at_start))
    adjoint = _AdjointEquation(driver, problem, constants, forward)
    method, done = driver.method, place.done

    at_save = last_save(problem, place.saves) >= place.elapsed
    saves = place.saves - at_save.astype(jnp.int32)
    z = adjoint.restarted(place, jnp.where(at_save, row(jumps, saves), 0))
    start = jnp.maximum(forward.segment[0], last_save(problem, saves))
    end = adaptive.end(done, place.controller.size, place.elapsed - start)
    lands = end == place.elapsed - start
    # What was chosen for the forward step serves any part of it, as Jᵀ has the eigenvalues of J.
    choice = forward.choice if method.chooses else None
    step = method.bare_step(adjoint.system(), place.elapsed - done, done - end, z, None, choice)
    total = z[-1] + step.increment[-1]
    z, after = stop_gradient((z, z + step.increment))
    errors = stop_gradient(Errors(step.error, after, None, estimates=step.estimates))
    atol = problem.atol.min() if problem.peak is None else jnp.full_like(done, DEFAULT_ATOL)
    finite = jnp.isfinite(after + errors.end).all()

    def error(part: slice, floor: Array | float) -> Array:
        own = jax.tree.map(lambda vector: vector[part], errors)
        return adaptive.sizes(problem._replace(atol=atol), own, z[part], floor).end

    worst = jnp.where(finite, error(slice(size + 1), 0), jnp.inf)
    if len(place.peak):  # At a kink in f, q′ jumps. That may shorten steps, but not stall them.
        resolved = end - done > resolved_size(done)
        worst = jnp.maximum(worst, resolved * error(slice(size + 1, None), place.peak))
    verdict = Verdict(Errors(worst, None, None), None, end - done, lands)
    accept, controller = driver.control.judge(method, place.controller, verdict)
    controller = controller.counted(accept, active)

    leaves = lands & (start == forward.segment[0]) & (place.step > 0)
    moved = place._replace(
        z=after,
        elapsed=jnp.where(lands, start, place.elapsed),
        done=jnp.where(lands, 0, end),
        step=place.step - leaves.astype(jnp.int32),
        saves=saves,
        at_end=leaves,
        peak=jnp.maximum(place.peak, jnp.abs(after[size + 1 :])),
    )
    place = select(accept, moved, place)
    controller = controller._replace(accepted=jnp.where(accept & lands, 0, controller.accepted))
    reason = controller.failure(place.done, finite, driver.control.max_steps)
    place = place._replace(controller=controller, failed=reason != Reason.RUNNING.value)
    return total, (place, accept, finite)
