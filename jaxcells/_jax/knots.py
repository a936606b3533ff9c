"""Finding, in the jaxpr of f, the times at which it passes a knot of a `Path`.

A path finds its interval by one `jit` call named `LOOKUP`, of a position and the knots. Calls are
opened to see where those two come from, and only what leads to them is ever evaluated.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.extend.core import Literal, jaxprs_in_params

from jaxcells._jax.jaxprs import bind, equations, opened

LOOKUP = "jaxcells_knots"

_CALLS = ("jit", "closed_call", "remat2")
_COPIES = frozenset({"convert_element_type", "copy", "pvary", "reshard", "sharding_constraint"})
_AFFINE = _COPIES | {"add", "sub", "neg", "broadcast_in_dim", "reshape", "squeeze"}


class Lookup(NamedTuple):
    """A path that is evaluated at `position(t)`."""

    knots: Any  # a vector, padded with inf
    position: Callable[[Array], Array] | None  # affine, but for its rounding; None for t itself
    rounding: float
    axes: frozenset[str]  # those of `shard_map` along which t varies


class Knots(NamedTuple):
    """The paths whose knots are known in advance, and whether f has others that depend on t."""

    found: list[Lookup]
    missed: bool


@dataclasses.dataclass(frozen=True, eq=False)
class _Value:
    """A constant, t, or result number `index` of `eqn` on `args`."""

    sources: frozenset[str] = frozenset()  # some of "t" and "y"
    affine: bool = True  # whether it can be evaluated here, and is constant or affine in t
    rounding: float = 0.0  # the relative error that it has gained since it was t
    constant: Any = None
    eqn: Any = None
    args: tuple["_Value", ...] = ()
    index: int = 0


def is_lookup(eqn: Any) -> bool:
    """Whether an equation is a path's search for its interval."""
    return eqn.primitive.name == "jit" and eqn.params["name"] == LOOKUP


def knots_of(jaxpr: Any, constants: Sequence[Any]) -> Knots:
    """The knots of a jaxpr whose inputs are `constants`, then t and y."""
    if not any(map(is_lookup, equations(jaxpr))):
        return Knots([], False)
    search, t = _Search(), _Value(frozenset("t"))
    search.follow(jaxpr, [*map(search.constant, constants), t, _Value(frozenset("y"), False)])
    axes = opened(jaxpr).invars[-2].aval.manual_axis_type.varying
    return Knots([_lookup(*pair, axes) for pair in search.lookups], search.missed)


class _Search:
    """A walk through a jaxpr. What is computed twice becomes one `_Value`, and so counts once."""

    def __init__(self) -> None:
        self.lookups: dict[tuple[_Value, _Value], None] = {}
        self.missed = False
        self._seen: dict[Any, _Value] = {}

    def constant(self, value: Any) -> _Value:
        key = (type(value), value) if isinstance(value, int | float) else id(value)
        return self._seen.setdefault(key, _Value(constant=value))

    def follow(self, jaxpr: Any, inputs: Sequence[_Value]) -> list[_Value]:
        jaxpr = opened(jaxpr)
        values = dict(zip((*jaxpr.constvars, *jaxpr.invars), inputs, strict=True))

        def read(var: Any) -> _Value:
            return self.constant(var.val) if isinstance(var, Literal) else values[var]

        for eqn in jaxpr.eqns:
            results = self._apply(eqn, tuple(map(read, eqn.invars)))
            values.update(zip(eqn.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _apply(self, eqn: Any, args: tuple[_Value, ...]) -> list[_Value]:
        name = eqn.primitive.name
        sources = frozenset[str]().union(*(arg.sources for arg in args))
        if is_lookup(eqn):
            self._note(eqn, args)
        elif name in _CALLS:
            inner = eqn.params.get("jaxpr") or eqn.params["call_jaxpr"]
            return self.follow(inner, [*map(self.constant, getattr(inner, "consts", ())), *args])
        else:
            for inner in jaxprs_in_params(eqn.params):
                # In a loop, everything may depend on every input.
                each = [a.sources for a in args[1:]] if name == "cond" else None
                each = each or [sources] * len(inner.invars)
                unknown = [frozenset[str]()] * len(inner.constvars) + each
                self.follow(inner, [_Value(own, False) for own in unknown])

        if not all(arg.affine for arg in args) or (sources and not _is_affine(eqn, args)):
            return [_Value(sources, False)] * len(eqn.outvars)
        rounding = max((arg.rounding for arg in args), default=0.0)
        if sources:
            before, after = eqn.invars[0].aval.dtype, eqn.outvars[0].aval.dtype
            if name not in _COPIES or after.itemsize < before.itemsize:
                rounding = max(rounding, float(jnp.finfo(after).eps))
            elif not rounding and after == before:
                return [args[0]]
        key = name, args, str(eqn.params) if name in _AFFINE | {"mul", "div"} else id(eqn)
        return [
            self._seen.setdefault((key, i), _Value(sources, True, rounding, None, eqn, args, i))
            for i in range(len(eqn.outvars))
        ]

    def _note(self, eqn: Any, args: tuple[_Value, ...]) -> None:
        # Differentiating a lookup adds tangents after its arguments, or leaves a call of no result.
        if not eqn.outvars or "t" not in args[0].sources:
            return
        position, times = args[:2]
        paired = eqn.invars[0].aval.ndim > 0 and eqn.invars[1].aval.ndim > 1
        if position.affine and times.affine and not times.sources and not paired:
            self.lookups[position, times] = None
        else:
            self.missed = True


def _is_affine(eqn: Any, args: Sequence[_Value]) -> bool:
    name = eqn.primitive.name
    if name in ("mul", "div"):
        affine = not args[1].sources or (name == "mul" and not args[0].sources)
    else:
        affine = name in _AFFINE
    return affine and jnp.issubdtype(eqn.outvars[0].aval.dtype, jnp.floating)


def _evaluate(value: _Value, t: Any, known: dict[_Value, Any]) -> Any:
    if value.eqn is None:
        return t if value.sources else value.constant
    if value not in known:
        args = [_evaluate(arg, t, known) for arg in value.args]
        known[value] = bind(value.eqn, *args)[value.index]
    return known[value]


def _lookup(position: _Value, times: _Value, axes: frozenset[str]) -> Lookup:
    def at(t: Array) -> Array:
        return _evaluate(position, t, {})

    knots = _evaluate(times, None, {}).ravel()
    return Lookup(knots, at if position.rounding else None, position.rounding, axes)
