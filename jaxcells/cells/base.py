"""The options, params and initial state that the built-in cells and fields share."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells.core.checks import check_count, check_flag
from jaxcells.core.initializers import check_initializers, draw_gates
from jaxcells.core.stateful import Stateful
from jaxcells.core.types import DType, GateInitializers, Params, Shape, State

# The names that Lux gives a trained initial state.
_TRAINED = {"h": "hidden_state", "c": "memory"}


@dataclasses.dataclass(frozen=True, repr=False)
class RNNCellBase(Stateful):
    """`hidden_size` units, whose weights come in one block for each gate."""

    input_size: int
    hidden_size: int
    _: dataclasses.KW_ONLY
    use_bias: bool = True
    init_weight: GateInitializers = None
    init_recurrent_weight: GateInitializers = None
    init_bias: GateInitializers = None
    train_state: bool = False

    _state_type: ClassVar[Any] = None  # a NamedTuple, or None for a bare array

    def __post_init__(self) -> None:
        check_count(self, input_size=self.input_size, hidden_size=self.hidden_size)
        self._check_shared_options()

    def _check_shared_options(self) -> None:
        for field in dataclasses.fields(self):
            if field.type is bool:
                check_flag(self, **{field.name: getattr(self, field.name)})
        for name, gates in self._gate_counts().items():
            if isinstance(init := getattr(self, name), list):
                object.__setattr__(self, name, init := tuple(init))
            if init is not None and not gates:
                raise ValueError(f"{type(self).__name__}: got {name}, but has no such weight.")
            check_initializers(self, name, init, gates)

    def init(self, key: Array, dtype: DType = jnp.float32) -> Params:
        """Draw the params."""
        params = self._draw(key, dtype)
        if self.train_state:
            shapes = self._state_shapes().items()
            params |= {_trained_name(part): jnp.zeros(shape, dtype) for part, shape in shapes}
        return params

    def init_state(self, params: Params, x: Array | None = None) -> State:
        """The initial state: zeros, or with `train_state` the arrays in `params`."""
        parts = [
            params[_trained_name(part)] if self.train_state else jnp.zeros(shape, jnp.float32)
            for part, shape in self._state_shapes().items()
        ]
        return self._state_from(parts)

    @property
    def _gates(self) -> int:
        return 1

    def _gate_counts(self) -> dict[str, int]:
        """How many blocks each initialiser option draws."""
        return dict.fromkeys(("init_weight", "init_recurrent_weight", "init_bias"), self._gates)

    def _state_shapes(self) -> dict[str, Shape]:
        parts = self._state_type._fields if self._state_type else ("h",)
        return dict.fromkeys(parts, (self.hidden_size,))

    def _state_from(self, parts: list[Array]) -> State:
        return self._state_type(*parts) if self._state_type else parts[0]

    def _block(self, key: Array, dtype: DType, option: str, *columns: int) -> Array:
        """A weight with so many columns, or a bias, drawn by the initialiser called `option`."""
        shape, gates = (self.hidden_size, *columns), self._gate_counts()[option]
        return draw_gates(key, getattr(self, option), gates, shape, dtype, self.hidden_size)

    def _draw(self, key: Array, dtype: DType) -> dict[str, Array]:
        """The params other than a trained state; by default those of Lux and PyTorch."""
        keys = jax.random.split(key, 4)
        params = {"weight_ih": self._block(keys[0], dtype, "init_weight", self.input_size)}
        if self.use_bias:
            params["bias_ih"] = self._block(keys[2], dtype, "init_bias")
        if self._gate_counts()["init_recurrent_weight"]:
            width = self._state_shapes()["h"][0]
            params["weight_hh"] = self._block(keys[1], dtype, "init_recurrent_weight", width)
            if self.use_bias:
                params["bias_hh"] = self._block(keys[3], dtype, "init_bias")
        return params


def _trained_name(part: str) -> str:
    return _TRAINED.get(part, f"initial_{part}")


def affine(params: Params, suffix: str, x: Array, rows: slice = slice(None)) -> Array:
    """`weight_<suffix>[rows] @ x`, plus `bias_<suffix>[rows]` if there is one."""
    product = x @ params[f"weight_{suffix}"][rows].T
    bias = params.get(f"bias_{suffix}")
    return product if bias is None else product + bias[rows]
