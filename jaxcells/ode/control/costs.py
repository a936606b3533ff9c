"""What an implicit step costs, in time and in memory, as far as the shapes in f tell.

Times are nanoseconds of one CPU core, fitted roughly. Only their ratio is used.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import jax

from jaxcells._jax.graph import Node
from jaxcells._jax.program import Program
from jaxcells.core.memory import fits
from jaxcells.core.types import DType
from jaxcells.linalg.sparse.colouring import colours_of
from jaxcells.linalg.sparse.pattern import Pattern
from jaxcells.linalg.sparse.symbolic import factoring_cost, plan_for
from jaxcells.ode.equation import Equation

_PER_ENTRY = 0.15  # of the result of any operation; it is low since most are fused
_PER_TERM = 0.15  # of a product with a vector
_MATRIX_GAIN = 3  # how much faster a term is in a product with a matrix
_STAGE, _STAGE_PER_ENTRY = 40, 1.5  # what a stage adds to f
_IMPLICIT_STAGES, _IMPLICIT_STEP = 8, 400  # and what such a step adds, however small the system
_TURNS = 4  # that a loop of unknown length is taken to make


class _Work(NamedTuple):
    """That of one evaluation."""

    entries: float
    terms: float

    @classmethod
    def of(cls, program: Program) -> "_Work":
        return cls(*(_total(program.graph.nodes, terms) for terms in (False, True)))

    def time(self, directions: int = 1) -> float:
        """Of the function, or of its derivatives in so many directions at once."""
        terms = self.terms * max(directions / _MATRIX_GAIN, 1)
        return _PER_ENTRY * self.entries * directions + _PER_TERM * terms


def of_implicit_step(equation: Equation, size: int) -> float:
    """The time of a step of Rodas5P, over that of one stage of an explicit method."""
    work, pattern = _Work.of(equation.rhs), _sparse(equation)
    stage = work.time() + _STAGE + _STAGE_PER_ENTRY * size
    if equation.jacobian and equation.jacobian.graph.results:
        jacobian = _Work.of(equation.jacobian).time()
    else:
        jacobian = work.time(int(colours_of(pattern).max()) + 2 if pattern else size)
    return _IMPLICIT_STAGES + (_IMPLICIT_STEP + jacobian + factoring_cost(pattern, size)) / stage


def jacobians_fit(equation: Equation, size: int, dtype: DType, members: int = 1) -> bool:
    """Whether so many solves have room for a Jacobian each, and for its derivative."""
    if (pattern := _sparse(equation)) and (plan := plan_for(pattern)):
        numbers = plan.storage
    else:
        widest = max((_entries(node) for node in _varying(equation.rhs.graph.nodes)), default=0)
        numbers = size * (size + max(size, widest))
    return fits(jax.ShapeDtypeStruct((members, numbers), dtype))


def _sparse(equation: Equation) -> Pattern | None:
    return equation.sparsity if equation.sparsity and equation.sparsity.is_sparse else None


def _varying(nodes: Iterable[Node]) -> list[Node]:
    """The operations that must be done again for another state."""
    return [node for node in nodes if node.eqn and node.reads & {"y", "loop"}]


def _total(nodes: Iterable[Node], terms: bool) -> float:
    """The terms of all products or, if not `terms`, the entries of all results."""
    total = 0.0
    for node in _varying(nodes):
        assert node.eqn is not None
        turns = node.eqn.params.get("length", _TURNS if node.name == "while" else 1)
        own = _entries(node) * (_summed(node) if terms else 1)
        total += own + _known(turns) * _total(node.inside, terms)
    return total


def _summed(node: Node) -> int:
    """How many terms each entry of a product has; 0 for any other operation."""
    assert node.eqn is not None
    if node.name == "dot_general":
        axes = node.eqn.params["dimension_numbers"][0][1]
    elif node.name == "conv_general_dilated":
        axes = node.eqn.params["dimension_numbers"].rhs_spec[1:]
    else:
        return 0
    return math.prod(_known(node.args[1].aval.shape[axis]) for axis in axes)


def _entries(node: Node) -> int:
    return math.prod(map(_known, getattr(node.aval, "shape", ())))


def _known(size: int) -> int:
    return 1 if jax.export.is_symbolic_dim(size) else size
