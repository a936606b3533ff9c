"""Reading a jaxpr, and evaluating one with other rules for some of its primitives."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import jax
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, jaxprs_in_params

Rule: TypeAlias = Callable[..., Sequence[Array]]  # rule(interpreter, eqn, *args)

CUSTOM_RULES = ("custom_jvp_call", "custom_vjp_call")


def opened(jaxpr: Any) -> Any:
    """A jaxpr with its variables and equations. Before jax 0.11, a closed one wraps these."""
    return jaxpr if isinstance(jaxpr, Jaxpr) else jaxpr.jaxpr


def is_jaxpr(value: Any) -> bool:
    """Whether a parameter of an equation is a jaxpr, open or closed."""
    return isinstance(value, Jaxpr | ClosedJaxpr)


def equations(jaxpr: Any) -> Iterator[Any]:
    """Every equation, at any depth."""
    for eqn in opened(jaxpr).eqns:
        yield eqn
        for inner in jaxprs_in_params(eqn.params):
            yield from equations(inner)


def primitives(jaxpr: Any) -> frozenset[str]:
    """The name of every primitive, at any depth."""
    return frozenset(eqn.primitive.name for eqn in equations(jaxpr))


def reads(jaxpr: Any) -> list[bool]:
    """For each argument, whether an equation or a result names it."""
    jaxpr = opened(jaxpr)
    named = {id(var) for eqn in jaxpr.eqns for var in eqn.invars} | set(map(id, jaxpr.outvars))
    return [id(var) in named for var in jaxpr.invars]


def is_search(eqn: Any) -> bool:
    """Whether an equation is `searchsorted` as one primitive, which it is from jax 0.12."""
    return type(eqn.params.get("_prim")).__name__ == "SearchSorted"


def expanded(eqn: Any) -> Any:
    """The jaxpr that such a primitive stands for."""
    expand = functools.partial(eqn.primitive.to_lojax, **eqn.params)
    return jax.make_jaxpr(expand)(*(var.aval for var in eqn.invars))


def bind(eqn: Any, *args: Array, params: dict[str, Any] | None = None) -> Sequence[Array]:
    """Apply an equation's primitive, with its own parameters unless others are given."""
    params = eqn.primitive.get_bind_params(eqn.params if params is None else params)
    results = eqn.primitive.bind(*args, **params)
    return results if eqn.primitive.multiple_results else [results]


@dataclasses.dataclass(frozen=True)
class Interpreter:
    """Evaluates a jaxpr with `rules` in place of the primitives of those names.

    It follows calls, branches and loops, but leaves a function with a custom derivative whole.
    `moved`, if given, maps every sharding, and so moves the jaxpr to another mesh.
    """

    rules: Mapping[str, Rule]
    moved: Callable[[Any], Any] | None = None

    def evaluate(self, jaxpr: Any, *args: Array) -> list[Array]:
        """The results, for the values of the jaxpr's constants and then of its arguments."""
        jaxpr = opened(jaxpr)
        values = dict(zip((*jaxpr.constvars, *jaxpr.invars), args, strict=True))

        def read(var: Any) -> Any:
            return var.val if isinstance(var, Literal) else values[var]

        for eqn in jaxpr.eqns:
            values.update(zip(eqn.outvars, self.apply(eqn, *map(read, eqn.invars)), strict=True))
        return list(map(read, jaxpr.outvars))

    def call(self, closed: Any, *args: Array) -> list[Array]:
        """The results of a jaxpr that holds its constants."""
        return self.evaluate(closed, *getattr(closed, "consts", ()), *args)

    def apply(self, eqn: Any, *args: Array) -> Sequence[Array]:
        """The results of one equation."""
        if rule := self.rules.get(eqn.primitive.name):
            return rule(self, eqn, *args)
        return self.default(eqn, *args)

    def default(self, eqn: Any, *args: Array) -> Sequence[Array]:
        """The results of one equation, with the rules applied only inside it."""
        inside = (primitives(inner) & self.rules.keys() for inner in jaxprs_in_params(eqn.params))
        if not self.moved and (eqn.primitive.name in CUSTOM_RULES or not any(inside)):
            return bind(eqn, *args)
        if eqn.primitive.name == "jit":
            return self.call(eqn.params["jaxpr"], *args)
        return bind(eqn, *args, params={k: self._parameter(v) for k, v in eqn.params.items()})

    def _parameter(self, value: Any) -> Any:
        moved = self.moved or (lambda value: value)
        if is_jaxpr(value):
            types = (var.aval for var in opened(value).invars)
            traced = jax.make_jaxpr(lambda *args: self.call(value, *args))(
                *(aval.update(sharding=moved(aval.sharding)) for aval in types)
            )
            return traced if isinstance(value, ClosedJaxpr) else opened(traced)
        if isinstance(value, tuple) and any(map(is_jaxpr, value)):
            return getattr(type(value), "_make", tuple)(map(self._parameter, value))
        return moved(value)
