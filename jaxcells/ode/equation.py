"""An equation on real vectors: the traced functions, and the safeguards that they need."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells._jax import slopes
from jaxcells._jax.jaxprs import Rule
from jaxcells._jax.knots import BREAKPOINTS, JUMPS
from jaxcells._jax.program import Program
from jaxcells._jax.switches import Forced, Reading, Switches
from jaxcells._jax.updates import SELECTIONS
from jaxcells.linalg.jacobian import has_reverse_mode, matrix_of
from jaxcells.linalg.sparse.pattern import Pattern
from jaxcells.linalg.structured import ExplicitJacobian
from jaxcells.ode.control.shift import ONSET, ONSET_IF_DRIVEN
from jaxcells.ode.events import conditions
from jaxcells.ode.problem import Problem
from jaxcells.ode.system import System, and_dfdt


class Effect(NamedTuple):
    """An `Event`, which has a condition, or `Jumps`, which have a number."""

    change: Program | None  # of (i, t, y); for a vector, `fired` takes the place of i
    condition: Program | None = None
    direction: int = 0
    terminal: int = 0  # the firing that ends the solve, or 0
    jumps: int = 0
    shape: tuple[int, ...] = ()  # of the condition
    watched: int = 0  # its entries in `Equation.conditions`
    saves_before: bool = False


@dataclasses.dataclass(frozen=True)
class Equation:
    """The hashable part of a problem. Its arrays, the constants, travel apart."""

    rhs: Program
    jacobian: Program | None
    sparsity: Pattern | None = None
    users_jacobian: bool = False
    effects: tuple[Effect, ...] = ()
    moving: frozenset[Hashable] = frozenset()  # what has tangents: "t", "y", constants by position
    forward_mode: bool = False  # whether forward mode must pass through a `custom_vjp`
    higher_order: bool = False  # whether a derivative is differentiated again

    def bind(self, constants: Sequence[Array]) -> System:
        """The system for these values of the constants."""
        rhs, tame = (
            functools.partial(self.rhs, constants, rules=self._rules(self.rhs, rules))
            for rules in (slopes.EXACT, slopes.FINITE)
        )
        given = self.jacobian and functools.partial(
            self.jacobian, constants, rules=self._rules(self.jacobian, slopes.FINITE)
        )
        traits = self.rhs.traits
        smooth = None if "y" in traits.one_way | traits.own_rule else tame
        return _system(rhs, tame, given, self.sparsity)._replace(smooth=smooth)

    def bind_forced(self, constants: Sequence[Array], forced: Array) -> System:
        """The system with the modes of its switches overruled."""

        def rhs(t: Array, y: Array) -> Array:
            return self.read(constants, t, y, forced).value

        return _system(rhs, rhs, None, self.sparsity)

    def read(self, constants: Sequence[Array], t: Array, y: Array, forced: Forced) -> Reading:
        """f with the levels and modes of its switches; see `Switches.read`."""
        rules = self._rules(self.rhs, slopes.EXACT) | slopes.FORWARD
        return self.rhs.read(self.moving, constants, t, y, forced, rules)

    def conditions(self, constants: Sequence[Array], t: Array, y: Array) -> Array:
        """All that is watched for events; see `events.conditions`."""
        programs = [effect.condition for effect in self.effects if effect.condition]
        rules = (self._rules(program, slopes.EXACT) | slopes.FORWARD for program in programs)
        return jnp.concatenate(
            [conditions.read(p, constants, t, y, r) for p, r in zip(programs, rules, strict=True)]
        )

    def effect(self, which: int, constants: Sequence[Array], i: Array, t: Array, y: Array) -> Array:
        """The state after an effect."""
        program = self.effects[which].change
        assert program is not None
        return program(constants, i, t, y, rules=self._rules(program, slopes.EXACT) | SELECTIONS)

    def _rules(self, program: Program, singular: Mapping[str, Rule]) -> dict[str, Rule]:
        rules = slopes.EXTREMES | dict(singular if program.primitives & slopes.SINGULAR else {})
        return rules | slopes.FORWARD if self.forward_mode else rules

    @property
    def has_jacobian(self) -> bool:
        """Whether an implicit method can have ∂f/∂y and ∂f/∂t, for which it needs forward mode."""
        return not self.rhs.traits.custom_vjp - ({"y"} if self.jacobian else set())

    @property
    def has_events(self) -> bool:
        """Whether an effect has a condition."""
        return any(effect.condition for effect in self.effects)

    @property
    def switches(self) -> Switches:
        """The switches of f that a tangent can move."""
        return self.rhs.switches(self.moving)

    @property
    def has_switches(self) -> bool:
        """Whether derivatives must allow for jumps of f."""
        return bool(self.moving and self.switches.nodes)

    @property
    def has_poles(self) -> bool:
        """Whether a denominator in f may change its sign."""
        return bool(self.rhs.quotients)

    @property
    def jacobian_in_doubt(self) -> bool:
        """Whether the Jacobian may be far from how f really changes over a step."""
        traits = self.rhs.traits
        return self.users_jacobian or "y" in traits.own_rule | traits.singularity

    @property
    def may_shift(self) -> bool:
        """Whether steps may follow a fast transition; see `control.shift`.

        That would spoil higher derivatives if f jumps at a time, and change a surrogate gradient
        that stands for a jump. And steps cannot move if f has no derivative in time.
        """
        traits = self.rhs.traits
        if self.rhs.switches(frozenset("t")).nodes:
            return False
        return "t" not in traits.jump | traits.one_way and not (traits.jump and traits.own_rule)

    @property
    def switches_after_breaks(self) -> bool:
        """Whether f may jump within the first step after a breakpoint or an event."""
        traits, moving = self.rhs.traits, frozenset("ty" if self.has_events else "y")
        return bool("t" not in traits.one_way and self.rhs.switches(moving).nodes)

    @property
    def shift_onset(self) -> float:
        """How many times shorter than the longest a step must be for its end to move."""
        return ONSET_IF_DRIVEN if "t" in self.rhs.traits.result else ONSET

    def differentiated(self, constants: Sequence[int], in_time: bool) -> "Equation":
        """The equation while these constants have tangents, and perhaps the times of steps."""
        time = ["t"] if in_time or self.has_events else []
        time += [BREAKPOINTS] * in_time + [JUMPS] * any(effect.jumps for effect in self.effects)
        return dataclasses.replace(self, moving=frozenset(["y", *time, *constants]))

    def for_probe(self) -> "Equation":
        """The equation to use while the moving constants go in an arbitrary direction.

        A given Jacobian with constants of its own would then stop being the Jacobian of `rhs`.
        """
        own = self.jacobian and self.moving & set(self.jacobian.uses) - set(self.rhs.uses)
        return dataclasses.replace(self, jacobian=None if own else self.jacobian, forward_mode=True)


def system_from(equation: Equation, problem: Problem, elapsed: Array) -> System:
    """The system from `elapsed` to the next stop."""
    system = equation.bind(problem.constants)._replace(mass=problem.mass)
    window = problem.window(elapsed)
    return system if window is None else system.within(*window)


def _system(rhs: Callable[..., Array], tame: Any, given: Any, sparsity: Pattern | None) -> System:
    """`tame` is `rhs` with no infinite slope. `given`, or its result, may be None."""

    def jacobian(t: Array, y: Array) -> Any:
        def f(y: Array) -> Array:
            return tame(t, y)

        own = given and given(t, y)
        found = own or ExplicitJacobian(matrix_of(f, y, sparsity=sparsity))
        # An infinite slope would make every stage 0: a step that stands still with no error.
        found = jax.tree.map(lambda part: jnp.where(jnp.isinf(part), 0, part), found)
        if own or sparsity is None or not sparsity.is_sparse or not has_reverse_mode(f, y):
            return found
        return found._replace(product=lambda x: jax.jvp(f, (y,), (x,))[1])

    return System(rhs, jacobian, functools.partial(and_dfdt, tame))
