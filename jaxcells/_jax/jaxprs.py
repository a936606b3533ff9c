"""Reading a jaxpr, and evaluating one with other rules for some of its primitives."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar, cast

import jax
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

AnyJaxpr: TypeAlias = Jaxpr | ClosedJaxpr
Rule: TypeAlias = Callable[..., Sequence[Array]]  # rule(interpreter, eqn, *args)
Value = TypeVar("Value")

# These mean their one body, derivatives included. The custom rules have only its value.
CALLS = ("jit", "closed_call", "eval_jaxpr", "remat2", "SearchSorted")
CUSTOM_RULES = ("custom_jvp_call", "custom_vjp_call")
# With `jax_remat3` and its kin, these classes replace the primitives.
_PRIMITIVE_OF = {
    "RematTraced": "remat2",
    "CustomJVPTraced": "custom_jvp_call",
    "CustomVJPTraced": "custom_vjp_call",
}


def opened(jaxpr: Any) -> Any:
    """A jaxpr with its variables and equations. Before jax 0.11, a closed one wraps these."""
    return jaxpr if isinstance(jaxpr, Jaxpr) else jaxpr.jaxpr


def is_jaxpr(value: object) -> bool:
    """Whether a parameter of an equation is a jaxpr, open or closed."""
    return isinstance(value, Jaxpr | ClosedJaxpr)


def inputs_of(jaxpr: AnyJaxpr) -> list[Var]:
    """The variables of its constants, and then of its arguments."""
    return [*opened(jaxpr).constvars, *opened(jaxpr).invars]


def type_of(var: Var | Literal) -> ShapedArray:
    """The shape, dtype and sharding of a variable."""
    return cast(ShapedArray, var.aval)


def atom(var: Var | Literal) -> Hashable:
    """A variable, or a key by which equal literals are one."""
    return (var.aval, np.asarray(var.val).tobytes()) if isinstance(var, Literal) else var


def is_class(eqn: JaxprEqn) -> bool:
    """Whether its operation is a class behind one common primitive, as some are from jax 0.12."""
    return eqn.primitive.name == "call_hi_primitive"


def name_of(eqn: JaxprEqn) -> str:
    """The name of its primitive or class."""
    name = type(eqn.params["_prim"]).__name__ if is_class(eqn) else eqn.primitive.name
    return _PRIMITIVE_OF.get(name, name)


def bodies(eqn: JaxprEqn) -> list[AnyJaxpr]:
    """The jaxprs inside an equation. For a class, the one that it stands for."""
    if is_class(eqn):
        expand = functools.partial(eqn.primitive.to_lojax, **eqn.params)
        with eqn.ctx.manager:
            body = jax.make_jaxpr(expand)(*(var.aval for var in eqn.invars))
        # The call that a class of `_PRIMITIVE_OF` becomes holds the function, with its name.
        first, *others = body.eqns or [eqn]
        whole = not others and name_of(first) == "eval_jaxpr" and first.invars == body.invars
        return bodies(first) if whole and first.outvars == body.outvars else [body]
    groups = (value if isinstance(value, tuple) else [value] for value in eqn.params.values())
    return [value for group in groups for value in group if is_jaxpr(value)]


def scan_counts(eqn: JaxprEqn) -> tuple[int, int]:
    """How many of a scan's arguments are the same in every step, and how many are carried."""
    if "ft_in" in eqn.params:  # from jax 0.11
        shared, carried, _ = map(len, eqn.params["ft_in"].unpack())
        return shared, carried
    return eqn.params["num_consts"], eqn.params["num_carry"]


def equations(jaxpr: AnyJaxpr) -> Iterator[JaxprEqn]:
    """Every equation, at any depth."""
    for eqn in opened(jaxpr).eqns:
        yield eqn
        for inner in bodies(eqn):
            yield from equations(inner)


def primitives(jaxpr: AnyJaxpr) -> frozenset[str]:
    """The name of every primitive, at any depth."""
    return frozenset(map(name_of, equations(jaxpr)))


def walk(
    jaxpr: AnyJaxpr,
    inputs: Sequence[Value],
    apply: Callable[[JaxprEqn, list[Value]], Sequence[Value]],
    literal: Callable[[Literal], Value],
) -> list[Value]:
    """The results of a jaxpr, in values of any kind. `apply` gives those of one equation."""
    values = dict(zip(inputs_of(jaxpr), inputs, strict=True))

    def read(var: Var | Literal) -> Value:
        return literal(var) if isinstance(var, Literal) else values[var]

    for eqn in opened(jaxpr).eqns:
        values.update(zip(eqn.outvars, apply(eqn, list(map(read, eqn.invars))), strict=True))
    return list(map(read, opened(jaxpr).outvars))


def bind(eqn: JaxprEqn, *args: Array, params: dict[str, Any] | None = None) -> Sequence[Array]:
    """Apply an equation's primitive, with its own parameters unless others are given."""
    params = eqn.primitive.get_bind_params(eqn.params if params is None else params)
    results = eqn.primitive.bind(*args, **params)
    return results if eqn.primitive.multiple_results else [results]


def told_which_are_used(used: list[bool], *rest: Any) -> tuple[list[bool], JaxprEqn | None]:
    """A rule for removing dead code, which keeps an equation whole and sets its `used`."""
    eqn = rest[-1]  # From jax 0.12, another argument comes before it.
    if not any(used) and not eqn.effects:
        return [False] * len(eqn.invars), None
    return [True] * len(eqn.invars), eqn.replace(params=eqn.params | {"used": tuple(used)})


@dataclasses.dataclass(frozen=True)
class Interpreter:
    """Evaluates a jaxpr with `rules` in place of the primitives of those names.

    It follows calls, branches and loops, but leaves a function with a custom derivative whole.
    `moved`, if given, maps every sharding, and so moves the jaxpr to another mesh.
    """

    rules: Mapping[str, Rule]
    moved: Callable[[Any], Any] | None = None

    def evaluate(self, jaxpr: AnyJaxpr, *args: Array) -> list[Array]:
        """The results, for the values of the jaxpr's constants and then of its arguments."""
        return walk(jaxpr, args, lambda eqn, args: self.apply(eqn, *args), lambda var: var.val)

    def call(self, closed: AnyJaxpr, *args: Array) -> list[Array]:
        """The results of a jaxpr that holds its constants."""
        return self.evaluate(closed, *getattr(closed, "consts", ()), *args)

    def apply(self, eqn: JaxprEqn, *args: Array) -> Sequence[Array]:
        """The results of one equation."""
        if rule := self.rules.get(name_of(eqn)):
            return rule(self, eqn, *args)
        return self.default(eqn, *args)

    def default(self, eqn: JaxprEqn, *args: Array) -> Sequence[Array]:
        """The results of one equation, with the rules applied only inside it."""
        name, inside = (
            name_of(eqn),
            (primitives(inner) & self.rules.keys() for inner in bodies(eqn)),
        )
        if not self.moved and (name in CUSTOM_RULES or not any(inside)):
            return bind(eqn, *args)
        if name == "jit" or (name in CALLS and is_class(eqn)):
            return self.call(bodies(eqn)[0], *args)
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
