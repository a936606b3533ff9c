"""JAX's own functions, pickled by name.

`jnp.tanh` and its kin are pickled by value, and come back as new objects that equal nothing. A
layer that held one would then differ from its own copy.
"""

import importlib
from typing import Any, NamedTuple

_MODULES = ("jax.numpy", "jax.nn")


class _Named(NamedTuple):
    module: str
    name: str


def packed(option: Any) -> Any:
    """The option, with a name in place of each of JAX's functions."""
    if type(option) is tuple:
        return tuple(map(packed, option))
    name = getattr(option, "__name__", "")
    for module in _MODULES if callable(option) else ():
        if vars(importlib.import_module(module)).get(name) is option:
            return _Named(module, name)
    return option


def unpacked(option: Any) -> Any:
    """The option that `packed` was given."""
    if isinstance(option, _Named):
        return getattr(importlib.import_module(option.module), option.name)
    return tuple(map(unpacked, option)) if type(option) is tuple else option
