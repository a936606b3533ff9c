"""Error control of derivatives.

At rest, the solution has no error to control, while its derivatives may well oscillate. So a
solve that is being differentiated carries along directional derivatives, the probes, up to the
order that is asked for, and holds their errors to the tolerance too. The directions do not depend
on the caller's tangents, which keeps the derivative linear in those.

Up to seven inputs each have a probe of their own. More share one probe, whose direction changes
every input by about 1, whatever its size.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcells._jax.arguments import Leaves, replaced
from jaxcells.core.placement import is_complex, vary, varying_axes
from jaxcells.core.types import PyTree
from jaxcells.ode.autodiff import tables
from jaxcells.ode.control import adaptive
from jaxcells.ode.control.errors import Errors
from jaxcells.ode.equation import Equation
from jaxcells.ode.problem import Problem
from jaxcells.ode.step import Point, Values

# A value and its derivatives. With n directions it has 2ⁿ entries, numbered in binary: entry 0 is
# the value, and entry 0b101 is the mixed derivative in directions 0 and 2.
Jet: TypeAlias = list[PyTree]
# What a trial step gives that is differentiated: its end, its errors, and what else is kept.
Trial: TypeAlias = tuple[Point, Errors, PyTree]
Aux = TypeVar("Aux")  # a second result, which has no tangents

# From 8 on, XLA hands the products to a library, and the loop is no longer one CPU kernel.
OWN_PROBE_UP_TO = 7
# A probe may grow to this multiple of atol / rtol before its atol grows with it. Less would loosen
# the control of ordinary derivatives; with more, a direction that is far too long costs steps.
_LARGEST_PROBE = 1e4


class Tangents(NamedTuple):
    """The probes at a point, and the largest entry that each has had, in units of atol / rtol."""

    points: list[Point]  # entries 1, 2, … of the jet
    peaks: list[Array]

    def blank(self, saved: list[Array]) -> list[Array]:
        """Buffers for the probes of what is saved, those of one entry of the jet after another."""
        stacks = (point.y.shape[:-1] for point in self.points)
        return [jnp.zeros_like(b, shape=(len(b), *s, b.shape[1])) for s in stacks for b in saved]


@dataclasses.dataclass(frozen=True)
class Probe:
    """One direction for each order of derivative. With `separate`, the last is a stack of them."""

    directions: Sequence[Leaves]
    separate: bool
    in_time: bool  # whether the ends of steps move, with breakpoints, events or a shift
    kept: int = 0  # the number of inputs, if their probes are kept as the first derivatives

    @classmethod
    def of(
        cls, problem: Problem, perturbed: Problem, order: int, equation: Equation
    ) -> "Probe | None":
        """The probe for derivatives up to `order`, in the leaves that `perturbed` flags."""
        if perturbed.mass is not None:
            # An arbitrary change of M would change which equations are algebraic.
            unmoved = jax.tree.map(lambda _: False, perturbed.mass)
            moves = any(jax.tree.leaves(perturbed.mass))
            perturbed = perturbed._replace(y0=perturbed.y0 | moves, mass=unmoved)
        pairs = enumerate(zip(*map(jax.tree.leaves, (problem, perturbed)), strict=True))
        inputs = {i: leaf for i, (leaf, flag) in pairs if flag and leaf.size}
        if not inputs:
            return None
        count = sum(leaf.size for leaf in inputs.values())
        separate = 1 < count <= OWN_PROBE_UP_TO
        directions = [
            {i: _irregular(leaf, i + 101 * seed) for i, leaf in inputs.items()}
            for seed in range(order)
        ]
        if separate:
            directions[-1] = _one_by_one(inputs)
        if count <= OWN_PROBE_UP_TO:
            directions = [
                {i: d * _size_of(inputs[i], d.ndim) for i, d in each.items()} for each in directions
            ]
        else:
            first = len(jax.tree.leaves(problem.y0))  # The constants follow y0 among the leaves.
            for seed, each in enumerate(directions):
                irregular = functools.partial(_irregular, seed=seed)
                smooth = tables.directions(equation.rhs, problem.constants, problem.rtol, irregular)
                each.update({first + i: d for i, d in smooth.items() if first + i in inputs})
        return cls(directions, separate, perturbed.breakpoints or equation.has_events)

    def start(self, function: Callable[[Problem], Point], problem: Problem) -> Tangents:
        """The probes at `function(problem)`."""
        none = [None] * 2 ** len(self.directions)
        points = self._jet(lambda problem, _: (function(problem), None), problem, none)[0][1:]
        return Tangents(points, [_magnitude(problem, point.y) for point in points])

    def carried(
        self,
        function: Callable[[Problem, Point], Point],
        problem: Problem,
        point: Point,
        tangents: Tangents,
    ) -> Tangents:
        """The probes at `function(problem, point)`, given those at `point`."""
        unpinned, jet = dataclasses.replace(self, in_time=True), [point, *tangents.points]
        jet = unpinned._jet(lambda *at: (function(*at), None), problem, jet)[0]
        return tangents._replace(points=jet[1:])

    def sensitivities(self, tangents: Tangents, saved: list[Array]) -> Values:
        """The derivatives of the driver's values in each entry, along a last axis."""
        parts = (d.reshape(self.kept, -1) for d in self.directions[0].values())
        lengths = jnp.diagonal(jnp.concatenate(list(parts), 1))

        def of(probes: Array) -> Array:
            stacked = jnp.swapaxes(probes, -1, -2) if self.separate else probes[..., None]
            return stacked / jax.lax.broadcast_to_rank(lengths, stacked.ndim).astype(probes.dtype)

        return jax.tree.map(of, Values(tangents.points[0].y, saved))

    def alongside(
        self,
        trial: Callable[[Problem, Point], tuple[Trial, Aux]],
        problem: Problem,
        point: Point,
        tangents: Tangents,
    ) -> tuple[Trial, Aux, Tangents, Errors, PyTree]:
        """Both results of `trial(problem, point)`; the probes after it, and their largest errors;
        and the probes of what else is kept.

        A probe that is not finite has no error: the derivative itself is infinite.
        """
        (value, *probes), rest = self._jet(trial, problem, [point, *tangents.points])
        # A direction's length is a guess, so atol grows with a probe that turns out too large.
        of_solution = _magnitude(problem, jnp.maximum(jnp.abs(point.y), jnp.abs(problem.y0)))
        usual = jnp.maximum(_LARGEST_PROBE, of_solution)
        sizes, peaks, excess = [], [], dict[int, Array]()
        for number, (after, errors, _) in enumerate(probes, 1):
            peaks.append(jnp.maximum(tangents.peaks[number - 1], _magnitude(problem, after.y)))
            # A mixed derivative is too large by the product of the factors of its directions. Those
            # of 0b110 are those of its lowest bit, 0b010, and of the rest, 0b100.
            first = number & -number
            inherited = 1 if first == number else excess[first] * excess[number - first]
            excess[number] = jnp.maximum(peaks[-1] / usual, inherited)
            judge = functools.partial(_sizes, problem, point.y)
            given = errors, tangents.points[number - 1].y, peaks[-1], excess[number]
            sizes.append((jax.vmap(judge) if peaks[-1].ndim else judge)(*given))
        worst = jax.tree.map(_largest_finite, *sizes)
        points, _, kept = zip(*probes, strict=True)
        return value, rest, Tangents(list(points), peaks), worst, kept

    def _jet(
        self, function: Callable[[Problem, Point], tuple[PyTree, Aux]], problem: Problem, jet: Jet
    ) -> tuple[Jet, Aux]:
        """Push a jet through `function(problem, point)`, whose second result has no tangents."""
        leaves, structure = jax.tree.flatten(problem)

        def lifted(inputs: Leaves, jet: Jet) -> tuple[Jet, Aux]:
            point = jet[0] if self.in_time else jet[0] and jet[0].pinned()
            result, rest = function(jax.tree.unflatten(structure, replaced(leaves, inputs)), point)
            return [result], rest

        for level, direction in enumerate(self.directions, 1):
            stacked = self.separate and level == len(self.directions)
            lifted = functools.partial(_lift, lifted, direction, stacked)
        return lifted({i: leaves[i] for i in self.directions[0]}, jet)


def _lift(
    function: Callable[[Leaves, Jet], tuple[Jet, Aux]],
    direction: Leaves,
    stacked: bool,
    inputs: Leaves,
    jet: Jet,
) -> tuple[Jet, Aux]:
    """`function` on jets of one more direction, and so twice the length."""
    lower, upper = jet[: len(jet) // 2], jet[len(jet) // 2 :]

    def along(direction: Leaves, upper: Jet) -> tuple[Jet, Jet, Aux]:
        direction = {i: vary(d, varying_axes(inputs[i])) for i, d in direction.items()}
        return jax.jvp(function, (inputs, lower), (direction, upper), has_aux=True)

    each = jax.vmap(along, out_axes=(None, 0, None)) if stacked else along
    results, tangents, rest = each(direction, upper)
    return results + tangents, rest


def _magnitude(problem: Problem, y: Array) -> Array:
    """The largest |entry|, in units of atol / rtol, below which the tolerance is absolute."""
    atol = jax.lax.broadcast_to_rank(problem.atol, y.ndim)
    return jnp.minimum((jnp.abs(y) / atol).max(-1) * problem.rtol, jnp.finfo(y.dtype).max)


def _sizes(
    problem: Problem,
    y: Array,
    errors: Errors,
    before: Array,
    peak: Array,
    excess: Array,
) -> Errors:
    """The errors of one probe beside the solution `y`.

    `before` is the probe at the start of the step, and atol is multiplied by `excess`. No entry is
    held to less than the rounding errors that it gets from the solution, or from the `peak`.
    """
    eps = jnp.finfo(y.dtype).eps
    noise = eps * (100 * peak * problem.atol / problem.rtol + 4 * jnp.abs(y)) / problem.rtol
    scaled = problem._replace(atol=problem.atol * excess)
    return adaptive.sizes(scaled, errors, before, noise)


def _largest_finite(*sizes: Array) -> Array:
    return functools.reduce(jnp.maximum, (jnp.where(jnp.isfinite(s), s, 0).max() for s in sizes))


def _irregular(like: Array, seed: int) -> Array:
    """A direction with no pattern, whose entries are all near 1 in size."""
    index = jnp.arange(1, like.size + 1, dtype=jnp.uint32).reshape(like.shape) + 7919 * seed
    bits = (index * jnp.uint32(2654435761)) ** 2 >> 16  # Knuth's multiplicative hash, squared
    wave = bits.astype(jnp.float32) / 2**16 - 0.5
    return _off_axis((wave + jnp.where(wave < 0, -0.5, 0.5)).astype(like.dtype))


def _one_by_one(inputs: Leaves) -> Leaves:
    """A stack of directions, one for each entry."""
    ends = np.cumsum([leaf.size for leaf in inputs.values()])
    columns = np.split(np.eye(ends[-1]), ends[:-1], 1)
    return {
        i: _off_axis(jnp.asarray(part, x.dtype).reshape(-1, *x.shape))
        for (i, x), part in zip(inputs.items(), columns, strict=True)
    }


def _size_of(value: Array, rank: int) -> Array:
    """The size of each entry, but never small, nor infinite."""
    size = jnp.where(jnp.isfinite(value), jnp.maximum(jnp.abs(value), 1), 1)
    return jax.lax.broadcast_to_rank(size.astype(value.dtype), rank)


def _off_axis(direction: Array) -> Array:
    """A complex input is perturbed in its real and its imaginary part at once."""
    return direction * (0.8 + 0.6j) if is_complex(direction) else direction
