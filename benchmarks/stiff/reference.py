"""Tight solutions and derivatives by SciPy's LSODA, and the measures of error against them."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from scipy.integrate import odeint

from benchmarks.stiff.problems import Problem

BATCH, CHECKED, DIRECTIONS = 256, 4, 4


def starts(problem: Problem) -> np.ndarray:
    """A batch of initial states: `y0`, then others up to 10% above it."""
    shifts = np.random.default_rng(0).uniform(0, 0.1, (BATCH, problem.y0.size))
    shifts[0] = 0
    return problem.y0 + shifts * _size(problem, problem.y0)


@functools.cache
def saved(problem: Problem, member: int = 0) -> np.ndarray:
    """The saved states from one of `starts`, on the NumPy version of the equations."""
    y0 = starts(problem)[member]
    tight, check = (_lsoda(problem, y0, problem.args, rtol) for rtol in (1e-13, 1e-12))
    _require(problem, _distance(problem, check, tight), 1e-8)
    return tight


def state_error(problem: Problem, results: Any) -> float:
    """The largest error, in units of `scale + |reference|`. Of a batch, `CHECKED` members count."""
    members = enumerate(np.atleast_2d(results)[:CHECKED])
    return float(np.max([_distance(problem, y, saved(problem, index)) for index, y in members]))


def loss_weights(problem: Problem) -> np.ndarray:
    """The loss is these times the saved states, so that small components count like large ones."""
    sizes = _size(problem, saved(problem))
    return np.random.default_rng(1).uniform(0.5, 1.5, sizes.size) / sizes


def gradient_error(problem: Problem, gradient: Any) -> float:
    """The relative error of the loss's gradient, along a few random directions."""
    directions, exact = slopes(problem)
    flat = _flat(gradient)
    found = [flat @ _flat(each if problem.vary_y0 else each[1]) for each in directions]
    return float(np.linalg.norm(found - exact) / np.linalg.norm(exact))


@functools.cache
def slopes(problem: Problem) -> tuple[list[Any], np.ndarray]:
    """Random relative changes of `(y0, args)`, and the loss's derivative along each.

    They are central differences of order 4, and one is checked with twice the step.
    """
    rng, inputs = np.random.default_rng(2), (problem.y0, problem.args)
    sizes = problem.vary_y0 * _size(problem, problem.y0), problem.args
    directions = [
        jax.tree.map(lambda x: x * rng.normal(size=x.shape), sizes) for _ in range(DIRECTIONS)
    ]

    @functools.cache
    def loss(index: int, step: float) -> float:
        y0, args = jax.tree.map(lambda x, dx: x + step * dx, inputs, directions[index])
        return float(loss_weights(problem) @ _lsoda(problem, y0, args, 1e-13))

    def slope(index: int, step: float) -> float:
        near, far = (loss(index, h) - loss(index, -h) for h in (step, 2 * step))
        return (8 * near - far) / (12 * step)

    step = 2e-4 if problem.stiff else 2e-5  # The MLP's flow magnifies a change the most.
    exact = np.array([slope(index, step) for index in range(DIRECTIONS)])
    _require(problem, abs(slope(0, 2 * step) - exact[0]) / np.linalg.norm(exact), 1e-7)
    return directions, exact


@functools.cache
def _jacobian(problem: Problem) -> Callable[..., Any]:
    # It serves only Newton's iteration, which on ROBER fails with SciPy's differences.
    return jax.jit(jax.jacfwd(problem.f, 1))


def _lsoda(problem: Problem, y0: np.ndarray, args: Any, rtol: float) -> np.ndarray:
    if grid := problem.grid:
        order, options = grid.narrow, {"ml": grid.bandwidth, "mu": grid.bandwidth}
    else:
        order, options = np.arange(y0.size), {"Dfun": _jacobian(problem)}
    restore = np.argsort(order)
    ys, info = odeint(
        lambda t, y, args: problem.numpy(t, y[restore], args)[order],
        y0[order],
        (0.0, *problem.times),
        (args,),
        rtol=rtol,
        atol=problem.scale * rtol,
        mxstep=10**5,
        tfirst=True,
        full_output=True,
        **options,
    )
    if info["message"] != "Integration successful.":
        raise RuntimeError(f"{problem.name}: the reference failed: {info['message']}")
    return ys[1:, restore].ravel()


def _flat(tree: Any) -> np.ndarray:
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def _require(problem: Problem, gap: float, limit: float) -> None:
    if not gap < limit:
        raise RuntimeError(f"{problem.name}: the reference has only converged to {gap:.1e}.")


def _size(problem: Problem, y: np.ndarray) -> np.ndarray:
    return problem.scale + np.abs(y)


def _distance(problem: Problem, y: np.ndarray, exact: np.ndarray) -> float:
    return float(np.max(np.abs(y - exact) / _size(problem, exact)))
