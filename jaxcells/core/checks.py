"""Checks on options, shapes and values. Each error says what came and what was expected."""

import math
from numbers import Integral, Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcells._jax.values import concrete_or_none, eagerly_if, is_traced
from jaxcells.core.types import DType, PyTree, Shape

ZEROS_AND_ONES = "biufc"  # the NumPy kinds that may stand for booleans
_KINDS = {ZEROS_AND_ONES: "booleans, or 0 and 1", "iu": "integers", "iuf": "real numbers"}


def name_of(owner: object) -> str:
    """What an error calls `owner`: a string as it is, anything else by its class."""
    return owner if isinstance(owner, str) else type(owner).__name__


def hint_for(given: object) -> str:
    """A sentence on how to make a layer of something that is not one, if there is a way."""
    if is_flax_module(given):
        return (
            " jaxcells.interop.flax.as_layer makes a layer of any Flax module, and from_flax "
            "converts Flax's recurrent cells."
        )
    return " A field needs ODECell around it." if hasattr(given, "derivative") else ""


def is_flax_module(given: object) -> bool:
    """Whether it is a Linen or an NNX module. This imports neither."""
    bases = type(given).__mro__
    return any(base.__name__ == "Module" and base.__module__.startswith("flax.") for base in bases)


def check_count(owner: object, **counts: Any) -> None:
    """Require positive integers."""
    for name, value in counts.items():
        message = f"{name_of(owner)}: {name} must be a positive integer, got {value!r}."
        if isinstance(value, bool) or not isinstance(value, Integral):
            raise TypeError(message)
        if value < 1:
            raise ValueError(message)


def check_flag(owner: object, **flags: Any) -> None:
    """Require booleans."""
    for name, value in flags.items():
        if not isinstance(value, bool | np.bool_):
            raise TypeError(f"{name_of(owner)}: {name} must be True or False, got {value!r}.")


def check_callable(owner: object, **functions: Any) -> None:
    """Require functions."""
    for name, value in functions.items():
        if not callable(value):
            raise TypeError(f"{name_of(owner)}: {name} must be a function, got {value!r}.")


def check_number(owner: object, *, zero: bool = False, **numbers: Any) -> None:
    """Require finite Python numbers above 0, or from 0 on if `zero`."""
    for name, value in numbers.items():
        kind = "non-negative" if zero else "positive"
        message = f"{name_of(owner)}: {name} must be a finite {kind} number, got {value!r}."
        if isinstance(value, bool) or not isinstance(value, Real):
            raise TypeError(message)
        if not math.isfinite(value) or value < 0 or (value == 0 and not zero):
            raise ValueError(message)


def check_rate(owner: object, **rates: float) -> None:
    """Require probabilities."""
    check_number(owner, zero=True, **rates)
    for name, value in rates.items():
        if value > 1:
            raise ValueError(f"{name_of(owner)}: {name} must be from 0 to 1, got {value!r}.")


def check_choice(owner: object, name: str, value: Any, choices: tuple[str, ...]) -> None:
    """Require one of a few strings."""
    if value not in choices:
        raise ValueError(f"{name_of(owner)}: {name} must be one of {choices}, got {value!r}.")


def check_representable(owner: object, what: str, dtype: DType, advice: str = "") -> None:
    """Require a dtype that JAX, as it is configured, would not narrow."""
    if jax.dtypes.canonicalize_dtype(dtype) != jnp.dtype(dtype):
        raise ValueError(
            f"{name_of(owner)}: got {what} {jnp.dtype(dtype)}, which needs x64. "
            f"Call jax.config.update('jax_enable_x64', True) first{advice}."
        )


def check_array(owner: object, name: str, value: Any) -> None:
    """Require a JAX or NumPy array."""
    if not isinstance(value, jax.Array | np.ndarray | np.generic):
        raise TypeError(f"{name_of(owner)}: {name} must be an array, got {type(value).__name__}.")


def check_shape(owner: object, name: str, value: Any, *allowed: Shape) -> None:
    """Require exactly one of the `allowed` shapes. Nothing is broadcast by accident."""
    if np.shape(value) not in allowed:
        expected = " or ".join(str(shape) for shape in dict.fromkeys(allowed))
        raise ValueError(
            f"{name_of(owner)}: expected {name} of shape {expected}, got {np.shape(value)}."
        )


def checked_array(owner: object, name: str, value: Any, kinds: str, *shapes: Shape) -> Any:
    """A number, list or array as an array of one of the NumPy `kinds` and one of the `shapes`.

    What is on the host stays there, with its precision. None stays None.
    """
    if value is None:
        return None
    if not isinstance(value, jax.Array):
        on_device = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value))
        value = jnp.asarray(value) if on_device else np.asarray(value)
    kind = "f" if jnp.issubdtype(value.dtype, jnp.floating) else value.dtype.kind
    if kind not in kinds:
        expected = _KINDS[kinds]
        raise TypeError(f"{name_of(owner)}: expected {name} to be {expected}, got {value.dtype}.")
    check_shape(owner, name, value, *shapes)
    return value


def as_booleans(
    owner: object, name: str, value: jax.Array | None, where: jax.Array | None = None
) -> tuple[jax.Array | None, jax.Array | None]:
    """An array of 0 and 1 as booleans, and which entries were one of the two; None if all were.

    Any other entry raises if it is concrete. Entries outside `where` may hold anything.
    """
    if value is None or value.dtype == bool:
        return value, None
    # NumPy's arrays are compared on the host, before 32 bits could turn 2**32 into 0.
    with eagerly_if(not is_traced((value, where))):
        booleans, ok = value == 1, (value == 0) | (value == 1)
        ok = ok if where is None else ok | ~where
    known, entries = concrete_or_none(ok), concrete_or_none(value)
    if known is None or entries is None:
        return booleans, ok
    if not known.all():
        index = tuple(np.argwhere(~known)[0].tolist())
        raise ValueError(
            f"{name_of(owner)}: expected {name} to hold only 0 and 1, "
            f"got {entries[index]} at {index}."
        )
    return booleans, None


def same_structure(first: PyTree, second: PyTree) -> bool:
    """Whether two pytrees differ in their leaves at most."""
    structure: Any = jax.tree.structure(first)
    return structure == jax.tree.structure(second)


def leaf_shapes(tree: PyTree) -> dict[str, Shape]:
    """The shape of each leaf, by its path with slashes."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): np.shape(leaf)
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def check_params(owner: object, params: PyTree, expected: dict[str, Shape]) -> None:
    """Require the names and shapes of `expected`, no more and no fewer."""
    given = leaf_shapes(params)
    if given.keys() != expected.keys():
        raise ValueError(
            f"{name_of(owner)}: expected params {sorted(expected)}, got {sorted(given)}: missing "
            f"{sorted(expected.keys() - given)}, unexpected {sorted(given.keys() - expected)}. "
            "The order of arguments is (params, state, x)."
        )
    for name, shape in expected.items():
        if given[name] != shape:
            raise ValueError(
                f"{name_of(owner)}: expected params[{name!r}] of shape {shape}, got {given[name]}."
            )
