"""Zoneout."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcells._jax.aliases import aliases
from jaxcells._jax.values import is_inexact
from jaxcells.core.calling import checked_context, compiled, context_for
from jaxcells.core.checks import check_rate, name_of
from jaxcells.core.keywords import Context
from jaxcells.core.layer import Component, Layer
from jaxcells.core.mapping import key_for_shard
from jaxcells.core.placement import select, widened
from jaxcells.core.types import Params, PyTree, Shape, State
from jaxcells.core.wrapper import Wrapper
from jaxcells.layers.checks import check_cell, check_offline

_LEVELS = 2**16  # An entry draws 16 bits, so the rate is rounded to a multiple of 1 / 65,536.


@dataclasses.dataclass(frozen=True, repr=False)
class Zoneout(Wrapper):
    """A cell in whose state each entry may keep its old value (Krueger et al. 2017).

        state′ = old where held, otherwise new     in a call with a `key`
        state′ = rate · old + (1 − rate) · new     without one

    It has the cell's params, state and keywords. Each sample, step and part of the state draws
    for itself. Integers and booleans in the state, such as counters, always take their new value.
    An output that is a part of the state, as `h` is, is that part after zoneout. Any other output
    is the cell's own, so put a readout after the `Zoneout`, not inside it.

    Args:
        cell: A cell, or a chain of cells and stateless layers.
        rate: The probability that an entry is held, from 0 to 1.

    Example:
        >>> cell, x = jc.Zoneout(jc.GRUCell(2, 100), 0.25), jnp.ones(2)
        >>> params, h = jc.setup(jax.random.key(0), cell)  # h is 0.
        >>> new, _ = cell.cell(params, h, x)
        >>> y, _ = cell(params, h, x, key=jax.random.key(1))
        >>> print(np.unique((y / new).round(3)) + 0, np.allclose(cell(params, h, x)[0], 0.75 * new))
        [0. 1.] True
    """

    layer: Layer = dataclasses.field(init=False)
    cell: Layer
    rate: float

    def __post_init__(self) -> None:
        check_cell(self, self.cell)
        check_offline(self, self.cell, "Put the Zoneout inside the RTRL.")
        check_rate(self, rate=self.rate)
        object.__setattr__(self, "layer", self.cell)

    def __call__(
        self,
        params: Params,
        state: State,
        x: PyTree,
        *,
        key: Array | None = None,
        **context: PyTree,
    ) -> tuple[PyTree, State]:
        """Return the output and the new state."""
        context = checked_context(self, context | {"key": key})
        result = super().__call__(params, state, x, **self._for_cell(context))
        return self._zoned(params, state, x, result, **context)

    @compiled
    def _zoned(
        self, params: Params, state: State, x: PyTree, result: PyTree, **context: PyTree
    ) -> tuple[PyTree, State]:
        y, new = result
        if not any(map(is_inexact, jax.tree.leaves(new))):
            raise TypeError(
                f"{name_of(self)}: expected a cell with a floating state, got {self.cell!r}."
            )
        old = self.cell._description.start(params, state, x, **self._for_cell(context))
        after = self._mixed(old, new, self._held(context["key"], old) if "key" in context else None)
        # As in training, or a `Dropout` after `h` would make the output `h` only in evaluation.
        keyed = self._for_cell({"key": jax.random.key(0)} | context)
        places = aliases(lambda: self.cell(params, old, x, **keyed))
        (outputs, structure), parts = jax.tree.flatten(y), jax.tree.leaves(after)
        outputs = [own if i is None else parts[i] for own, i in zip(outputs, places, strict=True)]
        return jax.tree.unflatten(structure, outputs), after

    def _for_cell(self, context: Context) -> Context:
        context = context_for(self.cell, context)
        if "key" in context:
            context["key"] = jax.random.fold_in(context["key"], 0)
        return context

    def _held(self, key: Array, state: State) -> State:
        """Which entries of a batch's state keep their value, at the step that has this key."""
        parts, structure = jax.tree.flatten(state)
        key, bound = key_for_shard(key, state), np.uint32(round(float(self.rate) * _LEVELS))
        held = (
            _levels(jax.random.fold_in(key, index), jnp.shape(part)) < bound
            if is_inexact(part)
            else jnp.zeros(jnp.shape(part), bool)
            for index, part in enumerate(parts, 1)  # The cell's key is number 0.
        )
        return jax.tree.unflatten(structure, held)

    def _mixed(self, old: State, new: State, held: State | None) -> State:
        """The state after zoneout, or with `held=None` its expectation."""
        rate = float(self.rate)

        def expected(old: Array, new: Array) -> Array:
            if rate in (0, 1):  # A weight of 0 would make NaN of an infinity.
                return old if rate else new
            wide = widened(new.dtype)
            return (rate * old.astype(wide) + (1 - rate) * new.astype(wide)).astype(new.dtype)

        def one(old: Array, new: Array, held: Array | None = None) -> Array:
            if not is_inexact(new):
                return new
            return expected(old, new) if held is None else select(held, old, new)

        return jax.tree.map(one, old, new, *(() if held is None else (held,)))

    @property
    def _inner(self) -> list[Component]:
        return [self.cell]


def _levels(key: Array, shape: Shape) -> Array:
    """Uniform integers below `_LEVELS`. Each word that is drawn gives two."""
    *leading, size = shape or (1,)
    words = jax.random.bits(key, (*leading, (size + 1) // 2), jnp.uint32)
    return jnp.concatenate([words >> 16, words & (_LEVELS - 1)], -1)[..., :size].reshape(shape)
