"""The residual connection."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxcells.core.calling import checked_context
from jaxcells.core.checks import name_of
from jaxcells.core.types import Params, PyTree, State
from jaxcells.core.wrapper import Wrapper
from jaxcells.layers.padding import without_padding
from jaxcells.layers.stateless import as_layer, check_layer


@dataclasses.dataclass(frozen=True, repr=False)
class Residual(Wrapper):
    """y = x + layer(x) (He, Zhang, Ren and Sun 2016).

    It has the layer's params, state and keywords. Around a sequence layer, a dropped step adds
    nothing of its input.

    Args:
        layer: A cell, a sequence layer, a feed-forward layer or a function, whose output is shaped
            like its input.

    Example:
        >>> block = jc.Residual(jc.Recurrence(jc.GRUCell(2, 2), reverse=True))
        >>> params, _ = jc.setup(jax.random.key(0), block)
        >>> ys, h = block(params, None, jnp.ones((3, 2)), lengths=1)
        >>> print(ys[0] - h, ys[1])
        [1. 1.] [0. 0.]
    """

    def __post_init__(self) -> None:
        check_layer(self, self.layer)
        object.__setattr__(self, "layer", as_layer(self, self.layer))

    def __call__(
        self, params: Params, state: State, x: PyTree, **context: PyTree
    ) -> tuple[PyTree, State]:
        """Return the sum, and the layer's new state."""
        context = checked_context(self.layer, context)
        y, state = super().__call__(params, state, x, **context)
        # The sum itself takes each step of the output to stand where that of the input does.
        aligned = dataclasses.replace(self.layer._description, stepwise=True)
        return self._added(without_padding(x, aligned, context), y), state

    def _added(self, x: PyTree, y: PyTree) -> PyTree:
        given, made = (jax.tree.map(jnp.shape, tree) for tree in (x, y))
        if given != made:
            raise ValueError(
                f"{name_of(self)}: expected {self.layer!r} to give an output shaped like its "
                f"input, {given}, got {made}."
            )
        with jax.numpy_dtype_promotion("standard"):
            return jax.tree.map(jnp.add, x, y)
