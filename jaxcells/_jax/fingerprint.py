"""Telling whether two jaxprs compute the same thing, and have the same derivatives."""

from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from jaxcells._jax.arguments import replaced
from jaxcells._jax.jaxprs import (
    CALLS,
    CUSTOM_RULES,
    AnyJaxpr,
    bind,
    bodies,
    inputs_of,
    is_class,
    is_jaxpr,
    name_of,
    opened,
)
from jaxcells._jax.values import is_inexact

_DEEPEST_RULE = 4


def fingerprint(jaxpr: AnyJaxpr, rules: tuple[Hashable, ...] = ()) -> Hashable:
    """Equal only for jaxprs that are the same, whatever their constants. In doubt, unequal.

    `rules` are the custom derivatives that `jaxpr` lies within.
    """
    jaxpr, names = opened(jaxpr), dict[Any, int]()

    def atom(var: Any) -> Hashable:
        if isinstance(var, Literal):
            return var.aval, np.asarray(var.val).tobytes()
        return var.aval, names.setdefault(var, len(names))

    inputs = tuple(map(atom, inputs_of(jaxpr)))
    equations = tuple(
        (eqn.primitive, tuple(map(atom, (*eqn.invars, *eqn.outvars))), parameters(eqn, rules))
        for eqn in jaxpr.eqns
    )
    return inputs, equations, tuple(map(atom, jaxpr.outvars))


def parameters(eqn: JaxprEqn, rules: tuple[Hashable, ...] = ()) -> Hashable:
    """The fingerprint of an equation's parameters."""
    if name_of(eqn) in CUSTOM_RULES:
        return _with_derivative(eqn, rules)
    if is_class(eqn) and name_of(eqn) in CALLS:  # It would compare its jaxpr by identity.
        return _parameter(bodies(eqn), rules)
    return tuple((name, _parameter(value, rules)) for name, value in sorted(eqn.params.items()))


def _parameter(value: Any, rules: tuple[Hashable, ...]) -> Hashable:
    if is_jaxpr(value) and not getattr(value, "consts", ()):
        return fingerprint(value, rules)
    if isinstance(value, tuple | list):
        return tuple(_parameter(part, rules) for part in value)
    try:
        hash(value)
    except TypeError:
        return object()
    return value


def _with_derivative(eqn: JaxprEqn, rules: tuple[Hashable, ...]) -> Hashable:
    """JAX wraps a custom rule anew at each call, so it is known by what it computes."""
    if is_class(eqn):
        call = eqn.params["_prim"]
        rule = (call.params.get("jvp_rule") or call.fwd).__qualname__
        closed_over = len(jax.tree.leaves(call.in_avals[0]))
    else:
        thunk = eqn.params.get("jvp_jaxpr_fun") or eqn.params["fwd_jaxpr_thunk"]
        rule, closed_over = thunk.debug_info.func_src_info, eqn.params["num_consts"]
    function = _parameter(bodies(eqn), rules), rule
    if function in rules:  # A rule usually calls its own function.
        return function
    if len(rules) == _DEEPEST_RULE:
        return object()
    types = [var.aval for var in eqn.invars]
    own = range(closed_over, len(types))

    def derivative(*args: Any) -> Any:
        def of(values: dict[int, Any]) -> list[Any]:
            return [r for r in bind(eqn, *replaced(args, values)) if is_inexact(r)]

        values = {i: args[i] for i in own if is_inexact(args[i])}
        if name_of(eqn) == "custom_jvp_call":
            return jax.jvp(of, (values,), (jax.tree.map(jnp.negative, values),))
        results, pullback = jax.vjp(of, values)
        return results, pullback(jax.tree.map(jnp.negative, results))

    try:
        traced = jax.make_jaxpr(derivative)(*types)
        constants = tuple(np.asarray(value).tobytes() for value in traced.consts)
    except Exception:  # The rule raises or holds a tracer, and this solve may never need it.
        return object()
    return function, constants, fingerprint(traced, (*rules, function))
