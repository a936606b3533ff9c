"""What a function of the time and the state does that a solver must allow for."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax.extend.core import Literal, jaxprs_in_params

from jaxcells._jax.jaxprs import CUSTOM_RULES, is_search, opened
from jaxcells._jax.knots import is_lookup
from jaxcells._jax.slopes import OPAQUE, SINGULAR

Sources: TypeAlias = frozenset[str]  # some of "t" and "y"

COMPARISONS = frozenset({"lt", "le", "gt", "ge", "lt_to", "le_to"})
_JUMPS = COMPARISONS | {"sign", "floor", "ceil", "round", "rem", "argmax", "argmin"}
_CALLS = ("jit", "closed_call", "remat2", *CUSTOM_RULES)


class Traits(NamedTuple):
    """For each kind of operation, which of "t" and "y" reach one."""

    result: Sources
    jump: Sources  # a comparison, a rounding or the like
    singularity: Sources  # a finite function with an infinite slope, as sqrt at 0
    own_rule: Sources  # a derivative of the user's own, which need not be the true one
    custom_vjp: Sources
    one_way: Sources  # an operation that forward mode or reverse mode cannot pass

    @classmethod
    def of(cls, jaxpr: Any) -> "Traits":
        """The traits of a jaxpr whose last two arguments are t and y."""
        none: Sources = frozenset()
        jaxpr, found = opened(jaxpr), dict.fromkeys(cls._fields[1:], none)
        inputs = [none] * (len(jaxpr.invars) - 2) + [frozenset("t"), frozenset("y")]
        return cls(none.union(*_follow(jaxpr, inputs, found)), **found)


def _follow(jaxpr: Any, inputs: Sequence[Sources], found: dict[str, Sources]) -> list[Sources]:
    """The sources of each result. In a loop or a branch, everything may depend on every input."""
    sources = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(var: Any) -> Sources:
        return frozenset() if isinstance(var, Literal) else sources.get(var, frozenset())

    for eqn in jaxpr.eqns:
        args = list(map(read, eqn.invars))
        if not (joint := frozenset().union(*args)):
            continue
        for kind in _kinds(eqn):
            found[kind] |= joint
        results = [joint] * len(eqn.outvars)
        for inner in () if is_lookup(eqn) and "y" not in joint else jaxprs_in_params(eqn.params):
            if eqn.primitive.name in _CALLS:
                results = _follow(inner, args, found)
            else:
                _follow(inner, [joint] * len(inner.invars), found)
        sources.update(zip(eqn.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def _kinds(eqn: Any) -> Iterator[str]:
    name = eqn.primitive.name
    if is_jump(eqn):
        yield "jump"
    if name in SINGULAR:
        yield "singularity"
    if name == "stop_gradient" or (name in CUSTOM_RULES and not is_jaxs_own(eqn)):
        yield "own_rule"
    if name == "custom_vjp_call":
        yield "custom_vjp"
    if name in OPAQUE or name in ("custom_vjp_call", "while"):
        yield "one_way"


def is_jump(eqn: Any) -> bool:
    """Whether an equation makes a step function of real numbers."""
    name = eqn.primitive.name
    truncates = name == "convert_element_type" and jnp.issubdtype(
        eqn.outvars[0].aval.dtype, jnp.integer
    )
    return (name in _JUMPS or truncates or is_search(eqn)) and jnp.issubdtype(
        eqn.invars[0].aval.dtype, jnp.floating
    )


def jumps_within(jaxpr: Any) -> bool:
    """Whether a jaxpr has such an equation, outside custom derivatives."""
    return any(
        is_jump(eqn) or any(map(jumps_within, jaxprs_in_params(eqn.params)))
        for eqn in opened(jaxpr).eqns
        if eqn.primitive.name not in CUSTOM_RULES
    )


def is_jaxs_own(eqn: Any) -> bool:
    """Whether JAX itself defines a function with a custom derivative, as it does `relu`."""
    file = opened(eqn.params["call_jaxpr"]).debug_info.func_filename
    return file is not None and Path(file).is_relative_to(Path(jax.__file__).parent)
