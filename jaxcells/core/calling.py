"""Calling a layer or a field: checking what it is given, and compiling its methods."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxcells._jax.values import concrete_or_none
from jaxcells.core.checks import name_of
from jaxcells.core.contents import contents, ignore_changes
from jaxcells.core.keywords import KEYS, Context
from jaxcells.core.mapping import PerSample
from jaxcells.core.types import Params, PyTree

if TYPE_CHECKING:
    from jaxcells.core.layer import Component


def context_for(component: "Component", context: Context) -> Context:
    """The part of `context` that `component` takes. None counts as not given."""
    return component._description.keywords.taken(component, context) if context else {}


def checked_context(component: "Component", context: Context) -> Context:
    """`context_for`, refusing any keyword but `key` that nothing takes, and a bad concrete `dt`."""
    if not context:
        return {}
    description = component._description
    for name in ("dt", "t", *KEYS):
        if isinstance(context.get(name), PerSample):
            raise TypeError(
                f"{name_of(component)}: got {name} as a PerSample; expected it unmarked, since "
                "each sample gets its own anyway."
            )
    dt = concrete_or_none(context.get("dt")) if description.refuses_negative_dt else None
    # Other dtypes than real numbers are refused where `dt` is converted.
    if dt is not None and dt.dtype.kind in "ifV" and not (dt >= 0).all():
        raise ValueError(f"{name_of(component)}: expected dt to be 0 or more, got {dt}.")
    return description.keywords.checked(component, context)


def sequence_key_for(cell: "Component", key: jax.Array | None, context: Context) -> Context:
    """`context`, with a `sequence_key` made from `key` if the cell asks for one and has none."""
    asks = cell._description.keywords.asks_for("sequence_key")
    if key is None or not asks or context.get("sequence_key") is not None:
        return context
    # Folding in i gives the i-th key of a split, so take a number that no step reaches.
    return context | {"sequence_key": jax.random.fold_in(key, np.uint32(2**32 - 1))}


def check_given(component: "Component", params: Params, x: PyTree) -> None:
    """Check what `jit` would hide: that `x` is made of arrays, and that no integer is lost."""
    if not (isinstance(x, jax.Array | np.ndarray) and x.dtype.kind == "f"):
        spec = component._description.input
        spec.checked_axes(component, x)
        spec.check_integers(component, params, x)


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
        result = method(self, *args, **context, **dict(static[0]))
        ignore_changes(self, static[1])
        return result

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
