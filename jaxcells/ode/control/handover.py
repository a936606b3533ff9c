"""When an explicit method hands the solve over to a later one.

After each attempt we estimate what every later method would have paid to get as far. The excess
that was paid instead, the regret, is summed, and the solve leaves for the first method whose regret
would buy one of its steps. Costs are in evaluations of f.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxcells._jax.unvmap import where_needed
from jaxcells.core.types import DType
from jaxcells.ode.control.stiffness import Stiffness
from jaxcells.ode.methods import rock4
from jaxcells.ode.methods.base import Method, Step
from jaxcells.ode.problem import Problem

_FREE_GROWTH = 3.0  # Nothing holds back a step that the next exceeds by this factor.
# The regret at which to leave, in steps of the later method. With less, a brief stiff spell decides
# for the whole solve; with more, a stiff solve pays for explicit steps that lead nowhere.
_MOST_REGRET = 1.0
_REAL = 0.7  # ROCK4 is no gain unless the decay is at least this share of |h|·ρ.
# A stiff mode at the edge of stability adds up to so many tolerances to a step's second difference.
_NOISE = 8.0
_ERROR_CONSTANT = 0.05  # A step of order p errs by about this times its p-th difference.


class Standing(NamedTuple):
    """Which phase a solve is in, and its regret at not being in each."""

    phase: Array
    regrets: tuple[Array, ...]
    longest: Array  # the longest step tried since stiffness began to hold them back

    @classmethod
    def first(cls, phases: int, dtype: DType) -> "Standing":
        """That at the start."""
        zero = jnp.zeros((), dtype)
        return cls(jnp.int32(0), (zero,) * phases, zero)


class Outcome(NamedTuple):
    """What an attempt came to."""

    y: Array  # at its start
    step: Step
    stiffness: Stiffness
    accepted: Array
    size: Array
    next_size: Array  # that the controller proposes
    room: Array  # from its start to the next breakpoint


def weighed(
    standing: Standing, later: dict[int, Method], stiff_cost: float, problem: Problem, last: Outcome
) -> tuple[Standing, Array]:
    """The standing after an attempt, and the size of the next step, whichever method takes it."""
    stiffness, paid = last.stiffness, last.step.evaluations
    held = ~stiffness.is_mild & (last.next_size < _FREE_GROWTH * last.size)
    regrets = tuple(jnp.maximum(regret - paid * last.accepted, 0) for regret in standing.regrets)
    unchanged = Standing(standing.phase, regrets, jnp.zeros_like(last.size)), last.next_size

    def reconsidered() -> tuple[Standing, Array]:
        h_rho, gain_of = stiffness.h_rho, _gains(problem, last)
        phase, size, regrets = standing.phase, last.next_size, list(standing.regrets)
        longest = jnp.maximum(standing.longest, last.size)
        for number, method in sorted(later.items(), reverse=True):
            gain = gain_of(method.error_order)
            cost, suits = jnp.full_like(gain, stiff_cost), held
            if not method.implicit:
                gain = jnp.minimum(gain, rock4.reach(gain.dtype, problem.rtol) / h_rho)
                cost, suits = (
                    rock4.stages(gain * h_rho),
                    stiffness.decay > _REAL * h_rho * stiffness.vv,
                )
            excess = paid - last.accepted * cost / gain
            regrets[number] = jnp.where(suits, jnp.fmax(regrets[number] + excess, 0), 0)
            leaves = regrets[number] > _MOST_REGRET * cost
            phase = jnp.where(leaves, number, phase).astype(jnp.int32)
            size = jnp.where(leaves, jnp.maximum(longest, gain * last.size / 2), size)
        return Standing(phase, tuple(regrets), longest), size

    return where_needed(held, reconsidered, unchanged)


def _gains(problem: Problem, last: Outcome) -> Callable[[int], Array]:
    """How many times longer a step could be if only its error, of a given order, held it back.

    Each difference of the solution over the step is taken to be θ times the one before, as for an
    exponential or a wave. The second difference gives θ or, if noise hides that, the first.
    """
    vectors = last.y, last.step.increment, last.step.dense[0]
    y, first, half = (problem.error_size(vector, last.y) for vector in vectors)
    y = jnp.maximum(jnp.maximum(y, first), 1)
    second = jnp.maximum(2 * half - _NOISE, jnp.minimum(first**2 / y, _NOISE))
    room = last.room if problem.dt_max is None else jnp.minimum(last.room, problem.dt_max)

    def gain(order: int) -> Array:
        error = _ERROR_CONSTANT * second * (second / y) ** (order / 2 - 1)
        return jnp.fmax(jnp.minimum(error ** (-1 / order), room / last.size), 1)

    return gain
