"""Finding `h` in the state of any cell or field, be it a chain or one that holds a chain."""

import re
from collections.abc import Iterator

import jax
from jax import Array

from jaxcells.core.checks import name_of
from jaxcells.core.layer import Component
from jaxcells.core.types import State
from jaxcells.layers.chain import PREFIX, Chain


def hidden_of(owner: Component, state: State) -> Array:
    """`h`: the bare state or its field of that name; for a chain, that of the last cell."""
    if isinstance(state, jax.Array):
        return state
    if hasattr(state, "h"):
        return state.h
    if isinstance(state, dict):
        key, part = _holder(owner, state)
        return hidden_of(part, state[key])
    raise TypeError(f"Expected a state that is an array or has a field h, got {name_of(state)}.")


def with_hidden(owner: Component, state: State, h: Array) -> State:
    """The state with its `h` replaced."""
    if isinstance(state, dict):
        key, part = _holder(owner, state)
        return {**state, key: with_hidden(part, state[key], h)}
    return h if isinstance(state, jax.Array) else state._replace(h=h)


def _holder(owner: Component, state: dict[str, State]) -> tuple[str, Component]:
    """The key under which `h` lies, and whose state that part is.

    JAX sorts the keys of a dict, so only the chain knows which of its names is the last.
    """
    stateful = [key for key in state if jax.tree.leaves(state[key])]
    chains = [each._children for each in _chains(owner) if each._children.keys() == state.keys()]
    lasts = {key: each[key] for each in chains for key in [k for k in each if k in stateful][-1:]}
    if len(lasts) == 1:
        return lasts.popitem()
    numbered = [key for key in stateful if re.fullmatch(rf"{PREFIX}\d+", key)]
    if lasts or not ("h" in state or numbered):
        raise TypeError(
            f"Expected a state that has a field h, got the keys {sorted(state)}. If they are the "
            f"names in a Chain, {name_of(owner)} must hold that in a field, and no other with them."
        )
    return "h" if "h" in state else max(numbered, key=lambda k: int(k.removeprefix(PREFIX))), owner


def _chains(owner: Component) -> Iterator[Chain]:
    """The outermost chains in it."""
    if isinstance(owner, Chain):
        yield owner
    else:
        for part in owner._inner:
            yield from _chains(part)
