"""Reading a function of vectors as the terms that it computes for each unit.

Every entry of every intermediate array is followed: which term it holds, and for which unit. A
function that moves entries about, as `split` and `concatenate` do, is no obstacle. Units may meet
in a sum over all of them, and in no other way.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from jaxcells._jax.graph import Graph, Node, evaluate
from jaxcells._jax.jaxprs import CUSTOM_RULES, AnyJaxpr, bind, bodies, is_class, opened, type_of

# With `select`, `round_even` and `round_away`, the functions that a term can apply.
FUNCTIONS = frozenset(
    """abs acos acosh add asin asinh atan atan2 atanh cbrt ceil cos cosh div eq erf erfc exp exp2
    expm1 floor is_finite le log log1p logistic lt max min mul ne neg pow rem rsqrt sign sin sinh
    sqrt sub tan tanh""".split()  # noqa: SIM905
)
_EXACT_ON_INTEGERS = frozenset({"add", "sub", "mul", "neg", "abs", "max", "min"})
_SAME = frozenset({"copy", "name", "optimization_barrier", "stop_gradient"})
_MOVES: dict[str, Any] = {
    "broadcast_in_dim": lambda a, shape, broadcast_dimensions, **_: np.broadcast_to(
        np.expand_dims(a, tuple(set(range(len(shape))) - set(broadcast_dimensions))), shape
    ),
    "concatenate": lambda *parts, dimension: np.concatenate(parts, dimension),
    "reshape": lambda a, new_sizes, dimensions, **_: a.transpose(
        dimensions or range(a.ndim)
    ).reshape(new_sizes),
    "slice": lambda a, start_indices, limit_indices, strides: a[
        tuple(map(slice, start_indices, limit_indices, strides or [1] * a.ndim))
    ],
    "split": lambda a, sizes, axis: np.split(a, np.cumsum(sizes)[:-1], axis),
    "squeeze": lambda a, dimensions: a.squeeze(dimensions),
    "stack": lambda *parts, axis: np.stack(parts, axis),
    "transpose": lambda a, permutation: a.transpose(permutation),
    "unstack": lambda a, axis: list(np.moveaxis(a, axis, 0)),
}
# These are left to JAX, which is slower. Each has so many operands, and then indices.
_OTHER_MOVES = {
    "dynamic_slice": 1,
    "dynamic_update_slice": 2,
    "gather": 1,
    "pad": 2,
    "rev": 1,
    "tile": 1,
}
_NO_FUNCTION = ", which is not one of the functions of a single unit"
ANY_UNIT = -1


class NotUnitwise(Exception):
    """The function is not the same few terms for each unit. The message ends "the function ..."."""


class Term(NamedTuple):
    """A function of earlier terms, or the "sum" of one over the units.

    Or else an "input", a "row" of constants, or a "number" in bits.
    """

    name: str
    args: tuple[int, ...]

    def operands(self) -> set[int]:
        """The terms that it reads."""
        return set() if self.name in ("input", "row", "number") else set(self.args)


@dataclasses.dataclass(frozen=True)
class Entries:
    """An array, by the term and the unit of each entry. Comparisons give 0 or 1."""

    term: np.ndarray
    unit: np.ndarray


class Terms:
    """The distinct terms of functions on `size` units, each after its arguments."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.numbers: dict[Term, int] = {}
        self.rows: dict[bytes, int] = {}  # float32 constants with a value for each unit

    def copy(self) -> "Terms":
        """The same terms, to which others can be added."""
        other = Terms(self.size)
        other.numbers, other.rows = dict(self.numbers), dict(self.rows)
        return other

    def inputs(self, shape: tuple[int, ...]) -> Entries:
        """An array whose consecutive runs of `size` entries, or whose one entry, are new inputs."""
        first = len(self.numbers)
        if (count := int(np.prod(shape))) == 1 and self.size > 1:
            return Entries(np.full(shape, self.add("input", first)), np.full(shape, ANY_UNIT))
        run, unit = np.divmod(np.arange(count).reshape(shape), self.size)
        numbers = [self.add("input", first + i) for i in range(count // self.size)]
        return Entries(np.array(numbers, int)[run], unit)

    def zero_where(self, flags: np.ndarray, entries: Entries) -> Entries:
        """The same array, with 0 in some places."""
        return Entries(np.where(flags, self._number(0), entries.term), entries.unit)

    def share_of_unit(self, number: int) -> int:
        """A term whose sum over the units is that one, which is the same for all units.

        A scalar's gradient is such a sum. Left to the caller, it makes no unit wait for the others.
        """
        name, args = list(self.numbers)[number]
        if name == "sum":
            return args[0]
        if name in ("add", "sub", "neg"):
            return self.add(name, *map(self.share_of_unit, args))
        if name in ("mul", "div", "select") and any(map(self._holds_sum, args)):
            linear = {"mul": [int(self._holds_sum(args[1]))], "div": [0], "select": [1, 2]}[name]
            return self.add(
                name, *(self.share_of_unit(a) if i in linear else a for i, a in enumerate(args))
            )
        return self.add("mul", number, self._number(1 / self.size))

    def _holds_sum(self, number: int) -> bool:
        term = list(self.numbers)[number]
        return term.name == "sum" or any(map(self._holds_sum, term.operands()))

    def _number(self, value: float) -> int:
        return self.add("number", int(np.float32(value).view(np.uint32)))

    def add(self, name: str, *args: int) -> int:
        """The number of a term."""
        if name == "add" and (zero := self.numbers.get(Term("number", (0,)))) in args:
            return args[args[0] == zero]
        term = Term(name, tuple(sorted(args)) if name in ("add", "mul") else args)
        return self.numbers.setdefault(term, len(self.numbers))

    def results(self, jaxpr: AnyJaxpr, args: Sequence[Any]) -> list[list[int]]:
        """For each result of a closed jaxpr, the term of each of its runs."""
        return [self._runs(self._lifted(out)) for out in self._call(jaxpr, args)]

    def _runs(self, entries: Entries) -> list[int]:
        width = min(self.size, entries.term.size)
        term, unit = entries.term.reshape(-1, width), entries.unit.reshape(-1, width)
        if ((unit != np.arange(width)) & (unit != ANY_UNIT)).any():
            raise NotUnitwise("moves values from one unit to another")
        if (term != term[:, :1]).any():
            raise NotUnitwise("has different equations for different units")
        return term[:, 0].tolist()

    def _call(self, closed: AnyJaxpr, args: Sequence[Any]) -> list[Any]:
        inputs = [*map(np.asarray, getattr(closed, "consts", ())), *args]
        graph = Graph(closed, range(len(inputs)))
        values = evaluate(graph.nodes, inputs, self._compute)
        return [values[node] for node in graph.results]

    def _compute(self, node: Node, args: list[Any]) -> Any:
        if node.eqn:
            results = self._apply(node.eqn, node.name, args)
            return results if node.eqn.primitive.multiple_results else results[0]
        if node.name == "part":
            return node.compute(args)
        if any(isinstance(arg, Entries) for arg in args):
            raise NotUnitwise(f"uses {'cond' if node.name == 'branch' else 'scan'}{_NO_FUNCTION}")
        return np.asarray(node.compute(args), node.aval.dtype)

    def _apply(self, eqn: JaxprEqn, name: str, args: list[Any]) -> Sequence[Any]:
        params = eqn.params
        if eqn.effects:
            raise NotUnitwise(f"has a side effect, in {name}")
        if name in _SAME:
            return args
        if name == "custom_jvp_call" and _is_gaussian(bodies(eqn)[0]):
            x = self._lifted(args[0])
            return [self._each("exp", self._each("neg", self._each("mul", x, x)))]
        if name in CUSTOM_RULES or is_class(eqn):
            return self._call(bodies(eqn)[0], args)
        known = all(isinstance(arg, np.ndarray) for arg in args)
        if known:
            return _moved(eqn, args) if name in _MOVES else list(map(np.asarray, bind(eqn, *args)))
        if name in _MOVES or name in _OTHER_MOVES:
            count = _OTHER_MOVES.get(name, len(args))
            if any(isinstance(index, Entries) for index in args[count:]):
                raise NotUnitwise("has an index that depends on its inputs")
            return self._rearranged(eqn, list(map(self._lifted, args[:count])), args[count:])
        entries = list(map(self._lifted, args))
        if name == "reduce_sum":
            return [self._sum(entries[0], tuple(params["axes"]))]
        if name == "dot_general" and _is_of_vectors(eqn):
            (axes, _), _ = params["dimension_numbers"]
            product = self._each("mul", *entries)
            return [self._sum(product, tuple(axes)) if axes else product]
        given, dtype = type_of(eqn.invars[0]).dtype, type_of(eqn.outvars[0]).dtype
        return [self._elementwise(name, params, given, dtype, entries)]

    def _rearranged(
        self, eqn: JaxprEqn, operands: list[Entries], indices: list[Any]
    ) -> list[Entries]:
        term, unit = (
            np.concatenate(p, None) for p in zip(*map(dataclasses.astuple, operands), strict=True)
        )
        places = np.split(
            np.arange(len(term), dtype=np.int32), np.cumsum([e.term.size for e in operands])
        )
        shaped = [p.reshape(e.term.shape) for p, e in zip(places, operands, strict=False)]
        if eqn.primitive.name in _MOVES:
            moved = _moved(eqn, shaped)
        else:  # In the operands' own dtype, which a fill value has too.
            found = bind(eqn, *(jnp.asarray(p, np.float32) for p in shaped), *indices)
            if np.isnan(found).any():
                raise NotUnitwise("has an index that is out of range")
            moved = [np.asarray(p).astype(int) for p in found]
        return [Entries(np.asarray(term[p]), np.asarray(unit[p])) for p in moved]

    def _elementwise(
        self, name: str, params: dict[str, Any], given: Any, dtype: Any, args: list[Entries]
    ) -> Entries:
        each, one, x = self._each, self._lifted(np.ones(())), args[0]
        whole, logical = not np.issubdtype(dtype, np.floating), dtype == np.bool_
        if dtype not in (np.float32, np.int32, np.bool_):
            raise NotUnitwise(f"computes in {dtype}")
        match name:
            case "convert_element_type" if logical:
                return each("ne", x, self._lifted(np.zeros(())))
            case "convert_element_type" if not whole or given != np.float32:
                return x
            case "add_any":
                return each("add", *args)
            case "gt" | "ge":
                return each(name.replace("g", "l"), *args[::-1])
            case "and" | "or" | "xor" if logical:
                return each({"and": "mul", "or": "max", "xor": "ne"}[name], *args)
            case "not" if logical:
                return each("sub", one, x)
            case "select_n" if given == np.bool_:
                return each("select", *args)
            case "clamp":
                return each("min", each("max", x, args[1]), args[2])
            case "round":
                return each("round_even" if params["rounding_method"] else "round_away", x)
            case "polynomial":
                return functools.reduce(lambda p, c: each("add", each("mul", p, x), c), args[:0:-1])
            case "log2":
                return each("div", each("log", x), self._lifted(np.array(np.log(2))))
            case "one_minus_square":
                return each("mul", each("add", one, x), each("sub", one, x))
            case "square" | "integer_pow":
                power = params.get("y", 2)
                product = functools.reduce(
                    functools.partial(each, "mul"), [x] * abs(power) or [one]
                )
                return product if power >= 0 else each("div", one, product)
        if name not in FUNCTIONS or (whole and not logical and name not in _EXACT_ON_INTEGERS):
            raise NotUnitwise(f"uses {name}{_NO_FUNCTION}")
        return each(name, *args)

    def _each(self, name: str, *args: Entries) -> Entries:
        terms, units = (
            np.stack(np.broadcast_arrays(*p))
            for p in zip(*map(dataclasses.astuple, args), strict=True)
        )
        unit = np.asarray(units.max(0))
        if ((units != unit) & (units != ANY_UNIT)).any():
            raise NotUnitwise("combines the values of different units")
        distinct, which = np.unique(terms.reshape(len(args), -1), axis=1, return_inverse=True)
        numbers = np.array([self.add(name, *column) for column in distinct.T.tolist()], int)
        return Entries(numbers[which].reshape(unit.shape), unit)

    def _sum(self, entries: Entries, axes: tuple[int, ...]) -> Entries:
        kept = [n for axis, n in enumerate(entries.term.shape) if axis not in axes]
        term, unit = (
            np.moveaxis(part, axes, range(len(axes))).reshape(-1, *kept)
            for part in (entries.term, entries.unit)
        )
        if kept and ((unit == unit.max(0)) | (unit == ANY_UNIT)).all():
            parts = (Entries(t, u) for t, u in zip(term, unit, strict=True))
            return functools.reduce(functools.partial(self._each, "add"), parts)
        columns = (part.reshape(len(part), -1).T for part in (term, unit))
        sums = np.array(list(map(self._total, *columns))).reshape(-1, 2)
        return Entries(*(part.reshape(kept) for part in sums.T))

    def _total(self, term: np.ndarray, unit: np.ndarray) -> tuple[int, int]:
        """The term and the unit of the sum of these entries."""
        mixes = len(set(unit.tolist()) - {ANY_UNIT}) > 1
        over_units, others = list[int](), list[int]()
        for number, is_any in sorted(set(zip(term.tolist(), (unit == ANY_UNIT).tolist()))):  # noqa: B905
            units = unit[(term == number) & ((unit == ANY_UNIT) == is_any)]
            spread = mixes and not is_any
            counts = np.bincount(units, minlength=self.size) if spread else np.array([len(units)])
            if (counts != counts[0]).any():
                raise NotUnitwise("sums over some of the units, and not over all")
            times = number if counts[0] == 1 else self.add("mul", number, self._number(counts[0]))
            (over_units if spread else others).append(times)
        add = functools.partial(functools.reduce, functools.partial(self.add, "add"))
        sums = [self.add("sum", add(over_units))] if mixes else []
        return add(sums + others), ANY_UNIT if mixes else int(unit.max())

    def _lifted(self, value: Entries | np.ndarray) -> Entries:
        """A constant as entries: each run that is not one number becomes a row."""
        if isinstance(value, Entries):
            return value
        if value.dtype.kind not in "biuf":
            raise NotUnitwise(f"computes in {value.dtype}")
        width = 1 if value.size % self.size else self.size
        runs = value.astype(np.float32).reshape(-1, width).view(np.uint32)
        even = (runs == runs[:, :1]).all(1)
        numbers = [
            self.add("number", int(run[0]))
            if same
            else self.add("row", self.rows.setdefault(run.tobytes(), len(self.rows)))
            for run, same in zip(runs, even, strict=True)
        ]
        unit = np.where(even[:, None], ANY_UNIT, np.arange(width))
        return Entries(np.repeat(numbers, width).reshape(value.shape), unit.reshape(value.shape))


def _is_of_vectors(eqn: JaxprEqn) -> bool:
    """Whether a product has no matrix in it, as in `h @ h` and its derivatives."""
    return all(type_of(var).ndim < 2 for var in (*eqn.invars, *eqn.outvars))


def _is_gaussian(jaxpr: AnyJaxpr) -> bool:
    """Whether this is exp(−x²) in the slope of `erf`, which from jax 0.12.2 works on the bits."""
    source = opened(jaxpr).debug_info.func_src_info
    return source.startswith("exp_neg_sq at ") and "_src" in source


def _moved(eqn: JaxprEqn, args: list[np.ndarray]) -> list[np.ndarray]:
    found = _MOVES[eqn.primitive.name](*args, **eqn.params)
    return list(map(np.asarray, found if eqn.primitive.multiple_results else [found]))
