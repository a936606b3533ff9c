"""Cells that are two affine maps followed by a function of each unit."""

import dataclasses
import functools
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxcells._jax.terms import NotUnitwise
from jaxcells._jax.values import apart
from jaxcells.cells.base import RNNCellBase, affine
from jaxcells.cells.equations import UnitEquations, unit_equations
from jaxcells.core.cell import Cell, computes_as
from jaxcells.core.checks import check_callable, check_count, name_of
from jaxcells.core.contents import cached_by_contents
from jaxcells.core.mapping import over_axes
from jaxcells.core.placement import cast, common_dtype, is_complex
from jaxcells.core.types import Params, State
from jaxcells.linalg.structured import UnitJacobian

_AFFINE = "weight_ih", "weight_hh", "bias_ih", "bias_hh"


@dataclasses.dataclass(frozen=True, repr=False)
class GatedCell(RNNCellBase, Cell):
    """The base of cells that are two affine maps and then a function of each unit.

    A subclass sets `gates`, G, and writes `update`. If that treats each unit on its own, which is
    read from its operations, the cell has a closed-form Jacobian and can run with `fused=True`.

    The state is `h`, or an instance of `state_type`: a NamedTuple whose first field is `h`. The
    output is `h`. The params are `weight_ih (G·H, I)`, `weight_hh (G·H, H)`, `bias_ih (G·H,)` and
    `bias_hh (G·H,)`; extend `init` to add others. The options are the shared ones of `RNNCell`.

    Example:
        >>> class Leaky(jc.GatedCell):
        ...     gates = 2
        ...     def update(self, params, h, from_x, from_h):
        ...         leak, value = jnp.split(from_x + from_h, 2)
        ...         return h + jax.nn.sigmoid(leak) * (jnp.tanh(value) - h)
        >>> params, h = jc.setup(jax.random.key(0), Leaky(2, 4))
        >>> params["weight_ih"].shape, Leaky(2, 4)(params, h, jnp.ones(2))[0].shape
        ((8, 2), (4,))
    """

    gates: ClassVar[int] = 1
    state_type: ClassVar[Any] = None

    def __post_init__(self) -> None:
        check_count(self, gates=self.gates)
        check_callable(self, update=self.update)
        kind = self.state_type
        if kind is not None and getattr(kind, "_fields", ())[:1] != ("h",):
            raise TypeError(
                f"{name_of(self)}: expected state_type to be a NamedTuple whose first field is h, "
                f"got {getattr(kind, '_fields', kind)!r}."
            )
        super().__post_init__()

    @abstractmethod
    def update(self, params: Params, state: State, from_x: Array, from_h: Array) -> State:
        """One sample's new state, given `weight_ih @ x + bias_ih` and `weight_hh @ h + bias_hh`."""

    @property
    def _state_type(self) -> Any:
        return self.state_type

    @property
    def _gates(self) -> int:
        return self.gates

    def step(self, params: Params, state: State, x: Array) -> tuple[Array, State]:
        """Return the output and the new state of one sample."""
        return self._step_from(params, state, affine(params, "ih", x))

    def _step_from(self, params: Params, state: State, from_x: Array) -> tuple[Array, State]:
        state = self.update(params, state, from_x, affine(params, "hh", _h(state)))
        return _h(state), state

    def _jacobian(self, params: Params, state: State, x: Array) -> UnitJacobian | None:
        return self._linearised(params, state, x, lambda weight: weight)

    def _jacobian_diagonal(self, params: Params, state: State, x: Array) -> Array | None:
        def diagonals(weight: Array) -> Array:
            return weight.reshape(self.gates, -1, self.hidden_size).diagonal(0, 1, 2).reshape(-1, 1)

        # With each gate's diagonal as its one column, that column of the result is the diagonal.
        jacobian = self._linearised(params, state, x, diagonals)
        if jacobian is None:
            return None
        own, *others = (row[part] for part, row in enumerate(jacobian.direct))
        return jnp.concatenate([own + jacobian.mixing[0][:, 0], *others])

    def _linearised(
        self, params: Params, state: State, x: Array, columns: Callable[[Array], Array]
    ) -> UnitJacobian | None:
        if is_complex(x) or isinstance(equations_of(self), str):
            return None
        from_x = affine(params, "ih", x)
        # For one sample, XLA would make a transposed copy of the weights for `affine`, and that
        # takes longer than the whole Jacobian.
        from_h = params["weight_hh"] @ _h(state) + params.get("bias_hh", 0)
        return UnitJacobian.of(
            lambda state, from_h: self.update(params, state, from_x, from_h),
            state,
            from_h,
            columns(params["weight_hh"]),
        )


@cached_by_contents
def equations_of(cell: Any) -> UnitEquations | str:
    """The equations of one of the cell's units, or why it has none."""
    if not isinstance(cell, GatedCell):
        return "it is not a GatedCell"
    if not computes_as(cell, GatedCell):
        return "it has a step or a __call__ of its own"

    def read() -> UnitEquations:
        params = jax.eval_shape(lambda: cell.init(jax.random.key(0), jnp.float32))
        state = jax.eval_shape(cell.init_state, params)
        gates, size = cell.gates, cell.hidden_size
        rows = {params[name].shape[0] for name in _AFFINE if name in params}
        if rows != {gates * size} or jax.tree.leaves(state)[0] is not _h(state):
            raise NotUnitwise("is given other weights or another state than GatedCell makes")
        return unit_equations(cell.update, params, state, gates, size)

    try:
        return apart(read)
    except NotUnitwise as error:
        return f"its update {error}"
    except Exception as error:  # It may need a mesh axis or a traced value, and work where it is.
        return f"its update cannot be traced on its own ({type(error).__name__}: {error})"


def project_inputs(params: Params, xs: Array) -> Array:
    """The part of a gated cell's step that needs no state, for `xs` with any leading axes."""
    return over_axes(functools.partial(affine, params, "ih"), xs.ndim - 1)(xs)


def step_projected(
    cell: GatedCell, params: Params, state: State, from_x: Array
) -> tuple[Array, State]:
    """The rest of the step, for a batch whose params, state and `from_x` are of one precision."""

    def one(state: State, from_x: Array) -> tuple[Array, State]:
        y, after = cell._step_from(params, state, from_x)
        return cast(y, common_dtype(state)), cell._like_state("step", after, state)

    return over_axes(one, from_x.ndim - 1)(state, from_x)


def _h(state: State) -> Array:
    return state.h if hasattr(state, "h") else state
