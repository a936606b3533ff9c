"""The neural controlled differential equation."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells.continuous.drift import check_drift
from jaxcells.continuous.solving import Options, SolvingCell, flow, frozen_options
from jaxcells.core.calling import context_for
from jaxcells.core.checks import check_choice, check_count, check_shape
from jaxcells.core.description import Description
from jaxcells.core.layer import Component, Layer
from jaxcells.core.placement import select
from jaxcells.core.serving import serialisable
from jaxcells.core.types import DType, Params
from jaxcells.layers.dense import Dense
from jaxcells.layers.stateless import as_layer

# The first step to try, as a share of the interval. A cubic does its sharpest turn in the first
# third, and one step over all of it is usually rejected.
_FIRST_STEPS = {"cubic": 1 / 3, "linear": 1.0}
_MAX_STEPS = 512  # A gradient makes room for this many in every interval.
_FEW_CHANNELS = 8  # Up to here, a sum of columns is used: it joins the operations around it.


@serialisable
class CDEState(NamedTuple):
    """The output `h`, the last input and the path's slope there, and which of those are known."""

    h: Array
    x: Array
    slope: Array
    known: Array  # 0: nothing yet; 1: h and x; 2: the slope too


@dataclasses.dataclass(frozen=True, repr=False, init=False)
class CDECell(SolvingCell):
    """A timed cell, the neural CDE (Kidger, Morrill, Foster and Lyons 2020).

        h = W x + b         at the first step
        dh = layer(h) dX    from each step to the next

    X is the `Path` through the inputs, and no step depends on a later input. A NaN in `x` holds its
    channel's last value, which is 0 before the first. No time channel is added: without one, `h`
    moves only while the input does. A step with `dt = 0` takes in `x` along a straight line, and
    leaves the slope as it was.

    The output is `h`. The state has the fields `h (H,)`; `x (I,)` and `slope (I,)`, where the path
    ended; and `known ()`, which is 0 before the first step, 1 while there is no slope, and then 2.
    The params are `{"layer": …, "initial": …}`, the latter those of `Dense(I, H)`. Each sample gets
    its own step sizes. A failed solve gives NaN for that sample, or raises `SolveError` outside
    `jit`, `vmap` and `Recurrence`.

    Args:
        input_size: I, the number of channels.
        hidden_size: H, the number of units.
        layer: A stateless layer or a function, from `h` to H·I numbers, which are read as a matrix
            `(H, I)`. If it names `t`, that runs from 0 to `dt`.
        kind: `"cubic"` or `"linear"`, as for `Path`. A linear path gives the same `h` for any `dt`.
        **solve_options: Keywords of `solve`. Each interval is solved from 0 to 1, so `dt0` and
            `stops` are shares of it, and `max_steps`, by default 512, applies to each.

    Example:
        >>> cell = jc.CDECell(1, 1, lambda h: h, kind="linear", rtol=1e-5)
        >>> params, state = jc.setup(jax.random.key(0), cell)
        >>> ys, _ = jc.Recurrence(cell)(params, state, jnp.array([[0.0], [-1.0], [-2.0]]))
        >>> print(ys[:, 0] / ys[0, 0])  # dh = h dX, so h grows as exp(X).
        [1.    0.368 0.135]
    """

    input_size: int
    hidden_size: int
    layer: Layer | Callable[..., Array]
    solve_options: Options
    kind: str = dataclasses.field(default="cubic", kw_only=True)

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        layer: Layer | Callable[..., Array],
        *,
        kind: str = "cubic",
        **solve_options: Any,
    ) -> None:
        check_count(self, input_size=input_size, hidden_size=hidden_size)
        object.__setattr__(self, "kind", kind)
        check_choice(self, "kind", self.kind, tuple(_FIRST_STEPS))
        check_drift(self, layer)
        vars(self).update(input_size=input_size, hidden_size=hidden_size, layer=layer)
        object.__setattr__(self, "solve_options", frozen_options(self, solve_options))

    def init(self, key: Array, dtype: DType = jnp.float32) -> Params:
        """Draw the params of the layer, and of the map from the first input to `h`."""
        keys = jax.random.split(key)
        return {
            "layer": self._layer.init(keys[0], dtype),
            "initial": self._initial.init(keys[1], dtype),
        }

    def init_state(self, params: Params, x: Array | None = None) -> CDEState:
        """The initial state, in which nothing has been observed."""
        shapes = (self.hidden_size,), (self.input_size,), (self.input_size,), ()
        return CDEState(*(jnp.zeros(shape, jnp.float32) for shape in shapes))

    def step(
        self, params: Params, state: CDEState, x: Array, *, dt: Any = 1.0, **context: Any
    ) -> tuple[Array, CDEState]:
        """Return the output and the new state of one sample."""
        fresh, sloped = state.known.real < 0.5, state.known.real > 1.5
        x = select(jnp.isnan(x), state.x, x)
        h = select(fresh, self._initial(params["initial"], None, x)[0], state.h)
        change = select(fresh, 0, x - state.x)
        bend = select(sloped, state.slope * dt.astype(x.dtype) - change, 0)

        def f(s: Array, h: Array, own: Params) -> Array:
            velocity = change
            if self.kind == "cubic":
                velocity += bend * ((1 - s) * (1 - 3 * s)).astype(x.dtype)
            return _product(self._matrix(own, h, context | {"t": s * dt}), velocity)

        h = flow(f, h, (0.0, 1.0), params.get("layer", {}), self._flow_options)
        moved = ~fresh & (dt > 0)
        slope = select(moved, change / select(moved, dt, 1).astype(x.dtype), state.slope)
        known = select(moved | sloped, 2, jnp.ones_like(state.known))
        return h, CDEState(h, x, slope, known)

    def _matrix(self, params: Params, h: Array, context: dict[str, Any]) -> Array:
        shape = self.hidden_size, self.input_size
        output = self._layer(params, None, h, **context_for(self._layer, context))[0]
        check_shape(self, f"{self.layer!r} to give an output", output, (math.prod(shape),), shape)
        return output.reshape(shape)

    @property
    def _flow_options(self) -> Options:
        options: dict[str, Any] = {"max_steps": _MAX_STEPS} | dict(self.solve_options)
        if options.get("fixed_steps") is None and options.get("dt0") is None:
            options["dt0"] = _FIRST_STEPS[self.kind]
        return tuple(options.items())

    @property
    def _layer(self) -> Layer:
        return as_layer(self, self.layer)

    @property
    def _initial(self) -> Dense:
        return Dense(self.input_size, self.hidden_size)

    @property
    def _inner(self) -> list[Component]:
        return [self._layer]

    def _described(self, inner: list[Description]) -> Description:
        # With NaN the path stands still. A leap to 0 could take the solver many steps.
        return dataclasses.replace(super()._described(inner), filler=math.nan)


def _product(matrix: Array, vector: Array) -> Array:
    if len(vector) > _FEW_CHANNELS:
        return matrix @ vector
    terms = map(jnp.multiply, jnp.unstack(matrix, axis=1), jnp.unstack(vector))
    return functools.reduce(jnp.add, terms)
