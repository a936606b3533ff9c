"""Cells that are two affine maps followed by a function of each unit."""

import dataclasses
import functools
from abc import abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcells._jax.terms import NotUnitwise
from jaxcells._jax.values import apart
from jaxcells.cells.base import RNNCellBase, affine
from jaxcells.cells.equations import UnitEquations, unit_equations
from jaxcells.cells.normalisation import normalised
from jaxcells.core.cell import Cell, computes_as
from jaxcells.core.checks import check_callable, check_count, check_rate, name_of
from jaxcells.core.contents import cached_by_contents
from jaxcells.core.description import Description
from jaxcells.core.keywords import KEYS, Keywords
from jaxcells.core.layer import Layer
from jaxcells.core.mapping import key_for_each, key_for_shard, over_axes, over_samples
from jaxcells.core.placement import cast, common_dtype, is_complex, real_dtype, widened
from jaxcells.core.types import DType, Params, PyTree, State
from jaxcells.linalg.structured import UnitJacobian

_AFFINE = "weight_ih", "weight_hh", "bias_ih", "bias_hh"
# One sample's dropout travels among its params, so that a product inside `update` finds it too.
_GAIN = "recurrent gain"


@dataclasses.dataclass(frozen=True, repr=False)
class GatedCell(RNNCellBase, Cell):
    """The base of cells that are two affine maps and then a function of each unit.

    A subclass sets `gates`, G, and writes `update`. If that treats each unit on its own, which is
    read from its operations, the cell has a closed-form Jacobian. A `Recurrence` fuses such a
    cell, and also one whose units meet in sums over all of them.

    The state is `h`, or an instance of `state_type`: a NamedTuple whose first field is `h`. The
    output is `h`. The params are `weight_ih (G·H, I)`, `weight_hh (G·H, H)`, `bias_ih (G·H,)` and
    `bias_hh (G·H,)`; extend `init` to add others. The other options are as for `RNNCell`.

    Args:
        recurrent_dropout: The probability of dropping a unit of `h` ahead of its product (Gal and
            Ghahramani 2016), in a call with a `key`. Each sample has one mask for a whole sequence.
        layer_norm: Whether `from_x` and `from_h` are normalised, each over all gates (after Ba,
            Kiros and Hinton 2016). Their gains are `scale_ih (G·H,)` and `scale_hh (G·H,)`.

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

    _: dataclasses.KW_ONLY
    recurrent_dropout: float = 0
    layer_norm: bool = False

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
        check_rate(self, recurrent_dropout=self.recurrent_dropout)
        super().__post_init__()
        self._check_own_step()

    def _check_own_step(self) -> None:
        for name in ("recurrent_dropout", "layer_norm"):
            if getattr(self, name) and type(self).step is not GatedCell.step:
                raise ValueError(
                    f"{name_of(self)}: got {name}={getattr(self, name)!r}, which a step of its own "
                    "might leave out. Expected it to write only update, with anything else in a "
                    "Wrapper around it."
                )

    def _described(self, inner: list[Description]) -> Description:
        self._check_own_step()  # A subclass may have skipped `__post_init__`.
        usual = super()._described(inner)
        if not self.recurrent_dropout:
            return usual
        keys = Keywords.of(type(self), ("__call__",), [Keywords(frozenset(KEYS))])
        return dataclasses.replace(usual, keywords=usual.keywords.joined(keys))

    def _draw(self, key: Array, dtype: DType) -> dict[str, Array]:
        params = super()._draw(key, dtype)
        for name in ("scale_ih", "scale_hh") if self.layer_norm else ():
            params[name] = jnp.ones(self.gates * self.hidden_size, dtype)
        return params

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
        state = self._advance(params, state, from_x, dropped_affine(params, "hh", _h(state)))
        return _h(state), state

    def _advance(self, params: Params, state: State, from_x: Array, from_h: Array) -> State:
        """All that follows the two affine maps, for one sample."""
        if self.layer_norm:
            from_x = normalised(from_x, params["scale_ih"])
            from_h = normalised(from_h, params["scale_hh"])
        return self.update(params, state, from_x, from_h)

    def _checked_step(
        self, params: Params, state: State, x: Array, **context: PyTree
    ) -> tuple[Array, State]:
        if not self.recurrent_dropout or (key := _mask_key(context)) is None:
            return super()._checked_step(params, state, x, **context)
        gain = {_GAIN: self._gain(key, x.dtype)}
        return self._checked_rest(params, state, affine(params, "ih", x), gain)

    def _checked_rest(
        self, params: Params, state: State, from_x: Array, gain: Params
    ) -> tuple[Array, State]:
        y, after = self._step_from({**params, **gain}, state, from_x)
        return cast(y, common_dtype(state)), self._like_state("step", after, state)

    def _gain(self, key: Array, dtype: DType) -> Array:
        """What one sample's `h` is multiplied by: 0 or 1 / (1 − rate), in float32 or wider."""
        share = 1 - float(self.recurrent_dropout)
        kept = jax.random.bernoulli(key, np.float32(share), self._state_shapes()["h"])
        return kept.astype(real_dtype(widened(dtype))) * (1 / (share or 1))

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
        if self.layer_norm or self.recurrent_dropout or is_complex(x):
            return None
        if isinstance(equations := equations_of(self), str) or equations.has_sums:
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
def equations_of(cell: Layer) -> UnitEquations | str:
    """The equations of one of the cell's units, or why it has none."""
    return read_equations(cell, lambda old, new, noise: new)


def read_equations(
    cell: Layer, then: Callable[[State, State, Array], State], noisy: bool = False
) -> UnitEquations | str:
    """The same for `then(old state, new state, noise)`. Any noise is booleans for each part."""
    if not isinstance(cell, GatedCell):
        return "it is not a GatedCell"
    if not computes_as(cell, GatedCell):
        return "it has a step or a __call__ of its own"

    def update(params: Params, state: State, from_x: Array, from_h: Array, noise: Array) -> State:
        return then(state, cell._advance(params, state, from_x, from_h), noise)

    def read() -> UnitEquations:
        params = jax.eval_shape(lambda: cell.init(jax.random.key(0), jnp.float32))
        state = jax.eval_shape(cell.init_state, params)
        gates, size = cell.gates, cell.hidden_size
        rows = {params[name].shape[0] for name in _AFFINE if name in params}
        if rows != {gates * size} or jax.tree.leaves(state)[0] is not _h(state):
            raise NotUnitwise("is given other weights or another state than GatedCell makes")
        if any(leaf.dtype != jnp.float32 for leaf in jax.tree.leaves(params)):
            raise NotUnitwise("is given params that are not real numbers")
        noises = noisy * len(jax.tree.leaves(state))
        return unit_equations(update, params, state, gates, size, noises)

    try:
        return apart(read)
    except NotUnitwise as error:
        return f"its update {error}"
    except Exception as error:  # It may need a mesh axis or a traced value, and work where it is.
        return f"its update cannot be traced on its own ({type(error).__name__}: {error})"


def dropped_affine(params: Params, suffix: str, h: Array, rows: slice = slice(None)) -> Array:
    """`affine`, after the recurrent dropout of this step if there is any."""
    if _GAIN in params:
        wide = widened(h.dtype)
        h = (h.astype(wide) * params[_GAIN].astype(wide)).astype(h.dtype)
    return affine(params, suffix, h, rows)


def project_inputs(params: Params, xs: Array) -> Array:
    """The part of a gated cell's step that needs no state, for `xs` with any leading axes."""
    return over_axes(functools.partial(affine, params, "ih"), xs.ndim - 1)(xs)


def step_projected(
    cell: GatedCell, params: Params, state: State, from_x: Array, **context: Array
) -> tuple[Array, State]:
    """The rest of the step, for a batch whose params, state and `from_x` are of one precision."""
    key = _mask_key(context)
    gain = None if key is None else recurrent_gain(cell, key, from_x)
    return step_with_gain(cell, params, state, from_x, gain)


def step_with_gain(
    cell: GatedCell, params: Params, state: State, from_x: Array, gain: Array | None
) -> tuple[Array, State]:
    """The same, given the `recurrent_gain` if there is any."""
    one = functools.partial(cell._checked_rest, params)
    return over_axes(one, from_x.ndim - 1)(state, from_x, {} if gain is None else {_GAIN: gain})


def recurrent_gain(cell: GatedCell, key: Array, x: Array) -> Array:
    """The gains `(*batch, H)` of a call on `x` with this `sequence_key`."""
    samples, key = x[..., 0], key_for_shard(key, x)
    keys = key_for_each(key, samples) if samples.ndim else key
    return over_samples(functools.partial(cell._gain, dtype=common_dtype(x)), samples, keys)


def _mask_key(context: dict[str, Array]) -> Array | None:
    return context.get("sequence_key", context.get("key"))


def _h(state: State) -> Array:
    return state.h if hasattr(state, "h") else state
