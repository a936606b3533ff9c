"""A subclass's attribute or method, named like an inherited option, is that option's new default.

The constructor of a dataclass stores every default on the instance, where it would hide them.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable

from jaxcells.core.checks import name_of
from jaxcells.core.reach import is_ours


class _Override:
    """Stands in a class for its attribute, and lets the constructor store all but the default."""

    def __init__(self, name: str, value: object, binds: bool) -> None:
        self.name, self.value, self.binds = name, value, binds

    def __get__(self, layer: object, kind: type) -> object:
        if layer is not None and self.name in vars(layer):
            return vars(layer)[self.name]
        return self.value.__get__(layer, kind) if self.binds else self.value  # type: ignore[attr-defined]

    def __set__(self, layer: object, value: object) -> None:
        # `dataclasses.replace` passes a method on, still bound to the earlier instance.
        if inspect.ismethod(value) and value.__func__ is self.value:
            return
        # Where a dataclass declared the option anew, the default is the attribute itself.
        if value is not _default(type(layer), self.name) or value is self.value:
            self.store(layer, value)

    def store(self, layer: object, value: object) -> None:
        if isinstance(self.value, property):
            raise TypeError(f"{name_of(layer)}: got {self.name}, which it computes in a property.")
        vars(layer)[self.name] = value


class _New:
    """A `__new__`, since only that can tell a keyword given at the old default from none."""

    def __get__(self, layer: object, kind: type) -> Callable[..., object]:
        @functools.wraps(kind.__init__)  # type: ignore[misc]  # `inspect.signature` reads it.
        def new(kind: type, /, *args: object, **options: object) -> object:
            layer: object = object.__new__(kind)
            parameters = inspect.signature(kind).parameters.values()
            named = (p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD)
            for name, value in (*zip(named, args, strict=False), *options.items()):
                found = inspect.getattr_static(kind, name, None)
                if isinstance(found, _Override) and value is _default(kind, name):
                    found.store(layer, value)
            return layer

        return new


def take_overrides(cls: type) -> bool:
    """Let those of a new class take effect. Return whether any depends on the instance."""
    bound = False
    for field in dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ():
        name = field.name
        author = next((base for base in cls.__mro__ if name in vars(base)), None)
        if author is None or field.default is dataclasses.MISSING or is_ours(author):
            continue
        value = vars(author)[name]
        decorated = "__dataclass_fields__" in vars(author)
        declared = decorated and name in inspect.get_annotations(author)
        has_setter = inspect.isdatadescriptor(value) and getattr(value, "fset", True)
        if not (declared or has_setter or isinstance(value, dataclasses.Field)):
            setattr(cls, name, value := _Override(name, value, _binds(author, name, value)))
            if cls.__new__ is object.__new__:
                cls.__new__ = _New()  # type: ignore[assignment]
        if isinstance(value, _Override):
            bound |= value.binds and not isinstance(value.value, staticmethod)
    return bound


def _default(kind: type, name: str) -> object:
    return kind.__dataclass_fields__[name].default  # type: ignore[attr-defined]


def _binds(author: type, name: str, value: object) -> bool:
    """Python would also bind the function in `activation = jnp.tanh`, which nobody means."""
    if not hasattr(value, "__get__"):
        return False
    if isinstance(value, staticmethod) or not callable(value):
        return True
    written_there = getattr(value, "__qualname__", "") == f"{author.__qualname__}.{name}"
    return written_there or list(inspect.signature(value).parameters)[:1] == ["self"]
