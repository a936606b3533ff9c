"""A layer's options in a pickle, which every later release must open.

JAX's own functions go by name. `jnp.tanh` and its kin are otherwise pickled by value, and come back
as new objects that equal nothing. A layer that held one would then differ from its own copy.
"""

import dataclasses
import importlib
import inspect
from typing import Any, NamedTuple

_MODULES = ("jax.numpy", "jax.nn")


class _Named(NamedTuple):  # Pickles name this class and its module.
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


def with_defaults(kind: type, options: dict[str, Any]) -> dict[str, Any]:
    """The options, and the default of each field of `kind` that they lack, as an older pickle may.

    Where a subclass has an attribute of its own by such a field's name, that is left to show.
    """
    filled = dict(options)
    for field in dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ():
        if field.name in options:
            continue
        if inspect.getattr_static(kind, field.name, dataclasses.MISSING) is not field.default:
            continue
        if field.default is not dataclasses.MISSING:
            filled[field.name] = field.default
        elif callable(field.default_factory):
            filled[field.name] = field.default_factory()
    return filled
