"""`steady_state`: its options, its result and its failures."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcells._jax.meshes import with_auto_axes
from jaxcells._jax.values import concrete_or_none
from jaxcells.core.types import PyTree
from jaxcells.linalg.ravel import Layout
from jaxcells.ode import options
from jaxcells.ode.methods.base import Method
from jaxcells.ode.options import Options
from jaxcells.ode.settling import Plan, Progress, settle
from jaxcells.ode.setup import Inputs, set_up, working_dtype
from jaxcells.ode.solve import DEFAULTS
from jaxcells.ode.status import SolveError, Status
from jaxcells.ode.times import Times, elapsed_times

_REFUSED = {
    "ts": "the flow starts at t = 0, and is followed until it settles",
    "fixed_steps": "only error control can tell that a flow has settled",
    "adjoint": "the derivatives are those of the steps",
    "events": "solve past the last event, and start from there",
    "max_events": "there are no events",
    "dense": "only the last state is kept",
}


class SteadyState(NamedTuple):
    """The result of `steady_state`.

    Attributes:
        y: The state in which the flow settles, with the structure of `y0`. NaN on a failure.
        status: A value of `Status`, as an integer array.
    """

    y: PyTree
    status: Array

    @property
    def ok(self) -> Array:
        """Whether the flow settled."""
        return self.status == Status.SUCCESS.value


def steady_state(
    f: Callable[[Any, PyTree, Any], PyTree], y0: PyTree, args: PyTree = None, **solve_options: Any
) -> SteadyState:
    """The state in which the flow of M dy/dt = f(t, y, args) from y(0) = y0 settles.

    The flow itself is followed, so the result keeps every conserved quantity of `y0` and lies in
    its basin. `jvp`, `grad` and `hessian` work with respect to `y0`, `args` and whatever `f` closes
    over.

    Args:
        f: The right-hand side. It returns a pytree like `y0`.
        y0: A pytree of real or complex arrays. It fixes the dtype of the result.
        args: Passed to `f`.
        **solve_options: `method`, `rtol`, `atol`, `dt0`, `max_steps`, `stops`, `mass_matrix`,
            `jac`, `jac_sparsity` and `throw`, as for `solve`. `max_steps` applies to each doubling
            of the time.

    Returns:
        A result with `y`, `ok` and `status`. A flow that oscillates or drifts for ever has the
        status `MAX_STEPS`. On any failure `y` is NaN and its derivatives are zero, so under `jit`
        or `vmap` check `ok`.

    Raises:
        SolveError: If the flow does not settle, `throw` is true and the status is concrete.

    Example:
        >>> def exchange(t, y, k):
        ...     flux = k * y[0] - y[1]
        ...     return jnp.stack([-flux, flux])
        >>> result = jc.steady_state(exchange, jnp.array([8.0, 0.0]), 3.0, method=jc.Tsit5())
        >>> print(result.ok, result.y)  # The total stays 8.
        True [2. 6.]
    """
    given, y0 = _options(solve_options), options.as_state(y0)
    stops = options.as_times("stops", () if given.stops is None else given.stops)
    dtype = working_dtype(y0)
    times = elapsed_times(np.arange(2.0), stops, dtype, {})
    with jax.default_matmul_precision("highest"):
        equation, inputs = set_up("steady_state", f, y0, args, given, times, needs_jacobian=True)
        with jax.disable_jit(False):
            plan = Plan(equation, given.method, given.max_steps, dtype)
            result, report = _steady(plan, inputs, times)
    if given.throw is not False and concrete_or_none(result.status):
        raise _failure(*map(concrete_or_none, (result.status, *report)), method=given.method)
    return result


def _options(given: dict[str, Any]) -> Options:
    """With the defaults of `solve`."""
    for name in given:
        if name in _REFUSED:
            raise TypeError(f"steady_state: got {name}, which does not apply: {_REFUSED[name]}.")
        if name not in DEFAULTS:
            expected = ", ".join(name for name in DEFAULTS if name not in _REFUSED)
            raise TypeError(f"steady_state: got {name}; expected one of {expected}.")
    return Options(**DEFAULTS | given)


@functools.partial(jax.jit, static_argnums=0)
def _steady(plan: Plan, *arrays: PyTree) -> tuple[SteadyState, Progress]:
    return with_auto_axes(functools.partial(_result, plan), *arrays)


def _result(plan: Plan, inputs: Inputs, times: Times) -> tuple[SteadyState, Progress]:
    y, status, report = settle(plan, inputs.problem(plan.equation, times))
    y = Layout.of(inputs.y0).unravel(jnp.where(status == Status.SUCCESS.value, y, jnp.nan))
    y = jax.tree.map(lambda leaf, like: leaf.astype(like.dtype), y, inputs.y0)
    return SteadyState(y, status), report._replace(t=lax.stop_gradient(report.t))


def _failure(status: Any, t: Any, drifts: Any, settled: Any, *, method: Method) -> SolveError:
    """The error for a concrete, failed search."""
    status = Status(int(status))
    if settled:
        advice = (
            "the flow settles, but the solve for its derivatives did not get there. Raise "
            "max_steps, or lower atol and rtol if the flow passes close to an unstable state."
        )
    elif drifts:
        advice = (
            "the flow does not settle: it drifts or grows for ever, or too slowly to tell from "
            "rounding. Check f and args; for a very slow process, use float64."
        )
    elif status is Status.MAX_STEPS:
        advice = (
            "the flow does not settle in max_steps further steps: it oscillates or grows. Look at "
            "it with solve, and raise max_steps if it is only weakly damped."
        )
        advice += "" if method.implicit else " If it is stiff, use method=Rodas5P()."
    elif status is Status.BAD_TIMES:
        advice = "check stops, and whether f depends on t too finely for the dtype of y0."
    elif status is Status.NOT_FINITE:
        advice = (
            "the flow blows up, or y0, f or its derivative is NaN or infinite. Check y0, args and "
            "the domain of f, and jac_sparsity if given."
        )
    else:
        advice = (
            "the flow blows up, f jumps at a time that is not in stops, or y0 does not satisfy the "
            "algebraic equations of mass_matrix. Look at it with solve."
        )
    return SolveError(f"steady_state failed with {status.name} after t = {float(t):.3g}: {advice}")
