"""Tight solutions and derivatives, and the measures of error against them.

They are by SciPy's LSODA or, on a square or a cube, by the classical Runge-Kutta method.
"""

import functools
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from scipy.integrate import odeint

from benchmarks.stiff.problems import Problem

BATCH, CHECKED, DIRECTIONS = 256, 4, 4
KEEP: Path | None = None  # a folder that holds references from one run to the next


def _kept(compute: Callable[..., Any]) -> Callable[..., Any]:
    @functools.cache
    @functools.wraps(compute)
    def function(problem: Problem, *more: int) -> Any:
        if KEEP is None:
            return compute(problem, *more)
        if not (file := KEEP / f"{problem.name}, {compute.__name__}{list(more)}.pickle").exists():
            KEEP.mkdir(parents=True, exist_ok=True)
            file.write_bytes(pickle.dumps(compute(problem, *more)))
        return pickle.loads(file.read_bytes())

    return function


def starts(problem: Problem) -> np.ndarray:
    """A batch of initial states: `y0`, then others up to 10% above it."""
    shifts = np.random.default_rng(0).uniform(0, 0.1, (BATCH, problem.y0.size))
    shifts[0] = 0
    return problem.y0 + shifts * _size(problem, problem.y0)


@_kept
def saved(problem: Problem, member: int) -> np.ndarray:
    """The saved states from one of `starts`."""
    y0 = starts(problem)[member] if member else problem.y0
    if _is_wide(problem):
        tight, check = (np.array(_runge_kutta(problem, problem.args, z)) for z in (2.0, 2.5))
    else:
        tight, check = (_lsoda(problem, y0, problem.args, rtol) for rtol in (1e-13, 1e-12))
    _require(problem, _distance(problem, check, tight), 1e-8)
    return tight


def state_error(problem: Problem, results: Any) -> float:
    """The largest error, in units of `scale + |reference|`. Of a batch, `CHECKED` members count."""
    members = enumerate(np.atleast_2d(results)[:CHECKED])
    return float(np.max([_distance(problem, y, saved(problem, index)) for index, y in members]))


def loss_weights(problem: Problem) -> np.ndarray:
    """The loss is these times the saved states, so that small components count like large ones."""
    sizes = _size(problem, saved(problem, 0))
    return np.random.default_rng(1).uniform(0.5, 1.5, sizes.size) / sizes


def gradient_error(problem: Problem, gradient: Any) -> float:
    """The relative error of the loss's gradient, along a few random directions."""
    directions, exact = slopes(problem)
    flat = _flat(gradient)
    found = [flat @ _flat(each if problem.vary_y0 else each[1]) for each in directions]
    return float(np.linalg.norm(found - exact) / np.linalg.norm(exact))


@_kept
def slopes(problem: Problem) -> tuple[list[Any], np.ndarray]:
    """Random relative changes of `(y0, args)`, and the loss's derivative along each.

    They are central differences of order 4, and one is checked with twice the step. On a wide grid
    they are those of the Runge-Kutta steps, by forward mode.
    """
    rng, inputs = np.random.default_rng(2), (problem.y0, problem.args)
    sizes = problem.vary_y0 * _size(problem, problem.y0), problem.args
    directions = [
        jax.tree.map(lambda x: x * rng.normal(size=x.shape), sizes) for _ in range(DIRECTIONS)
    ]

    if _is_wide(problem):
        weights = loss_weights(problem)
        (gradient,) = jax.jacfwd(lambda p: weights @ _runge_kutta(problem, p, 2.0))(problem.args)
        return directions, np.array([gradient @ each[1][0] for each in directions])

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


def _is_wide(problem: Problem) -> bool:
    return problem.grid is not None and problem.grid.ndim > 1


def _runge_kutta(problem: Problem, args: Any, z: float) -> Any:
    """The last state, in steps of `z` over the spectral radius of the diffusion."""
    radius = 4 * problem.grid.ndim * problem.args[0][2] * problem.grid.intervals**2
    steps = int(problem.end * max(radius, 1500) / z)  # The reaction needs short steps too.
    h = problem.end / steps

    def step(_: Any, y: Any) -> Any:
        # A loop, or XLA would fuse each stencil into the next and compute it many times.
        def stage(carry: Any, weights: Any) -> Any:
            k = problem.f(0.0, carry[0], args)
            return (y + weights[0] * k, carry[1] + weights[1] * k), None

        table = h * np.array([[1 / 2, 1 / 6], [1 / 2, 1 / 3], [1, 1 / 3], [0, 1 / 6]])
        return jax.lax.scan(stage, (y, y), table)[0][1]

    return jax.lax.fori_loop(0, steps, step, problem.y0)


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
