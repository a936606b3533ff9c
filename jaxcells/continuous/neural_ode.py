"""The neural ODE."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcells._jax.values import is_traced
from jaxcells.continuous.drift import check_drift, drift_function
from jaxcells.continuous.solving import Options, first_failure, frozen_options, giving_time, thawed
from jaxcells.continuous.trajectory import Grid, trajectory
from jaxcells.core.checks import check_flag
from jaxcells.core.description import Description
from jaxcells.core.layer import Component, Layer
from jaxcells.core.mapping import PerSample, over_axes, shared_and_own
from jaxcells.core.static import frozen_tree
from jaxcells.core.types import DType, Params
from jaxcells.layers.stateless import Stateless, as_layer
from jaxcells.ode.solve import solve

_UNIT_SPAN = 0.0, 1.0


@dataclasses.dataclass(frozen=True, repr=False, init=False)
class NeuralODE(Stateless):
    """A stateless layer that follows dy/dt = layer(y) from y(t0) = x to y(ts[-1]).

    Chen, Rubanova, Bettencourt and Duvenaud (2018). It has `layer`'s params. Each sample gets its
    own step sizes. A failed solve gives NaN for that sample, or raises `SolveError` outside `jit`
    and `vmap`.

    A call may pass `ts`, of shape `(T,)` or `(*batch, T)`, and `t0`, a scalar or `(*batch,)`, which
    defaults to the first of `ts`. Both may be traced. `ts` may end in NaN as padding: the output
    there is zero, and the last output is that at the last real time, or zero if there is none.

    Args:
        layer: A stateless layer or a function, whose output is shaped like its input. If it names
            `t`, it is given the time.
        ts: Two times or more, for a call that passes none.
        return_sequence: Whether to return y at each of `ts`, as `(*batch, T, features)`.
        **solve_options: Keywords of `solve`.

    Example:
        >>> layer = jc.NeuralODE(jc.Dense(2, 2, use_bias=False), ts=(0, np.pi))
        >>> params = {"weight": jnp.array([[0.0, -1.0], [1.0, 0.0]])}  # a rotation
        >>> y, _ = layer(params, None, jnp.array([1.0, 2.0]))
        >>> np.allclose(y, [-1, -2], atol=0.01)  # half a turn
        True
        >>> decay = jc.NeuralODE(jnp.negative, return_sequence=True)
        >>> ys, _ = decay({}, None, jnp.ones((2, 1)), ts=[[1, 2], [3, np.nan]], t0=0)
        >>> print(ys[..., 0])  # exp(−t)
        [[0.368 0.135]
         [0.05  0.   ]]
    """

    layer: Layer | Callable[..., Array]
    solve_options: Options
    ts: tuple[float, ...] = dataclasses.field(default=_UNIT_SPAN, kw_only=True)
    return_sequence: bool = dataclasses.field(default=False, kw_only=True)

    def __init__(
        self,
        layer: Layer | Callable[..., Array],
        *,
        ts: Any = _UNIT_SPAN,
        return_sequence: bool = False,
        **solve_options: Any,
    ) -> None:
        check_drift(self, layer)
        ts = self.ts if ts is _UNIT_SPAN else ts  # A subclass may have a default of its own.
        if is_traced(ts):
            raise TypeError("NeuralODE: expected a concrete ts, got a tracer. Pass it to the call.")
        if np.ndim(ts) != 1 or len(ts) < 2:
            raise ValueError(
                f"NeuralODE: expected ts to be two times or more, got shape {np.shape(ts)}. "
                "Pass each sample's own to the call."
            )
        gaps = np.diff(np.asarray(ts, float))
        if not (np.isfinite(gaps).all() and ((gaps >= 0).all() or (gaps <= 0).all())):
            raise ValueError(f"NeuralODE: expected finite ts that run in one direction, got {ts}.")
        object.__setattr__(self, "layer", layer)
        object.__setattr__(self, "ts", frozen_tree(ts))
        object.__setattr__(self, "solve_options", frozen_options(self, solve_options))
        object.__setattr__(self, "return_sequence", return_sequence)
        check_flag(self, return_sequence=self.return_sequence)

    @property
    def input_size(self) -> int:
        """That of the layer, if it declares one."""
        return self.layer.input_size  # type: ignore[union-attr]

    def init(self, key: Array, dtype: DType = jnp.float32) -> Params:
        """Draw the layer's params."""
        return as_layer(self, self.layer).init(key, dtype)

    def _call(self, params: Params, x: Array, **context: Any) -> Array:
        # Not compiled as a whole, so that concrete times keep all their digits and can raise.
        self._description.input.checked_axes(self, x)
        return self._checked_apply(params, jnp.asarray(x), **context)

    def _apply(
        self, params: Params, x: Array, *, ts: Any = None, t0: Any = None, **context: Any
    ) -> Array:
        samples, layer = self._description.input.samples(x), as_layer(self, self.layer)
        given = Grid.checked(self, self.ts if ts is None else ts, t0, samples.shape)
        shared, own = shared_and_own(self, context, samples)

        def one(x: Array, own: dict[str, Array], grid: Grid) -> Array:
            f = drift_function(self, layer, shared | own)

            def saves(x: Array, grid: Grid) -> Array:
                return solve(f, x, grid.ts, params, t0=grid.t0, **thawed(self.solve_options)).ys

            return trajectory(saves, x, grid, self.return_sequence)

        def alone(index: tuple[int, ...]) -> Array:
            sample, keywords = jax.tree.map(lambda leaf: leaf[index], (x, own))
            return one(sample, keywords, given.of_sample(index))

        reads_time = "t" in layer._description.keywords or "stops" in dict(self.solve_options)
        if (grid := given.for_device(autonomous=not reads_time)) is None:
            y = jnp.stack([alone(index) for index in np.ndindex(samples.shape)])
            return y.reshape(samples.shape + y.shape[1:])

        def mapped(x: Array, own: dict[str, Array], times: dict[str, Array]) -> Array:
            return one(x, own, grid._replace(**times))

        marked = {name: PerSample(part) for name, part in grid.own.items()}
        y = over_axes(mapped, samples.ndim)(x, own, shared_and_own(self, marked, samples)[1])
        if (index := first_failure(y, samples.ndim, self.solve_options)) is not None:
            alone(index)  # Alone, it raises.
        return y

    @property
    def _inner(self) -> list[Component]:
        return [as_layer(self, self.layer)]

    def _described(self, inner: list[Description]) -> Description:
        spec = inner[0].input.of_any_sizes()
        usual = giving_time(super()._described(inner))
        stepwise = usual.stepwise and all(len(part.shape) <= 1 for part in spec.parts)
        if self.return_sequence:
            return dataclasses.replace(usual, input=spec, stepwise=False)
        # As a block in a model of a series, its time is depth, and the series' t0 is not its own.
        keywords = dataclasses.replace(usual.keywords, unless_times=frozenset({"t0"}))
        return dataclasses.replace(usual, input=spec, stepwise=stepwise, keywords=keywords)
