"""Calling a layer or a field: the keywords that it takes, and compiling its methods."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax

from jaxcells.core.checks import name_of
from jaxcells.core.contents import contents
from jaxcells.core.mapping import PerSample


@functools.cache
def keywords_of(method: Callable[..., Any]) -> frozenset[str]:
    """The keyword-only parameters of a function."""
    parameters = inspect.signature(method).parameters.values()
    return frozenset(p.name for p in parameters if p.kind is p.KEYWORD_ONLY)


def context_for(component: Any, context: dict[str, Any]) -> dict[str, Any]:
    """The part of `context` that `component` takes. None counts as not given."""
    taken = component._keywords()
    return {name: value for name, value in context.items() if name in taken and value is not None}


def checked_context(component: Any, context: dict[str, Any]) -> dict[str, Any]:
    """`context_for`, refusing any keyword but `key` that nothing takes."""
    taken = component._keywords()
    for name, value in context.items():
        if name not in taken and name != "key" and value is not None:
            expected = f"only {', '.join(sorted(taken))}" if taken else "no keywords"
            raise TypeError(f"{component!r} got the keyword {name!r}, but takes {expected}.")
        if name in ("dt", "t", "key") and isinstance(value, PerSample):
            raise TypeError(
                f"{name_of(component)}: got {name} as a PerSample; expected it unmarked, since "
                "each sample gets its own anyway."
            )
    return context_for(component, context)


def split_flags(context: dict[str, Any]) -> tuple[tuple[tuple[str, Any], ...], dict[str, Any]]:
    """The flags and strings of a context, which are static, and the rest."""
    flags = {name: value for name, value in context.items() if isinstance(value, bool | str)}
    rest = {name: value for name, value in context.items() if name not in flags}
    return tuple(sorted(flags.items())), rest


def compiled(method: Callable[..., Any]) -> Callable[..., Any]:
    """`jax.jit` for a method. `self` is static, and so are flags and strings among the keywords.

    A compiled call makes its constants on the device of its arguments, which an eager one does
    not. Unused arguments are kept, since they too say where the results belong.
    """

    def call(self: Any, static: tuple[Any, Any], *args: Any, **context: Any) -> Any:
        return method(self, *args, **context, **dict(static[0]))

    call.__name__ = method.__name__
    jitted = jax.jit(call, static_argnums=(0, 1), keep_unused=True)

    @functools.wraps(method)
    def wrapper(self: Any, *args: Any, **context: Any) -> Any:
        try:
            hash(self)
        except TypeError as error:
            raise TypeError(
                f"{name_of(self)}: expected a hashable layer, got one that is not ({error}). "
                "Declare a dataclass with frozen=True, and store lists and arrays as tuples."
            ) from None
        flags, arrays = split_flags(context)
        return jitted(self, (flags, contents(self)), *args, **arrays)

    return wrapper
