"""A vector that is written entry by entry, computed by a few operations on vectors instead.

XLA's time to compile grows faster than the number of scalar operations, and a gradient holds many
derivatives of f. So like operations at the same depth become one, whose operands are sparse linear
maps of what came before. Every sum keeps its order.

Only what depends on y and leads to the vector by smooth operations is taken. Anything else may have
a tangent or cotangent that JAX knows to be zero, which as a number could meet an infinite slope.
"""

import collections
import dataclasses
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Literal

from jaxcells._jax.fingerprint import parameters
from jaxcells._jax.jaxprs import bind
from jaxcells._jax.sparse import Sparse

SMOOTH = frozenset(
    """add cos div exp expm1 integer_pow log log1p logistic mul neg pow sin sqrt square sub
    tanh""".split()  # noqa: SIM905
)
RESHAPES = frozenset({"broadcast_in_dim", "convert_element_type", "reshape", "squeeze"})
PARTS = frozenset({"slice", "split", "unstack"})
JOINS = frozenset({"concatenate", "stack"})

# It pays from so many scalar operations, if each vector operation replaces so many.
_FEWEST, _FEWEST_EACH = 64, 6
_MOST_REPEATED = 16  # additions, before a sum that is used in several places is computed apart
_LONGEST_SOURCE = 4096  # A longer vector is not copied for the sake of a few entries.


@dataclasses.dataclass(eq=False)
class _Group:
    """A vector: a variable, the number 1, or one operation on each of `members`."""

    moves: bool  # with y
    size: int = 0
    depth: int = 0
    eqn: Any = None  # None if each member is its one operand
    members: list[Sequence["_Sum"]] = dataclasses.field(default_factory=list)


class _Term(NamedTuple):
    coefficient: float
    group: _Group
    place: int


_Sum: TypeAlias = tuple[_Term, ...]


class Plan(NamedTuple):
    """How to compute a vector from the values of some variables."""

    variables: list[Any]
    function: Callable[..., Array]


def plan(join: Any, earlier: Mapping[Any, Any], moving: Collection[Any]) -> Plan | None:
    """A better way to the result of `join`, if it joins scalars and there is one.

    `earlier` has the equation of each variable so far, in order, and `moving` those that depend
    on y.
    """
    aval = join.outvars[0].aval
    if not (
        all(var.aval.size == 1 for var in join.invars)
        and jnp.issubdtype(aval.dtype, jnp.floating)
        and aval.sharding.mesh.empty
        and not aval.weak_type
    ):
        return None
    scalars = _Scalars(aval.dtype, earlier, moving)
    sums = scalars.follow(join.invars)
    if scalars.count < max(_FEWEST, _FEWEST_EACH * (len(scalars.groups) + 1)):
        return None
    return Plan(list(scalars.sources), lambda *args: scalars.run(sums, args).reshape(aval.shape))


class _Scalars:
    """Scalar variables as sums of the entries of groups."""

    def __init__(self, dtype: Any, earlier: Mapping[Any, Any], moving: Collection[Any]) -> None:
        self.dtype, self.earlier, self.moving = dtype, earlier, moving
        self.one, self.count = _Group(False, 1), 0
        self.sources: dict[Any, _Group] = {}
        self.groups: dict[Hashable, _Group] = {}
        self.sums: dict[Any, _Sum] = {}

    def follow(self, results: Sequence[Any]) -> list[_Sum]:
        uses, taken = collections.Counter(_variables(results)), []
        for var, eqn in reversed(list(self.earlier.items())):
            if var in uses and self._takes(var, eqn):
                taken.append((var, eqn))
                uses.update(_variables(eqn.invars))
        for var, eqn in reversed(taken):
            terms = self._apply(eqn, list(map(self._read, eqn.invars)))
            repeated = (uses[var] - 1) * (len(terms) - 1)
            self.sums[var] = terms if repeated <= _MOST_REPEATED else self._member(None, [terms])
        return list(map(self._read, results))

    def _takes(self, var: Any, eqn: Any) -> bool:
        name = eqn.primitive.name
        return (name in RESHAPES or (name in SMOOTH and var in self.moving)) and all(
            arg.aval.size == 1 and arg.aval.dtype == self.dtype for arg in eqn.invars
        )

    def _read(self, var: Any) -> _Sum:
        if isinstance(var, Literal):
            return (_Term(np.asarray(var.val, self.dtype).item(), self.one, 0),)
        if var in self.sums:
            return self.sums[var]
        var, place = self._entry(var)
        group = self.sources.setdefault(var, _Group(var in self.moving, var.aval.size))
        return (_Term(1, group, place),)

    def _entry(self, var: Any) -> tuple[Any, int]:
        """The vector that a scalar was cut from, and where."""
        eqn = self.earlier.get(var)
        if eqn is None or eqn.primitive.name not in PARTS:
            return var, 0
        whole = eqn.invars[0]
        if isinstance(whole, Literal) or whole.aval.ndim != 1 or whole.aval.size > _LONGEST_SOURCE:
            return var, 0
        if eqn.primitive.name == "slice":
            return whole, int(eqn.params["start_indices"][0])
        return whole, sum(part.aval.size for part in eqn.outvars[: eqn.outvars.index(var)])

    def _apply(self, eqn: Any, args: list[_Sum]) -> _Sum:
        name = eqn.primitive.name
        if name in RESHAPES:
            return args[0]
        self.count += 1
        if name == "neg":
            return _scaled(-1, args[0])
        if name in ("add", "sub"):
            first, second = args[0], _scaled(1 if name == "add" else -1, args[1])
            longer, shorter = sorted((first, second), key=len, reverse=True)
            return longer + (shorter if len(shorter) == 1 else self._member(None, [shorter]))
        if name == "mul":
            args = sorted(args, key=_moves)
            if [term.group for term in args[0]] == [self.one]:
                exact = [abs(term.coefficient) for term in args[1]] == [1]
                factor = args[1] if exact else self._member(None, args[1:])
                return _scaled(args[0][0].coefficient, factor)
        return self._member(eqn, args)

    def _member(self, eqn: Any, args: list[_Sum]) -> _Sum:
        depth = 1 + max(term.group.depth for arg in args for term in arg)
        key = depth, eqn and (eqn.primitive, parameters(eqn)), tuple(map(_moves, args))
        group = self.groups.setdefault(key, _Group(any(map(_moves, args)), 0, depth, eqn))
        group.members.append(args)
        group.size += 1
        return (_Term(1, group, group.size - 1),)

    def run(self, results: Sequence[_Sum], args: Sequence[Array]) -> Array:
        values = dict(zip(self.sources.values(), map(jnp.ravel, args), strict=True))
        values[self.one] = jnp.ones(1, self.dtype)
        for group in sorted(self.groups.values(), key=lambda group: group.depth):
            operands = [_vector(sums, values) for sums in zip(*group.members, strict=True)]
            (values[group],) = bind(group.eqn, *operands) if group.eqn else operands
        return _vector(results, values).astype(self.dtype)


def _variables(atoms: Sequence[Any]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def _scaled(factor: float, terms: _Sum) -> _Sum:
    return tuple(term._replace(coefficient=factor * term.coefficient) for term in terms)


def _moves(terms: _Sum) -> bool:
    return any(term.group.moves for term in terms)


def _vector(sums: Sequence[_Sum], values: Mapping[_Group, Array]) -> Array:
    starts, size = dict[_Group, int](), 0
    for group in dict.fromkeys(term.group for terms in sums for term in terms):
        starts[group], size = size, size + group.size
    rows = (tuple((c, starts[group] + place) for c, group, place in terms) for terms in sums)
    return Sparse(tuple(rows), size).times(*(values[group] for group in starts))
