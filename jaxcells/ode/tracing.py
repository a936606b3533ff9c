"""From the user's `f(t, y, args)` on pytrees to an equation on real vectors."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcells._jax.program import Program
from jaxcells.core.placement import is_complex, vary, varying_axes
from jaxcells.core.types import DType, PyTree
from jaxcells.linalg.ravel import Layout
from jaxcells.linalg.structured import ExplicitJacobian
from jaxcells.ode.equation import Effect, Equation
from jaxcells.ode.events import conditions
from jaxcells.ode.events.declared import Event, Jumps
from jaxcells.ode.matrices import real_matrix
from jaxcells.ode.options import check_signature


class StructuredFunction(ABC):
    """A right-hand side that may know its own Jacobian."""

    @abstractmethod
    def __call__(self, t: Array, y: PyTree, args: Any) -> PyTree:
        """dy/dt."""

    @abstractmethod
    def jacobian(self, t: Array, y: PyTree, args: Any) -> Any:
        """∂f/∂y as one of `linalg.structured`, or None to leave it to forward mode."""


def trace_equation(
    owner: str,
    f: Callable[..., PyTree],
    jac: Callable[..., Array] | None,
    args: PyTree,
    layout: Layout,
    dtype: DType,
    axes: frozenset[str],
    implicit: bool,
    events: Sequence[Event | Jumps] = (),
    lags: int = 0,
    name: str = "f",
) -> tuple[Equation, tuple[Array, ...]]:
    """Trace `f`, any given Jacobian and the events; return the equation and its constants.

    With `lags`, `f` gets so many more states after y, along a leading axis. Errors call it `name`.
    """
    arrays, args_from = split_args(args)
    axes |= varying_axes(arrays)
    arrays = vary(arrays, axes)

    def unpacked(
        function: Callable[..., Any], arrays: list[Array], t: Array, y: Array, *rest: Array
    ) -> Any:
        state = layout.unravel(y.reshape(1 + lags, -1) if lags else y)
        return function(t, state, args_from(arrays), *rest)

    def like_y0(name: str, value: PyTree) -> Array:
        return vary(layout.ravel(checked_state(owner, name, value, layout), dtype), axes)

    def rhs(*inputs: Any) -> Array:
        return like_y0(name, unpacked(f, *inputs))

    def traced(event: Event | Jumps) -> Effect:
        def change(arrays: list[Array], which: Array, t: Array, y: Array) -> Array:
            assert event.effect is not None
            more = [which] if isinstance(event, Jumps) or which.ndim else []
            return like_y0("an effect", unpacked(event.effect, arrays, t, y, *more))

        which = vary(jnp.int32(0), axes)
        if isinstance(event, Jumps):
            count = len(event.times)
            changes = Program(change, arrays, (which, t, y), pool) if count else None
            return Effect(changes, jumps=count, saves_before=event.save == "before")

        def condition(arrays: list[Array], t: Array, y: Array) -> Array:
            return vary(_checked_condition(unpacked(event.condition, arrays, t, y)), axes)

        program, changes = Program(condition, arrays, (t, y), pool), None
        shape = program.graph.results[0].aval.shape
        if event.effect is not None:
            check_signature("Event", "effect", event.effect, *["fired"] * len(shape))
            which = vary(jnp.zeros(shape, bool), axes) if shape else which
            changes = Program(change, arrays, (which, t, y), pool)
        watched = conditions.count(program, pool, t, y)
        return Effect(
            changes, program, int(event.direction), int(event.terminal), 0, shape, watched
        )

    def jacobian(*inputs: Any) -> Any:
        if jac is None:
            assert isinstance(f, StructuredFunction)
            given = unpacked(f.jacobian, *inputs)
        else:
            given = ExplicitJacobian(
                real_matrix(owner, "the result of jac", unpacked(jac, *inputs), layout)
            )
        return jax.tree.map(lambda leaf: leaf.astype(dtype), given)

    t, y = jax.ShapeDtypeStruct((), dtype), jax.ShapeDtypeStruct(((1 + lags) * layout.size,), dtype)
    if axes:
        t, y = vary((jnp.zeros(t.shape, dtype), jnp.zeros(y.shape, dtype)), axes)
    pool: list[Array] = []
    given = implicit and (jac is not None or isinstance(f, StructuredFunction))
    equation = Equation(
        Program(rhs, arrays, (t, y), pool),
        Program(jacobian, arrays, (t, y), pool) if given else None,
        users_jacobian=jac is not None,
        effects=tuple(map(traced, events)),
    )
    if varying_axes(pool) - axes:  # A closed-over value varies inside shard_map, so y will too.
        wider = axes | varying_axes(pool)
        return trace_equation(
            owner, f, jac, args, layout, dtype, wider, implicit, events, lags, name
        )
    return equation, tuple(pool)


def split_args(args: PyTree) -> tuple[list[Array], Callable[[list[Array]], PyTree]]:
    """The leaves of `args` that are traced, and a function that puts others in their places."""
    leaves, structure = jax.tree.flatten(args)
    # Python's integers, flags and strings stay as they are, so that `f` can branch on them.
    dynamic = [isinstance(v, jax.Array | np.ndarray | np.inexact | float | complex) for v in leaves]

    def args_from(arrays: list[Array]) -> PyTree:
        values = iter(arrays)
        filled = [next(values) if flag else v for v, flag in zip(leaves, dynamic, strict=True)]
        return jax.tree.unflatten(structure, filled)

    return [leaf for leaf, flag in zip(leaves, dynamic, strict=True) if flag], args_from


def _checked_condition(value: object) -> Array:
    expected = "solve: expected an Event's condition to return"
    if not hasattr(value, "shape") and not isinstance(value, int | float):
        raise TypeError(f"{expected} a scalar or a vector, got {value!r}.")
    array = jnp.asarray(value)
    if array.ndim > 1 or not array.size:
        raise ValueError(f"{expected} a scalar or a vector with entries, got shape {array.shape}.")
    if is_complex(array):
        raise TypeError(f"{expected} real numbers or booleans, got {array.dtype}.")
    return array


def checked_state(owner: str, name: str, state: PyTree, layout: Layout) -> PyTree:
    """What the function of that name returned, which must be like `y0`."""
    got = Layout.of(state)
    if (got.structure, got.shapes) != (layout.structure, layout.shapes):
        raise ValueError(
            f"{owner}: expected {name} to return the structure and shapes of y0, "
            f"{layout.structure.unflatten(layout.shapes)}, "
            f"got {got.structure.unflatten(got.shapes)}. "
            "A list counts as a pytree of its items; jnp.array makes a vector of it."
        )
    if any(mine > theirs for mine, theirs in zip(got.complex, layout.complex, strict=True)):
        raise TypeError(
            f"{owner}: expected {name} to return real values for a real y0, got complex ones. "
            "y0 fixes the dtype, so make y0 complex."
        )
    return state
