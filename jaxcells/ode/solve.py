"""`solve`."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxcells._jax.meshes import with_auto_axes
from jaxcells.core.types import PyTree
from jaxcells.linalg.ravel import Layout
from jaxcells.ode import options
from jaxcells.ode.adjoint import InterpolatingAdjoint
from jaxcells.ode.autodiff.adjoint import with_adjoint
from jaxcells.ode.autodiff.integrate import integrate
from jaxcells.ode.control import costs
from jaxcells.ode.control.adaptive import Adaptive
from jaxcells.ode.control.fixed import Fixed
from jaxcells.ode.driver import Driver
from jaxcells.ode.equation import Equation
from jaxcells.ode.events.declared import Event, Jumps, as_events
from jaxcells.ode.events.effects import Events
from jaxcells.ode.events.flips import room_for_flips, with_flips
from jaxcells.ode.knots import with_knots
from jaxcells.ode.methods.auto import Auto
from jaxcells.ode.methods.base import Method
from jaxcells.ode.options import Options
from jaxcells.ode.results import Saves, solution_of
from jaxcells.ode.saving import Landings, Saver, Segments
from jaxcells.ode.setup import Inputs, checked_stops, set_up, working_dtype
from jaxcells.ode.solution import Solution, facts_of
from jaxcells.ode.status import Reason, explanation
from jaxcells.ode.throwing import raise_if_refused, raised_unless
from jaxcells.ode.times import (
    Times,
    elapsed_times,
    from_start,
    may_be_coarse,
    padded_with_inf,
    too_coarse,
)


def solve(
    f: Callable[[Any, PyTree, Any], PyTree],
    y0: PyTree,
    ts: Any,
    args: PyTree = None,
    *,
    t0: ArrayLike | None = None,
    method: Method | Auto = Auto(),  # noqa: B008 (it is immutable)
    rtol: ArrayLike = 1e-3,
    atol: PyTree = None,
    dt0: ArrayLike | None = None,
    dt_max: ArrayLike | None = None,
    fixed_steps: int | None = None,
    max_steps: int = 4096,
    stops: Any = None,
    mass_matrix: Any = None,
    jac: Callable[[Any, PyTree, Any], Any] | None = None,
    jac_sparsity: Any = None,
    adjoint: InterpolatingAdjoint | None = None,
    throw: bool | None = None,
    events: Event | Jumps | Sequence[Event | Jumps] | None = None,
    max_events: int = 64,
    dense: bool = False,
    progress: bool = False,
) -> Solution:
    """Solve M dy/dt = f(t, y, args) from y(t0) = y0.

    `jvp`, `grad`, `hessian` and the rest all work, with respect to `y0`, `ts`, `args` and whatever
    `f` closes over. Matrices over the state are in `ravel_pytree` order, with a complex state as
    its real parts, then its imaginary parts.

    Args:
        f: The right-hand side. It returns a pytree like `y0`.
        y0: A pytree of real or complex arrays. It fixes the dtype of the result; the arithmetic
            uses at least float32.
        ts: The times to save at. They may run backwards, repeat, and end in NaN as padding.
        args: Passed to `f`.
        t0: The time of `y0`. Default: `ts[0]`.
        method: `Auto()` chooses as it goes. Or, for stiff problems, `Rodas5P()`, `Rodas4()`,
            `Rosenbrock23()` or `ROCK4()`; for others `Tsit5()`, `Dopri5()` or `DOP853()`; and with
            `fixed_steps`, `RK4()` or `Euler()` too.
        rtol: The relative tolerance of each step.
        atol: The absolute tolerance: a scalar, or a pytree like `y0`. Default: 1e-6, times the
            largest entry that the state has had while that is below 1.
        dt0: The size of the first step to try. Default: estimated.
        dt_max: The longest step.
        fixed_steps: Take this many equal steps between neighbouring `ts` and `stops`, with no
            control of the error. The tolerances and `max_steps` then do not apply.
        max_steps: The most steps to accept.
        stops: Times where `f` jumps. Steps end there, and see `f` from their own side only.
            `inf` or NaN pads.
        mass_matrix: A constant M, possibly singular (index 1): a matrix, a SciPy sparse matrix, or
            a vector for its diagonal. Default: the identity.
        jac: `jac(t, y, args)` gives ∂f/∂y as a matrix. It should be exact. Default: forward mode.
        jac_sparsity: A concrete boolean matrix or a SciPy sparse one, non-zero wherever ∂f/∂y may
            be; or "auto" to find it (extra `sparse`). The Jacobian is then computed, stored and
            factored as a sparse matrix.
        adjoint: `InterpolatingAdjoint()` for the continuous adjoint, in reverse mode only.
        throw: Whether to raise on a failure. Default: outside `jit` and `vmap`. If true, inside
            them too, where JAX wraps the message in an error of its own.
        events: An `Event`, a `Jumps`, or a list of these.
        max_events: The most times that each `Event` may fire.
        dense: Whether to keep every step, for `sol.evaluate(t)`.
        progress: Whether to show a progress bar for the forward pass.

    Returns:
        A `Solution`. Outputs that a failure cut off are NaN, and so are their derivatives, so
        under `jit` or `vmap` check `ok`.

    Raises:
        SolveError: If the solve fails, the status is concrete and `throw` is not false.

    Example:
        >>> def decay(t, y, k):
        ...     return -k * y
        >>> print(jc.solve(decay, 1.0, [0, 1, 2], 1.0).ys)  # exp(−k t)
        [1.    0.368 0.135]
        >>> print(jax.jacfwd(lambda k: jc.solve(decay, 1.0, [0, 1, 2], k).ys[1:])(1.0))
        [-0.368 -0.271]
    """
    named = locals()
    given = Options(owner="solve", **{name: named[name] for name in DEFAULTS})
    options.check_extensions(events, max_events, dense, progress, adjoint)
    y0, ts = options.as_state("solve", y0), options.as_times("solve", "ts", ts)
    events, t0 = as_events(events), options.as_start("solve", t0)
    stamps, padded = from_start(t0, ts)
    jumps = {k: padded_with_inf(e.times) for k, e in enumerate(events) if isinstance(e, Jumps)}
    stops = checked_stops("solve", stops)
    times = elapsed_times(stamps, stops, dtype := working_dtype(y0), jumps, t0)
    if throw is not False:
        raise_if_refused(times.refusal, times.origin)

    with jax.default_matmul_precision("highest"):
        equation, inputs = set_up("solve", f, y0, args, given, times, events)
        conditions = [effect.condition for effect in equation.effects if effect.condition]
        stops, knots = with_knots(
            "solve", stops, equation.rhs, inputs.constants, dtype, conditions, finds_flips=True
        )
        if knots:
            times = elapsed_times(stamps, stops, dtype, jumps, t0)
        has_stops = given.stops is not None
        flips = 0 if fixed_steps else room_for_flips("solve", equation.rhs, max_steps, has_stops)
        # Only the steps that the error asks for count against max_steps.
        steps = max_steps + knots + flips + sum(map(len, jumps.values()))
        driver = driver_for(equation, y0, given, steps, len(stamps), max_events, dense, progress)
        checks_time = "t" in equation.rhs.traits.result and may_be_coarse(times)
        saves = Saves.of(ts, stamps, padded, dtype)
        with jax.disable_jit(False):  # f has been traced, and the solver's own NaNs are no errors.
            solution = _solve(_Static(driver, adjoint, checks_time, flips), saves, inputs, times)
    return raised_unless(solution.ok, solution, throw, explanation, facts_of(solution))


DEFAULTS = {
    field.name: inspect.signature(solve).parameters[field.name].default
    for field in dataclasses.fields(Options)
}


def refuse_options(owner: str, keywords: Iterable[str]) -> None:
    """Refuse keywords that another solver does not take, and say if `solve` does."""
    for name in keywords:
        if name in inspect.signature(solve).parameters:
            raise TypeError(f"{owner}: got {name}, an option of solve that it does not support.")
        raise TypeError(f"{owner}: got an unexpected keyword argument {name!r}.")


def driver_for(
    equation: Equation,
    y0: PyTree,
    given: Options,
    max_steps: int,
    saves: int,
    max_events: int,
    dense: bool,
    progress: bool,
) -> Driver:
    """The driver for these options, and so many saves."""
    chosen, fixed, size = given.method, given.fixed_steps, Layout.of(y0).size
    methods = (
        chosen.methods(equation, size, working_dtype(y0)) if isinstance(chosen, Auto) else (chosen,)
    )
    method = methods[-1]  # All have the same form of dense output.
    cost = costs.of_implicit_step(equation, size) if len(methods) > 1 and method.implicit else 0.0
    events = Events(equation.effects, max_events) if equation.effects else None
    if events or dense:
        saver: Saver = Segments(method.dense_rows, every_step=dense, from_start=True)
    elif fixed:
        saver, max_steps = Landings(fixed), 0
    else:
        saver = Segments(method.dense_rows) if saves > 2 else Saver()
    control = Fixed(max_steps, fixed) if fixed else Adaptive(max_steps)
    return Driver(equation, methods, control, saver, events, progress, cost)


class _Static(NamedTuple):
    """All that a compiled solve depends on, other than arrays."""

    driver: Driver
    adjoint: InterpolatingAdjoint | None
    checks_time: bool  # whether t may be too coarse for f
    flips: int  # how many there is room for


@functools.partial(jax.jit, static_argnums=0)
def _solve(static: _Static, *arrays: PyTree) -> Solution:
    return with_auto_axes(functools.partial(_solution, static), *arrays)


def _solution(static: _Static, saves: Saves, inputs: Inputs, times: Times) -> Solution:
    driver, adjoint, checks_time, flips = static
    problem = inputs.problem("solve", driver.equation, times)
    problem = problem.having_seen(problem.y0)
    if checks_time:
        frozen = jax.lax.stop_gradient(problem)
        coarse = too_coarse(frozen, driver.equation.bind(frozen.constants).rhs)
        refusal = jnp.where(coarse, Reason.COARSE_TIMES.value, problem.refusal)
        problem = problem._replace(refusal=refusal)
    if flips:
        problem = with_flips(driver.equation.rhs, problem, flips)
    if isinstance(driver.saver, Segments) and driver.saver.from_start:
        problem = problem._replace(saves=jnp.pad(problem.saves, (1, 0))[: len(saves.padded)])
    problem = driver.events.with_early_saves(problem) if driver.events else problem
    result = (integrate if adjoint is None else with_adjoint)(driver, problem)
    return solution_of(driver, saves, inputs.y0, problem, result)
