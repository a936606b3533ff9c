"""A solver on a problem as a program: one solve, a gradient or a batch of solves."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from benchmarks.stiff import reference
from benchmarks.stiff.problems import Problem
from benchmarks.stiff.solvers import Result, Solver

Call = Callable[[], Result]
Bind = Callable[[float, dict[str, Any]], Call]


class Program(NamedTuple):
    """`function(y0, args, rtol, setting)`, with the inputs that do not change."""

    function: Callable[..., Result]
    y0: Any
    args: Any

    def arguments(self, rtol: float, setting: dict[str, Any]) -> tuple[Any, ...]:
        """The function's arguments, on the device."""
        return jax.device_put((self.y0, self.args, rtol, setting))

    def compile(self, solver: Solver) -> Any:
        """The executable, for any tolerance and any of the solver's settings."""
        return jax.jit(self.function).lower(*self.arguments(1.0, solver.settings()[0])).compile()

    def bind(self, compiled: Any) -> Bind:
        """Turns a tolerance and a setting into a call that is ready to time."""
        return lambda *choice: functools.partial(compiled, *self.arguments(*choice))


def single(problem: Problem, solver: Solver) -> Program:
    """One solve."""

    def run(y0: Any, args: Any, rtol: Any, setting: dict[str, Any]) -> Result:
        return solver.solve(problem, False, y0, args, rtol, **setting)

    return Program(run, problem.y0, problem.args)


def gradient(problem: Problem, solver: Solver, weights: Any = None) -> Program:
    """The gradient of `weights` (by default the loss's) times the saved states."""
    weights = reference.loss_weights(problem) if weights is None else weights
    varied = (0, 1) if problem.vary_y0 else 1

    def run(y0: Any, args: Any, rtol: Any, setting: dict[str, Any]) -> Result:
        def loss(y0: Any, args: Any) -> tuple[Any, Result]:
            result = solver.solve(problem, not solver.forward, y0, args, rtol, **setting)
            return weights @ result.value, result

        derive = jax.jacfwd if solver.forward else jax.grad
        value, result = derive(loss, varied, has_aux=True)(y0, args)
        return result._replace(value=value)

    return Program(run, problem.y0, problem.args)


def batch(problem: Problem, solver: Solver) -> Program:
    """`vmap` over the initial state."""
    run = jax.vmap(single(problem, solver).function, (0, None, None, None))
    return Program(run, reference.starts(problem), problem.args)


@functools.cache
def bound(kind: Callable[[Problem, Solver], Program], problem: Problem, solver: Solver) -> Bind:
    """The calls of a program, which is compiled once."""
    if solver.host:
        weights = reference.loss_weights(problem) if kind is gradient else None
        job = {"starts": reference.starts(problem)} if kind is batch else {}
        return lambda rtol, setting: solver.solve(problem, weights, rtol, **setting, **job)
    program = kind(problem, solver)
    return program.bind(program.compile(solver))
