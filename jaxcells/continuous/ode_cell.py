"""A field as a timed cell."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxcells.continuous.field import Field, FieldFunction, check_field
from jaxcells.continuous.solving import Options, SolvingCell, frozen_options
from jaxcells.core.description import Description
from jaxcells.core.types import DType, Params, State
from jaxcells.layers.hidden import hidden_of


@dataclasses.dataclass(frozen=True, repr=False, init=False)
class ODECell(SolvingCell):
    """A timed cell that integrates a field for `dt` while it holds `x`, and outputs the new `h`.

    It has the field's params and state. Each sample gets its own step sizes and its own Jacobian.
    A failed solve gives NaN for that sample, or raises `SolveError` outside `jit`, `vmap` and
    `Recurrence`. In a `Recurrence`, `xs[k]` is held over the interval that *ends* at `times[k]`,
    so `times` needs `t0`.

    Args:
        field: The field. If it names `t`, that runs from 0 to `dt`.
        **solve_options: Keywords of `solve`, such as `method`, `rtol` or `fixed_steps`.

    Example:
        >>> field = jc.CTRNN(1, 1, use_bias=False, train_tau=False)  # to be dh/dt = x − h
        >>> params = {"weight_ih": jnp.ones((1, 1)), "weight_hh": jnp.zeros((1, 1))}
        >>> model = jc.Recurrence(jc.ODECell(field))
        >>> ys, _ = model(params, None, jnp.ones((3, 1)), times=jnp.array([1, 2, 5]), t0=0.0)
        >>> print(ys[:, 0])  # 1 − exp(−t)
        [0.632 0.865 0.993]
    """

    field: Field
    solve_options: Options

    def __init__(self, field: Field, **solve_options: Any) -> None:
        check_field("ODECell", field)
        object.__setattr__(self, "field", field)
        object.__setattr__(self, "solve_options", frozen_options(self, solve_options))

    @property
    def input_size(self) -> int:
        """That of the field."""
        return self.field.input_size

    def init(self, key: Array, dtype: DType = jnp.float32) -> Params:
        """Draw the field's params."""
        return self.field.init(key, dtype)

    def init_state(self, params: Params, x: Array | None = None) -> State:
        """The field's initial state."""
        return self.field.init_state(params, x)

    def step(
        self, params: Params, state: State, x: Array, *, dt: Any = 1.0, **context: Any
    ) -> tuple[Array, State]:
        """Return the output and the new state of one sample."""
        state = self._flow(FieldFunction(self.field, x, context), state, dt, params)
        return hidden_of(self.field, state), state

    def _described(self, inner: list[Description]) -> Description:
        return dataclasses.replace(super()._described(inner), needs_t0=True)
