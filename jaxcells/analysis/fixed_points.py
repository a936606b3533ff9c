"""Fixed points and their stability."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcells._jax.values import is_inexact, is_traced
from jaxcells.analysis.dynamics import (
    System,
    at_least_float32,
    check_system,
    evaluate,
    rank_of,
    start,
)
from jaxcells.analysis.jacobian import state_jacobian
from jaxcells.analysis.roots import Trial, descend
from jaxcells.continuous.field import Field
from jaxcells.core.calling import checked_context, compiled
from jaxcells.core.types import Params, State
from jaxcells.linalg.coordinates import Coordinates

_ROUNDING = 16  # in units of eps


class FixedPoints(NamedTuple):
    """M fixed points of a system with N real coordinates."""

    states: State  # with a leading axis of M
    residuals: Array  # (M,): the largest entry of |new state − state|, or of |derivative|
    eigenvalues: Array  # (M, N): of `state_jacobian`, the least stable first
    stable: Array  # (M,)


def fixed_points(
    cell: System, params: Params, guesses: State, x: Array, **context: Any
) -> FixedPoints:
    """The distinct states that a cell leaves unchanged, or where a field's derivative is zero.

    The search solves the equations from each guess, so it reaches saddles and unstable points too.
    A guess that does not lead to a solution, to within rounding, is dropped; there may be none
    left. As their number depends on values, this cannot run under `jit`, `vmap` or `grad`.

    Args:
        cell: A cell, a chain of cells or a field.
        params: Its params.
        guesses: One state or a batch of them, such as those visited on a task; None for the
            initial state.
        x: The constant input, `(input_size,)`.
        **context: The keywords of a call, such as `dt`.

    Returns:
        `.states`, `.residuals`, `.eigenvalues` and `.stable`, each with one leading axis over the
        points, in float32 or wider. A point is stable if every eigenvalue has a modulus below 1,
        or for a field a negative real part.

    Example:
        >>> cell = jc.RNNCell(1, 1, use_bias=False)  # to be h′ = tanh(x + 2h)
        >>> params = {"weight_ih": jnp.array([[1.0]]), "weight_hh": jnp.array([[2.0]])}
        >>> guesses = jnp.array([[-2.0], [-1.0], [0.0], [1.0]])
        >>> points = jc.fixed_points(cell, params, guesses, jnp.array([0.1]))
        >>> order = np.argsort(points.states[:, 0])
        >>> print(points.states[order, 0], points.stable[order])
        [-0.946 -0.1    0.966] [ True False  True]
    """
    check_system("fixed_points", cell)
    _check_concrete((params, guesses, x, context))
    if cell._description.input.checked_axes("fixed_points", x):
        raise ValueError(
            f"fixed_points: expected one x of shape (input_size,), got {jax.tree.map(np.shape, x)}."
        )
    context = checked_context(cell, context)
    states, trials, roots = _search(
        cell, params, guesses, at_least_float32(cell, params, x), **context
    )
    _check_concrete(roots)  # Under `jit`, even concrete arguments give tracers.

    states, trials, roots = jax.device_get((states, trials, roots))
    kept = _distinct(trials, np.flatnonzero(roots))
    eigenvalues, stable = _stability(trials.jacobian[kept], isinstance(cell, Field))
    states = jax.tree.map(lambda leaf: leaf[kept], states)
    residuals = np.abs(trials.value[kept]).max(1)
    return FixedPoints(*jax.device_put((states, residuals, eigenvalues, stable)))


def _check_concrete(tree: Any) -> None:
    if is_traced(tree):
        raise TypeError(
            "fixed_points: expected concrete arrays, got a tracer. The number of points depends on "
            "their values, so call it outside jit, vmap and grad."
        )


@compiled
def _search(
    cell: System, params: Params, guesses: State, x: Array, **context: Any
) -> tuple[State, Trial, Array]:
    """For each guess: the state where the search ends, its trial, and whether it is a root."""
    guesses, xs = start(cell, params, guesses, x, **context)
    if not all(map(is_inexact, jax.tree.leaves(guesses))):
        dtypes = [str(leaf.dtype) for leaf in jax.tree.leaves(guesses)]
        raise TypeError(f"fixed_points: expected a floating or complex state, got {dtypes}.")
    coordinates = Coordinates(guesses, rank_of(cell, xs))
    eps = float(jnp.finfo(coordinates.dtype).eps)

    def trial_at(point: Array) -> Trial:
        state = coordinates.at(point)
        value = Coordinates(state, 0).vector(evaluate(cell, params, state, x, **context))
        jacobian = state_jacobian(cell, params, state, x, **context)
        # What a change of the point in its last few bits does to each equation.
        size = 1 + jnp.abs(point)
        reach = (jnp.abs(jacobian) * size[None]).sum(1)
        if isinstance(cell, Field):  # Terms that cancel in the derivative do not show in `reach`.
            return Trial(point, value, jacobian, 4 * _ROUNDING * eps * reach)
        identity = jnp.eye(len(point), dtype=point.dtype)
        return Trial(point, value - point, jacobian - identity, _ROUNDING * eps * (reach + size))

    points = coordinates.vector(guesses).reshape(-1, coordinates.size)
    trials = jax.lax.map(lambda guess: descend(trial_at, guess), points)
    return coordinates.at(trials.point), trials, trials.is_root


def _distinct(trials: Trial, roots: np.ndarray) -> np.ndarray:
    """The index of the most accurate trial at each root, in the order of the guesses."""
    eps = float(np.finfo(trials.point.dtype).eps)
    left = roots[np.argsort(np.abs(trials.value[roots]).max(1), kind="stable")]
    kept = []
    while len(left):
        point, _, jacobian, rounding = (part[left[0]].astype(np.float64) for part in trials)
        kept.append(left[0])
        # Rounding blurs a root more as its Jacobian nears a singular one.
        size = 1 + np.abs(point)
        scaled = jacobian * size / np.where(rounding > 0, rounding, 1)[:, None]
        sharpness = np.linalg.svd(scaled, compute_uv=False)[-1]
        radius = 1 / np.clip(sharpness, eps ** (-1 / 3), eps ** (-1 / 2))
        left = left[(np.abs(trials.point[left] - point) > radius * size).any(1)]
    return np.sort(np.array(kept, int))


def _stability(jacobians: np.ndarray, is_field: bool) -> tuple[np.ndarray, np.ndarray]:
    """The ordered eigenvalues, and whether all decay by more than rounding could explain."""
    values = np.linalg.eigvals(jacobians.astype(np.float64)) + (0 if is_field else 1)
    growth = values.real if is_field else np.abs(values) - 1
    margin = _ROUNDING * float(np.finfo(jacobians.dtype).eps) * np.abs(values)
    ordered = np.take_along_axis(values, np.argsort(-growth, axis=1, kind="stable"), 1)
    stable = np.asarray((growth < -margin).all(1))
    return ordered.astype(np.result_type(jacobians, np.complex64)), stable
