"""A stateless layer as the right-hand side of an ODE."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from jaxcells.core.calling import context_for
from jaxcells.core.checks import check_shape, name_of
from jaxcells.core.layer import Layer
from jaxcells.core.types import Params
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
            "For a cell, use ODECell(Relaxation(cell))."
        )


def drift_function(owner: object, layer: Layer, context: dict[str, Any]) -> Callable[..., Array]:
    """`f(t, y, params)`. The layer gets the part of `context` that it takes, and `t`."""

    def f(t: Array, y: Array, params: Params) -> Array:
        slope = layer(params, None, y, **context_for(layer, context | {"t": t}))[0]
        check_shape(owner, f"{layer!r} to give an output", slope, y.shape)
        return slope

    return f
