"""From the user's `f(t, y, args)` on pytrees to an equation on real vectors."""

import dataclasses
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcells._jax import slopes
from jaxcells._jax.program import Program
from jaxcells.core.checks import check_shape
from jaxcells.core.placement import is_complex, vary, varying_axes
from jaxcells.core.types import DType, PyTree
from jaxcells.linalg.colouring import Sparsity
from jaxcells.linalg.jacobian import matrix_of
from jaxcells.linalg.ravel import Layout
from jaxcells.linalg.structured import DenseJacobian
from jaxcells.ode.stepping.shift import ONSET, ONSET_IF_DRIVEN
from jaxcells.ode.system import System, and_dfdt


class StructuredFunction(ABC):
    """A right-hand side that may know its own Jacobian."""

    @abstractmethod
    def __call__(self, t: Array, y: PyTree, args: Any) -> PyTree:
        """dy/dt."""

    @abstractmethod
    def jacobian(self, t: Array, y: PyTree, args: Any) -> Any:
        """∂f/∂y as one of `linalg.structured`, or None to leave it to forward mode."""


@dataclasses.dataclass(frozen=True)
class Equation:
    """The hashable part of a problem. Its arrays, the constants, travel apart."""

    rhs: Program
    jacobian: Program | None
    sparsity: Sparsity | None
    users_jacobian: bool = False
    forward_mode: bool = False  # whether forward mode must pass through a `custom_vjp`

    def bind(self, constants: Sequence[Array]) -> System:
        """The system for these values of the constants."""
        singular = bool(self.rhs.primitives & slopes.SINGULAR)
        forward = slopes.FORWARD if self.forward_mode else {}
        rhs, tame = (
            functools.partial(self.rhs, constants, rules=(rules if singular else {}) | forward)
            for rules in (slopes.EXACT, slopes.FINITE)
        )

        def jacobian(t: Array, y: Array) -> Any:
            given = self.jacobian and self.jacobian(constants, t, y, slopes.FINITE | forward)
            found = given or DenseJacobian(
                matrix_of(lambda y: tame(t, y), y, sparsity=self.sparsity)
            )
            # An infinite slope would make every stage 0: a step that stands still with no error.
            return jax.tree.map(lambda part: jnp.where(jnp.isinf(part), 0, part), found)

        return System(rhs, jacobian, functools.partial(and_dfdt, tame))

    @property
    def jacobian_in_doubt(self) -> bool:
        """Whether the Jacobian may be far from how f really changes over a step."""
        traits = self.rhs.traits
        return self.users_jacobian or "y" in traits.own_rule | traits.singularity

    @property
    def may_shift(self) -> bool:
        """Whether derivatives are the same wherever steps end; see `stepping.shift`.

        They are not if f jumps at a time, nor if a surrogate gradient stands for a jump. And
        steps cannot move if f has no derivative in time.
        """
        traits = self.rhs.traits
        return "t" not in traits.jump | traits.one_way and not (traits.jump and traits.own_rule)

    @property
    def shift_onset(self) -> float:
        """How many times shorter than the longest a step must be for its end to move."""
        return ONSET_IF_DRIVEN if "t" in self.rhs.traits.result else ONSET

    def for_probe(self, perturbed: Sequence[int]) -> "Equation":
        """The equation to use while the constants at `perturbed` go in an arbitrary direction.

        A given Jacobian with constants of its own would then stop being the Jacobian of `rhs`.
        """
        own = self.jacobian and set(perturbed) & set(self.jacobian.uses) - set(self.rhs.uses)
        return dataclasses.replace(self, jacobian=None if own else self.jacobian, forward_mode=True)


def trace_equation(
    f: Callable[..., PyTree],
    jac: Callable[..., Array] | None,
    sparsity: Sparsity | None,
    args: PyTree,
    layout: Layout,
    dtype: DType,
    axes: frozenset[str],
    implicit: bool,
) -> tuple[Equation, tuple[Array, ...]]:
    """Trace `f`, and its Jacobian if one is given; return the equation and its constants."""
    leaves, structure = jax.tree.flatten(args)
    # Python's integers, flags and strings stay as they are, so that `f` can branch on them.
    dynamic = [isinstance(v, jax.Array | np.ndarray | np.inexact | float | complex) for v in leaves]
    arrays = [leaf for leaf, flag in zip(leaves, dynamic, strict=True) if flag]
    axes |= varying_axes(arrays)
    arrays = vary(arrays, axes)

    def unpacked(function: Callable[..., Any], arrays: list[Array], t: Array, y: Array) -> Any:
        values = iter(arrays)
        filled = [next(values) if flag else v for v, flag in zip(leaves, dynamic, strict=True)]
        return function(t, layout.unravel(y), jax.tree.unflatten(structure, filled))

    def rhs(*inputs: Any) -> Array:
        return vary(layout.ravel(_checked_slope(unpacked(f, *inputs), layout), dtype), axes)

    def jacobian(*inputs: Any) -> Any:
        if jac is None:
            assert isinstance(f, StructuredFunction)
            given = unpacked(f.jacobian, *inputs)
        else:
            given = DenseJacobian(real_matrix("the result of jac", unpacked(jac, *inputs), layout))
        return jax.tree.map(lambda leaf: leaf.astype(dtype), given)

    t, y = jax.ShapeDtypeStruct((), dtype), jax.ShapeDtypeStruct((layout.size,), dtype)
    if axes:
        t, y = vary((jnp.zeros(t.shape, dtype), jnp.zeros(y.shape, dtype)), axes)
    pool: list[Array] = []
    given = implicit and (jac is not None or isinstance(f, StructuredFunction))
    equation = Equation(
        Program(rhs, arrays, t, y, pool),
        Program(jacobian, arrays, t, y, pool) if given else None,
        sparsity,
        users_jacobian=jac is not None,
    )
    if varying_axes(pool) - axes:  # A closed-over value varies inside shard_map, so y will too.
        return trace_equation(
            f, jac, sparsity, args, layout, dtype, axes | varying_axes(pool), implicit
        )
    if implicit and equation.rhs.traits.custom_vjp - ({"y"} if given else set()):
        raise TypeError(
            "solve: got a custom_vjp function of t or y in f; expected f to have forward mode, by "
            "which a Rosenbrock method gets its Jacobian. Give the function a custom_jvp instead, "
            "or use method=Tsit5() with reverse mode."
        )
    return equation, tuple(pool)


def real_matrix(name: str, value: Any, layout: Layout) -> Array:
    """Check a matrix over the state."""
    matrix = jnp.asarray(value)
    if is_complex(matrix):
        raise TypeError(
            f"solve: expected {name} to be real, got {matrix.dtype}. A matrix over a complex state "
            "acts on the real parts, then the imaginary parts: A is [[Re A, -Im A], [Im A, Re A]]."
        )
    if layout.size == 1 and matrix.size == 1:
        matrix = matrix.reshape(1, 1)
    check_shape("solve", name, matrix, (layout.size, layout.size))
    return matrix


def _checked_slope(slope: PyTree, layout: Layout) -> PyTree:
    got = Layout.of(slope)
    if (got.structure, got.shapes) != (layout.structure, layout.shapes):
        raise ValueError(
            "solve: expected f to return the structure and shapes of y0, "
            f"{layout.structure.unflatten(layout.shapes)}, "
            f"got {got.structure.unflatten(got.shapes)}. "
            "A list counts as a pytree of its items; jnp.array makes a vector of it."
        )
    if any(mine > theirs for mine, theirs in zip(got.complex, layout.complex, strict=True)):
        raise TypeError(
            "solve: expected f to return real values for a real y0, got complex ones. "
            "y0 fixes the dtype, so make y0 complex."
        )
    return slope
