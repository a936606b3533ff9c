"""Equal steps between save times, with no control of the error."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from jaxcells.ode.control.adaptive import SHRINK, Control, Controller, Verdict
from jaxcells.ode.indexing import count_up_to
from jaxcells.ode.methods.base import Method
from jaxcells.ode.problem import Problem


@dataclasses.dataclass(frozen=True)
class Fixed(Control):
    """`steps` steps in each interval between neighbouring saves, stops and jumps.

    The end of each is a breakpoint. `max_steps` counts only the further steps that events need.
    """

    steps: int

    def breakpoints(self, problem: Problem) -> Array:
        ends = problem.interval_ends()[0]
        starts = jnp.pad(ends[:-1], (1, 0))
        fractions = jnp.arange(1, self.steps, dtype=ends.dtype) / self.steps
        inner = starts[:, None] + (ends - starts)[:, None] * fractions[None]
        return jnp.concatenate([inner, ends[:, None]], 1).ravel()

    def next_breakpoint(self, problem: Problem, breakpoints: Array, elapsed: Array) -> Array:
        return jnp.minimum(count_up_to(breakpoints, elapsed), len(breakpoints) - 1)

    def most_steps(self, breakpoints: int) -> int:
        return self.max_steps + breakpoints

    def first_size(self, problem: Problem, method: Method, slope: Array) -> Array:
        return jnp.full_like(problem.origin, jnp.inf)

    def judge(self, method: Method, last: Controller, verdict: Verdict) -> tuple[Array, Controller]:
        accept = verdict.errors.end <= 1
        return accept, last._replace(size=jnp.where(accept, jnp.inf, SHRINK * verdict.size))
