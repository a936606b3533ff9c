"""A stateless layer as the right-hand side of an ODE."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from jaxcells.core.calling import context_for
from jaxcells.core.checks import check_shape, name_of
from jaxcells.core.layer import Layer
from jaxcells.core.types import Params, PyTree
from jaxcells.layers.stateless import as_layer, check_layer


def check_drift(owner: object, drift: Any) -> None:
    """Require a stateless layer or a plain function."""
    check_layer(owner, drift)
    layer = as_layer(owner, drift)
    if jax.tree.leaves(
        jax.eval_shape(lambda: layer.init_state(layer.init(jax.random.key(0), float)))
    ):
        raise TypeError(
            f"{name_of(owner)}: expected a stateless layer as the right-hand side, got {drift!r}. "
            "A cell must become a field, for ode_function or ODECell: Relaxation(cell) makes one."
        )


def drift_function(owner: object, layer: Layer, context: dict[str, Any]) -> Callable[..., Array]:
    """`f(t, y, params)`. The layer gets the part of `context` that it takes, and `t`."""

    def f(t: Array, y: Array, params: Params) -> Array:
        slope = layer(params, None, y, **context_for(layer, context | {"t": t}))[0]
        if hasattr(y, "shape"):  # `solve` checks a pytree.
            check_shape(owner, f"{layer!r} to give an output", slope, y.shape)
        return slope

    return f


@functools.partial(jax.tree_util.register_dataclass, data_fields=[], meta_fields=["layer"])
@dataclasses.dataclass(frozen=True)
class LayerFunction:
    """What `ode_function` returns for a layer. Unlike a closure, it can be pickled."""

    layer: Layer

    def __call__(self, t: Array, y: PyTree, args: Params) -> PyTree:
        return drift_function("ode_function", self.layer, {})(t, y, args)
