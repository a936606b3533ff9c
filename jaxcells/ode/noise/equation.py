"""dy = f dt + g dW on real vectors: tracing it, converting its calculus, and one step."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcells._jax.program import Program
from jaxcells.core.memory import check_fits
from jaxcells.core.placement import vary, varying_axes
from jaxcells.core.types import DType, PyTree
from jaxcells.linalg.ravel import Layout
from jaxcells.ode.equation import Equation
from jaxcells.ode.methods.classical import Euler, Heun
from jaxcells.ode.methods.trapezoid import Trapezoid
from jaxcells.ode.tracing import checked_state, split_args, trace_equation

NoisyMethod: TypeAlias = Euler | Heun | Trapezoid
Coefficient: TypeAlias = Callable[[Array, PyTree, PyTree], PyTree]


@dataclasses.dataclass(frozen=True)
class SDE:
    """An equation and its method. Its arrays, the constants, travel apart."""

    drift: Equation
    diffusion: Equation  # It gives a vector for diagonal noise, and else a column for each noise.
    layout: Layout
    noises: int
    calculus: str
    method: NoisyMethod

    @property
    def conversion(self) -> int:
        """The sign with which the drift gains `correction`, to suit the method; or 0."""
        if "y" not in self.diffusion.rhs.traits.result:
            return 0
        # Heun's method tends to the Stratonovich solution, and the other two to Itô's.
        return (self.calculus == "stratonovich") - isinstance(self.method, Heun)

    def check_continuous(self, constants: Sequence[int], in_time: bool) -> None:
        """Refuse a derivative that moves a jump: that of the steps would leave the jump out."""
        for name, part in ("drift", self.drift), ("diffusion", self.diffusion):
            switches = part.differentiated(constants, in_time).switches
            if found := sorted({node.name for node in switches.nodes}) + switches.unfollowed:
                raise TypeError(
                    f"solve_sde: got a derivative through {', '.join(found)}, where the {name} may "
                    "jump; expected a continuous function. Smooth the jump, or give that part a "
                    "custom_jvp or a stop_gradient."
                )

    def increment(
        self, constants: Sequence[Array], t: Array, h: Array, y: Array, dw: Array
    ) -> Array:
        """What a step of size `h` adds to `y`, while W gains `dw`."""
        system, diffusion = self.drift.bind(constants), self.diffusion.bind(constants)
        # Where the slope is infinite, as that of √y at 0, the correction counts it as 0.
        g, tame = diffusion.rhs, diffusion.smooth or diffusion.rhs

        def drift(t: Array, y: Array) -> Array:
            f = system.rhs(t, y)
            return f + self.conversion * self.correction(tame, t, y) if self.conversion else f

        if isinstance(self.method, Trapezoid):
            noise = self.times(g(t, y), dw)
            return self.method.increment(system._replace(rhs=drift), t, h, y, noise)

        # With W taken as straight, the step is an ODE in the fraction θ of it that has passed.
        def rhs(theta: Array, y: Array) -> Array:
            now = t + theta * h
            return h * drift(now, y) + self.times(g(now, y), dw)

        start, whole = jnp.zeros_like(h), jnp.ones_like(h)
        return self.method.step(system._replace(rhs=rhs), start, whole, y, None, None).increment

    def times(self, g: Array, dw: Array) -> Array:
        """g dW. With diagonal noise, both parts of a complex entry share one real noise."""
        if g.ndim == 2:
            return g @ dw
        if not any(self.layout.complex):
            return g * dw
        sizes = [int(np.prod(shape)) for shape in self.layout.shapes]
        return g * jnp.concatenate([dw, dw[np.repeat(self.layout.complex, sizes)]])

    def correction(self, g: Callable[[Array, Array], Array], t: Array, y: Array) -> Array:
        """½ Σₖ (∂gₖ/∂y) gₖ, over the noises k: the Itô drift less the Stratonovich one."""
        value = g(t, y)

        def term(unit: Array) -> Array:
            return jax.jvp(lambda y: self.times(g(t, y), unit), (y,), (self.times(value, unit),))[1]

        # If gᵢ reads only yᵢ, the terms share no entry, and one product gives them all.
        if self.diffusion.rhs.is_elementwise and not any(self.layout.complex):
            return term(jnp.ones(self.noises, y.dtype)) / 2
        check_fits(
            jax.ShapeDtypeStruct((self.noises, value.size), y.dtype),
            "converting the calculus of a diffusion that is not elementwise",
            _UNCONVERTED,
            "solve_sde",
        )
        return jax.vmap(term)(jnp.eye(self.noises, dtype=y.dtype)).sum(0) / 2


_UNCONVERTED = (
    "Euler() and Trapezoid() need no conversion for 'ito', nor Heun() for 'stratonovich'."
)


def trace_sde(
    drift: Coefficient,
    diffusion: Coefficient,
    args: PyTree,
    layout: Layout,
    dtype: DType,
    axes: frozenset[str],
    noise: str,
    calculus: str,
    method: NoisyMethod,
) -> tuple[SDE, tuple[Array, ...]]:
    """Trace and check both functions; return the equation and its constants."""
    equation, constants = trace_equation(
        "solve_sde", drift, None, args, layout, dtype, axes, method.implicit, name="drift"
    )
    (arrays, args_from), pool = split_args(args), list(constants)
    axes |= varying_axes(pool)

    def vector(g: PyTree) -> Array:
        return layout.ravel(checked_state("solve_sde", "diffusion", g, layout), dtype)

    def g(arrays: list[Array], t: Array, y: Array) -> Array:
        value = diffusion(t, layout.unravel(y), args_from(arrays))
        if noise == "diagonal":
            return vary(vector(_checked_axes(value, layout, 0)), axes)
        return vary(jax.vmap(vector, -1, 1)(_checked_axes(value, layout, 1)), axes)

    inputs = vary((jnp.zeros((), dtype), jnp.zeros(layout.size, dtype)), axes)
    program = Program(g, vary(arrays, axes), inputs, pool)
    if (wider := varying_axes(pool)) - axes:  # The diffusion closes over a value that varies.
        return trace_sde(
            drift, diffusion, args, layout, dtype, axes | wider, noise, calculus, method
        )
    entries = sum(int(np.prod(shape)) for shape in layout.shapes)
    noises = entries if noise == "diagonal" else program.graph.results[0].aval.shape[1]
    sde = SDE(equation, Equation(program, None), layout, noises, calculus, method)
    if sde.conversion and "y" in program.traits.own_rule:
        raise TypeError(
            f"solve_sde: got a diffusion with a stop_gradient or a custom derivative in y; "
            f"expected its true derivative, by which {method!r} converts the calculus. "
            + _UNCONVERTED
        )
    if method.implicit and not equation.has_jacobian:
        raise TypeError(
            "solve_sde: got a custom_vjp function of t or y in the drift; expected forward mode, "
            "by which Trapezoid() gets its Jacobian. Give it a custom_jvp, or use method=Heun()."
        )
    return sde, tuple(pool)


def _checked_axes(g: PyTree, layout: Layout, more: int) -> PyTree:
    """Require the shapes of the state, and then so many more axes, the same in each leaf."""
    got = Layout.of(g)
    last = got.shapes[0][-1:] * more if got.shapes else ()
    expected = tuple(shape + last for shape in layout.shapes)
    if (got.structure, got.shapes) != (layout.structure, expected) or len(last) != more:
        raise ValueError(
            "solve_sde: expected diffusion to return the structure and shapes of y0, "
            f"{layout.structure.unflatten(layout.shapes)}"
            + (", each with a last axis over the same noises" if more else "")
            + f"; got {got.structure.unflatten(got.shapes)}."
            + ("" if more else " A last axis over the noises needs noise='general'.")
        )
    return g
