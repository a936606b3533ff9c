"""What the driver needs from a method."""

import dataclasses
from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxcells.core.types import PyTree
from jaxcells.ode.system import StageSolver, System

# What a method keeps from one step to the next. A replay has none, and gives None.
MethodState: TypeAlias = PyTree
Row: TypeAlias = tuple[float, ...]  # of a tableau


class Secant(NamedTuple):
    """A direction in which f is about as stiff as in any, and what ∂f/∂y makes of it."""

    direction: Array
    image: Array


class Step(NamedTuple):
    """One step from y. For θ in [0, 1], y(θ) = y + θ (increment + (1 − θ) Σ θᵐ dense[m])."""

    increment: Array
    error: Array
    dense: Array  # the coefficients of the dense output
    evaluations: Array | int  # of f, in the stages
    state: MethodState = None
    solve: StageSolver | None = None  # `system.solver` at the scale hγ, from an implicit method
    secant: Secant | None = None  # from an explicit method that `Auto` may have to leave
    unstable: Array | None = None  # whether it is known to be; that fails a fixed step
    # `error`, and an estimate of lower order, if the two are to be combined; see `adaptive.sizes`.
    estimates: tuple[Array, Array] | None = None
    within: Array | None = None  # the error of the dense output, from a method that estimates it


@dataclasses.dataclass(frozen=True)
class Method(ABC):
    """A one-step method with an error estimate and dense output."""

    order: ClassVar[int]
    error_order: ClassVar[int]  # the estimate shrinks like this power of the step size
    dense_rows: ClassVar[int]  # the number of rows in `Step.dense`
    implicit: ClassVar[bool]  # uses the Jacobian, and so can take a mass matrix
    adaptive: ClassVar[bool] = True  # has an error estimate, and so needs no `fixed_steps`
    gamma: ClassVar[float] = 0.0  # the scale of an implicit method's matrix is hγ
    chooses: ClassVar[bool] = False  # whether `choose` gives anything

    @property
    def dense_order(self) -> int:
        """How many derivatives in time of the dense output approach those of the solution."""
        return self.dense_rows + 1

    def first_state(
        self, system: System, t: Array, y: Array, slope: Array, unbroken: bool
    ) -> MethodState:
        """That at `(t, y)`, where f is `slope`. If `unbroken`, f goes on from step to step."""
        return None

    def bounded(self, state: MethodState, size: Array) -> Array:
        """The size of the next step, if the error allows this one."""
        return size

    def choose(self, state: MethodState, size: Array) -> Array | None:
        """An int32 that decides how to take a step of this size, such as its number of stages.

        It goes on the tape, so that a replay takes the very same step without the state.
        """
        return None

    @abstractmethod
    def step(
        self, system: System, t: Array, h: Array, y: Array, state: MethodState, choice: Array | None
    ) -> Step:
        """Step from `t` to `t + h`, where `h` may be negative or 0."""

    def bare_step(
        self, system: System, t: Array, h: Array, y: Array, state: MethodState, choice: Array | None
    ) -> Step:
        """`step`, for a solve that reads no dense output."""
        return self.step(system, t, h, y, state, choice)


def combine(weights: ArrayLike, stages: list[Array]) -> Array:
    """Σ weights[i] · stages[i], leaving out the weights that are 0."""
    terms = [float(w) * k for w, k in zip(weights, stages, strict=False) if w]  # type: ignore[arg-type]
    return sum(terms[1:], terms[0]) if terms else jnp.zeros_like(stages[0])


def square(rows: tuple[Row, ...]) -> np.ndarray:
    """The matrix that has these rows below its diagonal."""
    matrix = np.zeros((len(rows) + 1,) * 2)
    for i, row in enumerate(rows, 1):
        matrix[i, :i] = row
    return matrix
