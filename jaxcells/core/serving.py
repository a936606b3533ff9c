"""The names under which `jax.export` stores our types."""

from typing import TypeVar

import jax

_Kind = TypeVar("_Kind", bound=type)


def serialisable(kind: _Kind) -> _Kind:
    """Register a `NamedTuple`. Exported programs hold its name and its fields, so keep both."""
    jax.export.register_namedtuple_serialization(kind, serialized_name=f"jaxcells.{kind.__name__}")
    return kind
