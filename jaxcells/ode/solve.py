"""`solve`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcells._jax.meshes import with_auto_axes
from jaxcells._jax.values import concrete_or_none
from jaxcells.core.placement import common_dtype, real_dtype, vary, varying_axes, widened
from jaxcells.core.types import DType, PyTree
from jaxcells.linalg.ravel import Layout
from jaxcells.ode import options
from jaxcells.ode.adjoint import InterpolatingAdjoint
from jaxcells.ode.autodiff.adjoint import with_adjoint
from jaxcells.ode.autodiff.integrate import integrate
from jaxcells.ode.events import Event, Jumps, as_events
from jaxcells.ode.extended import in_two_terms
from jaxcells.ode.knots import with_knots
from jaxcells.ode.mass import Mass
from jaxcells.ode.matrices import checked_mass, checked_sparsity
from jaxcells.ode.methods.base import Method
from jaxcells.ode.methods.rodas5p import Rodas5P
from jaxcells.ode.problem import Problem
from jaxcells.ode.results import extended_solution, plain_solution
from jaxcells.ode.status import Reason, Report, failure
from jaxcells.ode.stepping.adaptive import Adaptive
from jaxcells.ode.stepping.fixed import Fixed
from jaxcells.ode.stepping.hybrid import Hybrid
from jaxcells.ode.stepping.stepper import Stepper
from jaxcells.ode.times import Times, elapsed_times, may_be_coarse, too_coarse, with_equal_steps
from jaxcells.ode.tracing import trace_equation, with_sparsity


def solve(
    f: Callable[[Any, PyTree, Any], PyTree],
    y0: PyTree,
    ts: Any,
    args: PyTree = None,
    *,
    method: Method = Rodas5P(),  # noqa: B008 (it is immutable)
    rtol: Any = 1e-3,
    atol: PyTree = 1e-6,
    dt0: Any = None,
    fixed_steps: int | None = None,
    max_steps: int = 4096,
    stops: Any = None,
    mass_matrix: Any = None,
    jac: Callable[[Any, PyTree, Any], Any] | None = None,
    jac_sparsity: Any = None,
    adjoint: InterpolatingAdjoint | None = None,
    throw: bool = True,
    events: Event | Jumps | Sequence[Event | Jumps] | None = None,
    max_events: int = 64,
    dense: bool = False,
) -> Any:
    """Solve M dy/dt = f(t, y, args) from y(ts[0]) = y0.

    `jvp`, `grad`, `hessian` and the rest all work, with respect to `y0`, `ts`, `args` and whatever
    `f` closes over. Matrices over the state are in `ravel_pytree` order, with a complex state as
    its real parts, then its imaginary parts.

    Args:
        f: The right-hand side. It returns a pytree like `y0`.
        y0: A pytree of real or complex arrays. It fixes the dtype of the result; the arithmetic
            uses at least float32.
        ts: The times to save at, starting with that of `y0`. They may run backwards and repeat.
        args: Passed to `f`.
        method: `Rodas5P()`, `Rodas4()`, `Rosenbrock23()` or, without stiffness, `Tsit5()`.
        rtol: The relative tolerance of each step.
        atol: The absolute tolerance: a scalar, or a pytree like `y0`.
        dt0: The size of the first step to try. Default: estimated.
        fixed_steps: Take this many equal steps between neighbouring `ts` and `stops`, with no
            control of the error. The tolerances and `max_steps` then do not apply.
        max_steps: The most steps to accept.
        stops: Times where `f` jumps. Steps end there, and see `f` from their own side only.
            `inf` pads.
        mass_matrix: A constant M, possibly singular (index 1): a matrix, a SciPy sparse matrix, or
            a vector for its diagonal. Default: the identity.
        jac: `jac(t, y, args)` gives ∂f/∂y as a matrix. It should be exact. Default: forward mode.
        jac_sparsity: A concrete boolean matrix or a SciPy sparse one, non-zero wherever ∂f/∂y may
            be; or "auto" to find it (extra `sparse`). The Jacobian is then computed, stored and
            factored as a sparse matrix.
        adjoint: `InterpolatingAdjoint()` for the continuous adjoint, in reverse mode only.
        throw: Whether to raise on a failure. That is only possible outside `jit` and `vmap`.
        events: An `Event`, a `Jumps`, or a list of these.
        max_events: The most times that each `Event` may fire.
        dense: Whether to keep every step, for `sol.evaluate(t)`.

    Returns:
        A `Solution`, or with `events` or `dense` an `ExtendedSolution`. Both have `ts`, `ys`, `ok`,
        `status` and `stats`. Outputs that were not reached are NaN, and all derivatives of a failed
        solve are zero, so under `jit` or `vmap` check `ok`.

    Raises:
        SolveError: If the solve fails, `throw` is true and the status is concrete.

    Example:
        >>> def decay(t, y, k):
        ...     return -k * y
        >>> print(jc.solve(decay, 1.0, [0, 1, 2], 1.0).ys)  # exp(−k t)
        [1.    0.368 0.135]
        >>> print(jax.jacfwd(lambda k: jc.solve(decay, 1.0, [0, 1, 2], k).ys[1:])(1.0))
        [-0.368 -0.271]
    """
    options.check_function(f)
    options.check_options(
        method, dt0, fixed_steps, max_steps, mass_matrix, jac, jac_sparsity, adjoint, throw
    )
    y0, ts = options.as_state(y0), options.as_times("ts", ts)
    layout, dtype = Layout.of(y0), widened(real_dtype(common_dtype(y0)))
    options.check_tolerances(rtol, atol, dtype, adaptive=fixed_steps is None)
    options.check_extensions(events, max_events, dense, adjoint)
    extended, events = dense or events is not None, as_events(events)
    jumps = {k: event.times for k, event in enumerate(events) if isinstance(event, Jumps)}
    stops = None if stops is None else options.as_times("stops", stops)
    times = elapsed_times(ts, stops, dtype, jumps)
    if throw and concrete_or_none(times.good_times) == np.False_:
        report = Report(*jnp.array([Reason.BAD_TIMES.value, 0, 0, 0, 0, 0]))
        raise failure(report, concrete_or_none(times.origin), method, dtype)
    sparsity = checked_sparsity("solve", jac_sparsity, layout.size, dtype, method.implicit)
    mass = checked_mass(mass_matrix, layout, sparsity)

    arrays = y0, times, mass, rtol, atol, dt0
    with jax.default_matmul_precision("highest"):
        equation, constants = trace_equation(
            f, jac, args, layout, dtype, varying_axes(arrays), method.implicit, events
        )
        if method.implicit:
            equation = with_sparsity(equation, constants, sparsity, layout.size, dtype)
        stops, knots = with_knots(stops, equation.rhs, constants, dtype)
        if knots:
            times, max_steps = elapsed_times(ts, stops, dtype, jumps), max_steps + knots
            arrays = y0, times, *arrays[2:]
        stepper: Stepper = Adaptive(equation, method, max_steps)
        if extended:
            # Only the steps that the error asks for count against max_steps.
            landings = sum(map(len, jumps.values()))
            if fixed_steps is not None:
                landings += fixed_steps * (
                    landings + len(ts) + (0 if stops is None else len(stops))
                )
            stepper = Hybrid(equation, method, max_steps + landings, dense, max_events, fixed_steps)
        elif fixed_steps is not None:
            stepper = Fixed(equation, method, fixed_steps)
        checks_time = "t" in equation.rhs.traits.result and may_be_coarse(times)
        plan = _Plan(stepper, adjoint, dtype, checks_time)
        rest = in_two_terms(ts[0], dtype)[1] if isinstance(ts, np.ndarray) else np.zeros((), dtype)
        with jax.disable_jit(False):  # f has been traced, and the solver's own NaNs are no errors.
            solution, report, t = _solve(
                plan, jnp.asarray(ts, dtype), rest if dense else None, constants, *arrays
            )

    if throw and concrete_or_none(report.reason) not in (None, Reason.DONE, Reason.EVENT):
        raise failure(jax.tree.map(concrete_or_none, report), concrete_or_none(t), method, dtype)
    return solution


class _Plan(NamedTuple):
    """All that a compiled solve depends on, other than arrays."""

    stepper: Stepper
    adjoint: InterpolatingAdjoint | None
    dtype: DType
    checks_time: bool  # whether t may be too coarse for f


@functools.partial(jax.jit, static_argnums=0)
def _solve(plan: _Plan, *arrays: PyTree) -> tuple[Any, Report, Array]:
    return with_auto_axes(functools.partial(_solution, plan), *arrays)


def _solution(
    plan: _Plan,
    ts: Array,
    rest_of_origin: Array | None,
    constants: tuple[Array, ...],
    y0: PyTree,
    times: Times,
    mass: Array | Mass | None,
    rtol: Array,
    atol: PyTree,
    dt0: Array | None,
) -> tuple[Any, Report, Array]:
    layout, (stepper, adjoint, dtype, _) = Layout.of(y0), plan
    rtol, atol, dt0 = jax.lax.stop_gradient((rtol, atol, dt0))
    problem = Problem(
        y0=layout.ravel(y0, dtype),
        constants=(),
        mass=None if mass is None else Mass.of(mass, dtype, stepper.equation.sparsity),
        rtol=jnp.maximum(jnp.asarray(rtol, dtype), options.smallest_rtol(dtype)),
        atol=options.atol_vector(atol, layout, dtype),
        dt0=None if dt0 is None else jnp.asarray(dt0, dtype),
        **times._asdict(),
    )
    problem = vary(problem, varying_axes((problem, constants)))._replace(constants=constants)
    if plan.checks_time:
        frozen = jax.lax.stop_gradient(problem)
        coarse = too_coarse(frozen, stepper.equation.bind(frozen.constants).rhs)
        problem = problem._replace(good_times=problem.good_times & ~coarse)
    if isinstance(stepper, Hybrid):
        problem = problem._replace(saves=jnp.pad(problem.saves, (1, 0))[: len(ts)])
        if stepper.fixed_steps:
            problem = with_equal_steps(problem, stepper.fixed_steps)
    result = (integrate if adjoint is None else with_adjoint)(stepper, problem)
    report = result.report
    if plan.checks_time:
        report = report._replace(reason=jnp.where(coarse, Reason.COARSE_TIMES.value, report.reason))
        result = result._replace(report=report)
    solution = (
        extended_solution(ts, y0, problem, result, stepper, rest_of_origin)
        if isinstance(stepper, Hybrid)
        else plain_solution(ts, y0, problem, result)
    )
    return solution, report, problem.time(report.elapsed)
