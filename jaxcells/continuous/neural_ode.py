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
from jaxcells.continuous.solving import Options, first_failure, flow, frozen_options, giving_time
from jaxcells.core.description import Description
from jaxcells.core.layer import Component, Layer
from jaxcells.core.mapping import over_axes, shared_and_own
from jaxcells.core.static import frozen_tree
from jaxcells.core.types import DType, Params
from jaxcells.layers.stateless import Stateless, as_layer

_UNIT_SPAN = 0.0, 1.0


@dataclasses.dataclass(frozen=True, repr=False, init=False)
class NeuralODE(Stateless):
    """A stateless layer that follows dy/dt = layer(y) from y(ts[0]) = x to y(ts[-1]).

    Chen, Rubanova, Bettencourt and Duvenaud (2018). It has `layer`'s params. Each sample gets its
    own step sizes. A failed solve gives NaN for that sample, or raises `SolveError` outside `jit`
    and `vmap`. For the whole trajectory, call `solve`.

    Args:
        layer: A stateless layer or a function, whose output is shaped like its input. If it names
            `t`, it is given the time.
        ts: Two times or more. A call may pass others as `ts=`, and those may be traced.
        **solve_options: Keywords of `solve`. Without stiffness, `method=Tsit5()` is far cheaper.

    Example:
        >>> layer = jc.NeuralODE(jc.Dense(2, 2, use_bias=False), ts=(0, np.pi), method=jc.Tsit5())
        >>> params = {"weight": jnp.array([[0.0, -1.0], [1.0, 0.0]])}  # a rotation
        >>> y, _ = layer(params, None, jnp.array([1.0, 2.0]))
        >>> np.allclose(y, [-1, -2], atol=0.01)  # half a turn
        True
    """

    layer: Layer | Callable[..., Array]
    solve_options: Options
    ts: tuple[float, ...] = dataclasses.field(default=_UNIT_SPAN, kw_only=True)

    def __init__(
        self, layer: Layer | Callable[..., Array], *, ts: Any = _UNIT_SPAN, **solve_options: Any
    ) -> None:
        check_drift(self, layer)
        ts = self.ts if ts is _UNIT_SPAN else ts  # A subclass may have a default of its own.
        if is_traced(ts):
            raise TypeError("NeuralODE: expected a concrete ts, got a tracer. Pass it to the call.")
        _check_times(ts)
        gaps = np.diff(np.asarray(ts, float))
        if not (np.isfinite(gaps).all() and ((gaps >= 0).all() or (gaps <= 0).all())):
            raise ValueError(f"NeuralODE: expected finite ts that run in one direction, got {ts}.")
        object.__setattr__(self, "layer", layer)
        object.__setattr__(self, "ts", frozen_tree(ts))
        object.__setattr__(self, "solve_options", frozen_options(self, solve_options))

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

    def _apply(self, params: Params, x: Array, *, ts: Any = None, **context: Any) -> Array:
        ts = self.ts if ts is None else _check_times(ts)
        samples = self._description.input.samples(x)
        shared, own = shared_and_own(self, context, samples)

        def one(x: Array, own: dict[str, Array]) -> Array:
            f = drift_function(self, as_layer(self, self.layer), shared | own)
            return flow(f, x, ts, params, self.solve_options)

        y = over_axes(one, samples.ndim)(x, own)
        if (index := first_failure(y, samples.ndim, self.solve_options)) is not None:
            one(*jax.tree.map(lambda leaf: leaf[index], (x, own)))  # Alone, it raises.
        return y

    @property
    def _inner(self) -> list[Component]:
        return [as_layer(self, self.layer)]

    def _described(self, inner: list[Description]) -> Description:
        spec = inner[0].input.of_any_sizes()
        usual = giving_time(super()._described(inner))
        stepwise = usual.stepwise and all(len(part.shape) <= 1 for part in spec.parts)
        return dataclasses.replace(usual, input=spec, stepwise=stepwise)


def _check_times(ts: Any) -> Any:
    shape = jnp.asarray(ts).shape if is_traced(ts) else np.shape(ts)
    if len(shape) != 1 or shape[0] < 2:
        raise ValueError(f"NeuralODE: expected ts to be two times or more, got shape {shape}.")
    return ts
