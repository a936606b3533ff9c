"""Cells that are linear in their state."""

import dataclasses
import itertools
from abc import abstractmethod
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcells._jax.values import is_inexact
from jaxcells.cells.base import RNNCellBase
from jaxcells.cells.timed import TimedCell
from jaxcells.core.cell import computes_as
from jaxcells.core.checks import check_callable, check_count, name_of, same_structure
from jaxcells.core.description import Description
from jaxcells.core.keywords import Context, Keywords
from jaxcells.core.placement import is_complex
from jaxcells.core.types import Params, PyTree, Shape, State
from jaxcells.linalg.structured import UnitJacobian

# What a subclass writes, and how many parameters of each, `self` included, precede its keywords.
_WRITTEN = {"coefficients": 3, "output": 4}


@dataclasses.dataclass(frozen=True, repr=False)
class LinearCell(RNNCellBase, TimedCell):
    """The base of cells with h′ = a h + b in each entry, where a and b do not depend on h.

    A subclass writes `coefficients`, and `output` if the output is not `h`. With `parallel=True`
    it then runs as one associative scan. Further parameters of either are keywords, as those of
    `Cell.step` are. Naming `dt` makes the cell timed, and a negative `dt` is then refused.

    The state is `h (H,)`. Write `init_state` for another: a real or complex array of any shape, or
    a pytree of them. The params are `weight_ih (G·H, I)` and `bias_ih (G·H,)`, where G is `gates`;
    extend `init` to add others. The options are the shared ones of `MinGRUCell`. `train_state` adds
    `hidden_state (H,)`, which an `init_state` of your own must read itself.

    Example:
        >>> class Smoothing(jc.LinearCell):
        ...     def coefficients(self, params, x, *, dt):
        ...         return 0.5**dt, (1 - 0.5**dt) * x
        >>> model = jc.Recurrence(Smoothing(2, 2), parallel=True)
        >>> params, h = jc.setup(jax.random.key(0), model)
        >>> ys, _ = model(params, h, jnp.ones((3, 2)), times=np.array([1, 2, 4]), t0=0)
        >>> print(ys[:, 0])
        [0.5   0.75  0.938]
    """

    gates: ClassVar[int] = 1

    def __post_init__(self) -> None:
        check_count(self, gates=self.gates)
        check_callable(self, coefficients=self.coefficients, output=self.output)
        super().__post_init__()

    @abstractmethod
    def coefficients(self, params: Params, x: Array) -> tuple[PyTree, PyTree]:
        """a and b of one sample. Each has the structure of the state, and broadcasts against it.

        One with fewer axes than the state is refused if it would also fit other axes than the last.
        """

    def output(self, params: Params, h: State, x: Array) -> PyTree:
        """The output of one sample, given its new state."""
        return h

    def step(
        self, params: Params, state: State, x: Array, **context: PyTree
    ) -> tuple[Array, State]:
        """Return the output and the new state of one sample."""
        a, b = self._checked_coefficients(params, state, x, context)
        h = jax.tree.map(lambda a, h, b: a * h + b, a, state, b)
        return self.output(params, h, x, **self._context_of("output", context)), h

    def _checked_coefficients(
        self, params: Params, state: State, x: Array, context: Context
    ) -> tuple[State, State]:
        """a and b, shaped like the state."""
        pair = self.coefficients(params, x, **self._context_of("coefficients", context))
        # One array with two rows would unpack too.
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError(
                f"{name_of(self)}.coefficients: expected it to return (a, b), got {name_of(pair)} "
                f"shaped {jax.tree.map(jnp.shape, pair)}."
            )
        a, b = pair
        return _like_state(self, "a", a, state), _like_state(self, "b", b, state)

    def _keywords_of(self, method: str) -> Keywords:
        inner = [part._description.keywords for part in self._inner]
        return Keywords.of(type(self), (method,), inner, _WRITTEN[method])

    def _context_of(self, method: str, context: Context) -> Context:
        keywords = self._keywords_of(method)
        return {name: value for name, value in context.items() if name in keywords}

    def _described(self, inner: list[Description]) -> Description:
        usual = super()._described(inner)
        written = Keywords.joined(*map(self._keywords_of, _WRITTEN))
        written = dataclasses.replace(written, blocked=written.blocked - written.named)
        keywords = Keywords.of(type(self), self._entries, [written])
        # The `**context` of our `step` only passes keywords on, but a subclass's may read any.
        if type(self).step is not LinearCell.step and usual.keywords.any_other:
            keywords = dataclasses.replace(keywords, any_other=True)
        refuses = "dt" in written.named or any(part.refuses_negative_dt for part in inner)
        return dataclasses.replace(usual, keywords=keywords, refuses_negative_dt=refuses)

    @property
    def _gates(self) -> int:
        return self.gates

    def _gate_counts(self) -> dict[str, int]:
        return super()._gate_counts() | {"init_recurrent_weight": 0}

    def _jacobian(self, params: Params, state: State, x: Array) -> UnitJacobian | None:
        is_vector = isinstance(state, Array | np.ndarray) and state.ndim == 1
        if not is_vector or self._description.keywords or not computes_as(self, LinearCell):
            return None
        a, _ = self._checked_coefficients(params, state, x, {})
        if is_complex(state) or is_complex(a):
            return None
        return UnitJacobian((jnp.zeros((len(a), len(a)), a.dtype),), ((a,),))


def _like_state(cell: LinearCell, name: str, coefficient: PyTree, state: State) -> State:
    """A coefficient, with each part broadcast to that of the state."""
    expected = f"{name_of(cell)}: expected the coefficient {name}"
    if not same_structure(coefficient, state):
        raise TypeError(
            f"{expected} with the structure of the state, {jax.tree.map(jnp.shape, state)}, "
            f"got {jax.tree.map(jnp.shape, coefficient)}."
        )

    def one(part: Array, h: Array) -> Array:
        if not is_inexact(h):
            raise TypeError(f"{name_of(cell)}: expected a real or complex state, got {h.dtype}.")
        shape, full = jnp.shape(part), jnp.shape(h)
        usual, fitting = (1,) * (len(full) - len(shape)) + shape, _alignments(shape, full)
        if usual not in fitting:
            raise ValueError(f"{expected} of a shape that broadcasts to {full}, got {shape}.")
        if len(fitting) > 1:
            raise ValueError(
                f"{expected} of shape {' or '.join(map(str, sorted(fitting)))}, got {shape}, "
                f"which is ambiguous for a state of shape {full}."
            )
        return jnp.broadcast_to(part, full)

    return jax.tree.map(one, coefficient, state)


def _alignments(shape: Shape, full: Shape) -> set[Shape]:
    """Each way to add axes of size 1 to `shape` so that it broadcasts to `full`."""
    found = set()
    for axes in itertools.combinations(range(len(full)), len(shape)):
        sizes = dict(zip(axes, shape, strict=True))
        if all(size in (1, full[axis]) for axis, size in sizes.items()):
            found.add(tuple(sizes.get(axis, 1) for axis in range(len(full))))
    return found
