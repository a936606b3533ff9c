"""`solve_dde`."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxcells._jax.meshes import with_auto_axes
from jaxcells._jax.program import Program
from jaxcells._jax.values import concrete_or_none
from jaxcells.core.checks import check_flag
from jaxcells.core.placement import vary, varying_axes
from jaxcells.core.types import DType, PyTree
from jaxcells.ode import options
from jaxcells.ode.autodiff.integrate import integrate
from jaxcells.ode.delay import breaking
from jaxcells.ode.delay.equation import Delayed, DelayEquation
from jaxcells.ode.delay.past import Past
from jaxcells.ode.driver import Driver
from jaxcells.ode.events.flips import room_for_flips, with_flips
from jaxcells.ode.knots import with_knots
from jaxcells.ode.methods.auto import Auto
from jaxcells.ode.methods.base import Method
from jaxcells.ode.options import Options
from jaxcells.ode.path import Path
from jaxcells.ode.problem import Problem, Stops
from jaxcells.ode.results import Saves, solution_of
from jaxcells.ode.setup import Inputs, set_up, working_dtype
from jaxcells.ode.solution import Solution, facts_of
from jaxcells.ode.solve import DEFAULTS, driver_for, refuse_options
from jaxcells.ode.status import Reason, explanation
from jaxcells.ode.throwing import raise_if_refused, raised_unless
from jaxcells.ode.times import Times, elapsed_times, from_start, may_be_coarse, too_coarse

Function = Callable[[Array, PyTree, tuple[PyTree, ...], PyTree], PyTree]


def solve_dde(
    f: Function,
    history: PyTree | Callable[[Array], PyTree],
    ts: ArrayLike | Sequence[float],
    args: PyTree = None,
    *,
    delays: ArrayLike | Sequence[ArrayLike],
    t0: ArrayLike | None = None,
    method: Method | Auto = Auto(),  # noqa: B008 (it is immutable)
    rtol: ArrayLike = 1e-3,
    atol: PyTree = None,
    dt0: ArrayLike | None = None,
    dt_max: ArrayLike | None = None,
    max_steps: int = 4096,
    throw: bool | None = None,
    dense: bool = False,
    **unsupported: object,
) -> Solution:
    """Solve dy/dt = f(t, y, lagged, args), where `lagged[i]` is y(t − delays[i]).

    `jvp`, `grad` and `hessian` work with respect to `history`, `ts`, `args`, `delays` and whatever
    `f` or `history` closes over. No step is longer than the shortest delay.

    Args:
        f: The right-hand side. `lagged` is a tuple of states, one for each delay.
        history: y up to the start: a state, or a function of t. Its value there is the first state.
        ts: The times to save at. They run forwards, and may repeat and end in NaN as padding.
        args: Passed to `f`.
        delays: A list or a vector of positive numbers, which are constant in time.
        t0: The start. Default: `ts[0]`.
        method: As for `solve`, if it is adaptive.
        rtol: As for `solve`.
        atol: As for `solve`.
        dt0: As for `solve`.
        dt_max: As for `solve`.
        max_steps: The most steps to accept. Each of them has a row of memory, used or not.
        throw: As for `solve`.
        dense: Whether to return every step, for `sol.evaluate(t)`.
        **unsupported: The other options of `solve` are refused.

    Returns:
        A `Solution`. A traced delay that is not positive and finite gives `Status.BAD_TIMES`.

    Raises:
        SolveError: If the solve fails, the status is concrete and `throw` is not false.

    Example:
        >>> def feedback(t, y, lagged, a):
        ...     return -a * lagged[0]
        >>> def final(tau):
        ...     return jc.solve_dde(feedback, 1.0, [0, 3.5], 1.0, delays=[tau]).ys[-1]
        >>> print(f"{final(1.0):.4f} {jax.grad(final)(1.0):.4f}")  # 25/384 and −5/16
        0.0651 -0.3125
    """
    named = locals()
    refuse_options("solve_dde", unsupported)
    _check_method(method)
    chosen = {name: named.get(name, default) for name, default in DEFAULTS.items()}
    given = Options(owner="solve_dde", **chosen)
    check_flag("solve_dde", dense=dense)
    options.check_signature("solve_dde", "f", f, names=("t", "y", "lagged", "args"))
    asked, t0 = options.as_times("solve_dde", "ts", ts), options.as_start("solve_dde", t0)
    stamps, padded = from_start(t0, asked)
    on_host = isinstance(stamps, np.ndarray)
    start = jnp.asarray(float(stamps[0])) if on_host else 1.0 * stamps[0]
    y0 = options.as_state("solve_dde", history(start) if callable(history) else history)
    times = elapsed_times(stamps, None, dtype := working_dtype(y0), {}, t0)
    lags = _checked_delays(delays, dtype)
    known = jax.tree.map(concrete_or_none, (times.refusal, times.direction, times.saves, lags))
    if throw is not False and all(value is not None for value in known):
        raise_if_refused(_refusal(max_steps, *known), times.origin)

    with jax.default_matmul_precision("highest"):
        # These come last among the program's constants, where `Past` finds them.
        timing = jnp.asarray(times.origin), _set_apart(lags), jnp.zeros(len(lags), bool)
        rhs = functools.partial(_rhs, f, history if callable(history) else lambda _: y0)
        traced, inputs = set_up("solve_dde", rhs, y0, (args, timing), given, times, lags=len(lags))
        *_, delays_at, in_history_at = traced.rhs.uses
        equation = DelayEquation(
            Delayed(traced.rhs, delays_at), None, history_is_path=isinstance(history, Path)
        )
        knots, count = with_knots(
            "solve_dde", None, equation.rhs, inputs.constants, dtype, finds_flips=True
        )
        flips = room_for_flips("solve_dde", equation.rhs, max_steps, has_stops=False)
        driver = driver_for(equation, y0, given, max_steps, len(stamps), 0, False, False)
        order = max(method.order for method in driver.methods)
        # Only the steps that the error asks for count against max_steps.
        steps = max_steps + count + flips + len(breaking.multiples(len(lags), order))
        driver = dataclasses.replace(
            driver,
            control=dataclasses.replace(driver.control, max_steps=steps),
            saver=Past(driver.method.dense_rows, delays_at=delays_at, in_history_at=in_history_at),
        )
        checks_time = "t" in equation.rhs.traits.result and may_be_coarse(times)
        saves = Saves.of(asked, stamps, padded, dtype)
        static = _Static(driver, order, max_steps, flips, checks_time, dense)
        with jax.disable_jit(False):  # f has been traced, and the solver's own NaNs are no errors.
            solution = _solve(static, saves, inputs, times, knots)
    return raised_unless(solution.ok, solution, throw, explanation, facts_of(solution))


def _check_method(method: Method | Auto) -> None:
    if isinstance(method, Method) and not method.adaptive:
        raise ValueError(
            f"solve_dde: got {method!r}, which has no error estimate; expected an adaptive method "
            "such as Tsit5()."
        )


def _checked_delays(delays: ArrayLike | Sequence[ArrayLike], dtype: DType) -> Array | np.ndarray:
    lags = options.as_times("solve_dde", "delays", delays)
    if not len(lags):
        raise ValueError("solve_dde: expected at least one delay, got none. Use solve.")
    with np.errstate(over="ignore"):
        lags = lags.astype(dtype)
    if (known := concrete_or_none(lags)) is not None and not _are_valid(known):
        raise ValueError(f"solve_dde: expected delays that are positive and finite, got {known}.")
    return lags


def _are_valid(delays: Array | np.ndarray) -> Array | np.bool_:
    return ((delays > 0) & (delays < np.inf)).all()


_set_apart = jax.jit(breaking.set_apart)


def _refusal(steps: int, refusal: Array, direction: Array, saves: Array, delays: Array) -> Array:
    """The `Reason` why the solve need not be tried, or `RUNNING`."""
    xp = jnp if isinstance(delays, jax.Array) else np
    too_short = saves[-1] / float(steps) > delays.min()
    reason = xp.where(too_short, Reason.SHORT_DELAY.value, Reason.RUNNING.value)
    reason = xp.where(_are_valid(delays) & (direction > 0), reason, Reason.BAD_DELAY.value)
    return xp.where(refusal == Reason.RUNNING.value, reason, refusal).astype(np.int32)


def _rhs(
    f: Function, history: Callable[[Array], PyTree], elapsed: Array, states: PyTree, args: PyTree
) -> PyTree:
    """f in the elapsed time, given y and then what each delay finds in the dense output.

    The history is part of it, so that its jumps and knots are found as those of f are.
    """
    args, (origin, delays, in_history) = args

    def state(i: int) -> PyTree:
        return jax.tree.map(lambda leaf: leaf[i], states)

    def lagged(i: int) -> PyTree:
        lag = elapsed - delays[i]
        # A function may have no value after the start. A path has, and its knots are found by a
        # formula only if it is read at a line in t.
        lag = lag if isinstance(history, Path) else jnp.where(in_history[i], lag, 0)
        return jax.tree.map(
            lambda before, after: jnp.where(in_history[i], jnp.asarray(before, after.dtype), after),
            history(origin + lag),
            state(i + 1),
        )

    return f(origin + elapsed, state(0), tuple(map(lagged, range(len(delays)))), args)


class _Static(NamedTuple):
    """All that a compiled solve depends on, other than arrays."""

    driver: Driver
    order: int  # of the methods
    max_steps: int
    flips: int  # how many there is room for
    checks_time: bool  # whether t may be too coarse for f
    dense: bool


@functools.partial(jax.jit, static_argnums=0)
def _solve(static: _Static, *arrays: PyTree) -> Solution:
    return with_auto_axes(functools.partial(_solution, static), *arrays)


def _solution(
    static: _Static, saves: Saves, inputs: Inputs, times: Times, knots: Array | None
) -> Solution:
    driver = static.driver
    problem = inputs.problem("solve_dde", driver.equation, times)
    problem, origin = _with_delays(static, problem.having_seen(problem.y0), knots), problem.origin
    result = integrate(driver, problem)
    solution = solution_of(driver, saves, inputs.y0, problem._replace(origin=origin), result)
    return solution if static.dense else dataclasses.replace(solution, _dense=None)


def _with_delays(static: _Static, problem: Problem, knots: Array | None) -> Problem:
    """The problem in the elapsed time, in which t − τ keeps its digits, and with its stops."""
    driver, past, zero = static.driver, static.driver.past, jnp.zeros_like(problem.origin)
    assert past is not None
    delays, rhs = problem.constants[past.delays_at], driver.equation.rhs
    frozen = jax.lax.stop_gradient(past.reading(problem, zero, past.no_windows(problem)))
    refusal = _refusal(static.max_steps, problem.refusal, problem.direction, frozen.saves, delays)
    if static.checks_time:
        system = driver.equation.bind(frozen.constants)
        coarse = too_coarse(frozen, lambda t, y: system.rhs(t - frozen.origin, y))
        refusal = jnp.where(coarse, Reason.COARSE_TIMES.value, refusal)
    stops = breaking.breaking_points(delays, static.order, problem.saves[-1])
    if knots is not None:
        refusal = jnp.where(jnp.isnan(knots).any(), Reason.BAD_TIMES.value, refusal)
        stops = jnp.concatenate([stops, knots.astype(stops.dtype)])
    stops = stops[jnp.argsort(jax.lax.stop_gradient(stops))]
    shortest = jax.lax.stop_gradient(delays).min()
    dt_max = shortest if problem.dt_max is None else jnp.minimum(problem.dt_max, shortest)
    stops, dt_max, refusal = vary((stops, dt_max, refusal), varying_axes(problem))
    problem = problem._replace(
        origin=zero, refusal=refusal, stops=Stops(stops, stops), dt_max=dt_max
    )
    return _with_flips(rhs, past, problem, static.flips) if static.flips else problem


def _with_flips(rhs: Program, past: Past, problem: Problem, room: int) -> Problem:
    """The problem with stops at the flips of f, and of the history for as long as that is read."""
    assert rhs.time_switches is not None
    if rhs.uses.index(past.in_history_at) not in rhs.time_switches.inputs:
        return with_flips(rhs, problem, room)
    longest = jnp.minimum(problem.constants[past.delays_at].max(), problem.saves[-1])
    early = past.reading(problem, jnp.zeros_like(longest), past.no_windows(problem))
    first = with_flips(rhs, early._replace(saves=longest[None]), room).stops
    stops = with_flips(rhs, problem._replace(stops=first), room).stops
    assert first and stops and first.horizon is not None and stops.horizon is not None
    return problem._replace(stops=stops._replace(horizon=jnp.minimum(first.horizon, stops.horizon)))
