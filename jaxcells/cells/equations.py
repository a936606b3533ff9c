"""The equations of one unit of a gated cell, read from the jaxprs of its update and derivatives."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcells._jax.arguments import replaced
from jaxcells._jax.jaxprs import opened
from jaxcells._jax.terms import Entries, NotUnitwise, Term, Terms
from jaxcells.core.types import Params, PyTree, State

# (params, state, from_x, from_h, noise) ↦ state, where the noise is rows of booleans.
Update: TypeAlias = Callable[[Params, State, Array, Array, Array], State]
Rows: TypeAlias = dict[str, list[int]]  # for each array, the term of each of its rows


class Drive(NamedTuple):
    """What a unit reads of the two affine maps: one gate of either, or the sum of both."""

    gate: int
    from_x: bool
    from_h: bool


class Moving(NamedTuple):
    """What has a tangent, besides the state. An infinite slope in anything else does no harm."""

    params: frozenset[int]  # among the leaves
    from_x: bool


class UnitFunction(NamedTuple):
    """Straight-line code for one unit. The integers are positions in `terms`."""

    terms: tuple[Term, ...]
    inputs: Rows
    outputs: Rows

    def given(self) -> dict[int, tuple[str, int]]:
        """The array and the row of each input."""
        return {n: (name, row) for name, rows in self.inputs.items() for row, n in enumerate(rows)}

    def needed(self) -> list[int]:
        """The terms that the outputs are computed from, in order."""
        needed, given = set(_joined(self.outputs.values())), self.given()
        for number in reversed(range(len(self.terms))):
            if number in needed and number not in given:
                needed |= self.terms[number].operands()
        return sorted(needed)


@dataclasses.dataclass(frozen=True, eq=False)
class UnitEquations:
    """Each function reads state, drive, unit and noise. `unit` is `unit_rows`."""

    drives: tuple[Drive, ...]
    params: tuple[int, ...]  # which leaves of the params it reads
    constants: np.ndarray  # (rows, H)
    update: UnitFunction  # to next
    pullback: UnitFunction  # from d_next to d_state, d_drive and d_unit
    # From t_state, t_drive and t_unit to t_next. It is read when it is asked for, and may raise.
    pushforward: Callable[[Moving], UnitFunction]

    @property
    def trained_rows(self) -> int:
        """How many of the `unit_rows` are params."""
        return len(self.pullback.outputs["d_unit"])

    @property
    def has_sums(self) -> bool:
        """Whether units meet, in a sum over all of them."""
        functions = self.update, self.pullback
        return any(f.terms[number].name == "sum" for f in functions for number in f.needed())

    def unit_rows(self, params: Params, constants: Array) -> Array:
        """All that has a value for each unit, as `(rows, H)`: those params, then the constants."""
        size, leaves = constants.shape[1], jax.tree.leaves(params)
        rows = (jnp.resize(leaves[i], (max(leaves[i].size, size),)) for i in self.params)
        return jnp.concatenate([*(row.reshape(-1, size) for row in rows), constants])


def unit_equations(
    update: Update, params: Params, state: State, gates: int, size: int, noises: int
) -> UnitEquations:
    """For params and a state of these shapes. Raises `NotUnitwise` if there are none."""
    reader = _Reader(update, params, state, gates, size, noises)
    after, (d_unit, d_state, d_x, d_h) = reader.values, reader.slopes()
    terms = tuple(reader.terms.numbers)
    from_x, from_h = map(reader.rows, reader.drives)
    drives = _drives(terms, from_x, from_h, {*after, *d_unit, *d_state})
    constants = [reader.terms.numbers[Term("row", (row,))] for row in reader.terms.rows.values()]
    inputs = {
        "state": reader.rows(*reader.state),
        "drive": list(drives.values()),
        "unit": reader.rows(*reader.own.values()) + constants,
        "noise": reader.rows(reader.noise),
    }
    gradients = {
        "d_state": d_state,
        "d_drive": [(d_x if drive.from_x else d_h)[drive.gate] for drive in drives],
        "d_unit": d_unit,
    }
    return UnitEquations(
        tuple(drives),
        tuple(reader.own),
        np.frombuffer(b"".join(reader.terms.rows), np.float32).reshape(-1, size),
        UnitFunction(terms, inputs, {"next": after}),
        UnitFunction(terms, inputs | {"d_next": reader.rows(*reader.d_next)}, gradients),
        functools.cache(functools.partial(reader.pushforward, tuple(drives), inputs)),
    )


class _Reader:
    """Traces an update and its derivatives, and reads them as terms of the same inputs."""

    def __init__(
        self, update: Update, params: Params, state: State, gates: int, size: int, noises: int
    ) -> None:
        leaves, parts = jax.tree.leaves(params), jax.tree.leaves(state)
        if any(part.shape != (size,) for part in parts):
            raise NotUnitwise("has a state without exactly one value for each unit")
        self.update, self.structure = update, jax.tree.structure((params, state))
        drive = jax.ShapeDtypeStruct((gates * size,), jnp.float32)
        self.types = leaves, parts, drive, drive, jax.ShapeDtypeStruct((noises, size), bool)

        forward = jax.make_jaxpr(self._flat)(*self.types)
        if [aval.shape for aval in forward.out_avals] != [(size,)] * len(parts):
            raise NotUnitwise("returns a state of another shape than it is given")
        jaxpr = opened(forward)
        named = {id(var) for eqn in jaxpr.eqns for var in eqn.invars} | set(map(id, jaxpr.outvars))
        used = {i: leaf for i, leaf in enumerate(leaves) if id(jaxpr.invars[i]) in named}
        for i, leaf in used.items():
            if leaf.dtype != jnp.float32 or not _has_runs(leaf.shape, size):
                name = jax.tree_util.keystr(jax.tree.leaves_with_path(params)[i][0])
                raise NotUnitwise(f"uses params{name}, which is not a real value for each unit")

        self.terms = Terms(size)
        self.own, self.state, self.drives, self.noise, self.d_next = _inputs(
            self.terms, (used, parts, [drive, drive], self.types[-1], parts)
        )
        self.args = *replaced([None] * len(leaves), self.own), *self.state, *self.drives, self.noise
        self.values = _joined(self.terms.results(forward, self.args))

    def rows(self, *arrays: Entries) -> list[int]:
        """The term of each run of units."""
        return [int(term) for array in arrays for term in array.term.ravel()[:: self.terms.size]]

    def slopes(self) -> list[list[int]]:
        """The gradients in the params that are read, in the state, in `from_x` and in `from_h`."""

        def pullback(primals: PyTree, d_next: list[Array]) -> PyTree:
            function, values = self._of_moving(list(self.own), True, *primals)
            return jax.vjp(function, *values)[1](d_next)

        traced = jax.make_jaxpr(pullback)(self.types, self.types[1])
        found = self.terms.results(traced, [*self.args, *self.d_next])
        own = [
            [self.terms.share_of_unit(runs[0])] if leaf.term.size < self.terms.size else runs
            for leaf, runs in zip(self.own.values(), found, strict=False)
        ]
        return [_joined(own), _joined(found[len(own) : -2]), *found[-2:]]

    def pushforward(self, drives: tuple[Drive, ...], inputs: Rows, moving: Moving) -> UnitFunction:
        """The `jvp`, whose other `inputs` are those of the update."""
        terms, (leaves, parts, drive, *_) = self.terms.copy(), self.types
        t_own, t_state, t_x, t_h = _inputs(
            terms, ({i: leaves[i] for i in self.own}, parts, drive, drive)
        )
        t_drive = [self.rows(t_h if each.from_h else t_x)[each.gate] for each in drives]
        # Where a drive is a sum, all of its tangent is passed as that of `from_h`.
        summed = [Drive(gate, True, True) in drives for gate in range(len(self.rows(t_x)))]
        t_x = terms.zero_where(np.repeat(summed, terms.size), t_x)
        own, x_moves = sorted(moving.params & set(self.own)), moving.from_x and not all(summed)

        def push(primals: PyTree, tangents: PyTree) -> PyTree:
            return jax.jvp(*self._of_moving(own, x_moves, *primals), tangents)[1]

        types = [leaves[i] for i in own], parts, [drive] * (1 + x_moves)
        tangents = *(t_own[i] for i in own), *t_state, *[t_x] * x_moves, t_h
        found = terms.results(jax.make_jaxpr(push)(self.types, types), [*self.args, *tangents])
        if len(terms.rows) > len(self.terms.rows):
            raise NotUnitwise("has constants in its jvp that are in no other derivative")
        given = {"t_state": self.rows(*t_state), "t_drive": t_drive}
        given["t_unit"] = self.rows(*t_own.values())
        return UnitFunction(tuple(terms.numbers), inputs | given, {"t_next": _joined(found)})

    def _flat(self, leaves: Sequence[Array], parts: list[Array], *rest: Array) -> list[Array]:
        after = self.update(*jax.tree.unflatten(self.structure, [*leaves, *parts]), *rest)
        return [jnp.asarray(part, jnp.float32) for part in jax.tree.leaves(after)]

    def _of_moving(
        self, own: list[int], x_moves: bool, leaves: list[Array], parts: list[Array], *rest: Array
    ) -> tuple[Callable[..., list[Array]], PyTree]:
        """The update as a function of those params, the state and the drives; and their values."""
        *drives, noise = rest
        fixed = drives[: not x_moves]

        def function(values: list[Array], parts: list[Array], drives: list[Array]) -> list[Array]:
            params = replaced(leaves, dict(zip(own, values, strict=True)))
            return self._flat(params, parts, *fixed, *drives, noise)

        return function, ([leaves[i] for i in own], parts, drives[len(fixed) :])


def _inputs(terms: Terms, types: PyTree) -> PyTree:
    return jax.tree.map(lambda like: terms.inputs(like.shape), types)


def _has_runs(shape: tuple[int, ...], size: int) -> bool:
    """Whether an array is one number, or has the units along its last axis."""
    return math.prod(shape) == 1 or (math.prod(shape) > 0 and shape[-1] % size == 0)


def _drives(
    terms: tuple[Term, ...], from_x: list[int], from_h: list[int], results: set[int]
) -> dict[Drive, int]:
    """A gate whose two parts are only ever added is one drive, and so takes one accumulator."""
    drives = {}
    for gate, pair in enumerate(zip(from_x, from_h, strict=True)):
        readers = [i for i, term in enumerate(terms) if term.operands() & set(pair)]
        if [terms[i] for i in readers] == [Term("add", pair)] and not results & set(pair):
            drives[Drive(gate, True, True)] = readers[0]
        else:
            drives |= {Drive(gate, True, False): pair[0], Drive(gate, False, True): pair[1]}
    return drives


def _joined(lists: Iterable[list[int]]) -> list[int]:
    return [item for each in lists for item in each]
