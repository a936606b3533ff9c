"""Checking the arguments of the solvers. The `owner` is the one that an error names."""

import dataclasses
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxcells._jax.values import concrete_or_none, is_inexact
from jaxcells.core.checks import check_callable, check_count, check_flag, check_shape, checked_array
from jaxcells.core.layer import Component
from jaxcells.core.types import DType, PyTree
from jaxcells.linalg.ravel import Layout
from jaxcells.ode.adjoint import InterpolatingAdjoint
from jaxcells.ode.methods.auto import Auto
from jaxcells.ode.methods.base import Method
from jaxcells.ode.methods.rodas5p import Rodas5P
from jaxcells.ode.methods.trapezoid import Trapezoid
from jaxcells.ode.problem import DEFAULT_ATOL

_EXCLUSIVE = (
    ("jac", "jac_sparsity"),
    ("dt0", "fixed_steps"),
    ("dt_max", "fixed_steps"),
    ("adjoint", "fixed_steps"),
    ("adjoint", "mass_matrix"),
)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Options:
    """The options of `solve` that layers and `steady_state` take too, checked as far as they can
    be without the state.
    """

    method: Method | Auto
    rtol: ArrayLike
    atol: PyTree
    dt0: ArrayLike | None
    dt_max: ArrayLike | None
    fixed_steps: int | None
    max_steps: int
    stops: PyTree
    mass_matrix: PyTree
    jac: Callable[..., Array] | None
    jac_sparsity: PyTree
    adjoint: InterpolatingAdjoint | None
    throw: bool | None
    owner: dataclasses.InitVar[str]

    def __post_init__(self, owner: str) -> None:
        method, adjoint, pattern = self.method, self.adjoint, self.jac_sparsity
        if isinstance(method, Trapezoid):
            raise TypeError(
                f"{owner}: got Trapezoid(), which is for solve_sde; use Rosenbrock23()."
            )
        if not isinstance(method, Method | Auto):
            raise TypeError(
                f"{owner}: expected a method such as Rodas5P(), with (), got {method!r}."
            )
        check_count(owner, max_steps=self.max_steps)
        if self.throw is not None:
            check_flag(owner, throw=self.throw)
        if self.dt_max is not None:
            check_shape(owner, "dt_max", self.dt_max, ())
            if (size := concrete_or_none(self.dt_max)) is not None and not size > 0:
                raise ValueError(f"{owner}: expected dt_max to be above 0, got {size}.")
        if self.fixed_steps is not None:
            check_count(owner, fixed_steps=self.fixed_steps)
        if self.jac is not None:
            check_callable(owner, jac=self.jac)
        if isinstance(pattern, str) and pattern != "auto":
            raise ValueError(f"{owner}: expected jac_sparsity a matrix or 'auto', got {pattern!r}.")
        if self.dt0 is not None:
            check_shape(owner, "dt0", self.dt0, ())
            size = concrete_or_none(self.dt0)
            if size is not None and not (np.isfinite(size) and size != 0):
                raise ValueError(f"{owner}: expected dt0 to be finite and not 0, got {size}.")
        if adjoint is not None and not isinstance(adjoint, InterpolatingAdjoint):
            raise TypeError(
                f"{owner}: expected adjoint None or InterpolatingAdjoint(), got {adjoint!r}."
            )
        if self.mass_matrix is not None and not method.implicit:
            raise ValueError(
                f"{owner}: {method!r} is explicit and cannot take a mass_matrix. "
                "Use Rosenbrock23(), Rodas4() or Rodas5P()."
            )
        if self.fixed_steps is None and not method.adaptive:
            raise ValueError(
                f"{owner}: got {method!r}, which has no error estimate, without fixed_steps; "
                "expected fixed_steps=n, or an adaptive method such as Tsit5()."
            )
        if isinstance(method, Auto) and (self.mass_matrix is not None or self.fixed_steps):
            object.__setattr__(self, "method", Rodas5P())
        for pair in _EXCLUSIVE:
            if all(getattr(self, name) is not None for name in pair):
                raise ValueError(
                    f"{owner}: got both {' and '.join(pair)}; expected at most one of them."
                )


def check_function(owner: str, f: Any) -> None:
    """Require something that can be called as `f(t, y, args)`."""
    if isinstance(f, Component):
        raise TypeError(
            f"{owner}: expected a function f(t, y, args), got {f!r}. ode_function(field) makes "
            "one of a field, and ode_function(layer) of a stateless layer, for dy/dt = layer(y). "
            "Relaxation(cell) makes a field of a cell."
        )
    check_signature(owner, "f", f)


def check_signature(
    owner: str, name: str, function: Any, *more: str, names: tuple[str, ...] = ("t", "y", "args")
) -> None:
    """Require something that can be called with `names` and then `more`."""
    check_callable(owner, **{name: function})
    try:
        signature = inspect.signature(function, follow_wrapped=False)
    except (TypeError, ValueError):  # Some built-in functions have no signature.
        return
    try:
        signature.bind(*(names := (*names, *more)))
    except TypeError:
        raise TypeError(
            f"{owner}: expected a function {name}({', '.join(names)}), got {name}{signature}."
        ) from None


def check_extensions(events: Any, max_events: Any, dense: Any, progress: Any, adjoint: Any) -> None:
    """Check the options that `solve` alone takes."""
    check_count("solve", max_events=max_events)
    check_flag("solve", dense=dense, progress=progress)
    if adjoint is not None and (events is not None or dense):
        name = "dense" if dense else "events"
        raise ValueError(f"solve: got both adjoint and {name}; expected at most one of them.")


def as_state(owner: str, y0: PyTree) -> PyTree:
    """`y0` with floating or complex arrays as leaves."""
    state = jax.tree.map(jnp.asarray, y0)
    if not sum(leaf.size for leaf in jax.tree.leaves(state)):
        raise ValueError(f"{owner}: expected y0 to hold at least one number, got {y0!r}.")
    return jax.tree.map(lambda leaf: leaf if is_inexact(leaf) else leaf.astype(float), state)


def as_times(owner: str, name: str, times: Any) -> Any:
    """A vector of times. Values on the host stay there, so that they keep all their digits."""
    on_device = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(times))
    times = jnp.asarray(times) if on_device else np.asarray(times)
    if not (jnp.issubdtype(times.dtype, jnp.floating) or jnp.issubdtype(times.dtype, jnp.integer)):
        raise TypeError(f"{owner}: expected {name} to be real numbers, got dtype {times.dtype}.")
    if times.ndim != 1 or (name == "ts" and not times.size):
        raise ValueError(
            f"{owner}: expected {name} to be a vector of times, got shape {times.shape}."
        )
    return times


def as_start(owner: str, t0: ArrayLike | None) -> ArrayLike | None:
    """`t0`, checked. A Python number stays one, and so takes the dtype of `ts`."""
    return t0 if isinstance(t0, int | float) else checked_array(owner, "t0", t0, "iuf", ())


def smallest_rtol(dtype: DType) -> float:
    """Below this, rounding would pass for error."""
    return 8 * float(jnp.finfo(dtype).eps)


def check_tolerances(owner: str, rtol: Any, atol: PyTree, dtype: DType, adaptive: bool) -> None:
    """Refuse negative tolerances, and warn of one that the dtype cannot reach."""
    check_shape(owner, "rtol", rtol, ())
    for name, tolerance in (("rtol", rtol), ("atol", atol)):
        for value in map(concrete_or_none, jax.tree.leaves(tolerance)):
            if value is not None and (np.iscomplexobj(value) or not (value >= 0).all()):
                raise ValueError(f"{owner}: expected {name} to be 0 or more, got {value}.")
    if adaptive and (asked := concrete_or_none(rtol)) is not None and asked < smallest_rtol(dtype):
        warnings.warn(
            f"{owner}: rtol={float(asked):g} is beyond {jnp.dtype(dtype)}, so "
            f"{smallest_rtol(dtype):.2g} is used. The tightest tolerances need x64 "
            "(jax.config.update('jax_enable_x64', True)) and a float64 y0.",
            stacklevel=4,
        )


def atol_vector(owner: str, atol: PyTree, layout: Layout, dtype: DType) -> Array:
    """`atol`, a scalar or a pytree like `y0`, in the order of the state's vector."""
    structure: Any
    atol = DEFAULT_ATOL if atol is None else atol
    leaves, structure = jax.tree.flatten(atol)
    if (
        len(layout.shapes) == 1
        and layout.structure.num_nodes == 1
        and isinstance(atol, list | tuple)
    ):
        leaves = [jnp.asarray(atol)]
    elif structure.num_nodes == 1 and leaves and not jnp.ndim(atol):
        leaves *= len(layout.shapes)
    elif structure != layout.structure:
        raise ValueError(
            f"{owner}: expected atol to be a scalar or to have the structure of y0, "
            f"{layout.structure}, got {structure}."
        )
    parts = []
    for leaf, shape in zip(leaves, layout.shapes, strict=True):
        check_shape(owner, "atol", leaf, (), shape)
        parts.append(jnp.broadcast_to(jnp.asarray(leaf, dtype), shape).ravel())
    parts += [part for part, flag in zip(parts, layout.complex, strict=True) if flag]
    return jnp.maximum(jnp.concatenate(parts), jnp.finfo(dtype).tiny)
