"""Directions for the probes in a table of polynomials: a `Path`, or another solve's dense output.

Its coefficients are no independent inputs. Perturbed one by one, they would give a curve that jumps
from each piece to the next, and steps would shrink to resolve what no true derivative contains. So
the direction is the table of another curve, as smooth as a true tangent.
"""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcells._jax.arguments import Leaves
from jaxcells._jax.program import Program
from jaxcells.ode import dense
from jaxcells.ode.path import DEGREES, path_tables

Irregular = Callable[[Array], Array]  # gives an array like its argument, with no pattern

# A method of order p follows a wave in steps of about this times rtol ** (1/p) radians. With a
# faster wave the reader takes more steps than the solve that it reads, and with a slower one fewer.
_RADIANS = 4.0
_TAYLOR_TERMS = 12


def directions(
    rhs: Program, constants: Sequence[Array], rtol: Array, irregular: Irregular
) -> Leaves:
    """A direction for each table that `rhs` reads, by its position among the constants.

    A table that f itself computes, or one of a batch, is not found. That costs only steps.
    """
    found = {}
    for name, args in rhs.graph.named_calls:
        given = [label for arg in args if arg.name == "input" for label in arg.reads]
        tables = [(i, constants[i]) for i in given if isinstance(i, int)]
        ranks = [table.ndim for _, table in tables]
        # These are the leaves of a `Path` and of a `DenseOutput`, in the order of their fields.
        if name == "jaxcells_path" and ranks[:2] == [1, 2] and len(ranks) > 2:
            (_, times), _, (i, coefficients) = tables[:3]
            found[i] = _of_path(times, coefficients, irregular)
        if name == "jaxcells_dense_output" and ranks[:6] == [1, 0, 2, 1, 0, 1]:
            (i, segments), (_, y_end) = tables[2], tables[5]
            found[i] = _of_dense_output(segments, y_end, rtol, irregular)
    return found


def _of_path(times: Array, coefficients: Array, irregular: Irregular) -> Array:
    """The coefficients of a path of the same kind, through irregular values."""
    (kind,) = (kind for kind, degree in DEGREES.items() if degree + 1 == coefficients.shape[1])
    return path_tables(times, irregular(coefficients[1:-1, 0]), kind)[2]


def _of_dense_output(segments: Array, y: Array, rtol: Array, irregular: Irregular) -> Array:
    """The segments of a wave about a constant, which turns by the same angle in each step.

    The steps were sized for the tangents too, so the wave is fast just where a tangent may be.
    """
    rows, offset = (segments.shape[1] - dense.width(0, len(y))) // len(y), irregular(y)
    angle = jnp.minimum(_RADIANS * rtol ** (1 / max(rows + 2, 5)), 1).astype(y.dtype)
    # Row k of `weights` has what θᵏ adds to y, to the increment and to each row of `Step.dense`.
    powers = np.arange(_TAYLOR_TERMS)
    columns = [powers == 0, powers > 0, *(-1 * (powers > m + 1) for m in range(rows))]
    weights = np.stack(columns, 1) / np.array([[math.factorial(k)] for k in powers])
    terms = weights.astype(y.dtype) * (angle ** powers.astype(y.dtype))[:, None]
    of_sine, of_cosine = (terms[k::4].sum(0) - terms[k + 2 :: 4].sum(0) for k in (0, 1))

    def segment(step: Array) -> Array:
        phases = angle * step + 3 * offset
        parts = jnp.outer(of_sine, jnp.sin(phases)) + jnp.outer(of_cosine, jnp.cos(phases))
        return jnp.pad(parts.at[0].add(offset).ravel(), (2, 0))

    return jax.vmap(segment)(jnp.arange(len(segments), dtype=y.dtype))
