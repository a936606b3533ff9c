"""The equations of one unit of a gated cell, read from the jaxpr of its update and of its `vjp`."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcells._jax.arguments import replaced
from jaxcells._jax.jaxprs import opened
from jaxcells._jax.terms import NotUnitwise, Term, Terms
from jaxcells.core.types import Params, State


class Drive(NamedTuple):
    """What a unit reads of the two affine maps: one gate of either, or the sum of both."""

    gate: int
    from_x: bool
    from_h: bool


@dataclasses.dataclass(frozen=True, eq=False)
class UnitEquations:
    """Straight-line code for one unit. The lists of integers are positions in `terms`."""

    terms: tuple[Term, ...]
    drives: tuple[Drive, ...]
    params: tuple[int, ...]  # which leaves of the params it reads
    constants: np.ndarray  # (rows, H)
    # By name: state, drive, unit (the rows of those params, then of the constants) and d_next.
    inputs: dict[str, list[int]]
    next: list[int]
    gradients: dict[str, list[int]]  # d_state, d_drive and d_unit

    def unit_rows(self, params: Params) -> Array:
        """All that has a value for each unit, as `(rows, H)`."""
        size, leaves = self.constants.shape[1], jax.tree.leaves(params)
        rows = (jnp.resize(leaves[i], max(leaves[i].size, size)) for i in self.params)
        return jnp.concatenate([*(row.reshape(-1, size) for row in rows), self.constants])


def unit_equations(
    update: Callable[[Params, State, Array, Array], State],
    params: Params,
    state: State,
    gates: int,
    size: int,
) -> UnitEquations:
    """For params and a state of these shapes. Raises `NotUnitwise` if there are none."""
    leaves, parts = jax.tree.leaves(params), jax.tree.leaves(state)
    structure = jax.tree.structure((params, state))
    if any(part.shape != (size,) for part in parts):
        raise NotUnitwise("has a state without exactly one value for each unit")

    def flat(leaves: Sequence[Array], parts: list[Array], *drives: Array) -> list[Array]:
        after = update(*jax.tree.unflatten(structure, [*leaves, *parts]), *drives)
        return [jnp.asarray(part, jnp.float32) for part in jax.tree.leaves(after)]

    drive = jax.ShapeDtypeStruct((gates * size,), jnp.float32)
    forward = jax.make_jaxpr(flat)(leaves, parts, drive, drive)
    if [aval.shape for aval in forward.out_avals] != [(size,)] * len(parts):
        raise NotUnitwise("returns a state of another shape than it is given")
    jaxpr = opened(forward)
    named = {id(var) for eqn in jaxpr.eqns for var in eqn.invars} | set(map(id, jaxpr.outvars))
    used = [i for i, var in enumerate(jaxpr.invars[: len(leaves)]) if id(var) in named]
    for i in used:
        if leaves[i].dtype != jnp.float32 or not _has_runs(leaves[i].shape, size):
            name = jax.tree_util.keystr(jax.tree.leaves_with_path(params)[i][0])
            raise NotUnitwise(f"uses params{name}, which is not a real value for each unit")

    def pullback(leaves: list[Array], *rest: Any) -> Any:
        def of(own: list[Array], *rest: Any) -> list[Array]:
            return flat(replaced(leaves, dict(zip(used, own, strict=True))), *rest)

        return jax.vjp(of, [leaves[i] for i in used], *rest[:-1])[1](rest[-1])

    terms = Terms(size)

    def given(*likes: Any) -> list[Any]:
        return [terms.inputs(len(terms.numbers), like.shape) for like in likes]

    own, states = given(*(leaves[i] for i in used)), given(*parts)
    drives, d_next = given(drive, drive), given(*parts)
    args = [*replaced([None] * len(leaves), dict(zip(used, own, strict=True))), *states, *drives]
    after = _joined(terms.results(forward, args))
    backward = jax.make_jaxpr(pullback)(leaves, parts, drive, drive, parts)
    *slopes, d_x, d_h = terms.results(backward, [*args, *d_next], sums=True)

    def numbers(arrays: list[Any]) -> list[int]:
        return [int(term) for array in arrays for term in array.term.ravel()[::size]]

    found = tuple(terms.numbers)
    kinds = _drives(found, numbers(drives[:1]), numbers(drives[1:]), {*after, *_joined(slopes)})
    rows = [terms.numbers[Term("row", (row,))] for row in terms.rows.values()]
    return UnitEquations(
        found,
        tuple(kinds),
        tuple(used),
        np.frombuffer(b"".join(terms.rows), np.float32).reshape(-1, size),
        {
            "state": numbers(states),
            "drive": list(kinds.values()),
            "unit": numbers(own) + rows,
            "d_next": numbers(d_next),
        },
        after,
        {
            "d_state": _joined(slopes[len(used) :]),
            "d_drive": [(d_x if kind.from_x else d_h)[kind.gate] for kind in kinds],
            "d_unit": _joined(slopes[: len(used)]),
        },
    )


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


def _joined(lists: list[list[int]]) -> list[int]:
    return [item for each in lists for item in each]
