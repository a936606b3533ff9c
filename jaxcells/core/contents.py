"""What a layer holds at this moment, as a key for whatever is cached about it.

A layer always equals itself. Were it the only key, a list, an array or a module among its options
could be changed in place, as could a global that its code reads, and the old results would stay in
force.
"""

import functools
import types
import weakref
from collections.abc import (
    Callable,
    Hashable,
    MutableMapping,
    MutableSequence,
    MutableSet,
    Sequence,
)
from typing import Any

import jax
import numpy as np

from jaxcells.core.reach import read_by_class, read_by_function, wrapped_by

_PLAIN = frozenset({type(None), bool, int, float, str})
_DESCRIPTORS = property, functools.cached_property, staticmethod, classmethod
_UNCHANGING = weakref.WeakValueDictionary[int, Any]()  # by their `id`
_BEFORE_TRACING: dict[Hashable, Hashable] = {}
_KEPT = 256  # entries of a cache
# No setting lies deeper than this, and a figure or a logger could lead past Python's own limit.
_DEEPEST = 64


class _Same:
    """Equal for one object alone, which it keeps alive so that no other gets its `id`."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value

    def __hash__(self) -> int:
        return id(self.value)


def contents(value: Any) -> Hashable:
    """A hashable copy of all that `value` reaches through attributes, items and users' code.

    It is None if none of that can change, as with the library's own layers.
    """
    if id(value) in _UNCHANGING:
        return None
    copied = _copy(value)
    return _BEFORE_TRACING.get(copied, copied) if _BEFORE_TRACING else copied


def ignore_changes(value: Any, before: Hashable) -> None:
    """Take the contents of `value` for what they were `before` its own code was traced.

    Code that counts its calls would otherwise be compiled again at every call.
    """
    if before is not None and (after := _copy(value)) != before:
        _BEFORE_TRACING[after] = before
        if len(_BEFORE_TRACING) > _KEPT:
            del _BEFORE_TRACING[next(iter(_BEFORE_TRACING))]


def _copy(root: Any) -> Hashable:
    seen: dict[int, tuple[int, Any]] = {}

    def copy(value: Any, depth: int) -> Hashable:
        if id(value) in seen:
            return _Same, seen[id(value)][0]
        if depth > _DEEPEST:
            return _Same(value)
        try:
            head, parts, changes = _opened(value)
        except Exception:  # A global may lead to any object, such as a closed database.
            head, parts, changes = _Same(value), (), True
        if changes:
            seen[id(value)] = len(seen), value
        return head, *[part if type(part) in _PLAIN else copy(part, depth + 1) for part in parts]

    copied = copy(root, 0)
    if not (seen and all(_is_frozen(each) for _, each in seen.values())):
        return copied
    if hasattr(root, "__weakref__"):
        _UNCHANGING[id(root)] = root
    return None


def _opened(value: Any) -> tuple[Hashable, Sequence[object], bool]:
    """What identifies `value`, what it holds, and whether it can come to hold anything else.

    The parts are listed before any is looked into, since that may import a module or fill a cache.
    Only types are tested, as `isinstance` would wake a lazy object.
    """
    kind = type(value)
    if _is_jaxs(kind) and isinstance(value, jax.Array):
        return _Same(value), (), False
    if (read := _read_by(value)) is not None:
        return _key(value), read, bool(read)
    if issubclass(kind, tuple):
        return None, value, False
    if issubclass(kind, np.ndarray):
        mask = [np.ma.getmask(value)] if issubclass(kind, np.ma.MaskedArray) else []
        return (value.shape, value.dtype, hash(np.asarray(value).tobytes())), mask, True
    if issubclass(kind, MutableMapping | types.MappingProxyType):
        return tuple(value), list(value.values()), True
    if issubclass(kind, MutableSequence | MutableSet):
        return None, list(value), True
    if issubclass(kind, functools.partial):
        return None, (value.func, value.args, value.keywords), True
    if kind is types.MethodType:
        return None, (value.__func__, value.__self__), True
    attributes = object.__getstate__(value)
    if _is_frozen(value) and isinstance(attributes, dict):
        attributes = tuple(attributes.items())
    return None if attributes else _key(value), (kind, attributes), True


def _read_by(value: Any) -> list[object] | None:
    """What a piece of code can read that a user may change; None if `value` is data."""
    kind = type(value)
    if issubclass(kind, type):
        return read_by_class(value)
    if kind is types.FunctionType:
        return read_by_function(value)
    if issubclass(kind, types.ModuleType | types.CodeType):
        return []
    if issubclass(kind, functools.partial):
        return None
    return wrapped_by(value) if _is_jaxs(kind) or issubclass(kind, _DESCRIPTORS) else None


def _is_jaxs(kind: type) -> bool:
    return kind.__module__.startswith(("jax.", "jaxlib."))


def _is_frozen(value: Any) -> bool:
    """A plain subclass of a frozen dataclass is not: it may set other attributes."""
    return getattr(vars(type(value)).get("__dataclass_params__"), "frozen", False)


def _key(value: Any) -> Hashable:
    try:
        hash(value)
    except TypeError:  # Its class may have a hash, and it may still hold something that has none.
        return _Same(value)
    return value


def cached_if_unchanging(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """A cache for a quick function of a layer: it spends no time on one that could change."""
    cached = functools.lru_cache(_KEPT)(lambda same: function(same.value))
    return lambda layer: cached(_Same(layer)) if id(layer) in _UNCHANGING else function(layer)


def cached_by_contents(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """`lru_cache` for a function of a layer."""
    cached = functools.lru_cache(_KEPT)(lambda layer, _: function(layer))
    wrapper: Any = functools.wraps(function)(lambda layer: cached(layer, contents(layer)))
    wrapper.cache_clear = cached.cache_clear
    return wrapper
