"""Reading a Keras layer's kind, weights, activations and dtype policy."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxcells.core.checks import check_representable, name_of
from jaxcells.core.extras import require
from jaxcells.core.layer import Layer
from jaxcells.core.pickling import packed
from jaxcells.core.types import Activation
from jaxcells.interop.keras.functions import ACTIVATIONS
from jaxcells.layers.mixed_precision import MixedPrecision


def _keras() -> Any:
    return require("keras", "keras")


def kind_of(layer: Any) -> str | None:
    """The name of its class if that is Keras's own. A subclass may compute anything."""
    name = name_of(layer)
    home = _keras() if name == "Sequential" else _keras().layers
    return name if getattr(home, name, None) is type(layer) else None


def label_of(layer: Any) -> str:
    """What an error calls a layer."""
    return f"{name_of(layer)} {layer.name!r}" if hasattr(layer, "name") else name_of(layer)


def refusal(layer: Any, option: str, value: Any, expected: str) -> ValueError:
    """The error for an option that cannot be converted exactly."""
    shown = getattr(value, "__name__", None) or repr(value)
    return ValueError(f"from_keras: {label_of(layer)} has {option}={shown}, expected {expected}.")


def check_weights(layer: Any, holder: Any) -> None:
    """Require that `holder`, the layer or its cell, has weights of floats that JAX can hold."""
    if not holder.built:
        raise ValueError(
            f"from_keras: {label_of(layer)} is not built, so it has no weights. Expected it to "
            "have been called, or given build(input_shape)."
        )
    if holder.quantization_mode is not None:
        raise refusal(layer, "quantization_mode", holder.quantization_mode, "None")
    if not jnp.issubdtype(jnp.dtype(holder.variable_dtype), jnp.floating):
        raise refusal(layer, "dtype", holder.variable_dtype, "a floating one")
    check_representable("from_keras", f"{label_of(layer)} of dtype", holder.variable_dtype)


def weight_of(holder: Any, name: str) -> np.ndarray:
    """A copy on the host, whatever the backend."""
    value = _keras().ops.convert_to_numpy(getattr(holder, name))
    return np.array(value, jnp.dtype(holder.variable_dtype))


def holds_a_state(layer: Any) -> bool:
    """Whether a stateful layer would start from other than zero."""
    states = _keras().tree.flatten(layer.states) if layer.stateful and layer.states else ()
    return any(_keras().ops.convert_to_numpy(state).any() for state in states)


def activation_of(layer: Any, holder: Any, option: str) -> Activation:
    """The same function in JAX. A name alone proves nothing, so it is found by identity."""
    function = getattr(holder, option)
    for name, ours in ACTIVATIONS.items():
        if function is getattr(_keras().activations, name, ours):
            return ours
    if packed(function) is not function:  # One of JAX's own.
        return function
    expected = f"one of JAX's, or of these in keras.activations: {', '.join(sorted(ACTIVATIONS))}"
    raise refusal(layer, option, function, expected)


def under_policy(layer: Layer, holder: Any) -> Layer:
    """The layer, with 16-bit products if Keras's dtype policy is a mixed one."""
    mixed = holder.compute_dtype != holder.variable_dtype
    return MixedPrecision(layer, jnp.dtype(holder.compute_dtype)) if mixed else layer
