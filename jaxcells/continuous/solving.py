"""What the layers that call the solver share."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcells._jax.values import concrete_or_none, is_traced
from jaxcells.cells.timed import TimedCell
from jaxcells.core.calling import checked_context
from jaxcells.core.checks import name_of
from jaxcells.core.description import Description
from jaxcells.core.mapping import PerSample, shared_and_own
from jaxcells.core.placement import widened
from jaxcells.core.stateful import prepared_dtype
from jaxcells.core.static import frozen_tree, thawed_tree
from jaxcells.core.types import DType, Params, PyTree, State
from jaxcells.ode.options import Options as SolveOptions
from jaxcells.ode.options import as_times
from jaxcells.ode.solve import DEFAULTS, solve
from jaxcells.ode.times import padded_with_inf

Options: TypeAlias = tuple[tuple[str, Any], ...]

_ARRAYS = ("atol", "stops", "mass_matrix", "jac_sparsity")


def frozen_options(owner: object, options: dict[str, Any]) -> Options:
    """Check the keywords meant for `solve`, and make them hashable."""
    if unknown := options.keys() - DEFAULTS.keys():
        raise TypeError(
            f"{name_of(owner)}: got {sorted(unknown)}; expected some of {list(DEFAULTS)}."
        )
    if is_traced(options):
        raise TypeError(f"{name_of(owner)}: expected concrete options, got a tracer.")
    SolveOptions(owner=name_of(owner), **DEFAULTS | options)
    return tuple((name, frozen_tree(value)) for name, value in sorted(options.items()))


def thawed(options: Options) -> dict[str, Any]:
    """The keywords for `solve`."""
    return {name: thawed_tree(value) if name in _ARRAYS else value for name, value in options}


def flow(
    f: Callable[..., PyTree],
    y0: PyTree,
    ts: Any,
    args: Any,
    options: Options,
    t0: float | None = None,
) -> PyTree:
    """The solution at `ts[-1]`, which is NaN if the solve fails."""
    # There is no padding here, so NaN is a bad time, as `inf` is.
    ts = padded_with_inf(as_times("solve", "ts", ts))
    return jax.tree.map(lambda ys: ys[-1], solve(f, y0, ts, args, t0=t0, **thawed(options)).ys)


def first_failure(result: Array, rank: int, options: Options) -> tuple[int, ...] | None:
    """The index of a sample whose solve failed, if the result is concrete and failures raise."""
    values = None if dict(options).get("throw") is False else concrete_or_none(jnp.isnan(result))
    if values is None or not values.any():
        return None
    return tuple(np.argwhere(values)[0][:rank].tolist())


def giving_time(description: Description) -> Description:
    """That of a layer whose solver tells the right-hand side its `t`, so that no caller may."""
    return dataclasses.replace(description, keywords=description.keywords.changed(remove=("t",)))


class SolvingCell(TimedCell):
    """A timed cell that solves an ODE for each sample."""

    solve_options: Options

    def __call__(
        self, params: Params, state: State, x: Array, **context: Any
    ) -> tuple[Array, State]:
        """Take one step of duration `dt` (default 1); return `(y, state)`."""
        y, after = super().__call__(params, state, x, **context)
        spec = self._description.input
        if (index := first_failure(y, len(spec.axes(x)), self.solve_options)) is not None:
            # A compiled batch cannot raise, so run that sample on its own to hear why it failed.
            params, state, x = self._prepare(params, state, jax.tree.map(jnp.asarray, x))
            context = {"dt": 1.0} | checked_context(self, context)
            dt = self._as_time(context["dt"], prepared_dtype(params, state, x))
            context["dt"] = PerSample(jnp.broadcast_to(dt, spec.axes(x)))
            shared, own = shared_and_own(self, context, spec.samples(x))
            state, x, own = jax.tree.map(lambda leaf: leaf[index], (state, x, own))
            self.step(params, state, x, **shared, **own)
        return y, after

    def _described(self, inner: list[Description]) -> Description:
        return giving_time(super()._described(inner))

    def _as_time(self, time: Any, dtype: DType) -> Array:
        return super()._as_time(time, widened(dtype))

    def _flow(self, f: Callable[..., PyTree], y0: PyTree, dt: Array, args: Any) -> PyTree:
        return flow(f, y0, jnp.expand_dims(dt, 0), args, self.solve_options, t0=0.0)
