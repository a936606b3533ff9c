"""The flow that is followed: its equation, and one solve of it."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxcells.core.types import DType, PyTree
from jaxcells.ode.equation import Equation
from jaxcells.ode.methods.base import Method
from jaxcells.ode.problem import Problem
from jaxcells.ode.solution import Solution
from jaxcells.ode.solve import solve
from jaxcells.ode.system import System


class Flow(NamedTuple):
    """All that the compiled search depends on, other than the arrays of its `Problem`."""

    equation: Equation
    method: Method
    max_steps: int
    dtype: DType

    @property
    def last_time(self) -> float:
        """A flow that still moves at this time does not settle."""
        return min(float(jnp.finfo(self.dtype).max) ** 0.5, 1e40)

    @property
    def is_driven(self) -> bool:
        """Whether f depends on t."""
        return "t" in self.equation.rhs.traits.result

    def system(self, problem: Problem) -> System:
        """The system, with a Jacobian even if the method needs none."""
        equation = dataclasses.replace(self.equation, forward_mode=True)
        return equation.bind(problem.constants)._replace(mass=problem.mass)

    def solve(
        self, problem: Problem, anchor: Array, y: Array, ts: Array, **options: PyTree
    ) -> Solution:
        """The solve from `y`, in the variable y − `anchor`, which resolves a small change."""
        equation = self.equation

        def f(t: Array, change: Array, _: None) -> Array:
            return equation.rhs(problem.constants, t, anchor + change, rules={})

        def jac(t: Array, change: Array, _: None) -> Array:
            return equation.bind(problem.constants).jacobian(t, anchor + change).matrix()

        return solve(
            f,
            y - anchor,
            ts,
            method=self.method,
            dt_max=problem.dt_max,
            mass_matrix=problem.mass,
            jac=jac if equation.users_jacobian else None,
            jac_sparsity=equation.sparsity,
            throw=False,
            **options,
        )


def users_stops(problem: Problem) -> Array:
    """The times that were given as `stops`."""
    return problem.stops.times if problem.stops else problem.y0[:0]
