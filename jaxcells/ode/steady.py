"""`steady_state`: its options, its result and its failures."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax import Array, lax

from jaxcells._jax.failed import failed_unless
from jaxcells._jax.meshes import with_auto_axes
from jaxcells.core.types import PyTree
from jaxcells.linalg.ravel import Layout
from jaxcells.ode import options
from jaxcells.ode.methods.auto import Auto
from jaxcells.ode.methods.base import Method
from jaxcells.ode.methods.rodas5p import Rodas5P
from jaxcells.ode.methods.tsit5 import Tsit5
from jaxcells.ode.options import Options
from jaxcells.ode.settling.derivative import Outcome, settle
from jaxcells.ode.settling.flow import Flow
from jaxcells.ode.setup import Inputs, checked_stops, set_up, working_dtype
from jaxcells.ode.solve import DEFAULTS
from jaxcells.ode.status import Status
from jaxcells.ode.throwing import raised_unless
from jaxcells.ode.times import Times, elapsed_times

_REFUSED = {
    "ts": "the flow starts at t = 0, and is followed until it settles",
    "t0": "the flow starts at t = 0",
    "progress": "the time that it takes is not known",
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
    f: Callable[[Array, PyTree, PyTree], PyTree],
    y0: PyTree,
    args: PyTree = None,
    **solve_options: PyTree,
) -> SteadyState:
    """The state in which the flow of M dy/dt = f(t, y, args) from y(0) = y0 settles.

    The flow itself is followed, so the result keeps every conserved quantity of `y0` and lies in
    its basin. `jvp`, `grad` and `hessian` work with respect to `y0`, `args` and whatever `f` closes
    over.

    Args:
        f: The right-hand side. It returns a pytree like `y0`.
        y0: A pytree of real or complex arrays. It fixes the dtype of the result.
        args: Passed to `f`.
        **solve_options: `method`, `rtol`, `atol`, `dt0`, `dt_max`, `max_steps`, `stops`,
            `mass_matrix`, `jac`, `jac_sparsity` and `throw`, as for `solve`. `max_steps` applies to
            each doubling of the time. Here `Auto()` is `Rodas5P()`, unless f has no forward mode.

    Returns:
        A result with `y`, `ok` and `status`. A flow that oscillates or drifts for ever has the
        status `MAX_STEPS`. On any failure `y` and its derivatives are NaN, so under `jit` or `vmap`
        check `ok`. An equilibrium that is not stable has a value, and NaN derivatives.

    Raises:
        SolveError: If the flow does not settle, the status is concrete and `throw` is not false.

    Example:
        >>> def exchange(t, y, k):
        ...     flux = k * y[0] - y[1]
        ...     return jnp.stack([-flux, flux])
        >>> result = jc.steady_state(exchange, jnp.array([8.0, 0.0]), 3.0)
        >>> print(result.ok, result.y)  # The total stays 8.
        True [2. 6.]
    """
    given, y0 = _options(solve_options), options.as_state("steady_state", y0)
    stops = checked_stops("steady_state", given.stops)
    if stops is not None and not len(stops):  # That vouches for f, so it must not pass for None.
        stops = np.array([np.inf])
    dtype = working_dtype(y0)
    times = elapsed_times(np.arange(2.0), stops, dtype, {})
    with jax.default_matmul_precision("highest"):
        equation, inputs = set_up("steady_state", f, y0, args, given, times, needs_jacobian=True)
        method = given.method
        # Every span factors the Jacobian anyway, and explicit steps would hover about the rest.
        if isinstance(method, Auto):
            method = Rodas5P() if equation.has_jacobian else Tsit5()
        with jax.disable_jit(False):
            flow = Flow(equation, method, given.max_steps, dtype)
            result, outcome = _steady(flow, inputs, times)
    facts = outcome, np.bool_(method.implicit)
    return raised_unless(result.ok, result, given.throw, _explanation, facts)


def _options(given: dict[str, PyTree]) -> Options:
    """With the defaults of `solve`."""
    for name in given:
        if name in _REFUSED:
            raise TypeError(f"steady_state: got {name}, which does not apply: {_REFUSED[name]}.")
        if name not in DEFAULTS:
            expected = ", ".join(name for name in DEFAULTS if name not in _REFUSED)
            raise TypeError(f"steady_state: got {name}; expected one of {expected}.")
    if isinstance(method := given.get("method"), Method) and not method.adaptive:
        raise ValueError(
            f"steady_state: got {method!r}, which needs fixed_steps; expected an adaptive method "
            f"such as Tsit5(), since {_REFUSED['fixed_steps']}."
        )
    return Options(owner="steady_state", **DEFAULTS | given)


@functools.partial(jax.jit, static_argnums=0)
def _steady(flow: Flow, inputs: Inputs, times: Times) -> tuple[SteadyState, Outcome]:
    return with_auto_axes(functools.partial(_result, flow), inputs, times)


def _result(flow: Flow, inputs: Inputs, times: Times) -> tuple[SteadyState, Outcome]:
    problem = inputs.problem("steady_state", flow.equation, times)
    y, outcome = settle(flow, problem)
    y = failed_unless(outcome.status == Status.SUCCESS.value, y, shared=problem)
    y = Layout.of(inputs.y0).unravel(y)
    y = jax.tree.map(lambda leaf, like: leaf.astype(like.dtype), y, inputs.y0)
    return SteadyState(y, outcome.status), lax.stop_gradient(outcome)


def _explanation(outcome: Outcome, implicit: Array) -> str:
    """Why one search failed, and what to try. All of it is concrete."""
    status = Status(int(outcome.status))
    if outcome.settled:
        advice = (
            "the flow settles, but the solve for its derivatives did not get there. Raise "
            "max_steps, or lower atol and rtol if the flow passes close to an unstable state."
        )
    elif outcome.drifts:
        advice = (
            "the flow does not settle: it drifts or grows for ever, or too slowly to tell from "
            "rounding. Check f and args; for a very slow process, use float64."
        )
    elif status is Status.MAX_STEPS:
        advice = (
            "the flow does not settle in max_steps further steps: it oscillates or grows. Look at "
            "it with solve, and raise max_steps if it is only weakly damped."
        )
        advice += "" if implicit else " If it is stiff, use method=Rodas5P()."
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
    return f"steady_state failed with {status.name} after t = {float(outcome.t):.3g}: {advice}"
