"""The step that all explicit Runge-Kutta methods share."""

import dataclasses
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.polynomial.polynomial import polyfromroots

from jaxcells._jax import loops
from jaxcells.ode.methods.base import Method, MethodState, Row, Secant, Step, combine, square
from jaxcells.ode.system import System

# More stages than this run in a loop, which compiles f once. Written out, a few stages run faster,
# but each is traced, differentiated and compiled on its own.
_MOST_UNROLLED = 7


class Tableau(NamedTuple):
    """Coefficients of the stages kᵢ = f(t + cᵢh, y + h Σ Aᵢⱼ kⱼ), from the second on.

    If a row of `A` is `b`, that stage is also the first of the next step, and any after it serve
    only the dense output. The other rows weigh the stages too, and may leave out trailing zeros.
    """

    A: tuple[Row, ...]
    c: Row
    b: Row
    dense: tuple[Row, ...]
    error: Row | None = None
    coarse: Row | None = None  # a second estimate, of lower order; see `Step.estimates`
    within: Row | None = None  # see `Step.within`
    # Whether `dense` gives the F of F₀ + θ (F₁ + (1 − θ) (F₂ + θ (F₃ + …))), not of powers of θ.
    nested: bool = False

    @property
    def last(self) -> int | None:
        """Which stage is f at the end of the step, if one is."""
        return len(self.b) if self.b in self.A else None


@dataclasses.dataclass(frozen=True)
class Explicit(Method):
    """A method that needs nothing but evaluations of f."""

    implicit = False
    tableau: ClassVar[Tableau]

    def __init_subclass__(cls) -> None:
        cls.dense_rows, cls.adaptive = len(cls.tableau.dense), cls.tableau.error is not None

    def first_state(
        self, system: System, t: Array, y: Array, slope: Array, unbroken: bool
    ) -> MethodState:
        """f at the start of the next step, if first is same as last."""
        return slope if unbroken and self.tableau.last else None

    def step(
        self, system: System, t: Array, h: Array, y: Array, state: MethodState, choice: Array | None
    ) -> Step:
        return runge_kutta(self.tableau, system, t, h, y, state)


def hermite(b: Row) -> tuple[Row, Row]:
    """The first two nested rows of a dense output whose slope is f at both ends of the step."""
    first, *_, last = np.eye(len(b) + 1)
    chord = np.append(b, 0)
    return tuple(first - chord), tuple(2 * chord - first - last)


def runge_kutta(
    table: Tableau, system: System, t: Array, h: Array, y: Array, first: Array | None
) -> Step:
    """One step with this tableau. `first` is f at its start, if that is known."""
    stages_of = _looped if len(table.c) >= _MOST_UNROLLED else _unrolled
    stages = stages_of(table, system, t, h, y, first)

    def weighed(row: Row) -> Array:
        if isinstance(stages, list):
            return h * combine(row, stages)
        # A weight of 0 keeps a NaN, so a step is retried if any of its stages has one.
        return h * (jnp.asarray(np.pad(row, (0, len(stages) - len(row))), y.dtype) @ stages)

    increment, rows = weighed(table.b), list(map(weighed, table.dense))
    rows = _in_powers(rows) if table.nested else rows
    dense = jnp.stack(rows) if rows else y[None][:0]
    error = jnp.full_like(y, jnp.inf) if table.error is None else weighed(table.error)
    step = Step(increment, error, dense, len(stages) - (first is not None))
    if table.coarse is not None:
        step = step._replace(estimates=(error, weighed(table.coarse)))
    if table.within is not None:
        step = step._replace(within=weighed(table.within))
    if (last := table.last) is None:
        return step
    # That stage and the one before are at the same time (Hairer and Wanner, IV.2).
    secant = Secant(increment - weighed(table.A[last - 2]), stages[last] - stages[last - 1])
    return step._replace(state=None if first is None else stages[last], secant=secant)


def _unrolled(
    table: Tableau, system: System, t: Array, h: Array, y: Array, first: Array | None
) -> list[Array]:
    stages = [system.rhs(t, y) if first is None else first]
    for c, row in zip(table.c, table.A, strict=True):
        stages.append(system.rhs(t + c * h, y + h * combine(row, stages)))
    return stages


def _looped(
    table: Tableau, system: System, t: Array, h: Array, y: Array, first: Array | None
) -> Array:
    A, c = jnp.asarray(square(table.A), y.dtype), jnp.asarray((0, *table.c), y.dtype)
    numbers, known = jnp.arange(len(c))[:, None], int(first is not None)

    def stage(carry: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], None]:
        i, stages = carry
        slope = system.rhs(t + c[i] * h, y + h * (A[i] @ stages))
        return (i + 1, jnp.where(numbers == i, slope[None], stages)), None

    stages = jnp.zeros_like(y, shape=(len(c), len(y)))
    stages = stages if first is None else jnp.where(numbers == 0, first[None], stages)
    return loops.scan(stage, (known, stages), None, length=len(c) - known)[0][1]


def _in_powers(nested: list[Array]) -> list[Array]:
    """The coefficients of the powers of θ, from those of the nested form.

    The stages cancel in the nested ones, which are small. Weights for the powers themselves would
    be in the thousands, and lose that many roundings.
    """
    weights = np.zeros((len(nested),) * 2)
    for j in range(len(nested)):  # Fⱼ is multiplied by θ and by 1 − θ in turn, j times in all.
        weights[: j + 1, j] = (-1) ** (j // 2) * polyfromroots(np.arange(j) % 2)
    return [combine(row, nested) for row in weights]
