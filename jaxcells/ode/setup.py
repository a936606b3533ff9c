"""The set-up that the solvers share: from a user's arguments to a `Problem`."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxcells.core.placement import common_dtype, real_dtype, vary, varying_axes, widened
from jaxcells.core.types import DType, PyTree
from jaxcells.linalg.factor import check_dense_fits
from jaxcells.linalg.ravel import Layout
from jaxcells.ode import options
from jaxcells.ode.detection import detected_pattern
from jaxcells.ode.equation import Equation
from jaxcells.ode.events.declared import Event, Jumps
from jaxcells.ode.mass import Mass
from jaxcells.ode.matrices import checked_mass, checked_sparsity
from jaxcells.ode.methods.auto import Auto
from jaxcells.ode.options import Options
from jaxcells.ode.problem import Problem
from jaxcells.ode.times import Times, padded_with_inf
from jaxcells.ode.tracing import trace_equation


class Inputs(NamedTuple):
    """The arrays that a user gave, other than times: checked, but not yet converted."""

    y0: PyTree
    constants: tuple[Array, ...]
    mass: Array | Mass | None
    rtol: ArrayLike
    atol: PyTree
    dt0: ArrayLike | None
    dt_max: ArrayLike | None

    def problem(self, owner: str, equation: Equation, times: Times) -> Problem:
        """All of it on real vectors. This is for a compiled call, where it costs no dispatch."""
        layout, dtype = Layout.of(self.y0), working_dtype(self.y0)
        rtol, atol, dt0, dt_max = jax.lax.stop_gradient(self[3:])
        problem = Problem(
            y0=layout.ravel(self.y0, dtype),
            constants=(),
            mass=None if self.mass is None else Mass.of(self.mass, dtype, equation.sparsity),
            rtol=jnp.maximum(jnp.asarray(rtol, dtype), options.smallest_rtol(dtype)),
            atol=options.atol_vector(owner, atol, layout, dtype),
            dt0=None if dt0 is None else jnp.abs(jnp.asarray(dt0, dtype)),
            dt_max=None if dt_max is None else jnp.asarray(dt_max, dtype),
            peak=jnp.zeros((), dtype) if atol is None else None,
            **times._asdict(),
        )
        problem = vary(problem, varying_axes((problem, self.constants)))
        return problem._replace(constants=self.constants)


def working_dtype(y0: PyTree) -> DType:
    """That of the arithmetic: real, and at least float32."""
    return widened(real_dtype(common_dtype(y0)))


def checked_stops(owner: str, stops: PyTree) -> Array | np.ndarray | None:
    """The option `stops` as a vector, padded with inf."""
    return None if stops is None else padded_with_inf(options.as_times(owner, "stops", stops))


def set_up(
    owner: str,
    f: Callable[..., PyTree],
    y0: PyTree,
    args: PyTree,
    given: Options,
    times: Times,
    events: Sequence[Event | Jumps] = (),
    *,
    needs_jacobian: bool = False,
    lags: int = 0,
) -> tuple[Equation, Inputs]:
    """Check the options that depend on the state, and trace the functions.

    Unless the caller `needs_jacobian`, only an implicit method that was asked for by name does.
    """
    options.check_function(owner, f)
    layout, dtype = Layout.of(y0), working_dtype(y0)
    options.check_tolerances(
        owner, given.rtol, given.atol, dtype, adaptive=given.fixed_steps is None
    )
    sparsity = checked_sparsity(owner, given.jac_sparsity, layout.size)
    mass = checked_mass(owner, given.mass_matrix, layout, sparsity)
    inputs = Inputs(y0, (), mass, given.rtol, given.atol, given.dt0, given.dt_max)
    axes, implicit = varying_axes((inputs, times)), given.method.implicit
    equation, constants = trace_equation(
        owner, f, given.jac, args, layout, dtype, axes, implicit, events, lags
    )
    insists = implicit and not isinstance(given.method, Auto)
    if insists and not equation.has_jacobian:
        raise TypeError(
            f"{owner}: got a custom_vjp function of t or y in f; expected f to have forward mode, "
            "by which a Rosenbrock method gets its Jacobian. Give the function a custom_jvp "
            "instead, or use method=Tsit5() with reverse mode."
        )
    if not (implicit or needs_jacobian):
        return equation, inputs._replace(constants=constants)
    if isinstance(sparsity, str):
        found = detected_pattern(owner, equation.rhs, constants, layout.size, dtype)
        sparsity = checked_sparsity(owner, found, layout.size)
    assert not isinstance(sparsity, str)
    if (insists or needs_jacobian) and (sparsity is None or not sparsity.is_sparse):
        check_dense_fits(layout.size, dtype, "If it is sparse, say so with jac_sparsity.")
    return dataclasses.replace(equation, sparsity=sparsity), inputs._replace(constants=constants)
