"""Finding `h` in the state of any cell, be it a chain or a cell that holds one."""

import jax
from jax import Array

from jaxcells.core.checks import name_of
from jaxcells.core.types import State
from jaxcells.layers.chain import last_stateful_key


def hidden_of(state: State) -> Array:
    """`h`: the bare state or its field of that name; for a chain, that of the last cell."""
    if isinstance(state, jax.Array):
        return state
    if hasattr(state, "h"):
        return state.h
    if isinstance(state, dict):
        return hidden_of(state[_hidden_key(state)])
    raise TypeError(f"Expected a state that is an array or has a field h, got {name_of(state)}.")


def with_hidden(state: State, h: Array) -> State:
    """The state with its `h` replaced."""
    if isinstance(state, dict):
        key = _hidden_key(state)
        return {**state, key: with_hidden(state[key], h)}
    return h if isinstance(state, jax.Array) else state._replace(h=h)


def _hidden_key(state: dict[str, State]) -> str:
    key = "h" if "h" in state else last_stateful_key(state)
    if key is None:
        raise TypeError(f"Expected a state that has a field h, got the keys {sorted(state)}.")
    return key
