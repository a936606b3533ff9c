"""What a layer holds at this moment, as a key for whatever is cached about it.

A layer always equals itself. Were it the only key, a list, an array or a module among its options
could be changed in place, and the old results would stay in force.
"""

import functools
import types
import weakref
from collections.abc import Callable, Hashable, MutableMapping, MutableSequence, MutableSet
from typing import Any

import jax
import numpy as np

_PLAIN = frozenset({type(None), bool, int, float, str})
_FIXED = type, types.FunctionType, types.ModuleType, jax.Array
_UNCHANGING = weakref.WeakValueDictionary[int, Any]()  # by their `id`


class _Same:
    """Equal for one object alone, which it keeps alive so that no other gets its `id`."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


def is_ours(code: type | Callable[..., object]) -> bool:
    """Whether a class or a function is this library's."""
    return code.__module__.partition(".")[0] == "jaxcells"


def contents(value: Any) -> Hashable:
    """A hashable copy of all that can be reached from `value` through attributes and items.

    It is None if none of that can change, as with the library's own layers.
    """
    if id(value) in _UNCHANGING:
        return None
    seen: dict[int, tuple[int, Any]] = {}

    def each(values: Any) -> tuple[Hashable, ...]:
        return tuple([item if type(item) in _PLAIN else copy(item) for item in values])

    def copy(value: Any) -> Hashable:
        if isinstance(value, tuple):
            return each(value)
        if isinstance(value, _FIXED) or type(value).__module__.startswith(("jax.", "jaxlib.")):
            return _Same(value) if isinstance(value, jax.Array) else _key(value)
        if id(value) in seen:
            return _Same, seen[id(value)][0]
        seen[id(value)] = len(seen), value
        if isinstance(value, np.ndarray):
            return value.shape, value.dtype, hash(value.tobytes())
        if isinstance(value, MutableMapping):
            return tuple(value), each(value.values())
        if isinstance(value, MutableSequence | MutableSet):
            return each(value)
        if isinstance(value, functools.partial):
            return each((value.func, value.args, value.keywords))
        if isinstance(value, types.MethodType):
            return value.__func__, copy(value.__self__)
        attributes = object.__getstate__(value)
        if _is_frozen(value) and isinstance(attributes, dict):
            attributes = tuple(attributes.items())
        return _key(value) if attributes is None else each((type(value), attributes))

    copied = copy(value)
    if not (seen and all(_is_frozen(each) for _, each in seen.values())):
        return copied
    if hasattr(value, "__weakref__"):
        _UNCHANGING[id(value)] = value
    return None


def _is_frozen(value: Any) -> bool:
    """A plain subclass of a frozen dataclass is not: it may set other attributes."""
    return getattr(vars(type(value)).get("__dataclass_params__"), "frozen", False)


def _key(value: Any) -> Hashable:
    return _Same(value) if type(value).__hash__ is None else value


def cached_by_contents(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """`lru_cache` for a function of a layer."""
    cached = functools.lru_cache(256)(lambda layer, _: function(layer))
    wrapper: Any = functools.wraps(function)(lambda layer: cached(layer, contents(layer)))
    wrapper.cache_clear = cached.cache_clear
    return wrapper
