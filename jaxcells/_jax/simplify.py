"""A jaxpr with fewer equations, and the same values and derivatives but for rounding."""

from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, Var

from jaxcells._jax import vectorise
from jaxcells._jax.fingerprint import parameters
from jaxcells._jax.jaxprs import atom, inputs_of, opened, primitives, walk
from jaxcells._jax.kinds import is_lookup

# Only these are merged. A callback may answer differently twice, and a custom rule that clips
# cotangents would clip their sum.
_PURE = vectorise.SMOOTH | vectorise.RESHAPES | vectorise.PARTS | vectorise.JOINS | {"pvary"}


def simplified(jaxpr: Jaxpr) -> Jaxpr:
    """Merge what is computed twice, vectorise, and drop what is unused. The last input is y."""
    inputs = inputs_of(jaxpr)
    builder = _Builder(inputs[-1])
    results = builder.add(jaxpr, inputs)
    return jaxpr.replace(eqns=_needed(builder.eqns, results), outvars=results)


class _Builder:
    def __init__(self, y: Var) -> None:
        self.eqns: list[JaxprEqn] = []
        self._moving = {y}
        self._makers: dict[Var, JaxprEqn] = {}
        self._known: dict[Hashable, Any] = {}

    def add(self, jaxpr: Jaxpr, args: Sequence[Any]) -> list[Any]:
        """Append a jaxpr, applied to these variables; return the variables of its results."""
        return walk(jaxpr, args, self._equation, lambda literal: literal)

    def _equation(self, eqn: JaxprEqn, args: list[Any]) -> Sequence[Any]:
        eqn = eqn.replace(invars=args)
        name = eqn.primitive.name
        if _hides_a_join(eqn):
            return self.add(opened(eqn.params["jaxpr"]), eqn.invars)
        if name not in _PURE:
            return self._append(eqn)
        key = eqn.primitive, tuple(map(atom, eqn.invars)), parameters(eqn)
        if key not in self._known:
            plan = name in vectorise.JOINS and vectorise.plan(eqn, self._makers, self._moving)
            self._known[key] = self._planned(plan) if plan else self._append(eqn)
        return self._known[key]

    def _planned(self, plan: vectorise.Plan) -> Sequence[Any]:
        traced = jax.make_jaxpr(plan.function)(*(var.aval for var in plan.variables))
        return self.add(opened(traced), plan.variables)

    def _append(self, eqn: JaxprEqn) -> Sequence[Any]:
        # A function that is called twice has the same variables both times.
        results: list[Any] = [Var(var.aval) for var in eqn.outvars]
        self.eqns.append(eqn.replace(outvars=results))
        self._makers.update(dict.fromkeys(results, self.eqns[-1]))
        if eqn.primitive.name != "stop_gradient" and self._moving & set(map(atom, eqn.invars)):
            self._moving.update(v for v in results if jnp.issubdtype(v.aval.dtype, jnp.inexact))
        return results


def _hides_a_join(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name != "jit" or eqn.effects or is_lookup(eqn):
        return False
    inner = eqn.params["jaxpr"]
    return not getattr(inner, "consts", ()) and bool(primitives(inner) & vectorise.JOINS)


def _needed(eqns: Sequence[JaxprEqn], results: Sequence[Var]) -> list[JaxprEqn]:
    used, kept = set(map(atom, results)), []
    for eqn in reversed(eqns):
        if eqn.effects or not used.isdisjoint(eqn.outvars):
            kept.append(eqn)
            used.update(map(atom, eqn.invars))
    return kept[::-1]
