"""A delay equation as the driver sees it: a function of t and y, given the windows of the past."""

import dataclasses
from collections.abc import Hashable, Sequence

import jax.numpy as jnp
from jax import Array

from jaxcells._jax.knots import JUMPS
from jaxcells._jax.program import Program, Rules
from jaxcells._jax.quotients import Blowup
from jaxcells._jax.switches import Forced, Reading
from jaxcells.core.types import PyTree
from jaxcells.ode.delay.past import lagged
from jaxcells.ode.equation import Equation


class Delayed(Program):
    """A program that was traced on y and its lagged values as one vector, as a function of y.

    So whatever f does to a lagged value, as to divide by it or to switch on it, gets the safeguards
    that it would get for y. The last constant is the windows; see `Past.reading`.
    """

    def __init__(self, program: Program, delays_at: int) -> None:
        vars(self).update(vars(program), delays_at=delays_at)

    delays_at: int

    def _widened(self, constants: Sequence[Array], t: Array, y: Array) -> Array:
        return jnp.append(y, lagged(constants[-1], constants[self.delays_at], t, len(y)))

    def __call__(self, constants: Sequence[Array], *inputs: Array, rules: Rules) -> PyTree:
        t, y = inputs
        return super().__call__(constants, t, self._widened(constants, t, y), rules=rules)

    def read(
        self,
        moving: frozenset[Hashable],
        constants: Sequence[Array],
        t: Array,
        y: Array,
        forced: Forced,
        rules: Rules,
    ) -> Reading:
        return super().read(moving, constants, t, self._widened(constants, t, y), forced, rules)

    def denominators(self, constants: Sequence[Array], t: Array, y: Array) -> Array:  # type: ignore[override]
        return super().denominators(constants, t, self._widened(constants, t, y))

    def blowup(self, constants: Sequence[Array], t: Array, y: Array) -> Blowup:
        return super().blowup(constants, t, self._widened(constants, t, y))


@dataclasses.dataclass(frozen=True)
class DelayEquation(Equation):
    """An equation whose `rhs` is `Delayed`."""

    history_is_path: bool = False

    @property
    def may_shift(self) -> bool:
        """Never: a shift costs the dense output some accuracy, and later steps read that."""
        return False

    def differentiated(self, constants: Sequence[int], in_time: bool) -> Equation:
        equation = super().differentiated(constants, in_time)
        if self.history_is_path:  # Its knots come before the first breaking point of its delay.
            return equation
        # A breaking point may tie with a knot of a path in f, as the time of a jump may.
        return dataclasses.replace(equation, moving=equation.moving | {JUMPS})
