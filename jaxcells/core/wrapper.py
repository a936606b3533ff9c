"""The base of a layer around one other."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from jaxcells.core.checks import hint_for, name_of
from jaxcells.core.description import Description
from jaxcells.core.layer import Component, Layer
from jaxcells.core.reach import is_ours
from jaxcells.core.types import DType, Params, PyTree, State


@dataclasses.dataclass(frozen=True, repr=False)
class Wrapper(Layer):
    """The base of a layer around one other, whose params, state, input and keywords it has.

    It is a cell if that layer is, and a sequence layer if that is. A subclass writes `__call__`,
    and passes its `**context` on. To add options, declare it a frozen dataclass; to add params or
    a state, write `init` and `init_state` too.

    Args:
        layer: Any layer.

    Example:
        >>> class Halved(jc.Wrapper):
        ...     def __call__(self, params, state, x, **context):
        ...         y, state = self.layer(params, state, x, **context)
        ...         return y / 2, state
        >>> model = jc.Recurrence(Halved(jc.GRUCell(2, 4)))
        >>> ys, h = model(*jc.setup(jax.random.key(0), model), jnp.ones((3, 5, 2)))
        >>> np.allclose(2 * ys[:, -1], h)
        True
    """

    layer: Layer

    def __post_init__(self) -> None:
        if not isinstance(self.layer, Layer):
            raise TypeError(
                f"{name_of(self)}: expected a layer, got {self.layer!r}.{hint_for(self.layer)}"
            )

    @property
    def input_size(self) -> PyTree:
        """That of the layer."""
        return self.layer.input_size  # type: ignore[attr-defined]

    def init(self, key: Array, dtype: DType = jnp.float32) -> Params:
        """Draw the layer's params."""
        return self.layer.init(key, dtype)

    def init_state(self, params: Params, x: PyTree = None) -> State:
        """The layer's initial state."""
        return self.layer.init_state(params, x)

    def __call__(
        self, params: Params, state: State, x: PyTree, **context: PyTree
    ) -> tuple[PyTree, State]:
        """Return the layer's output and new state."""
        if state is None and not self._inherits("init_state"):
            state = self.init_state(params, x)
        return self.layer(params, state, x, **context)

    @property
    def _inner(self) -> list[Component]:
        return sorted(super()._inner, key=lambda part: part is not self.layer)

    def _described(self, inner: list[Description]) -> Description:
        own, (layer, *_) = super()._described(inner), inner
        if not self._inherits("input_size"):
            return own
        if len(inner) > 1 or not self._inherits("init", "init_state"):
            return dataclasses.replace(own, input=layer.input)
        return dataclasses.replace(
            layer,
            keywords=own.keywords,
            stepwise=layer.stepwise and self._inherits("__call__"),
        )

    def _inherits(self, *names: str) -> bool:
        """Whether the library wrote these attributes, and no subclass of the user's."""
        classes = type(self).__mro__
        return all(is_ours(next(c for c in classes if name in vars(c))) for name in names)
