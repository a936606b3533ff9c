"""Derivatives against finite differences, and against each other.

Each array that the cell reads is moved along one random direction, and each array that it returns
is projected on one. That gives a small real Jacobian whatever the cell's size, which needs no
holomorphy, and in which a wrong entry names the two arrays at fault.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcells._jax.values import is_inexact
from jaxcells.core.cell import Cell
from jaxcells.core.placement import common_dtype, is_complex
from jaxcells.core.types import PyTree
from jaxcells.linalg.ravel import Layout
from jaxcells.testing.compare import Mismatch, checking, close, named_leaves, require_close
from jaxcells.testing.trial import BATCH, Trial, quick_jit, result_of

# Short steps avoid kinks; long ones rise above a solver's noise. One of them must agree.
_STEPS = (1e-6, 1e-5, 1e-7, 1e-4, 1e-3, 1e-2)


def check_derivatives(trial: Trial) -> None:
    """Check first and second derivatives with respect to the params, the state, `x` and `dt`."""
    cell, rng = trial.cell, np.random.default_rng(1)
    points = [_point(trial, (sample, -1)) for sample in range(BATCH)]
    start = _point(trial, (0, 0))
    inputs = _inexact(start)
    outputs = _inexact(trial.result((0, 0)) | {"initial state": start["state"]})
    directions = {name: _normal(rng, leaf) for name, leaf in inputs.items()}
    weights = {
        name: _normal(rng, leaf) / math.sqrt(leaf.size or 1) for name, leaf in outputs.items()
    }
    origin, along = np.zeros(len(inputs)), rng.normal(size=len(inputs))

    def projected(point: PyTree, moves: dict[str, Array], amounts: Array) -> Array:
        leaves = named_leaves(point)
        for index, name in enumerate(inputs):
            leaves[name] = leaves[name] + (amounts[index] * moves[name]).astype(leaves[name].dtype)
        moved = jax.tree.unflatten(jax.tree.structure(point), leaves.values())
        result = result_of(
            trial.call(moved["params"], moved["state"], moved["x"], moved["context"])
        )
        # An initial state may hold infinities, as a running maximum does.
        initial = jax.tree.map(
            lambda a: jnp.where(jnp.isinf(a), 0, a), cell.init_state(moved["params"])
        )
        results = named_leaves(result | {"initial state": initial})
        return jnp.stack([jnp.sum(results[name] * weights[name]).real for name in outputs])

    @quick_jit
    def derivatives(point: PyTree, moves: dict[str, Array], amounts: Array) -> dict[str, Any]:
        f = functools.partial(jax.jit(projected), point, moves)
        with checking(cell, "jvp"):
            forward, value = jax.jacfwd(lambda a: (f(a),) * 2, has_aux=True)(amounts)
        with checking(cell, "jacrev and its jvp"):
            reverse, second = jax.jvp(jax.jacrev(f), (amounts,), (along,))
        with checking(cell, "closed-form Jacobian"):
            closed = _closed_form(cell, point)
        return {"f": value, "fwd": forward, "rev": reverse, "second": second, "closed": closed}

    def require(agrees: np.ndarray, got: np.ndarray, expected: Any, kind: str) -> None:
        if len(wrong := np.argwhere(~agrees)):
            row, column = wrong[0]
            raise Mismatch(
                f"expected the {kind} of {list(outputs)[row]} along a random change of "
                f"{list(inputs)[column]} to be {expected[row, column]}, got {got[row, column]}."
            )

    def require_slope(got: np.ndarray, quotient: Callable[[float], Any], kind: str) -> None:
        tolerance = max(math.sqrt(trial.tolerance) / 10, 10 * trial.tolerance)
        agrees, best = np.zeros(got.shape, bool), np.full(got.shape, np.nan)
        for step in _STEPS:
            estimate = quotient(step)
            best = np.where(np.isnan(best), estimate, best)
            if (agrees := agrees | close(got, estimate, tolerance)).all():
                return
        require(agrees, got, best, kind)

    def check_at(point: PyTree) -> None:
        # An entry near 0 moves less, so that it keeps its sign.
        sizes = {name: np.minimum(10 * abs(leaf), 1) for name, leaf in _inexact(point).items()}
        moves = {name: directions[name] * sizes[name] for name in inputs}

        def at(amounts: np.ndarray) -> dict[str, Any]:
            return jax.device_get(derivatives(point, moves, amounts))

        def difference(part: str, direction: np.ndarray, step: float) -> np.ndarray:
            return (at(step * direction)[part] - at(-step * direction)[part]) / (2 * step)

        def columns(step: float) -> np.ndarray:
            return np.stack([difference("f", unit, step) for unit in np.eye(len(inputs))], 1)

        with checking(cell, "jvp against finite differences"):
            here = at(origin)
            require_slope(here["fwd"], columns, "derivative")
        with checking(cell, "jacrev against jacfwd"):
            agrees = close(here["rev"], here["fwd"], 10 * trial.tolerance)
            require(agrees, here["rev"], here["fwd"], "derivative")
        with checking(cell, "second derivatives against finite differences"):
            require_slope(
                here["second"], lambda h: difference("fwd", along, h), "second derivative"
            )
        with checking(cell, "closed-form Jacobian against jacfwd"):
            got, expected = here["closed"]
            require_close({"_jacobian": got}, {"_jacobian": expected}, trial.tolerance)

    for point in points:
        check_at(point)
    with checking(cell, "finite gradient at the initial state"):
        fresh = {"params": trial.drawn, "state": jax.device_get(cell.init_state(trial.drawn))}
        for point in (start, start | fresh):
            gradient = np.asarray(derivatives(point, directions, origin)["rev"])
            require(
                np.isfinite(gradient), gradient, np.full(gradient.shape, "finite"), "derivative"
            )


def _point(trial: Trial, index: tuple[int, int]) -> dict[str, PyTree]:
    state, x, context = trial.inputs(index)
    return {"params": trial.params, "state": state, "x": x, "context": context}


def _inexact(tree: PyTree) -> dict[str, np.ndarray]:
    return {name: leaf for name, leaf in named_leaves(tree).items() if is_inexact(leaf)}


def _normal(rng: np.random.Generator, like: Any) -> np.ndarray:
    real, imaginary = rng.normal(size=(2, *like.shape))
    return real + 1j * imaginary if is_complex(like) else real


def _closed_form(cell: Any, point: PyTree) -> tuple[Array | None, Array | None]:
    """The cell's own ∂(new state)/∂(state) and that of `jacfwd`, if it has one of its own."""
    params, state, x = point["params"], point["state"], point["x"]
    jacobian = cell._jacobian(params, state, x) if isinstance(cell, Cell) else None
    if jacobian is None:
        return None, None
    layout, dtype = Layout.of(state), common_dtype(params, x)

    def new_state(vector: Array) -> Array:
        return layout.ravel(cell(params, layout.unravel(vector), x)[1], dtype)

    return jacobian.matrix(), jax.jacfwd(new_state)(layout.ravel(state, dtype))
