"""A layer's options in a pickle, which every later release must open.

JAX's own functions go by name. `jnp.tanh` and its kin are otherwise pickled by value, and come back
as new objects that equal nothing. A layer that held one would then differ from its own copy.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

_MODULES = ("jax.numpy", "jax.nn")

AFTER_LOADING: list[Callable[[object], None]] = []  # These change a loaded layer in place.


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


def finishing(setstate: Callable[..., None]) -> Callable[..., None]:
    """A `__setstate__`, followed by `AFTER_LOADING`."""

    @functools.wraps(setstate)
    def __setstate__(layer: object, state: object) -> None:
        setstate(layer, state)
        for finish in AFTER_LOADING:
            finish(layer)

    return __setstate__
