"""What an implicit step costs, in time and in memory, as far as the shapes in f tell.

Times are nanoseconds of one CPU core, fitted roughly. Only their ratio is used.
"""

import math
from collections.abc import Callable, Iterable

import jax

from jaxcells._jax.graph import Node
from jaxcells.core.memory import fits
from jaxcells.core.types import DType
from jaxcells.linalg.sparse.colouring import colours_of
from jaxcells.linalg.sparse.pattern import Pattern
from jaxcells.linalg.sparse.symbolic import factoring_cost, plan_for
from jaxcells.ode.equation import Equation

_PER_ENTRY = 0.1  # of the result of any operation; it is low since most are fused
_PER_FUNCTION = 4.0  # such as exp, whose derivative is cheap once its value is known
_PER_TERM = 0.15  # of a product with a vector
_MATRIX_GAIN = 2  # how much faster a term is in a product with a matrix
# From so many terms on such a product calls a library, and then each operation is launched alone.
_LIBRARY_TERMS, _LAUNCHES = 64, 20_000
_STAGE, _STAGE_PER_ENTRY = 40, 1.0  # what a stage adds to f
_IMPLICIT_STAGES, _IMPLICIT_STEP = 8, 400  # and what such a step adds, however small the system
_TURNS = 4  # that a loop of unknown length is taken to make
_FUNCTIONS = {"cos", "erf", "exp", "expm1", "log", "log1p", "logistic", "pow", "sin", "tanh"}


def of_implicit_step(equation: Equation, size: int) -> float:
    """The time of a step of Rodas5P, over that of one stage of an explicit method."""
    pattern, nodes = _sparse(equation), equation.rhs.graph.nodes
    stage = _total(nodes, _of_value) + _STAGE + _STAGE_PER_ENTRY * size
    if equation.jacobian and equation.jacobian.graph.results:
        jacobian = _total(equation.jacobian.graph.nodes, _of_value)
    else:
        directions = int(colours_of(pattern).max()) + 2 if pattern else size
        jacobian = directions * _total(nodes, _of_tangent)
        jacobian += _LAUNCHES * (_total(nodes, _terms) >= _LIBRARY_TERMS)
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
    """The operations that must be done again at another stage."""
    return [node for node in nodes if node.eqn and node.reads & {"t", "y", "loop"}]


def _total(nodes: Iterable[Node], of: Callable[[Node], float]) -> float:
    total = 0.0
    for node in _varying(nodes):
        assert node.eqn is not None
        turns = node.eqn.params.get("length", _TURNS if node.name == "while" else 1)
        total += of(node) + _known(turns) * _total(node.inside, of)
    return total


def _of_value(node: Node) -> float:
    each = _PER_FUNCTION if node.name in _FUNCTIONS else _PER_ENTRY
    return each * _entries(node) + _PER_TERM * _terms(node)


def _of_tangent(node: Node) -> float:
    """In one of many directions."""
    time = _PER_ENTRY * _entries(node) + _PER_TERM / _MATRIX_GAIN * _terms(node)
    return time if node.reads & {"y", "loop"} else 0


def _terms(node: Node) -> int:
    """Those of a product; 0 for any other operation."""
    assert node.eqn is not None
    if node.name == "dot_general":
        axes = node.eqn.params["dimension_numbers"][0][1]
    elif node.name == "conv_general_dilated":
        axes = node.eqn.params["dimension_numbers"].rhs_spec[1:]
    else:
        return 0
    return _entries(node) * math.prod(_known(node.args[1].aval.shape[axis]) for axis in axes)


def _entries(node: Node) -> int:
    return math.prod(map(_known, getattr(node.aval, "shape", ())))


def _known(size: int) -> int:
    return 1 if jax.export.is_symbolic_dim(size) else size
