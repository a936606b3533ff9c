"""The Rosenbrock methods as solvers for `diffrax.diffeqsolve`."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jaxcells._jax.arguments import replaced
from jaxcells.core.extras import require
from jaxcells.core.placement import common_dtype, real_dtype, varying_axes, widened
from jaxcells.core.types import PyTree
from jaxcells.linalg.ravel import Layout
from jaxcells.ode import dense
from jaxcells.ode.control import errors
from jaxcells.ode.equation import Equation
from jaxcells.ode.methods.base import Step
from jaxcells.ode.methods.rosenbrock import Rosenbrock
from jaxcells.ode.tracing import StructuredFunction, trace_equation

if TYPE_CHECKING:
    import diffrax
    import equinox
else:
    diffrax, equinox = require("diffrax", "diffrax"), require("equinox", "diffrax")

__all__ = ["as_diffrax"]

# A solver is not told Diffrax's tolerances. The Jacobian is checked by a difference of f, over a
# distance in proportion to |y| plus this. Less misses a slope that is steep only very near 0.
_SMALL_STATE = 1e-6


def as_diffrax(method: Rosenbrock) -> diffrax.AbstractAdaptiveSolver:
    """A Rosenbrock method as a Diffrax solver, with its own error estimate and dense output.

    The solver takes an `ODETerm`, or a `MultiTerm` of them. Diffrax chooses the steps, so the
    options of `solve` do not apply. The error estimate covers the dense output too.

    Args:
        method: `Rosenbrock23()`, `Rodas4()` or `Rodas5P()`.

    Example:
        >>> import diffrax
        >>> from jaxcells.interop.diffrax import as_diffrax
        >>> term, solver = diffrax.ODETerm(lambda t, y, k: -k * y), as_diffrax(jc.Rodas4())
        >>> sol = diffrax.diffeqsolve(term, solver, t0=0, t1=1, dt0=0.1, y0=1.0, args=1.0)
        >>> print(sol.ys)  # exp(−1)
        [0.368]
    """
    if not isinstance(method, Rosenbrock):
        raise TypeError(
            "as_diffrax: expected a Rosenbrock method (Rosenbrock23(), Rodas4() or Rodas5P()), "
            f"got {method!r}. For an explicit method use Diffrax's own, such as diffrax.Tsit5()."
        )
    return RosenbrockSolver(method)


class RosenbrockInterpolation(diffrax.AbstractLocalInterpolation):
    """One step's polynomial. `change` and each of `bends` have the structure of `y0`."""

    t0: Any  # type: ignore[misc]
    t1: Any  # type: ignore[misc]
    y0: PyTree
    change: PyTree
    bends: list[PyTree]

    def evaluate(self, t0: Any, t1: Any = None, left: bool = True) -> PyTree:
        """The state at `t0`, or its change from `t0` to `t1`."""
        if t1 is not None:
            return jax.tree.map(jnp.subtract, self.evaluate(t1), self.evaluate(t0))
        theta = (t0 - self.t0) / jnp.where(self.t1 == self.t0, 1, self.t1 - self.t0)

        def at(y: Array, change: Array, *bends: Array) -> Array:
            return dense.polynomial(y, change, list(bends), theta.astype(y.dtype))

        return jax.tree.map(at, self.y0, self.change, *self.bends)


class RosenbrockSolver(diffrax.AbstractAdaptiveSolver):
    """What `as_diffrax` returns. It keeps nothing from one step to the next."""

    # Not ODETerm, since BacksolveAdjoint brings a term of its own. `_check_term` does the rest.
    term_structure: ClassVar[Any] = diffrax.AbstractTerm
    interpolation_cls: ClassVar[Any] = RosenbrockInterpolation

    method: Rosenbrock = equinox.field(static=True)

    def order(self, terms: Any) -> int:
        """The order of convergence."""
        return self.method.order

    def error_order(self, terms: Any) -> int:
        """The power of the step size by which the error estimate shrinks."""
        return self.method.error_order

    def init(self, terms: Any, t0: Any, t1: Any, y0: PyTree, args: Any) -> None:
        """There is no state to start."""
        _check_term(terms)

    def func(self, terms: Any, t0: Any, y0: PyTree, args: Any) -> PyTree:
        """The vector field."""
        with jax.default_matmul_precision("highest"):
            return terms.vf(t0, y0, args)

    def step(
        self, terms: Any, t0: Any, t1: Any, y0: PyTree, args: Any, solver_state: Any, made_jump: Any
    ) -> tuple[PyTree, PyTree, dict[str, PyTree], None, Any]:
        """Step from `t0` to `t1`. A step that is not finite gives NaN, with an infinite error."""
        _check_term(terms)
        y0 = jax.tree.map(jnp.asarray, y0)
        layout, dtype = Layout.of(y0), widened(real_dtype(common_dtype(y0)))

        def like_y0(tree: PyTree) -> PyTree:
            return jax.tree.map(lambda leaf, like: leaf.astype(like.dtype), tree, y0)

        def slope(t: Array, y: PyTree, _: Any) -> PyTree:
            # Backwards in time, Diffrax leaves the field as it is and negates the control.
            t = t.astype(jnp.result_type(t0, 1.0))
            unit = terms.contr(jnp.zeros_like(t), jnp.ones_like(t))
            return terms.vf_prod(t, like_y0(y), args, unit)

        f, sign = _structured(terms) or (slope, 1)
        with jax.default_matmul_precision("highest"):
            own_args = None if f is slope else args
            equation, constants = trace_equation(
                "as_diffrax", f, None, own_args, layout, dtype, varying_axes(y0), implicit=True
            )
        start, end = (jnp.asarray(sign * t, dtype) for t in (t0, t1))
        y = layout.ravel(y0, dtype)
        step = _take(self.method, equation, start, end, y, *constants)
        finite = _is_finite(y, step)

        def unravel(vector: Array) -> PyTree:
            return like_y0(layout.unravel(jnp.where(finite, vector, jnp.nan)))

        def size(error: Array) -> Array:  # Real: a complex infinity turns NaN when it is scaled.
            return jnp.where(finite, jnp.abs(error), jnp.inf)

        error = jax.tree.map(size, unravel(step.error))
        info = {
            "y0": y0,
            "change": unravel(step.increment),
            "bends": list(map(unravel, step.dense)),
        }
        # Diffrax heeds this only for a step that it keeps, as with a constant step size.
        results: Any = diffrax.RESULTS
        result = results.where(finite, results.successful, results.nonfinite)
        return unravel(y + step.increment), error, info, None, result


def _is_wrapper(term: Any) -> bool:
    """Whether Diffrax put this around the user's term. It does not export the two classes."""
    return type(term).__name__ in ("WrapTerm", "AdjointTerm")


def _check_term(term: Any) -> None:
    if _is_wrapper(term):
        _check_term(term.term)
    elif isinstance(term, diffrax.MultiTerm):
        for part in term.terms:
            _check_term(part)
    elif not isinstance(term, diffrax.ODETerm):
        raise TypeError(
            f"as_diffrax: expected an ODETerm or a MultiTerm of them, got {type(term).__name__}. "
            "A Rosenbrock method solves ordinary differential equations only."
        )


def _structured(term: Any) -> tuple[Callable[..., PyTree], Any] | None:
    """The term's function and the direction of time, if that function may know its Jacobian."""
    if type(term).__name__ == "WrapTerm" and type(term.term) is diffrax.ODETerm:
        f = term.term.vector_field
        if isinstance(f, StructuredFunction):
            return f, term.direction
    return None


def _is_finite(y: Array, step: Step) -> Array:
    return jnp.isfinite(jnp.vstack([y + step.increment, step.error, step.dense])).all()


def _step(
    method: Rosenbrock, equation: Equation, start: Array, end: Array, y: Array, *constants: Array
) -> Step:
    """The method's step, whose error is the largest of those that `solve` would look at."""
    # Rounding must not carry a stage past the end, where the field may jump.
    system = equation.bind(constants).within(jnp.minimum(start, end), jnp.maximum(start, end))
    h = end - start
    with jax.default_matmul_precision("highest"):
        step = method.step(system, start, h, y, None, None)
        # Any step may be interpolated, since a solver is not told where the saves are.
        within = errors.defects(system, start, h, y, step, method.gamma, 0.0, jnp.ones_like(h))[0]
        found = [within]
        if equation.jacobian_in_doubt:
            found.append(errors.lost_increment(system, start, y, step, _SMALL_STATE)[None])
    further = jnp.abs(jnp.concatenate(found))
    # The polynomial may leave the domain of f where the solution only touches its edge.
    further = jnp.where(jnp.isfinite(further), further, 0).max(0)
    error = jax.lax.stop_gradient(jnp.maximum(jnp.abs(step.error), further))
    return step._replace(error=error, solve=None, evaluations=jnp.zeros_like(end))


_take = jax.custom_jvp(_step, nondiff_argnums=(0, 1))


@functools.partial(_take.defjvp, symbolic_zeros=True)
def _take_jvp(
    method: Rosenbrock, equation: Equation, inputs: tuple[Array, ...], tangents: tuple[Any, ...]
) -> tuple[Step, Step]:
    """The step's own derivative, cut off from the inputs if the step is not finite.

    Diffrax differentiates rejected steps too, and 0 · NaN would spoil the whole gradient.
    """
    perturbed = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)]

    def from_perturbed(*values: Array) -> Step:
        given = dict(zip(perturbed, values, strict=True))
        return _step(method, equation, *replaced(inputs, given))

    step, linear = jax.linearize(from_perturbed, *(inputs[i] for i in perturbed))
    finite = _is_finite(inputs[2], step)
    return step, linear(*(jnp.where(finite, tangents[i], 0) for i in perturbed))
