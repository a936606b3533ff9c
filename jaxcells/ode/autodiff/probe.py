"""Keeping derivatives accurate where the solution alone would allow long steps.

At rest, the solution has no error to control, while its derivatives may well oscillate. So a
solve that is being differentiated carries along one fixed directional derivative, the probe, and
holds its error to the tolerance too. The direction does not depend on the caller's tangents, which
keeps the derivative linear in them.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells._jax.arguments import replaced
from jaxcells.core.types import PyTree
from jaxcells.ode.problem import Problem, larger_end, rms


class Probe(NamedTuple):
    """The derivative of the state, and of the slope if that is reused."""

    y: Array
    slope: Array | None
    peak: Array

    def error_size(self, problem: Problem, change: Array, error: Array) -> Array:
        """The probe's error in units of the tolerance; 0 if the derivative itself is infinite."""
        ends = larger_end(self.y, change)
        noise = 100 * jnp.finfo(error.dtype).eps * self.peak / problem.rtol
        size = problem.error_size(error, jnp.maximum(ends, jnp.maximum(rms(ends), noise)))
        return jnp.where(jnp.isfinite(size), size, 0)

    def advanced(self, change: Array, slope: Array | None) -> "Probe":
        """The probe after a step."""
        y = self.y + change
        return Probe(y, slope, jnp.maximum(self.peak, jnp.abs(y).max()))


def direction(value: Array, salt: int) -> Array:
    """An irregular direction, of the size of `value` but never small."""
    index = jnp.arange(1, value.size + 1, dtype=jnp.uint32).reshape(value.shape) + 7919 * salt
    bits = (index * jnp.uint32(2654435761)) ** 2 >> 16
    wave = bits.astype(jnp.float32) / 2**16 - 0.5
    wave = (wave + jnp.where(wave < 0, -0.5, 0.5)).astype(value.dtype)
    return wave * jnp.maximum(jnp.abs(value), 1).astype(value.dtype)


class Directions(NamedTuple):
    """The direction of the probe among the constants, by their position."""

    of_constant: dict[int, Array]

    def jvp(
        self, function: Callable[..., PyTree], problem: Problem, primal: PyTree, tangent: PyTree
    ) -> tuple[PyTree, PyTree]:
        """The `jvp` of `function(problem, primal)` along these directions and `tangent`."""

        def with_constants(perturbed: dict[int, Array], primal: PyTree) -> PyTree:
            constants = replaced(problem.constants, perturbed)
            return function(problem._replace(constants=constants), primal)

        perturbed = {i: problem.constants[i] for i in self.of_constant}
        return jax.jvp(with_constants, (perturbed, primal), (self.of_constant, tangent))
