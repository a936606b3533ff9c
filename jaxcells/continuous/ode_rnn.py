"""The ODE-RNN."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells._jax.failed import failed_unless
from jaxcells.continuous.drift import check_drift, drift_function
from jaxcells.continuous.solving import Options, SolvingCell, frozen_options
from jaxcells.core.checks import check_flag
from jaxcells.core.description import Description
from jaxcells.core.layer import Component, Layer
from jaxcells.core.placement import filled_unless
from jaxcells.core.types import DType, Params, State
from jaxcells.layers.checks import check_sized_cell
from jaxcells.layers.container import child_context
from jaxcells.layers.hidden import hidden_of, with_hidden
from jaxcells.layers.stateless import as_layer


@dataclasses.dataclass(frozen=True, repr=False, init=False)
class ODERNNCell(SolvingCell):
    """A timed cell: `h` flows for `dt`, and then a cell takes in `x` (Rubanova et al. 2019).

        dh/dt = drift(h)    for t from 0 to dt
        y, state′ = cell(state with that h, x)

    The state is the cell's, of which only `h` flows, and the params are `{"cell": …, "drift": …}`.
    Each sample gets its own step sizes. A failed solve gives NaN for that sample, or raises
    `SolveError` outside `jit`, `vmap` and `Recurrence`.

    Args:
        cell: A cell whose state is `h` or has a field `h`. If it is timed, it too gets `dt`.
        drift: A stateless layer or a function, from `h` to its rate of change. If it names `t`,
            that runs from 0 to `dt`.
        update_first: Whether the cell takes in `x` first, and its new `h` then flows for `dt`. The
            output is the flowed `h`, and the cell's own is not used. With an `LSTMCell` this is
            the ODE-LSTM of Lechner and Hasani (2020), as in their PyTorch code. In a `Recurrence`,
            `dt` is still the gap before a stamp, so without `t0` the first step does not flow.
        **solve_options: Keywords of `solve`.

    Example:
        >>> gru, x = jc.GRUCell(2, 4), jnp.ones(2)
        >>> cell = jc.ODERNNCell(gru, lambda h: -h)
        >>> params, _ = jc.setup(jax.random.key(0), cell)
        >>> y, _ = cell(params, jnp.ones(4), x, dt=np.log(2))  # h halves, and then takes in x.
        >>> np.allclose(y, gru(params["cell"], jnp.full(4, 0.5), x)[0], atol=1e-3)
        True
    """

    cell: Layer
    drift: Layer | Callable[..., Array]
    solve_options: Options
    update_first: bool = dataclasses.field(default=False, kw_only=True)

    def __init__(
        self,
        cell: Layer,
        drift: Layer | Callable[..., Array],
        *,
        update_first: bool = False,
        **solve_options: Any,
    ) -> None:
        check_sized_cell(self, cell)
        check_drift(self, drift)
        object.__setattr__(self, "cell", cell)
        object.__setattr__(self, "drift", drift)
        object.__setattr__(self, "solve_options", frozen_options(self, solve_options))
        object.__setattr__(self, "update_first", update_first)
        check_flag(self, update_first=self.update_first)

    @property
    def input_size(self) -> int:
        """That of the cell."""
        return self.cell.input_size  # type: ignore[attr-defined]

    def init(self, key: Array, dtype: DType = jnp.float32) -> Params:
        """Draw the params of the cell and of the drift."""
        keys = jax.random.split(key)
        return {"cell": self.cell.init(keys[0], dtype), "drift": self._drift.init(keys[1], dtype)}

    def init_state(self, params: Params, x: Array | None = None) -> State:
        """The cell's initial state."""
        return self.cell.init_state(params.get("cell", {}), x)

    def step(
        self, params: Params, state: State, x: Array, *, dt: Any = 1.0, **context: Any
    ) -> tuple[Array, State]:
        """Return the output and the new state of one sample."""
        f = drift_function(self, self._drift, child_context(self._drift, 0, context))
        context = child_context(self.cell, 1, context | {"dt": dt})

        def flow(state: State) -> State:
            h = self._flow(f, hidden_of(self.cell, state), dt, params.get("drift", {}))
            return with_hidden(self.cell, state, h)

        def update(state: State) -> tuple[Array, State]:
            # A failed solve's NaN goes round the cell, or it would reach the weights' gradient.
            ok = _is_sound(self.cell, state)
            result = self.cell(params.get("cell", {}), filled_unless(ok, state, 0), x, **context)
            return failed_unless(ok, result, own=state)

        if not self.update_first:
            return update(flow(state))
        state = flow(update(state)[1])
        state = failed_unless(_is_sound(self.cell, state), state)
        return hidden_of(self.cell, state), state

    @property
    def _drift(self) -> Layer:
        return as_layer(self, self.drift)

    @property
    def _inner(self) -> list[Component]:
        return [self.cell, self._drift]

    def _described(self, inner: list[Description]) -> Description:
        usual = super()._described(inner)
        own_time = inner[0].keywords.named & {"t"}
        return dataclasses.replace(usual, keywords=usual.keywords.changed(add=own_time))


def _is_sound(cell: Layer, state: State) -> Array:
    return ~jnp.isnan(hidden_of(cell, state)).any()
