"""What a user's function or class can read, besides its arguments."""

import contextlib
import dis
import functools
import itertools
import sys
import types
from collections.abc import Iterator

# Their globals are no user's settings, and too many to go through at every call.
_LIBRARIES = {*sys.stdlib_module_names, "jaxcells", "jax", "jaxlib", "numpy", "scipy", "flax"}
_LIBRARIES.add("_pytest")  # It rewrites an `assert` into calls that reach all of its own state.
_LOADS = "LOAD_GLOBAL", "LOAD_DEREF"
# They take no part in a computation, and dataclasses write most of them.
_BOOKKEEPING = {"__init__", "__eq__", "__hash__", "__repr__", "__setattr__", "__delattr__"}


def is_ours(kind: type) -> bool:
    """Whether a class is this library's."""
    return kind.__module__.partition(".")[0] == "jaxcells"


def is_library(module: str | None) -> bool:
    """Whether the module of this name is Python's, ours, or one that we build on."""
    return str(module).partition(".")[0] in _LIBRARIES


def read_by_class(kind: type) -> list[object]:
    """The methods and attributes that users gave to the class and its bases."""
    return [
        value
        for base in kind.__mro__
        if not is_library(base.__module__)
        for name, value in vars(base).items()
        if not name.startswith(("__", "_abc_")) or (callable(value) and name not in _BOOKKEEPING)
    ]


def read_by_function(function: types.FunctionType) -> list[object]:
    """Its code, defaults, closure, and the globals that it names. Of a library's, what it wraps."""
    if is_library(function.__globals__.get("__name__")):
        return wrapped_by(function)
    loaded, attributes = _names(function.__code__)
    values = [function.__globals__.get(name) for is_global, name in loaded if is_global]
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It is yet to be assigned.
            values += [cell.cell_contents] if (False, name) in loaded else []
    values += [function.__defaults__, function.__kwdefaults__, vars(function)]
    # A function may import a module for itself.
    modules = [*values, *map(sys.modules.get, attributes)]
    return [function.__code__, *values, *_in_modules(modules, attributes, set())]


def wrapped_by(value: object) -> list[object]:
    """The function under a decorator or a descriptor, if there is one."""
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, functools.cached_property):
        return [value.func]
    inner = getattr(value, "__wrapped__", None)
    return [] if inner is None or is_library(getattr(inner, "__module__", None)) else [inner]


def _in_modules(values: list[object], names: tuple[str, ...], seen: set[str]) -> Iterator[object]:
    """Whatever `module.name` or `module.submodule.name` could be."""
    for value in values:
        if isinstance(value, types.ModuleType) and not is_library(name := value.__name__):
            found = [] if name in seen else [vars(value).get(each) for each in names]
            seen.add(name)
            yield from found
            yield from _in_modules(found, names, seen)


@functools.lru_cache(4096)
def _names(code: types.CodeType) -> tuple[tuple[tuple[bool, str], ...], tuple[str, ...]]:
    """The outer variables that some code reads, and all its names, with those of inner functions.

    Each variable comes after whether it is global. A log that is only appended to is not read.
    """
    pairs = itertools.pairwise(dis.get_instructions(code))
    reads = (load for load, then in pairs if load.opname in _LOADS and then.argval != "append")
    loaded = {(load.opname == "LOAD_GLOBAL", load.argval) for load in reads}
    names = set(code.co_names)
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            loaded.update(_names(inner)[0])
            names.update(_names(inner)[1])
    return tuple(sorted(loaded)), tuple(sorted(names))
