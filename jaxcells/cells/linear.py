"""Cells that are linear in their state."""

import dataclasses
from abc import abstractmethod
from typing import ClassVar

import jax.numpy as jnp
from jax import Array

from jaxcells.cells.base import RNNCellBase
from jaxcells.core.cell import Cell, computes_as
from jaxcells.core.checks import check_callable, check_count, check_shape
from jaxcells.core.placement import is_complex
from jaxcells.core.types import Params
from jaxcells.linalg.structured import UnitJacobian


@dataclasses.dataclass(frozen=True, repr=False)
class LinearCell(RNNCellBase, Cell):
    """The base of cells with h′ = a h + b in each unit, where a and b depend on the input alone.

    A subclass writes `coefficients`, and `output` if the output is not `h`. With `parallel=True`
    it then runs as one associative scan.

    The state is `h`. The params are `weight_ih (G·H, I)` and `bias_ih (G·H,)`, where G is `gates`;
    extend `init` to add others. The options are the shared ones of `MinGRUCell`.

    Example:
        >>> class Smoothing(jc.LinearCell):
        ...     def coefficients(self, params, x):
        ...         return 0.5, 0.5 * x
        >>> model = jc.Recurrence(Smoothing(2, 2), parallel=True)
        >>> ys, _ = model(*jc.setup(jax.random.key(0), model), jnp.ones((3, 2)))
        >>> print(ys[:, 0])
        [0.5   0.75  0.875]
    """

    gates: ClassVar[int] = 1

    def __post_init__(self) -> None:
        check_count(self, gates=self.gates)
        check_callable(self, coefficients=self.coefficients, output=self.output)
        super().__post_init__()

    @abstractmethod
    def coefficients(self, params: Params, x: Array) -> tuple[Array, Array]:
        """a and b of one sample, each a scalar or shaped like `h`."""

    def output(self, params: Params, h: Array, x: Array) -> Array:
        """The output of one sample, given its new state."""
        return h

    def step(self, params: Params, state: Array, x: Array) -> tuple[Array, Array]:
        """Return the output and the new state of one sample."""
        a, b = self._checked_coefficients(params, x)
        h = a * state + b
        return self.output(params, h, x), h

    def _checked_coefficients(self, params: Params, x: Array) -> tuple[Array, Array]:
        a, b = self.coefficients(params, x)
        for name, value in (("a", a), ("b", b)):
            check_shape(self, f"the coefficient {name}", value, (), (self.hidden_size,))
        return jnp.broadcast_to(a, (self.hidden_size,)), b

    @property
    def _gates(self) -> int:
        return self.gates

    def _gate_counts(self) -> dict[str, int]:
        return super()._gate_counts() | {"init_recurrent_weight": 0}

    def _jacobian(self, params: Params, state: Array, x: Array) -> UnitJacobian | None:
        if is_complex(state) or not computes_as(self, LinearCell):
            return None
        a, _ = self._checked_coefficients(params, x)
        return UnitJacobian((jnp.zeros((len(a), len(a)), a.dtype),), ((a,),))
