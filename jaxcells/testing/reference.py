"""The solves that `check_solve` compares. Results are real arrays, with a row for each time."""

import contextlib
import functools
import gc
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcells.core.placement import common_dtype, real_dtype, widened
from jaxcells.core.types import PyTree
from jaxcells.linalg.ravel import Layout
from jaxcells.ode.methods.tsit5 import Tsit5
from jaxcells.ode.options import atol_vector
from jaxcells.ode.solve import solve
from jaxcells.testing.compare import CheckFailed
from jaxcells.testing.inputs import Inputs, consistent
from jaxcells.testing.trial import quick_jit

_DEFAULTS = {name: p.default for name, p in inspect.signature(solve).parameters.items()}
_STOPS, _TIGHTER, _SMALLEST_RTOL, _MAX_STEPS, _PULLBACKS = 2000, 1e-5, 1e-13, 200_000, 128


@contextlib.contextmanager
def tracing_in_float64() -> Iterator[None]:
    """Turn x64 on, for tracing functions that are also traced with it off.

    JAX remembers the dtype that it gave a NumPy array for as long as any trace holds that array,
    even across a change of x64. So no trace may outlive the change, in either direction.
    """

    def forget() -> None:
        if jnp.result_type(float) != jnp.float64:
            jax.clear_caches()
            gc.collect()

    forget()
    try:
        with jax.enable_x64(True):
            yield
    finally:
        forget()


class Solves:
    """One problem: the solve as it was asked for, variants of it, and a float64 reference."""

    def __init__(
        self, f: Callable[..., PyTree], y0: PyTree, ts: Any, args: PyTree, options: dict[str, Any]
    ) -> None:
        self.f, self.ts, self.options = f, ts, options | {"throw": False}
        self.inputs, self.layout = Inputs.of(y0, args), Layout.of(y0)
        self.dtype = widened(real_dtype(common_dtype(y0)))
        self.eps = float(jnp.finfo(real_dtype(common_dtype(y0))).eps)
        self.origin = np.zeros(len(self.inputs.names))
        self.rtol = max(float(self.option("rtol")), 8 * self.eps)
        self.atol = np.asarray(
            atol_vector("solve", self.option("atol"), self.layout, self.dtype), float
        )
        stops = self.option("stops")
        self.stops = np.asarray([] if stops is None else stops, float)
        self.ties = np.zeros((len(self.stops), len(self.origin)))

        # The shares are uneven, so that no added time is a round number, where `f` may jump.
        saves, early = np.asarray(ts, float), np.geomspace(1e-9, 1 / _STOPS, 20)
        shares = np.append(0.3 * early, (np.arange(_STOPS) + 0.382) / _STOPS)
        self.span = saves[-1] - saves[0]
        self.added = saves[0] + self.span * shares
        times = np.append(saves, self.added)
        order = np.argsort(np.sign(self.span) * times, kind="stable")
        self.grid, self.saves = times[order], np.argsort(order)[: len(saves)]

    def option(self, name: str) -> Any:
        """An option of `solve`, as given or by default."""
        return self.options.get(name, _DEFAULTS[name])

    def names(self) -> list[str]:
        """The name of each column of a result."""
        paths = [jax.tree_util.keystr(p) for p, _ in jax.tree.leaves_with_path(self.inputs.tree[0])]
        parts = [
            ([f"y{path}{list(index) or ''}" for index in np.ndindex(shape)], flag)
            for path, shape, flag in zip(
                paths, self.layout.shapes, self.layout.complex, strict=True
            )
        ]
        imaginary = [f"Im {name}" for names, flag in parts if flag for name in names]
        return ["Re " * flag + name for names, flag in parts for name in names] + imaginary

    def _solve(self, y0: PyTree, ts: Any, args: PyTree, options: dict[str, Any]) -> Array:
        solution = solve(self.f, y0, ts, args, **options)
        dtype = widened(real_dtype(common_dtype(y0)))
        ys = jax.vmap(lambda y: self.layout.ravel(y, dtype))(solution.ys)
        return jnp.where(solution.ok, ys, jnp.nan)

    def _start(self, amounts: Array) -> tuple[PyTree, PyTree]:
        y0, args = self.inputs.at(amounts, widen=True)
        return consistent(self.f, self.grid[0], y0, args, self.option("mass_matrix")), args

    def _atol_tree(self, atol: Any) -> PyTree:
        return jax.tree.map(jnp.real, self.layout.unravel(jnp.asarray(atol)))

    def _adaptive(self) -> dict[str, PyTree]:
        """The options, with a method that can do without `fixed_steps`."""
        return self.options | ({} if self.option("method").adaptive else {"method": Tsit5()})

    def _traced_reference(self, amounts: Array, stops: Array, rtol: Array, atol: Array) -> Array:
        dropped = ["jac", "fixed_steps", "dt0", "adjoint"]
        dropped += ["method"] * self.option("method").implicit
        options = {name: value for name, value in self._adaptive().items() if name not in dropped}
        options |= {
            "rtol": rtol,
            "atol": self._atol_tree(atol),
            "max_steps": max(_MAX_STEPS, 20 * self.option("max_steps")),
            "stops": stops,
        }
        y0, args = self._start(amounts)
        # A copy, since the compiled reference outlives `tracing_in_float64`.
        return self._solve(y0, self.grid.copy(), args, options)

    def _all_stops(self, amounts: np.ndarray) -> np.ndarray:
        return np.concatenate([self.added, self.stops, self.stops + self.ties @ amounts])

    def reference(self, amounts: np.ndarray) -> np.ndarray:
        """The reference on the grid, for changed inputs. It is NaN if the solve fails."""
        with jax.enable_x64(True):
            return np.asarray(self._reference(amounts, self._all_stops(amounts), *self.tight))

    def settle_reference(self) -> np.ndarray:
        """Find tolerances that the reference can meet, `self.tight`, and return its values.

        This and `tie_inputs` need `tracing_in_float64`.
        """
        example = self.origin, self._all_stops(self.origin), np.float64(1), self.atol
        self._reference = quick_jit(self._traced_reference).lower(*example).compile()  # type: ignore[attr-defined]
        rtol = min(self.rtol, 1e-3)
        for factor in _TIGHTER * np.array([1, 30, 1000]):
            self.tight = np.maximum(factor * rtol, _SMALLEST_RTOL), factor * self.atol
            if np.isfinite((ys := self.reference(self.origin))[0]).all():
                break
        else:
            raise CheckFailed(
                "check_solve: the solve succeeds, but a tighter one with many stops fails. Either "
                "the steps pass over a singularity of f, or f is noisy, or it is too stiff for "
                "this method. To see where, solve with 100 times smaller rtol and atol, and "
                "without fixed_steps or jac."
            )
        # A component that stays far below atol needs a smaller one to have any digits.
        peaks, before = np.nanmax(abs(ys), 0), self.tight
        small = (peaks > 0) & (rtol * peaks < self.atol / 100)
        if small.any():
            atol = np.where(small, np.maximum(rtol * peaks, 1e-6 * self.atol), self.atol)
            self.tight = before[0], factor * atol
            if np.isfinite((finer := self.reference(self.origin))[0]).all():
                return finer
            self.tight = before
        return ys

    def tie_inputs(self, ys: np.ndarray) -> None:
        """Make the algebraic part of `y0`, and a stop that is an entry of `args`, follow along."""

        def slope(t: float, y: np.ndarray, amounts: np.ndarray) -> np.ndarray:
            args = self.inputs.at(amounts, widen=True)[1]
            value = self.f(jnp.asarray(t), self.layout.unravel(jnp.asarray(y)), args)
            return np.asarray(self.layout.ravel(value, jnp.float64))

        equal = np.isclose(abs(self.stops)[:, None], self.inputs.sizes, 1e-6, 0)
        for stop, index in np.argwhere(equal):
            t, unit = self.stops[stop], np.eye(len(self.origin))[index]
            y = ys[abs(self.grid - t).argmin()]
            # Across a jump, a difference does not shrink with the step.
            short, long = (
                abs(slope(t, y, h * unit) - slope(t, y, -h * unit))
                for h in (abs(t) or 1) * np.array([2e-6, 2e-4])
            )
            self.ties[stop, index] = (short > long / 2).any()
        if self.option("mass_matrix") is not None:
            tangents = quick_jit(jax.jacfwd(lambda a: self._start(a)[0]))(self.origin)
            leaves = enumerate(jax.tree.leaves(tangents))
            self.inputs.directions.update(
                {place: np.moveaxis(np.asarray(leaf), -1, 0) for place, leaf in leaves}
            )

    def _values(self, ts: Any, options: dict[str, Any], amounts: Array) -> Array:
        y0, args = self.inputs.at(amounts)
        if self.ties.any() and options.get("adjoint") is None:
            stops = jnp.asarray(options["stops"], amounts.dtype)
            moves = jnp.matmul(self.ties, amounts, precision="highest").astype(stops.dtype)
            options = options | {"stops": stops.at[: len(moves)].add(moves)}
        return self._solve(y0, ts, args, options)

    def _derivatives(self, ts: Any, options: dict[str, Any], amounts: Array) -> tuple[Array, Any]:
        """∂values/∂amounts, and the entries of the values for which it was taken."""
        values = functools.partial(self._values, ts, options)
        if options.get("adjoint") is None:
            try:
                return jax.jacfwd(values)(amounts), True
            except TypeError:  # A `custom_vjp` in `f` has no forward mode.
                pass
        ys, pullback = jax.vjp(values, amounts)
        order = np.random.default_rng(0).permutation(ys.size)
        rows = order[np.argsort(order < ys.size - ys.shape[1], kind="stable")][:_PULLBACKS]
        taken = jax.lax.map(
            lambda row: pullback(jax.nn.one_hot(row, ys.size, dtype=ys.dtype).reshape(ys.shape))[0],
            rows,
        )
        matrix = jnp.zeros((ys.size, len(amounts)), taken.dtype).at[rows].set(taken)
        return matrix.reshape(*ys.shape, -1), np.isin(np.arange(ys.size), rows).reshape(ys.shape)

    def values(self, **changes: Any) -> np.ndarray:
        """The values at the saves, with some options changed. They are NaN if the solve fails."""
        run = quick_jit(functools.partial(self._values, self.ts, self.options | changes))
        return np.asarray(run(self.origin.astype(self.dtype)), float)

    def derivatives(self, **changes: Any) -> tuple[np.ndarray, np.ndarray]:
        """The derivatives `(saves, components, directions)`, and which rows of them are known."""
        run = quick_jit(functools.partial(self._derivatives, self.ts, self.options | changes))
        matrix, known = run(self.origin.astype(self.dtype))
        return np.asarray(matrix, float), np.asarray(known)

    def variants(self, index: int | None) -> Callable[[float, np.ndarray], np.ndarray]:
        """Adaptive solves on the grid, or their derivatives along direction `index`.

        The result takes a factor for the tolerances, and which of the added times are stops.
        """
        options = self._adaptive() | dict.fromkeys(["fixed_steps", "adjoint", "jac"])
        options["max_steps"] = max(_MAX_STEPS, self.option("max_steps"))

        @quick_jit
        def run(amounts: Array, factor: Array, stops: Array) -> Array:
            atol = self._atol_tree(factor * self.atol)
            changed = options | {"rtol": factor * self.rtol, "atol": atol, "stops": stops}
            if index is None:
                return self._values(self.grid, changed, amounts)
            matrix, known = self._derivatives(self.grid, changed, amounts)
            return jnp.where(known, matrix[..., index], jnp.nan)

        def variant(factor: float, chosen: np.ndarray) -> np.ndarray:
            stops = np.append(self.stops, np.where(chosen, self.added, self.grid[0] - self.span))
            return np.asarray(run(self.origin.astype(self.dtype), factor, stops), float)

        return variant
