"""The step that all Rosenbrock methods share."""

import dataclasses
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxcells._jax import loops
from jaxcells.ode.methods.base import Method, MethodState, Row, Step, square
from jaxcells.ode.system import System


class Tableau(NamedTuple):
    """Coefficients of the stages k, with J = ∂f/∂y and T = ∂f/∂t taken at the start of the step:

        (M − hγJ) kᵢ = hγ (f(t + cᵢh, y + Σ Aᵢⱼ kⱼ) + h dᵢ T) + γ M Σ Cᵢⱼ kⱼ

    Nothing is divided by h, so a step of size 0 is well defined, and so is its derivative.
    `A` and `C` list the rows below the diagonal.
    """

    gamma: float
    A: tuple[Row, ...]
    C: tuple[Row, ...]
    c: Row
    d: Row
    b: Row
    error: Row
    dense: tuple[Row, ...]


@dataclasses.dataclass(frozen=True)
class Rosenbrock(Method):
    """A linearly implicit method: one Jacobian and one factorisation a step, and no iteration."""

    implicit = True
    tableau: ClassVar[Tableau]

    def __init_subclass__(cls) -> None:
        cls.gamma = cls.tableau.gamma

    def step(
        self, system: System, t: Array, h: Array, y: Array, state: MethodState, choice: Array | None
    ) -> Step:
        table = self.tableau
        count = len(table.c)
        f, dfdt = system.with_dfdt(t, y)
        solve, h_dfdt = system.solver(t, y, h * table.gamma, (y == 0) & (f == 0)), h * dfdt
        parts = square(table.A), table.gamma * square(table.C), table.c, table.d
        A, C, c, d = (jnp.asarray(part, y.dtype) for part in parts)

        # A loop, so that f is traced and compiled once however many stages there are.
        def stage(carry: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], None]:
            i, stages = carry
            forcing = system.rhs(t + c[i] * h, y + A[i] @ stages) + d[i] * h_dfdt
            # Under `vmap` an update would be a scatter, which cannot join a single kernel.
            solved = solve(forcing, C[i] @ stages)[None]
            return (i + 1, jnp.where((jnp.arange(count) == i)[:, None], solved, stages)), None

        blank = jnp.zeros_like(y, shape=(count, len(y)))
        (_, stages), _ = loops.scan(stage, (0, blank), None, length=count)
        increment, error, *dense = (
            jnp.asarray(weights, y.dtype) @ stages
            for weights in (table.b, table.error, *table.dense)
        )
        return Step(increment, error, jnp.stack(dense), count, solve=solve)
